"""Keeps control characters out of our log records, whichever handlers a program has set up."""

from __future__ import annotations

import logging
from typing import Any

from taskdata.errors import printable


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
