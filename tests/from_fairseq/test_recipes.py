import math
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from taskdata import ConfigError
from taskdata.config.load import config_from
from taskdata.config.sources import leaves
from taskdata.from_fairseq.recipe import read_recipe, translate_recipe
from taskdata.training.optimizer import schedules_for
from tests.support.commands import differing_tensors, read_metrics

SPEECH = """\
# @package _group_
common:
  fp16: true
  fp16_init_scale: 4
  user_dir: ${env:NEVER_SET}/plugins
task:
  _name: audio_pretraining
  data: ${env:CORPUS}/audio
  max_sample_size: 3000
dataset: {max_tokens: 9000, disable_validation: true}
distributed_training: {distributed_world_size: 4, ddp_backend: no_c10d}
criterion: {_name: model, log_keys: [pred_var]}
optimization: {max_update: 3, lr: [2e-3]}
optimizer: {_name: adam, adam_betas: "(0.8, 0.9)"}
lr_scheduler: {_name: cosine, warmup_updates: 1}
model:
  _name: data2vec_multi
  supported_modality: AUDIO
  embed_dim: 16
  num_heads: 2
  depth: 2
  instance_norm_target_layer: true
  modalities:
    audio:
      feature_encoder_spec: '[(8, 40, 20)] + [(8, 4, 4)]'
      prenet_depth: 1
      decoder: {decoder_dim: 16, decoder_layers: 1}
"""
WORDS = """\
task:
  _name: masked_lm
  data: ${oc.env:CORPUS,nowhere}/text
  tokens_per_sample: 16
  skip_masking: True
  d2v2_multi: True
dataset: {batch_size: 2, disable_validation: true}
optimization: {max_update: 3, lr: [0.5]}
optimizer:
  _name: composite
  groups:
    default:
      lr_float: 3e-3
      optimizer: {_name: adam, adam_betas: [0.7, 0.8], weight_decay: 0.2}
      lr_scheduler: {_name: cosine, warmup_updates: 2}
    decoder:
      optimizer: {_name: adam, adam_eps: 1e-05}
      lr_scheduler: {_name: cosine, min_lr: 0.1}
lr_scheduler: pass_through
model:
  _name: data2vec_multi
  embed_dim: 16
  num_heads: 2
  depth: 1
  loss_beta: 2
  decoder_group: true
  modalities:
    text: {mask_length: 1, prenet_depth: 0, decoder: {decoder_dim: 16, decoder_layers: 1}}
"""
EVERYTHING = """\
task:
  _name: multimodal_pretraining
  image:
    data: ${env:CORPUS}/image
    input_size: 32
    key: source
    precompute_mask_config: {}
  text: {data: '${env:CORPUS}/text', tokens_per_sample: 16, skip_masking: true}
  text_ratio: 0.5
dataset: {batch_size: 2, disable_validation: true}
optimization: {max_update: 3, lr: 1e-3}
model:
  embed_dim: 16
  num_heads: 2
  depth: 1
  modalities:
    image: {patch_size: 8, embed_dim: 24, prenet_depth: 0, decoder: {decoder_dim: 16}}
    text:
      prenet_depth: ${model.modalities.image.prenet_depth}
      decoder: {decoder_dim: '${model.embed_dim}'}
"""


