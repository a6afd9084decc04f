"""Text files as editors save them: UTF-8, or UTF-16 and UTF-32 with a byte-order mark."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from typing import BinaryIO

from taskdata.errors import DataError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark it starts with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CHUNK_BYTES = 1 << 20


def read_text(file: BinaryIO, name: str) -> Iterator[str]:
    """The file's text in pieces that end at line ends, with every line end as a line feed.

    Only LF, CRLF and CR end a line: U+0085 and U+2028 may be parts of tokens or paths.
    """
    chunk = file.read(_CHUNK_BYTES)
    encoding = next((codec for mark, codec in _MARKS if chunk.startswith(mark)), "utf-8-sig")
    decoder = codecs.getincrementaldecoder(encoding)()
    lines_done, after_cr = 0, False
    open_line: list[str] = []
    while True:
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line = lines_done + error.object.count(b"\n", 0, error.start) + 1
            raise DataError(f"{name}:{line}: this is not UTF-8 text. Save it as UTF-8.") from None
        if "\0" in text:
            line = lines_done + text.count("\n", 0, text.index("\0")) + 1
            raise DataError(f"{name}:{line}: a zero byte, so this is not text. Save it as UTF-8.")
        if after_cr:
            text = text.removeprefix("\n")
        after_cr = text.endswith("\r")
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        whole, line_end, rest = text.rpartition("\n")
        if line_end:
            yield "".join([*open_line, whole, line_end])
            lines_done += whole.count("\n") + 1
            open_line.clear()
        open_line.append(rest)
        if not chunk:
            break
        chunk = file.read(_CHUNK_BYTES)
    if any(open_line):
        yield "".join(open_line) + "\n"


def read_lines(file: BinaryIO, name: str) -> Iterator[str]:
    """The file's lines, without their ends."""
    for text in read_text(file, name):
        yield from text[:-1].split("\n")
