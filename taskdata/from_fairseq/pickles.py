"""Opens a file of `torch.save` whose pickle holds objects, and runs none of their code.

torch's `weights_only` reader does the reading. Each class on our list is given to it as a stand-in
that only keeps the data it is made from, so fairseq and old omegaconf need not be installed.
"""

from __future__ import annotations

import pickletools
import re
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch

from taskdata.config.sources import MAX_DEPTH, MAX_VALUES
from taskdata.errors import StateError, summarise

_ALLOWED = re.compile(
    r"(fairseq|examples|data2vec|omegaconf|typing|numpy|pathlib)(\.\w+)+"
    r"|argparse\.Namespace|types\.SimpleNamespace|collections\.defaultdict|_?operator\.getitem"
    r"|builtins\.(bool|dict|float|getattr|int|list|object|str|tuple|type)"
)
_MAPPINGS = ("defaultdict", "MetersDict")
# torch.save writes builtins under their names in Python 2.
_PYTHON_2 = {"__builtin__": "builtins", "unicode": "str", "long": "int"}
_MODALITIES = {1: "AUDIO", 2: "IMAGE", 3: "TEXT"}
_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_PICKLES = 4  # A magic number, a version, facts of the system, and the object.
_MAX_CLASSES = 1000


class _StandIn:
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def read_torch_file(path: Path) -> Any:
    """Tensors of the zip format are mapped, so that an optimizer's state costs no memory."""
    try:
        with open(path, "rb") as file:
            is_zip = file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
            file.seek(0)
            lister = torch.serialization.get_unsafe_globals_in_checkpoint
            names = set(lister(file) if is_zip else _globals_in_legacy_file(file))
        allowed = sorted(filter(_ALLOWED.fullmatch, names))[:_MAX_CLASSES]
        stand_ins: list[Any] = [(_stand_in(name.rpartition(".")[2]), name) for name in allowed]
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except OSError as error:
        raise StateError(f"{summarise(error)}. Check the file.") from None
    except Exception as error:
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise StateError(
                f"it would run {refused[1]}, which is no part of a data2vec checkpoint. If you "
                'trust the file, save its "cfg" and "model" alone as plain dicts.'
            ) from None
        cause = summarise(error).splitlines()[0][:100]
        raise StateError(
            f"it is not a whole file of torch.save ({cause}). Give a fairseq checkpoint, or the "
            "folder of a taskdata run. If it was downloaded, download it again."
        ) from None


def plain_config(value: Any) -> Any:
    """A config as dicts, lists and plain values, whichever classes it was saved in."""
    seen = 0

    def convert(value: Any, depth: int) -> Any:
        nonlocal seen
        seen += 1
        if seen > MAX_VALUES or depth > 2 * MAX_DEPTH:
            raise StateError(f"its config contains itself, or has over {MAX_VALUES:,} values.")
        if isinstance(value, _StandIn):
            return convert(_content(value), depth + 1)
        if isinstance(value, Mapping):
            return {str(name): convert(entry, depth + 1) for name, entry in value.items()}
        if isinstance(value, (list, tuple)):
            return [convert(entry, depth + 1) for entry in value]
        is_plain = isinstance(value, (str, int, float, type(None)))
        return value if is_plain else type(value).__name__

    return convert(value, 0)


def _content(stand_in: _StandIn) -> Any:
    if isinstance(stand_in.state, Mapping) and not stand_in.arguments:
        # omegaconf's containers and nodes, or else a Namespace or a dataclass.
        inner = [stand_in.state[key] for key in ("_content", "_val") if key in stand_in.state]
        return inner[0] if inner else stand_in.state
    # An enum is saved as its value or, by some Pythons, as a getattr of its name.
    value = stand_in.arguments[-1] if stand_in.arguments else None
    is_number = type(stand_in).__name__ == "Modality" and isinstance(value, int)
    return _MODALITIES.get(value or 0, value) if is_number else value


def _stand_in(name: str) -> Any:
    if name in _MAPPINGS:
        return lambda *_: OrderedDict()  # torch sets items only in a real mapping.
    return type(name, (_StandIn,), {})


def _globals_in_legacy_file(file: IO[bytes]) -> Iterator[str]:
    """torch lists them for its zip format alone. This too only parses the pickles."""
    for _ in range(_LEGACY_PICKLES):
        for opcode, argument, _position in pickletools.genops(file):
            if opcode.name == "GLOBAL":
                yield ".".join(_PYTHON_2.get(part, part) for part in str(argument).split(" "))
