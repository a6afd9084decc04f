"""`taskdata-lmdb`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

import taskdata
from taskdata_lmdb.packing import pack


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="taskdata-lmdb",
        description="Pack a folder into one file, which taskdata reads as lmdb://PACK.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", metavar="FOLDER", help="the folder to pack")
    parser.add_argument("target", metavar="PACK", help="the file to write, such as data.lmdb")
    parser.add_argument("--force", action="store_true", help="replace an earlier pack of that name")
    arguments = parser.parse_args(argv)
    try:
        count = pack(arguments.folder, arguments.target, arguments.force)
    except taskdata.TaskdataError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    path = os.path.abspath(os.path.expanduser(arguments.target))
    print(f"Packed {count:,} files. Their address is lmdb://{path}")
    return 0
