"""The forecast equals what the iterator delivers."""

import itertools
import random
from collections import Counter

import pytest

import taskdata
from taskdata.previewing.forecast import forecast
from tests.support import loading  # noqa: F401  It registers the task "numbers".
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


def config(*overrides):
    return taskdata.load_config(
        None, ["task._name=multimodal_pretraining", "dataset.num_workers=0", *overrides]
    )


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


@pytest.mark.parametrize("pads", [False, True])
def test_hours_padding_and_filtered_files_are_those_of_real_batches(corpus, pads):
    audio = f"data: {corpus}/audio, max_tokens: 20000, enable_padding: {pads}"
    whole = forecast(config(f"task.audio={{{audio}}}"), 1).subtasks["audio"]
    cfg = config(f"task.audio={{{audio}, min_sample_size: 5000}}")
    own, batches = forecast(cfg, 1).subtasks["audio"], real(world_of(cfg, 1).epoch())
    tokens = sum(batch["ntokens"] for batch in batches)
    assert own.hours == pytest.approx(tokens / 16_000 / 3600)
    assert own.padding == 1 - tokens / sum(b["net_input"]["source"].numel() for b in batches)
    assert (own.padding if pads else own.cropped) > 0
    assert own.filtered == whole.samples - sum(batch["nsentences"] for batch in batches) > 0


def test_a_run_of_a_trillion_updates_is_not_walked_and_its_passes_are_counted():
    pair = [f"task.extra.{n}={{_name: numbers, count: {c}}}" for n, c in (("a", 7), ("b", 3))]
    for mix in ("task.extra.a.ratio=1", "task.mix.temperature=1"):
        found = forecast(
            config(*pair, mix, "task.batch_size=1", f"optimization.max_update={10**12}"), 1
        )
        assert [own.run_passes for own in found.subtasks.values()] == [10**11] * 2
