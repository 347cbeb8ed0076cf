"""Markdown formatting that escapes untrusted text."""

import re
import shlex
from collections.abc import Iterable, Sequence

from ...runtime.terminal import escape_control_characters

# Underscores inside a word, as in `down_proj`, mean nothing to Markdown.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#@]|:(?=//)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])")


def escape_markdown(text: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", escape_control_characters(text))


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([escape_markdown(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_commands(*lines: Sequence[object]) -> str:
    """Return a shell code block with one line per command, so that no argument can close the fence."""
    return "\n".join(["```sh", *(shlex.join(map(escape_control_characters, line)) for line in lines), "```"])
