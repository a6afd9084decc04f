import csv
import io
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from taskdata import DataError
from taskdata.corpus.formats.base import ColumnRequest
from taskdata.corpus.formats.text import read_csv
from taskdata.modalities.image.decoding import decode
from taskdata.system import text as text_files
from tests.support.damage import damaged


def lines_of(data):
    return list(text_files.read_lines(io.BytesIO(data), "file"))


@given(
    lines=st.lists(st.text("aé \u0085\u2028𝄞", min_size=1, max_size=9), max_size=8),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    last_end=st.booleans(),
    chunk=st.integers(4, 12),
)
def test_any_saved_form_gives_the_same_lines(lines, end, encoding, last_end, chunk):
    text = end.join(lines) + (end if last_end and lines else "")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_CHUNK_SIZE", chunk)
        assert lines_of(text.encode(encoding)) == lines


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_no_mark_if_it_starts_with_ascii(encoding):
    assert lines_of("one\r\ntwö".encode(encoding)) == ["one", "twö"]


@given(damaged(*("ab\r\né𝄞\n".encode(name) for name in ("utf-8-sig", "utf-16", "utf-32"))))
def test_any_bytes_give_lines_or_our_error(data):
    with suppress(DataError):
        assert not set("".join(lines_of(data))) & set("\r\n\0")


@pytest.mark.parametrize(
    "data",
    [
        b"one\ncaf\xe9 x\n",
        b"one\rcaf\xc3",
        b"one\nt\0w\0o\0",
        "\u0a0a\nx".encode("utf-16") + b"\0\xdc",
    ],
)
def test_other_bytes_are_refused_with_their_line(data):
    with pytest.raises(DataError, match=r"file:2: .*UTF-8"):
        lines_of(data)


def test_the_file_stays_open():
    file = io.BytesIO(b"a\nb")
    assert next(text_files.read_lines(file, "file")) == "a"
    assert not file.closed


def test_reading_changes_no_limit_of_the_users_process(tmp_path):
    field_limit = csv.field_size_limit()
    Image.new("RGB", (3, 2)).save(tmp_path / "a.png", icc_profile=bytes(2 << 20))
    assert decode(str(tmp_path / "a.png")).shape == (2, 3, 3)
    assert list(read_csv(io.BytesIO(b"text\n" + b"a" * 200_000), "a", ColumnRequest("text"))) == [
        "a" * 200_000
    ]
    long = "a\n" * 100_000
    assert list(
        read_csv(io.BytesIO(f'text\n"{long}"\nb'.encode()), "a", ColumnRequest("text"))
    ) == [
        long,
        "b",
    ]
    assert (csv.field_size_limit(), PngImagePlugin.MAX_TEXT_CHUNK) == (field_limit, 1 << 20)
