"""`--workers`, for commands that have the machine to themselves."""

from __future__ import annotations

import argparse
import os

from taskdata.config.schema import check_values

_MOST_BY_DEFAULT = 16


def add_workers_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers",
        metavar="N",
        type=int,
        help=f"how many work at once; by default one for each core, up to {_MOST_BY_DEFAULT}",
    )


def worker_count(arguments: argparse.Namespace) -> int:
    check_values(arguments.workers, "--workers", {"at_least": 1, "at_most": 1024})
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return arguments.workers or min(cores or 1, _MOST_BY_DEFAULT)
