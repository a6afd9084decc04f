"""`--user-dir`: imports a user's own code, so that its decorators run."""

from __future__ import annotations

import argparse
import importlib
import sys
from pathlib import Path

from taskdata.errors import PluginError, summarise
from taskdata.registry import user_modules


def add_user_dir_flag(parser: argparse.ArgumentParser) -> None:
    """`taskdata` imports these before it runs the command."""
    parser.add_argument(
        "--user-dir", metavar="DIR", action="append", help="your components: a folder or .py file"
    )


def import_user_dir(given: str) -> None:
    """Import a `.py` file, a package, or the `.py` files or else packages of a plain folder.

    They are imported by name from `sys.path`, which worker processes inherit.
    """
    path = Path(given).expanduser().resolve()
    if path.is_dir() and not (path / "__init__.py").exists():
        modules = sorted(file for file in path.glob("*.py") if not file.name.startswith((".", "_")))
        for packages in ("src/*/__init__.py", "[!._]*/__init__.py"):
            modules = modules or sorted(file.parent for file in path.glob(packages))
    else:
        modules = [path] if path.is_dir() or (path.is_file() and path.suffix == ".py") else []
    if not modules:
        found = "holds no Python code" if path.exists() else "does not exist"
        raise PluginError(f"--user-dir {given} {found}. Give a .py file, or a folder of them.")
    if (parent := str(modules[0].parent)) not in sys.path:
        sys.path.append(parent)
    importlib.invalidate_caches()
    for module in modules:
        name = module.name.removesuffix(".py")
        if "." in name:
            raise PluginError(f"{module} cannot be imported with a dot in its name. Rename it.")
        try:
            imported = Path(importlib.import_module(name).__file__ or "")
        except (Exception, SystemExit) as error:
            raise PluginError(
                f"{module} cannot be imported: {summarise(error)}. --debug shows where."
            ) from error
        if module not in (imported, imported.parent):
            raise PluginError(f'{module} has the name of the installed module "{name}". Rename it.')
        user_modules.add(name)
