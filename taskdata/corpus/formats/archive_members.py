"""The files in a zip or tar archive: where their bytes are, and which `.cls` labels each."""

from __future__ import annotations

import bz2
import io
import itertools
import posixpath
import re
import shlex
import struct
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from taskdata.addresses import extension_of, without_extension
from taskdata.corpus.arrays import NumbersWriter
from taskdata.corpus.listing import is_litter
from taskdata.corpus.probing import HEAD_BYTES, Probe
from taskdata.corpus.sorting import in_sorted_order
from taskdata.errors import DataError, summarise
from taskdata.storage.ranged_file import ranged_file
from taskdata.system.git_lfs import refuse_pointer_file

COMPRESSED_TAR = re.compile(r"\.t(?:ar\.)?(gz|bz2|xz|zst)d?$", re.IGNORECASE)
_UNPACKERS = {"gz": "gzip", "bz2": "bzip2", "xz": "xz", "zst": "zstd"}
_MOST_READ_AHEAD = 1 << 23
MAX_UNPACKED_BYTES = 1 << 30
MAX_TAR_HEADER_BYTES = 1 << 20
MAX_ZIP_DIRECTORY_BYTES = 1 << 32
NO_CHECKSUM = -1
MEMBERS_AT_ONCE = 1024
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_UTF8_NAMES, _ENCRYPTED = 0x800, 0x1
_MAGIC = {b"\x1f\x8b": "gz", b"BZh9": "bz2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zst"}
_ZEROS_READ = 1 << 16
_MOST_LINKS_IN_A_ROW = 8


def is_archive(path: str) -> bool:
    return extension_of(path) in (".zip", ".tar") or bool(COMPRESSED_TAR.search(path))


def refuse_compressed(address: str, suffix: str) -> DataError:
    name = address.rpartition("/")[2] if "://" in address else address
    plain = COMPRESSED_TAR.sub(".tar", name)
    plain = plain if plain != name else f"{name.removesuffix('.tar')}-plain.tar"
    return DataError(
        f"{address} is compressed, so its files cannot be read one by one. Point data at the "
        f"result of: {_UNPACKERS[suffix]} -dc < {shlex.quote(name)} > {shlex.quote(plain)}"
    )


class Member(NamedTuple):
    name: str
    size: int
    offset: int
    stored: int
    method: int = zipfile.ZIP_STORED
    crc: int = NO_CHECKSUM
    #: Rises in the order of the archive.
    position: int = 0


def unpack(stored: bytes, size: int, method: int, crc: int) -> bytes:
    data = stored
    if method != zipfile.ZIP_STORED:
        if size > MAX_UNPACKED_BYTES:
            raise DataError(f"it would unpack to {size:,} bytes, and the limit is 1 GiB")
        unpacker: Any = (
            bz2.BZ2Decompressor() if method == zipfile.ZIP_BZIP2 else zlib.decompressobj(-15)
        )
        try:
            data = unpacker.decompress(stored, size + 1)
        except (OSError, zlib.error) as error:
            raise DataError(f"it cannot be unpacked ({error})") from None
    if crc != NO_CHECKSUM and (len(data) != size or zlib.crc32(data) != crc):
        raise DataError("it fails the zip's checksum")
    return data


def open_member(archive: BinaryIO, member: Member, least: int = HEAD_BYTES) -> BinaryIO:
    """`least` is as for `Store.open_entry`, so that either can be a `CorpusFile`'s `open`."""

    def read(start: int, length: int) -> bytes:
        archive.seek(member.offset + start)
        return archive.read(length)

    if member.method:
        return io.BytesIO(unpack(read(0, member.stored), member.size, member.method, NO_CHECKSUM))
    return ranged_file(read, member.stored, least, _MOST_READ_AHEAD)


def read_members(file: BinaryIO, address: str, size: int) -> Iterator[Member]:
    """Without litter, such as __MACOSX/ and hidden files."""
    refuse_pointer_file(file, size, address)
    read = _zip_members if address.lower().endswith(".zip") else _tar_members
    return (m for m in read(file, address, size) if not any(map(is_litter, m.name.split("/"))))


def _zip_members(file: BinaryIO, address: str, size: int) -> Iterator[Member]:
    """In the order in which they are stored."""
    try:
        listed = zipfile.ZipFile(_Bounded(file, min(size, MAX_ZIP_DIRECTORY_BYTES))).infolist()
    except (zipfile.BadZipFile, NotImplementedError, OSError, OverflowError, ValueError) as error:
        raise _damaged(address, summarise(error)) from None
    end = 0
    for info in sorted(listed, key=lambda info: info.header_offset):
        name = info.filename
        if not info.flag_bits & _UTF8_NAMES:
            with suppress(UnicodeError):  # Many tools write UTF-8 without saying so.
                name = name.encode("cp437").decode()
        if name.endswith(("/", "\\")):
            continue
        known = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2)
        if info.flag_bits & _ENCRYPTED or info.compress_type not in known:
            raise DataError(
                f"{address}: {name} is encrypted, or compressed by another method than deflate or "
                'bzip2. Pack the files again with "zip -r -0".'
            )
        if not end <= info.header_offset <= size - _LOCAL_HEADER.size:
            raise _damaged(address, f"{name} overlaps another file or lies outside")
        file.seek(info.header_offset)
        magic, *lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        offset = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        end = offset + info.compress_size
        if magic != b"PK\3\4" or end > size or info.file_size >= 2**63:
            raise _damaged(address, f"{name} is not where the directory says")
        name = _tidy(name.replace("\\", "/"))
        how = info.compress_size, info.compress_type, info.CRC
        yield Member(name, info.file_size, offset, *how, position=offset)


