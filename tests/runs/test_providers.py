"""A checkpoint names what it needs, and imports nothing by a path of its own."""

import sys

import pytest

import taskdata
from taskdata import registry
from taskdata.cli.user_dir import import_user_dir
from taskdata.errors import PluginError, StateError
from taskdata.runs.restore import saved_components
from tests.support.components import temporary_components

ENCODER = """
import taskdata, torch

{decorator}
class Flat(taskdata.Encoder):
    def build_frontend(self, width):
        return torch.nn.Linear(1, width)

class Rows(list):
    mode = "flat"
    def __init__(self):
        super().__init__([torch.ones(12, 1)] * 2)
"""


@pytest.fixture
def run_of(train, tmp_path, monkeypatch):
    """Trains with the module `flat_code`, which this process then forgets."""
    monkeypatch.syspath_prepend(tmp_path)

    def run_of(decorator, *keys):
        (tmp_path / "flat_code.py").write_text(ENCODER.format(decorator=decorator))
        with temporary_components():
            small = "model={embed_dim: 16, depth: 1, num_heads: 2}", "optimization.max_update=1"
            run = (
                "--task=generic",
                "task.dataset=flat_code:Rows",
                f"checkpoint.save_dir={tmp_path}/run",
            )
            train(*run, *small, *keys).succeeded()
        del sys.modules["flat_code"]
        return tmp_path / "run"

    yield run_of
    sys.modules.pop("flat_code", None)


def test_a_checkpoint_imports_no_class_by_its_path(run_of):
    run = run_of("", "model.modalities.flat._name=flat_code:Flat")
    with pytest.raises(PluginError, match=r"never imports anything.* import it first"):
        taskdata.load_model(run)
    assert "flat_code" not in sys.modules
    import flat_code

    assert type(taskdata.load_model(run).encoders["flat"]) is flat_code.Flat


def test_a_checkpoint_names_the_module_that_registered_its_encoder(run_of):
    run = run_of("@taskdata.register_encoder('flat')")
    with pytest.raises(PluginError, match='needs the encoder "flat" from the module flat_code'):
        taskdata.load_model(run)
    assert "flat_code" not in sys.modules


def test_a_saved_file_calls_no_dataset_class_that_the_user_did_not_point_at(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "pointed_at.py").write_text("class Rows(list): pass")
    import_user_dir(str(tmp_path))
    with registry.stored_names():
        assert registry.DATASETS.get("pointed_at:Rows").name == "Rows"
        with pytest.raises(PluginError, match="never imports anything"):
            registry.DATASETS.get("numpy:memmap")


def test_only_a_plain_distribution_name_goes_into_the_advice():
    record = {"kind": "model", "name": "gone", "provider": "my-models", "version": "2"}
    with pytest.raises(PluginError, match=r"from my-models 2\. Install that package"):
        saved_components({"providers": [record]}).__enter__()
    with pytest.raises(PluginError) as caught:
        saved_components({"providers": [{**record, "provider": "a && b"}]}).__enter__()
    assert "Install" not in str(caught.value)
    with pytest.raises(StateError, match="providers is damaged"):
        saved_components({"providers": [3]}).__enter__()
