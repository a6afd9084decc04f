import enum
import pickle
from contextlib import suppress
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf, open_dict

import taskdata
from taskdata import TaskdataError, load_config
from taskdata.config.load import config_from, read_sources
from taskdata.config.saved import as_saved, public_yaml, saved_component
from taskdata.registry import TASKS

TASK = "task._name=multimodal_pretraining"
DESIGN = """
common: {seed: 1, log_interval: 10}
task:
  _name: multimodal_pretraining
  audio: {data: speech/, max_sample_size: 320000, normalize: true, max_tokens: 1000000}
  image: {data: s3://bucket/photos, input_size: 224, batch_size: 16}
  text: {data: corpus-bin/, tokens_per_sample: 512, max_tokens: 4096}
  audio_ratio: 1
  image_ratio: 2
  text_ratio: 0.5
  extra:
    noisy: {_name: audio_pretraining, data: noisy/, ratio: 0.25}
  rebuild_batches: true
dataset: {num_workers: 2, worker_type: thread, required_batch_size_multiple: 1, on_error: raise}
optimization: {max_update: 1000, update_freq: [2], lr: [0.0005], skip_remainder_batch: false}
checkpoint: {save_dir: checkpoints, save_interval_updates: 100}
model: {_name: data2vec_multi}
"""


@pytest.fixture
def from_yaml(tmp_path):
    def load(text, *overrides):
        (tmp_path / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "run.yaml", overrides)

    return load


def test_overrides_win_over_the_file_which_wins_over_defaults(from_yaml):
    cfg = from_yaml(DESIGN, "task.text_ratio=1", "task.extra.noisy.sample_rate=8000")
    assert (cfg.task.text_ratio, cfg.task.image_ratio, cfg.task.audio.sample_rate) == (1, 2, 16000)
    assert cfg.task.image.data == "s3://bucket/photos"
    assert (cfg.task.extra.noisy.ratio, cfg.task.extra.noisy.sample_rate) == (0.25, 8000)


@pytest.mark.parametrize("preset", ["tiny", "base", "large"])
def test_a_printed_config_loads_as_itself(from_yaml, preset):
    cfg = from_yaml(DESIGN, f"model.preset={preset}", "checkpoint.save_dir=007")
    assert from_yaml(OmegaConf.to_yaml(cfg)) == cfg


@pytest.mark.parametrize("text", ["007", "no", "1e3", "2024-01-01", "a#b", "x-{0..9}.tar", "1:30"])
def test_text_stays_text(from_yaml, text):
    assert load_config(None, [TASK, f"task.audio.data={text}"]).task.audio.data == text
    assert from_yaml(f"checkpoint:\n  save_dir: {text}", TASK).checkpoint.save_dir == text


def test_numbers_may_be_spelled_as_people_spell_them(from_yaml):
    cfg = from_yaml("optimization: {lr: [1e-4], max_update: 1e3, update_freq: 010}", TASK)
    assert (cfg.optimization.lr, cfg.optimization.max_update) == ([0.0001], 1000)
    assert cfg.optimization.update_freq == [10]


