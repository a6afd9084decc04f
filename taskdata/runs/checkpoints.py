"""The checkpoints in a run's folder: written whole or not at all, and checked before use."""

from __future__ import annotations

import json
import logging
import os
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from taskdata import keys
from taskdata.errors import StateError, TrainingError, require_version, summarise
from taskdata.runs.preprocessing import INPUT_FILES
from taskdata.runs.run_folder import METRICS_FILE, writing_to
from taskdata.runs.tensor_files import TensorShare, save_tensors
from taskdata.system import files
from taskdata.system.ranks import Ranks

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
MANIFEST, STATE = "manifest.json", "state.json"
BEST_LINK = "checkpoint_best"
_NAME = re.compile(r"checkpoint_([0-9]{8}|[1-9][0-9]{8,})")
_AMENDMENT = "validated"
_DRAFT, _DISCARDED = ".saving-", ".discarded"
_MALFORMED = AttributeError, KeyError, TypeError, ValueError
_Value = TypeVar("_Value")


def checkpoint_path(run_dir: Path, update: int) -> Path:
    return run_dir / f"checkpoint_{update:08d}"


def list_checkpoints(run_dir: Path) -> list[Path]:
    """Newest first."""
    names = filter(None, map(_NAME.fullmatch, os.listdir(run_dir)))
    return [run_dir / name[0] for name in sorted(names, key=lambda name: -int(name[1]))]


def read_state(checkpoint: Path) -> dict[str, Any]:
    state = json.loads((checkpoint / STATE).read_bytes())
    # Without its amendment a checkpoint is still whole: its validation is then done again.
    with suppress(OSError, ValueError):
        checksum, _, text = (checkpoint / _AMENDMENT).read_text().partition("\n")
        if checksum == keys.digest(text):
            state.update(json.loads(text))
    return state


def peek_newest(run_dir: Path) -> Path | None:
    """For what must be known before a run is restored, which reports whatever is wrong with it."""
    with suppress(OSError):
        return next(filter(is_readable, list_checkpoints(run_dir)), None)
    return None


def is_readable(checkpoint: Path) -> bool:
    """Whether its state and input files are whole. Its tensors take far longer to check."""
    with suppress(OSError, *_MALFORMED):
        checksums = _read_checksums(checkpoint)
        names = {STATE, *(checksums.keys() & INPUT_FILES)}
        return all(checksums[name] == files.sha256_of(checkpoint / name) for name in names)
    return False


def amend_state(checkpoint: Path, changes: Mapping[str, Any]) -> None:
    text = json.dumps(changes, indent=1)
    _sync_metrics(checkpoint.parent)
    with writing_to(checkpoint / _AMENDMENT):
        files.write_atomically(checkpoint / _AMENDMENT, f"{keys.digest(text)}\n{text}")


def save_checkpoint(
    target: Path, share: TensorShare, texts: Mapping[str, str], ranks: Ranks
) -> None:
    """All ranks write into a draft folder, which one rename then publishes."""
    # Never the same name twice: a node of a network file system may remember where the last led.
    draft = target.parent / ranks.on_first(lambda: files.draft_name(_DRAFT))

    def start() -> None:
        for left_over in files.leftover_drafts(target.parent, _DRAFT):
            shutil.rmtree(left_over, ignore_errors=True)
        _sync_metrics(target.parent)
        draft.mkdir()

    def require_draft() -> None:
        if not draft.is_dir():
            raise TrainingError(
                f"Rank {ranks.rank} cannot see {draft}. Put checkpoint.save_dir on a file system "
                "that all nodes share."
            )

    def own_checksums() -> dict[str, str]:
        return {path.name: files.sha256_of(path) for path in draft.glob(f"__{ranks.rank}_*")}

    def publish(checksums: dict[str, str]) -> None:
        for name in checksums:
            os.stat(draft / name)  # Other nodes' files must have reached this folder.
        for name, text in texts.items():
            files.write_atomically(draft / name, text)
        checksums.update({name: files.sha256_of(draft / name) for name in (*texts, ".metadata")})
        manifest = {"version": FORMAT_VERSION, "sha256": checksums}
        files.write_atomically(draft / MANIFEST, json.dumps(manifest, indent=1))
        files.publish_folder(draft, target)

    try:
        on_first(ranks, start)
        _on_each(ranks, require_draft)
        save_tensors(share, draft, ranks)
        checksums = {n: sha for each in _on_each(ranks, own_checksums) for n, sha in each.items()}
        on_first(ranks, lambda: publish(checksums))
    except OSError as error:
        free = shutil.disk_usage(target.parent).free
        shutil.rmtree(draft, ignore_errors=True)
        earlier = list_checkpoints(target.parent)
        raise TrainingError(
            f"Could not save {target}: {summarise(error)} ({free / 1e6:,.0f} MB free on its disk). "
            f"{f'{earlier[0].name} is whole. ' if earlier else ''}"
            "Make room, then run the same command again."
        ) from error