def _tar_members(file: BinaryIO, address: str, size: int) -> Iterator[Member]:
    """A link to a file in the archive is that file. Symbolic ones come last."""
    headers = enumerate(_tar_headers(file, address, size))
    for position, info in headers:
        if info.islnk() or info.issym():
            # Only links need the earlier members, and few archives have any.
            before = itertools.islice(enumerate(_tar_headers(file, address, size)), position)
            seen = {m.name: m for header in before if (m := _tar_file(*header, address, size))}
            rest = itertools.chain([(position, info)], headers)
            yield from _with_links(rest, seen, address, size)
        elif member := _tar_file(position, info, address, size):
            yield member


def _tar_file(position: int, info: tarfile.TarInfo, address: str, size: int) -> Member | None:
    name = _tidy(info.name)
    if info.issparse():
        raise DataError(f"{address}: {name} is sparse. Pack it again without --sparse.")
    if not info.isreg():
        return None
    if not 0 <= info.size <= size - info.offset_data:
        raise _damaged(address, f"it is cut off in {name}")
    return Member(name, info.size, info.offset_data, info.size, position=position)


def _with_links(
    headers: Iterable[tuple[int, tarfile.TarInfo]], seen: dict[str, Member], address: str, size: int
) -> Iterator[Member]:
    links = []
    for position, info in headers:
        if member := _tar_file(position, info, address, size):
            seen[member.name] = member
            yield member
        elif info.islnk() or info.issym():
            name = _tidy(info.name)
            folder = posixpath.dirname(name) if info.issym() else ""
            target = _tidy(posixpath.join(folder, info.linkname))
            if info.issym() or target not in seen:
                links.append((name, target, position))
            elif target != name:  # As tar stores a file that it is given twice.
                seen[name] = seen[target]._replace(name=name, position=position)
                yield seen[name]
    targets = {name: target for name, target, _ in links}
    for name, target, position in links:
        for _ in range(_MOST_LINKS_IN_A_ROW):
            target = target if target in seen else targets.get(target, target)
        # A link that leads outside is kept as an empty file, so that it is reported as broken.
        yield seen.get(target, Member(name, 0, 0, 0))._replace(name=name, position=position)


def _tar_headers(file: BinaryIO, address: str, size: int) -> Iterator[tarfile.TarInfo]:
    """tarfile takes any header that it cannot read for the end, so the end is checked here."""
    start, bounded = 0, _Bounded(file, MAX_TAR_HEADER_BYTES)
    while start < size:
        try:
            file.seek(start)
            archive = tarfile.TarFile(fileobj=bounded, encoding="utf-8")  # type: ignore[arg-type]
            while info := archive.next():
                if archive.offset <= start:
                    raise tarfile.ReadError("a negative size")
                archive.members.clear()  # type: ignore[attr-defined]
                start = archive.offset
                yield info
        except (tarfile.TarError, OSError, OverflowError, RecursionError, ValueError) as error:
            file.seek(0)
            head = file.read(8)
            for magic, suffix in _MAGIC.items():
                if head.startswith(magic) and not start:
                    raise refuse_compressed(address, suffix) from None
            raise _damaged(address, f"{summarise(error)}, at byte {start}") from None
        zeros = _count_zeros(file, start)
        if zeros < tarfile.BLOCKSIZE:
            raise _damaged(address, f"it is cut off or has a bad header at byte {start}")
        start += zeros  # Archives joined by cat go on after the zeros that end each.
    if not size:
        raise _damaged(address, "it is empty")


def _count_zeros(file: BinaryIO, start: int) -> int:
    file.seek(start)
    count = 0
    while (chunk := file.read(_ZEROS_READ)) and not chunk.strip(b"\0"):
        count += len(chunk)
    return count + len(chunk) - len(chunk.lstrip(b"\0"))


class _Bounded:
    """A file that refuses a read whose size a damaged header has made huge."""

    def __init__(self, file: BinaryIO, most: int) -> None:
        self.seek, self.tell, self._read, self._most = file.seek, file.tell, file.read, most

    def read(self, size: int = -1) -> bytes:
        if size > max(self._most, _ZEROS_READ * 2):
            raise ValueError(f"a header of {size:,} bytes, where at most {self._most:,} can be")
        # zipfile reads to the end only from its last 64 KB. A read reserves all that it asks for.
        return self._read(size if size >= 0 else _ZEROS_READ * 2)


