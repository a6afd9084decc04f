"""`taskdata COMMAND`.

A command is a module with `SUMMARY`, `add_arguments(parser)` and `run(arguments)`, which may return
an exit code. All are imported for `--help`, so each imports torch, if at all, inside `run`.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from taskdata.cli import (
    check,
    evaluate,
    export,
    new_plugin,
    plan,
    plugins,
    predict,
    prepare,
    preview,
)
from taskdata.cli.console import add_debug_flag, add_version_flag, run_command

COMMANDS = {
    "plan": plan,
    "check": check,
    "preview": preview,
    "prepare": prepare,
    "export": export,
    "evaluate": evaluate,
    "predict": predict,
    "plugins": plugins,
    "new-plugin": new_plugin,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="taskdata", epilog="To train, run taskdata-train.")
    add_version_flag(parser)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(
            name, help=command.SUMMARY, description=command.SUMMARY, allow_abbrev=False
        )
        command.add_arguments(subparser)
        add_debug_flag(subparser)
        subparser.set_defaults(run=command.run, parser=subparser)
    return run_command(*parser.parse_known_args(argv))
