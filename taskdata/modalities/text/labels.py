"""The label of each row of a table of texts."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from taskdata.errors import DataError
from taskdata.modalities.label_numbers import label_numbers, number_classes
from taskdata.modalities.splits import Split
from taskdata.modalities.text.corpus import TextCorpusConfig, find_text, label_source
from taskdata.modalities.text.sources import TextSource
from taskdata.storage.index_cache import Index, cached_index


def read_labels(
    cfg: TextCorpusConfig, places: list[Split], row_counts: list[int]
) -> tuple[list[str], np.ndarray]:
    """The classes' names, and a label for each row of each place in turn."""
    indexes = [_indexed(label_source(cfg, where)) for where in places]
    for where, index, rows in zip(places, indexes, row_counts, strict=True):
        if len(index["codes"]) != rows:
            raise DataError(
                f"{where.address} has {rows:,} texts, but {len(index['codes']):,} labels. Give "
                "text_column and label_column both by name, or both by number."
            )
    train = (_indexed(label_source(cfg, where)) for where in find_text(cfg, cfg.train_split))
    in_train = sorted({text for index in train for text in index.facts["texts"]})
    own = [text for index in indexes for text in index.facts["texts"]]

    def first_with(label: str) -> str:
        part = next(n for n, index in enumerate(indexes) if label in index.facts["texts"])
        row = np.argmax(indexes[part]["codes"] == indexes[part].facts["texts"].index(label))
        return f"{places[part].address}[row {row + 1}]"

    if "" in own:
        raise DataError(f"{first_with('')} has no label. Give it one, or remove the row.")
    classes, numbers = number_classes(own, in_train, label_numbers(own, in_train, first_with))
    starts = np.cumsum([0, *(len(index.facts["texts"]) for index in indexes)])
    codes = [index["codes"] + start for index, start in zip(indexes, starts, strict=False)]
    return classes, numbers[np.concatenate(codes)]


def _indexed(source: TextSource) -> Index:
    def build(draft: Path) -> dict[str, Any]:
        codes: dict[str, int] = {}
        labels = (codes.setdefault(text.strip(), len(codes)) for text in source.lines())
        column = np.fromiter(labels, np.int32)
        return {"codes": column, "texts": list(codes)}

    return cached_index("labels", source.identity, build)
