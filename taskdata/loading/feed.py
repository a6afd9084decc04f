"""Makes a batch from a sub-task's dataset. This is all that runs in a worker."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from taskdata.errors import DataError, SampleError, summarise
from taskdata.loading.collators import is_numeric_array
from taskdata.loading.dataset import Dataset, Draw
from taskdata.loading.tracing import each_sample, name_batch

Batch = dict[str, Any]
_MODEL_INPUTS = ("source", "padding_mask", "precomputed_mask")
_RESERVED = frozenset({"subtask", "filler", "ends_update", "nsentences"})


@dataclass(frozen=True)
class Feed:
    dataset: Dataset
    mode: str
    training: bool
    batch_shape: Callable[[np.ndarray, int, bool], tuple[int, int]] | None = None

    def make_batch(self, ids: np.ndarray, sample_key: int) -> Batch:
        dataset = self.dataset
        shape = self.batch_shape(ids, sample_key, self.training) if self.batch_shape else None
        try:
            batch = dataset.read(Draw(ids, sample_key, self.training, shape=shape))
            self._check_keys(batch, ids)
        except SampleError:
            raise
        except Exception as error:
            self.load_singly(ids)
            addresses = name_batch(ids, dataset.address)
            raise SampleError(f"The batch of {addresses}: {summarise(error)}") from error
        if "net_input" not in batch:
            batch["net_input"] = {key: batch[key] for key in _MODEL_INPUTS if key in batch}
        batch["net_input"]["mode"] = self.mode
        if "ntokens" not in batch:
            batch["ntokens"] = len(ids) if dataset.sizes is None else dataset.sizes[ids]
        if not isinstance(batch["ntokens"], int):
            batch["ntokens"] = int(np.asarray(batch["ntokens"]).sum())
        return {**batch, "id": ids, "nsentences": len(ids)}

    def load_singly(self, ids: np.ndarray) -> None:
        """Raises an error that names the first of these samples that cannot be loaded."""
        each_sample(ids, lambda index: self.dataset.load(np.array([index])), self.dataset.address)

    def _check_keys(self, batch: Batch, ids: np.ndarray) -> None:
        taken = sorted(_RESERVED.intersection(batch))
        # A sample may state its own index as its id, as fairseq's do.
        if "id" in batch and not np.array_equal(batch["id"], ids):
            taken.append("id")
        if taken:
            raise DataError(f"the key \"{taken[0]}\" is the iterator's own. Rename the dataset's.")


def as_tensors(batch: Batch) -> Batch:
    """Turns the arrays of a batch into tensors, in place and where possible without copying."""
    import torch

    for key, value in batch.items():
        if isinstance(value, dict):
            as_tensors(value)
        elif is_numeric_array(value):
            shareable = value.flags.writeable and value.flags.c_contiguous
            batch[key] = torch.from_numpy(value if shareable else value.copy())
    return batch


def as_arrays(batch: Batch) -> Batch:
    """The reverse, for crossing between processes, which arrays do without being pickled."""
    for key, value in batch.items():
        if isinstance(value, dict):
            as_arrays(value)
        elif type(value).__name__ == "Tensor":
            with suppress(RuntimeError, TypeError):  # NumPy lacks bfloat16, for one.
                batch[key] = value.numpy()
    return batch
