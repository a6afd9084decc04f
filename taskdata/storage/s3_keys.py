"""S3's keys as a file system would have them: `a//b` is `a/b`, and a folder's marker is no file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from taskdata.errors import DataError

_Info = dict[str, Any]
_Paths = list[str]


class KeyFolders:
    """_Paths start with the bucket. `files` is an s3fs client, whose own methods drop such keys."""

    def __init__(self) -> None:
        #: By folder, the prefixes that its keys may have.
        self._prefixes: dict[str, _Paths] = {}

    async def list(self, files: Any, folder: str) -> Sequence[_Info]:
        found: dict[tuple[str, str], _Info] = {}
        waiting, filled = await self._below_parent(files, folder), {}
        for prefix in waiting:
            bucket, key, _ = files.split_path(prefix)
            for info in await files._lsdir(bucket, refresh=True, prefix=key or _slashes(prefix)):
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
                if f"{prefix}/" not in prefixes and await has_keys(files, f"{prefix}/"):
                    prefixes.append(f"{prefix}/")
            self._prefixes[folder] = prefixes
        return self._prefixes[folder]


async def has_keys(files: Any, prefix: str) -> bool:
    bucket, key, _ = files.split_path(prefix)
    key = key or _slashes(prefix)
    try:
        page = await files._call_s3(
            "list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1, **files.req_kw
        )
    except OSError as error:
        # Some servers refuse a prefix with "//", and some keys may read but not list.
        answer = getattr(error.__cause__, "response", None) or {}
        if answer.get("ResponseMetadata", {}).get("HTTPStatusCode") in (400, 403, 404):
            return False
        raise
    # Others tidy the prefix, and answer for another.
    return any(entry["Key"].startswith(key) for entry in page.get("Contents", ()))


def _slashes(prefix: str) -> str:
    """The key of a prefix that is only a bucket and slashes, which s3fs takes for none."""
    return prefix.partition("/")[2]
