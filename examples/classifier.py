"""The config, model and loss that the example loops share."""

import sys

import torch
from torch import nn

import taskdata


def load_config():
    defaults = ["task._name=mae_image_pretraining", "task.input_size=32"]
    return taskdata.load_config(None, [*defaults, "optimization.max_update=20", *sys.argv[1:]])


def build_classifier(task):
    torch.manual_seed(0)
    classes = len(task.dataset("train").classes)
    return nn.Sequential(nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(3 * 8 * 8, classes))


def summed_loss(model, batch, rank):
    """The loss and the number of samples that count. A filler runs, but with weight zero."""
    logits = model(batch["net_input"]["source"])
    loss = nn.functional.cross_entropy(logits, batch["target"], reduction="sum")
    if batch["filler"]:
        return 0 * loss, 0
    show(batch["id"], rank)
    return loss, batch["nsentences"]


def show(ids, rank):
    sys.stdout.write(f"rank {rank} trains on {ids.tolist()}\n")
    sys.stdout.flush()
