"""Every public callable says what it takes and gives, and the examples in docstrings run."""

import doctest
import inspect
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import taskdata
import taskdata.testing
from docs import api_reference
from tests.release.store import STORED
from tests.release.surface import HANDED, MEMBERS
from tests.support import files

#: What an example may use without importing it.
IMPORTED = {"dataclass": dataclass, "nn": torch.nn, "np": np, "Path": Path}
IMPORTED |= {"taskdata": taskdata, "torch": torch, "__name__": "__main__"}


def public_objects():
    """Each function, class and method by its name. The `register_` functions are one method."""
    classes = [*HANDED.values()]
    for module in (taskdata, taskdata.testing):
        for value in (getattr(module, name) for name in module.__all__):
            yield value.__qualname__, value
            classes.append((value, MEMBERS.get(value.__name__, "")))
    for cls, names in classes:
        for name in sorted(set(names.split()) - {"__init__", "__new__"}):
            if inspect.isroutine(method := getattr(cls, name, None)):
                yield f"{cls.__name__}.{name}", method


PUBLIC = dict(public_objects())
EXAMPLES = [name for name, value in PUBLIC.items() if ">>>" in (value.__doc__ or "")]


def gaps_in(value):
    """What its docstring lacks, and what that says of arguments which do not exist."""
    text = inspect.cleandoc(value.__doc__ or "")
    if inspect.isclass(value):
        # A dataclass's arguments are its attributes, which the next test looks at.
        is_built_by_users = "__init__" in MEMBERS.get(value.__name__, "").split()
        if not is_built_by_users or hasattr(value, "__dataclass_fields__"):
            return [] if text else ["a summary"]
        value = value.__init__
    signature = inspect.signature(value)
    taken = {name for name in signature.parameters if name != "self" and name[0] != "_"}
    section = re.search(r"^Args:\n((?: .*\n?)*)", text, re.M)
    stated = set(re.findall(r"^    \**(\w+): \S", section[1] if section else "", re.M))
    says_result = re.search(r"\AReturns \w|^(Returns|Yields):\n    \S", text, re.M)
    has_result = signature.return_annotation not in (None, "None")
    gaps = sorted(taken ^ stated) + ["its result"] * (has_result != bool(says_result))
    return gaps if text else ["a summary", *gaps]


def test_every_public_callable_documents_its_arguments_and_result():
    assert {"build_loader", "Task", "Task.get_batch_iterator", "check_task"} <= PUBLIC.keys()
    assert {name: gaps for name, value in PUBLIC.items() if (gaps := gaps_in(value))} == {}


def test_every_public_attribute_and_key_is_described():
    pages = "".join(path.read_text() for path in api_reference.FOLDER.glob("*.md"))
    assert "| Attribute | Meaning |" in pages
    assert re.findall(r"^(\| .*) \|  \|$", pages, re.M) == []


def test_a_gap_in_a_docstring_is_noticed():
    def scale(rows, factor) -> list:
        """Scales rows.

        Args:
            rows: The rows.
            by: An argument that has been renamed.
        """

    assert gaps_in(scale) == ["by", "factor", "its result"]


@pytest.fixture(scope="module")
def users_folder(tmp_path_factory):
    """The files that examples name."""
    folder = tmp_path_factory.mktemp("examples")
    for n in range(4):
        files.write_image(folder / "photos" / ("cat", "dog")[n % 2] / f"{n}.png", seed=n)
        (arrays := folder / "arrays" / ("rising", "falling")[n % 2]).mkdir(0o777, True, True)
        np.save(arrays / f"{n}.npy", np.arange(8.0) * (-1) ** n + n)
    files.write_audio(folder / "speech.wav", 16_000)
    files.write_text(folder / "corpus.txt", 20)
    (folder / "captions.csv").write_text("text,label\na cat,cat\ntwo dogs asleep,dog\n")
    shutil.copytree(STORED / "0.1.0/export", folder / "pretrained")
    return folder


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs(name, users_folder, forget_components, monkeypatch):
    monkeypatch.chdir(users_folder)
    path = os.path.relpath(inspect.getsourcefile(PUBLIC[name]), Path(taskdata.__file__).parent)
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, IMPORTED, name, path, None)
    report = []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert attempted
    assert not failed, "".join(report)
