import inspect
import sys

import pytest

import taskdata
from taskdata import TaskdataError
from taskdata.modalities.text.dataset import MaskedLMConfig, MaskedLMTask
from tests.support.loading import Numbers, iterator, make_task, numbers_task, task_of

TENS = {"sizes": [10] * 120}


def rows(batches):
    most = {}
    for batch in batches:
        most[batch["subtask"]] = max(most.get(batch["subtask"], 0), batch["nsentences"])
    return most


@pytest.mark.parametrize(
    ("overrides", "arguments", "expected"),
    [
        ([], {}, 16),
        (["dataset.batch_size=5"], {}, 5),
        (["dataset.max_tokens=300"], {}, 30),
        (["dataset.batch_size=5", "task.batch_size=6"], {}, 6),
        (["task.batch_size=6"], {"max_sentences": 7}, 7),
        (["task.batch_size=6", "dataset.max_tokens=40"], {}, 4),
        (["task.batch_size=7", "dataset.required_batch_size_multiple=3"], {}, 6),
    ],
)
def test_a_subtasks_own_limit_wins_and_others_inherit(overrides, arguments, expected):
    own = {**TENS, "batch_size": 9, "max_tokens": 1000, "required_batch_size_multiple": 1}
    task = numbers_task({"own": own, "inherits": TENS}, *overrides)
    assert rows(iterator(task, **arguments)) == {"own": 9, "inherits": expected}


def test_an_argument_wins_over_a_lone_tasks_config():
    task = task_of(Numbers(50, None), "task.batch_size=4")
    assert rows(iterator(task, max_sentences=7)) == {"numbers": 7}


def test_max_tokens_for_samples_without_sizes_is_never_silently_ignored(caplog):
    assert rows(iterator(numbers_task({"a": {"count": 50}}, "task.max_tokens=999"))) == {"a": 16}
    assert "a: max_tokens does not apply" in caplog.text
    with pytest.raises(TaskdataError, match=r"Set task\.extra\.a\.batch_size instead"):
        iterator(numbers_task({"a": {"count": 50, "max_tokens": 9}}))


@pytest.mark.parametrize(
    "limit",
    [
        {"max_tokens": 8},
        {"max_positions": 8},
        {"max_positions": (8, 8)},
        {"max_positions": {"a": 8}},
    ],
)
def test_a_long_sample_is_an_error_or_is_filtered_and_counted(limit, caplog):
    task = numbers_task({"a": {"sizes": [3, 9, 8, 12]}})
    with pytest.raises(TaskdataError, match=r"Numbers\[3\] has size 12, over max_\w+ \(8\)"):
        iterator(task, **limit)
    batches = iterator(task, ignore_invalid_inputs=True, **limit)
    assert sorted(index for batch in batches for index in batch["id"].tolist()) == [0, 2]
    assert "a: filtered 2 of 4 samples" in caplog.text


def test_filtering_refuses_to_leave_nothing():
    with pytest.raises(TaskdataError, match="too long: 2 of 2"):
        iterator(numbers_task({"a": {"sizes": [5, 6]}}), max_tokens=4, ignore_invalid_inputs=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_shards": 2}, "pass this rank's shard_id"),
        ({"num_shards": 2, "shard_id": 2}, "a rank from 0"),
        ({"max_tokens": 0}, "max_tokens: 0 is out of range"),
        ({"epoch": -1}, "epoch: -1 is out of range"),
        ({"max_positions": {"aa": 3}}, 'Did you mean "a"'),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(TaskdataError, match=message):
        iterator(numbers_task({"a": TENS}), **arguments)


def test_fairseqs_keywords_come_in_fairseqs_order():
    assert " ".join(inspect.signature(taskdata.Task.get_batch_iterator).parameters) == (
        "self dataset max_tokens max_sentences max_positions ignore_invalid_inputs "
        "required_batch_size_multiple seed num_shards shard_id num_workers epoch data_buffer_size "
        "disable_iterator_cache skip_remainder_batch grouped_shuffling update_epoch_batch_itr "
        "evaluation mesh"
    )


def test_a_task_answers_as_a_fairseq_task_does(corpus):
    data = f"task.audio.data={corpus}/audio", f"task.text.data={corpus}/text"
    task = make_task("multimodal_pretraining", *data)
    assert task.supported_modalities == [taskdata.Modality.AUDIO, taskdata.Modality.TEXT]
    assert task.source_dictionary is task.target_dictionary
    assert task.source_dictionary.index("<pad>") == task.source_dictionary.pad() == 1
    assert task.max_positions() == (sys.maxsize, sys.maxsize)
    assert len(iterator(task, max_positions=task.max_positions())) == len(iterator(task))
    with pytest.raises(TaskdataError, match=r'load_dataset\("valid"\)'):
        task.dataset("valid")


@pytest.mark.parametrize("as_node", [False, True])
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("multimodal_pretraining", "task.audio.data=%s"),
        ("generic", "task.dataset={_name: audio, data: '%s'}"),
    ],
)
def test_load_dataset_reads_another_config_when_given_one(corpus, name, keys, as_node):
    task = make_task(name, keys % f"{corpus}/audio")
    other = taskdata.load_config(None, [f"task._name={name}", keys % f"{corpus}/audio/valid"])
    task.load_dataset("train", task_cfg=other.task if as_node else taskdata.setup_task(other).cfg)
    assert len(task.dataset("train")) == 5


@pytest.mark.parametrize(
    ("name", "mode"),
    [("audio_pretraining", "audio"), ("mae_image_pretraining", "image"), ("masked_lm", "text")],
)
def test_a_built_in_task_takes_a_node_as_its_other_config(corpus, name, mode):
    task = make_task(name, f"task.data={corpus}/{mode}")
    task.load_dataset("valid")
    keys = f"task._name={name}", f"task.data={corpus}/{mode}", "task.train_subset=valid"
    task.load_dataset("train", task_cfg=taskdata.load_config(None, keys).task)
    assert len(task.dataset("train")) == len(task.dataset("valid"))


def test_a_plugin_may_hand_a_node_on_to_own_split():
    cfg = taskdata.load_config(None, ["task._name=audio_pretraining", "task.valid_subset=dev"])
    own, split = taskdata.setup_task(cfg).context.own_split(cfg.task, "valid")
    assert (own.train_subset, split) == ("train", "dev")


def test_a_task_can_be_built_from_a_dataclass_or_a_node_as_in_fairseq(corpus):
    keys = {
        "mask_prob": 0.5,
        "mask_length": 1,
        "mask_prob_adjust": 0,
        "inverse_mask": False,
        "clone_batch": 2,
    }
    by_hand = MaskedLMConfig(data=corpus / "text", skip_masking=True, precompute_mask_config=keys)
    node = taskdata.load_config(None, ["task._name=masked_lm", f"task.data={corpus}/text"]).task
    for cfg, key in ((by_hand, "precomputed_mask"), (node, "target")):
        task = MaskedLMTask.setup_task(cfg)
        task.load_dataset("train")
        assert key in next(iter(iterator(task)))["net_input"]
    with pytest.raises(TaskdataError, match='sample_break_mode: "EOS" is not a choice'):
        MaskedLMTask.setup_task(MaskedLMConfig(sample_break_mode="EOS"))
