"""The base of lists that toolkits write, which may stand beside the files that they name."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from taskdata.addresses import absolute
from taskdata.corpus.columns import Contents
from taskdata.corpus.file_cells import Reference
from taskdata.corpus.formats.annotations import Annotation, Annotations
from taskdata.corpus.formats.archives import Archives
from taskdata.corpus.formats.base import CorpusFile, Listing, Query, ShardGroup, Split
from taskdata.corpus.formats.rows import Format, numbered_rows, split_of_path
from taskdata.corpus.index import cached_index
from taskdata.corpus.locations import Location
from taskdata.corpus.probing import FileKind
from taskdata.corpus.splits.names import SPLIT_OF_WORD, TRAIN
from taskdata.corpus.table import SampleTable
from taskdata.errors import DataError

#: So many of a list's first rows say whether it has segments.
ROWS_JUDGED = 100
_LEVELS_UP = 4


class ToolkitList(Format, Annotations):
    """Whole files beside it stay the samples, with their ids and classes, and get its columns."""

    turn = Annotations.turn
    builds_on = ()

    def serves(self, query: Query) -> bool:
        return query.kind is not None and ".wav" in query.kind.extensions

    def claim(self, listing: Listing, query: Query) -> Iterable[str]:
        shards = [path for path, format_ in listing.claims.items() if format_.file_type != "sample"]
        are_archives = all(isinstance(listing.claims[path], Archives) for path in shards)
        if not are_archives or not (paths := self.lists_in(listing, query)):
            return ()
        if listing.claims and not self.outweighs_files(listing, paths, query.file_kind):
            return ()
        if shards:
            raise DataError(
                f"{listing.location.address(paths[0])} gives segments or splits, which are not "
                f"applied to archives such as {shards[0]}. Unpack those, or set format=archive to "
                f"take their files whole, or format={self.name} to read just what it lists."
            )
        return super().claim(listing, query)

    def outweighs_files(self, listing: Listing, paths: list[str], kind: FileKind) -> bool:
        """Whether the files beside these lists are not the samples as they are."""
        rows = (itertools.islice(numbered_rows(self, listing.file(p)), ROWS_JUDGED) for p in paths)
        return any(
            row["audio"] != Reference(row["audio"].path) for _, row in itertools.chain(*rows)
        )

    def annotations(self, file: CorpusFile, kind: FileKind) -> Iterator[Annotation]:
        return ((row["audio"].path, row) for _, row in numbered_rows(self, file))

    def tables(self, group: ShardGroup, query: Query) -> Split[SampleTable]:
        """Where a list in a folder names no split, the folders of its files still do."""
        split, root = self.listed_tables(group, query), f"{group.location.root.rstrip('/')}/"
        for place, table in enumerate(split.tables if not group.location.is_one_file else ()):
            if not split_of_path("/".join(table.address.split("/")[-2:]), has_name=True):
                split.tables[place] = replace(table, read_column=partial(_splits, table, root))
        return split

    def listed_tables(self, group: ShardGroup, query: Query) -> Split[SampleTable]:
        split = super().tables(group, query)
        if split.tables[1:] and SPLIT_OF_WORD.keys() >= {*query.subsets.names}:
            _refuse_repeats(split.tables)
        return split

    def roots(self, folder: str, location: Location) -> list[str]:
        """Paths start from where the toolkit ran, which may be above `data` too."""
        steps = folder.split("/")
        least = max(3 if "://" in folder else 2, len(steps) - _LEVELS_UP)
        above = ("/".join(steps[:count]) for count in range(len(steps), least - 1, -1))
        working = [] if location.store.is_remote else [absolute(".")]
        return list(dict.fromkeys([*super().roots(folder, location), *above, *working]))


def _refuse_repeats(tables: Sequence[SampleTable]) -> None:
    """Recipes leave drafts and subsets beside a list. But one sound may also have two texts."""

    def name_of(table: SampleTable, row: int) -> str:
        return table.samples.address(row) + table.samples.segment_name(row)

    def build(draft: Path) -> Contents:
        firsts = {name_of(table, 0): number for number, table in enumerate(tables)}
        pairs = (
            [other, number]
            for number, table in enumerate(tables)
            for row in range(len(table))
            if (other := firsts.get(name_of(table, row), number)) != number
        )
        return {"pair": next(pairs, [])}

    identity = [table.samples.index.folder for table in tables]
    if pair := cached_index("repeats", identity, build).facts["pair"]:
        copy, whole = (tables[number] for number in pair)
        raise DataError(
            f"{copy.address} and {whole.address} both list {name_of(copy, 0)}. Name the one that "
            "you mean, or both, by their paths in train_subset or valid_subset."
        )


def _splits(table: SampleTable, root: str, name: str) -> Iterator[str]:
    assert table.read_column
    for row, stated in itertools.zip_longest(range(len(table)), table.read_column(name)):
        path = table.samples.span(row).address
        by_folder = path.startswith(root) and split_of_path(path[len(root) :], has_name=False)
        yield stated or by_folder or TRAIN
