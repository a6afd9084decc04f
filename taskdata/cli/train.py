"""`taskdata-train`."""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Sequence

from taskdata.cli.console import is_first_rank, run_command
from taskdata.cli.key_help import model_help, task_help
from taskdata.cli.start_up import importing_torch
from taskdata.cli.user_dir import add_user_dir_flag, import_user_dir
from taskdata.config.load import config_from, read_sources, task_name
from taskdata.config.secrets import public_yaml
from taskdata.config.sources import Tree, leaves
from taskdata.demo import recipe
from taskdata.errors import ConfigError, suggest
from taskdata.from_fairseq.recipe import read_recipe, translate_recipe

logger = logging.getLogger(__name__)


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
    add = parser.add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="config keys, which win over the file")
    add(
        "--task", metavar="NAME", action="append", help="the task, unless the config has task._name"
    )
    add("--config", metavar="FILE", action="append", help="a YAML config; later ones win")
    add("--fairseq-config", metavar="FILE", action="append", help="a fairseq data2vec 2.0 recipe")
    add_user_dir_flag(parser)
    add("--print-config", action="store_true", help="print the resulting config and exit")
    add("--debug", action="store_true", help="show the traceback of an error")
    add("-h", "--help", action="store_true", help="show this and the task's keys")
    add("--help-model", action="store_true", help="show the model's keys")
    return parser


def _run(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, unknown: list[str]
) -> None:
    if unknown:
        flags = [word.strip("[]") for word in parser.format_usage().split() if "[--" in word]
        raise ConfigError(
            f"There is no flag {unknown[0]}. {suggest(unknown[0], flags)} "
            "Settings are KEY=VALUE, such as optimization.max_update=100."
        )
    for user_dir in arguments.user_dir or []:
        import_user_dir(user_dir)
    given = _read_given(arguments)
    if arguments.help or arguments.help_model:
        print(
            f"{parser.format_help()}\n{task_help(given)}" if arguments.help else model_help(given)
        )
        return
    is_demo = recipe.is_demo(given)
    with importing_torch():
        if not arguments.fairseq_config:  # A recipe describes its model in full.
            given = _with_starting_model(given)
        cfg = config_from(recipe.with_demo(given) if is_demo else given)
        if is_demo and is_first_rank():
            print(recipe.banner(), file=sys.stderr, flush=True)
        if arguments.print_config:
            print(public_yaml(cfg), end="")
            return

        # Imported late, so that --help answers at once.
        import torch._dynamo  # noqa: F401  The optimizer would import it.

        from taskdata.demo.corpus import ensure_corpus
        from taskdata.training.launch import train

    if is_demo:
        ensure_corpus(recipe.corpus_folder())
    if train(cfg, arguments.debug) and is_demo and is_first_rank():
        print(recipe.FAREWELL)


def _read_given(arguments: argparse.Namespace) -> Tree:
    settings = [text.lstrip("+") for text in arguments.overrides if not text.startswith("~")]
    overriding = task_name(read_sources([], settings))
    tasks: set[str] = {*(arguments.task or []), *([overriding] if overriding else [])}
    if len(tasks) > 1:
        raise ConfigError(f"The tasks {' and '.join(sorted(tasks))} are both named. Keep one.")
    overrides = [*arguments.overrides, *(f"task._name={task}" for task in tasks)]
    if not arguments.fairseq_config:
        return read_sources(arguments.config or [], overrides)
    if arguments.config:
        raise ConfigError(
            "--config and --fairseq-config do not mix. Pass each file with --fairseq-config, or "
            "first save the recipe as our own YAML with --print-config."
        )
    given, remarks = translate_recipe(read_recipe(arguments.fairseq_config, overrides))
    for remark in remarks:
        logger.warning("%s", remark)
    return given


def _with_starting_model(given: Tree) -> Tree:
    """A file of fairseq's comes with no config.yaml, so the model's keys default to its own."""
    if dict(leaves(given)).get("checkpoint.finetune_from_model") is None:
        return given
    from taskdata.from_fairseq.checkpoint import with_saved_model

    path = config_from({**given, "model": None}).checkpoint.finetune_from_model
    return with_saved_model(given, path or "")
