"""`taskdata check`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from taskdata.cli.console import add_workers_flag, out_path, setting_argument, worker_count
from taskdata.cli.run_arguments import add_run_arguments, read_config
from taskdata.config.load import with_changes
from taskdata.errors import printable
from taskdata.system.wording import count_of
from taskdata.tools.check import KINDS

SUMMARY = "Decode every sample, and list those that are broken, silent or there twice."

_SHOWN_OF_EACH_KIND = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("--out", metavar="DIR", default="exclude", help='where the lists go; "exclude" by default')
    add(
        "--allow",
        metavar="KIND",
        action="append",
        help=f"do not take this for a fault: {', '.join(KINDS[2:])}, or a plugin's kind",
    )
    add_workers_flag(parser)
    add("--json", action="store_true", help="print every finding, as JSON")


def run(arguments: argparse.Namespace) -> int:
    from taskdata.tasks.setup import setup_task
    from taskdata.tools.check.report import check

    workers, out = worker_count(arguments), out_path(arguments.out)
    cfg = read_config(arguments)
    # So that it lists every broken line of text, where a run would stop.
    lenient: dict[Any, Any] = {
        ("dataset", "on_error"): "skip",
        ("dataset", "max_errors"): sys.maxsize,
    }
    report = check(setup_task(with_changes(cfg, lenient)), workers, arguments.allow or (), out)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print("\n".join(map(printable, _describe(report, cfg.dataset.max_errors))))
    return 1 if report["faults"] else 0


def _describe(report: dict[str, Any], max_errors: int) -> Iterator[str]:
    for name, subtask in report["subtasks"].items():
        yield from (
            f"{name} {split}: {found['data']}" for split, found in subtask["splits"].items()
        )
    yield ""
    settings = []
    for name, subtask in report["subtasks"].items():
        for split, found in subtask["splits"].items():
            yield from _describe_split(f"{name} {split}", found)
        if any(f["id"] >= 0 for found in subtask["splits"].values() for f in found["faults"]):
            settings.append(setting_argument(f"{subtask['key']}.exclude", subtask["exclude"]))
    if lines := report["broken_lines"]:
        settings += [
            "dataset.on_error=skip",
            *[f"dataset.max_errors={lines}"] * (lines > max_errors),
        ]
    yield ""
    if not settings:
        yield "No faults."
        return
    yield f"Samples with faults: {report['faults']:,}. Mend them, or leave them out with:"
    yield from (f"  {setting}" for setting in settings)


def _describe_split(title: str, found: dict[str, Any]) -> Iterator[str]:
    figures = [count_of(found["samples"], "sample")]
    if found["excluded"]:
        figures.append(f"{found['excluded']:,} more excluded")
    if len(found.get("rates", ())) == 1:
        figures += (f"{rate} Hz" for rate in found["rates"])
    if "tokens" in found:
        share = found["unknown_tokens"] / found["tokens"]
        figures.append(f"{found['tokens']:,} tokens, {share:.1%} unknown")
    yield f"{title}: {', '.join(figures)}"
    for kind in dict.fromkeys([*KINDS, *(fault["kind"] for fault in found["faults"])]):
        if faults := [fault for fault in found["faults"] if fault["kind"] == kind]:
            yield f"  {kind}: {len(faults):,}"
            yield from (f"    {f['address']}: {f['cause']}" for f in faults[:_SHOWN_OF_EACH_KIND])
        if len(faults) > _SHOWN_OF_EACH_KIND:
            yield "    ... --json lists them all."
    yield from (f"  {kind}: {count:,}, allowed" for kind, count in found["allowed"].items())
    for kind, text in found["warnings"].items():
        yield f"  warning, {kind}: {text}."
