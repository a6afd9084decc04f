import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from taskdata import encodings
from taskdata.errors import DataError


def lines_of(data):
    return list(encodings.read_lines(io.BytesIO(data), "file"))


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
        patch.setattr(encodings, "_CHUNK_BYTES", chunk)
        assert lines_of(text.encode(encoding)) == lines


@pytest.mark.parametrize("data", [b"one\ncaf\xe9 x\n", b"one\nt\0w\0o\0"])
def test_other_bytes_are_refused_with_their_line(data):
    with pytest.raises(DataError, match=r"file:2: .*UTF-8"):
        lines_of(data)
