"""Addresses: paths and URLs, and the secrets that a URL may carry."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote

from taskdata import keys

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+._-]*)://")
_URL = re.compile(r"([^:]+://)(?:([^/@]*)@)?([^/?]*)(.*)", re.DOTALL)
_WEB = ("http", "https")
# These differ from one signed link to the next. Any others may say which file is meant.
_SIGNING = re.compile(
    r"(x-(amz|goog|oss)-[^=]*|awsaccesskeyid|expires|key-pair-id|policy|signature|sig|s[etprv]"
    r"|(access_)?token)=",
    re.IGNORECASE,
)


def scheme_of(address: str) -> str:
    scheme = _SCHEME.match(address)
    return scheme[1].lower() if scheme else "file"


def is_absolute(address: str) -> bool:
    return address.startswith("/") or bool(_SCHEME.match(address))


def absolute(address: str) -> str:
    """An address that stays right when the working folder changes."""
    return address if is_absolute(address) else os.path.abspath(os.path.expanduser(address))


def child(folder: str, name: str) -> str:
    if folder[0] != "/" and scheme_of(folder) in _WEB:
        name = quote(os.fsencode(name))
    return f"{folder.removesuffix('/')}/{name}"


def name_below(folder: str, address: str) -> str:
    """The reverse of `child`."""
    name = address.removeprefix(f"{folder.removesuffix('/')}/")
    return unquote(name, errors="surrogateescape") if scheme_of(address) in _WEB else name


def below(root: str, name: str) -> str:
    return name if is_absolute(name) else child(root, name)


def common_folders(names: Sequence[str]) -> list[str]:
    first, last = (name.split("/")[:-1] for name in (min(names), max(names)))
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
    return [folder for folder, _ in pairs]


def extension_of(name: str) -> str:
    _, dot, extension = name.rpartition(".")
    return dot + extension.lower() if dot else ""


class Secret(NamedTuple):
    """The login and query of a URL. They hold for all addresses at its `origin`."""

    origin: str = ""
    login: str = ""
    query: str = ""

    def added_to(self, address: str) -> str:
        if not self.origin or not f"{address}/".startswith(f"{self.origin}/"):
            return address
        if self.login:
            address = address.replace("://", f"://{self.login}@", 1)
        return f"{address}?{self.query}" if self.query and "?" not in address else address

    def distinction(self) -> str:
        """What tells apart the files that one address gives with different queries."""
        kept = [part for part in self.query.split("&") if part and not _SIGNING.match(part)]
        return keys.digest(*kept) if kept else ""


def without_secret(address: str) -> tuple[str, Secret]:
    """Secrets are taken off where an address comes in, so that no message can hold one."""
    url = _URL.match(address) if _SCHEME.match(address) else None
    if url is None:
        return address, Secret()
    scheme, login, host, path = url.groups("")
    is_web = scheme_of(address) in _WEB
    path, _, query = path.partition("?") if is_web else (path, "", "")
    if login and not is_web and ":" not in login:  # As in abfs://container@account.
        return address, Secret()
    return scheme + host + path, Secret(scheme + host if login or query else "", login, query)
