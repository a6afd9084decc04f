"""What commands share: their common flags, their log lines, and short errors with an exit code."""

from __future__ import annotations

import argparse
import gc
import json
import logging
import os
import re
import shlex
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from taskdata import __version__
from taskdata.addresses import redact_text
from taskdata.cli.unknown_flags import advice_on_flag
from taskdata.cli.user_dir import import_user_dir
from taskdata.config.schema import check_values
from taskdata.errors import ConfigError, TaskdataError, exit_code_for, printable
from taskdata.system.cores import MOST_DEFAULT_WORKERS, process_cores


def add_user_dir_flag(parser: argparse.ArgumentParser) -> None:
    """`taskdata` imports these before it runs the command."""
    parser.add_argument(
        "--user-dir", metavar="DIR", action="append", help="your components: a folder or .py file"
    )


def add_workers_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers",
        metavar="N",
        type=int,
        help=f"how many work at once; by default one for each core, up to {MOST_DEFAULT_WORKERS}",
    )


def worker_count(arguments: argparse.Namespace) -> int:
    check_values(arguments.workers, "--workers", {"at_least": 1, "at_most": 1024})
    return arguments.workers or min(process_cores(), MOST_DEFAULT_WORKERS)


@contextmanager
def importing_torch() -> Iterator[None]:
    """Importing torch makes no garbage, and the collector would walk all of it again and again."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def add_debug_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")


def add_version_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--version", action="version", version=f"taskdata {__version__}", help="show the version"
    )


def out_path(given: str) -> Path:
    if "://" in given:
        raise ConfigError("--out must be on this machine. Upload the result afterwards.")
    return Path(os.path.abspath(os.path.expanduser(given)))


def setting_argument(key: str, value: str | int | None) -> str:
    """KEY=VALUE to paste into a shell. Neither it nor the config finds any code in the value."""
    if not isinstance(value, str):
        value = json.dumps(value)
    elif not re.fullmatch(r"/[\w/.{}-]*", value):
        value = json.dumps(re.sub(r"(\\*)\$\{", r"\1\1\\${", value), ensure_ascii=False)
    return shlex.quote(f"{key}={value}")


def run_command(arguments: argparse.Namespace, leftovers: list[str]) -> int:
    """Calls `arguments.run`, which the command's `arguments.parser` has set as a default."""
    logger = logging.getLogger("taskdata")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logger.handlers[:] = [handler]
    logger.propagate = False
    # Every rank would say the same.
    logger.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
    try:
        _take_leftovers(arguments, leftovers)
        for user_dir in vars(arguments).get("user_dir") or []:
            import_user_dir(user_dir)
        return arguments.run(arguments) or 0
    except (TaskdataError, KeyboardInterrupt) as error:
        if arguments.debug:
            lines = redact_text(traceback.format_exc()).split("\n")
            print("\n".join(map(printable, lines)), end="", file=sys.stderr)
        print(f"error: {error}" if str(error) else "Interrupted.", file=sys.stderr)
        return exit_code_for(error)
    except BrokenPipeError:  # As with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno <= logging.INFO else f"{record.levelname.lower()}: "
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{record.getMessage()}"


def _take_leftovers(arguments: argparse.Namespace, leftovers: list[str]) -> None:
    """argparse leaves over unknown flags, and the overrides that come after a flag."""
    parser, takes_settings = arguments.parser, "overrides" in arguments
    for word in leftovers:
        if word.startswith("-"):
            flag = word.partition("=")[0]
            raise ConfigError(f"There is no flag {flag}. {advice_on_flag(flag, arguments)}")
        if not takes_settings:
            raise ConfigError(f'"{word}" is one argument too many. See {parser.prog} --help.')
        arguments.overrides = [*arguments.overrides, word]
