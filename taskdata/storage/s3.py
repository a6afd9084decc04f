"""S3 as a file system would have it: `a//b` is `a/b`, and a folder's marker is no file.

Paths start with the bucket. `files` is an s3fs client, whose own methods drop such keys.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from taskdata.addresses import extension_of
from taskdata.errors import DataError, import_extra
from taskdata.registry import register_storage
from taskdata.storage.base import CUT_SHORT, Entry, Span, UnsureAnswerError, total_size
from taskdata.storage.file_systems import AsyncStorage, RemoteSettings, Request, entry_from

_Info = dict[str, Any]
_Paths = list[str]
#: Makes a request, as often as it takes.
_Retried = Callable[[Request], Awaitable[Any]]


@register_storage("s3")
class S3Storage(AsyncStorage):
    """Amazon's S3, or with `endpoint_url` any other, such as Ceph's gateway."""

    checks_answers = _notices_stalls = True
    _login_options = ("key", "secret")

    def __init__(self, cfg: RemoteSettings) -> None:
        super().__init__(cfg)
        #: By folder, the prefixes that its keys may have.
        self._prefixes: dict[str, _Paths] = {}

    def _options(self) -> dict[str, Any]:
        options, timeout = super()._options(), self.cfg.timeout
        client = {
            "connect_timeout": timeout,
            "read_timeout": timeout,
            "max_pool_connections": self.cfg.concurrency,
            "retries": {"total_max_attempts": 1},
        }
        return {**options, "config_kwargs": {**client, **options.get("config_kwargs", {})}}

    def _server(self, address: str) -> object:
        return type(self)  # One client serves all buckets.

    def _new_client(self, address: str) -> Any:
        import_extra("s3fs", "s3", "s3://")
        files = self._file_system(address)
        files.retries = 1  # Retries within retries would multiply.
        return files

    async def _stat(self, files: Any, address: str) -> Entry:
        return await self._at_any_key(files, address, partial(_stat_key, files))

    async def _read(self, files: Any, span: Span) -> bytes:
        return await self._at_any_key(files, span.address, partial(_read_key, files, span))

    async def _list(self, files: Any, address: str) -> Iterable[Entry]:
        if not (folder := self._path(files, address)):
            return await super()._list(files, address)
        retried = partial(self._retried, address)
        found: dict[tuple[str, str], _Info] = {}
        waiting, filled = await retried(partial(self._plain_prefixes, files, folder)), {}
        for prefix in waiting:
            async for info in _list_prefix(files, prefix, retried):
                name = info["name"][len(prefix) :].rstrip("/")
                if not name:
                    is_deeper = info["type"] == "directory" and info["name"] == prefix
                    if is_deeper and f"{prefix}/" not in waiting:
                        waiting.append(f"{prefix}/")
                    continue
                filled[prefix] = True
                twin = found.setdefault((name, info["type"]), info)
                if twin.get("ETag") != info.get("ETag"):
                    raise DataError(
                        f"s3://{twin['name']} and s3://{info['name']} differ, but are one path. "
                        "Rename one."
                    )
        if filled:
            self._prefixes[folder] = [*filled]
        return [
            entry_from(info)
            for (name, kind), info in found.items()
            if kind == "directory" or info["size"] or (name, "directory") not in found
        ] or await super()._list(files, address)

    async def _at_any_key(
        self, files: Any, address: str, request: Callable[[str], Awaitable[Any]]
    ) -> Any:
        """Tries where the file most likely is, before it asks where else it may be."""
        folder, _, name = (path := self._path(files, address)).rpartition("/")
        usual = self._prefixes[folder][0] + name if folder in self._prefixes else path
        try:
            return await request(usual)
        except FileNotFoundError:
            for key in await self._all_keys(files, path):
                if key != usual:
                    with suppress(FileNotFoundError):
                        return await request(key)
            raise

    async def _all_keys(self, files: Any, path: str) -> _Paths:
        folder, _, name = path.rpartition("/")
        if not folder:
            return [path]
        if folder not in self._prefixes:
            prefixes = await self._plain_prefixes(files, folder)
            for prefix in prefixes:
                if f"{prefix}/" not in prefixes and await _first_key(files, f"{prefix}/"):
                    prefixes.append(f"{prefix}/")
            self._prefixes[folder] = prefixes
        return [prefix + name for prefix in self._prefixes[folder]]

    async def _plain_prefixes(self, files: Any, folder: str) -> _Paths:
        """Those of a folder that end with one slash."""
        return [f"{key}/" for key in await self._all_keys(files, folder)]


async def _stat_key(files: Any, key: str) -> Entry:
    try:
        entry = entry_from(await files._info(key))
    except PermissionError:
        # Keys that may list only below a prefix are refused for all that is no object.
        if await _first_key(files, f"{key}/"):
            return Entry(key.rpartition("/")[2], True)
        if "/" in key and await _first_key(files, key) not in (None, key):
            raise FileNotFoundError(key) from None
        raise
    # Some tools mark a folder with an object of its very name.
    may_mark = not entry.is_folder and not (entry.size and extension_of(entry.name))
    is_marker = may_mark and await _first_key(files, f"{key}/")
    return Entry(entry.name, True) if is_marker else entry


async def _first_key(files: Any, prefix: str) -> str | None:
    """The first path with this prefix. Empty if there is none, and None if we may not ask."""
    bucket, key = _split(files, prefix)
    try:
        page = await _page(files, Bucket=bucket, Prefix=key, MaxKeys=1)
    except OSError as error:
        # Some servers refuse a prefix with "//", and some keys may read but not list.
        answer = getattr(error.__cause__, "response", None) or {}
        if answer.get("ResponseMetadata", {}).get("HTTPStatusCode") in (400, 403, 404):
            return None
        raise
    # Others tidy the prefix, and answer for another.
    found = (item["Key"] for item in page.get("Contents", ()) if item["Key"].startswith(key))
    return next((f"{bucket}/{item}" for item in found), "")


async def _read_key(files: Any, span: Span, path: str) -> bytes:
    """s3fs's own read does not say which version it got, nor how large that is."""
    bucket, key, version_id = files.split_path(path)
    arguments = {"Bucket": bucket, "Key": key, "Range": span.http_range}
    if version_id:
        arguments["VersionId"] = version_id
    try:
        answer = await files._call_s3("get_object", **arguments, **files.req_kw)
    except OSError as error:
        if "InvalidRange" in str(error.__cause__):
            return b""
        if "NoSuchBucket" in str(error.__cause__):  # No one file is at fault.
            raise ConnectionError(str(error)) from None
        raise
    try:
        size = total_size(answer.get("ContentRange", ""))
        span.require_fit(size, answer.get("ETag", "").strip('"'))
        data = await answer["Body"].read()
    finally:
        answer["Body"].close()
    if len(data) != (span.expected if size is None else span.length_in(size)):
        raise UnsureAnswerError(CUT_SHORT, data)
    return data


