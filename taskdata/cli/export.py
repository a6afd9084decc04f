"""`taskdata export`."""

from __future__ import annotations

import argparse
import json
import os
import re
from pathlib import Path

from taskdata.cli.console import add_user_dir_flag, importing_torch, out_path
from taskdata.errors import ConfigError, printable

SUMMARY = "Write a run's model as safetensors, with its dictionary and preprocessing."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--run-dir", metavar="DIR", required=True, help="a run's folder, or one checkpoint in it")
    add("--out", metavar="DIR", required=True, help="the folder to write to")
    add("--teacher", action="store_true", help="take the teacher's weights, not the student's")
    add("--modality", metavar="MODE", help="keep only this one, such as audio")
    add("--force", action="store_true", help="replace an export that is there")
    add("--json", action="store_true", help="print the result as JSON")
    add_user_dir_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    out = out_path(arguments.out)
    with importing_torch():
        from taskdata.runs.export import export, recorded_checksums
        from taskdata.runs.restore import FILES, RECORD, find_checkpoint
        from taskdata.tools.output import FileSet, staging_folder

    _refuse_a_run(out)
    checkpoint = find_checkpoint(arguments.run_dir)
    files = FileSet("|".join(map(re.escape, FILES)), RECORD, recorded_checksums)
    with staging_folder(out, files, arguments.force) as draft:
        facts = export(checkpoint, draft, arguments.teacher, arguments.modality)
        sizes = {path.name: path.stat().st_size for path in sorted(draft.iterdir())}
    if arguments.json:
        result = {"out": str(out), "checkpoint": str(checkpoint), **facts, "files": sizes}
        print(json.dumps(result, indent=2))
        return
    what = f"{'teacher' if arguments.teacher else 'model'} of {checkpoint}"
    lines = [f"Wrote the {what}, for {', '.join(facts['modalities'])}, to {out}:"]
    lines += [f"  {name}: {size:,} bytes" for name, size in sizes.items()]
    print("\n".join(map(printable, lines)))


def _refuse_a_run(out: Path) -> None:
    """There, an export would replace a checkpoint's files, or be opened in place of later ones."""
    from taskdata.runs.checkpoints import STATE, list_checkpoints

    is_folder = os.access(out, os.R_OK) and out.is_dir()
    if is_folder and (list_checkpoints(out) or (out / STATE).exists()):
        raise ConfigError(f"{out} is a run's folder or a checkpoint. Choose another --out.")
