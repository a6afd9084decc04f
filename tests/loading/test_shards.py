"""Each rank gets its own samples, however it was launched and whenever its group starts."""

import json
import pickle
import re

import pytest

import taskdata
from tests.support.commands import ROOT, PythonJob
from tests.support.loading import frozen, iterator, make_task

PRELUDE = """
import json, os, sys
import torch, torch.distributed as dist
import taskdata

def loader(**arguments):
    return taskdata.build_loader(list(range(24)), 2, num_workers=0, **arguments)

def ids(batches):
    return [batch["id"].tolist() for batch in batches]

def refusal(action):
    try:
        action()
    except taskdata.ConfigError as error:
        return str(error)

def report(rank, **found):
    sys.stdout.write(f"\\nreport {rank} {json.dumps(found)}\\n")
    sys.stdout.flush()

def join(rank, size):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=size)
"""
LAUNCHERS = {
    "srun": {"SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "2", "SLURM_PROCID": "{}"},
    "Open MPI": {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "{}", "SLURM_PROCID": "0"},
    "MPICH": {"PMI_SIZE": "2", "PMI_RANK": "{}"},
}


def loader(**arguments):
    return taskdata.build_loader(list(range(24)), 2, num_workers=0, **arguments)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def share(rank, size, **arguments):
    return ids(loader(num_shards=size, shard_id=rank, **arguments))


def start(folder, code, name="job", **options):
    (script := folder / f"{name}.py").write_text(
        f"{PRELUDE}\nsys.path.append({str(ROOT)!r})\n{code}"
    )
    return PythonJob([script, folder / "store"], cwd=folder, **options)


def reports(*jobs):
    output = "".join(job.finish().succeeded() for job in jobs)
    lines = sorted(re.findall(r"^report (\d+) (.*)$", output, re.M))
    return [json.loads(found) for _, found in lines]


def variables(launcher, rank):
    return {name: value.format(rank) for name, value in LAUNCHERS[launcher].items()}


@pytest.mark.slow
def test_under_spawn_an_iterator_follows_a_group_that_starts_later(tmp_path):
    code = """
def work(rank, given):
    plain, resumed, sought, peeked = loader(), loader(update_freq=2), loader(), loader()
    valid, whole = loader(evaluation=True), loader(num_shards=1)
    later = loader(epoch=2, updates_per_epoch=2)
    saver = loader(update_freq=2, num_shards=2, shard_id=rank)
    next(iter(saver))
    resumed.load_state_dict(saver.state_dict())  # In the middle of an update of two ranks.
    sought.seek(2)
    length, loop, begun = len(plain), iter(plain), iter(peeked)
    next(begun), next(iter(valid))
    join(rank, 2)
    refusals = [refusal(lambda: next(begun)), refusal(lambda: ids(peeked))]
    peeked.seek(0)
    with taskdata.ResultDump("results", valid) as dump:
        for batch in valid:
            dump.add(batch, {"value": batch["source"]})
    own = dict(resumed=resumed, sought=sought, peeked=peeked, valid=valid, whole=whole, later=later)
    lengths = [length, len(loop), len(valid)]
    found = {name: ids(batches) for name, batches in {**own, "given": given}.items()}
    report(rank, plain=ids(loop), lengths=lengths, refusals=refusals, **found)
    dist.barrier()
    dist.destroy_process_group()
    assert len(plain) == 6

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, [loader()], nprocs=2)
"""
    job = start(tmp_path, code)
    ranks = reports(job)
    assert len(ranks) == 2
    taskdata.merge_results(tmp_path / "results")  # It refuses a sample that is missing or doubled.
    assert job.output.count("len(batches) was 12 before the ranks were known, and is 6") == 1
    for rank, found in enumerate(ranks):
        assert all("ranks have had the same samples" in text for text in found.pop("refusals"))
        assert found == {
            "lengths": [12, 6, 6],
            "plain": share(rank, 2),
            "given": share(rank, 2),
            "peeked": share(rank, 2),
            "resumed": share(rank, 2, update_freq=2)[1:],
            "sought": share(rank, 2)[2:],
            "later": share(rank, 2)[2:4],
            "valid": share(rank, 2, evaluation=True),
            "whole": share(0, 1),
        }


@pytest.mark.parametrize("keys", [(), ("task.mix.temperature=1", "task.image.preload=true")])
def test_a_pickled_iterator_goes_on_with_the_same_batches(corpus, keys):
    data = [f"task.{name}.data={corpus / name}" for name in ("audio", "image", "text")]
    task = make_task("multimodal_pretraining", *data, "task.batch_size=4", *keys)
    with iterator(task, num_workers=1) as batches:
        next(iter(batches))
        with pickle.loads(pickle.dumps(batches)) as copied:
            assert copied.state_dict() == batches.state_dict()
            assert frozen(list(copied)) == frozen(list(batches))
            plain = (frozen(next(own.next_epoch_itr(shuffle=False))) for own in (copied, batches))
            assert next(plain) == next(plain)


def test_a_pickled_task_keeps_its_sizes_and_what_it_holds_out(corpus):
    data = [f"task.{name}.data={corpus / name}/train" for name in ("audio", "image")]
    data.append(f"task.text.data={corpus}/text")
    held = [f"task.{name}.valid_fraction=0.3" for name in ("audio", "image")]
    task = make_task("multimodal_pretraining", *data, *held)
    copied = pickle.loads(pickle.dumps(task))
    assert frozen(list(iterator(copied))) == frozen(list(iterator(task)))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_under_lightnings_own_launch_ranks_share_training_and_validation(tmp_path, strategy):
    code = f"""
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), dict(train=[], valid=[])

    def training_step(self, batch):
        self.seen["train"] += ids([batch])
        return self.weight * batch["source"].sum()

    def validation_step(self, batch):
        self.seen["valid"] += ids([batch])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_train_end(self):
        report(self.global_rank, **self.seen)

if __name__ == "__main__":
    lightning.Trainer(
        accelerator="cpu", devices=2, strategy="{strategy}", max_epochs=2, num_sanity_val_steps=1,
        logger=False, enable_progress_bar=False, enable_checkpointing=False,
    ).fit(Model(), loader(), loader(evaluation=True))
"""
    valid = [share(rank, 2, evaluation=True) for rank in range(2)]
    assert reports(start(tmp_path, code, env={"MASTER_ADDR": "127.0.0.1"})) == [
        {"train": share(rank, 2) + share(rank, 2, epoch=2), "valid": own[:1] + own * 2}
        for rank, own in enumerate(valid)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launchers_tasks_share_the_data_once_their_group_starts(tmp_path, launcher):
    code = """
batches = loader()
length, early = len(batches), refusal(lambda: next(iter(batches)))
join(rank := int(os.environ["TASK"]), 2)
report(rank, length=length, early=early, ids=ids(batches))
dist.barrier()
"""
    envs = [{**variables(launcher, rank), "TASK": str(rank)} for rank in range(2)]
    ranks = reports(*(start(tmp_path, code, f"task{n}", env=env) for n, env in enumerate(envs)))
    assert [(own["length"], own["ids"]) for own in ranks] == [(6, share(0, 2)), (6, share(1, 2))]
    assert all("Start the group before reading a batch" in own["early"] for own in ranks)


def test_the_tasks_of_a_sweep_each_get_all_the_data_by_saying_so(monkeypatch):
    whole = share(0, 1)
    for name, value in variables("srun", 1).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(taskdata.ConfigError, match="num_shards=1 gives a process all"):
        ids(loader())
    assert ids(loader(num_shards=1)) == whole


@pytest.mark.parametrize(
    ("env", "rank", "size"),
    [
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, 0, 1),  # A batch script, without srun.
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}, 0, 1),
        ({**variables("srun", 1), "WORLD_SIZE": "4", "RANK": "3"}, 3, 4),  # srun torchrun
    ],
)
def test_slurms_variables_count_only_where_srun_started_the_ranks(monkeypatch, env, rank, size):
    early = loader()
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert ids(loader()) == ids(early) == share(rank, size)