@pytest.fixture
def recipe(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("CORPUS", str(corpus))
    monkeypatch.chdir(tmp_path)

    def write(text, name="recipe.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return name

    return write


def translated(path, *overrides):
    tree, remarks = translate_recipe(read_recipe([path], overrides))
    return config_from(tree), remarks


@pytest.mark.parametrize("text", [SPEECH, WORDS, EVERYTHING], ids=["speech", "words", "all"])
def test_a_recipe_trains_and_its_printed_config_trains_the_same(recipe, train, tmp_path, text):
    arguments = f"--fairseq-config={recipe(text)}", "+common.log_interval=1", "+common.cpu=true"
    lines = train(*arguments, "--print-config").succeeded().splitlines(keepends=True)
    ours = "".join(line for line in lines if " warning: " not in line)
    assert yaml.safe_load(ours)["model"]["embed_dim"] == 16
    train(*arguments).succeeded()
    train("--config", recipe(ours, "ours.yaml"), "checkpoint.save_dir=again").succeeded()
    assert [line["update"] for line in read_metrics(tmp_path / "checkpoints")] == [1, 2, 3]
    assert differing_tensors(tmp_path / "checkpoints", tmp_path / "again") == []


def test_omitted_keys_get_fairseqs_defaults(recipe):
    cfg, _ = translated(recipe(SPEECH), "~model.depth")
    model, audio = cfg.model, cfg.model.modalities["audio"]
    assert (cfg.task.normalize, cfg.optimization.clip_norm) == (False, 0)
    assert (cfg.dataset.required_batch_size_multiple, cfg.common.log_interval) == (8, 100)
    assert (cfg.optimizer.adam_eps, cfg.optimizer.weight_decay) == (1e-8, 0)
    assert (cfg.optimizer.decay_vectors, cfg.checkpoint.keep_interval_updates) == (True, -1)
    assert (model.depth, model.clone_batch, model.norm_eps, model.post_mlp_drop) == (
        8,
        1,
        1e-6,
        0.1,
    )
    assert (model.ema_anneal_end_step, model.ema_encoder_only) == (3, True)
    assert (audio.mask_prob, audio.use_alibi_encoder, audio.conv_pos_width) == (0.7, False, 95)
    assert (audio.decoder.decoder_kernel, audio.decoder.input_dropout) == (5, 0.1)
    image = translated(recipe(EVERYTHING))[0].model.modalities["image"]
    assert (image.num_extra_tokens, image.cls_loss, image.layer_norm_targets) == (0, 0, False)


def test_text_gets_fairseqs_targets_and_teacher_not_tinys(recipe):
    model = translated(recipe(EVERYTHING))[0].model
    text = model.modalities["text"]
    assert (model.ema_decay, model.ema_end_decay, text.mask_prob) == (0.999, 0.9999, 0.7)
    assert (text.num_extra_tokens, text.cls_loss, text.ema_local_encoder) == (0, 0, False)
    norms = [key for key in vars(text) if "_norm_target" in key]
    assert [getattr(text, key) for key in norms] == [False] * 4


def test_masks_are_spans_unless_the_task_draws_them(recipe):
    for overrides, method in (([], "spans"), (["+task.precompute_mask_config={}"], "blocks")):
        cfg, _ = translated(recipe(SPEECH), *overrides)
        assert cfg.model.modalities["audio"].mask_method == method


def test_each_key_that_is_not_carried_over_is_reported_once(recipe, train):
    output = train("--fairseq-config", recipe(SPEECH), "--print-config").succeeded()
    remarks = re.findall(r" warning: (.*?): (.*)", output)
    reported = sorted(key for keys, _ in remarks for key in keys.split(", "))
    assert reported == [
        "common.fp16",
        "common.fp16_init_scale",
        "common.user_dir",
        "criterion._name",
        "criterion.log_keys",
        "distributed_training.ddp_backend",
        "distributed_training.distributed_world_size",
        "model.average_top_k_layers",
        "model.instance_norm_target_layer",
        "model.supported_modality",
    ]
    assert "bf16: true" in output
    assert "has 1 x 1 batches in this launch, and would have 4 x 1 in fairseq" in output


def test_images_limited_by_tokens_alone_are_reported(recipe):
    _, remarks = translated(recipe(EVERYTHING), "dataset={batch_size: null, max_tokens: 64}")
    assert "dataset.batch_size: not set, and max_tokens does not limit images here." in remarks


def test_parameter_groups_keep_their_settings(recipe):
    cfg, remarks = translated(recipe(WORDS))
    assert (cfg.optimization.lr, cfg.lr_scheduler.warmup_updates) == ([0.003], 2)
    assert (tuple(cfg.optimizer.adam_betas), cfg.optimizer.weight_decay) == ((0.7, 0.8), 0.2)
    own = cfg.parameter_groups()[1]
    adam, cosine = own.optimizer, own.lr_scheduler
    assert (own.lr, cosine.min_lr, cosine.warmup_updates) == (0.5, 0.1, 0)
    assert (tuple(adam.adam_betas), adam.adam_eps, adam.weight_decay) == ((0.9, 0.999), 1e-5, 0)
    assert any(line.startswith("optimization.lr: becomes 0.003") for line in remarks)
    cfg, remarks = translated(recipe(WORDS), "model.decoder_group=false")
    assert cfg.optimizer.groups == {}
    assert any(line.startswith("optimizer.groups.decoder: no effect") for line in remarks)


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ("{warmup_updates: 2}", [0, 0.5, 1, 0.75, 0.25]),
        ("{warmup_updates: 2, min_lr: 0.2}", [0.2, 0.6, 1, 0.8, 0.4]),
        ("{warmup_updates: 2, warmup_init_lr: 0.4}", [0.4, 0.7, 1, 0.75, 0.25]),
        ("{warmup_updates: 2, lr_period_updates: 4}", [0, 0.5, 1, 0.5 + math.sqrt(1 / 8), 0.5]),
        ("{_name: fixed, warmup_updates: 4}", [0.25, 0.5, 0.75, 1, 1]),
        ("{_name: fixed, warmup_updates: 0, force_anneal: 4}", [1, 1, 1, 0.1, 0.01]),
        ("{_name: polynomial_decay, warmup_updates: 1, total_num_update: 3.0}", [0, 1, 0.5, 0, 0]),
        ("{_name: inverse_sqrt, warmup_updates: 1}", [0, 1, 0.5**0.5, 3**-0.5, 0.5]),
        ("{_name: tri_stage, phase_ratio: '(0.2,0.4,0.4)', hold_steps: 9}", [0.01, 1, 1, 1, 0.1]),
    ],
)
def test_each_update_has_fairseqs_learning_rate(recipe, keys, rates):
    overrides = "optimization={max_update: 5, lr: [1]}", f"lr_scheduler={keys}"
    overrides = "~lr_scheduler.warmup_updates", *overrides
    (schedule,) = schedules_for(translated(recipe(SPEECH), *overrides)[0], 5)
    assert [schedule.rate(update, update) for update in range(1, 6)] == pytest.approx(rates)


