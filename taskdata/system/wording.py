"""Counts and tables, as the commands and the log print them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence


def plural(noun: str) -> str:
    return f"{noun}es" if noun.endswith(("ch", "s")) else f"{noun}s"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else plural(noun)}"


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """The lines of a table, with its first column to the left and the others to the right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, others)])
