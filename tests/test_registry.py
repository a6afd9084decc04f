import importlib
import re
import runpy
import sys

import importlib_metadata
import pytest

import taskdata
from taskdata import registry
from taskdata.errors import PluginError
from tests.support.commands import ROOT, Job, PythonJob

KINDS = {
    "task": "tasks",
    "dataset": "datasets",
    "sampler": "samplers",
    "collator": "collators",
    "storage": "storage",
    "model": "models",
    "encoder": "encoders",
    "evaluator": "evaluators",
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution on the path, as pip would."""
    monkeypatch.syspath_prepend(tmp_path)
    modules = []

    def install(distribution, group, name, source):
        info = tmp_path / f"{distribution}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n"
        )
        (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {distribution}:Thing\n")
        (tmp_path / f"{distribution}.py").write_text(source)
        importlib.invalidate_caches()
        importlib_metadata.MetadataPathFinder().invalidate_caches()
        modules.append(distribution)

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.mark.parametrize(("kind", "group"), KINDS.items())
def test_built_ins_come_through_entry_points(kind, group):
    entry_points = importlib_metadata.distribution("taskdata").entry_points
    own = entry_points.select(group=f"taskdata.{group}")
    assert own
    for entry_point in own:
        assert getattr(registry, group.upper()).get(entry_point.name).cls is entry_point.load()


@pytest.mark.parametrize(("kind", "group"), KINDS.items())
def test_a_plugin_is_found_by_its_entry_point(kind, group, install):
    source = (
        "import dataclasses, taskdata\n"
        "@dataclasses.dataclass\nclass Keys:\n    size: int = 3\n"
        f"@taskdata.register_{kind}('found', dataclass=Keys)\nclass Thing: pass\n"
    )
    install(f"plugin_{kind}", f"taskdata.{group}", "found", source)
    component = getattr(registry, group.upper()).get("found")
    assert (component.cls.__name__, component.config_class().size) == ("Thing", 3)


def test_a_class_under_two_names_has_the_config_of_the_one_asked_for(install):
    source = (
        "import dataclasses, taskdata\n"
        "Wide, Narrow = (dataclasses.make_dataclass(name, []) for name in ('Wide', 'Narrow'))\n"
        "@taskdata.register_sampler('wide', dataclass=Wide)\n"
        "@taskdata.register_sampler('narrow', dataclass=Narrow)\nclass Thing: pass\n"
    )
    install("two_names", "taskdata.samplers", "wide", source)
    for name in ("wide", "narrow"):
        assert registry.SAMPLERS.get(name).config_class.__name__ == name.title()


def test_names_are_listed_without_importing_and_a_broken_plugin_fails_alone(install):
    install("good", "test.things", "good", "class Thing: pass")
    install("broken", "test.things", "bad", "import not_installed_anywhere")
    things = registry.Registry("thing", "test.things")
    assert things.names() == ["bad", "good"]
    assert "good" not in sys.modules
    assert things.get("good").cls.__module__ == "good"
    with pytest.raises(PluginError, match=r"from broken .*not_installed_anywhere"):
        things.get("bad")


def test_two_providers_of_a_name_are_both_named_and_either_can_be_picked(install):
    for distribution in ("first", "second"):
        install(distribution, "test.things", "same", "class Thing: pass")
    things = registry.Registry("thing", "test.things")
    with pytest.raises(PluginError, match="first/same, second/same"):
        things.get("same")
    assert "first" not in sys.modules
    assert things.get("Second/same").cls.__module__ == "second"


def test_defining_a_class_again_replaces_it():
    things = registry.Registry("thing", "test.things")
    for version in (1, 2):

        @things.register("again")
        class Thing:
            number = version

    assert things.get("again").cls.number == 2


def test_a_decorator_without_a_name_says_how_to_write_it():
    with pytest.raises(PluginError, match=r'@register_task\("my_task"\)'):
        taskdata.register_task(dict)


def test_malformed_entry_points_hide_no_other_distributions(install, tmp_path):
    install("sound", "test.things", "sound", "class Thing: pass")
    install("garbled", "test.things", "garbled", "")
    (tmp_path / "garbled-1.0.dist-info/entry_points.txt").write_text("[test.things]\nno equals")
    things = registry.Registry("thing", "test.things")
    assert things.get("sound").provider == ("sound", "1.0")
    with pytest.raises(PluginError, match=r"entry points of garbled-1\.0.* cannot be read"):
        things.get("garbled")


def test_a_registered_class_does_not_displace_an_installed_one(install):
    install("packaged", "test.things", "same", "class Thing: pass")
    things = registry.Registry("thing", "test.things")
    things.register("same")(Sized)
    with pytest.raises(PluginError, match=f"packaged/same, {__name__}:Sized"):
        things.get("same")
    assert things.get(f"{__name__}:Sized").cls is Sized
    assert things.get("packaged/same").cls.__name__ == "Thing"


def test_a_file_that_is_imported_under_two_names_is_one_provider(install, tmp_path):
    source = "import taskdata\n@taskdata.register_task('twice')\nclass Thing: pass"
    install("twice", "taskdata.tasks", "twice", source)
    runpy.run_path(str(tmp_path / "twice.py"), run_name="__main__")
    importlib.reload(importlib.import_module("twice"))
    assert registry.TASKS.get("twice").cls is sys.modules["twice"].Thing


def test_a_notebook_cell_can_run_again_even_with_its_class_renamed():
    things = registry.Registry("thing", "test.things")
    for name in ("Draft", "Draft", "Final"):
        exec(
            f"@things.register('cell')\nclass {name}: pass",
            {"__name__": "__main__", "things": things},
        )
        assert things.get("cell").cls.__name__ == name


class Sized(list):
    pass


@pytest.mark.parametrize(
    ("kind", "component", "message"),
    [
        ("sampler", type("Plain", (), {}), "derived from taskdata.Sampler"),
        ("sampler", type("Half", (taskdata.Sampler,), {}), r"\(Half\) lacks order"),
        ("collator", lambda samples: {}, "derived from taskdata.Collator"),
        ("storage", type("Half", (taskdata.Storage,), {}), "lacks list, read, stat"),
        ("task", type("Plain", (), {}), "derived from taskdata.Task"),
    ],
)
def test_a_component_that_cannot_be_built_says_what_it_lacks(
    kind, component, message, forget_components
):
    own = getattr(registry, KINDS[kind].upper())
    own.register("unfit")(component)
    uses = {
        "storage": lambda: taskdata.open_storage("unfit://a"),
        "task": lambda: taskdata.setup_task(taskdata.load_config(None, ["task._name=unfit"])),
    }
    with pytest.raises(PluginError, match=message):
        uses.get(kind, lambda: taskdata.build_loader([1], **{kind: "unfit"}))()


def test_a_path_names_an_unregistered_class(install):
    source = (
        "import dataclasses, taskdata\n"
        "@dataclasses.dataclass\nclass Keys(taskdata.TaskConfig):\n    size: int = 3\n"
        "class Mine(taskdata.Task):\n    config_class = Keys\n"
    )
    install("by_path", "test.things", "unused", source)
    task = taskdata.setup_task(taskdata.load_config(None, ["task={_name: by_path:Mine, size: 4}"]))
    assert (type(task).__name__, task.name, task.cfg.size) == ("Mine", "Mine", 4)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("not_installed_anywhere:Task", "No module named 'not_installed_anywhere'"),
        ("json:Task", "has no attribute 'Task'"),
        ("json:JSONDecoder", "must be a class derived from taskdata.Task"),
        ("my/file.py:Task", "package.module:Class"),
    ],
)
def test_a_wrong_path_is_explained(path, message):
    with pytest.raises(PluginError, match=message):
        taskdata.load_config(None, [f"task._name={path}"])


SCRIPT = """
import os, sys
import taskdata
from taskdata.cli.user_dir import import_user_dir
from taskdata import open_storage

import_user_dir("mine/")
os.chdir("/")

@taskdata.register_storage("memory")  # fsspec has one of this name too.
class Echo(taskdata.Storage):
    stat = list = None
    def read(self, address, start=0, length=None):
        return address.encode()

@taskdata.register_dataset("opens")
class Opens:
    def __init__(self, cfg, split): pass
    def __len__(self): return 2
    def __getitem__(self, index):
        return open_storage(f"memory://{index}").read(f"memory://{index}"), os.getpid()

keys = ["task={_name: generic, dataset: opens, sampler: sequential, collator: first}"]
workers = "dataset={batch_size: 1, num_workers: 1, worker_type: process}"
task = taskdata.setup_task(taskdata.load_config(None, [*keys, workers]))
task.load_dataset("train")
for batch in task.get_batch_iterator(task.dataset("train")):
    sys.stdout.write(f"{os.environ['RANK']} {batch['source']} {batch['target'] != os.getpid()}\\n")
"""
COLLATOR = """
import taskdata

@taskdata.register_collator("first")
class First(taskdata.Collator):
    def __call__(self, samples): return dict(samples[0])
"""


@pytest.mark.slow
def test_components_of_a_script_and_a_user_dir_reach_the_workers_of_each_rank(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/first.py").write_text(COLLATOR)
    (tmp_path / "script.py").write_text(SCRIPT)
    output = PythonJob(["script.py"], ranks=2, cwd=tmp_path).finish().succeeded()
    assert {"0 b'memory://0' True", "1 b'memory://1' True"} <= set(output.splitlines())


@pytest.mark.slow
def test_decorators_keep_the_classs_type_for_a_type_checker(tmp_path):
    assert (ROOT / "taskdata/py.typed").exists()
    (tmp_path / "typed.py").write_text(
        "from taskdata.registry import register_task\n"
        "@register_task('mine')\nclass Mine:\n    size = 3\n"
        "reveal_type(Mine().size)\n"
    )
    mypy = [sys.executable, "-m", "mypy", "--no-site-packages", "--ignore-missing-imports"]
    job = Job([*mypy, "--follow-imports=silent", "typed.py"], {"MYPYPATH": str(ROOT)}, cwd=tmp_path)
    assert re.search(r'Revealed type is "(builtins\.)?int"', job.finish().succeeded())


def test_a_built_in_that_is_first_imported_among_temporary_components_keeps_its_config():
    script = """
from taskdata.registry import TASKS
from tests.support.components import temporary_components
with temporary_components():
    TASKS.register("passing")(type("Passing", (TASKS.get("paired").cls,), {"__module__": "own"}))
print(TASKS.get("paired").config_class is not None, TASKS.has("passing"))
"""
    output = Job([sys.executable, "-c", script], cwd=ROOT).finish().succeeded()
    assert output.split() == ["True", "False"]
