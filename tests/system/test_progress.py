import logging
import re
import sys
from pathlib import Path

import pytest

import taskdata
from taskdata.system import progress
from taskdata.system.progress import progress_bar


@pytest.fixture
def lines(monkeypatch):
    found, handler = [], logging.Handler()
    handler.emit = lambda record: found.append(record.getMessage())
    monkeypatch.setattr(progress, "logger", logging.Logger("progress"))
    progress.logger.addHandler(handler)
    return found


def test_short_work_shows_nothing(lines, capsys):
    assert list(progress_bar("indexing", 3, "file", "abc")) == ["a", "b", "c"]
    assert (lines, capsys.readouterr().err) == ([], "")


def test_off_a_terminal_long_work_logs_a_plain_line_now_and_then(lines, capsys, monkeypatch):
    now = 1000.0
    monkeypatch.setattr("tqdm.std.time", lambda: now)
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)
    with progress_bar("sizing", 60, "batch") as bar:
        for _ in range(60):
            now += 1
            bar.update()
    assert lines == [
        "sizing: 10 of 60 batches in 00:10, 00:50 to go",
        "sizing: 40 of 60 batches in 00:40, 00:20 to go",
        "sizing: 60 of 60 batches in 01:00, done",
    ]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(("items", "end"), [("abc", "3 of 3 .*, done"), ("a", r"1 of 3 .*\d")])
def test_work_that_logged_its_start_logs_its_end_once(lines, items, end):
    with progress_bar("preloading", 3, "sample", items, at_once=True) as bar:
        list(bar)
    assert re.fullmatch(f"preloading: 0 of 3 .*\npreloading: {end}", "\n".join(lines))


def test_a_terminal_gets_a_bar_and_no_lines(lines, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    progress_bar("preloading", 4, "sample", at_once=True).close()
    assert (lines, "\rpreloading:   0%|" in capsys.readouterr().err) == ([], True)


def test_no_other_module_draws_a_bar_of_its_own():
    package = Path(taskdata.__file__).parent
    paths = (p for p in package.rglob("*.py") if re.search("(from|import) tqdm", p.read_text()))
    # Training has lines of its own to log in place of its bar.
    assert sorted(path.name for path in paths) == ["progress.py", "reporting.py"]
