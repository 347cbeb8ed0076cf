"""Format the Markdown tables that the scripts print or write into the manual."""

from collections.abc import Iterable, Sequence


def format_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def format_markdown_table(
    header: Sequence[str], alignments: str, rows: Iterable[Iterable[object]] = ()
) -> str:
    """`alignments` has an "l" or an "r" for each column. Omit `rows` to append them with `format_row`."""
    delimiters = ["---:" if alignment == "r" else "---" for alignment in alignments]
    return "\n".join(map(format_row, (header, delimiters, *rows)))
