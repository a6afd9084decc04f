import json
import shutil
from collections import defaultdict

import pytest

from taskdata.loading.fetcher import Fetcher
from tests.support.commands import FAULTS, read_metrics, run_training
from tests.support.loading import iterator, make_task
from tests.support.worlds import World, real

MULTIMODAL = "--task=multimodal_pretraining"


@pytest.fixture
def data(corpus):
    return [
        f"task.audio={{data: {corpus}/audio, max_tokens: 20000}}",
        f"task.image={{data: {corpus}/image, input_size: 32, batch_size: 4}}",
        f"task.text={{data: {corpus}/text, tokens_per_sample: 24, batch_size: 3}}",
        "dataset.num_workers=0",
    ]


def numbers(**counts):
    own = (f"task.extra.{name}={{_name: numbers, count: {n}}}" for name, n in counts.items())
    return [MULTIMODAL, "task.batch_size=1", *own]


def test_the_json_is_what_the_ranks_get_in_the_first_epoch(command, data):
    keys = *data, "task.image_ratio=2", "task.text_ratio=0.5", "optimization.update_freq=2"
    found = json.loads(command("plan", MULTIMODAL, "--world-size", 3, *keys, "--json"))
    epoch = World(make_task("multimodal_pretraining", *keys), 3, [2]).epoch()
    assert list(found["subtasks"]) == ["audio", "image", "text"]
    for name, own in found["subtasks"].items():
        updates = [update for update in epoch if update[0]["subtask"] == name]
        assert [own[key] for key in ("samples", "batches", "updates", "fillers")] == [
            sum(batch["nsentences"] for batch in real(updates)),
            len(real(updates)),
            len(updates),
            sum(batch["filler"] for update in updates for batch in update),
        ]


def test_no_sample_is_read_or_preloaded(command, data, monkeypatch):
    for method in ("make_batch", "load_singly"):
        monkeypatch.delattr(Fetcher, method)
    monkeypatch.delattr("taskdata.loading.preloaded_samples.preload")
    assert "hours" in command("plan", MULTIMODAL, *data, "task.audio.preload=true")


def test_the_strips_show_the_order_and_a_change_of_shares(command):
    mix = "task.mix={weights: {a: 2, ab: 1}, schedule: [{update: 7, weights: {a: 0, ab: 1}}]}"
    keys = *numbers(a=6, ab=3), mix, "optimization={max_update: 9, skip_updates: [2-3]}"
    lines = command("plan", *keys).splitlines()
    assert lines[lines.index("Updates 1 to 9 (a = a, b = ab):") + 1] == "aabaabbbb"
    assert lines[-6:] == [
        "a |██ ██    |",
        "b |  █  ████|",
        "",
        "From update 1: a 66.7%, ab 33.3%",
        "From update 7: a 0%, ab 100%",
        "Updates 2 to 3 are stepped over.",
    ]


@pytest.mark.parametrize(
    ("keys", "warnings"),
    [
        (["--world-size=4"], []),
        (["--world-size=16"], ['"b" is mostly fillers: 12 beside its 4 batches']),
        (
            ["task.mix.weights={a: 1, b: 1}"],
            ['"b" is repeated many times: the run sees each sample 12'],
        ),
        (["task.mix.weights={a: 1000, b: 1}"], ['"b" gets none of the 96 updates']),
        (["task.mix.schedule=[{update: 97, temperature: 2}]"], ["task.mix.schedule has update 97"]),
        (["optimization.skip_updates=97"], ["optimization.skip_updates has update 97"]),
    ],
)
def test_it_warns_of_a_mix_that_is_unlikely_to_be_meant(command, keys, warnings):
    printed = command("plan", *numbers(a=100, b=4), "optimization.max_update=96", *keys)
    found = [line for line in printed.splitlines() if line.startswith("warning: ")]
    assert len(found) == len(warnings)
    assert all(text in line for text, line in zip(warnings, found, strict=True))


def test_an_update_lists_the_files_or_offsets_that_each_rank_gets(command, data):
    keys = *data, "task.mix.temperature=3", "task.audio.echo=2", "optimization.update_freq=2"
    task, subtasks = make_task("multimodal_pretraining", *keys), set()
    for update in (20, 21, 22):
        flags = "--world-size=2", f"--update={update}"
        found, expected = json.loads(command("plan", MULTIMODAL, *keys, *flags, "--json")), []
        for rank in range(2):
            batches = iterator(task, num_shards=2, shard_id=rank)
            stream = batches.endless()
            own = [next(stream) for _ in range(2 * update)][-2:]
            expected += [(rank, batch["id"].tolist(), batches.addresses(batch)) for batch in own]
        assert [(b["rank"], b["ids"], b["addresses"]) for b in found["batches"]] == expected
        assert found["epoch"] == batches.epoch
        subtasks.add(found["subtask"])
    assert len(subtasks) > 1
    printed = command("plan", MULTIMODAL, *keys, *flags)
    assert [line.strip() for line in printed.splitlines() if line.startswith("  ")] == [
        address for *_, addresses in expected for address in addresses
    ]


