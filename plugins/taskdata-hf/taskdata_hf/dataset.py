"""The rows of a Hugging Face dataset as samples."""

from __future__ import annotations

import hashlib
import os
import pkgutil
from collections.abc import Callable
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

import taskdata
from taskdata_hf import values
from taskdata_hf.config import HfConfig
from taskdata_hf.splits import open_split

_ROWS_IN_FINGERPRINT = 64


@taskdata.register_dataset("hf", dataclass=HfConfig)
class HfDataset:
    """A split of a Hugging Face dataset. Its rows stay on disk, mapped by every worker."""

    def __init__(self, cfg: HfConfig, split: str) -> None:
        self.cfg = cfg
        self._place = f"{cfg.data or cfg.repo}, split {split}"
        self._transform = _function(cfg.transform) if cfg.transform else None
        rows = open_split(cfg, split)
        self._columns = dict(cfg.columns) or {name: name for name in rows.column_names}
        for column in filter(None, [*self._columns.values(), cfg.size_column]):
            if column not in rows.column_names:
                raise taskdata.ConfigError(
                    f'{self._place} has no column "{column}". '
                    f"Choose from: {', '.join(rows.column_names)}."
                )
        self.sizes = self._sizes(rows, cfg.size_column) if cfg.size_column else None
        rows = rows.with_format(None).select_columns(sorted(set(self._columns.values())))
        for column, feature in rows.features.items():
            if isinstance(feature, datasets.Audio):
                rows = rows.cast_column(column, datasets.Audio(decode=False))
        self._rows = rows
        self._features = rows.features

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row, sample = self._rows[index], {}
        for key, column in self._columns.items():
            if row[column] is None:
                raise taskdata.DataError(f'"{column}" is null. Filter out such rows.')
            feature = self._features[column]
            sample[key] = values.from_column(row[column], feature, self.cfg.sample_rate)
        if self._transform:
            sample = self._transform(sample)
            if not isinstance(sample, dict):
                raise taskdata.ConfigError(
                    f"{self.cfg.transform} returned a {type(sample).__name__}, and must return "
                    "the sample's dict."
                )
        for key, value in sample.items():
            if isinstance(value, Image.Image):
                sample[key] = values.from_image(value, self.cfg.input_size)
        return sample

    def address(self, index: int) -> str:
        return f"{self._place}, row {index}"

    def fingerprint(self) -> str:
        """Of evenly spaced rows. The library's own fingerprint changes when the files move."""
        spaced = np.unique(np.linspace(0, len(self) - 1, _ROWS_IN_FINGERPRINT).astype(int))
        stored, hasher = self._rows.with_format("arrow"), hashlib.sha256()
        for index in spaced.tolist() if len(self) else ():
            for value in stored[index].to_pylist()[0].values():
                if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
                    value = value["bytes"] or os.path.basename(value["path"] or "")
                hasher.update(value if isinstance(value, bytes) else ascii(value).encode())
        return hasher.hexdigest()[:16]

    def _sizes(self, rows: datasets.Dataset, name: str) -> np.ndarray:
        column = rows.select_columns(name).with_format("arrow")[:].column(name)
        if hasattr(rows.features[name], "feature"):
            column = pc.list_value_length(column)
        if not pa.types.is_integer(column.type) or column.null_count:
            raise taskdata.ConfigError(
                f'{self._place}: size_column "{name}" must have a whole number or a list in every '
                "row. Name another column."
            )
        return column.to_numpy()


def _function(path: str) -> Callable[[dict[str, Any]], Any]:
    try:
        function = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise taskdata.ConfigError(
            f'transform "{path}" cannot be imported: {error}. Write it as package.module:function.'
        ) from error
    if not callable(function):
        raise taskdata.ConfigError(f'transform "{path}" is not a function. Name one.')
    return function
