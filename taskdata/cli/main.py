"""`taskdata COMMAND`.

A command is a module with `SUMMARY`, `add_arguments(parser)` and `run(arguments)`, which may return
an exit code. All are imported for `--help`, so each imports torch, if at all, inside `run`.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from taskdata.cli import check, evaluate, export, new_plugin, plan, plugins, prepare, preview
from taskdata.cli.console import add_debug_flag, run_command
from taskdata.cli.run_arguments import take_leftovers
from taskdata.cli.user_dir import import_user_dir

COMMANDS = {
    "plan": plan,
    "check": check,
    "preview": preview,
    "prepare": prepare,
    "export": export,
    "evaluate": evaluate,
    "plugins": plugins,
    "new-plugin": new_plugin,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="taskdata", epilog="To train, run taskdata-train.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        own = commands.add_parser(
            name, help=command.SUMMARY, description=command.SUMMARY, allow_abbrev=False
        )
        command.add_arguments(own)
        add_debug_flag(own)
        own.set_defaults(run=command.run, parser=own)
    arguments, leftovers = parser.parse_known_args(argv)
    return run_command(lambda: _run(arguments, leftovers), arguments.debug)


def _run(arguments: argparse.Namespace, leftovers: list[str]) -> int | None:
    take_leftovers(arguments.parser, arguments, leftovers)
    for user_dir in getattr(arguments, "user_dir", None) or []:
        import_user_dir(user_dir)
    return arguments.run(arguments)
