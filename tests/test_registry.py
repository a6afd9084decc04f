import importlib
import sys

import importlib_metadata
import pytest

import taskdata
from taskdata import registry
from taskdata.errors import PluginError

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
        importlib_metadata.MetadataPathFinder.invalidate_caches()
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
    assert things.get("second/same").cls.__module__ == "second"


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
