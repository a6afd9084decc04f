"""The forecast equals what the iterator delivers."""

import itertools
import json
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import soundfile

import taskdata
from taskdata.config.load import config_from, read_sources
from taskdata.tools.plan.forecast import forecast
from tests.support import loading  # noqa: F401  It registers the task "numbers".
from tests.support.files import write_audio
from tests.support.worlds import World, real

MIXES = {
    "ratios": ["task.extra.a.ratio=2", "task.extra.b.ratio=0.4"],
    "dropping": ["optimization.skip_remainder_batch=true", "dataset.updates_per_epoch=23"],
    "fixed epochs": ["task.extra.a.ratio=0.1", "dataset.updates_per_epoch=19"],
    "temperature": ["task.mix.temperature=2", "dataset.updates_per_epoch=10"],
    "schedule": [
        "task.mix={weights: {a: 1, b: 3}, schedule: [{update: 4, weights: {a: 5, b: 1}}]}"
    ],
}


TASK = "task._name=multimodal_pretraining"


@pytest.fixture
def plan(command):
    """Each sub-task's figures."""

    def run(*overrides):
        subtasks = json.loads(command("plan", TASK, *overrides, "--json"))["subtasks"]
        return {name: SimpleNamespace(**figures) for name, figures in subtasks.items()}

    return run


def config(*overrides):
    return config_from(read_sources([], [TASK, "dataset.num_workers=0", *overrides]))


def world_of(cfg, ranks):
    task = taskdata.setup_task(cfg)
    task.load_dataset("train")
    return World(task, ranks, cfg.optimization.update_freq)


@pytest.mark.parametrize("mix", MIXES)
def test_the_forecast_is_what_the_iterator_delivers(mix):
    chance = random.Random(mix)
    sizes = {name: [chance.randint(1, 12) for _ in range(33)] for name in "ab"}
    cfg = config(
        f"task.extra.a={{_name: numbers, sizes: {sizes['a']}, max_tokens: 24, sampler: random}}",
        f"task.extra.b={{_name: numbers, sizes: {sizes['b']}, batch_size: 3, echo: 3}}",
        "optimization={update_freq: [2, 1], max_epoch: 4}",
        *MIXES[mix],
    )
    found, world = forecast(cfg, 2, bins=7), world_of(cfg, 2)
    epochs = [world.epoch() for _ in range(4)]
    order = [update[0]["subtask"] for update in itertools.chain(*epochs)]
    assert (found.epoch_updates, found.run_updates) == (len(epochs[0]), len(order))
    assert (found.order, found.run_epochs) == (order, 4)
    assert [(own.first, own.last) for own in found.bins] == [
        (len(order) * n // 7 + 1, len(order) * (n + 1) // 7) for n in range(7)
    ]
    for own in found.bins:
        assert Counter(own.updates) == Counter(order[own.first - 1 : own.last])
    for name, own in found.subtasks.items():
        updates = [update for update in epochs[0] if update[0]["subtask"] == name]
        rows = [[sizes[name][index] for index in batch["id"]] for batch in real(updates)]
        assert (own.updates, own.batches) == (len(updates), len(rows))
        assert own.fillers == sum(batch["filler"] for update in updates for batch in update)
        assert (own.samples, own.tokens) == (sum(map(len, rows)), sum(map(sum, rows)))
        assert own.padding == 1 - own.tokens / sum(len(row) * max(row) for row in rows)
        assert own.run_updates == order.count(name)


@pytest.mark.parametrize("pads", ["null", "false", "true"])
@pytest.mark.parametrize("limits", ["", "min_sample_size: 4300, max_sample_size: 7000,"])
@pytest.mark.parametrize("sampler", ["length", "random"])
def test_the_figures_of_sound_are_those_of_real_batches(
    plan, command, corpus, pads, limits, sampler
):
    audio = f"data: {corpus}/audio, max_tokens: 20000, enable_padding: {pads}, sampler: {sampler}"
    keys = f"task.audio={{{limits} {audio}}}"
    batches = real(world_of(config(keys), 1).epoch())
    own, tokens = plan(keys)["audio"], sum(batch["ntokens"] for batch in batches)
    files = [soundfile.info(path).frames for path in sorted((corpus / "audio/train").iterdir())]
    delivered = [files[index] for batch in batches for index in batch["id"]]
    assert own.hours == pytest.approx(tokens / 16_000 / 3600)
    assert own.padding == 1 - tokens / sum(b["net_input"]["source"].numel() for b in batches)
    assert own.cropped == 1 - tokens / sum(delivered)
    assert own.filtered == len(files) - len(delivered) == (2 if limits else 0)
    assert own.sound_used == tokens / sum(files)
    line = f'A pass of "audio" uses {tokens / sum(files):.1%} of its sound.'
    assert line in command("plan", TASK, keys).splitlines()


@pytest.mark.parametrize("keys", ["ratio: 0.3", "ratio: 2, echo: 2", "valid_fraction: 0.4"])
def test_the_share_of_sound_is_of_one_pass_over_the_split(plan, tmp_path, keys):
    for n in range(10):
        write_audio(tmp_path / f"{n}.wav", 1000, seed=n)
    audio = f"task.audio={{data: {tmp_path}, batch_size: 2, max_sample_size: 250, {keys}}}"
    assert plan(audio)["audio"].sound_used == 0.25


def test_a_run_of_a_trillion_updates_is_not_walked_and_its_passes_are_counted(plan):
    pair = [f"task.extra.{n}={{_name: numbers, count: {c}}}" for n, c in (("a", 7), ("b", 3))]
    for mix in ("task.extra.a.ratio=1", "task.mix.temperature=1"):
        found = plan(*pair, mix, "task.batch_size=1", f"optimization.max_update={10**12}")
        assert [own.run_passes for own in found.values()] == [10**11] * 2
