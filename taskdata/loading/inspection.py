"""What a dataset tells `taskdata check` of a sample, and the means to find that out."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from taskdata.errors import SampleError

DIGEST_BYTES = 16
#: Shorter samples and lines, such as headings, are alike or unknown by chance.
FEWEST_TOKENS = 8
# They differ between two copies of a sample.
_NOT_CONTENT = ("id", "target", "precomputed_mask")


class Inspection(NamedTuple):
    """What `Dataset.inspect_samples` found of one sample."""

    #: Equal for exact duplicates, in its first 16 bytes. None if the sample is not to be compared.
    digest: bytes | None = None
    #: A fault that it has by itself, as (one of its field's `fault_kinds`, the particulars).
    fault: tuple[str, str] | None = None
    #: Of a recording, in Hz.
    rate: int = 0
    #: Along the first axis of `source`, to be compared with `sizes`.
    length: int = -1
    #: Of text: its tokens, those not in the dictionary, and eight bytes that stand for each line.
    tokens: int = 0
    unknown: int = 0
    lines: bytes = b""


def inspect_batch(batch: Mapping[str, Any]) -> Inspection:
    """By what the model would get of a batch of one sample."""
    inputs = batch.get("net_input", batch)
    shape = list(getattr(inputs.get("source"), "shape", ()))
    content = {key: value for key, value in inputs.items() if key not in _NOT_CONTENT}
    digest = content_digest(content) if content else None
    return Inspection(digest, length=shape[1] if len(shape) > 1 else -1)


def require_finite(batch: Mapping[str, Any], address: str) -> None:
    for key, value in _leaves(batch):
        is_real = isinstance(value, np.ndarray) and value.dtype.kind in "fc"
        # A label may be NaN to say that there is none.
        if is_real and key != "target" and not np.isfinite(value).all():
            raise SampleError(f'{address}: "{key}" holds NaN or infinite values.')


def content_digest(content: Any) -> bytes | None:
    """None if it holds anything but arrays, images and plain values."""
    hasher = hashlib.sha256()
    for key, value in _leaves(content):
        if isinstance(value, np.ndarray):
            hasher.update(f"{key!r} {value.dtype} {value.shape}".encode())
            hasher.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif isinstance(value, bytes):
            hasher.update(f"{key!r} {len(value)}".encode())
            hasher.update(value)
        elif isinstance(value, (str, int, float, np.generic)) or value is None:
            hasher.update(ascii((key, value)).encode())
        else:
            return None
    return hasher.digest()[:DIGEST_BYTES]


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """What is in nested dicts and lists, with tensors and images as arrays."""
    from PIL import Image

    if isinstance(value, Mapping):
        for name, entry in value.items():
            yield from _leaves(entry, str(name))
    elif isinstance(value, (list, tuple)):
        for entry in value:
            yield from _leaves(entry, key)
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        yield from _leaves(value.tolist(), key)
    elif isinstance(value, Image.Image):
        yield key, np.asarray(value)
    elif hasattr(value, "is_floating_point") and str(value.layout) == "torch.strided":
        # NumPy lacks bfloat16.
        yield key, (value.double() if value.is_floating_point() else value).numpy(force=True)
    else:
        yield key, value
