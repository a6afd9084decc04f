import copy

import pytest
import torch

from taskdata import Modality, TaskdataError
from taskdata.models.encoders.audio import LogMel
from taskdata.models.encoders.base import alibi_slopes
from taskdata.registry import MODELS
from tests.support.loading import iterator, make_task


def build(corpus, *overrides):
    """A model for the corpus, and one `net_input` of each mode."""
    keys = [f"task.{mode}.data={corpus / mode}" for mode in Modality]
    keys += ["task.audio.enable_padding=true", "task.image.input_size=64", "task.batch_size=4"]
    keys += ["task.text={tokens_per_sample: 32, sample_break_mode: complete}"]
    task = make_task("multimodal_pretraining", *keys, *overrides)
    cls = MODELS.buildable("data2vec_multi")
    torch.manual_seed(0)
    model = cls(cls.config_for(task.context.model, task))
    return model, {batch["subtask"]: batch["net_input"] for batch in iterator(task, num_workers=0)}


def loss_of(model, **inputs):
    torch.manual_seed(1)
    return model(**inputs)


@pytest.mark.parametrize("mode", ["audio", "text"])
def test_a_padded_batch_scores_as_its_samples_do_alone(corpus, mode):
    # The CLS loss is left out, since it is weighted by the whole batch's count.
    no_cls_loss = "model.modalities.text={cls_loss: 0, num_extra_tokens: 1}"
    model, inputs = build(corpus, f"task.{mode}.precompute_mask_config={{}}", no_cls_loss)
    source, padding, mask = (
        inputs[mode][k] for k in ("source", "padding_mask", "precomputed_mask")
    )
    assert padding.any()
    garbage = source.masked_fill(padding, torch.nan if mode == "audio" else 9)
    together = model.eval()(garbage, mode, padding, mask)
    features = model.extract_features(garbage, mode, padding)["x"]
    alone = []
    for row, length in enumerate((~padding).sum(dim=1).tolist()):
        sample = source[row : row + 1, :length]
        own = model.extract_features(sample, mode)["x"][0]
        torch.testing.assert_close(features[row, : len(own)], own, rtol=0, atol=1e-4)
        alone.append(model(sample, mode, precomputed_mask=mask[2 * row : 2 * row + 2, : len(own)]))
    assert together.count == sum(loss.count for loss in alone)
    assert together.total.item() == pytest.approx(
        sum(loss.total.item() for loss in alone), rel=1e-5
    )


@pytest.mark.parametrize(("mode", "more"), [("audio", 3000), ("text", 5)])
def test_more_padding_changes_neither_the_models_own_masks_nor_the_loss(corpus, mode, more):
    model, inputs = build(corpus, "model.modalities.text.max_source_positions=40")
    source, padding = inputs[mode]["source"], inputs[mode]["padding_mask"]
    pad = torch.nn.functional.pad
    wider = {"source": pad(source, (0, more)), "padding_mask": pad(padding, (0, more), value=True)}
    plain, padded = loss_of(model.eval(), **inputs[mode]), loss_of(model, **wider, mode=mode)
    assert padded.count == plain.count
    assert padded.total.item() == pytest.approx(plain.total.item(), rel=1e-5)


@pytest.mark.parametrize("mode", ["image", "text"])
def test_the_student_sees_nothing_of_masked_positions(corpus, mode):
    model, inputs = build(corpus, f"task.{mode}.precompute_mask_config={{clone_batch: 1}}")
    features = []
    model.encoders[mode].frontend.register_forward_hook(lambda _, __, out: features.append(out))
    (gradient,) = torch.autograd.grad(model(**inputs[mode]).total, features)
    mask = inputs[mode]["precomputed_mask"]
    hidden = mask | inputs[mode].get("padding_mask", mask)
    assert torch.equal(gradient.abs().sum(dim=-1) == 0, hidden)


def test_masks_clones_and_top_k_are_per_modality(corpus):
    plain, inputs = build(corpus)
    own = "model.modalities.image={clone_batch: 5, mask_prob: 0.5}"
    changed, _ = build(corpus, own, "model.modalities.text.average_top_k_layers=1")
    assert changed(**inputs["image"]).count == len(inputs["image"]["source"]) * 5 * 8
    for mode, is_same in (("audio", True), ("text", False)):
        before, after = (loss_of(model, **inputs[mode]) for model in (plain, changed))
        assert (after.count, bool(after.total == before.total)) == (before.count, is_same)


def test_the_teacher_follows_only_what_the_update_used(corpus):
    schedule = "model={ema_decay: 0.5, ema_end_decay: 1, ema_anneal_end_step: 2}"
    model, inputs = build(corpus, schedule)
    before = copy.deepcopy(model.teacher.state_dict())
    model(**inputs["audio"]).total.backward()
    assert not any(weight.grad is not None for weight in model.teacher.parameters())
    with torch.no_grad():
        for weight in [*model.encoders.parameters(), *model.blocks.parameters()]:
            weight += 1
    model.finish_update()
    for name, weight in model.teacher.state_dict().items():
        moved = 0.25 if name.startswith(("blocks", "contexts.audio", "frontends.audio")) else 0
        torch.testing.assert_close(weight, before[name] + moved)


