"""Tools ask a dataset, and never test for its class."""

import json
import sys

import pytest
import torch

import taskdata
from taskdata.modalities.image.dataset import ImageDataset
from taskdata.modalities.image.field import ImageConfig
from taskdata.runs.preprocessing import Preprocessor, input_files
from tests.support.loading import make_task

SMALL = "model={embed_dim: 8, depth: 1, num_heads: 1, average_top_k_layers: 1}"


@taskdata.register_dataset("plain_subclass", dataclass=ImageConfig)
class PlainSubclass(ImageDataset):
    pass


@taskdata.register_dataset("inverted", dataclass=ImageConfig)
class Inverted(ImageDataset):
    def transform(self, loaded, draw):
        return {"source": -super().transform(loaded, draw)["net_input"]["source"]}


def keys_for(name, corpus):
    return [f"task.dataset={{_name: {name}, data: {corpus / 'image'}, input_size: 32}}"]


@pytest.mark.parametrize("tool", [["check"], ["plan"], ["preview", "--out=page.html"]])
def test_an_empty_subclass_is_reported_as_its_base_is(tool, command, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base, subclass = (
        command(*tool, "--task=generic", *keys_for(name, corpus), "--json")
        for name in ("image", "plain_subclass")
    )
    assert subclass == base


def test_an_empty_subclass_is_exported_as_its_base_is(train, command, corpus, tmp_path):
    keys, run = keys_for("plain_subclass", corpus), f"checkpoint.save_dir={tmp_path}/run"
    train("--task=generic", *keys, SMALL, run, "optimization.max_update=1").succeeded()
    command("export", "--run-dir", tmp_path / "run", "--out", tmp_path / "model")
    (saved,) = json.loads((tmp_path / "model/preprocessing.json").read_text()).values()
    assert saved["dataset"] == "image"
    task = make_task("generic", *keys, splits=["valid"])
    batches = task.get_batch_iterator(task.dataset("valid"), evaluation=True)
    batch = next(batches.next_epoch_itr())
    given = taskdata.load_preprocessor(tmp_path / "model")(batches.addresses(batch), "image")
    assert torch.equal(given["source"], batch["net_input"]["source"])


def test_a_subclass_with_steps_of_its_own_exports_no_preprocessing(corpus):
    files = input_files(make_task("generic", *keys_for("inverted", corpus)), "train")
    assert json.loads(files["preprocessing.json"])["generic"]["dataset"] is None


@pytest.mark.parametrize(
    ("name", "message"), [("this:Dataset", "never imports"), ("absent", 'no dataset "absent"')]
)
def test_a_saved_dataset_is_only_looked_up(name, message):
    saved = {"image": {"mode": "image", "dataset": name, "settings": {}}}
    with pytest.raises(taskdata.TaskdataError, match=message):
        Preprocessor({"preprocessing.json": json.dumps(saved).encode()})(b"", "image")
    assert "this" not in sys.modules


@pytest.mark.parametrize("kind", ["broken", "blank"])
def test_only_a_fault_that_the_data_may_have_can_be_allowed(kind, command, corpus):
    arguments = "check", "--task=generic", *keys_for("image", corpus), f"--allow={kind}"
    assert f'"{kind}" is no fault to allow' in command(*arguments, code=2)