def on_first(ranks: Ranks, action: Callable[[], None]) -> None:
    """As `Ranks.on_first`, but all ranks raise what it raises."""
    _on_each(ranks, action if ranks.is_first else lambda: None)


def _on_each(ranks: Ranks, action: Callable[[], _Value]) -> list[_Value]:
    """All ranks' results, or an error on all: none may wait for a thread that has given up."""
    try:
        value = action()
    except Exception as error:
        ranks.gather(error)
        raise
    outcomes = ranks.gather(value)
    for failure in (each for each in outcomes if isinstance(each, Exception)):
        raise failure
    return outcomes


def _sync_metrics(run_dir: Path) -> None:
    """The lines that a checkpoint counts must be on disk before it is."""
    with writing_to(run_dir / METRICS_FILE), suppress(FileNotFoundError):
        files.sync(run_dir / METRICS_FILE)


def newest_whole(run_dir: Path, ranks: Ranks) -> tuple[Path | None, list[Path]]:
    """The newest checkpoint whose checksums hold, and the damaged ones after it."""
    damaged: dict[Path, str] = {}
    for checkpoint in ranks.on_first(lambda: list_checkpoints(run_dir)):
        damage = find_damage(checkpoint, ranks)
        if damage is None:
            for path, cause in damaged.items():
                logger.warning("%s is damaged: %s. Using %s", path, cause, checkpoint.name)
            return checkpoint, list(damaged)
        damaged[checkpoint] = damage
    if damaged:
        causes = "; ".join(f"{path.name}: {cause}" for path, cause in damaged.items())
        raise StateError(
            f"Every checkpoint in {run_dir} is damaged ({causes}). Restore one from a copy, or "
            "start afresh in another checkpoint.save_dir."
        )
    return None, []


def find_damage(checkpoint: Path, ranks: Ranks) -> str | None:
    """What is wrong with a checkpoint, if anything. The ranks share out its files."""
    return next(filter(None, ranks.gather(_damage_in_share(checkpoint, ranks))), None)


def set_aside(checkpoint: Path) -> None:
    """Keeps a damaged checkpoint under a name that is never loaded, reused or pruned."""
    logger.warning("Kept it as %s", files.move_aside(checkpoint, ".damaged"))


def prune(run_dir: Path, keep: int, best: Path | None) -> None:
    """Call this only once a new checkpoint is whole."""
    link = run_dir / BEST_LINK
    with suppress(OSError):  # Some file systems have no links, and the name may be a user's.
        if link.is_symlink() and _NAME.fullmatch(os.readlink(link)):
            link.unlink()
        if best is not None and best.exists():
            link.symlink_to(best.name)
    _remove(run_dir / _DISCARDED)
    ours = [path for path in list_checkpoints(run_dir) if written_files(path)] if keep > 0 else []
    for checkpoint in (path for path in ours[keep:] if path != best):
        # Renamed first, so that a kill half-way leaves nothing that looks like a checkpoint.
        is_all_ours = len(written_files(checkpoint)) == len(os.listdir(checkpoint))
        is_free = is_all_ours and not os.path.lexists(run_dir / _DISCARDED)
        _remove(checkpoint.rename(run_dir / _DISCARDED) if is_free else checkpoint)


def written_files(checkpoint: Path) -> list[str]:
    """Those that taskdata wrote, with the manifest last. Empty for another's folder, or a link."""
    with suppress(OSError, *_MALFORMED):
        listed = json.loads((checkpoint / MANIFEST).read_bytes())["sha256"].keys()
        if STATE in listed and not checkpoint.is_symlink():
            names = {*listed, _AMENDMENT} & {*os.listdir(checkpoint)} - {MANIFEST}
            return [
                *names,
                *(path.name for path in files.leftover_drafts(checkpoint, files.DRAFT)),
                MANIFEST,
            ]
    return []


def _remove(checkpoint: Path) -> None:
    """What a user has put into it stays."""
    with suppress(OSError):
        for name in written_files(checkpoint):
            (checkpoint / name).unlink()
        checkpoint.rmdir()


def _read_checksums(checkpoint: Path) -> dict[str, str]:
    manifest = json.loads((checkpoint / MANIFEST).read_bytes())
    require_version(checkpoint, manifest["version"], FORMAT_VERSION)
    return manifest["sha256"]


def _damage_in_share(checkpoint: Path, ranks: Ranks) -> str | None:
    name = MANIFEST
    try:
        checksums = _read_checksums(checkpoint)
        if not {STATE, ".metadata"} <= checksums.keys():
            return f"{name} is incomplete"
        for name in sorted(checksums)[ranks.rank :: ranks.world_size]:
            if files.sha256_of(checkpoint / os.path.basename(name)) != checksums[name]:
                return f"{name} fails its checksum"
    except StateError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        return f"{name} is missing"
    except OSError as error:  # Not damage: falling back would throw good work away.
        raise StateError(f"{checkpoint / name}: {summarise(error)}. Make it readable.") from error
    except _MALFORMED:
        return f"{MANIFEST} is not readable"
    return None
