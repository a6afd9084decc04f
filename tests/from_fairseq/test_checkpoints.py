"""fairseq's own files, as they are and in the other forms in which fairseq has saved."""

import argparse
import enum
import os
import sys
import types
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from omegaconf import OmegaConf
from safetensors.torch import load_file

import taskdata
from taskdata.errors import StateError
from taskdata.from_fairseq.checkpoint import read_checkpoint
from taskdata.from_fairseq.pickles import plain_config, read_torch_file
from tests.support.commands import SHARDED, run_training, saved_tensors
from tests.support.damage import damaged

MODES = ["audio", "image", "text"]
IMAGE = "modality_encoders.IMAGE"


@pytest.fixture
def folder(test_data):
    return test_data / "reference/data2vec2"


@pytest.fixture
def changed(folder, tmp_path):
    """Saves a reference checkpoint anew, after `change` has had it."""

    def save(mode, change, **options):
        saved = torch.load(folder / f"{mode}.pt", weights_only=True)
        del saved["last_optimizer_state"]
        change(saved)
        torch.save(saved, tmp_path / "changed.pt", **options)
        return tmp_path / "changed.pt"

    return save


def setting(key, value):
    def change(saved):
        *groups, name = key.split(".")
        group = saved["cfg"]["model"]
        for part in groups:
            group = group[part]
        group[name] = value

    return change


def outputs(model, folder, mode):
    expected = load_file(folder / f"{mode}.expected.safetensors")
    features = model.extract_features(expected["source"], mode=mode)["x"]
    loss = model(expected["source"], mode=mode, precomputed_mask=expected["precomputed_mask"])
    return features, loss, expected


