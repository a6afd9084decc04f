"""`taskdata evaluate`."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from taskdata.cli.console import add_user_dir_flag, importing_torch, is_first_rank, out_path
from taskdata.errors import ConfigError, printable
from taskdata.evaluation.results import METRICS

SUMMARY = "Score a run's model on a split, on one rank or under torchrun."

_FOR_THE_MODEL = ("run_dir", "split", "subtask", "untrained", "features")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="keys that win over the run's, such as evaluator=linear_probe or task.audio.data=DIR",
    )
    add("--run-dir", metavar="DIR", help="a run's folder, or a checkpoint in it")
    add("--split", metavar="NAME", help="the split to score")
    add("--out", metavar="DIR", required=True, help="where results.jsonl and metrics.json go")
    add("--subtask", metavar="NAME", action="append", help="only this one; may be repeated")
    add("--untrained", action="store_true", help="use the random weights that the run began with")
    add("--features", action="store_true", help="save features even if the evaluator needs none")
    add("--rescore", action="store_true", help="merge and score what --out holds, with no model")
    add("--json", action="store_true", help="print metrics.json")
    add_user_dir_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    _check_flags(arguments)
    out = out_path(arguments.out)
    with importing_torch():
        from taskdata.training.evaluation_run import EvaluationOptions, evaluate_run, rescore

    if not arguments.rescore:
        options = EvaluationOptions(
            run_dir=Path(arguments.run_dir).expanduser(),
            split=arguments.split,
            out=out,
            overrides=arguments.overrides,
            subtasks=arguments.subtask or (),
            untrained=arguments.untrained,
            features=arguments.features,
        )
        evaluate_run(options, arguments.debug)
    elif is_first_rank():
        rescore(out, arguments.overrides)
    if not is_first_rank():
        return
    text = (out / METRICS).read_text()
    if arguments.json:
        print(text, end="")
    else:
        print("\n".join(map(printable, _describe(json.loads(text)["subtasks"]))))
        print(f"\nThe figures and each sample's results are in {printable(str(out))}")


def _check_flags(arguments: argparse.Namespace) -> None:
    if not arguments.rescore and not (arguments.run_dir and arguments.split):
        raise ConfigError("Give --run-dir and --split, or --rescore for results that are in --out.")
    for name in _FOR_THE_MODEL:
        if arguments.rescore and getattr(arguments, name):
            raise ConfigError(f"--rescore runs no model. Leave out --{name.replace('_', '-')}.")


def _describe(subtasks: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    width = max(map(len, subtasks))
    for name, figures in subtasks.items():
        shown = (
            f"{key} {value:,}" if isinstance(value, int) else f"{key} {value:.4f}"
            for key, figure in figures.items()
            if isinstance(value := float("nan") if figure is None else figure, int | float)
        )
        yield f"{name:<{width}} | {' | '.join(shown)}"
