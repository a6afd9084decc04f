"""`taskdata predict`."""

from __future__ import annotations

import argparse
import json
import sys

from taskdata.cli.console import add_user_dir_flag, add_workers_flag, importing_torch, worker_count
from taskdata.config.schema import check_values
from taskdata.errors import DataError

SUMMARY = "Transcribe, classify or embed files with a model, as a JSON line for each."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="an export, a run's folder or a checkpoint")
    add("files", metavar="FILE", nargs="+", help="a file, a folder or a glob. Text goes by lines")
    add("--subtask", metavar="NAME", help="NAME or NAME.FIELD, if several take the files")
    add("--batch-size", metavar="N", type=int, default=32, help="the most samples at a time")
    add("--transform", metavar="MODULE:FUNCTION", help="the run's transform, if it had one")
    add("--cpu", action="store_true", help="use the CPU even where there is a GPU")
    add_workers_flag(parser)
    add_user_dir_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    check_values(arguments.batch_size, "--batch-size", {"at_least": 1})
    with importing_torch():
        import torch

        from taskdata.modalities.user_transforms import imported
        from taskdata.runs.restore import load_model, saved_preprocessor
        from taskdata.system.progress import progress_bar
        from taskdata.tools.predict import Predictor

    transform = imported("--transform", arguments.transform) if arguments.transform else None
    preprocess, model = saved_preprocessor(arguments.model), load_model(arguments.model)
    model.to("cuda" if torch.cuda.is_available() and not arguments.cpu else "cpu")
    limits = arguments.batch_size, worker_count(arguments)
    predictor = Predictor(model, preprocess, arguments.subtask, transform, *limits)
    inputs, failures, last = predictor.find(arguments.files), 0, None
    first: dict[str, str] = {}
    with progress_bar("predicting", len(inputs), "file") as bar:
        for line in predictor.lines(inputs):
            bar.write(json.dumps(line), sys.stdout)
            bar.update(line["file"] != last)
            last = line["file"]
            if "error" in line:
                failures, first = failures + 1, first or line
    if failures:
        raise DataError(
            f"{first['file']}: {first['error'].rstrip('.')}. "
            f'The lines of those that failed ({failures:,}) have "error".'
        )
