"""Whether an audio file is whole, by its own structure: decoders read a cut-off one in silence."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

from taskdata.errors import DataError
from taskdata.modalities.audio import mp3

_HEAD_BYTES, _SHORT_TAIL, _LONG_TAIL = 4096, 1 << 13, 1 << 17
_MOST_CHUNKS = 100_000
_STRAY_BYTES = 1024  # Less than this after the samples is litter, and not sound.
_CHUNK_NAME = re.compile(rb"[ -~]{4}")
_MP3_READ_WHOLE = 1 << 20  # A larger one's header is believed if it states the right size.
_MP3_TAG_BYTES, _MP3_PADDING = 4096, 1 << 17  # What may follow the frames, and come before them.
_WAVE64_DATA = b"data\xf3\xac\xd3\x11"
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_NOT_READ = {
    rb"#!AMR": "AMR",
    rb"MAC ": "Monkey's Audio",
    rb"wvpk": "WavPack",
    rb"TTA1": "True Audio",
    rb"tBaK": "TAK",
    rb"MPCK|MP\+": "Musepack",
    rb"ajkg": "Shorten",
    rb"\x0b\x77": "AC-3",
    rb"\x7f\xfe\x80\x01": "DTS",
    rb"DSD |FRM8": "DSD",
    rb"\.ra\xfd|\.RMF": "RealAudio",
}
_ANY_NOT_READ = re.compile(b"|".join(_NOT_READ))
_PICTURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8")


class ReadHints(NamedTuple):
    """What a decoder must know about a whole file."""

    #: The bytes that are not tags, unless the decoder is to have all. Places count from there.
    part: range | None = None
    #: A place, and the bytes to read there instead of a wrong length.
    patch: tuple[int, bytes] | None = None
    #: Why libsndfile would read none of it, or only a part.
    needs_pyav: str = ""
    #: For an MP3 with no true length in its header: the most frames that it can decode to.
    estimated_frames: int | None = None
    is_mp3: bool = False


class _Window:
    """A file from `start` on. It may be made to end early."""

    def __init__(self, file: BinaryIO, start: int = 0) -> None:
        self._file, self.start = file, start
        self.size = file.seek(0, os.SEEK_END) - start
        file.seek(start)
        self.head = file.read(_HEAD_BYTES)

    def may_end_at(self, place: int) -> None:
        """The file must reach this far, and ends here if a tag follows."""
        self.require(place)
        if place < self.size and mp3.TAG_START.match(self.at(place, 16)):
            self._end_at(place)

    def end_before_tags(self, reach: int = _LONG_TAIL) -> None:
        """For a file that does not say itself where it ends."""
        self._end_at(mp3.end_of_sound(self.at, self.size, reach))

    def _end_at(self, size: int) -> None:
        self.size, self.head = size, self.head[:size]

    def at(self, place: int, length: int) -> bytes:
        if place + length <= len(self.head) or place >= self.size:
            return self.head[place : place + length]
        self._file.seek(self.start + place)
        return self._file.read(min(length, self.size - place))

    def number(self, place: int, code: str) -> int:
        self.require(place + struct.calcsize(code))
        return struct.unpack(code, self.at(place, struct.calcsize(code)))[0]

    def require(self, size: int) -> None:
        if size > self.size:
            raise DataError(f"it is cut off after {self.size} of at least {size} bytes")


def inspect(file: BinaryIO) -> ReadHints:
    """Raises for a cut-off file. Reads only its two ends, except for AAC and some MP3s."""
    data = _Window(file)
    whole, head = range(data.size), data.head
    if start := mp3.start_of_sound(data.at):
        data.require(start)
        data = _Window(file, start)
    if data.head.startswith(_PICTURES):
        raise DataError("cannot decode it as audio: it is an image")
    if _ANY_NOT_READ.match(data.head):
        name = next(name for magic, name in _NOT_READ.items() if re.match(magic, data.head))
        raise DataError(
            f"cannot decode it as audio: it is {name}, which has to be converted to WAV or FLAC"
        )
    hints = next((check for magic, check in _CHECKS if magic.match(data.head)), _mp3)(data)
    part = whole[start : start + data.size]
    # Most MP3s have one plain tag, which their decoders pass over. A path is read faster.
    is_as_usual = hints.is_mp3 and start == mp3.size_of_plain_id3v2(head)
    return hints if part == whole or is_as_usual else hints._replace(part=part)


def _chunks(data: _Window, place: int, code: str, align: int) -> Iterator[tuple[bytes, int, int]]:
    """The name, start and size of each chunk's content."""
    for _ in range(_MOST_CHUNKS):
        if place >= data.size:
            return
        size, start = data.number(place + 4, code), place + 4 + struct.calcsize(code)
        yield data.at(place, 4), start, size
        place = start + size + size % align