def test_with_ema_encoder_only_the_teachers_encoder_is_the_students(corpus):
    model, inputs = build(corpus, "model={ema_encoder_only: true, ema_decay: 1, ema_end_decay: 1}")
    before = copy.deepcopy(model.teacher.blocks.state_dict())
    model(**inputs["audio"])
    with torch.no_grad():
        for weight in [*model.encoders.parameters(), *model.blocks.parameters()]:
            weight += 1
    model.finish_update()
    students = model.encoders["audio"].context.state_dict()
    torch.testing.assert_close(model.teacher.contexts["audio"].state_dict(), students)
    torch.testing.assert_close(model.teacher.blocks.state_dict(), before)


def test_loss_beta_is_a_smooth_l1_loss_for_patches_and_cls(corpus):
    plain, inputs = build(corpus)
    smooth, _ = build(corpus, "model.modalities.image.loss_beta=100")
    squared, divided = (loss_of(model, **inputs["image"]).total.item() for model in (plain, smooth))
    assert divided == pytest.approx(squared / 200, rel=1e-5)  # Within beta, x^2 / (2 beta).
    sharp, _ = build(corpus, "model.modalities.image.loss_beta=0.01")
    assert loss_of(sharp, **inputs["image"]).total < squared * 2  # And beyond it, not x^2 / 0.02.


def test_collapse_counts_only_after_the_grace(corpus):
    model, _ = build(corpus, "model={collapse_grace_updates: 7, collapse_patience: 1}")
    model.num_updates = 7
    model.check_stats("audio", {"target_var": 0})
    model.num_updates = 8
    with pytest.raises(TaskdataError, match="collapsed"):
        model.check_stats("audio", {"target_var": 0})


def test_the_teacher_has_no_dropout_and_stays_float32_under_bf16(corpus):
    model, inputs = build(corpus, "model.post_mlp_drop=0.5")
    targets = []
    model.teacher.register_forward_hook(lambda _, __, out: targets.append(out))
    with torch.autocast("cpu", torch.bfloat16):
        losses = [model.train()(**inputs["image"]) for _ in range(2)]
    assert torch.equal(*targets)
    assert (targets[0].dtype, losses[0].total.dtype) == (torch.float32, torch.float32)


def test_samples_too_short_to_mask_cost_nothing(corpus):
    model, _ = build(corpus)
    for source, mode in ((torch.randn(2, 100), "audio"), (torch.zeros(2, 1).long(), "text")):
        loss = model(source, mode)
        loss.total.backward()
        assert (loss.total, loss.count) == (0, 0)
    assert all(w.grad.isfinite().all() for w in model.parameters() if w.grad is not None)


@pytest.mark.parametrize(("preset", "weights"), [("base", 85_054_464), ("large", 302_309_376)])
def test_presets_have_the_papers_transformers(corpus, preset, weights):
    task = make_task("audio_pretraining", f"task.data={corpus}/audio", f"model.preset={preset}")
    cls = MODELS.buildable("data2vec_multi")
    with torch.device("meta"):
        model = cls(cls.config_for(task.context.model, task))
    assert sum(weight.numel() for weight in model.blocks.parameters()) == weights


def test_alibi_slopes_for_a_head_count_that_is_no_power_of_two():
    assert alibi_slopes(6).log2().tolist() == pytest.approx([-2, -4, -6, -8, -1, -3])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.modalities.image.input_size=32", "input_size is 32, but the data needs 64"),
        ("model.modalities.text.max_source_positions=8", "the data needs 32"),
        ("model.modalities.image.patch_size=10", "multiple of patch_size"),
        ("model.modalities.text.decoder.decoder_groups=5", "cannot have 5 groups"),
        ("model.modalities.adio._name=audio", 'Did you mean "audio"'),
        ("task.extra.more={_name: numbers, count: 3}", 'needs an encoder for the mode "numbers"'),
    ],
)
def test_a_model_that_cannot_take_the_data_says_why(corpus, override, message):
    with pytest.raises(TaskdataError, match=message):
        build(corpus, override)


def test_log_mel_follows_pitch_and_loudness_but_not_phase():
    def bands(hertz, phase=0.0, gain=1.0):
        return LogMel(320, 40)(
            gain * torch.sin(2 * torch.pi * hertz * torch.arange(320) / 16_000 + phase)
        )

    # Band k is centred at k + 1 of 41 equal steps on the mel scale up to 8 kHz.
    assert (bands(1000).argmax(), bands(4000).argmax()) == (13, 30)
    torch.testing.assert_close(bands(1000, phase=1.0), bands(1000), rtol=0, atol=1e-3)
    assert (bands(1000, gain=10) - bands(1000))[13].item() == pytest.approx(2, abs=1e-3)
