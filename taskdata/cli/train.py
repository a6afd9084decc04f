"""`taskdata-train`."""

from __future__ import annotations

import argparse
import itertools
import textwrap
from collections.abc import Sequence

from taskdata.cli import run_arguments
from taskdata.cli.console import (
    add_debug_flag,
    add_version_flag,
    importing_torch,
    is_first_rank,
    run_command,
)
from taskdata.config.describe import describe, describe_general_groups, format_keys, most_needed
from taskdata.config.load import default_model, task_name
from taskdata.config.parsing import complete_component
from taskdata.config.saved import public_yaml
from taskdata.config.sources import Tree
from taskdata.registry import MODELS, TASKS
from taskdata.tools.demo import recipe


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(*_parser().parse_known_intermixed_args(argv))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="taskdata-train",
        description="Train a model, or go on from the last checkpoint in checkpoint.save_dir. "
        "For several ranks: torchrun --nproc-per-node N -m taskdata.train ...",
        add_help=False,
        allow_abbrev=False,
    )
    run_arguments.add_run_arguments(parser)
    add = parser.add_argument
    add("--print-config", action="store_true", help="print the resulting config and exit")
    add_debug_flag(parser)
    add("-h", "--help", action="store_true", help="show this and the task's keys")
    add("--help-model", action="store_true", help="show the model's keys")
    add_version_flag(parser)
    parser.set_defaults(run=_run, parser=parser)
    return parser


def _run(arguments: argparse.Namespace) -> None:
    given = run_arguments.read_given(arguments)
    if arguments.help or arguments.help_model:
        usage = arguments.parser.format_help()
        print(f"{usage}\n{_task_help(given)}" if arguments.help else _model_help(given))
        return
    with importing_torch():
        cfg = run_arguments.checked_config(given, arguments, goes_on=True)
        if arguments.print_config:
            print(public_yaml(cfg), end="")
            return

        # Imported late, so that --help answers at once.
        import torch._dynamo  # noqa: F401  The optimizer would import it.

        from taskdata.training.launch import train

    run_arguments.generate_if_demo(given)
    if train(cfg, arguments.debug) and recipe.is_demo(given) and is_first_rank():
        print(recipe.FAREWELL)


def _task_help(given: Tree) -> str:
    """The chosen task's keys and the general ones. It imports no model, and so no torch."""
    groups = {f"{name} keys": list(keys) for name, keys in describe_general_groups(given)}
    if task_name(given) is None:
        tasks = textwrap.fill(f"tasks: {', '.join(TASKS.names())}", 80, subsequent_indent="  ")
        parts = [f"{tasks}\nAdd --task NAME to see that task's keys, such as where its data is."]
    else:
        tree = complete_component(TASKS, given["task"], "task", None)
        parts, groups = (
            [],
            {f"keys of the task {tree['_name']}": [*describe(tree, "task")]} | groups,
        )
    needed = most_needed(itertools.chain(*groups.values()))
    parts.append(format_keys("keys that most runs need", needed))
    parts.append("--help-model shows the model's keys, such as its size. All others follow.")
    return "\n\n".join([*parts, *itertools.starmap(format_keys, groups.items())])


def _model_help(given: Tree) -> str:
    task = task_name(given)
    name = default_model(task) if task else "data2vec_multi"
    tree = complete_component(MODELS, given.get("model") or {}, "model", name)
    keys = format_keys(f"keys of the model {tree['_name']}", describe(tree, "model"))
    return f"{keys}\n\nmodel._name picks one of: {', '.join(MODELS.names())}"
