from pathlib import Path

import pytest
import yaml

import taskdata
from taskdata.config.saved import as_saved
from taskdata.config.sources import leaves

RELEASED = yaml.safe_load(Path(__file__).with_name("presets.yaml").read_text())


def model_keys(*keys):
    cfg = taskdata.load_config(
        None, ["task._name=multimodal_pretraining", "task.text.data=x", *keys]
    )
    return as_saved(cfg.model)


@pytest.mark.parametrize("preset", ["base", "large"])
def test_tinys_defaults_do_not_reach_the_papers_presets(preset):
    now = dict(leaves(model_keys(f"model.preset={preset}")))
    released = dict(leaves(RELEASED[preset]))
    assert {key: now[key] for key in released} == released


@pytest.mark.parametrize(
    "key",
    [
        "instance_norm_target_layer=true",
        "instance_norm_targets=yes",
        "num_extra_tokens=0",
        "num_extra_tokens=${model.modalities.audio.num_extra_tokens}",
        "cls_loss=0.0",
    ],
)
def test_text_that_rules_out_the_cls_loss_has_the_papers_objective(key):
    text, paper = (
        model_keys(f"model.modalities.text.{key}", f"model.preset={preset}")["modalities"]["text"]
        for preset in ("tiny", "base")
    )
    differing = {name for name in text if text[name] != paper[name]}
    assert differing == {"decoder", "dropout", "loss_scale"}


@pytest.mark.parametrize(
    ("name", "value"),
    [("cls_loss", 0.5), ("num_extra_tokens", 2), ("instance_norm_targets", False)],
)
def test_any_other_key_of_text_changes_only_itself(name, value):
    text = model_keys(f"model.modalities.text.{name}={value}")["modalities"]["text"]
    assert text == {**model_keys()["modalities"]["text"], name: value}
