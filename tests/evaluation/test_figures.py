"""The evaluators of the criteria, against other implementations."""

import tracemalloc

import jiwer
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import taskdata
from taskdata.evaluation import evaluators


def score(folder, evaluator, count, **columns):
    """`columns` have an entry for each sample, or are dicts of such."""

    def rows(column, ids):
        if isinstance(column, dict):
            return {name: rows(each, ids) for name, each in column.items()}
        return [column[n] for n in ids]

    dataset = [{"source": 0}] * count
    batches = taskdata.build_loader(dataset, 64, evaluation=True, num_workers=0)
    with taskdata.ResultDump(folder, batches) as dump:
        for batch in batches:
            dump.add(batch, rows(columns, batch["id"].tolist()))
    taskdata.merge_results(folder)
    (figures,) = taskdata.evaluate_results(folder, evaluator).values()
    assert figures.pop("samples") == count
    return figures


sentences = st.text("abAé.  \t\n\xa0", max_size=12)


@settings(max_examples=40)
@given(pairs=st.lists(st.tuples(sentences, sentences), min_size=1, max_size=4))
def test_error_rates_are_jiwers(tmp_path_factory, pairs):
    references, hypotheses = map(list, zip(*pairs, strict=True))
    folder = tmp_path_factory.getbasetemp() / "error_rates"
    figures = score(folder, "wer", len(pairs), reference=references, hypothesis=hypotheses)
    assert figures == {
        "wer": jiwer.wer(references, hypotheses),
        "cer": jiwer.cer(references, hypotheses),
    }


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def test_recalls_are_those_of_a_full_sort_and_equal_strings_are_one_caption(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluators, "_NUMBERS_AT_ONCE", 100)
    random = np.random.default_rng(0)
    captions, of_image = unit(random.normal(size=(12, 6))), random.permutation(60) % 12
    images = unit(captions[of_image] + random.normal(size=(60, 6)))
    embeddings = {"image": images, "text": captions[of_image]}
    strings = {"text": [f"a photo of {n}" for n in of_image]}
    chosen = {"_name": "retrieval", "k": [1, 3]}
    figures = score(tmp_path, chosen, 60, embeddings=embeddings, strings=strings)
    cosines, expected = images @ captions.T, {}
    for k in (1, 3):
        found = np.argsort(-cosines)[:, :k] == of_image[:, None]
        expected[f"image_to_text_recall{k}"] = found.any(axis=1).mean()
        found = of_image[np.argsort(-cosines.T)[:, :k]] == np.arange(12)[:, None]
        expected[f"text_to_image_recall{k}"] = found.any(axis=1).mean()
    assert all(0 < recall < 1 for recall in expected.values())
    assert figures == pytest.approx({"mean_recall": np.mean([*expected.values()]), **expected})


@pytest.mark.parametrize(("value", "recall"), [(1, 1 / 20), (0, 1 / 20), (np.nan, 0)])
def test_collapsed_embeddings_score_no_more_than_chance(tmp_path, value, recall):
    embeddings = dict.fromkeys("ab", np.full((20, 1), value))
    figures = score(tmp_path, "retrieval", 20, embeddings=embeddings)
    assert figures["a_to_b_recall1"] == figures["b_to_a_recall1"] == recall


def test_retrieval_never_holds_all_pairs(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluators, "_NUMBERS_AT_ONCE", 10_000)
    count = 1000
    angles = np.arange(count) / count * 6
    embeddings = dict.fromkeys("ab", np.column_stack([np.sin(angles), np.cos(angles)]))
    assert score(tmp_path, "retrieval", count, embeddings=embeddings)["mean_recall"] == 1
    tracemalloc.start()
    taskdata.evaluate_results(tmp_path, "retrieval")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < count * count


def test_several_labels_get_scikit_learns_mean_average_precision(tmp_path):
    from sklearn.metrics import average_precision_score  # At the top, each process would pay 2 s.

    random = np.random.default_rng(0)
    is_in = random.random((40, 5)) < [0.5, 0.3, 0.2, 0, 0.1]
    logits = np.round(is_in + random.normal(size=is_in.shape))  # With ties.
    labels = [*(np.flatnonzero(row).tolist() for row in is_in), -100]
    labels[0].append(-100)
    figures = score(tmp_path, "accuracy", 41, label=labels, logits=[*logits, logits[0]])
    expected = {str(n): average_precision_score(is_in[:, n], logits[:, n]) for n in (0, 1, 2, 4)}
    assert figures.pop("per_class") == pytest.approx(expected)
    top1 = is_in[np.arange(40), logits.argmax(axis=1)].sum() / is_in.any(axis=1).sum()
    mean = np.mean([*expected.values()])
    assert figures == pytest.approx({"map": mean, "top1": top1, "in_no_class": 1})


@pytest.mark.parametrize(
    ("evaluator", "columns", "message"),
    [
        ("wer", {"reference": ["a"], "hypothesis": [[4, 5]]}, r"hypothesis of .* is \[4, 5\]"),
        ("wer", {"reference": ["a"]}, "hypothesis.*criterion ctc"),
        ("retrieval", {"embeddings": [[1.0]]}, "not those of two fields"),
        (
            "retrieval",
            {"embeddings": {"a": [[1]], "b": [[1, 0]]}},
            'no vector of 1 numbers for "b"',
        ),
        ({"_name": "retrieval", "k": []}, {}, "k is empty"),
        ("accuracy", {"label": [[0, 2]], "logits": [[1, 0]]}, "has the label 2"),
        ("accuracy", {"label": [[]], "logits": [[1, 0]]}, "no sample .* is in a class"),
    ],
)
def test_results_that_cannot_be_scored_are_explained(tmp_path, evaluator, columns, message):
    with pytest.raises(taskdata.TaskdataError, match=message):
        score(tmp_path, evaluator, 1, **columns)
