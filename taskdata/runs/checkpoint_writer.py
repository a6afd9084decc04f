"""Writes a run's checkpoints in a thread, one at a time and in order, while training goes on."""

from __future__ import annotations

import json
import logging
import socket
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from taskdata.runs import checkpoints
from taskdata.runs.tensor_files import TensorShare, share_of
from taskdata.system.memory import free_bytes
from taskdata.system.ranks import Ranks

logger = logging.getLogger(__name__)

_MOST_OF_FREE_MEMORY = 0.5


class CheckpointWriter:
    """All ranks make the same calls. Leaving it as a context waits for what is under way.

    The thread has a process group of its own, so its collectives cannot meet those of training.
    """

    def __init__(self, ranks: Ranks, keep: int, timeout_seconds: float) -> None:
        self._ranks, self._keep = ranks.with_own_group(timeout_seconds), keep
        self._ranks_on_node = ranks.gather(node := socket.gethostname()).count(node)
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._latest: Future[None] | None = None
        self._share = TensorShare({}, [], "")
        #: Kept from save to save: mapping new memory takes longer than filling it.
        self._copies: dict[str, torch.Tensor] = {}
        self._has_warned = False

    def __enter__(self) -> CheckpointWriter:
        return self

    def __exit__(self, _: object, error: BaseException | None, *rest: object) -> None:
        try:
            if not isinstance(error, KeyboardInterrupt):
                self.wait()
        except Exception as failure:
            if error is None or error is failure:
                raise
            logger.warning("%s", failure)  # It must not hide what has stopped training.
        finally:
            self._share.tensors.clear()  # After a second Ctrl-C, the write ends at its next tensor.
            self._thread.shutdown(wait=False)

    def save(
        self,
        target: Path,
        tensors: Mapping[str, torch.Tensor],
        state: Mapping[str, Any],
        input_files: Mapping[str, str],
        best: Path | None,
        wait: bool,
    ) -> None:
        """Once this returns, the arguments may change. With `wait`, nothing is copied."""
        started = time.perf_counter()
        self.wait()
        share = self._share = share_of(tensors, self._ranks)
        is_copied = not wait and self._copy_to_host(share.tensors)
        texts = {**input_files, checkpoints.STATE: json.dumps(state, indent=1)}
        paused = time.perf_counter() - started

        def write() -> None:
            checkpoints.save_checkpoint(target, share, texts, self._ranks)
            share.tensors.clear()
            pause = f", of which training waited {paused:.2f} s" if is_copied else ""
            logger.info("Saved %s in %.2f s%s", target, time.perf_counter() - started, pause)

        self._queue(write, target.parent, best)
        if not is_copied:
            self.wait()

    def amend(self, target: Path, changes: Mapping[str, Any], best: Path | None) -> None:
        """Takes effect once `target` is whole. `changes` must stay as they are."""

        def write() -> None:
            checkpoints.on_first(self._ranks, lambda: checkpoints.amend_state(target, changes))

        self._queue(write, target.parent, best)

    def wait(self) -> None:
        """Raises what a write has failed with."""
        if self._latest is not None:
            self._latest.result()

    def raise_if_failed(self) -> None:
        if self._latest is not None and self._latest.done():
            self.wait()

    def _queue(self, write: Callable[[], None], run_dir: Path, best: Path | None) -> None:
        earlier = self._latest

        def write_and_prune() -> None:
            if earlier is not None:
                earlier.result()  # After a failure, nothing more is written or pruned.
            write()
            checkpoints.on_first(self._ranks, lambda: checkpoints.prune(run_dir, self._keep, best))

        self._latest = self._thread.submit(write_and_prune)

    def _copy_to_host(self, tensors: dict[str, torch.Tensor]) -> bool:
        """Replaces each by a copy, if they fit. Ranks need not agree on that: one just waits."""
        copies = self._copies = {
            name: copy
            for name, copy in self._copies.items()
            if name in tensors and _layout(copy) == _layout(tensors[name])
        }
        needed = self._ranks_on_node * sum(tensors[n].nbytes for n in tensors.keys() - copies)
        if needed and needed > _MOST_OF_FREE_MEMORY * (free := free_bytes()):
            if not self._has_warned:
                logger.warning(
                    "Training waits for each checkpoint: a copy to write meanwhile needs %s MB, "
                    "and this node has only %s MB of memory free",
                    *(f"{size / 1e6:,.0f}" for size in (needed, free)),
                )
            self._copies, self._has_warned = {}, True
            return False
        for name, tensor in tensors.items():
            if name not in copies:
                copies[name] = torch.empty_like(tensor, device="cpu")
            # It blocks, after the device's queued work, so the thread never needs the device.
            tensors[name] = copies[name].copy_(tensor)
        return True


def _layout(tensor: torch.Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype
