"""`taskdata-train`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from taskdata.cli.console import is_first_rank, run_command
from taskdata.cli.key_help import model_help, task_help
from taskdata.cli.run_arguments import (
    add_run_arguments,
    checked_config,
    generate_if_demo,
    read_given,
    take_leftovers,
)
from taskdata.cli.start_up import importing_torch
from taskdata.cli.user_dir import import_user_dir
from taskdata.config.secrets import public_yaml
from taskdata.tools.demo import recipe


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, unknown = parser.parse_known_intermixed_args(argv)
    return run_command(lambda: _run(parser, arguments, unknown), arguments.debug)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="taskdata-train",
        description="Train a model, or go on from the last checkpoint in checkpoint.save_dir. "
        "For several ranks: torchrun --nproc-per-node N -m taskdata.train ...",
        add_help=False,
        allow_abbrev=False,
    )
    add_run_arguments(parser)
    add = parser.add_argument
    add("--print-config", action="store_true", help="print the resulting config and exit")
    add("--debug", action="store_true", help="show the traceback of an error")
    add("-h", "--help", action="store_true", help="show this and the task's keys")
    add("--help-model", action="store_true", help="show the model's keys")
    return parser


def _run(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, unknown: list[str]
) -> None:
    take_leftovers(parser, arguments, unknown)
    for user_dir in arguments.user_dir or []:
        import_user_dir(user_dir)
    given = read_given(arguments)
    if arguments.help or arguments.help_model:
        print(
            f"{parser.format_help()}\n{task_help(given)}" if arguments.help else model_help(given)
        )
        return
    with importing_torch():
        cfg = checked_config(given, arguments, goes_on=True)
        if arguments.print_config:
            print(public_yaml(cfg), end="")
            return

        # Imported late, so that --help answers at once.
        import torch._dynamo  # noqa: F401  The optimizer would import it.

        from taskdata.training.launch import train

    generate_if_demo(given)
    if train(cfg, arguments.debug) and recipe.is_demo(given) and is_first_rank():
        print(recipe.FAREWELL)
