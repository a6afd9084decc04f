"""Errors that a user can mend, each saying what, where and what next, and printable log lines."""

from __future__ import annotations

import difflib
import importlib
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from taskdata.addresses import redact_text

_NEXT_LINE = "\n  "  # In a message that lists several causes.
# A deep path is shorter than a long word, and a list of all choices than a long line.
_LONG_WORD, _LONGEST_LINE, _LONGEST_MESSAGE = re.compile(r"(?<!\S)\S{600,}"), 1500, 4000
_LONGEST_EXCERPT = 80
_MOST_CHOICES = 50
_MOST_LISTED = 5


class TaskdataError(Exception):
    """The base of every error that a user can put right.

    Its message says what is wrong, where, and what to do, with any secrets in addresses hidden. The
    commands print it without a traceback and exit with status 2.
    """

    def __str__(self) -> str:
        # Our own addresses hold no secrets, but a plugin's error, or a refused argument, may.
        lines = redact_text(super().__str__()).split(_NEXT_LINE)
        return _abridged(_NEXT_LINE.join(map(printable, lines)))


class ConfigError(TaskdataError, ValueError):
    """A config file, key, value or argument is wrong. Plugins raise it for their own keys."""


class PluginError(ConfigError):
    """A component's name is unknown or ambiguous, or its provider is broken."""


class DataError(TaskdataError):
    """Data is missing or malformed. Plugins raise it for a file or sample that is broken."""


class MissingSplitError(DataError, FileNotFoundError):
    """The data exists but has no such split. A run goes on without validation data."""


class SampleError(DataError):
    """A sample could not be loaded. The message starts with its address."""


class OutageError(DataError):
    """A store is down or refuses us. No sample is at fault, so none may be skipped for it."""


class RefusedError(OutageError):
    """A store refuses us one address. Some say so too of what is not there, or is a folder."""


class ReplacedError(OutageError):
    """A file that is read in parts is no longer the one that was indexed."""


class StateError(TaskdataError, ValueError):
    """Iterator state or a checkpoint is damaged, or does not fit this run."""


class TrainingError(TaskdataError):
    """Training cannot usefully go on."""


def excerpt(value: object) -> str:
    """For a message that quotes what it was given."""
    text = redact_text(str(value))  # Before it is cut, which could leave half of a password.
    return text if len(text) <= _LONGEST_EXCERPT else f"{text[:_LONGEST_EXCERPT]}..."


def _abridged(message: str) -> str:
    """Whatever a message quotes, its start still says where, and its end what to do."""

    def ends_of(text: str, kept: int) -> str:
        return f"{text[:kept]}[{len(text) - 2 * kept:,} characters left out]{text[-kept:]}"

    message = _LONG_WORD.sub(lambda word: ends_of(word[0], 100), message)
    lines = (ends_of(s, 350) if len(s) > _LONGEST_LINE else s for s in message.split("\n"))
    message = "\n".join(lines)
    return ends_of(message, 1900) if len(message) > _LONGEST_MESSAGE else message


def printable(text: str) -> str:
    """`text` with control characters, and the bytes of names that are not UTF-8, spelt out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the choice nearest to `word`, or all of them if none is near."""
    choices = sorted(choice for choice in choices if choice != word)
    nearest = difflib.get_close_matches(word, choices, n=1)
    nearest = nearest or [choice for choice in choices if word and word in choice]
    if nearest:
        return f'Did you mean "{prefix}{excerpt(nearest[0])}"?'
    if not choices:
        return "There are none to choose from."
    others = f" and {len(choices) - _MOST_CHOICES:,} more" if len(choices) > _MOST_CHOICES else ""
    return f"Choose from: {', '.join(map(excerpt, choices[:_MOST_CHOICES]))}{others}."


def listed(names: Sequence[str]) -> str:
    """In quotes, and only the first few of many."""
    others = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(f'"{excerpt(name)}"' for name in names[:_MOST_LISTED]) + others


def summarise(error: BaseException) -> str:
    """Somebody else's exception, as a phrase for one of our messages."""
    if isinstance(error, TaskdataError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return redact_text(str(error.strerror))
    return redact_text(f"{type(error).__name__}: {error}").rstrip(": .")


@contextmanager
def blame(subject: str) -> Iterator[None]:
    """Put `subject` in front of our errors, for code that does not know whom it works for."""
    try:
        yield
    except TaskdataError as error:
        if not str(error).startswith(subject):
            error.args = (f"{subject}: {error}",)
        raise


@contextmanager
def reading(address: str, advice: str = "Make it readable") -> Iterator[None]:
    """Takes an `OSError` for a fault of the data at `address`."""
    try:
        yield
    except OSError as error:
        raise DataError(f"{address}: {summarise(error)}. {advice}.") from error


class NotPlain(Exception):
    """A quick parser leaves this input to the thorough one, which may well accept it."""


def import_extra(module: str, extra: str, needed_by: str, package: str = "") -> Any:
    """An optional dependency, or an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise ConfigError(
            f'{needed_by} needs the {extra} extra ({error}): "pip install {package}".'
        ) from None


def require_version(subject: object, version: Any, newest: int) -> None:
    """Refuses a later release's format. What is no version is a plain `ValueError`: damage."""
    if type(version) is not int or version < 1:
        raise ValueError(f"version is {excerpt(repr(version))}")
    if version > newest:
        raise StateError(
            f"{subject} has format version {version}, and this taskdata reads up to {newest}. "
            "Upgrade taskdata."
        )


def exit_code_for(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return 130
    return 2 if isinstance(error, TaskdataError) else 1


def spell_out_control_characters() -> None:
    """A filter would not do: a logger's own never sees the records of the loggers below it."""
    make_record = logging.getLogRecordFactory()

    def make_printable_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        is_ours = str(record.name).startswith(("taskdata.", "taskdata_"))
        if is_ours and not (message := record.getMessage()).isprintable():
            record.msg, record.args = printable(message), ()
        return record

    logging.setLogRecordFactory(make_printable_record)