def test_interpolations_aliases_and_merges_work(from_yaml, monkeypatch):
    monkeypatch.setenv("CORPUS", "/data")
    cfg = from_yaml(
        "task:\n"
        "  audio: &speech {data: '${oc.env:CORPUS}/a', max_tokens: '${optimization.max_update}'}\n"
        "  extra: {more: {<<: *speech, _name: audio_pretraining, data: b}}\n",
        TASK,
        "optimization.max_update=77",
    )
    assert (cfg.task.audio.data, cfg.task.extra.more.data) == ("/data/a", "b")
    assert cfg.task.extra.more.max_tokens == 77


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.audio.max_sampel_size=1"], 'Did you mean "task.audio.max_sample_size"'),
        (["optimisation.max_update=1"], 'Did you mean "optimization"'),
        (["max_update=1"], 'Did you mean "optimization.max_update"'),
        (["task._name=multimodal_pretrainig"], 'Did you mean "multimodal_pretraining"'),
        (["model._name=data2vec"], 'Did you mean "data2vec_multi"'),
        (["task.audio.sampler=lenght"], 'Did you mean "length"'),
        (["dataset.worker_type=threads"], 'Did you mean "thread"'),
        (["task.extra.more.data=x"], "task.extra.more._name is missing"),
        (["task.audio.data=x", "task.audio_ratio=-1"], "task.audio_ratio: -1.0 is out of range"),
        (["task.audio.data=x", "task.audio.ratio=nan"], "task.audio.ratio: nan is out of range"),
        (["task.audio.data=x", "task.audio_ratio=0"], "all ratios are zero"),
        (["task.audio={data: x, ratio: 1}", "task.audio_ratio=1"], "both given"),
        (["task.audio.data=x", "task.text_ratio=2"], "no text data"),
        (["optimization.update_freq=[1,0]"], "optimization.update_freq: 0 is out of range"),
        (["optimization.update_freq=[]"], "update_freq is empty"),
        (["optimization.max_update=1.5"], 'expected a whole number, found "1.5"'),
        (["optimization.max_update=null"], "needs a value"),
        (["task.extra.more._name=multimodal_pretraining"], '"more" cannot be a sub-task'),
        (["checkpoint.save_dir=s3://bucket/run"], "must be a path, not a URL"),
        (["common.cpu=maybe"], "expected true or false"),
        (["common=3"], "common is a group"),
        (["common.seed"], "not KEY=VALUE"),
        (["common.seed=${nowhere}"], "common.seed: .*nowhere"),
        (["optimization.lr=[1,"], "broken YAML"),
        (["model.num_heads=5"], "multiple of num_heads"),
        (["model.average_top_k_layers=9"], "above depth"),
        (["model.modalities.image.mask_prob=1"], "image.mask_prob: 1.0 is out of range"),
        (["model.modalities.audio.feature_encoder_spec=exit()"], "is not 1 to 64"),
    ],
)
def test_a_mistake_is_named(overrides, message):
    with pytest.raises(TaskdataError, match=message):
        load_config(None, [TASK, *overrides])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("common:\n  seed: 1\n\tcpu: true", "run.yaml:3: indented with tabs"),
        ("common:\n  seed: 1\n cpu: true", "run.yaml:3: broken YAML"),
        ("common:\n  sed: 1", 'run.yaml:2: unknown key "common.sed"'),
        ("common: {}\ncommon: {}", 'run.yaml:2: "common" is set twice'),
        ("common: !!python/object/apply:os.getcwd []", "run.yaml:1: the tag"),
        (b"common:\r\n  seed: \xe9", "run.yaml:2: this is not UTF-8 text"),
        ("common:\n  seed: ${", "run.yaml:2: common.seed: "),
        ("optimization: {lr: [null]}", "optimization.lr needs a value"),
        ("- a list", "expected groups of keys"),
        ("a: &a [*a]", "32 levels deep"),
        pytest.param("[" * 5000, "32 levels deep", id="deep"),
        pytest.param("#" * (2**20 + 1), "at most 1 MB", id="large"),
        pytest.param(
            "k0: &k0 [x, x]\n"
            + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(25)),
            "100,000 values",
            id="aliases",
        ),
    ],
)
def test_a_bad_file_is_named_with_its_line(from_yaml, text, message):
    with pytest.raises(TaskdataError, match=message):
        from_yaml(text, TASK)


@pytest.mark.slow
@given(st.text("tas k:{}[],-\n&*!<'\"$_nme1", max_size=40))
def test_any_file_gives_a_config_or_our_error(from_yaml, text):
    with suppress(TaskdataError):
        assert from_yaml(f"task: {text}", TASK).task._name == "multimodal_pretraining"


def test_a_preset_lies_under_the_users_keys():
    model = load_config(None, [TASK, "model.preset=base", "model.depth=10"]).model
    assert (model.embed_dim, model.depth, model.modalities.image.clone_batch) == (768, 10, 16)
    model = load_config(None, [TASK, "model.preset=base", "model.clone_batch=3"]).model
    assert (model.clone_batch, model.modalities.image.clone_batch) == (3, None)


def test_a_preset_that_could_have_no_effect_is_refused(from_yaml):
    with pytest.raises(TaskdataError, match="no effect"):
        from_yaml(OmegaConf.to_yaml(from_yaml(DESIGN)), "model.preset=base")


def test_a_config_changed_after_loading_is_checked_again():
    cfg = load_config(None, [TASK, "task.audio.data=x"])
    cfg.task.audio_ratio = -2.0
    with pytest.raises(TaskdataError, match="out of range"):
        taskdata.setup_task(cfg)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("task.audio.data", {"a": 1}, "task.audio.data"),
        ("task.audio.data", ["a", ["b"]], "task.audio.data"),
        ("dataset.worker_type", "threads", 'Did you mean "thread"'),
        ("optimizer.adam_betas", [0.9], "adam_betas: expected a list of 2 values"),
    ],
)
def test_a_value_of_another_type_that_is_set_after_loading_is_refused(key, value, message):
    cfg = load_config(None, [TASK, "task.audio.data=x"])
    OmegaConf.update(cfg, key, value, merge=False)
    with pytest.raises(TaskdataError, match=message):
        taskdata.setup_task(cfg)


def test_omegaconfs_own_tools_work_on_a_loaded_config():
    cfg = load_config(None, [TASK, "task.audio.data=x", "task.text.data=x"])
    cfg.task.audio.data = Path("speech")
    changes = {"dataset": {"worker_type": "thread"}, "task": {"text": {"data": ["a", "b"]}}}
    task = taskdata.setup_task(pickle.loads(pickle.dumps(OmegaConf.merge(cfg, changes))))
    assert (task.cfg.audio.data, task.cfg.text.data) == ("speech", ["a", "b"])
    assert task.context.dataset.worker_type == "thread"


