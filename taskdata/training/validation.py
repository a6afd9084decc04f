"""Scores the validation split, with the same figures for any number of ranks."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from taskdata import keys
from taskdata.loading.iterator import GroupedEpochBatchIterator
from taskdata.training.evaluators import Evaluator
from taskdata.training.feeder import Feeder
from taskdata.training.parallel import ParallelModel
from taskdata.training.ranks import Ranks
from taskdata.training.step import loss_row
from taskdata.training.stopping import StopRequest

_BATCHES_BETWEEN_STOP_CHECKS = 16


@torch.no_grad()
def validate(
    parallel: ParallelModel,
    batches: GroupedEpochBatchIterator,
    evaluator: Evaluator,
    ranks: Ranks,
    stop: StopRequest,
    seed: int,
) -> dict[str, dict[str, float]] | None:
    """Each sub-task's figures, or None if a rank was asked to stop meanwhile."""
    parallel.model.eval()
    feeder = Feeder(batches, iter(batches), ranks.device, parallel.model.host_inputs)
    scored = []
    for number, staged in enumerate(feeder, 1):
        batch, ids = staged.batch, staged.batch["id"].tolist()
        # Fillers run too: under FSDP, each rank holds a part of every weight.
        loss = parallel.loss(staged.net_input, keys.derive(seed, "valid", batch["subtask"], ids[0]))
        feeder.stage_next()
        if not batch["filler"]:
            scored.append((batch["subtask"], ids, list(loss.stats), loss_row(loss)))
        if number % _BATCHES_BETWEEN_STOP_CHECKS == 0 and any(ranks.gather(stop.reason)):
            return None

    own = [(subtask, _result(ids, names, row)) for subtask, ids, names, row in scored]
    by_subtask = defaultdict(list)
    for subtask, result in (entry for entries in ranks.gather(own) for entry in entries):
        by_subtask[subtask].append(result)
    return {
        subtask: {
            **evaluator.evaluate(sorted(results, key=lambda result: result["ids"])),
            "samples": sum(len(result["ids"]) for result in results),
        }
        for subtask, results in sorted(by_subtask.items())
    }


def _result(ids: list[int], stat_names: list[str], row: torch.Tensor) -> dict[str, Any]:
    total, count, *stat_sums = row.tolist()
    stats = {name: part / (count or 1) for name, part in zip(stat_names, stat_sums, strict=True)}
    return {"ids": ids, "total": total, "count": count, "stats": stats}
