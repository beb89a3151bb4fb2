"""Columns of text."""

from collections.abc import Iterable, Sequence

# One very long name must not widen every row.
_WIDEST = 100


def table(alignments: str, rows: Iterable[Sequence[str]]) -> list[str]:
    """`alignments` has a `<` or a `>` for each column."""
    listed = list(rows)
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*listed, strict=True)]
    return [
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths, strict=True)
        ).rstrip()
        for row in listed
    ]


def abridged(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
