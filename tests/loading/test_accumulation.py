import pytest
import torch

from taskdata import TaskdataError
from tests.support.loading import Numbers, iterator, task_of


def step_after(batch_numbers, update_freq):
    """Runs an epoch of 24 batches, and returns how often the optimizer stepped."""
    batches = iterator(task_of(Numbers(24 * 16, None), f"optimization.update_freq={update_freq}"))
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.ones(1)
    optimizer = torch.optim.SGD([weight], lr=1)
    batches.check_accumulation(optimizer)
    for number, _ in enumerate(batches, 1):
        if number in batch_numbers:
            optimizer.step()
    return -weight.item()


def test_a_step_at_each_updates_end_passes_and_so_does_a_skipped_one():
    assert step_after(range(2, 25, 2), update_freq=2) == 12
    assert step_after([6, 8, 12, 14, 16], update_freq=2) == 5


@pytest.mark.parametrize(
    ("accumulation", "message"),
    [(1, "in the middle of"), (3, "in the middle of"), (4, "only once in 2 updates")],
)
def test_any_other_accumulation_is_refused(accumulation, message):
    with pytest.raises(TaskdataError, match=rf"{message}.*update_freq \(2\)"):
        step_after(range(accumulation, 25, accumulation), update_freq=2)
