"""Data behind a slow link, beside the same data on disk, and what many nodes fetch of it."""

import os

from benchmarks.corpora import SERVED_REPEATS
from benchmarks.race import Entry, run_once
from benchmarks.server import serving
from benchmarks.table import Figure, Row

DELAY = 0.03
NARROW_LINK = 10e6  # About a hundred photos a second.
PHOTOS_PER_SHARD = 250


def _run(function, **arguments):
    return run_once(Entry(function, "remote", function, arguments))


def remote(folders, rounds):
    folder, tars = folders["served"], f"shards/{{0..{SERVED_REPEATS - 1}}}.tar"
    kinds = {
        "Photos, loose": ("image", "photos", "ratio=0.5", 0.8),
        "Speech, loose": ("audio", "speech", "ratio=0.5", 0.8),
        "Photos, in tar": ("image", tars, "ratio=0.5", 0.8),
        "Photos, in tar, `block`": ("image", tars, "sampler=block", 0.85),
    }
    settings, targets = {}, {}
    with serving(folder, DELAY) as url:
        s3 = f"storage.options.s3={{endpoint_url: '{url}', key: none, secret: none}}"
        for kind, (mode, data, key, target) in kinds.items():
            roots = {"on disk": f"{folder}/", "30 ms away": f"{url}/"}
            if data == tars:
                roots["30 ms away by S3"] = "s3://"
            for place, root in roots.items():
                settings[f"{kind}, {place}"] = mode, root + data, f"task.{mode}.{key}", s3
                if place != "on disk":
                    targets[f"{kind}, {place}"] = f"{kind}, on disk", target
        results = _run("first_epochs", settings=settings, rounds=rounds)
    rates = {name: Figure.of(result["rates"]) for name, result in results.items()}
    for name, (local, target) in targets.items():
        unit = "audio s/s" if settings[name][0] == "audio" else "images/s"
        yield Row(f"{name}, {unit}", rates[name], "on disk", rates[local], target)


def echo(folders, rounds):
    """The link sets the pace, so one round tells all."""
    with serving(folders["served"], DELAY, NARROW_LINK) as url:
        shards = "image", url + "/shards/{0..1}.tar"
        settings = {f"`echo: {count}`": (*shards, f"task.image.echo={count}") for count in (1, 4)}
        results = _run("first_epochs", settings=settings, rounds=1)
    once, echoed = (Figure.of(result["rates"]) for result in results.values())
    yield Row("Photos over 10 MB/s, `echo: 4`, images/s", echoed, "no echo", once, 3)


def nodes(folders, rounds):
    """Each rank is an iterator on a task of its own. These are counts, so one round tells all."""
    folder, shards = folders["served"], 6
    size = sum(os.path.getsize(f"{folder}/shards/{number}.tar") for number in range(shards))
    layouts = [(1, 1, False), (4, 2, False), (1, 4, True), (4, 2, True)]
    with serving(folder, 0) as url:
        keys = [
            f"task.data={url}/shards/{{0..{shards - 1}}}.tar",
            "task={_name: mae_image_pretraining, input_size: 32, batch_size: 4}",
            "task.sampler={_name: block, shard_size: 25}",
            "dataset.num_workers=1",
        ]
        passes = _run("traffic", url=url, keys=keys, layouts=layouts)["passes"]
    for (count, ranks, has_cache), sent in zip(layouts, passes, strict=True):
        name = f"`block`, {count} x {ranks} ranks{', disk caches' * has_cache}"
        yield Row(f"{name}, copies fetched", Figure(sent["bytes"] / size), at_most=1.1)
        yield Row(
            "The same, requests a sample", Figure(sent["requests"] / shards / PHOTOS_PER_SHARD)
        )
