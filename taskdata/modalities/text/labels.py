"""The label of each row of a table of texts."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from taskdata.corpus.file_index import pack_labels
from taskdata.corpus.formats.records import LABEL_KEY
from taskdata.corpus.index import cached_index
from taskdata.corpus.labels.classes import NO_CLASS, Classes, Labels, find_classes, number_labels
from taskdata.errors import DataError
from taskdata.modalities.text.corpus import Binarised, TextCorpus
from taskdata.modalities.text.sources import TextReader, TextSource, no_labels_in


def read_labels(
    corpus: TextCorpus, parts: Sequence[TextSource | Binarised], are_blank: Sequence[np.ndarray]
) -> tuple[Classes, np.ndarray | None]:
    """The classes, and a label for each row of each part in turn."""
    cfg = corpus.cfg
    own = [_labels(part, cfg.label_column) for part in parts]
    for number, (labels, is_blank) in enumerate(zip(own, are_blank, strict=True)):
        if len(labels.codes) != len(is_blank):
            raise DataError(
                f"{labels.source} has {len(is_blank):,} texts, but {len(labels.codes):,} labels. "
                "Give text_column and label_column both by name, or both by number."
            )
        # A row with no text is no sample, and so needs no label.
        codes = np.where(is_blank, len(labels.texts), labels.codes)
        own[number] = labels._replace(texts=[*labels.texts, str(NO_CLASS)], codes=codes)
    train = corpus.find(cfg.subsets_for(cfg.train_split)).parts or parts
    basis = [_labels(part, cfg.label_column) for part in train]
    classes = find_classes(basis, cfg.exact_labels, is_chosen=True)
    return classes, number_labels(own, classes, is_train=False)


def _labels(part: TextSource | Binarised, column: str | None) -> Labels:
    if isinstance(part, Binarised):
        raise no_labels_in(part.address)
    source = part.read_with(TextReader(column, "eos", LABEL_KEY))

    def build(draft: Path) -> dict[str, Any]:
        return {**pack_labels(map(str.strip, source.lines())), "names": source.class_names()}

    def place_of(row: int) -> str:
        return f"{source.address}[row {row + 1}]"

    index = cached_index("labels", source.identity, build)
    texts, names = index.facts["label_texts"], index.facts["names"]
    return Labels(texts, index["label_codes"], source.address, place_of, names)
