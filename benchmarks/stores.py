"""Data behind a slow link, beside the same data on disk, and what many nodes fetch of it."""

import os

from benchmarks.race import Entry, Figure, Running
from benchmarks.server import serving

DELAY = 0.03
NARROW_LINK = 10e6  # About a hundred photos a second.
SHARDS, PHOTOS_PER_SHARD = 12, 250


def _run(function, **arguments):
    contestant = Running(Entry(function, "remote", function, arguments))
    figures = contestant.ask()
    contestant.end()
    return figures


def remote(folders, rounds):
    folder, tars = folders["served"], f"shards/{{0..{SHARDS - 1}}}.tar"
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
    print("\n| With no cache | To open, s | images/s or audio-s/s |\n| --- | ---: | ---: |")
    for name, result in results.items():
        print(f"| {name} | {result['index']:.2f} | {rates[name]} |")
    for name, (local, target) in targets.items():
        share = rates[name].median / rates[local].median
        yield f"{name}: share of the speed on disk", share, target


def echo(folders, rounds):
    """The link sets the pace, so one round tells all."""
    with serving(folders["served"], DELAY, NARROW_LINK) as url:
        shards = "image", url + "/shards/{0..1}.tar"
        settings = {f"`echo: {count}`": (*shards, f"task.image.echo={count}") for count in (1, 4)}
        results = _run("first_epochs", settings=settings, rounds=1)
    print("\n| Photos over 10 MB/s | images/s |\n| --- | ---: |")
    for name, result in results.items():
        print(f"| {name} | {result['rates'][0]:.3g} |")
    once, echoed = (result["rates"][0] for result in results.values())
    yield "`echo: 4` over a narrow link: speed over no echo", echoed / once, 3


def nodes(folders, rounds):
    """Each rank is an iterator on a task of its own. These are counts, so one round tells all."""
    folder, shards = folders["served"], 6
    size = sum(os.path.getsize(f"{folder}/shards/{number}.tar") for number in range(shards))
    shapes = (1, 1), (1, 4), (2, 1), (2, 4), (4, 1), (8, 1)
    layouts = [(*shape, has_cache) for has_cache in (False, True) for shape in shapes]
    with serving(folder, 0) as url:
        keys = [
            f"task.data={url}/shards/{{0..{shards - 1}}}.tar",
            "task={_name: mae_image_pretraining, input_size: 32, batch_size: 4}",
            "task.sampler={_name: block, shard_size: 25}",
            "dataset.num_workers=1",
        ]
        passes = _run("traffic", url=url, keys=keys, layouts=layouts)["passes"]
    print("\n| A pass under `block` | Disk cache | Copies fetched | Requests for a sample |")
    print("| --- | --- | ---: | ---: |")
    for (count, ranks, has_cache), sent in zip(layouts, passes, strict=True):
        name = f"{count} node{'s' * (count > 1)} of {ranks} rank{'s' * (ranks > 1)}"
        copies, requests = sent["bytes"] / size, sent["requests"] / shards / PHOTOS_PER_SHARD
        print(f"| {name} | {'yes' if has_cache else 'no'} | {copies:.2f} | {requests:.2f} |")
    most = max(sent["bytes"] for sent in passes)
    yield "`block` on 1 to 8 nodes: the data's size over the most bytes fetched", size / most, 0.9
