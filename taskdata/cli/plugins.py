"""`taskdata plugins`: the installed components, read from entry points without importing any."""

from __future__ import annotations

import argparse
import json

from taskdata.registry import REGISTRIES


def run(arguments: argparse.Namespace) -> None:
    components = [
        {"kind": registry.kind, "name": name, "provider": by.name, "version": by.version}
        for registry in REGISTRIES
        for name, by in registry.providers()
    ]
    if arguments.json:
        print(json.dumps(components, indent=1))
        return
    rows = [
        ["KIND", "NAME", "PROVIDER", "VERSION"],
        *(list(entry.values()) for entry in components),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
