"""Lists what users' programs may rely on: names, signatures, flags and config keys.

python -m tests.release.surface > tests/release/surface.txt
"""

import argparse
import dataclasses
import enum
import inspect
import re

import taskdata
from taskdata import testing
from taskdata.cli import main, train
from tests.support.commands import ROOT

_PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
_SPECIAL = ("__init__", "__call__", "__iter__", "__len__", "__enter__")

# The docs have these words, but for other things.
_INTERNAL = re.compile(r"Dataset\.(preload|read)\(|GroupedEpochBatchIterator\.__init__")


def _signature(function):
    """Without annotations, whose spelling binds nobody."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def _members(cls, documented):
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("taskdata.")]
    members = {}
    for base in ours:
        members |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    for name, member in sorted(members.items()):
        function = getattr(member, "__func__", member)
        if name == "__init__" and dataclasses.is_dataclass(cls):
            yield f"fields: {', '.join(field.name for field in dataclasses.fields(cls))}"
        elif name in getattr(cls, "__dataclass_fields__", ()):
            continue
        elif name in _SPECIAL or (name in documented and not name.startswith("_")):
            yield name + (_signature(function) if inspect.isfunction(function) else "")


def _names():
    code = re.findall(r"```.*?```|`[^`]+`", "".join(page.read_text() for page in _PAGES), re.S)
    documented = set(re.findall(r"\w+", " ".join(code)))
    for module in (taskdata, testing):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if isinstance(value, enum.EnumMeta):
                yield from (f"{path}.{member.name} = {member.value}" for member in value)
            elif inspect.isclass(value):
                yield f"{path}({', '.join(base.__name__ for base in value.__bases__)})"
                yield from (f"{path}.{member}" for member in _members(value, documented))
            else:
                yield path + _signature(value)


def _flags():
    parsers = {"taskdata-train": train._parser()}
    for name, command in main.COMMANDS.items():
        command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        parsers[f"taskdata {name}"] = parser
    while parsers:
        parser = parsers.pop(command := next(iter(parsers)))
        for action in parser._actions:
            if isinstance(action.choices, dict):
                parsers |= {f"{command} {name}": own for name, own in action.choices.items()}
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            yield f"{command} {' '.join(action.option_strings) or action.dest.upper()}{choices}"


def _keys():
    """The reference is generated, and a test keeps it current."""
    heading = ""
    for line in (ROOT / "docs/config.md").read_text().splitlines():
        if line.startswith("#"):
            heading = line.lstrip("# ").replace("`", "")
        elif row := re.match(r"\| `([^`]+)` \| (.*?) \|", line):
            yield f"[{heading}] {row[1]} = {row[2].strip('`')}"


def surface():
    return [*(line for line in _names() if not _INTERNAL.search(line)), *_flags(), *_keys()]


if __name__ == "__main__":
    print(*surface(), sep="\n")
