"""The main job on the oldest libraries that setup.cfg allows. Only `make floors` runs this."""

import pytest

from tests.support.commands import SHARDED, read_metrics, run_training
from tests.test_end_to_end import assert_every_loss_fell, main_job

# The libraries are the point, so the same files are cut into small batches.
SMALL = (
    "task.audio={max_sample_size: 32000, max_tokens: 64000}",
    "task.image={input_size: 64, batch_size: 4}",
    "task.text={tokens_per_sample: 64, batch_size: 8}",
    "task={audio_ratio: 1, image_ratio: 1, text_ratio: 0.2}",
    "optimization.lr=0.002",
)


def test_the_main_job_learns_under_ddp_and_has_the_same_losses_under_fsdp(test_data, tmp_path):
    def losses(name, updates, *keys):
        keys = *SMALL, *keys, f"optimization.max_update={updates}"
        run_training([*main_job(test_data, tmp_path / name), *keys], ranks=2).succeeded()
        return [line["loss"] for line in read_metrics(tmp_path / name) if line["update"] <= 20]

    assert losses("fsdp", 20, SHARDED) == pytest.approx(losses("ddp", 40), rel=1e-4)
    assert_every_loss_fell(tmp_path / "ddp")
