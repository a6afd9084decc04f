"""Addresses: paths, and URLs with their secrets, which are the login and on the web the query."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote

HIDDEN = "<hidden>"
SCHEME = r"[a-zA-Z][a-zA-Z0-9+._-]*://"
WEB = ("http", "https")

_START = re.compile(SCHEME)
# Bounded, so that a long word is not searched from each of its letters.
_START_IN_TEXT = re.compile(r"[a-zA-Z][a-zA-Z0-9+]{0,30}://")
_NEXT_IN_LIST = re.compile(rf"(?<=[:|])(?={SCHEME})")
_URL = re.compile(rf"({SCHEME})(?:([^/?]*)@)?([^/?]*)(.*)", re.DOTALL)
_HOST = re.compile(r"(\[[\w:.%]*\]|[\w.-]*)(:\d{1,5})?(?=:?(?:[/?|]|$)|:[~.])")
_LONGEST_LOGIN = 4096
_WITHOUT_PORTS = ("s3://", "s3a://", "gs://", "gcs://", "oss://")
_HUB_TOKEN = re.compile(r"(?<![\w/-])hf_[a-zA-Z0-9]{34}(?![\w/-])")
# Clients quote a header that they refuse, as for a token with a stray line break.
_HEADER = re.compile(r"(header value )b?(?:'(?:\\.|[^\\'])*'|\"(?:\\.|[^\\\"])*\")")
# These differ from one signed link to the next. Any others may say which file is meant.
_SIGNING = re.compile(
    r"(x-(amz|goog|oss)-[^=]*|awsaccesskeyid|googleaccessid|expires|key-pair-id|policy|signature"
    r"|sig|s[etprv]|spr|sk(oid|tid|[tesv])|(access_)?token)=",
    re.IGNORECASE,
)


class Secret(NamedTuple):
    """The login and query of a URL. They hold for all addresses at its `origin`."""

    origin: str = ""
    login: str = ""
    query: str = ""

    def __repr__(self) -> str:
        return HIDDEN

    def added_to(self, address: str) -> str:
        if not self.origin or not re.match(rf"{re.escape(self.origin)}(?:[/?]|$)", address):
            return address
        if self.login:
            address = address.replace("://", f"://{self.login}@", 1)
        return f"{address}?{self.query}" if self.query and "?" not in address else address

    def distinction(self) -> str:
        """What tells apart the files that one address gives with different queries."""
        if not self.query:
            return ""
        kept = "&".join(arg for arg in self.query.split("&") if arg and not _SIGNING.match(arg))
        return kept and hashlib.sha256(kept.encode(errors="replace")).hexdigest()[:16]


def without_secret(address: str) -> tuple[str, Secret]:
    """For an address that has been through `with_login_quoted`."""
    url = _URL.match(address) if "@" in address or "?" in address else None
    if url is None:
        return address, Secret()
    scheme, login, host, path = url.groups("")
    is_web = scheme[:-3].lower() in WEB
    path, _, query = path.partition("?") if is_web else (path, "", "")
    if not is_web and not _is_private(login):
        return address, Secret()
    return scheme + host + path, Secret(scheme + host if login or query else "", login, query)


def with_login_quoted(address: str) -> str | None:
    """People paste passwords as they are, with "@", "/" or "?". None if it has two readings."""
    if "@" not in address or not (scheme := _START.match(address)):
        return address
    ends = _login_ends(rest := address[scheme.end() :], scheme[0])
    if len(ends) > 1:
        return None
    if ends[0] < 0 or rest[: ends[0]] == HIDDEN:
        return address
    login = quote(rest[: ends[0]], ":%!$&'()*+,;=", errors="surrogateescape")
    return scheme[0] + login + rest[ends[0] :]


def host_start(address: str) -> int:
    """Where a URL goes on after its scheme and login."""
    scheme = _START.match(address)
    return scheme.end() + _login_ends(address[scheme.end() :], scheme[0])[-1] + 1 if scheme else 0


def public(value: str) -> str:
    """An address, or several with colons between, as it may be shown and saved."""
    if "://" not in value or not ("@" in value or "?" in value):
        return value
    pieces = _NEXT_IN_LIST.split(value)
    return "".join(_public(url, is_last=n == len(pieces)) for n, url in enumerate(pieces, 1))


def public_name(url: str) -> str:
    """`public`, but different for each file that a server tells apart by the query."""
    return _public(url) + without_secret(with_login_quoted(url) or "")[1].distinction()


def public_setting(value: str) -> str:
    """`public`, for any key's value. A plugin's key may take a hub's token."""
    return _HUB_TOKEN.sub(HIDDEN, public(value))


