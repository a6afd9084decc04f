"""taskdata beside its peers, on photos, text and plain datasets, and in planning."""

import os

from benchmarks.race import Entry, fastest, one_shot, rates
from benchmarks.table import Row

CORES = os.cpu_count()
WORKERS = (CORES, CORES + 1)
MASKS = {"keys": ["precompute_mask_config={}"]}


def settings(name, module, function, workers=WORKERS, **arguments):
    return [Entry(name, module, function, {**arguments, "workers": count}) for count in workers]


def ours(folder, mode, name="taskdata", **arguments):
    return Entry(name, "ours", "batches", {"folder": folder, "mode": mode, **arguments})


def image_peers(folder):
    loaders = {"DataLoader + v2": "dataloader", "SPDL + v2": "spdl", "Grain + v2": "grain"}
    return [
        entry
        for name, loader in loaders.items()
        for entry in settings(name, "peers", "photos", folder=folder, loader=loader)
    ]


def photos(folders, rounds):
    folder = folders["photos"]
    peers = image_peers(folder)
    pillow = settings(
        "DataLoader + Pillow", "peers", "photos", folder=folder, loader="dataloader", pillow=True
    )
    limit = settings("bare decode", "limits", "photos", [CORES], folder=folder)
    own = [ours(folder, "image"), ours(folder, "image", "masks", **MASKS)]
    own.append(ours(folder, "image", "uint8", keys=["dtype=uint8"]))
    # The same photos, listed less often: decoded, even these take 1.5 GB.
    fewer, keys = f"{folders['served']}/photos", ["dtype=uint8", "preload=decoded"]
    own.append(ours(fewer, "image", "decoded", keys=keys))
    rate = rates(own + pillow + peers + limit, rounds)
    for others, target in ((pillow, 2), (peers, 1.2), (limit, 0.6)):
        yield Row("Photos, images/s", rate["taskdata"], *fastest(rate, others), target)
    yield Row("Photos with 16 masks each", rate["masks"], "no masks", rate["taskdata"], 0.95)
    yield Row("Photos as `uint8`", rate["uint8"], *fastest(rate, limit), 0.72)
    yield Row("The same, `preload: decoded`", rate["decoded"], "from JPEG", rate["uint8"], 4)


def large_photos(folders, rounds):
    peers = image_peers(folders["large"])
    rate = rates([ours(folders["large"], "image"), *peers], rounds)
    yield Row("Photos of 2,000 px, images/s", rate["taskdata"], *fastest(rate, peers), 1.5)


def captions(folders, rounds):
    folder, names = folders["captioned"], ("webdataset", "Energon", "litData")
    own = Entry("taskdata", "ours", "paired", {"data": folder, "mode": "image"})
    peers = [
        entry for name in names for entry in settings(name, "peers", name.lower(), folder=folder)
    ]
    rate = rates([own, ours(folder, "image", "photos alone"), *peers], rounds)
    for name, target in (*((name, 1.3) for name in names), ("photos alone", 0.9)):
        yield Row("Shards with captions, images/s", rate["taskdata"], name, rate[name], target)


def text(folders, rounds):
    folder = folders["text"]
    for kind, masked, target in (("BERT's masks", True, 30), ("`skip_masking`", False, 100)):
        own = ours(folder, "text", keys=[f"skip_masking={not masked}"])
        peer = settings("fairseq", "fairseq_012", "text", (0, CORES), folder=folder, masked=masked)
        taskdata, fairseq = (rate * 1e-6 for rate in rates([own, *peer], rounds).values())
        yield Row(f"Text, {kind}, M tokens/s", taskdata, "fairseq", fairseq, target)


def plain(folders, rounds):
    for kind, dataset in (("photos", "PlainPhotos"), ("rows in memory", "PlainRows")):
        arguments = {"folder": folders["photos"], "dataset": dataset}
        peer = settings("DataLoader", "peers", "plain", (0, CORES), **arguments)
        rate = rates([Entry("taskdata", "ours", "plain", arguments), *peer], rounds)
        yield Row(f"`__getitem__`, {kind}, samples/s", rate["taskdata"], *fastest(rate, peer), 1)


def plain_start(folders, rounds):
    """DataLoader forks its workers, and ours are new interpreters."""
    arguments = {"folder": folders["photos"], "dataset": "PlainPhotos"}
    entries = settings("DataLoader", "peers", "plain_start", [CORES], **arguments)
    entries.append(Entry("taskdata", "ours", "plain_start", arguments))
    peer, own = (result["batch"] for result in one_shot(entries, rounds).values())
    yield Row("`__getitem__`, photos, s to a batch", own, "DataLoader", peer, at_most=1)


def mixed(folders, rounds):
    own = {"audio": folders["speech"], "image": folders["photos"], "text": folders["text"]}
    entry = Entry("mixed", "ours", "mixed", {"folders": own, "rounds": rounds})
    (seconds,) = one_shot([entry], 1).values()
    yield Row(
        "All three mixed, s an epoch", seconds["mixed"], "apart", seconds["parts"], at_most=1.1
    )


def scaling(folders, rounds):
    """Has no target: it is what the default workers are chosen from."""
    counts = [count for count in (2, 4, 8, 16) if count <= CORES]
    for name, mode, unit in (("photos", "image", "images/s"), ("speech", "audio", "audio s/s")):
        for count in counts:
            entries = [
                ours(folders[name], mode, kind, workers=count, kind=kind, **MASKS)
                for kind in ("thread", "process")
            ]
            threads, processes = rates(entries, rounds).values()
            yield Row(f"{name.title()} in {count} threads, {unit}", threads, "processes", processes)


def planning(folders, rounds):
    entries = [
        Entry("10M", "ours", "planning", {"count": 10**7, "ranks": 1}),
        Entry("fairseq", "fairseq_012", "planning", {"count": 10**7}),
        Entry("100M", "ours", "planning", {"count": 10**8, "ranks": 1024}),
    ]
    small, fairseq, large = one_shot(entries, rounds).values()
    for work, key, most in (
        ("Planning 10M samples, s to a batch", "first batch", 0.025),
        ("The same, peak MB", "first batch MB", 0.333),
        ("A later epoch of those, s", "later epoch", 0.067),
    ):
        yield Row(work, small[key], "fairseq", fairseq[key], at_most=most)
    first = small["first batch"]
    yield Row("A resume of those, s", small["resume"], "a first batch", first, at_most=1.11)
    yield Row("Planning 100M for 1,024 ranks, s", large["first batch"], "10M", first, at_most=15)
    yield Row("The same, peak bytes a sample", large["later epoch MB"] * 0.01, at_most=20)
