"""Text files as editors save them: UTF-8, UTF-16 or UTF-32, with any line ends."""

from __future__ import annotations

import codecs
import io
import json
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

from taskdata.errors import DataError
from taskdata.system.git_lfs import refuse_pointer

MAX_LINE_CHARACTERS = 1 << 27  # The corpus text8 is one line of 100 million.
MAX_MANIFEST_LINE_CHARACTERS = 1 << 20
_CHUNK_SIZE = 1 << 20
# A decoder's own error has no line, so bytes that are not text are read as a zero, which has one.
_AS_ZERO = "taskdata.as_zero"
codecs.register_error(_AS_ZERO, lambda error: ("\0", len(cast(Any, error).object)))


def read_text(file: BinaryIO, name: str, longest: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
    """The file's text in pieces that end at line ends, with every line end as a line feed.

    Only LF, CRLF and CR end a line: U+0085 and U+2028 may be parts of tokens or paths.
    """
    buffer = io.BufferedReader(cast(Any, file), _CHUNK_SIZE)
    text = io.TextIOWrapper(buffer, json.detect_encoding(opening := buffer.peek()), _AS_ZERO)
    try:
        refuse_pointer(opening, name)
        line = 1
        while piece := text.read(min(_CHUNK_SIZE, longest)):
            last_start = piece.rfind("\n") + 1
            piece += text.readline(longest + 1)
            if "\0" in piece:
                line += piece.count("\n", 0, piece.index("\0"))
                raise DataError(f"{name}:{line}: this is not UTF-8 text. Save it as UTF-8.")
            piece += "" if piece.endswith("\n") else "\n"
            line += piece.count("\n")
            if len(piece) - 1 - last_start > longest:
                raise DataError(
                    f"{name}:{line - 1}: a line may have {longest:,} characters. Break it up."
                )
            yield piece
    finally:
        if not file.closed:
            text.detach().detach()  # Or they would close the caller's file.


def read_lines(file: BinaryIO, name: str, longest: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
    """The file's lines, without their ends."""
    for text in read_text(file, name, longest):
        yield from text.split("\n")[:-1]
