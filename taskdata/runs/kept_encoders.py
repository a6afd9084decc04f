"""A run keeps every encoder that it has had, so that dropping a sub-task loses no weights."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from taskdata.config.saved import saved_component
from taskdata.errors import blame
from taskdata.models.data2vec_config import Data2VecMultiConfig
from taskdata.registry import ENCODERS
from taskdata.runs.checkpoints import peek_newest, read_state
from taskdata.runs.providers import saved_components
from taskdata.runs.ranks import Ranks

logger = logging.getLogger(__name__)


def with_kept_encoders(cfg: Any, given: Any, run_dir: Path, ranks: Ranks) -> Any:
    """`cfg` is what the task has made of the user's model config, `given`."""
    if not isinstance(cfg, Data2VecMultiConfig):
        return cfg
    state = ranks.on_first(lambda: (newest := peek_newest(run_dir)) and read_state(newest))
    if not state or state["model"]["_name"] != cfg._name:
        return cfg
    encoders = dict(cfg.modalities)
    for mode, saved in state["model"]["modalities"].items():
        if mode in encoders:
            encoders[mode] = _with_saved_maxima(encoders[mode], given.modalities.get(mode), saved)
            continue
        with blame(f'The run in {run_dir} keeps its encoder for "{mode}"'), saved_components(state):
            encoders[mode] = saved_component(ENCODERS, saved, f"model.modalities.{mode}", mode)
        logger.info('No sub-task has the mode "%s". Its encoder is kept, and not trained', mode)
    modes = sorted(encoders)
    return replace(cfg, modalities={m: encoders[m] for m in modes}, supported_modalities=modes)


def added_modes(cfg: Any, saved: Mapping[str, Any]) -> set[str]:
    if not isinstance(cfg, Data2VecMultiConfig) or saved["_name"] != cfg._name:
        return set()
    return cfg.modalities.keys() - saved["modalities"].keys()


def _with_saved_maxima(encoder: Any, given: Any, saved: Mapping[str, Any]) -> Any:
    """The sub-task with the longest samples may be gone, but its positions have weights."""
    maxima = {
        key: max(value, saved[key])
        for key, value in vars(encoder).items()
        if key.startswith("max_") and getattr(given, key, None) is None
        if isinstance(value, int) and isinstance(saved.get(key), int)
    }
    return replace(encoder, **maxima)
