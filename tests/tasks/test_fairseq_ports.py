"""A task and a dataset that are written as fairseq's are."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import taskdata
from taskdata import testing
from tests.support.loading import Numbers, iterator, make_task, task_of

PAD = 1


class Pairs(torch.utils.data.Dataset):
    """Like a translation dataset, it has two sizes for each sample, and sorts each batch."""

    sizes = np.array([[2 + n % 5, 2 + n % 7] for n in range(30)])

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        source, target = (torch.full((size,), 10 + index) for size in self.sizes[index])
        return {"id": index, "source": source, "target": target}

    def num_tokens(self, index):
        return max(self.size(index))

    def size(self, index):
        return tuple(self.sizes[index])

    def collater(self, samples):
        samples = sorted(samples, key=lambda sample: (-len(sample["source"]), -sample["id"]))
        source, target = (
            pad_sequence([sample[key] for sample in samples], True, PAD)
            for key in ("source", "target")
        )
        return {
            "id": torch.LongTensor([sample["id"] for sample in samples]),
            "nsentences": len(samples),
            "ntokens": int(target.ne(PAD).sum()),
            "net_input": {"src_tokens": source, "src_lengths": source.ne(PAD).sum(1)},
            "target": target,
        }


@taskdata.register_task("ported")
class PortedTask(taskdata.Task):
    dataset_class = Pairs

    def load_dataset(self, split, epoch=1, combine=False, **kwargs):
        self.datasets[split] = self.dataset_class()


def with_hooks(base, *names, **members):
    return type(base.__name__, (base,), {**dict.fromkeys(names, lambda *_: 0), **members})


@pytest.mark.parametrize("keys", [(), ("task.echo=2",), ("dataset.worker_type=process",)])
def test_the_collater_joins_what_num_tokens_has_sized(keys):
    task = make_task("ported", "task.max_tokens=24", "dataset.num_workers=1", *keys)
    with iterator(task) as batches:
        epoch = list(batches)
        assert batches.addresses(epoch[0])[0] == f"Pairs[{epoch[0]['target'][0, 0] - 10}]"
    assert {index for batch in epoch for index in batch["id"].tolist()} == set(range(30))
    for batch in epoch:
        source, target, ids = batch["net_input"]["src_tokens"], batch["target"], batch["id"]
        assert max(source.numel(), target.numel()) <= 24
        assert (source[:, 0] - 10).tolist() == ids.tolist()
        assert set(source.unique().tolist()) <= {PAD, *(ids + 10).tolist()}
        assert (batch["nsentences"], batch["ntokens"]) == (len(ids), Pairs.sizes[ids, 1].sum())
    assert any((batch["net_input"]["src_tokens"] == PAD).any() for batch in epoch)


@pytest.mark.slow
def test_the_port_passes_the_conformance_suite():
    testing.check_task("ported", "task.max_tokens=24")


def test_num_tokens_vec_spares_a_call_for_each_sample():
    def fail(*_):
        raise AssertionError("asked singly")

    at_once = with_hooks(Pairs, num_tokens=fail, num_tokens_vec=lambda s, ids: s.sizes[ids].max(1))
    first, second = (taskdata.build_loader(c(), max_tokens=24) for c in (at_once, Pairs))
    assert [b["id"].tolist() for b in first] == [b["id"].tolist() for b in second]


def test_a_collator_in_the_config_wins_over_the_collater():
    batch = next(iter(taskdata.build_loader(Pairs(), 4, collator={"_name": "pad", "length": 9})))
    assert batch["source"].shape == (4, 9)


def test_a_collater_may_not_drop_samples():
    dropping = with_hooks(Pairs, collater=lambda self, samples: Pairs.collater(self, samples[1:]))
    with pytest.raises(taskdata.ConfigError, match="drop no sample"):
        next(iter(taskdata.build_loader(dropping(), 4)))


def test_a_num_tokens_that_fails_is_named():
    with pytest.raises(taskdata.DataError, match=r"Pairs.num_tokens failed: ZeroDivisionError"):
        taskdata.build_loader(with_hooks(Pairs, num_tokens=lambda self, index: 1 // index)())


@pytest.mark.parametrize(
    ("hook", "instead"),
    [
        ("train_step", "forward of a Criterion"),
        ("valid_step", "sample_results"),
        ("begin_epoch", "current_pass"),
        ("build_model", "default_model"),
        ("build_criterion", "register_criterion"),
        ("reduce_metrics", "stats"),
        ("filter_indices_by_size", "max_positions"),
        ("add_args", "dataclass"),
    ],
)
def test_a_tasks_hook_is_refused_with_what_takes_its_place(monkeypatch, hook, instead):
    monkeypatch.setattr(PortedTask, hook, lambda *_: None, raising=False)
    with pytest.raises(AssertionError, match=rf"(?s)PortedTask has hooks.*{hook}: .*{instead}"):
        testing.check_task("ported")
    with pytest.raises(taskdata.ConfigError, match=hook):
        PortedTask(taskdata.TaskConfig())


@pytest.mark.parametrize(
    ("hook", "instead"),
    [
        ("set_epoch", "current_pass"),
        ("ordered_indices", "task.sampler"),
        ("batch_by_size", "max_tokens"),
        ("get_batch_shapes", '"pad"'),
        ("prefetch", "preload"),
        ("size", "other numbers"),
    ],
)
def test_a_datasets_hook_is_refused_with_what_takes_its_place(monkeypatch, hook, instead):
    hooked = with_hooks(Pairs, hook, supports_prefetch=True, num_tokens=lambda self, index: 8)
    monkeypatch.setattr(PortedTask, "dataset_class", hooked)
    with pytest.raises(AssertionError, match=rf"(?s)Pairs has hooks.*\n  {hook}: [^\n]*{instead}"):
        testing.check_task("ported")


def test_a_dataset_that_makes_whole_batches_is_refused_the_hooks_for_samples():
    dataset = with_hooks(Numbers, "collater", "num_tokens")(4, None)
    with pytest.raises(
        taskdata.ConfigError, match=r"(?s)collater: .*transform.*num_tokens: .*sizes"
    ):
        taskdata.build_loader(dataset)


def test_what_only_has_a_hooks_name_is_left_alone():
    def missing(*_):
        raise NotImplementedError

    names = "collater", "num_tokens", "num_tokens_vec", "size", "set_epoch", "ordered_indices"
    base = type("FairseqDataset", (list,), dict.fromkeys(names, missing))
    corpus = with_hooks(list, "prefetch", "size", num_tokens=lambda self: 12, collater=None)
    for dataset in (type("Port", (base,), {})(range(6)), corpus(range(6)), torch.arange(6)):
        (batch,) = taskdata.build_loader(dataset, sampler="sequential")
        assert batch["source"].tolist() == list(range(6))


class Curriculum:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return taskdata.current_pass()


class BatchedCurriculum(Numbers):
    def transform(self, loaded, draw):
        return {"source": np.full(len(loaded), taskdata.current_pass())}


@pytest.mark.parametrize("dataset", [Curriculum(), BatchedCurriculum(6, None)])
@pytest.mark.parametrize("workers", ["thread", pytest.param("process", marks=pytest.mark.slow)])
def test_a_dataset_knows_its_pass_ahead_of_the_loop_and_after_a_resume(dataset, workers):
    def passes(loop):
        return [number for batch in loop for number in batch["source"].unique().tolist()]

    keys = "task={batch_size: 3, ratio: 1.5, echo: 2}", "optimization.update_freq=[3]"
    task = task_of(dataset, *keys, f"dataset={{worker_type: {workers}, num_workers: 1}}")
    with iterator(task) as batches, iterator(task, num_workers=0) as resumed:
        assert passes(batches) == [0, 0, 1] * 2
        resumed.load_state_dict(batches.state_dict())
        assert passes(resumed) == passes(batches) == [1, 2, 2] * 2
    with iterator(task, evaluation=True, num_workers=0) as valid:
        assert passes(valid) == passes(valid) == [0, 0]
    assert taskdata.current_pass() == 0
