import json
import shutil

import pytest
import simplejpeg
import torch

from taskdata import TaskdataError
from taskdata.errors import OutageError
from tests.support import commands, files
from tests.support.loading import entries, frozen, iterator, make_task, task_of
from tests.support.packing import files_below, write_tar
from tests.support.web import WebServer
from tests.support.worlds import World

SKIP = "dataset.on_error=skip"


class Flawed:
    def __init__(self, broken, error=ValueError):
        self.broken, self.error = broken, error

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index in self.broken:
            raise self.error("no good")
        return {"source": torch.rand(2)}


def flawed(broken, *keys):
    return task_of(Flawed(broken), SKIP, "task={batch_size: 2, sampler: sequential}", *keys)


def test_a_broken_sample_is_left_out_and_nothing_else_changes():
    whole, batches = iterator(flawed([])), iterator(flawed([3]))
    for number, (sound, own) in enumerate(zip(whole, batches, strict=True)):
        kept = sound["id"] != 3
        assert (own["id"].tolist(), own["nsentences"]) == (
            sound["id"][kept].tolist(),
            2 - (number == 1),
        )
        assert torch.equal(own["source"], sound["source"][kept])
        assert batches.state_dict() == whole.state_dict()
    record = {"subtask": "numbers", "id": 3, "address": "Flawed[3]", "cause": "ValueError: no good"}
    assert batches.skipped == [record]


@pytest.mark.parametrize("echo", [1, 2])
def test_an_emptied_batch_becomes_a_filler_whatever_the_ranks(echo):
    task = flawed([2, 3, 4, 5, 6, 10, 11], f"task.echo={echo}")
    updates = World(task, 2, [1]).epoch()
    assert frozen(updates[::echo]) == frozen(World(flawed([2, 3, 4, 5, 6, 10, 11]), 2, [1]).epoch())
    assert [[(b["id"].tolist(), b["filler"]) for b in update] for update in updates[::echo]] == [
        [([0, 1], False), ([7], True)],
        [([7], True), ([7], False)],
        [([8, 9], False), ([0, 1], True)],
    ]
    alone = World(task, 1, [2]).epoch()
    assert [frozen(b["source"]) for u in alone for b in u] == [
        frozen(b["source"]) for u in updates for b in u
    ]


def test_each_sample_counts_once_towards_max_errors():
    batches = iterator(flawed([0, 5], "dataset.max_errors=2"))
    assert [len(list(batches)) for _ in range(3)] == [6] * 3
    batches = iterator(flawed([0, 5, 9], "dataset.max_errors=2"))
    with pytest.raises(
        TaskdataError, match=r"3 samples are broken, over dataset\.max_errors.*Flawed\[9\]"
    ):
        list(batches)
    assert entries(batches)["subtasks"]["numbers"]["batch"] == 4


def test_data_with_nothing_readable_is_an_error():
    with pytest.raises(TaskdataError, match="No other sample can be read"):
        list(iterator(flawed(range(12))))


@pytest.mark.parametrize("error", [ConnectionResetError, TimeoutError, MemoryError])
def test_a_plugins_outage_is_not_skipped(error):
    with pytest.raises(OutageError, match=r"Flawed\[3\]"):
        list(iterator(task_of(Flawed([3], error), SKIP)))


@pytest.fixture
def damaged(corpus, tmp_path):
    """Each modality has a file with no header. Images have one that fails only in decoding."""
    root = shutil.copytree(corpus, tmp_path / "damaged")
    (root / "audio/train/04.wav").write_bytes(b"not audio")
    (root / "image/train/a/02.png").write_bytes(b"")
    jpeg = files.write_image(root / "image/train/b/99.jpg", (300, 200))
    jpeg.write_bytes(jpeg.read_bytes()[:-900])
    return root


@pytest.mark.parametrize(
    "way", ["task.preload=true", "task.echo=2", "tar", "dataset.worker_type=process"]
)
def test_broken_files_are_skipped_alike_in_any_way_of_loading(damaged, way):
    def run(data, *keys):
        own = f"task={{data: {data}, input_size: 32, batch_size: 4}}", "dataset.num_workers=1"
        with iterator(make_task("mae_image_pretraining", *own, SKIP, *keys)) as batches:
            return frozen(list(batches)), sorted(record["id"] for record in batches.skipped)

    batches, skipped = run(damaged / "image")
    assert (sum(batch["nsentences"] for batch in batches), skipped) == (17, [1, 18])
    if way == "tar":
        assert run(write_tar(damaged / "a.tar", files_below(damaged / "image"))) == (
            batches,
            skipped,
        )
    else:
        own, own_skipped = run(damaged / "image", way)
        assert (own[:: 2 if "echo" in way else 1], own_skipped) == (batches, skipped)