def redact_text(text: str) -> str:
    """Text that is not ours and cannot be parsed: a library's error, or a line that is refused.

    Only such text is searched for secrets, where it comes in, and before it is cut short.
    """
    text = _HEADER.sub(rf"\1{HIDDEN}", _HUB_TOKEN.sub(HIDDEN, text))
    if "://" not in text:
        return text
    text = re.sub(r"://(?:[^\s/@]*:(?:(?!://)[^\n]){0,4096}|[^\s/@]+)@", _hide_login, text)
    return re.sub(r"(?i)(https?://[^\s?]{0,4096})\?\S*[^\s'\".,:;)\]]", rf"\1?{HIDDEN}", text)


def _hide_login(found: re.Match[str]) -> str:
    rest = found.string[found.start() + 3 :][:_LONGEST_LOGIN]
    before = found.string[max(found.start() - 8, 0) : found.start() + 3]
    end = _login_ends(re.sub(r"""[\s'",)]""", "|", rest), before)[-1]
    return found[0] if end < 0 else f"://{HIDDEN}{found[0][3 + end :]}"


def _public(piece: str, is_last: bool = True) -> str:
    if not (scheme := _START_IN_TEXT.search(piece)):
        return piece
    before, url = piece[: scheme.start()], piece[scheme.start() :]
    is_web, start = scheme[0][:-3].lower() in WEB, host_start(url)
    login = url[len(scheme[0]) : start]
    rest, _, query = url[start:].partition("?") if is_web else (url[start:], "", "")
    login = f"{HIDDEN}@" if login and (is_web or _is_private(login[:-1])) else login
    return (
        before + scheme[0] + login + rest + (query and f"?{HIDDEN}{'' if is_last else query[-1]}")
    )


def _is_private(login: str) -> bool:
    """Off the web a bare name says where to look, as in abfs://container@account."""
    return ":" in login or login.startswith(("hf_", HIDDEN))


def _login_ends(rest: str, scheme: str) -> list[int]:
    """Each place of an "@" that may end the login in what follows a scheme, or -1 for no login."""
    rest = _NEXT_IN_LIST.split(rest[:_LONGEST_LOGIN], maxsplit=1)[0]
    authority = re.split(r"[/?]", rest, maxsplit=1)[0]
    usual = authority.rfind("@")
    if ":" not in re.sub(r"\[[\w:.%]*\]", "", authority):
        return [usual]  # It has no password that could go on.
    later = [n for n in range(len(authority), len(rest)) if rest[n] == "@"]
    hosts = {n: host for n in (usual, *later) if (host := _HOST.match(rest, n + 1)) and host[1]}
    if later and scheme.lower().endswith(_WITHOUT_PORTS):
        hosts.pop(-1, None)  # A bucket's name has no colon, so that is a key and its secret.
    if usual not in hosts:
        hosts = hosts or dict.fromkeys(later[-1:])  # type: ignore[assignment]
    if len(hosts) < 2:
        return [next(iter(hosts), usual)]
    (first, first_host), *others = hosts.items()
    if (likeness := _likeness(first_host)) == 2:
        return [first]
    query = rest.find("?", first_host.end()) if likeness else -1
    # Else it is part of a query, or of a file's name, as in icon@2x.png.
    others = [
        (n, h) for n, h in others if not 0 <= query < n and (h[2] or rest[h.end() :][:1] == "/")
    ]
    sure = [n for n, host in others if _likeness(host) == 2]
    return sure[:1] or [first, *(n for n, host in others if _likeness(host) >= likeness)]


def _likeness(host: re.Match[str]) -> int:
    """How surely it is a host, and not a piece of a password or a path: from 0 to 2."""
    name, port = host.groups()
    return ("." in name or name[0] == "[" or name == "localhost") + bool(port)


def scheme_of(address: str) -> str:
    scheme = _START.match(address)
    return scheme[0][:-3].lower() if scheme else "file"


def is_absolute(address: str) -> bool:
    return address.startswith("/") or bool(_START.match(address))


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


def parent(address: str) -> str:
    return address.rpartition("/")[0] or "/"


def common_folders(names: Sequence[str]) -> list[str]:
    first, last = (name.split("/")[:-1] for name in (min(names), max(names)))
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
    return [folder for folder, _ in pairs]


def extension_of(name: str) -> str:
    _, dot, extension = name.rpartition(".")
    return dot + extension.lower() if dot and "/" not in extension else ""


def without_extension(path: str) -> str:
    stem, dot, extension = path.rpartition(".")
    return stem if dot and "/" not in extension else path