def test_a_loaded_config_may_carry_a_users_own_keys_but_is_not_taken_unchecked():
    cfg = load_config(None, ["task._name=masked_lm", "task.tokens_per_sample=9"])
    with pytest.raises(TaskdataError, match=r"takes what taskdata\.load_config returns"):
        taskdata.setup_task(OmegaConf.to_object(cfg))
    with open_dict(cfg):
        cfg.mine = {"a": 1}
    assert taskdata.setup_task(cfg).cfg.tokens_per_sample == 9


def test_a_loaded_interpolation_has_its_keys_type_and_follows_a_change(monkeypatch):
    monkeypatch.setenv("SEED", "007")
    keys = "common.seed=${oc.env:SEED}", "task.audio.data=speech-${common.seed}"
    cfg = load_config(None, [TASK, *keys])
    assert (cfg.common.seed, cfg.task.audio.data) == (7, "speech-7")
    cfg.common.seed = 8
    assert taskdata.setup_task(cfg).cfg.audio.data == "speech-8"


def test_a_hydra_config_gives_a_loader_its_keys(tmp_path):
    hydra = pytest.importorskip("hydra", reason="Hydra 1.3 needs OmegaConf 2.3: see `make floors`")
    (tmp_path / "app.yaml").write_text("size: 2\nloader: {batch_size: '${size}', num_workers: 0}")
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        cfg = hydra.compose("app", ["size=3"])
    loader = taskdata.build_loader([{"source": float(n)} for n in range(6)], **cfg.loader)
    assert [batch["nsentences"] for batch in loader] == [3, 3]


@dataclass
class StrideKeys:
    stride: int = 2


def test_a_components_dataclass_needs_no_base_of_ours():
    taskdata.register_sampler("with_own_keys", dataclass=StrideKeys)(type("Strided", (), {}))
    cfg = load_config(None, [TASK, "task.audio.sampler={_name: with_own_keys, stride: 5}"])
    keys = pickle.loads(pickle.dumps(taskdata.setup_task(cfg).cfg.audio.sampler))
    assert isinstance(keys, StrideKeys)
    assert keys.stride == 5


@pytest.mark.parametrize("order", [1, -1])
def test_a_bare_name_and_its_keys_join_in_either_order(order):
    overrides = ["model=data2vec_multi", "model.depth=3"][::order]
    model = load_config(None, ["task._name=masked_lm", *overrides]).model
    assert (model._name, model.depth) == ("data2vec_multi", 3)


Colour = enum.Enum("Colour", "red blue")


@pytest.mark.parametrize(
    ("hint", "text", "value"),
    [
        (Path, "a/b", Path("a/b")),
        (list[Path], "[a, b]", [Path("a"), Path("b")]),
        (float, "-inf", float("-inf")),
        (float, ".inf", float("inf")),
        (dict[int, float], "{1: 2}", {1: 2.0}),
        (int | list[int], "[2, 3]", [2, 3]),
        (int | list[int], "2", 2),
        (str | list[str] | None, "007", "007"),
        (str | list[str] | None, "[007, no]", ["007", "no"]),
        (float | list[float], "2", 2.0),
        (Path | list[Path], "[a]", [Path("a")]),
        (Colour | list[Colour], "red", Colour.red),
        (dict[str, int | list[int]], "{a: 1, b: [2]}", {"a": 1, "b": [2]}),
        (tuple[float, float], "[1, 2]", (1.0, 2.0)),
        (tuple[int, str] | None, "[1, 2]", (1, "2")),
        (list[tuple[int, ...]], "[[1], [2, 3]]", [(1,), (2, 3)]),
        (list[Literal["a", "b"]], "[b]", ["b"]),
        (Literal["auto", True], "true", True),
        (Colour, "blue", Colour.blue),
    ],
)
def test_a_plugins_key_comes_back_from_a_run_and_a_checkpoint(from_yaml, hint, text, value):
    own = [("own", hint, field(default_factory=lambda: value))]
    keys = make_dataclass("Keys", own, bases=(taskdata.TaskConfig,))
    taskdata.register_task("typed", dataclass=keys)(type("Typed", (taskdata.Task,), {}))
    cfg = config_from(read_sources([], ["task._name=typed", f"task.own={text}"]))
    built = taskdata.setup_task(from_yaml(public_yaml(cfg))).cfg
    assert repr(built.own) == repr(value)
    assert saved_component(TASKS, as_saved(built), "task") == built


def test_a_misspelt_bound_is_refused_where_it_is_declared():
    with pytest.raises(TypeError, match='Did you mean "at_least"'):
        taskdata.setting(1, "Steps.", atleast=1)


@pytest.mark.parametrize("path", ["{split}.txt", "{split}/list.txt", "{split}", "{a,b}/{0..9}.tar"])
def test_a_path_that_starts_with_braces_needs_no_quotes(path):
    cfg = load_config(None, ["task._name=mae_image_pretraining", f"task.manifest={path}"])
    assert cfg.task.manifest == path