async def _list_prefix(files: Any, prefix: str, retried: _Retried) -> AsyncIterator[_Info]:
    bucket, key = _split(files, prefix)
    arguments = {"Bucket": bucket, "Prefix": key, "Delimiter": "/"}
    while True:
        page = await retried(partial(_page, files, **arguments))
        for item in page.get("Contents", ()):
            yield {**item, "name": f"{bucket}/{item['Key']}", "type": "file", "size": item["Size"]}
        for item in page.get("CommonPrefixes", ()):
            yield {"name": f"{bucket}/{item['Prefix'][:-1]}", "type": "directory", "size": 0}
        if not page.get("IsTruncated"):
            return
        arguments["ContinuationToken"] = page["NextContinuationToken"]


async def _page(files: Any, **arguments: Any) -> _Info:
    page = await files._call_s3("list_objects_v2", **arguments, **files.req_kw)
    # The client takes an answer with no body for an empty folder.
    has_body = int(page["ResponseMetadata"]["HTTPHeaders"].get("content-length", 0)) > 0
    is_blank = not has_body and not {"IsTruncated", "Contents", "CommonPrefixes"} & page.keys()
    has_no_sequel = page.get("IsTruncated") and not page.get("NextContinuationToken")
    if is_blank or (has_no_sequel and "MaxKeys" not in arguments):
        raise ConnectionError("a page of its listing was cut short")
    return page


def _split(files: Any, prefix: str) -> tuple[str, str]:
    """s3fs drops the slashes that end a prefix: after a bucket, and in old versions anywhere."""
    bucket, key, _ = files.split_path(trimmed := prefix.rstrip("/"))
    return bucket, key + prefix[len(trimmed) :] if key else prefix.partition("/")[2]
