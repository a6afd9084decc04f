"""Addresses: paths and URLs."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from urllib.parse import quote, unquote

from taskdata.urls import SCHEME, WEB

_SCHEME = re.compile(SCHEME)


def scheme_of(address: str) -> str:
    scheme = _SCHEME.match(address)
    return scheme[0][:-3].lower() if scheme else "file"


def is_absolute(address: str) -> bool:
    return address.startswith("/") or bool(_SCHEME.match(address))


def absolute(address: str) -> str:
    """An address that stays right when the working folder changes."""
    return address if is_absolute(address) else os.path.abspath(os.path.expanduser(address))


def child(folder: str, name: str) -> str:
    if folder[0] != "/" and scheme_of(folder) in WEB:
        name = quote(os.fsencode(name))
    return f"{folder.removesuffix('/')}/{name}"


def name_below(folder: str, address: str) -> str:
    """The reverse of `child`."""
    name = address.removeprefix(f"{folder.removesuffix('/')}/")
    return unquote(name, errors="surrogateescape") if scheme_of(address) in WEB else name


def below(root: str, name: str) -> str:
    return name if is_absolute(name) else child(root, name)


def common_folders(names: Sequence[str]) -> list[str]:
    first, last = (name.split("/")[:-1] for name in (min(names), max(names)))
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
    return [folder for folder, _ in pairs]


def extension_of(name: str) -> str:
    _, dot, extension = name.rpartition(".")
    return dot + extension.lower() if dot else ""