def _wav_or_aiff(data: _Window) -> ReadHints:
    code = ">I" if data.head[:4] in (b"RIFX", b"FORM") else "<I"
    chunks = _chunks(data, 12, code, 2)
    for name, start, stated in chunks:
        if name in (b"data", b"SSND"):
            break
        if not _CHUNK_NAME.fullmatch(name) or start + stated > data.size:
            # Writers that forget the padding byte break the chain. The total must then do.
            if not _is_placeholder(total := data.number(4, code)):
                data.require(total)
            return ReadHints()
    else:
        raise DataError("it is cut off before its samples")
    field, total = start - 4, data.number(4, code)
    if data.at(12, 4) == b"ds64":
        field, code = 28, "<Q"
        total, stated = data.number(20, code), data.number(field, code)
    if total + 8 != data.size:
        data.end_before_tags()
    available, total_is_true = data.size - start, total + 8 == data.size
    if stated > available:
        if not total_is_true and not _is_placeholder(stated):
            data.require(start + stated)
    elif _samples_end_at(data, start + stated, code, is_empty=not stated):
        return ReadHints()
    elif stated and not total_is_true and not _is_placeholder(total):
        raise DataError(
            f"its header states {stated} bytes of samples, but {available} follow, "
            "and the rest may be sound or junk"
        )
    most = 256 ** struct.calcsize(code) - 1
    return ReadHints(patch=(field, struct.pack(code, min(available, most))))


def _is_placeholder(size: int) -> bool:
    """Writers that cannot seek back state about the largest size that the field holds."""
    return size == 0 or any(abs(size - (1 << bits)) <= 1 << 24 for bits in (31, 32, 63, 64))


def _samples_end_at(data: _Window, end: int, code: str, is_empty: bool) -> bool:
    rest = data.size - end
    if rest < (1 if is_empty else _STRAY_BYTES):
        return True
    following = data.at(end, _STRAY_BYTES)
    if not is_empty and rest <= 1 << 16 and not any(data.at(end, rest)):
        return True  # Filled up to a block of the disk.
    for chunk in (following, following[1:]):
        if len(chunk) >= 8 and _CHUNK_NAME.match(chunk):
            (size,) = struct.unpack(f"{code[0]}I", chunk[4:8])
            if size <= rest:
                return True
    return bool(mp3.TAG_START.match(following.removeprefix(b"\0")))


def _wave64(data: _Window) -> ReadHints:
    if not _is_placeholder(total := data.number(16, "<Q")):
        data.may_end_at(total)
        return ReadHints()
    data.end_before_tags()
    if (chunk := data.head.find(_WAVE64_DATA)) < 0:
        return ReadHints()
    return ReadHints(patch=(chunk + 16, struct.pack("<Q", data.size - chunk)))


def _au(data: _Window) -> ReadHints:
    order = ">" if data.head.startswith(b".snd") else "<"
    start, stated = data.number(4, f"{order}I"), data.number(8, f"{order}I")
    if _is_placeholder(stated):
        data.end_before_tags()
        return ReadHints(patch=(8, b"\xff" * 4))
    data.may_end_at(start + stated)
    return ReadHints()


def _caf(data: _Window) -> ReadHints:
    for _, start, size in _chunks(data, 8, ">Q", 1):
        if _is_placeholder(size) and size:
            data.end_before_tags()
            return ReadHints(patch=(start - 8, struct.pack(">Q", data.size - start)))
        data.may_end_at(start + size)
        data.may_end_at(min(start + size + size % 2, data.size))
        if data.size - start - size == 1:  # libsndfile pads its last chunk.
            break
    return ReadHints()


def _sphere(data: _Window) -> ReadHints:
    if b"embedded-shorten" in data.head[:1024]:
        return ReadHints(needs_pyav="SPHERE compressed with Shorten")
    fields = dict(re.findall(rb"(\w+) -(?:i|s\d+) (\d{1,18})\s", data.head[:1024]))
    stated = int(fields.get(b"sample_count", 0))
    for factor in (b"channel_count", b"sample_n_bytes"):
        stated *= int(fields.get(factor, 1))
    header_size = data.head[8:16].strip()
    data.may_end_at(stated + (int(header_size) if header_size.isdigit() else 1024))
    return ReadHints()


