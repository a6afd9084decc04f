"""What a field must do."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable

import numpy as np

from taskdata.config.load import load_config
from taskdata.loading.dataset import Draw, ids_of
from taskdata.tasks.setup import setup_task
from taskdata.testing.checks import check_task
from taskdata.testing.trial import failing_as, require

_SAMPLES_COMPARED = 16


def check_field(name: str, data: str | os.PathLike[str], overrides: Iterable[str] = ()) -> None:
    """Checks that a field keeps the guarantees, in the task `paired`.

    A sample must be the same alone as in a batch, and no longer than its `size` says. The task must
    then pass all of `check_task`.

    Args:
        name: The field's registered name. It reads the column of that name by default.
        data: A small corpus.
        overrides: Strings of the form `KEY=VALUE`, such as `task.fields.NAME.column=...`.

    Raises:
        AssertionError: The field fails a check.
    """
    subject = f'The field "{name}"'
    keys = [f"task.data={json.dumps(os.fspath(data))}", f"task.fields.{name}._name={name}"]
    keys += [overrides] if isinstance(overrides, str) else overrides
    with failing_as(f"{subject} fails"):
        cfg = load_config(None, [*keys, "task._name=paired"])
        task = setup_task(cfg)
        task.load_dataset(cfg.dataset.train_subset)
        dataset = task.dataset(cfg.dataset.train_subset)
        ids = ids_of(dataset).astype(np.int64)
        draw = Draw(ids[:_SAMPLES_COMPARED], 1, training=True)
        together = dataset.transform(dataset.load_for(draw), draw)["fields"][name]
        for row, index in enumerate(draw.ids.tolist()):
            one = draw.only(index)
            alone = np.asarray(
                dataset.transform(dataset.load_for(one), one)["fields"][name]["source"][0]
            )
            among = np.asarray(together["source"][row])
            among = among[: int(together["lengths"][row])] if "lengths" in together else among
            require(
                np.array_equal(alone, among, equal_nan=True),
                f"{subject} gives {dataset.address(index)} otherwise alone than in a batch. Take "
                "all chance from the draw, and mark any padding in padding_mask.",
            )
            is_counted = dataset.sizes is not None and "lengths" in together
            require(
                not is_counted or len(alone) <= max(dataset.sizes[index], 1),
                f"{subject} gives more steps of {dataset.address(index)} than its size says, and "
                "so would go over max_tokens.",
            )
    check_task("paired", keys)