def test_one_group_may_be_fixed_beside_anothers_cosine(recipe):
    fixed = "optimizer.groups.default.lr_scheduler={_name: fixed, warmup_updates: 3}"
    cfg, _ = translated(recipe(WORDS), fixed, "optimization.max_update=4")
    rates = [[each.rate(update, 1) for update in (1, 3, 4)] for each in schedules_for(cfg, 4)]
    assert rates[0] == pytest.approx([0.001, 0.003, 0.003])
    assert rates[1] == pytest.approx([0.5, 0.3, 0.3 - 0.02**0.5])


def test_sgd_gets_fairseqs_defaults(recipe):
    cfg, _ = translated(recipe(SPEECH), "~optimizer", "+optimizer={_name: sgd, momentum: 0.9}")
    sgd = cfg.optimizer
    assert (sgd._name, sgd.momentum, sgd.weight_decay, sgd.decay_vectors) == ("sgd", 0.9, 0, True)


def test_hydras_overrides_option_files_and_our_own_keys_apply(recipe):
    recipe("hydra: {run: {dir: '${now:%H}'}}\ndataset: {num_workers: 7}", "run_config/big.yaml")
    cfg, remarks = translated(
        recipe(SPEECH),
        *("+run_config=big", "hydra/launcher=submitit_slurm", "++common.seed=5"),
        *("~task.max_sample_size", "+task.valid_fraction=0.1", "+model.activation_dropout=0.5"),
        "+checkpoint.save_dir=runs/${common.seed}-${model.clone_batch}-${env:NEVER_SET,'a b'}",
    )
    assert (cfg.dataset.num_workers, cfg.checkpoint.save_dir) == (7, "runs/5-1-a b")
    assert (cfg.task.max_sample_size, cfg.task.valid_fraction) == (None, 0.1)
    assert cfg.model.post_mlp_drop == pytest.approx(1 - 0.9 * 0.5)
    assert sum(line.startswith("hydra: no effect") for line in remarks) == 1


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (SPEECH, "+model.layer_norm_first=true", "model.layer_norm_first is true, which"),
        (SPEECH, "+model.end_drop_path_rate=0.1", "end_drop_path_rate is 0.1.* only 0.0"),
        (SPEECH, "+model.modalities.audio.mask_dropout=0.1", "audio.mask_dropout is 0.1"),
        (SPEECH, "+model.dpeth=2", 'unknown key "model.dpeth". Did you mean "model.depth"'),
        (SPEECH, "+model.preset=base", "model.preset is base"),
        (SPEECH, "model.supported_modality=TEXT", "it is TEXT, but the task has audio"),
        (SPEECH, "model._name=wav2vec2", '"wav2vec2" is not translated'),
        (SPEECH, "model._name=transformer_lm_gpt", "another model.* --task language_modeling"),
        (SPEECH, "task._name=sentence_prediction", 'sentence_prediction" is not translated'),
        (SPEECH, "+task.precompute_mask_config.expand_adjacent=true", "expand_adjacent is true"),
        (SPEECH, "~task._name", "task._name: it is not set"),
        (SPEECH, "task.data=???", "task.data: it has no value"),
        (SPEECH, "task.data=${env:NEVER_SET}", "set the environment variable NEVER_SET"),
        (SPEECH, "task.data=${task.data}", "task.data: its interpolations go round"),
        (SPEECH, "criterion._name=ctc", "criterion._name is ctc"),
        (SPEECH, "+criterion.loss_weights.cls=2", "criterion.loss_weights: it is not supported"),
        (SPEECH, "optimizer._name=lamb", '"lamb" is not supported'),
        (SPEECH, "lr_scheduler._name=triangular", '"triangular" is not supported'),
        (SPEECH, "lr_scheduler={_name: polynomial_decay, force_anneal: 2}", "force_anneal is 2"),
        (WORDS, "optimizer.groups.decoder.optimizer=sgd", "all groups must have adam"),
        (SPEECH, "+lr_scheduler.lr_period_updates=1", "would start again"),
        (SPEECH, "+checkpoint.restore_file=a.pt", "finetune_from_model=a.pt"),
        (SPEECH, "~model.dpeth", "deletes a key that is not set"),
        (WORDS, "task.skip_masking=false", "task.skip_masking: BERT's masks"),
        (WORDS, "+lr_scheduler.warmup_updates=5", "under optimizer.groups.default.lr_scheduler"),
        (WORDS, "~optimizer.groups.decoder", "groups.decoder: the model has weights in this"),
        (WORDS.replace("depth: 1", "depth: x"), "common.seed=1", r"yaml:24: model.depth: expected"),
        (WORDS + "  recon_loss: 1", "common.seed=1", r"recipe.yaml:29: model.recon_loss is 1"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_what_would_change_training_is_refused_by_name(recipe, text, override, message):
    with pytest.raises(ConfigError, match=message):
        translated(recipe(text), override)


def test_a_folder_with_a_run_of_fairseqs_is_not_silently_started_afresh(recipe, train):
    recipe("", "checkpoints/checkpoint_last.pt")
    error = train("--fairseq-config", recipe(SPEECH)).refused()
    assert "finetune_from_model=checkpoints/checkpoint_last.pt" in error


def test_the_two_kinds_of_config_do_not_mix(recipe, train):
    path = recipe(SPEECH)
    assert "do not mix" in train("--fairseq-config", path, "--config", path).refused()


@pytest.mark.slow
def test_any_value_at_any_key_gives_a_config_or_our_error(recipe):
    path = recipe(WORDS)
    dotted = [key.split(".") for key, _ in leaves(read_recipe([path], []))]
    keys = sorted({".".join(key[:end]) for key in dotted for end in range(1, len(key) + 1)})
    odd = ["null", "[]", "{}", "[[1]]", "{a: 1}", "0", "-1", "nan", "()", "${model}", "${", "${}"]

    @settings(max_examples=60)
    @given(st.sampled_from(keys), st.sampled_from(odd) | st.text(max_size=4))
    def check(key, value):
        try:
            tree, _ = translate_recipe(read_recipe([path], [f"{key}={value}"]))
        except ConfigError:
            return
        assert tree["model"]["_name"] == "data2vec_multi"

    check()
