"""`taskdata preview`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from taskdata.cli.console import out_path
from taskdata.cli.run_arguments import add_run_arguments, read_config
from taskdata.config.schema import check_values
from taskdata.errors import ConfigError, printable
from taskdata.system.files import in_the_way, is_replaceable, require_writable, write_output

SUMMARY = "Write one web page with the mix, the lengths, and real batches under their masks."

_PAGE = rb'(?s).{0,1000}<meta name="generator" content="taskdata preview">'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    add = parser.add_argument
    add("--out", metavar="FILE.html", required=True, help="the page to write")
    add("--world-size", metavar="N", type=int, default=1, help="the run's ranks; 1 by default")
    add("--batches", metavar="N", type=int, default=2, help="of each sub-task; 2 by default")
    add("--samples", metavar="N", type=int, help="of each batch; by default a few lines' worth")
    add("--json", action="store_true", help="print the page's figures and addresses, as JSON")


def run(arguments: argparse.Namespace) -> None:
    check_values(arguments.world_size, "--world-size", {"at_least": 1, "at_most": 1_000_000})
    check_values(arguments.batches, "--batches", {"at_least": 0, "at_most": 100})
    check_values(arguments.samples, "--samples", {"at_least": 1})
    out = out_path(arguments.out)
    _require_page(out)
    cfg = read_config(arguments)

    from taskdata.tools.preview.page import render
    from taskdata.tools.preview.report import preview

    report = preview(cfg, arguments.world_size, arguments.batches, arguments.samples)
    _require_page(out)
    write_output(out, page := render(report))
    if not arguments.json:
        print(printable(f"Wrote {out} ({max(len(page) / 1e6, 0.1):.1f} MB). Open it in a browser."))
        return
    for subtask in report["subtasks"].values():
        for sample in (sample for batch in subtask["shown"] for sample in batch["samples"]):
            del sample["view"]
    print(json.dumps({"out": str(out), **report}, indent=2))


def _require_page(out: Path) -> None:
    """A browser goes by the ending, and a slip of the hand must not replace a config or data."""
    require_writable(out)
    if out.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--out is {out}. Give a name that ends in .html.")
    if out.is_file() and not is_replaceable(out, _PAGE):
        raise in_the_way(out, "--out")
