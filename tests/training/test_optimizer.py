from dataclasses import dataclass
from functools import partial

import pytest
import torch

import taskdata
from taskdata import TaskdataError
from taskdata.runs.tensor_files import load_tensors, save_tensors, share_of
from taskdata.system.ranks import Ranks
from tests.support.commands import differing_tensors, points, read_metrics, saved_tensors
from tests.support.optimizers import Layers, Run, configured, optimizer_for
from tests.test_docs import blocks

HEAD = {"criteria.head.weight", "criteria.head.bias"}
PLAIN_SGD = "optimizer=sgd", "lr_scheduler=fixed", "optimization.lr=0.01"


class Counting(torch.optim.Optimizer):
    """Keeps Python's numbers, for each weight and in its group, as some libraries' do."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 1, "steps": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                state["sum"] = state.get("sum", 1) + weight.grad.abs().sum().item()
                weight -= group["lr"] * weight.grad / state["sum"] * range(9)[group["steps"]]


class Remembering(torch.optim.SGD):
    def step(self):
        self.state[self.param_groups[0]["params"][0]]["history"] = [1]


@dataclass
class AnyConfig(taskdata.OptimizerConfig):
    kind: str = "SGD"
    warmup_updates: int = 0


class Any(taskdata.Optimizer):
    config_class = AnyConfig

    def build(self, weights):
        return KINDS[self.cfg.kind](weights)


KINDS = {
    **vars(torch.optim),
    "Adagrad": partial(torch.optim.Adagrad, initial_accumulator_value=0.5),
    "SGD": partial(torch.optim.SGD, momentum=0.9, dampening=0.5),
    "Counting": Counting,
    "Remembering": Remembering,
    "list": list,
}
ANY = f"optimizer={__name__}:Any"


@pytest.mark.parametrize("decay_vectors", [False, True])
def test_each_group_steps_with_its_own_settings_and_inherits_the_rest(decay_vectors):
    run, plain = (
        Run(
            "optimization={lr: [0.1], max_update: 10}",
            f"optimizer={{adam_eps: 0.01, weight_decay: 0.5, decay_vectors: {decay_vectors}}}",
            "optimizer.groups.top={weights: [criteria.*], lr: 0.4, adam_betas: [0.5, 0.6]}",
            "optimizer.groups.top={weight_decay: 0.2, warmup_updates: 4, min_lr: null}",
            "lr_scheduler={warmup_updates: 2, warmup_init_lr: 0.02}",
        ),
        Layers(),
    )
    groups = []
    for name, weight in plain.named_parameters():
        betas, decay = ((0.5, 0.6), 0.2) if name in HEAD else ((0.9, 0.98), 0.5)
        rates = [0.02, 0.115, 0.21] if name in HEAD else [0.02, 0.06, 0.1]
        decay *= name.endswith("weight") or decay_vectors
        groups.append({"params": [weight], "betas": betas, "weight_decay": decay, "rates": rates})
    adam = torch.optim.AdamW(groups, eps=0.01)
    for update in (1, 2, 3):
        run.update(update)
        plain(update).backward()
        for group in adam.param_groups:
            group["lr"] = group["rates"][update - 1]
        adam.step()
        adam.zero_grad()
    torch.testing.assert_close(run.model.state_dict(), plain.state_dict())


def stepped_by(make, updates):
    plain = Layers()
    optimizer = make(plain.parameters())
    optimizer.param_groups[0]["lr"] = 0.01
    for update in updates:
        plain(update).backward()
        optimizer.step()
        optimizer.zero_grad()
    return plain.state_dict()


def test_sgd_is_torchs():
    run = Run(*PLAIN_SGD, "optimizer={momentum: 0.5, weight_decay: 0.3, decay_vectors: true}")
    run.update(1, 2, 3)
    expected = stepped_by(partial(torch.optim.SGD, momentum=0.5, weight_decay=0.3), (1, 2, 3))
    torch.testing.assert_close(run.model.state_dict(), expected)


def resumed(run, folder, *keys):
    alone = Ranks(0, 1, torch.device("cpu"))
    save_tensors(share_of(saved := run.optimizer.tensors(), alone), folder, alone)
    later = Run(*keys)
    with later.optimizer.loading(saved.keys()) as tensors:
        load_tensors(tensors, folder)
    later.model.load_state_dict(run.model.state_dict())
    return later


@pytest.mark.parametrize(
    "kind", ["Adafactor", "Adagrad", "ASGD", "NAdam", "RAdam", "Rprop", "SGD", "Counting"]
)
def test_any_optimizer_steps_as_it_would_alone_and_resumes_on_the_same_bits(kind, tmp_path):
    keys = *PLAIN_SGD, ANY, f"optimizer.kind={kind}"
    (run := Run(*keys)).update(1, 2)
    (later := resumed(run, tmp_path, *keys)).update(3, 4)
    expected = stepped_by(KINDS[kind], (1, 2, 3, 4))
    torch.testing.assert_close(later.model.state_dict(), expected, rtol=0, atol=0)


def test_a_weight_whose_first_step_comes_after_a_resume_starts_afresh(tmp_path):
    keys = ANY, "optimizer.kind=NAdam", "optimization.freeze_finetune_updates=3"
    (run := Run(*keys)).update(1, 2)
    later = resumed(run, tmp_path, *keys)
    assert later.update(3, 4, 5) == run.update(3, 4, 5)
    torch.testing.assert_close(later.model.state_dict(), run.model.state_dict(), rtol=0, atol=0)


def test_a_group_sets_a_plugins_keys():
    run = Run(ANY, "optimizer.groups.top={weights: [criteria.*], kind: Rprop}")
    run.update(1)
    assert {"criteria.head.bias.step_size", "body.bias.momentum_buffer"} < {
        *run.optimizer.tensors()
    }


def test_until_the_body_is_unfrozen_only_heads_get_gradients_steps_decay_and_moments():
    run = Run("optimization.freeze_finetune_updates=2", "optimizer.weight_decay=0.5")
    (plain := Layers())(1).backward()
    of_head = torch.cat([weight.grad.flatten() for weight in plain.criteria.parameters()])
    assert run.update(1) == pytest.approx(of_head.norm().item())
    run.update(2)
    assert run.reached == {name for name, way in run.moved().items() if way.any()} == HEAD
    assert {name.rpartition(".")[0] for name in run.optimizer.tensors()} == HEAD
    run.update(3)
    assert all(way.any() for way in run.moved().values())
    state = run.optimizer.tensors()
    assert (state["body.weight.step"], state["criteria.head.weight.step"]) == (1, 3)


def test_a_frozen_group_stays_so_and_backward_stops_short_of_it():
    group = "optimizer.groups.front={weights: [front.*], freeze: true}"
    run = Run(group, "optimization.freeze_finetune_updates=1")
    run.update(1, 2, 3)
    trained = {*HEAD, "body.weight", "body.bias"}
    assert run.reached == {name for name, way in run.moved().items() if way.any()} == trained


def test_each_layer_gets_a_share_of_the_rate_above_it_in_any_group():
    group = "optimizer.groups.front={weights: [front.bias], lr: 0.03}"
    plain, decayed = Run(*PLAIN_SGD), Run(*PLAIN_SGD, "optimizer.layer_decay=0.5", group)
    assert plain.update(1) == decayed.update(1)
    shares = {"front.weight": 0.25, "front.bias": 0.75, "body.weight": 0.5, "body.bias": 0.5}
    expected = {name: way * shares.get(name, 1) for name, way in plain.moved().items()}
    torch.testing.assert_close(decayed.moved(), expected, rtol=1e-4, atol=1e-7)


def test_a_loaded_group_has_every_key_with_its_type():
    group = "optimizer.groups.a={weights: 007, lr: '${optimizer.weight_decay}'}"
    own = taskdata.load_config(None, ["task=masked_lm", group]).optimizer.groups.a
    assert (own.weights, own.lr, own.min_lr, own.adam_betas) == (["007"], 0.01, None, None)


@dataclass
class PlainConfig:
    momentum: float = 0


class Underived(Any):
    config_class = PlainConfig


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("{groups: {a: {lr: 1}}}", "groups.a: weights is empty"),
        ("{groups: {a: {weights: x, lr: -1}}}", "groups.a.lr: -1.0 is out of range"),
        ("{groups: {a: {weights: x, adam_eps: 0}}}", "groups.a.adam_eps: 0.0 is out of range"),
        ("{groups: {a: {weights: x, momentum: 0}}}", 'unknown key "optimizer.groups.a.momentum"'),
        ("{groups: {a: {weights: x, layer_decay: 1}}}", "unknown key .*a.layer_decay"),
        ("{_name: sgd, adam_eps: 1}", 'unknown key "optimizer.adam_eps"'),
        (f"{{_name: '{__name__}:Underived'}}", "must derive from taskdata.OptimizerConfig"),
        (
            f"{{_name: '{__name__}:Any', groups: {{a: {{weights: x, warmup_updates: 1}}}}}}",
            "a key of both the optimizer and the schedule",
        ),
    ],
)
def test_wrong_keys_are_refused_with_the_config(keys, message):
    with pytest.raises(TaskdataError, match=message):
        configured(f"optimizer={keys}")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("groups={a: {weights: [haed.*]}}", r'"haed.\*" matches no .* like front.weight'),
        ("groups={a: {weights: ['*']}, b: {weights: [body.*]}}", "groups.b.weights.*taken already"),
        ("groups={a: {weights: ['*'], freeze: true}}", "no weight to train"),
        ("kind=list", "Any.build returned a list"),
        ("kind=Remembering", 'Remembering keeps a list as "history"'),
    ],
)
def test_what_cannot_train_or_be_saved_is_refused_by_the_first_update(keys, message):
    with pytest.raises(TaskdataError, match=message):
        Run(ANY, f"optimizer.{keys}").update(1)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("optimization.freeze_finetune_updates=1", "this model has none to train"),
        ("optimizer.layer_decay=0.5", "gives all weights one depth"),
    ],
)
def test_keys_for_heads_and_layers_are_refused_for_a_model_without(key, message):
    model = Layers()
    del model.body, model.criteria
    with pytest.raises(TaskdataError, match=message):
        optimizer_for(model, key)


def test_a_run_follows_its_schedule_by_epoch_and_resumes_on_the_same_bits(train, tmp_path):
    keys = *PLAIN_SGD, "optimizer.momentum=0.9", "lr_scheduler={force_anneal: 2, lr_shrink: 0.5}"
    for name, last in (("whole", 5), ("stopped", 2), ("stopped", 5)):
        length = f"optimization={{max_update: {last}, update_freq: 6}}"
        train(*points(tmp_path / name, *keys, length)).succeeded()
    rates = [line["lr"] for line in read_metrics(tmp_path / "stopped")]
    assert rates == [0.01, 0.01, 0.005, 0.005, 0.0025]
    assert differing_tensors(tmp_path / "whole", tmp_path / "stopped") == []


def test_a_resume_under_another_optimizer_needs_a_reset(train, tmp_path):
    def launch(last, *keys):
        return train(*points(tmp_path, f"optimization.max_update={last}", *keys))

    sgd, reset = ("optimizer=sgd", "optimizer.momentum=0.9"), "checkpoint.reset_optimizer=true"
    launch(1).succeeded()
    error = launch(2, *sgd).refused()
    assert 'made with the optimizer "adam"' in error
    assert reset in error
    launch(2, *sgd, reset).succeeded()
    assert saved_tensors(tmp_path).keys() == {"model.centre", "optimizer.centre.momentum_buffer"}
    assert "do not both have momentum_buffer" in launch(3, "optimizer=sgd").refused()
    launch(3, reset).succeeded()  # Though the checkpoint's own run had that key already.
    assert saved_tensors(tmp_path)["optimizer.centre.step"] == 1


def test_a_run_is_replayed_without_its_optimizers_plugin(train, command, tmp_path):
    train(*points(tmp_path, ANY, "optimization.max_update=1")).succeeded()
    assert "points" in command("plan", f"--run-dir={tmp_path}", "--update=1")


def test_the_docs_plugins_train(train, tmp_path, forget_components):
    (code,) = blocks("docs/reference/optimizers.md", "python")
    exec(code, {"dataclass": dataclass, "taskdata": taskdata, "torch": torch, "__name__": __name__})
    keys = "optimizer=rmsprop", "lr_scheduler=linear", "optimization={max_update: 2, lr: 1}"
    train(*points(tmp_path, *keys)).succeeded()
    assert [line["lr"] for line in read_metrics(tmp_path)] == [1, 0.5]
    assert "optimizer.centre.square_avg" in saved_tensors(tmp_path)
