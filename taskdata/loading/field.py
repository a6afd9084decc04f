"""A field turns one kind of cell into tensors. It needs no corpus, so an export keeps it too."""

from __future__ import annotations

import hashlib
import io
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple, Protocol, runtime_checkable

import numpy as np

from taskdata.config.schema import ComponentConfig, setting
from taskdata.corpus.formats.base import BaseFormat
from taskdata.corpus.probing import FileKind
from taskdata.errors import ConfigError, DataError, PluginError, SampleError, summarise
from taskdata.loading.collators import padding_mask
from taskdata.loading.draw import Draw
from taskdata.registry import short_name

Transform = Callable[[Any], Any] | None
DIGEST_BYTES = 16
#: Shorter samples and lines, such as headings, are alike or unknown by chance.
FEWEST_TOKENS = 8
# They differ between two copies of a sample.
_NOT_CONTENT = ("id", "target", "precomputed_mask")


@runtime_checkable
class Vocabulary(Protocol):
    """What tools ask of a dictionary."""

    def __len__(self) -> int: ...
    def string(self, ids: Iterable[int]) -> str: ...
    def special_ids(self) -> Sequence[int]: ...
    def mask(self) -> int: ...


@dataclass
class FieldConfig(ComponentConfig):
    """The keys that every field has. Derive your field's config from it."""

    column: str | None = setting(None, "The column that it reads. By default the field's name.")


class Field:
    """Turns one column of a corpus into tensors, knowing nothing but its own config.

    A registered field reads a column for the task `paired`, which delivers it as
    `batch["fields"][NAME]`. It needs only `load`. If its cells are files, it also needs
    `extensions`. With `saved_keys`, it also works in `taskdata predict` and `load_preprocessor`.
    They build the field again from those keys, so it must not import or run anything that one
    names.

    A `Dataset` may also name a field as its `field_class`, so that its preprocessing is exported.
    That takes `saved_keys` and `preprocess`.

    Args:
        cfg: Its config, which is kept as `self.cfg`. For a `field_class` it is the dataset's.

    Example:
        >>> @taskdata.register_field("letters")
        ... class Letters(taskdata.Field):
        ...     def load(self, cell):
        ...         return np.frombuffer(cell.encode(), np.uint8).astype(np.int64)
        ...
        ...     def size(self, cell):
        ...         return len(cell.encode())
        >>> letters = "task.fields.letters={column: text}"
        >>> keys = ["task._name=paired", "task.data=captions.csv", letters]
        >>> task = taskdata.setup_task(taskdata.load_config(None, keys))
        >>> task.load_dataset("train")
        >>> batch = next(iter(task.get_batch_iterator(task.dataset("train"))))
        >>> sorted(batch["fields"]["letters"])
        ['lengths', 'mode', 'padding_mask', 'source']
    """

    config_class: ClassVar[type] = FieldConfig
    #: Its files' extensions, in lower case and with the dot. With none, its cells are values.
    extensions: ClassVar[Collection[str]] = ()
    #: The config keys that validation and `preprocess` depend on, which an export keeps. They must
    #: hold plain values, and never a path or a secret. With None, there is no preprocessor for it.
    saved_keys: ClassVar[tuple[str, ...] | None] = None
    #: The names of the faults that its dataset's `inspect_samples` may report.
    fault_kinds: ClassVar[tuple[str, ...]] = ()
    #: What turns its ids back into text.
    dictionary: Vocabulary | None = None

    def __init__(self, cfg: Any) -> None:
        self.cfg = cfg

    @property
    def mode(self) -> str:
        """Its kind, which picks the model's encoder."""
        return short_name(self.cfg._name or type(self).__name__)

    @staticmethod
    def probe(source: str | BinaryIO) -> Sequence[int]:
        """Reads a few numbers from a file's header, once, when the corpus is indexed.

        Any error marks the file as broken.

        Args:
            source: The file's path, or a seekable binary file.

        Returns:
            The same number of integers for every file. They are passed to `size`.
        """
        return ()

    def size(self, cell: Any) -> int:
        """Measures a sample without loading it. Implement it to make `max_tokens` apply.

        Args:
            cell: The cell as a string, or for a file the list of numbers from `probe`.

        Returns:
            The sample's length. What `transform` delivers must not be longer.
        """
        raise NotImplementedError(f"{type(self).__name__} has no sizes.")

    def load(self, cell: Any) -> Any:
        """Turns a cell into one sample, with no randomness. Every registered field implements it.

        Args:
            cell: The cell as a string. If the field has `extensions`, it is the file's path or a
                seekable binary file.

        Returns:
            An array, or anything else if you override `transform` too.

        Raises:
            DataError: The cell is broken. The sample's address is added to the message.
        """
        raise PluginError(f"{type(self).__name__} needs a method load(self, cell).")

    def transform(self, loaded: list[Any], draw: Draw) -> Mapping[str, Any]:
        """Augments and stacks a batch's samples.

        By default they are padded with zeros at the end of their first axis, if they have one.

        Args:
            loaded: What `load` returned for each sample. Do not change it in place.
            draw: The source of all randomness.

        Returns:
            A dict with `source`, a `padding_mask` that is true at any padding, and any other
            arguments of the model.

        Raises:
            DataError: The samples' shapes differ in more than their first axis.
        """
        arrays = list(map(np.asarray, loaded))
        if len(shapes := {(array.ndim, *array.shape[1:]) for array in arrays}) > 1:
            some = " and ".join(map(str, list(dict.fromkeys(a.shape for a in arrays))[:2]))
            raise DataError(f"the shapes {some} differ in more than their first axis")
        if shapes == {(0,)}:
            return {"source": np.stack(arrays)}
        lengths = np.array(list(map(len, arrays)))
        padding, values = padding_mask(lengths), np.concatenate(arrays)
        source = np.zeros((*padding.shape, *values.shape[1:]), values.dtype)
        source[~padding] = values
        return {"source": source, "padding_mask": padding}

    def file_kind(self) -> FileKind | None:
        return FileKind(self.mode, self.extensions, self.probe) if self.extensions else None

    def own_formats(self) -> list[BaseFormat]:
        """Those that take some of its keys."""
        return []

    def preprocess(self, inputs: list[Any], transform: Transform) -> Mapping[str, np.ndarray]:
        """Prepares a user's inputs for an exported model, just as validation would.

        By default it calls `load` on each input, and then `transform` as in validation. An input is
        a cell as a string, or if the field has `extensions`, a file's path or bytes.

        Args:
            inputs: What was given to the preprocessor, always as a list.
            transform: The function that was given to the preprocessor, or None.

        Returns:
            The model's arguments, such as `source`, as arrays with a row for each input.

        Raises:
            DataError: An input is broken, or of the wrong type.
        """
        if type(self).load is Field.load:
            raise PluginError(f"{type(self).__name__} has saved_keys, and needs preprocess.")
        if transform is not None:
            raise ConfigError(f'The field "{self.mode}" takes no transform. Leave it out.')
        if self.extensions:
            loaded = self.each_input(inputs, lambda data: self.load(io.BytesIO(data)))
        else:
            loaded = [_loaded_value(self, cell) for cell in inputs]
        made = self.transform(loaded, Draw(np.arange(len(loaded)), 0, training=False))
        return {key: rows for key, rows in made.items() if key != "lengths"}

    @staticmethod
    def each_input(files: Iterable[Any], work: Callable[[bytes], Any]) -> list[Any]:
        """Reads the input files for `preprocess`, and names the file in any error.

        Args:
            files: Each file's path, or its bytes.
            work: A function that decodes one file's bytes.

        Returns:
            What `work` returned for each file.

        Raises:
            DataError: A file cannot be read, or `work` failed on it.
        """
        results = []
        for file in files:
            if not isinstance(file, (str, os.PathLike, bytes)):
                raise DataError(f"Give a file's path or its bytes, not a {type(file).__name__}.")
            name = "The input" if isinstance(file, bytes) else os.fspath(file)
            with _as_broken(name, "Check the file."):
                data = file if isinstance(file, bytes) else Path(file).expanduser().read_bytes()
                results.append(work(data))
        return results

    def dictionary_file(self) -> tuple[str, str] | None:
        """The name and text of the file that an export keeps of `dictionary`."""
        return None

    @classmethod
    def from_export(cls, cfg: Any, dictionary_file: tuple[str, bytes] | None) -> Field:
        return cls(cfg)

    @property
    def sample_rate(self) -> int | None:
        """The rate at which a preview plays its sound. By default the config's `sample_rate`."""
        return getattr(self.cfg, "sample_rate", None)

    def colours(self, pixels: np.ndarray) -> np.ndarray:
        """Undoes normalisation, so that a preview can show pictures.

        By default it uses the config's `mean` and `std`, if there are three of each.

        Args:
            pixels: Pictures from a batch, with red, green and blue on the last axis.

        Returns:
            The same pictures on a scale from 0 to 1.
        """
        mean, std = (getattr(self.cfg, key, ()) for key in ("mean", "std"))
        return pixels * std + mean if np.shape(mean) == np.shape(std) == (3,) else pixels

    def masked_positions(self, net_input: Mapping[str, Any]) -> np.ndarray | None:
        """Where the dataset has itself replaced values of `source`, as BERT's masks do."""
        return None


