"""`--user-dir`: imports a user's own code, so that its decorators run."""

from __future__ import annotations

import importlib
import importlib.util
import re
import sys
from pathlib import Path

from taskdata.errors import PluginError, summarise
from taskdata.registry import user_modules

# fairseq imports what is in these, whether or not the package does.
_FAIRSEQS_FOLDERS = ("tasks", "models")
_RELATIVE_IMPORT = re.compile(rb"^[ \t]*from[ \t]+(\.+)", re.MULTILINE)


def import_user_dir(given: str) -> None:
    """Import a `.py` file, a package, or the `.py` files or else packages of a plain folder.

    They are imported by name from `sys.path`, which worker processes inherit.
    """
    path = Path(given).expanduser().resolve()
    path = path.parent if path.name == "__init__.py" and path.exists() else path
    if not (modules := _modules_at(path)):
        found = "holds no Python code" if path.exists() else "does not exist"
        raise PluginError(f"--user-dir {given} {found}. Give a .py file, or a folder of them.")
    root = _import_root(modules)
    if str(root) not in sys.path:
        sys.path.append(str(root))
    importlib.invalidate_caches()
    for module in modules:
        steps = [step.removesuffix(".py") for step in module.relative_to(root).parts]
        if dotted := [n for n, step in enumerate(steps, 1) if "." in step]:
            named = root.joinpath(*module.relative_to(root).parts[: dotted[0]])
            raise PluginError(f"{named} cannot be imported with a dot in its name. Rename it.")
        _require_ours(root, steps[0])
        try:
            importlib.import_module(".".join(steps))
        except (Exception, SystemExit) as error:
            raise PluginError(
                f"{module} cannot be imported: {summarise(error)}. --debug shows where."
            ) from error
        user_modules.add(steps[0])


def _modules_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.is_file() and path.suffix == ".py" else []
    is_package = (path / "__init__.py").exists()
    modules = [path] if is_package else _found(path, "[!._]*.py")
    for packages in ("src/*/__init__.py", "[!._]*/__init__.py"):
        modules = modules or _found(path, packages)
    # A plain folder's other code is none of our business.
    for folder in [path / name for name in _FAIRSEQS_FOLDERS if is_package or not modules]:
        modules += _found(folder, "[!._]*.py") + _found(folder, "[!._]*/__init__.py")
    return modules


def _found(folder: Path, pattern: str) -> list[Path]:
    """A package is its folder."""
    return sorted(p.parent if p.name == "__init__.py" else p for p in folder.glob(pattern))


def _import_root(modules: list[Path]) -> Path:
    """The folder to import from: the nearest that their relative imports do not lead out of."""
    roots = [module.parent for module in modules]
    for file in (module / "__init__.py" if module.is_dir() else module for module in modules):
        for dots in _RELATIVE_IMPORT.findall(file.read_bytes()):
            roots.append(file.parents[min(len(dots), len(file.parents) - 1)])
    return min(roots, key=lambda folder: len(folder.parts))


def _require_ours(root: Path, name: str) -> None:
    """Python would import another module of that name in its place, without a word."""
    spec = importlib.util.find_spec(name)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    if not {root / name, root / f"{name}.py"} & {Path(p).resolve() for p in places if p}:
        module = root / name if (root / name).is_dir() else root / f"{name}.py"
        raise PluginError(f'{module} has the name of the installed module "{name}". Rename it.')
