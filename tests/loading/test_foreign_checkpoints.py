"""The state under torch.distributed.checkpoint, torchdata and torchtitan."""

import itertools
import json
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import taskdata
from tests.support.commands import ROOT, PythonJob
from tests.support.loading import entries, frozen, iterator, numbers_task

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:.*set_vital.* is deprecated"
)
A, B, C = {"count": 7, "echo": 3}, {"sizes": [3, 4, 5] * 3}, {"count": 5}
KEYS = "task.batch_size=2", "optimization.update_freq=[2]"


def batches_of(subtasks, *keys, **arguments):
    return iterator(numbers_task(subtasks, *KEYS, *keys), **arguments)


def take(batches, count):
    stream = batches.endless() if hasattr(batches, "endless") else batches
    return frozen(list(itertools.islice(stream, count)))


def stream_of(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


@pytest.mark.slow
@pytest.mark.parametrize("form", [lambda batches: batches, entries], ids=["now", "0.1.0"])
@pytest.mark.parametrize("keys", [(), ("task.mix.weights={a: 2, b: 1}",)], ids=["ratios", "shares"])
def test_dcp_resumes_exactly_after_every_batch(tmp_path, keys, form):
    task = numbers_task({"a": A, "b": B}, *KEYS, *keys)
    expected, batches = take(iterator(task), 32), iterator(task)
    for done in range(24):
        dcp.save({"data": form(batches)}, checkpoint_id=tmp_path / str(done))
        take(resumed := iterator(task), done % 3)  # The keys that it asks for must not matter.
        dcp.load({"data": resumed}, checkpoint_id=tmp_path / str(done))
        assert resumed.state_dict() == batches.state_dict()
        assert take(resumed, 8) == expected[done : done + 8]
        take(batches, 1)


@pytest.mark.parametrize("form", [lambda batches: batches, entries], ids=["now", "0.1.0"])
@pytest.mark.parametrize("done", [3, 8])
def test_dcp_resumes_as_a_plain_state_does_when_subtasks_come_and_go(tmp_path, done, form):
    mixes = [{"a": A, "b": B, "c": C}, {"b": B, "c": C}, {"a": A, "c": C}]
    plain, batches = batches_of({"a": A, "b": B}), batches_of({"a": A, "b": B})
    for number, mix in enumerate(mixes):
        assert take(batches, done) == take(plain, done)
        dcp.save({"data": form(batches)}, checkpoint_id=tmp_path / str(number))
        state, plain, batches = plain.state_dict(), batches_of(mix), batches_of(mix)
        plain.load_state_dict(state)
        dcp.load({"data": batches}, checkpoint_id=tmp_path / str(number))
        assert batches.state_dict() == plain.state_dict()
    assert entries(batches)["dropped"].keys() == {"b"}
    assert take(batches, 12) == take(plain, 12)


@pytest.mark.parametrize("form", [lambda batches: batches, entries], ids=["now", "0.1.0"])
def test_dcp_does_not_hide_that_the_data_or_its_batching_has_changed(tmp_path, form):
    dcp.save({"data": form(batches_of({"a": A}))}, checkpoint_id=tmp_path)
    for change, message in (({"count": 8}, "has changed"), ({"echo": 1}, "had echo=3")):
        with pytest.raises(taskdata.TaskdataError, match=message):
            dcp.load({"data": batches_of({"a": {**A, **change}})}, checkpoint_id=tmp_path)


class App:
    """As torch's tutorials hold all that a run saves."""

    def __init__(self, **parts):
        self.parts = parts

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


def test_states_of_0_1_0_are_told_apart_inside_a_larger_checkpoint(tmp_path):
    def parts():
        loaders = {"one": batches_of({"a": A}), "two": batches_of({"b": B})}
        return {**loaders, "model": torch.nn.Linear(2, 2)}

    saved, loaded = parts(), parts()
    take(saved["one"], 1), take(saved["two"], 1)
    state = {name: entries(saved[name]) for name in ("one", "two")}
    dcp.save({"app": {**state, "model": saved["model"].state_dict()}}, checkpoint_id=tmp_path)
    dcp.load({"app": App(**loaded)}, checkpoint_id=tmp_path)
    assert torch.equal(loaded["model"].weight, saved["model"].weight)
    for name in ("one", "two"):
        assert take(loaded[name], 9) == take(saved[name], 9)


def test_a_state_of_0_1_0_that_was_read_into_a_dict_says_how_to_get_it_whole(tmp_path):
    take(batches := batches_of({"a": A}), 3)
    dcp.save({"data": entries(batches)}, checkpoint_id=tmp_path / "old")
    state = {"data": (resumed := batches_of({"a": A})).state_dict()}
    dcp.load(state, checkpoint_id=tmp_path / "old")
    with pytest.raises(taskdata.TaskdataError, match=r"iterator itself.*dcp_to_torch_save"):
        resumed.load_state_dict(state["data"])
    dcp_to_torch_save(tmp_path / "old", tmp_path / "whole.pt")
    resumed.load_state_dict(torch.load(tmp_path / "whole.pt", weights_only=True)["data"])
    assert take(resumed, 9) == take(batches, 9)


class Epochs(torch.utils.data.IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)

    def state_dict(self):
        return self.batches.state_dict()

    def load_state_dict(self, state):
        self.batches.load_state_dict(state)


class Titan(Epochs):
    """torchtitan asks for one endless loop, and keeps each data-parallel rank's state apart."""

    def __iter__(self):
        return self.batches.endless()

    def state_dict(self):
        return {"dp_rank_0": pickle.dumps(self.batches.state_dict())}

    def load_state_dict(self, state):
        self.batches.load_state_dict(pickle.loads(state["dp_rank_0"]))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda batches: StatefulDataLoader(Epochs(batches), batch_size=None),
        Titan,
    ],
    ids=["StatefulDataLoader", "torchtitan"],
)
def test_a_wrapping_loader_resumes_exactly_through_dcp_after_every_batch(tmp_path, wrap):
    task = numbers_task({"a": A, "b": B}, *KEYS)
    expected, length = take(iterator(task), 44), len(iterator(task))
    stream = stream_of(loader := wrap(iterator(task)))
    for done in range(length + 3):
        dcp.save({"data": loader}, checkpoint_id=tmp_path / str(done))
        dcp.load({"data": (resumed := wrap(iterator(task)))}, checkpoint_id=tmp_path / str(done))
        assert take(stream_of(resumed), 20) == expected[done : done + 20]
        assert take(stream, 1) == [expected[done]]


