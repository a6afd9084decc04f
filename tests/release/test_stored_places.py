"""Places that 0.1.0 saved resume wherever the samples and their order are still the same."""

import pytest

from taskdata import TaskdataError
from tests.corpus.reading import task_on
from tests.support.loading import entries, iterator


def load(test_data, monkeypatch, given, fingerprint):
    """Gives the fingerprint that the data has now."""
    monkeypatch.chdir(test_data)
    batches = iterator(task_on(*given.split()), num_workers=0)
    state = entries(batches)
    (place,) = state["subtasks"].values()
    now, place["fingerprint"] = place["fingerprint"], fingerprint
    batches.load_state_dict(state)
    return now


@pytest.mark.parametrize(
    ("given", "fingerprint"),
    [
        ("audio corpora/speech", "bf4e6be20653de92"),
        ("audio corpora/digits valid_fraction=0.2", "ae855b5615fa75e9"),
        ("image corpora/photos valid_fraction=0.2", "fcf2da1f7bcef0a2"),
        ("image corpora/fashion valid_fraction=0.2", "70d9169578310dc5"),
        ("image cases/class_names/words", "ca3d5d458ddf56cb"),
        ("image cases/wds_fields", "8fe6f61e98d472bc"),
        ("image cases/tiny_imagenet", "2d8a31e444222c57"),
        ("image cases/labels_across_splits/two_tables", "cbda19f268bf97f4"),
        ("image cases/label_spellings manifest=decimals.csv", "e499c1c025fe3034"),
        ("text corpora/text/banking77 sample_break_mode=none", "5d2c645b7c804438"),
        ("text reference/text sample_break_mode=complete_doc", "37569a539265e4f2"),
        ("text reference/text/bin", "9064ca8305262e96"),
    ],
)
def test_what_was_read_rightly_keeps_its_fingerprint(test_data, monkeypatch, given, fingerprint):
    assert load(test_data, monkeypatch, given, fingerprint) == fingerprint


@pytest.mark.parametrize(
    ("given", "fingerprint"),
    [
        ("image cases/class_names/loose", "554dd2bb49e49b38"),
        ("image cases/imagenet_class_tars", "8e9ef9e7d386a929"),
        ("audio cases/hf_metadata/audio", "78b0c1bbf359d3ab"),
        ("audio cases/labels_across_splits/transcripts manifest=list.txt", "684d06c5ed3ce82b"),
    ],
)
def test_samples_whose_labels_were_lost_or_invented_resume(
    test_data, monkeypatch, given, fingerprint
):
    assert load(test_data, monkeypatch, given, fingerprint) != fingerprint


@pytest.mark.parametrize(
    ("given", "fingerprint"),
    [
        ("audio cases/librispeech", "0eddcc04b8c30138"),
        ("image corpora/captions", "4b6aeb9c5f295360"),
        ("image cases/class_names/numbered", "4ffa0218f1c055e3"),
    ],
)
def test_other_samples_or_renumbered_classes_are_refused(
    test_data, monkeypatch, given, fingerprint
):
    with pytest.raises(TaskdataError, match="has changed"):
        load(test_data, monkeypatch, given, fingerprint)
