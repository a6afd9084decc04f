"""Dumping, merging and scoring in one's own loop."""

import functools
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

import taskdata
from taskdata.evaluation import merge

COUNT = 23


class Numbers:
    sizes = 1 + np.arange(COUNT) * 7 % 5  # So batches are not in the data's order.
    classes = ("zero", "one", "two")

    def __init__(self, broken=()):
        self.broken = broken

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        if index in self.broken:
            raise OSError("unreadable")
        return {"source": np.ones(self.sizes[index]), "target": index % 3}


def usual(batch):
    ids = batch["id"]
    features = torch.nn.functional.one_hot(ids % 3, 3) + ids[:, None] / 1000
    return {"loss": ids / 2, "count": ids % 4, "features": features}


@functools.cache
def skipping_task():
    keys = "task._name=audio_pretraining", "dataset={num_workers: 0, on_error: skip}"
    return taskdata.setup_task(taskdata.load_config(None, keys))


def batches_of(ranks=1, rank=0, broken=(), evaluation=True):
    return skipping_task().get_batch_iterator(
        Numbers(broken), max_sentences=4, num_shards=ranks, shard_id=rank, evaluation=evaluation
    )


def dump(folder, ranks=1, results=usual, only=None, about=None, times=1, broken=()):
    for rank in range(ranks) if only is None else only:
        batches = batches_of(ranks, rank, broken)
        with taskdata.ResultDump(folder, batches, about) as own:
            for batch in list(batches) * times:
                own.add(batch, results(batch))
    return folder


def merged(folder, *arguments, **options):
    taskdata.merge_results(dump(folder, *arguments, **options))
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def published(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize("ranks", [8, 4, 1])
def test_each_sample_is_there_once_in_order_after_a_launch_with_more_ranks(
    tmp_path, ranks, monkeypatch
):
    monkeypatch.setattr(merge, "_CHUNK_BYTES", 200)
    dump(tmp_path, 9, lambda batch: {"loss": -batch["id"]})
    lines, ids = merged(tmp_path, ranks), np.arange(COUNT)
    name = "audio_pretraining"
    assert lines == [
        {"subtask": name, "id": n, "address": f"Numbers[{n}]", "label": n % 3}
        | {"loss": n / 2, "count": n % 4}
        for n in range(COUNT)
    ]
    features = np.load(tmp_path / f"features.{name}.npy")
    np.testing.assert_allclose(features, np.eye(3)[ids % 3] + ids[:, None] / 1000, rtol=1e-6)
    expected = {name: {"loss": np.average(ids / 2, weights=ids % 4), "samples": COUNT}}
    assert taskdata.evaluate_results(tmp_path) == expected
    assert json.loads((tmp_path / "metrics.json").read_text())["subtasks"] == expected


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(b""), "is torn"),
        (lambda path: path.write_bytes(path.read_bytes()[:-70]), "is torn"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"loss", b"lots")), "is torn"),
        (lambda path: dump(path.parents[1], 4, only=[1]), "is left from another"),
        (lambda path: dump(path.parents[1], 3, only=[1], about={"n": 2}), "is left from another"),
        (lambda path: path.write_text('{"version": 2}\n'), "has format version 2"),
    ],
)
def test_a_bad_rank_file_is_named_and_the_earlier_results_stay(tmp_path, damage, message):
    merged(tmp_path, 3)
    taskdata.evaluate_results(tmp_path)
    before = published(tmp_path)
    damage(tmp_path / "ranks/00001.dump")
    with pytest.raises(taskdata.TaskdataError, match=f"ranks/00001.dump {message}"):
        taskdata.merge_results(tmp_path)
    assert published(tmp_path) == before


@pytest.mark.parametrize(("times", "message"), [(2, "dumped twice"), (0, "hold 0 of the 23")])
def test_a_merge_that_fails_half_way_publishes_nothing(tmp_path, times, message):
    merged(tmp_path)
    before = published(tmp_path)
    with pytest.raises(taskdata.TaskdataError, match=message):
        merged(tmp_path, times=times)
    assert published(tmp_path) == before


def test_a_loop_that_is_broken_off_gives_no_results(tmp_path):
    merged(tmp_path)
    with pytest.raises(ZeroDivisionError):
        dump(tmp_path, results=lambda batch: 1 / 0)
    assert list((tmp_path / "ranks").iterdir()) == []
    with taskdata.ResultDump(tmp_path, batches := batches_of()) as own:
        own.add(next(iter(batches)), {})
    with pytest.raises(taskdata.TaskdataError, match="hold 4 of the 23"):
        taskdata.merge_results(tmp_path)


def test_figures_and_features_do_not_outlive_their_results(tmp_path):
    merged(tmp_path)
    taskdata.evaluate_results(tmp_path)
    taskdata.merge_results(tmp_path)
    assert "metrics.json" in published(tmp_path)
    merged(tmp_path, results=lambda batch: {})
    assert published(tmp_path).keys() == {"results.jsonl", "contents.json"}


def test_skipped_samples_are_counted(tmp_path):
    lines = merged(tmp_path, 4, broken=(3, 11))
    assert set(range(COUNT)) - {line["id"] for line in lines} == {3, 11}
    (figures,) = taskdata.evaluate_results(tmp_path).values()
    assert (figures["samples"], figures["skipped_samples"]) == (21, 2)


def test_training_batches_are_refused(tmp_path):
    with pytest.raises(taskdata.ConfigError, match="evaluation=True"):
        taskdata.ResultDump(tmp_path, batches_of(evaluation=False))