@pytest.mark.slow
def test_a_run_is_replayed_across_other_layouts_mixes_and_a_step_back(
    command, train, tmp_path, monkeypatch
):
    run, notes, expected = tmp_path / "run", tmp_path / "notes", {}
    monkeypatch.setenv("NOTE_SAMPLES", str(notes))

    def launch(last, *keys, ranks=1):
        notes.write_text("")
        keys = [FAULTS, MULTIMODAL, "model._name=centre", "task.batch_size=2", *keys]
        keys += ["common={log_interval: 1, cpu: true}", f"optimization.max_update={last}"]
        keys += [f"checkpoint={{save_dir: {run}, save_interval: 0}}", "dataset.num_workers=0"]
        (train(*keys) if ranks == 1 else run_training(keys, ranks)).succeeded()
        seen = defaultdict(list)
        for update, *ids in map(json.loads, notes.read_text().splitlines()):
            seen[update].append(ids)
        expected.update(seen)
        return keys

    a, b = "task.extra.a={_name: points, echo: 2}", "task.extra.b={_name: points, count: 9}"
    c = "task.extra.c={_name: points, count: 14}"
    launch(4, a, b, "task.extra.b.ratio=2", "optimization.update_freq=3")
    launch(7, a, c, "task.extra.c.ratio=0.5")
    shutil.rmtree(run / "checkpoint_00000007")
    launch(9, a, b, c, "task.extra.a.ratio=0.5", "optimization.update_freq=2", ranks=2)
    last = launch(14, b, c, "task.mix.weights={b: 1, c: 2}", "optimization.skip_updates=11")

    subtasks = {line["update"]: line["subtask"] for line in read_metrics(run)}
    assert sorted(subtasks) == [update for update in range(1, 15) if update != 11]
    for update, subtask in subtasks.items():
        # The latest launch's whole command may be given too.
        given = last if update == 2 else []
        found = json.loads(command("plan", *given, "--run-dir", run, "--update", update, "--json"))
        assert sorted(batch["ids"] for batch in found["batches"]) == sorted(expected[update])
        assert (found["subtask"], found["skipped"]) == (subtask, False)
    assert "skip_updates steps over it" in command("plan", "--run-dir", run, "--update", 11)
    assert command("plan", "--run-dir", run).splitlines()[4:8] == [
        "Start 3, after update 4: 4 batches in an update, on 2 ranks",
        "  From update 5: a at ratio 0.5, b at ratio 1, c at ratio 1",
        "Start 4, after update 9: 1 batch in an update, on 1 rank",
        "  From update 10: b 33.3%, c 66.7%",
    ]


def test_a_replay_takes_moved_data_and_refuses_other_data_or_a_bad_record(
    command, train, corpus, tmp_path
):
    text, run = shutil.copytree(corpus / "text", tmp_path / "text"), tmp_path / "run"
    keys = f"task.data={text}", "optimization.max_update=1", f"checkpoint.save_dir={run}"
    train("--task=masked_lm", *keys, "model={embed_dim: 16, num_heads: 2}").succeeded()
    replay = "plan", "--run-dir", run, "--update", 1
    printed, moved = command(*replay), text.rename(tmp_path / "moved")
    assert "[tokens 0:" in printed
    assert "If its data has moved" in command(*replay, code=2)
    assert command(*replay, f"task.data={moved}") == printed.replace(str(text), str(moved))
    (moved / "train.txt").write_text("other words\n")
    assert "has changed. A replay needs" in command(*replay, f"task.data={moved}", code=2)

    config, path = run / "starts/0001.yaml", run / "starts/0001.json"
    config.write_text(config.read_text().replace("seed: 1", "seed: ${oc.decode:1}"))
    assert "common.seed holds an interpolation" in command(*replay, code=2)
    record = json.loads(path.read_text())
    for damage, message in [
        ({"version": 2}, "Upgrade taskdata"),
        ({"world_size": 0}, "0001.json is damaged"),
        ({"mix": [{}]}, "0001.json is damaged"),
    ]:
        path.write_text(json.dumps({**record, **damage}))
        assert message in command(*replay, code=2)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--world-size=0", "--world-size: 0 is out of range"),
        ("--update=0", "--update: 0 is out of range"),
        ("--run-dir=/nowhere", "/nowhere has no record"),
    ],
)
def test_a_wrong_flag_is_refused(command, flag, message):
    assert message in command("plan", *numbers(a=3), flag, code=2)