def test_peers_in_a_mesh_get_the_same_batches(tmp_path):
    code = """
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from tests.support.loading import iterator, task_of

def mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))

dist.init_process_group("gloo")
usual, turned, hybrid = mesh(dp=2, tp=2), mesh(cp=2, dp=2), mesh(dp_replicate=2, dp_shard=2, tp=1)
odd, unnamed, pair = mesh(dp=2, rows=2), init_device_mesh("cpu", (2, 2)), DeviceMesh("cpu", [3, 1])
taken = dict(part=usual["dp"], whole=usual, turned=turned, hybrid=hybrid, odd=odd["rows"])
refused = [usual["tp"], odd, unnamed, mesh(dp_shard_cp=4)]
task = task_of(list(range(24)), "task.batch_size=2")
report(
    dist.get_rank(),
    **{name: ids(loader(mesh=own)) for name, own in taken.items()},
    valid=ids(loader(mesh=usual["dp"]).next_epoch_itr(shuffle=False)),
    task=[ids(iterator(task, mesh=usual["dp"])), ids(iterator(task, num_shards=2, shard_id=1))],
    refusals=[refusal(lambda: loader(mesh=own)) for own in refused],
    outside=refusal(lambda: loader(mesh=pair)),
    both=refusal(lambda: loader(mesh=usual["dp"], num_shards=1)),
)
dist.barrier()
"""
    ranks = reports(start(tmp_path, code, ranks=4))
    assert len(ranks) == 4
    for rank, found in enumerate(ranks):
        assert found["part"] == found["whole"] == share(rank // 2, 2)
        assert found["turned"] == found["odd"] == share(rank % 2, 2)
        assert found["hybrid"] == share(rank, 4)
        assert found["valid"] == share(rank // 2, 2, evaluation=True)
        assert (found["task"][0] == found["task"][1]) == (rank >= 2)
        assert all("which are data-parallel" in text for text in found["refusals"])
        assert ("not in the mesh" in (found["outside"] or "")) == (rank in (0, 2))
        assert "not both" in found["both"]


def test_what_is_no_mesh_is_refused():
    with pytest.raises(taskdata.ConfigError, match="mesh is a str"):
        loader(mesh="dp")


@pytest.mark.slow
def test_a_dataloaders_workers_cannot_repeat_batches(tmp_path):
    code = """
import pickle

class Wrapped(torch.utils.data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())

def read(workers, make):
    options = dict(num_workers=workers, multiprocessing_context="fork" if workers else None)
    return ids(torch.utils.data.DataLoader(Wrapped(make), None, **options))

def own_share():
    return loader(num_shards=2, shard_id=torch.utils.data.get_worker_info().id)

outside = loader(num_shards=1)
packed = pickle.dumps(outside)  # As a spawned worker gets it.
ways = [(1, lambda: outside), (2, lambda: outside), (2, lambda: pickle.loads(packed)), (2, loader)]
refusals = [refusal(lambda: read(*way)) for way in ways]
report(0, refusals=refusals, fine=[read(0, lambda: outside), read(1, loader), read(2, own_share)])
"""
    (found,) = reports(start(tmp_path, code))
    assert found["fine"] == [share(0, 1)] * 3
    assert all("Set its num_workers to 0" in text for text in found["refusals"])
