import bz2
import gzip
import io
import lzma
import random

import pytest

from taskdata import DataError
from taskdata.system.compression import unpacked, without_suffix, zstd

each_format = pytest.mark.parametrize(
    "pack", [gzip.compress, bz2.compress, lzma.compress, zstd.compress], ids=lambda f: f.__module__
)
TEXT = random.Random(0).randbytes(100_000).hex().encode()


def read(data):
    return unpacked(io.BytesIO(data), "a").read()


@each_format
def test_files_joined_end_to_end_are_read_whole(pack):
    assert read(pack(b"") + pack(TEXT) + bytes(4) + pack(b"end") + bytes(512)) == TEXT + b"end"


@each_format
def test_damage_is_refused_in_a_later_stream_too(pack):
    for damaged in (pack(TEXT)[:-9], pack(b"one") + b"?" + pack(b"two")[1:]):
        with pytest.raises(DataError, match="a is a damaged or cut-off"):
            read(damaged)


@each_format
def test_a_file_that_expands_too_far_is_refused(pack):
    with pytest.raises(DataError, match="a unpacks to over 200 times"):
        read(pack(b"a" * (1 << 20)) * 20)


def test_text_that_opens_as_a_packed_file_might_is_text():
    assert read(b"BZh9 is a word") == b"BZh9 is a word"


def test_only_a_packed_files_suffix_is_taken_off():
    names = ["a.jsonl.ZST", "a.txt", "a.gz/b"]
    assert list(map(without_suffix, names)) == ["a.jsonl", "a.txt", "a.gz/b"]
