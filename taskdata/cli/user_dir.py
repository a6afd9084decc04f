"""`--user-dir`: imports a user's own code, so that its decorators run."""

from __future__ import annotations

import importlib
import sys
from pathlib import Path

from taskdata.errors import PluginError, summarise


def import_user_dir(given: str) -> None:
    """Import a `.py` file, a package, or each `.py` file of a plain folder.

    They are imported by name from `sys.path`, which worker processes inherit.
    """
    path = Path(given).expanduser().resolve()
    if path.is_dir() and not (path / "__init__.py").exists():
        modules = sorted(file for file in path.glob("*.py") if not file.name.startswith((".", "_")))
    else:
        modules = [path] if path.is_dir() or (path.is_file() and path.suffix == ".py") else []
    if not modules:
        found = "holds no Python code" if path.exists() else "does not exist"
        raise PluginError(f"--user-dir {given} {found}. Give a .py file, or a folder of them.")
    sys.path.append(str(modules[0].parent))
    for module in modules:
        name = module.name.removesuffix(".py")
        try:
            imported = Path(importlib.import_module(name).__file__ or "")
        except Exception as error:
            raise PluginError(
                f"{module} cannot be imported: {summarise(error)}. --debug shows where."
            ) from error
        if module not in (imported, imported.parent):
            raise PluginError(f'{module} has the name of the installed module "{name}". Rename it.')