def _tidy(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


def _damaged(address: str, cause: str) -> DataError:
    return DataError(f"{address} is no whole archive: {cause.rstrip('.')}. Copy or pack it again.")


def labelled_samples(
    members: Iterable[tuple[Member, Probe | str]], field: str | None, address: str
) -> Iterator[tuple[Member, Probe, str]]:
    """In the order of their names. Of `members`, a sample has its probe, and a `.cls` its text.

    `field`, such as "output.cls", picks among several labels.
    """
    noted, has_samples, has_field = NumbersWriter("q"), False, False

    def note(pair: tuple[Member, Probe | str]) -> tuple[Member, Probe | str]:
        nonlocal has_samples, has_field
        noted.append(pair[0].position)
        has_samples |= isinstance(pair[1], Probe)
        has_field |= isinstance(pair[1], str) and pair[0].name.endswith(f".{field}")
        return pair

    in_order = in_sorted_order(map(note, members), lambda pair: (pair[0].name, pair[0].position))
    if field and has_samples and not has_field:
        raise DataError(f"{address} has no file that ends in .{field}. Check label_column.")
    positions = np.sort(noted.pack())
    for batch in _with_whole_keys(in_order):
        samples = [(member, own) for member, own in batch if isinstance(own, Probe)]
        labels = [(member, own) for member, own in batch if isinstance(own, str)]
        texts = _labels_beside([m for m, _ in samples], labels, positions, field, address)
        yield from ((*sample, text) for sample, text in zip(samples, texts, strict=True))


def _with_whole_keys(
    in_order: Iterable[tuple[Member, Probe | str]],
) -> Iterator[list[tuple[Member, Probe | str]]]:
    """Batches that part no sample from a label that may be its own."""
    batch, opening = list[tuple[Member, Probe | str]](), "/"
    for pair in in_order:
        if not pair[0].name.startswith(opening):
            opening = f"{key_of(pair[0].name)}."
            if len(batch) >= MEMBERS_AT_ONCE:
                yield batch
                batch = []
        batch.append(pair)
    yield batch


def _labels_beside(
    samples: Sequence[Member],
    labels: Sequence[tuple[Member, str]],
    positions: np.ndarray,
    field: str | None,
    address: str,
) -> list[str]:
    if not labels:
        return [""] * len(samples)
    texts: dict[str, list[tuple[Member, str]]] = defaultdict(list)
    for label in sorted(labels, key=lambda label: label[0].position):
        if not field or label[0].name.endswith(f".{field}"):
            texts[without_extension(label[0].name)].append(label)
    copies: dict[str, list[Member]] = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: sample.position):
        copies[sample.name].append(sample)
    # KEY.output.cls is for KEY.jpg, but cat.1.cls is only for cat.1.jpg.
    fields: dict[str, list[str]] = defaultdict(list)
    for stem in sorted(texts.keys() - set(map(without_extension, copies))):
        if stem != key_of(stem) and not stem.rpartition(".")[2].isdigit():
            fields[without_extension(stem)].append(stem)
    groups = _groups([*samples, *(member for member, _ in labels)], positions)

    def candidates(name: str) -> list[tuple[Member, str]]:
        stem, key = without_extension(name), key_of(name)
        stems = (
            [spelling for spelling in (stem, key) if spelling in texts][:1]
            or fields[stem]
            or fields[key]
        )
        if len(stems) > 1:
            raise DataError(
                f"{address}: {name} has the labels {stems[0]}.cls and {stems[1]}.cls. Pick one, "
                f"as with label_column={stems[0].rpartition('.')[2]}.cls."
            )
        return texts[stems[0]] if stems else []

    found: dict[Member, str | None] = {}
    for name, namesakes in copies.items():
        beside = candidates(name)
        if len(beside) == len(namesakes) or (beside and len(namesakes) == 1):
            found.update(
                zip(namesakes, (text for _, text in beside[-len(namesakes) :]), strict=True)
            )
        else:
            by_group = {groups[member]: text for member, text in beside}
            found.update((sample, by_group.get(groups[sample])) for sample in namesakes)
    return [found[sample] or "" for sample in samples]


def _groups(members: list[Member], positions: np.ndarray) -> dict[Member, int]:
    """WebDataset's samples: files in a row that have one key, and no name twice.

    `positions` are those of all the archive's samples and labels, which may lie between these.
    """
    groups, number, key, names = {}, 0, "", set[str]()
    members = sorted(members, key=lambda member: member.position)
    steps = np.diff(positions.searchsorted([member.position for member in members]), prepend=0)
    for member, step in zip(members, steps.tolist(), strict=True):
        if step > 1 or key_of(member.name) != key or member.name in names:
            number, key, names = number + 1, key_of(member.name), set()
        names.add(member.name)
        groups[member] = number
    return groups


def key_of(name: str) -> str:
    """WebDataset's name for a sample: its files differ only after the first dot."""
    folder, slash, last = name.rpartition("/")
    return folder + slash + last.partition(".")[0]
