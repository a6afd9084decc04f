"""`taskdata COMMAND`.

A command is a module with `SUMMARY`, `add_arguments(parser)` and `run(arguments)`, which may return
an exit code. All are imported for `--help`, so each imports torch, if at all, inside `run`.
"""

from __future__ import annotations

import argparse
import sys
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
from taskdata.errors import excerpt, suggest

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
_TO_TRAIN = "To train, run taskdata-train."


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="taskdata", epilog=_TO_TRAIN)
    add_version_flag(parser)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(
            name, help=command.SUMMARY, description=command.SUMMARY, allow_abbrev=False
        )
        command.add_arguments(subparser)
        add_debug_flag(subparser)
        subparser.set_defaults(run=command.run, parser=subparser)
    words = sys.argv[1:] if argv is None else argv
    if words and words[0] not in {*COMMANDS, "-h", "--help", "--version"}:
        parser.exit(2, f"error: {_no_command(words[0])}\n")
    return run_command(*parser.parse_known_args(words))


def _no_command(word: str) -> str:
    if word.startswith("-"):
        return f"The command comes before any flag. {suggest('', COMMANDS)} {_TO_TRAIN}"
    is_training = any(part in word for part in ("train", "tune"))
    advice = _TO_TRAIN if is_training else suggest(word, COMMANDS)
    return f'There is no command "{excerpt(word)}". {advice}'
