import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from taskdata import TaskdataError, load_config
from taskdata.training.optimizer import Optimizer, schedules_for


def configured(*keys):
    return OmegaConf.to_object(load_config(None, ["task._name=masked_lm", *keys]))


def layers():
    torch.manual_seed(0)
    return nn.ModuleDict({"body": nn.Linear(3, 3), "head": nn.Linear(3, 3)})


def pull(model, update):
    for weight in model.parameters():
        weight.grad = torch.full_like(weight, 0.1 * update**2)


@pytest.mark.parametrize("decay_vectors", [False, True])
def test_each_group_steps_with_its_own_settings_and_inherits_the_rest(decay_vectors):
    cfg = configured(
        "optimization={lr: [0.1], max_update: 10}",
        f"optimizer={{adam_eps: 0.01, weight_decay: 0.5, decay_vectors: {decay_vectors}}}",
        "optimizer.groups.top={weights: [head.*], lr: 0.4, adam_betas: [0.5, 0.6]}",
        "optimizer.groups.top={weight_decay: 0.2, warmup_updates: 4}",
        "lr_scheduler={warmup_updates: 2, warmup_init_lr: 0.02}",
    )
    ours, plain = layers(), layers()
    optimizer, schedules = (
        Optimizer(ours, cfg.optimizer, torch.device("cpu")),
        schedules_for(cfg, 10),
    )
    rates = {"body": [0.02, 0.06, 0.1], "head": [0.02, 0.115, 0.21]}
    groups = []
    for name, weight in plain.named_parameters():
        layer, _, kind = name.partition(".")
        betas, decay = ((0.9, 0.98), 0.5) if layer == "body" else ((0.5, 0.6), 0.2)
        decay *= kind == "weight" or decay_vectors
        groups.append({"params": [weight], "betas": betas, "weight_decay": decay, "layer": layer})
    adam = torch.optim.AdamW(groups, eps=0.01)
    for update in (1, 2, 3):
        pull(ours, update)
        optimizer.step([schedule(update) for schedule in schedules], 1.0)
        pull(plain, update)
        for group in adam.param_groups:
            group["lr"] = rates[group["layer"]][update - 1]
        adam.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("{a: {lr: 1}}", "groups.a: weights is empty"),
        ("{a: {weights: [haed.*]}}", r'"haed.\*" matches no .* like body.weight'),
        ("{a: {weights: ['*']}, b: {weights: [head.*]}}", "groups.b.weights.*taken already"),
    ],
)
def test_a_group_without_weights_is_refused(groups, message):
    with pytest.raises(TaskdataError, match=message):
        Optimizer(layers(), configured(f"optimizer.groups={groups}").optimizer, torch.device("cpu"))
