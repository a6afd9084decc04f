"""Bytes for the property tests of parsers, and damage to files."""

import os

from hypothesis import strategies as st

FILE_DAMAGES = ("zeros", "one bit", "cut off", "removed")


def damage_file(path, damage):
    """In place. Its modification time stays as it was."""
    status = path.stat()
    if damage == "removed":
        path.unlink()
        return
    with open(path, "r+b") as file:
        data = file.read()
        middle = file.seek(len(data) // 2)
        if damage == "cut off":
            file.truncate()
        elif damage == "zeros":
            file.write(bytes(len(data) - middle))
        else:
            file.write(bytes(byte ^ 1 for byte in data[middle : middle + 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def damaged(*samples):
    """Arbitrary bytes, or one of `samples` with parts replaced, repeated, added or cut off."""
    return st.one_of(st.binary(max_size=200), *(_mutated(sample) for sample in 3 * samples))


def _mutated(sample):
    # As an argument of the strategy, a large sample would be printed for every example.
    return st.composite(lambda draw: _mutate(draw, sample))()


def _mutate(draw, sample):
    data = bytearray(sample)
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, min(len(data), 64)) | st.integers(0, len(data)))
        moved = st.integers(0, len(sample)).map(lambda place: sample[place : place + 6])
        new = draw(st.binary(max_size=6) | st.sampled_from([b"\xff" * 4, bytes(4)]) | moved)
        length = draw(st.sampled_from([len(new), len(new), len(new), 0, 1, len(data)]))
        data[start : start + length] = new
    return bytes(data)
