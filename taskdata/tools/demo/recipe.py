"""When the demo applies, its config, and what it says."""

from __future__ import annotations

from pathlib import Path

from taskdata.config.load import task_name
from taskdata.config.sources import Tree, as_group, merge
from taskdata.system.cache_folder import cache_folder
from taskdata.tasks.multimodal import BUILT_IN_TASKS

_SUBTASK_KEYS = (*BUILT_IN_TASKS, "extra")

FAREWELL = """
That was the DEMO, on generated data. To train on your own:

  taskdata-train --task multimodal_pretraining \\
    task.audio.data=SPEECH_FOLDER task.image.data=PHOTO_FOLDER task.text.data=TEXT_FILE \\
    optimization.max_update=1000 checkpoint.save_dir=run
"""


def corpus_folder() -> Path:
    return cache_folder() / "demo-corpus-v1"


def is_demo(given: Tree) -> bool:
    """Only a config that says nothing at all of any sub-task gets generated data."""
    if task_name(given) != "multimodal_pretraining":
        return False
    task = as_group(given["task"])
    return all(task.get(key) is None for key in BUILT_IN_TASKS) and not task.get("extra")


def with_demo(given: Tree) -> Tree:
    """`given`, laid over the demo's own settings."""
    folder = corpus_folder()
    task = {k: v for k, v in as_group(given["task"]).items() if k not in _SUBTASK_KEYS}
    demo = {
        "common": {"log_interval": 50},
        "task": {
            "_name": "multimodal_pretraining",
            "audio": {"data": str(folder / "audio")},
            "image": {"data": str(folder / "image"), "input_size": 96},
            "text": {"data": str(folder / "text"), "tokens_per_sample": 64},
        },
        "dataset": {"validate_interval": 2},
        "optimization": {"max_update": 500, "lr": [0.002]},
        "checkpoint": {"save_dir": "demo-run", "save_interval": 2},
    }
    sizes = {"audio": {"max_tokens": 300_000}, "text": {"max_tokens": 1024}}
    groups = (task, given.get("dataset"))
    has_limits = any(
        isinstance(group, dict) and group.get(key) is not None
        for group in groups
        for key in ("max_tokens", "batch_size")
    )
    return merge(demo, {} if has_limits else {"task": sizes}, {**given, "task": task})


def banner() -> str:
    rule = "=" * 78
    return (
        f"{rule}\n"
        "DEMO: no sub-task is configured, so this uses GENERATED data:\n"
        f"melodies, patterns and toy sentences in {corpus_folder()}\n"
        "For your own data, set task.audio.data, task.image.data or task.text.data.\n"
        f"{rule}"
    )
