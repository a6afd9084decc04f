import json
import shutil

import numpy as np
import pytest

from taskdata import TaskdataError
from tests.support import files
from tests.support.loading import (
    Numbers,
    entries,
    frozen,
    iterator,
    make_task,
    numbers_task,
    task_of,
)

MIX = {"a": {"count": 30, "batch_size": 2}, "b": {"sizes": [3, 4, 5] * 9, "max_tokens": 12}}


def state_after(batches, count):
    loop = iter(batches)
    for _ in range(count):
        next(loop)
    return json.loads(json.dumps(batches.state_dict()))


def test_state_stays_small_and_counts_only_batches_delivered():
    task = task_of(Numbers(1_000_000, None))
    with iterator(task, num_workers=2, data_buffer_size=50) as ahead:
        state = state_after(ahead, 3)
    assert state == state_after(iterator(task, num_workers=0), 3)
    assert len(json.dumps(state)) < 400


def test_restoring_far_into_a_run_reads_only_what_comes_next():
    class Counted(Numbers):
        def load(self, ids):
            loaded.append(ids.tolist())

    loaded = []
    state = state_after(iterator(task_of(Numbers(500, None)), epoch=10**9, num_workers=0), 20)
    batches = iterator(task_of(Counted(500, None)), num_workers=0)
    batches.load_state_dict(state)
    assert (loaded, batches.epoch) == ([], 10**9)
    batch = next(iter(batches))
    assert loaded == [batch["id"].tolist()]


def test_a_state_from_an_epochs_last_batch_starts_the_next_epoch():
    first, second = iterator(numbers_task(MIX)), iterator(numbers_task(MIX))
    second.load_state_dict(state_after(first, len(first)))
    assert (first.epoch, first.end_of_epoch(), second.epoch) == (1, True, 2)
    assert frozen(list(second)) == frozen(list(first))


def test_loading_a_state_discards_what_was_prefetched():
    with iterator(numbers_task(MIX), num_workers=2) as batches:
        start = batches.state_dict()
        expected = frozen(list(batches))
        state_after(batches, 5)
        batches.load_state_dict(start)
        assert frozen(list(batches)) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("task.extra.a.count=31", 'the data of "a" has changed'),
        (f"task.extra.b.sizes={[3, 4, 4] * 9}", 'the data of "b" has changed'),
        ("task.extra.b.max_tokens=20", '"b" had max_tokens=12 and now has 20'),
        ("common.seed=2", "had seed=1 and now has 2"),
        ("task.extra.b.sampler=random", "had sampler=length and now has random"),
    ],
)
def test_a_state_is_refused_for_other_data_by_name(change, message):
    state = state_after(iterator(numbers_task(MIX)), 3)
    with pytest.raises(TaskdataError, match=message):
        iterator(numbers_task(MIX, change)).load_state_dict(state)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.update(version=3), "Upgrade taskdata"),
        (lambda state: state.update(version=2), "damaged"),
        (lambda state: state.update(version=2, round="{"), "damaged"),
        (lambda state: state.update(version=2, round="[]"), "damaged"),
        (lambda state: state.update(version=2, round="[" * 100_000), "damaged"),
        (lambda state: state.clear(), "damaged"),
        (lambda state: state.update(epoch="1"), "damaged"),
        (lambda state: state.update(epoch=3), "damaged"),
        (lambda state: state["subtasks"]["a"].update(batch=99), "damaged"),
        (lambda state: state.update(open_update={"subtask": "z"}), "damaged"),
    ],
)
def test_a_damaged_state_is_refused_and_moves_nothing(damage, message):
    batches = iterator(numbers_task(MIX))
    before, state = state_after(batches, 3), entries(batches)
    damage(state)
    with pytest.raises(TaskdataError, match=message):
        batches.load_state_dict(state)
    assert batches.state_dict() == before


@pytest.mark.parametrize(
    ("name", "rewrite"),
    [
        ("audio", lambda root: files.write_audio(root / "train/00.wav", 4000, seed=9)),
        ("image", lambda root: files.write_image(root / "train/a/00.png", seed=9)),
        ("text", lambda root: files.write_text(root / "train.txt", 72, seed=9)),
    ],
)
def test_moved_files_are_accepted_and_changed_ones_are_not(corpus, tmp_path, name, rewrite):
    def batches_of(root):
        task = make_task("multimodal_pretraining", f"task.{name}.data={root}", "task.batch_size=1")
        return iterator(task, num_workers=0)

    original = batches_of(corpus / name)
    state = state_after(original, 1)
    moved = batches_of(shutil.copytree(corpus / name, tmp_path / "moved"))
    moved.load_state_dict(state)
    assert frozen(list(moved)) == frozen(list(original))
    rewrite(tmp_path / "moved")
    with pytest.raises(TaskdataError, match=f'the data of "{name}" has changed'):
        batches_of(tmp_path / "moved").load_state_dict(state)


def test_the_order_that_stored_states_refer_to_has_not_changed():
    """If this fails, stored positions mean other samples: the state needs a new version."""
    sizes = [100 + number * number for number in range(12)]
    mix = {"a": {"count": 6, "batch_size": 2}, "b": {"sizes": sizes, "max_tokens": 600}}
    batches = list(iterator(numbers_task(mix), epoch=2))
    assert [(batch["subtask"], batch["id"].tolist()) for batch in batches] == [
        ("b", [7, 8, 6]),
        ("a", [0, 5]),
        ("b", [9, 5, 10]),
        ("a", [3, 2]),
        ("b", [2, 0, 1, 4, 3]),
        ("a", [1, 4]),
        ("b", [11]),
    ]
    assert batches[0]["source"][0].tolist() == [0.8674441421379209, 0.27874932307796796]


def test_validation_starts_afresh_after_a_break_but_not_after_a_restore():
    whole = frozen(list(iterator(numbers_task(MIX), "valid")))
    batches = iterator(numbers_task(MIX), "valid", num_workers=2)
    state = state_after(batches, 2)
    assert frozen(list(batches)) == whole
    batches.load_state_dict(state)
    assert frozen(list(batches)) == whole[2:]


def test_numpy_integers_as_arguments_leave_the_state_json():
    numbers = {"num_shards": np.int64(2), "shard_id": np.int64(1), "epoch": np.int64(3)}
    assert (
        state_after(iterator(numbers_task(MIX, "optimization.update_freq=2"), **numbers), 1)[
            "epoch"
        ]
        == 3
    )


def test_a_small_change_anywhere_in_raw_text_is_refused(tmp_path):
    def batches_of(lines):
        (tmp_path / "a.txt").write_text("\n".join(lines))
        return iterator(make_task("masked_lm", f"task.data={tmp_path}/a.txt"))

    lines = ["a b c d e f g h i"] * 100_000
    state = batches_of(lines).state_dict()
    lines[1000] = "b a c d e f g h i"
    with pytest.raises(TaskdataError, match="has changed"):
        batches_of(lines).load_state_dict(state)