def test_tensors_of_any_dtype_and_nesting_become_plain_values(tmp_path):
    def results(batch):
        ones = torch.ones(len(batch["id"]), 2, requires_grad=True)
        return {
            "deep": {"half": ones.bfloat16() / 2, "in": {"eighth": ones.to(torch.float8_e4m3fn)}},
            "ragged": [(row.bool(), np.int8(3), {1: row[0] / 0}) for row in ones],
            "complex": torch.full((len(ones),), 1 + 2j),
            "features": ones.bfloat16(),
        }

    line = merged(tmp_path, results=results)[0]
    assert line["deep"] == {"half": [0.5, 0.5], "in": {"eighth": [1, 1]}}
    assert line["ragged"] == [[True, True], 3, {"1": None}]
    assert line["complex"] == [1, 2]


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ({"loss": torch.tensor(1.0)}, '"loss": it has one value for 4 samples'),
        ({"x": [object()] * 4}, '"x": a object has no plain form'),
        ({"id": [1] * 4}, '"id" of results is the dump\'s own'),
        ({"features": torch.ones(4, 2, 3)}, "one vector"),
    ],
)
def test_results_that_are_not_by_sample_are_refused(tmp_path, results, message):
    with pytest.raises(taskdata.ConfigError, match=message):
        dump(tmp_path, results=lambda batch: results)


def test_one_loss_that_is_not_finite_shows_in_the_mean(tmp_path):
    merged(tmp_path, results=lambda batch: {"loss": 1 / batch["id"]})
    (figures,) = taskdata.evaluate_results(tmp_path).values()
    assert np.isnan(figures["loss"])
    assert '"loss": null' in (tmp_path / "metrics.json").read_text()


def test_accuracy_counts_the_place_of_the_right_class(tmp_path):
    # Class zero is first, class one ties with it and so is second, and class two is sixth.
    logits = torch.tensor([9.0, 9, 1, 2, 3, 4, 0])
    merged(tmp_path, 2, lambda batch: {"logits": logits.expand(len(batch["id"]), -1)})
    (figures,) = taskdata.evaluate_results(tmp_path, "accuracy").values()
    assert (figures["top1"], figures["top5"]) == (8 / 23, 16 / 23)
    assert figures["per_class"] == {"zero": 1, "one": 0, "two": 0}
    assert figures["mean_per_class"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("evaluator", [{"_name": "knn", "k": 3}, "linear_probe"])
@pytest.mark.parametrize(
    ("taught", "per_class"),
    [([0, 1, 2], [1, 1, 1]), ([1, 0, 2], [0, 0, 1]), ([0, 1, 1], [1, 1, 0])],
)
def test_a_probe_predicts_what_the_fit_split_taught_it(tmp_path, evaluator, taught, per_class):
    merged(tmp_path)
    merged(tmp_path / "fit", 2, lambda b: {**usual(b), "label": torch.tensor(taught)[b["id"] % 3]})
    (figures,) = taskdata.evaluate_results(tmp_path, evaluator).values()
    assert figures["per_class"] == dict(zip(Numbers.classes, per_class, strict=True))
    assert figures["top1"] == np.dot(per_class, [8, 8, 7]) / 23


@pytest.mark.parametrize(
    ("evaluator", "fit", "message"),
    [
        ("accuracy", None, "needs each sample's logits"),
        ({"_name": "knn", "fit_split": ""}, None, "fit_split is empty"),
        ("knn", None, 'fitted on the split "train", whose results are not in'),
        ("knn", {"results": lambda batch: {}}, '"train": .* needs each sample\'s features'),
        ("knn", {"about": {"update": 1}}, "from another evaluation"),
        ("knn", {"results": lambda b: {"features": 1 / b["id"][:, None]}}, r"finite.*Numbers\[0\]"),
        ("knn", {"results": lambda b: {**usual(b), "label": 0 * b["id"]}}, "needs two"),
    ],
)
def test_an_evaluator_that_cannot_be_served_is_an_error(tmp_path, evaluator, fit, message):
    merged(tmp_path)
    if fit:
        merged(tmp_path / "fit", **fit)
    with pytest.raises(taskdata.TaskdataError, match=message):
        taskdata.evaluate_results(tmp_path, evaluator)
    assert not (tmp_path / "metrics.json").exists()


@pytest.mark.parametrize("evaluator", ["accuracy", {"_name": "knn", "k": 3}, "linear_probe"])
def test_a_sample_in_no_class_is_neither_fitted_nor_scored(tmp_path, evaluator):
    def results(batch):
        own, labels = usual(batch), torch.tensor([0, 1, -100])[batch["id"] % 3]
        return {**own, "label": labels, "logits": own["features"]}

    for folder in (tmp_path, tmp_path / "fit"):
        merged(folder, results=results)
    (figures,) = taskdata.evaluate_results(tmp_path, evaluator).values()
    assert (figures["per_class"], figures["in_no_class"]) == ({"zero": 1, "one": 1}, 7)
    assert figures.get("fit_samples", 16) == 16


def test_the_linear_probe_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(taskdata.ConfigError, match="pip install scikit-learn"):
        taskdata.evaluate_results(tmp_path, "linear_probe")


def test_an_evaluator_may_have_a_path_among_its_keys(tmp_path):
    @dataclass
    class Keys:
        lexicon: Path = Path("words.txt")

    @taskdata.register_evaluator("with_a_path", dataclass=Keys)
    class WithAPath(taskdata.Evaluator):
        def evaluate(self, results):
            return {"suffix": self.cfg.lexicon.suffix}

    merged(tmp_path)
    (figures,) = taskdata.evaluate_results(tmp_path, "with_a_path").values()
    assert figures["suffix"] == ".txt"
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["evaluator"]["lexicon"] == "words.txt"
