"""The built-in models' loss for each sample."""

import pytest
import torch

import taskdata
from taskdata.registry import MODELS

DRAWN = "task.precompute_mask_config={}"


@pytest.mark.parametrize(
    ("task_name", "mode", "keys"),
    [
        ("masked_lm", "text", ["task={tokens_per_sample: 24, sample_break_mode: eos}"]),
        ("audio_pretraining", "audio", [DRAWN, "task.enable_padding=true"]),
        ("mae_image_pretraining", "image", [DRAWN, "task.input_size=64"]),
    ],
)
@torch.no_grad()
def test_the_parts_add_up_and_each_follows_its_own_sample(corpus, task_name, mode, keys):
    small = "model={embed_dim: 16, depth: 2, num_heads: 2}"
    cfg = taskdata.load_config(
        None, [f"task._name={task_name}", f"task.data={corpus / mode}", small, *keys]
    )
    task = taskdata.setup_task(cfg)
    task.load_dataset("valid")
    cls = MODELS.buildable(cfg.model._name)
    model = cls(cls.config_for(task.context.model, task)).eval()
    with task.get_batch_iterator(task.dataset("valid"), num_workers=0) as batches:
        net_input = next(iter(batches))["net_input"]

    def loss_of(source):
        torch.manual_seed(0)
        return model(**{**net_input, "source": source})

    loss, source = loss_of(net_input["source"]), net_input["source"].clone()
    assert loss.by_sample["total"].sum() == pytest.approx(float(loss.total), rel=1e-5)
    assert loss.by_sample["count"].sum() == loss.count
    source[-2] = source[-1]
    moved = ~torch.isclose(loss_of(source).by_sample["total"], loss.by_sample["total"], rtol=1e-7)
    assert moved.nonzero().tolist() == [[len(source) - 2]]