def _loaded_value(field: Field, cell: Any) -> Any:
    if not isinstance(cell, str):
        raise DataError(f"Give the value itself as a str, not a {type(cell).__name__}.")
    with _as_broken(repr(cell[:40]), "Check the value."):
        return field.load(cell)


@contextmanager
def _as_broken(name: str, advice: str) -> Iterator[None]:
    """As in training, a decoder may refuse a sample with any error."""
    try:
        yield
    except (ConfigError, MemoryError):
        raise
    except Exception as error:
        raise DataError(f"{name}: {summarise(error).rstrip('.')}. {advice}") from error


@runtime_checkable
class DictionaryConfig(Protocol):
    """A dataset's config whose keys choose a dictionary."""

    def counts_dictionary(self) -> bool:
        """Whether it would be counted from the data."""

    def keys_for_dictionary(self, checkpoint: Path) -> dict[str, str | None]:
        """The values that name the one which the checkpoint has kept, if there is one."""


@runtime_checkable
class ConfigWithFields(Protocol):
    def input_fields(self) -> dict[str, Any]:
        """The configs of the fields that go through the model."""


class Inspection(NamedTuple):
    """What `Dataset.inspect_samples` found out about a sample, as `Inspection(digest, fault)`."""

    #: A hash of 16 bytes or more. Samples whose first 16 are equal are reported as duplicates. With
    #: None, the sample is not compared.
    digest: bytes | None = None
    #: What is wrong with it, if anything: one of its field's `fault_kinds`, and the details.
    fault: tuple[str, str] | None = None
    #: Of a recording, in Hz.
    rate: int = 0
    #: Along the first axis of `source`, to be compared with `sizes`.
    length: int = -1
    #: Of text: its tokens, those not in the dictionary, and eight bytes that stand for each line.
    tokens: int = 0
    unknown: int = 0
    lines: bytes = b""
    #: Equal for samples that must not be on both sides of validation, if not just its duplicates.
    leak_digest: bytes | None = None
    speaker: str = ""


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