def assert_is_fairseqs(model, folder, mode):
    features, loss, expected = outputs(model, folder, mode)
    torch.testing.assert_close(features, expected["features"], rtol=0, atol=1e-4)
    assert loss.count == expected["loss_count"]
    assert loss.total.item() == pytest.approx(expected["loss_total"].item(), rel=1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_features_and_loss_are_fairseqs(folder, mode, caplog):
    before = torch.get_rng_state()
    model = taskdata.load_model(folder / f"{mode}.pt")
    assert torch.equal(torch.get_rng_state(), before)
    assert (model.training, model.num_updates, caplog.messages) == (False, 2, [])
    assert_is_fairseqs(model, folder, mode)
    assert_is_fairseqs(model.train(), folder, mode)
    _, given_masks, expected = outputs(model, folder, mode)
    assert model(expected["source"]).count == given_masks.count  # Its own masks are as many.


@pytest.fixture
def fairseqs_classes(monkeypatch):
    """Classes that pickle under fairseq's names, and fail if anything makes one again."""

    class Modality(enum.Enum):
        AUDIO, IMAGE, TEXT = 1, 2, 3

    class MetersDict(OrderedDict):
        def __setstate__(self, state):
            pytest.fail("its code ran")

    @dataclass
    class AverageMeter:
        sum: object

        def __setstate__(self, state):
            pytest.fail("its code ran")

    homes = {Modality: "examples.data2vec.data.modality"}
    for cls in (Modality, MetersDict, AverageMeter):
        cls.__module__, cls.__qualname__ = homes.get(cls, "fairseq.logging.meters"), cls.__name__
        parts = cls.__module__.split(".")
        for name in (".".join(parts[: end + 1]) for end in range(len(parts))):
            monkeypatch.setitem(sys.modules, name, sys.modules.get(name, types.ModuleType(name)))
        setattr(sys.modules[cls.__module__], cls.__name__, cls)
    return Modality, MetersDict, AverageMeter


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("form", ["omegaconf", "namespace in cfg", "args"])
def test_pickled_configs_and_meters_are_read_without_their_code(
    changed, folder, fairseqs_classes, form, is_zip
):
    modality, meters, meter = fairseqs_classes

    def change(saved):
        model = saved["cfg"]["model"]
        model["supported_modality"] = model["modalities"]["audio"]["type"] = modality.AUDIO
        saved["extra_state"]["meters"] = meters(loss=meter(np.float64(2)))
        saved["extra_state"]["meters"].priorities = [1]
        if form == "omegaconf":
            model["modalities"]["audio"]["num_alibi_heads"] = "${model.num_heads}"
            saved["cfg"] = OmegaConf.create({"model": model, "task": saved["cfg"]["task"]})
        elif form == "args":
            saved["cfg"], saved["args"] = None, argparse.Namespace(arch=model.pop("_name"), **model)
        else:
            saved["cfg"]["model"] = argparse.Namespace(**model)

    path = changed("audio", change, _use_new_zipfile_serialization=is_zip)
    assert_is_fairseqs(taskdata.load_model(path), folder, "audio")
    cfg = plain_config(read_torch_file(path)["args" if form == "args" else "cfg"])
    assert cfg.get("model", cfg)["supported_modality"] == "AUDIO"


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_that_would_run_other_code_is_refused_by_name(tmp_path, is_zip):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    saved = {"cfg": MakesAFolder(), "model": {}}
    torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(StateError, match=r"a\.pt: it would run posix\.mkdir"):
        taskdata.load_model(tmp_path / "a.pt")
    assert not (tmp_path / "made").exists()


def test_a_saved_config_does_not_read_the_environment(changed, monkeypatch):
    monkeypatch.setenv("DEPTH", "3")
    with pytest.raises(StateError, match=r"model\.depth: .* names no plain value"):
        taskdata.load_model(changed("text", setting("depth", "${oc.env:DEPTH}")))


@pytest.mark.parametrize("mode", ["audio", "image"])
def test_half_precision_weights_become_float32_with_their_rounded_positions(changed, mode):
    def halve(saved):
        weights = saved["model"]
        weights.update({name: w.half() for name, w in weights.items() if name != "_ema"})

    path = changed(mode, halve)
    model, saved = taskdata.load_model(path), torch.load(path)["model"]
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert torch.equal(model.blocks[0].qkv.weight, saved["blocks.0.attn.qkv.weight"].float())
    assert torch.equal(
        model.teacher.blocks[0].qkv.weight, saved["_ema"]["blocks.0.attn.qkv.weight"]
    )
    if mode == "image":
        table = saved[f"{IMAGE}.fixed_positional_encoder.positions"][0].float()
        assert torch.equal(model.encoders.image.context.positions.table, table)


def test_keys_of_the_code_that_saved_the_released_models_are_named_and_passed_over(
    changed, folder, caplog
):
    def change(saved):
        model = saved["cfg"]["model"]
        model.update(bert_init=True, mean_loss=False, qk_scale=None, mae_init=True)
        model["modalities"]["image"]["decoder"].update(residual_scale=1.0, final_layer_norm=False)
        model["modalities"]["image"].update(conv_pos_cfg=None, end_drop_path_rate=0.1)
        model["modalities"]["audio"]["decoder"] = None
        saved["model"]["_ema"]["__sq_mom"] = {}

    assert_is_fairseqs(taskdata.load_model(changed("image", change)), folder, "image")
    drop_path, unknown = caplog.messages
    assert "end_drop_path_rate: not supported, so further training goes without" in drop_path
    assert "decoder.residual_scale, model.bert_init: unknown to fairseq's" in unknown


def test_an_unusual_table_of_positions_is_used_with_a_warning(changed, caplog):
    name = f"{IMAGE}.fixed_positional_encoder.positions"
    model = taskdata.load_model(changed("image", lambda saved: saved["model"][name].fill_(7)))
    assert (model.encoders.image.context.positions.table == 7).all()
    assert "not the usual one" in caplog.text


def test_patches_of_another_width_go_through_their_linear_layer(changed, folder):
    def widen(saved):
        saved["cfg"]["model"]["modalities"]["image"]["embed_dim"] = 64
        for weights in (saved["model"], saved["model"]["_ema"]):
            for part in ("weight", "bias"):
                narrow = weights.pop(f"{IMAGE}.local_encoder.proj.{part}")
                weights[f"{IMAGE}.local_encoder.0.proj.{part}"] = torch.cat([narrow, narrow])
            weights[f"{IMAGE}.local_encoder.1.weight"] = torch.eye(32).repeat(1, 2) / 2
            weights[f"{IMAGE}.local_encoder.1.bias"] = torch.zeros(32)

    assert_is_fairseqs(taskdata.load_model(changed("image", widen)), folder, "image")


def test_a_checkpoint_of_several_modalities_has_an_encoder_for_each(changed, folder):
    image = torch.load(folder / "image.pt", weights_only=True)

    def add_image(saved):
        saved["cfg"]["model"]["supported_modality"] = None
        saved["cfg"]["model"]["modalities"]["image"] = image["cfg"]["model"]["modalities"]["image"]
        saved["model"].update({k: w for k, w in image["model"].items() if k.startswith(IMAGE)})

    model = taskdata.load_model(changed("text", add_image))
    assert_is_fairseqs(model, folder, "text")
    assert model.extract_features(torch.zeros(1, 3, 32, 32), mode="IMAGE")["x"].shape == (1, 16, 32)


def test_without_a_teacher_it_starts_as_the_student_and_says_so(changed, caplog):
    model = taskdata.load_model(changed("audio", lambda saved: saved["model"].pop("_ema")))
    students = model.encoders.audio.context.state_dict()
    torch.testing.assert_close(model.teacher.contexts.audio.state_dict(), students)
    torch.testing.assert_close(model.teacher.blocks.state_dict(), model.blocks.state_dict())
    assert "holds no teacher" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (setting("layer_norm_first", True), "model.layer_norm_first is true, which .* cannot"),
        (setting("end_of_block_targets", True), "model.end_of_block_targets is true"),
        (setting("shared_decoder", {"decoder_dim": 8}), "model.shared_decoder is set"),
        (setting("modalities.audio.extractor_mode", "default"), "audio.extractor_mode is default"),
        (setting("modalities.audio.num_alibi_heads", 2), "num_alibi_heads is 2.* only 4"),
        (setting("modalities.audio.decoder", None), "audio.decoder: it is null"),
        (setting("_name", "wav2vec_ctc"), '"wav2vec_ctc" is not translated'),
        (setting("depth", 5), "lacks the weight blocks.4.qkv.weight"),
        (setting("depth", 3), "no place for the weight blocks.3"),
        (setting("depth", 10**9), "model.depth is 1000000000, but there are only"),
        (setting("mlp_ratio", 2), r"blocks.0.fc1.weight is \(128, 32\), but .* \(64, 32\)"),
        (setting("depth", "deep"), "model.depth"),
        (lambda saved: saved.pop("cfg"), "holds no config"),
        (lambda saved: saved.pop("model"), "not a checkpoint of fairseq's"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(changed, change, message):
    with pytest.raises(StateError, match=rf"changed\.pt: .*{message}"):
        taskdata.load_model(changed("audio", change))


@pytest.mark.slow
@pytest.mark.parametrize("is_zip", [True, False])
def test_any_damage_gives_a_checkpoint_or_our_error(tmp_path, is_zip):
    path = tmp_path / "small.pt"
    cfg = argparse.Namespace(model={"_name": "data2vec_multi", "depth": 1})
    weights = {"modality_encoders.TEXT.local_encoder.embed_tokens.weight": torch.ones(2, 2)}
    torch.save({"cfg": cfg, "model": weights}, path, _use_new_zipfile_serialization=is_zip)

    @settings(max_examples=100)
    @given(damaged(path.read_bytes()))
    def check(data):
        path.unlink()  # The last example's tensors may still map it.
        path.write_bytes(data)
        with pytest.raises(StateError, match=r"small\.pt: "):
            read_checkpoint(path).tensors()  # Even undamaged, it lacks most weights.

    check()


def start_from(folder, mode, data, run_dir, *keys):
    """With a rate of 0 and a decay of 1, the run saves the weights that it started with."""
    task = {"audio": "audio_pretraining", "image": "mae_image_pretraining", "text": "masked_lm"}
    return [
        *(f"--task={task[mode]}", f"task.data={data}", "task.batch_size=2", *keys),
        "optimization={max_update: 1, lr: [0]}",
        "model={ema_decay: 1, ema_end_decay: 1}",
        "dataset={num_workers: 0, disable_validation: true}",
        f"checkpoint={{save_dir: {run_dir}, finetune_from_model: {folder / mode}.pt}}",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "key"),
    [
        ("audio", "task.max_sample_size=2000"),
        ("image", "task.input_size=32"),
        ("text", "task.tokens_per_sample=160"),
    ],
)
def test_a_run_starts_from_the_files_model_student_and_teacher(
    folder, corpus, tmp_path, train, mode, key
):
    data = folder.parent / "text/bin" if mode == "text" else corpus / mode
    train(*start_from(folder, mode, data, tmp_path, key)).succeeded()
    assert_is_fairseqs(taskdata.load_model(tmp_path), folder, mode)


@pytest.mark.slow
def test_a_sharded_run_starts_from_it_too(folder, corpus, tmp_path):
    keys = start_from(folder, "image", corpus / "image", tmp_path, "task.input_size=32", SHARDED)
    run_training([*keys, "common.cpu=true"], ranks=2).succeeded()
    saved = saved_tensors(tmp_path)
    for name, weight in taskdata.load_model(folder / "image.pt").state_dict().items():
        assert torch.equal(saved[f"model.{name}"], weight), name


def test_a_run_with_another_transformer_does_not_start_from_it(folder, corpus, tmp_path, train):
    keys = start_from(folder, "audio", corpus / "audio", tmp_path, "model.num_heads=2")
    assert "model.num_heads was 4 and is now 2" in train(*keys).refused()
