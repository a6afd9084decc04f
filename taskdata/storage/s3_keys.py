"""S3's keys as a file system would have them: `a//b` is `a/b`, and a folder's marker is no file."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from taskdata.errors import DataError
from taskdata.storage.base import Span, UnsureAnswerError

_Info = dict[str, Any]
_Paths = list[str]
#: Makes a request, as often as it takes.
_Retried = Callable[[Callable[[], Awaitable[Any]]], Awaitable[Any]]


class KeyFolders:
    """Paths start with the bucket. `files` is an s3fs client, whose own methods drop such keys."""

    def __init__(self) -> None:
        #: By folder, the prefixes that its keys may have.
        self._prefixes: dict[str, _Paths] = {}

    async def list(self, files: Any, folder: str, retried: _Retried) -> Sequence[_Info]:
        found: dict[tuple[str, str], _Info] = {}
        waiting, filled = await retried(partial(self._below_parent, files, folder)), {}
        for prefix in waiting:
            async for info in _below(files, prefix, retried):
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
            info
            for (name, kind), info in found.items()
            if kind == "directory" or info["size"] or (name, "directory") not in found
        ]

    def usual_key(self, path: str) -> str:
        """Where the file most likely is, without asking."""
        folder, _, name = path.rpartition("/")
        return self._prefixes[folder][0] + name if folder in self._prefixes else path

    async def all_keys(self, files: Any, path: str) -> _Paths:
        folder, _, name = path.rpartition("/")
        return [prefix + name for prefix in await self._of(files, folder)] if folder else [path]

    async def _below_parent(self, files: Any, folder: str) -> _Paths:
        return [f"{key}/" for key in await self.all_keys(files, folder)]

    async def _of(self, files: Any, folder: str) -> _Paths:
        if folder not in self._prefixes:
            prefixes = await self._below_parent(files, folder)
            for prefix in prefixes:
                if f"{prefix}/" not in prefixes and await first_key(files, f"{prefix}/"):
                    prefixes.append(f"{prefix}/")
            self._prefixes[folder] = prefixes
        return self._prefixes[folder]


async def first_key(files: Any, prefix: str) -> str | None:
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
    found = (own["Key"] for own in page.get("Contents", ()) if own["Key"].startswith(key))
    return next((f"{bucket}/{own}" for own in found), "")


async def read_object(files: Any, span: Span, path: str) -> bytes:
    """s3fs's own read does not say which version it got, nor how large that is."""
    bucket, key, version_id = files.split_path(path)
    last = "" if span.length is None else span.start + span.length - 1
    arguments = {"Bucket": bucket, "Key": key, "Range": f"bytes={span.start}-{last}"}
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
        total = answer.get("ContentRange", "").rpartition("/")[2]
        size = int(total) if total.isdecimal() else None
        if not span.fits(size, answer.get("ETag", "").strip('"')):
            raise UnsureAnswerError("it answered with another version of the file")
        data = await answer["Body"].read()
    finally:
        answer["Body"].close()
    if len(data) != (span.expected if size is None else span.length_in(size)):
        raise UnsureAnswerError("the answer was cut short", data)
    return data


async def _below(files: Any, prefix: str, retried: _Retried) -> AsyncIterator[_Info]:
    bucket, key = _split(files, prefix)
    arguments = {"Bucket": bucket, "Prefix": key, "Delimiter": "/"}
    while True:
        page = await retried(partial(_page, files, **arguments))
        for own in page.get("Contents", ()):
            yield {**own, "name": f"{bucket}/{own['Key']}", "type": "file", "size": own["Size"]}
        for own in page.get("CommonPrefixes", ()):
            yield {"name": f"{bucket}/{own['Prefix'][:-1]}", "type": "directory", "size": 0}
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