def test_a_broken_header_stops_a_run_that_does_not_skip_before_any_batch(damaged):
    with pytest.raises(TaskdataError, match=r"04\.wav: cannot decode"):
        iterator(make_task("audio_pretraining", f"task.data={damaged}/audio"))


def test_an_echoed_jpeg_is_decoded_once_and_cropped_afresh(tmp_path, monkeypatch):
    files.write_image(tmp_path / "a.jpg", (900, 700))
    decodes, decode = [], simplejpeg.decode_jpeg
    monkeypatch.setattr(
        simplejpeg, "decode_jpeg", lambda *a, **k: decodes.append(k) or decode(*a, **k)
    )
    keys = f"task={{data: {tmp_path}, input_size: 64, echo: 4, precompute_mask_config: {{}}}}"
    inputs = [batch["net_input"] for batch in iterator(make_task("mae_image_pretraining", keys))]
    assert [options["min_factor"] for options in decodes] == [4]
    assert [
        len({frozen(own[key]) for own in inputs}) for key in ("source", "precomputed_mask")
    ] == [4, 4]


@pytest.mark.slow
def test_two_ranks_train_through_broken_files_and_list_them(damaged, tmp_path):
    arguments = [*commands.small_run(damaged, tmp_path / "run"), SKIP, "task.audio.batch_size=1"]
    commands.run_training(
        [*arguments, "optimization={max_update: 0, max_epoch: 1}"], ranks=2
    ).succeeded()
    lines = list(map(json.loads, (tmp_path / "run/skipped.jsonl").read_text().splitlines()))
    causes = {line["address"].rpartition("/")[2]: line["cause"] for line in lines}
    assert causes.keys() == {"04.wav", "02.png", "99.jpg"}
    assert "damaged or truncated" in causes["99.jpg"]


@pytest.mark.slow
def test_an_update_of_only_fillers_takes_no_step(damaged, tmp_path, train):
    keys = "task={image_ratio: 0, text_ratio: 0}", "task.audio={batch_size: 1, sampler: sequential}"
    more = (
        "checkpoint.save_interval_updates=1",
        "optimization={max_update: 6, max_nonfinite_updates: 1}",
    )
    train(*commands.small_run(damaged, tmp_path), SKIP, *keys, *more).succeeded()
    saved = [tmp_path / f"checkpoint_{update:08d}" for update in (4, 5, 6)]
    assert commands.differing_tensors(*saved[:2]) == [] != commands.differing_tensors(*saved[1:])
    assert commands.read_metrics(tmp_path)[4]["skipped"] == "only broken samples"


@pytest.mark.parametrize(("victim", "saved"), [("10", 2), ("13", 3)])
@pytest.mark.slow
def test_an_outage_on_one_rank_stops_all_at_a_state_that_resumes_exactly(
    corpus, tmp_path, victim, saved
):
    """Each update has four files: the victim is in the middle of one, or at its start."""

    def run(folder, data):
        keys = [
            "task={image_ratio: 0, text_ratio: 0}",
            f"task.audio={{data: '{data}', batch_size: 1, sampler: sequential}}",
            "optimization={max_update: 4, update_freq: [2]}",
            "dataset={on_error: skip, disable_validation: true}",
            "storage.retries=1",
        ]
        ranks = commands.start_ranks([*commands.small_run(corpus, tmp_path / folder), *keys], 2)
        first, second = (rank.finish() for rank in ranks)
        assert first.code == second.code
        return first

    with WebServer(corpus) as web:
        web.fault = lambda r: 503 if r.path.endswith(f"{victim}.wav") and r.range is None else None
        stopped = run("run", f"{web.url}/audio").refused()
    assert f"{victim}.wav: the store is down" in stopped
    assert f"saved after update {saved}" in stopped
    run("run", corpus / "audio").succeeded()
    run("undisturbed", corpus / "audio").succeeded()
    assert commands.differing_tensors(tmp_path / "run", tmp_path / "undisturbed") == []
    assert not (tmp_path / "run/skipped.jsonl").exists()
