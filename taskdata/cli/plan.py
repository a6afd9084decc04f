"""`taskdata plan`."""

from __future__ import annotations

import argparse
import json
import logging
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from taskdata.cli.console import importing_torch
from taskdata.cli.run_arguments import add_run_arguments, read_config, read_given
from taskdata.config.schema import check_values
from taskdata.errors import printable

logger = logging.getLogger(__name__)

SUMMARY = "Show the mix that a run will get, or the samples of one update. Reads sizes only."

_MOST_RANKS, _MOST_UPDATES = 1_000_000, 10**15

#: What `--json` prints, and the lines that are printed without it.
_Answer = tuple[dict[str, Any], Iterable[str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("--world-size", metavar="N", type=int, help="the number of ranks; 1 by default")
    add("--update", metavar="U", type=int, help="list the samples of this update, counted from 1")
    add("--run-dir", metavar="DIR", help="answer for this run, by what it recorded at each start")
    add("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> None:
    check_values(arguments.world_size, "--world-size", {"at_least": 1, "at_most": _MOST_RANKS})
    check_values(arguments.update, "--update", {"at_least": 1, "at_most": _MOST_UPDATES})
    report, lines = _of_new_run(arguments) if arguments.run_dir is None else _of_run(arguments)
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(map(printable, lines)))


def _of_new_run(arguments: argparse.Namespace) -> _Answer:
    from taskdata.tools.plan import text as plan_text
    from taskdata.tools.plan.forecast import forecast
    from taskdata.tools.plan.replay import update_of_new_run

    cfg, world_size = read_config(arguments), arguments.world_size or 1
    if arguments.update:
        update = update_of_new_run(cfg, world_size, arguments.update)
        return asdict(update), plan_text.describe_update(update)
    found = forecast(cfg, world_size, plan_text.STRIP_WIDTH)
    has_bars = (sys.stdout.encoding or "").lower().startswith("utf")
    bars = plan_text.BARS if has_bars else plan_text.PLAIN_BARS
    return asdict(found), plan_text.describe_forecast(found, bars)


def _of_run(arguments: argparse.Namespace) -> _Answer:
    from taskdata.runs.run_folder import read_starts
    from taskdata.tools.plan import text as plan_text
    from taskdata.tools.plan.replay import update_of_run

    run_dir, given = Path(arguments.run_dir).expanduser(), read_given(arguments)
    if given or arguments.world_size:
        logger.warning(
            "With --run-dir, the ranks, the mix and all keys outside task and storage are those "
            "that the run recorded"
        )
    if not arguments.update:
        starts = read_starts(run_dir).values()
        return {"starts": [asdict(start) for start in starts]}, plan_text.describe_starts(starts)
    with importing_torch():
        update = update_of_run(run_dir, given, arguments.update)
    return asdict(update), plan_text.describe_update(update)
