"""Format text for the terminal: untrusted strings, error messages, sizes and tables."""

from collections.abc import Sequence


def escape_control_characters(text: object) -> str:
    """Return `text` on one line, with control characters escaped so that a terminal cannot interpret them."""
    line = " ".join(str(text).split())
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def format_size(byte_count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6)):
        if byte_count >= size:
            return f"{byte_count / size:.2f} {unit}"
    return f"{byte_count / 1000:.1f} kB"


def format_table(rows: Sequence[Sequence[str]], alignments: str | None = None) -> str:
    """Return `rows` as columns two spaces apart.

    `alignments` has an "l" or an "r" for each column; by default every column is left-aligned.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    specs = [
        f"{'>' if alignment == 'r' else '<'}{width}"
        for alignment, width in zip(alignments or "l" * len(widths), widths, strict=True)
    ]
    return "\n".join("  ".join(map(format, row, specs)).rstrip() for row in rows)
