import copy
from dataclasses import dataclass
from pathlib import Path

import pytest
from omegaconf import OmegaConf

import taskdata
from taskdata import TaskdataError
from tests.support.loading import frozen, iterator, make_task


@dataclass
class CountingKeys:
    count: int = 6
    scale: int = 1


@taskdata.register_dataset("counting", dataclass=CountingKeys)
class Counting(list):
    def __init__(self, cfg, split):
        super().__init__(([n * cfg.scale] * (1 + n % 2), split) for n in range(cfg.count))


class Ordinary(list):
    """As torchvision's are: it knows nothing of taskdata."""

    def __init__(self, root: str | Path, train=True, transform=str.upper):
        super().__init__([(transform(root), train)])


class WithSplit(list):
    def __init__(self, split, sizes: list[int] | int = 1):
        super().__init__([(split, sizes)])


class Annotated(list):
    def __init__(self, cfg: CountingKeys, split):
        super().__init__(range(cfg.count))


RUN = """
task:
  _name: generic
  dataset: {_name: counting, count: 4, scale: 10}
  sampler: {_name: frame, step: 2}
  collator: {_name: pad, pad_value: -1}
  batch_size: 4
  splits:
    valid: {dataset: {count: 3}, sampler: sequential, collator: {length: 3}, batch_size: 2}
    test:
    mine: {dataset: counting, sampler: {start: 1}, collator: crop, subset: other}
"""


@pytest.fixture
def cfg(tmp_path):
    (tmp_path / "run.yaml").write_text(RUN)
    return taskdata.load_config(tmp_path / "run.yaml")


def sources(task, split, **arguments):
    task.load_dataset(split)
    return [batch["source"].tolist() for batch in iterator(task, split, **arguments)]


def test_each_split_overrides_only_what_it_names(cfg):
    task = taskdata.setup_task(cfg)
    assert sources(task, "train") == sources(task, "test") == [[[0], [20]]]
    assert sources(task, "valid") == [[[0, -1, -1], [10, 10, -1]], [[20, -1, -1]]]
    assert sources(task, "mine") == [[[10, 10], [30, 30]]]
    assert [task.dataset(split)[0][1] for split in ("test", "mine")] == ["test", "other"]


def test_only_a_splits_own_batch_size_wins_over_the_callers(cfg):
    task = taskdata.setup_task(cfg)
    assert len(sources(task, "mine", max_sentences=1)) == 2
    assert len(sources(task, "valid", max_sentences=1)) == 2


def test_the_config_is_never_changed_and_loads_again_as_saved(cfg, tmp_path):
    before = OmegaConf.to_yaml(cfg)
    task = taskdata.setup_task(cfg)
    own = copy.deepcopy(task.cfg)
    for split in ("mine", "valid", "train"):
        sources(task, split)
    assert (OmegaConf.to_yaml(cfg), task.cfg) == (before, own)
    (tmp_path / "saved.yaml").write_text(before)
    assert taskdata.load_config(tmp_path / "saved.yaml") == cfg


def test_splits_work_in_a_sub_task():
    keys = "{_name: generic, dataset: counting, batch_size: 3, splits: {valid: {collator: pad}}}"
    task = make_task("multimodal_pretraining", f"task.extra.n={keys}", splits=["valid"])
    assert [batch["source"].shape for batch in iterator(task, "valid")] == [(3, 2)] * 2


def test_a_split_of_a_built_in_dataset_can_be_a_folder_of_its_own(corpus):
    shared = f"task.dataset={{_name: image, data: {corpus}/image, input_size: 16}}"
    other = f"task.splits.test.dataset.data={corpus}/image/valid"
    with pytest.raises(TaskdataError, match=r"task\.splits\.test\.subset names another") as caught:
        make_task("generic", shared, other, splits=["test"])
    assert not isinstance(caught.value, FileNotFoundError)
    task = make_task(
        "generic", shared, other, "task.splits.test.subset=train", splits=["test", "valid"]
    )
    assert frozen(list(iterator(task, "test"))) == frozen(list(iterator(task, "valid")))


def test_an_ordinary_class_takes_its_arguments_from_the_config():
    keys = [f"task.dataset={{_name: {__name__}:Ordinary, root: 007}}"]
    task = make_task(
        "generic", *keys, "task.splits.valid.dataset.train=false", splits=["train", "valid"]
    )
    assert (task.dataset("train"), task.dataset("valid")) == ([("007", True)], [("007", False)])
    assert next(iter(iterator(task)))["net_input"]["mode"] == "Ordinary"
    with pytest.raises(FileNotFoundError, match="would be the training data"):
        task.load_dataset("test")


def test_a_class_may_take_the_split_or_an_annotated_config():
    task = make_task(
        "generic", f"task.dataset={{_name: {__name__}:WithSplit, sizes: [1, 2]}}", splits=["x"]
    )
    assert task.dataset("x") == [("x", [1, 2])]
    task = make_task("generic", f"task.dataset={{_name: {__name__}:Annotated, count: 2}}")
    assert task.dataset("train") == [0, 1]


def test_a_split_whose_name_looks_misspelt_is_pointed_out(caplog):
    make_task(
        "generic", "task.dataset=counting", "task.splits.vaild.batch_size=1", splits=["valid"]
    )
    assert 'There is no task.splits.valid, and "vaild" is another split' in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([], "dataset is missing"),
        (["task.splits.valid.dataset=counting"], 'no "train" split'),
        (["task.dataset=counting", "task.collator=stack"], 'no collator "stack"'),
        (["task.dataset=counting", "task.splits.valid.dataset.cont=1"], "valid.dataset.count"),
        (["task.dataset=counting", "task.splits.valid.batch_size=0"], "out of range"),
        (["task.dataset=counting", "task.splits.valid=2"], "task.splits.valid is a group"),
        ([f"task.dataset={__name__}:Ordinary"], "task.dataset.root has no default"),
        ([f"task.dataset={{_name: {__name__}:Ordinary, rot: a}}"], "task.dataset.root"),
    ],
)
def test_a_wrong_config_is_explained(keys, message):
    with pytest.raises(TaskdataError, match=message):
        make_task("generic", *keys)
