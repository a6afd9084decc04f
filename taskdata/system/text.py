"""Text files as editors save them: UTF-8, UTF-16 or UTF-32, with any line ends."""

from __future__ import annotations

import codecs
import importlib.util
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from taskdata.errors import DataError
from taskdata.system.git_lfs import refuse_pointer

MAX_LINE_CHARACTERS = 1 << 27  # The corpus text8 is one line of 100 million.
MAX_MANIFEST_LINE_CHARACTERS = 1 << 20

_OPENINGS = (
    (re.compile(rb"\xff\xfe\0\0|\0\0\xfe\xff"), "utf-32"),  # Before UTF-16's mark, its first half.
    (re.compile(rb"\xff\xfe|\xfe\xff"), "utf-16"),
    # With no mark, the zeros in two ASCII characters tell.
    (re.compile(rb"(?:[\t\n\r -~]\0){2}"), "utf-16-le"),
    (re.compile(rb"(?:\0[\t\n\r -~]){2}"), "utf-16-be"),
)
_CHUNK_BYTES = 1 << 20


def _own_csv() -> Any:
    """A second copy of csv's reader, since its limit of 128 KB a field is the whole process's."""
    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_LINE_CHARACTERS)
    return module


#: Has the standard module's `reader` and `Error`.
csv = _own_csv()


def read_text(file: BinaryIO, name: str, longest: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
    """The file's text in pieces that end at line ends, with every line end as a line feed.

    Only LF, CRLF and CR end a line: U+0085 and U+2028 may be parts of tokens or paths.
    """
    lines_done = open_length = 0
    open_line: list[str] = []
    for text in _decoded(file, name):
        if "\0" in text:
            line = lines_done + text.count("\n", 0, text.index("\0")) + 1
            raise DataError(f"{name}:{line}: this is not UTF-8 text. Save it as UTF-8.")
        whole, line_end, rest = text.rpartition("\n")
        if open_length + (text.index("\n") if line_end else len(text)) > longest:
            raise DataError(
                f"{name}:{lines_done + 1}: a line may have {longest:,} characters. Break it up."
            )
        if line_end:
            open_line += whole, line_end
            piece, open_line, open_length = "".join(open_line), [], 0
            yield piece
            lines_done += whole.count("\n") + 1
        open_line.append(rest)
        open_length += len(rest)
    if open_length:
        piece, open_line = "".join([*open_line, "\n"]), []
        yield piece


def read_lines(file: BinaryIO, name: str, longest: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
    """The file's lines, without their ends."""
    for text in read_text(file, name, longest):
        lines = text.split("\n")
        lines.pop()
        yield from lines


def _decoded(file: BinaryIO, name: str) -> Iterator[str]:
    """Chunks with plain line feeds. Where the bytes are not text, the last ends in a zero."""
    chunk = file.read(_CHUNK_BYTES)
    refuse_pointer(chunk, name)
    encoding = next((codec for opening, codec in _OPENINGS if opening.match(chunk)), "utf-8")
    decoder = codecs.getincrementaldecoder(encoding)()
    chunk = chunk.removeprefix(codecs.BOM_UTF8)
    held = ""  # A carriage return, whose line feed may open the next chunk.
    while True:
        following = file.read(_CHUNK_BYTES)
        try:
            text = held + decoder.decode(chunk, final=not following)
        except UnicodeDecodeError as error:
            text = held + error.object[: error.start].decode(error.encoding, "replace") + "\0"
        held = "\r" if following and text.endswith("\r") else ""
        if "\r" in text:
            text = text.removesuffix(held).replace("\r\n", "\n").replace("\r", "\n")
        yield text
        if not following:
            return
        chunk = following
