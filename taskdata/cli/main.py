"""`taskdata COMMAND`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from taskdata.cli import plugins
from taskdata.cli.console import run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="taskdata", epilog="To train, run taskdata-train.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    listing = commands.add_parser("plugins", help="list the installed components")
    listing.add_argument("--json", action="store_true", help="print JSON")
    listing.add_argument("--debug", action="store_true", help="show the traceback of an error")
    listing.set_defaults(run=plugins.run)
    arguments = parser.parse_args(argv)
    return run_command(lambda: arguments.run(arguments), arguments.debug)