def test_a_stateful_dataloader_saved_after_its_loop_goes_on_with_the_next_epoch():
    task = numbers_task({"a": A, "b": B}, *KEYS)
    loader, resumed = (StatefulDataLoader(Epochs(iterator(task)), None) for _ in range(2))
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert frozen(list(resumed)) == frozen(list(iterator(task, epoch=2)))


def test_torchdatas_nodes_take_the_iterator_as_it_is():
    task = numbers_task({"a": A, "b": B}, *KEYS)
    expected, length = take(iterator(task), 44), len(iterator(task))
    stream = stream_of(loader := nodes.Loader(nodes.IterableWrapper(iterator(task))))
    for done in range(length + 3):
        resumed = nodes.Loader(nodes.IterableWrapper(iterator(task)))
        resumed.load_state_dict(loader.state_dict())
        assert take(stream_of(resumed), 20) == expected[done : done + 20]
        assert take(stream, 1) == [expected[done]]


@pytest.mark.parametrize("begin", [iter, lambda batches: batches.endless()])
def test_a_loop_that_was_taken_before_the_state_was_loaded_starts_there(begin):
    batches, resumed = batches_of({"a": A}), batches_of({"a": A})
    take(batches, len(batches) + 3)
    loop = begin(resumed)
    resumed.load_state_dict(json.loads(json.dumps(batches.state_dict())))
    assert take(loop, 5) == take(batches, 5)


@pytest.mark.slow
def test_a_mesh_saves_in_the_background_and_resumes_on_other_ranks(tmp_path):
    code = f"""
import sys; sys.path.append({str(ROOT)!r})
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from tests.support.loading import iterator, numbers_task

dist.init_process_group("gloo")
mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
task = numbers_task({{"a": {A}, "b": {B}}}, *{KEYS})
loop = (batches := iterator(task, mesh=mesh["dp"])).endless()
for _ in range(5):
    next(loop)
saving = dcp.async_save({{"dataloader": batches}}, checkpoint_id=sys.argv[1])
ahead = next(loop)
saving.result()
dcp.load({{"dataloader": batches}}, checkpoint_id=sys.argv[1])
assert torch.equal(next(loop)["source"], ahead["source"])
dist.barrier()
"""
    PythonJob(["-c", code, tmp_path], 4).finish().succeeded()
    take(saver := batches_of({"a": A, "b": B}, num_shards=2, shard_id=0), 5)
    plain, resumed = batches_of({"a": A, "b": B}), batches_of({"a": A, "b": B})
    plain.load_state_dict(saver.state_dict())
    dcp.load({"dataloader": resumed}, checkpoint_id=tmp_path)
    assert take(resumed, 20) == take(plain, 20)
