"""The keys of the dataset `hf`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import taskdata
from taskdata import setting


@dataclass
class HfConfig:
    data: str | None = setting(None, "A data file, a folder of them, or one from save_to_disk.")
    repo: str | None = setting(None, "Instead of data: a dataset on the Hub, as OWNER/NAME.")
    revision: str | None = setting(None, "The repo's branch, tag or commit.")
    name: str | None = setting(None, "The configuration, for a dataset that has several.")
    data_files: dict[str, list[str]] = setting({}, "Each split's files or globs, below the folder.")
    options: dict[str, Any] = setting({}, "More arguments of load_dataset, as {sep: ';'} for CSV.")
    train_subset: str | None = setting(None, "Overrides dataset.train_subset for this data.")
    valid_subset: str | None = setting(None, "Overrides dataset.valid_subset for this data.")
    columns: dict[str, str] = setting(
        {}, "The column for each key of a sample, as {source: image}. By default all, as named."
    )
    size_column: str | None = setting(
        None, "A column of sizes, or of lists whose lengths are the sizes. It turns on max_tokens."
    )
    transform: str | None = setting(
        None, "A function from sample to sample, as package.module:function."
    )
    input_size: int | None = setting(
        None, "Resize and crop images to squares of this side.", at_least=1
    )
    sample_rate: int = setting(16_000, "Resample audio to this rate.", at_least=1)

    def check(self) -> None:
        if bool(self.data) == bool(self.repo):
            raise taskdata.ConfigError("set either data, for files, or repo, for the Hub.")
        for key in sorted(self.options.keys() & {"split", "streaming"}):
            raise taskdata.ConfigError(
                f"options.{key} is not supported: a plan needs whole splits on disk. Remove it."
            )
        if self.revision and not self.repo:
            raise taskdata.ConfigError("revision is for a repo on the Hub. Remove it.")
