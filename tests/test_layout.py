import ast
import subprocess
import sys
from pathlib import Path

import pytest

import taskdata

PACKAGE = Path(taskdata.__file__).parent
LAYERS = [
    {"__version__", "addresses"},
    {"errors", "registry", "keys", "config", "optim"},
    {"system"},
    {"storage"},
    {"corpus"},
    {"planning"},
    {"loading"},
    {"tasks"},
    {"modalities"},
    {"models", "criteria", "from_fairseq"},
    {"runs"},
    {"evaluation"},
    {"training"},
    {"tools"},
    {"cli", "testing"},
    {"train", "__init__", "__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_layer_imports_only_from_those_above_it():
    upward = [
        (str(path.relative_to(PACKAGE)), name)
        for path in PACKAGE.rglob("*.py")
        for name in imports_of(path)
        if name.startswith("taskdata.")
        and LEVEL[name.split(".")[1]]
        > LEVEL[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
    ]
    assert upward == []


@pytest.mark.parametrize("folder", ["tools/check", "tools/plan", "tools/preview", "runs"])
def test_no_tool_imports_a_modality(folder):
    names = {name for path in (PACKAGE / folder).rglob("*.py") for name in imports_of(path)}
    assert "taskdata.errors.ConfigError" in names or "taskdata.errors.DataError" in names
    assert not {name for name in names if name.startswith("taskdata.modalities")}


def test_planning_needs_no_library_but_numpy():
    used = {
        name.split(".")[0] for path in PACKAGE.glob("planning/**/*.py") for name in imports_of(path)
    }
    assert used - sys.stdlib_module_names == {"numpy", "taskdata"}


@pytest.mark.parametrize(
    "code",
    [
        "import taskdata",
        "from taskdata.cli.main import main; main(['plugins'])",
        "from taskdata.cli.train import main; main(['--task', 'multimodal_pretraining', '--help'])",
    ],
)
def test_torch_is_not_imported_by(code):
    # At exit, since `--help` ends the program.
    check = f"import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); {code}"
    printed = subprocess.run([sys.executable, "-c", check], capture_output=True, check=True).stdout
    assert printed.endswith(b"False\n")