def _ogg(data: _Window) -> ReadHints:
    data.end_before_tags(_SHORT_TAIL)
    for length in (_SHORT_TAIL, _LONG_TAIL):  # Most pages are small, and none has over 64 KB.
        tail = data.at(max(data.size - length, 0), length)
        if (start := tail.rfind(b"OggS\0")) >= 0:
            break
    page = tail[start:]
    has_header = start >= 0 and len(page) >= 27
    if not has_header or len(page) < (size := 27 + page[26] + sum(page[27 : 27 + page[26]])):
        raise DataError("it is cut off inside an Ogg page")
    data.may_end_at(data.size - len(page) + size)
    if not page[5] & 4:
        raise DataError("it is cut off: its last Ogg page does not end the stream")
    if page[14:18] != data.head[14:18]:
        return ReadHints(needs_pyav="Ogg with several streams")
    return ReadHints(needs_pyav="FLAC in Ogg" if b"\x7fFLAC" in data.head[:64] else "")


def _mp4(data: _Window) -> ReadHints:
    place = 0
    for _ in range(_MOST_CHUNKS):
        if not _CHUNK_NAME.fullmatch(data.at(place + 4, 4)):
            break
        size = data.number(place, ">I")
        place += (data.number(place + 8, ">Q") if size == 1 else size) or data.size - place
        data.may_end_at(place)
    return ReadHints(needs_pyav="M4A")


def _aac(data: _Window) -> ReadHints:
    """Bare frames, each of which states its size."""
    stream, place = data.at(0, data.size), 0
    while stream[place : place + 1] == b"\xff":
        data.require(place + 7)
        place += max(int.from_bytes(stream[place + 3 : place + 6], "big") >> 5 & 0x1FFF, 7)
    data.may_end_at(place)
    return ReadHints(needs_pyav="AAC")


def _matroska(data: _Window) -> ReadHints:
    if segment := re.search(rb"\x18\x53\x80\x67([^\0])", data.head[:128]):
        width = 9 - segment[1][0].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data.at(segment.start(1), width), "big") & unknown
        if size != unknown:
            data.may_end_at(segment.start(1) + width + size)
    return ReadHints(needs_pyav="Matroska")


def _asf(data: _Window) -> ReadHints:
    header = data.at(0, min(data.number(16, "<Q"), 1 << 22))
    if (properties := header.find(_ASF_PROPERTIES)) >= 0:
        data.may_end_at(data.number(properties + 40, "<Q"))
    return ReadHints(needs_pyav="WMA")


def _mp3(data: _Window) -> ReadHints:
    """It has no magic number, so this gets every file that has none that we know."""
    starts = (mp3.find_frames(data.at(0, length)) for length in (_HEAD_BYTES, _MP3_PADDING))
    if (start := next((start for start in starts if start is not None), None)) is None:
        data.end_before_tags()
        return ReadHints()
    xing, size = mp3.read_xing_header(data.at(start, 64)), data.size - start
    has_true_size = xing and xing.bytes and 0 <= size - xing.bytes <= _MP3_TAG_BYTES
    if has_true_size and size > _MP3_READ_WHOLE:
        return ReadHints(is_mp3=True)
    samples, is_stated = mp3.count_samples(data.at(start, size))
    return ReadHints(estimated_frames=None if is_stated else samples, is_mp3=True)


_CHECKS: list[tuple[re.Pattern[bytes], Callable[[_Window], ReadHints]]] = [
    (re.compile(magic, re.DOTALL), check)
    for magic, check in [
        (rb"(?:RIFF|RIFX|RF64|BW64)....WAVE|FORM....AIF[FC]", _wav_or_aiff),
        (rb"fLaC", lambda data: ReadHints()),  # Its decoders count what they get.
        (rb"OggS", _ogg),
        (rb"NIST_1A", _sphere),
        (rb"....ftyp", _mp4),
        (rb"\xff[\xf0\xf1\xf8\xf9]", _aac),
        (rb"riff\x2e\x91", _wave64),
        (rb"\.snd|dns\.", _au),
        (rb"caff", _caf),
        (rb"\x1a\x45\xdf\xa3", _matroska),
        (rb"\x30\x26\xb2\x75", _asf),
    ]
]
