"""A row that cannot be read stays in its table, as a file that is not there and says why.

It is then refused or skipped as any broken file is, and moves no other sample.
"""

from __future__ import annotations

from taskdata.addresses import public
from taskdata.corpus.file_cells import Reference
from taskdata.corpus.file_column import FileColumn
from taskdata.errors import SampleError

_MARK = "<refused>"


def refused(place: str, cause: str) -> Reference:
    """`cause` is short and has no slash, since it is kept as a file's name."""
    return Reference(f"{_MARK}{public(place)}{_MARK}{cause}")


def refusal_in(path: str) -> SampleError | None:
    return SampleError(": ".join(path.split(_MARK)[1:])) if _MARK in path else None


class RefusingColumn(FileColumn):
    def address(self, row: int) -> str:
        path = self.paths[row]
        return path.split(_MARK)[1] if _MARK in path else super().address(row)

    def explain(self, row: int, error: Exception) -> Exception:
        return refusal_in(self.paths[row]) or super().explain(row, error)
