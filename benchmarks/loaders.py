"""taskdata beside its peers. Each section prints a table, and yields (name, ratio, target)."""

import os

from benchmarks.race import Entry, one_shot, throughput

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


def race(title, unit, per, entries, rounds):
    """Prints a table, and returns each contestant's rate."""
    results = throughput(entries, rounds)
    print(f"\n| {title} | {unit}/s | CPU {per[0]} | Workers |\n| --- | ---: | ---: | ---: |")
    for name, result in results.items():
        rate, workers = result["rate"], result["workers"]
        cells = (
            f"{rate.median / per[2]:,.{per[3]}f} ±{rate.spread:.0%}",
            f"{result['cpu'].median * per[1]:.3g}",
        )
        print(f"| {name} | {' | '.join(cells)} | {'default' if workers is None else workers} |")
    return {name: result["rate"].median for name, result in results.items()}


def fastest(rates, entries):
    return max(rates[entry.name] for entry in entries)


PER_IMAGE = ("ms/image", 1e3, 1, 0)


def photos(folders, rounds):
    folder = folders["photos"]
    peers = image_peers(folder)
    pillow = settings(
        "DataLoader + Pillow", "peers", "photos", folder=folder, loader="dataloader", pillow=True
    )
    limit = settings("bare decode", "limits", "photos", [CORES], folder=folder)
    own = [ours(folder, "image"), ours(folder, "image", "taskdata, 16 masks", **MASKS)]
    own.append(ours(folder, "image", "taskdata, uint8", keys=["dtype=uint8"]))
    # The same photos, listed less often: decoded, even these take 1.5 GB.
    fewer, keys = f"{folders['served']}/photos", ["dtype=uint8", "preload=decoded"]
    own.append(ours(fewer, "image", "taskdata, uint8, decoded", keys=keys))
    rates = race("Photos", "images", PER_IMAGE, own + pillow + peers + limit, rounds)
    yield "Photos: speed over DataLoader on Pillow", rates["taskdata"] / fastest(rates, pillow), 2
    yield "Photos: speed over the fastest peer", rates["taskdata"] / fastest(rates, peers), 1.2
    yield "Photos: share of bare decode", rates["taskdata"] / fastest(rates, limit), 0.6
    yield "Photos: share of speed kept with masks", rates[own[1].name] / rates["taskdata"], 0.95
    as_bytes, decoded = (rates[entry.name] for entry in own[2:])
    yield "Photos as uint8: share of bare decode", as_bytes / fastest(rates, limit), 0.72
    yield "Photos as uint8: speed decoded over that from JPEG", decoded / as_bytes, 4


def large_photos(folders, rounds):
    peers = image_peers(folders["large"])
    rates = race(
        "Photos of 2,000 px", "images", PER_IMAGE, [ours(folders["large"], "image"), *peers], rounds
    )
    yield (
        "Large photos: speed over the fastest peer",
        rates["taskdata"] / fastest(rates, peers),
        1.5,
    )


def captions(folders, rounds):
    folder = folders["captioned"]
    own = Entry("taskdata", "ours", "paired", {"data": folder, "mode": "image"})
    alone = ours(folder, "image", "taskdata, photos alone")
    peers = [
        entry
        for name in ("webdataset", "Energon", "litData")
        for entry in settings(name, "peers", name.lower(), folder=folder)
    ]
    rates = race("Photos with captions, in tars", "images", PER_IMAGE, [own, alone, *peers], rounds)
    yield "Captions: speed over the fastest peer", rates["taskdata"] / fastest(rates, peers), 1.3
    yield "Captions: share of the speed of photos alone", rates["taskdata"] / rates[alone.name], 0.9


def text(folders, rounds):
    folder, kinds = folders["text"], {"BERT masks": (True, 30), "skip_masking": (False, 100)}
    entries = []
    for kind, (masked, _) in kinds.items():
        entries.append(
            ours(folder, "text", f"taskdata, {kind}", keys=[f"skip_masking={not masked}"])
        )
        entries += settings(
            f"fairseq, {kind}", "fairseq_012", "text", (0, CORES), folder=folder, masked=masked
        )
    rates = race("Text", "M tokens", ("ns/token", 1e9, 1e6, 2), entries, rounds)
    for kind, (_, target) in kinds.items():
        yield (
            f"Text, {kind}: speed over fairseq",
            rates[f"taskdata, {kind}"] / rates[f"fairseq, {kind}"],
            target,
        )


def plain(folders, rounds):
    kinds, entries = {"photos": "PlainPhotos", "rows in memory": "PlainRows"}, []
    for kind, dataset in kinds.items():
        arguments = {"folder": folders["photos"], "dataset": dataset}
        entries.append(Entry(f"taskdata, {kind}", "ours", "plain", arguments))
        entries += settings(f"DataLoader, {kind}", "peers", "plain", (0, CORES), **arguments)
    rates = race("`__getitem__`", "samples", ("ms/sample", 1e3, 1, 0), entries, rounds)
    for kind in kinds:
        ratio = rates[f"taskdata, {kind}"] / rates[f"DataLoader, {kind}"]
        yield f"`__getitem__`, {kind}: speed over DataLoader", ratio, 1


def mixed(folders, rounds):
    own = {"audio": folders["speech"], "image": folders["photos"], "text": folders["text"]}
    (seconds,) = one_shot(
        [Entry("mixed", "ours", "mixed", {"folders": own, "rounds": rounds})], 1
    ).values()
    yield (
        "All three mixed: speed over its parts",
        seconds["parts"].median / seconds["mixed"].median,
        0.91,
    )


def scaling(folders, rounds):
    """Has no target: it is what the default workers are chosen from."""
    counts = [count for count in (1, 2, 4, 8, 16) if count <= CORES]
    print(f"\n| Workers | {' | '.join(map(str, counts))} |\n| --- |{' ---: |' * len(counts)}")
    for title, name, mode in ("images", "photos", "image"), ("audio s", "speech", "audio"):
        for kind in ("thread", "process"):
            entries = [
                ours(folders[name], mode, count, workers=count, kind=kind, **MASKS)
                for count in counts
            ]
            rates = (result["rate"] for result in throughput(entries, rounds).values())
            cells = (f"{rate.median:,.0f} ±{rate.spread:.0%}" for rate in rates)
            print(f"| {title}/s, `{kind}` | {' | '.join(cells)} |")
    return ()


def planning(folders, rounds):
    entries = [
        Entry("taskdata, 10M", "ours", "planning", {"count": 10**7, "ranks": 1}),
        Entry("fairseq, 10M", "fairseq_012", "planning", {"count": 10**7}),
        Entry("taskdata, 100M on 1,024 ranks", "ours", "planning", {"count": 10**8, "ranks": 1024}),
    ]
    results, stages = one_shot(entries, rounds), ("first batch", "later epoch", "resume")
    print("\n| Planning | First batch, s | Later epoch, s | Resume, s | Peak MB |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for name, result in results.items():
        cells = [str(result.get(stage, "")) for stage in stages]
        print(f"| {name} | {' | '.join(cells)} | {result['later epoch MB'].median:,.0f} |")
    small, fairseq, large = (
        {key: figure.median for key, figure in r.items()} for r in results.values()
    )
    yield (
        "First batch of 10M: speed over fairseq",
        fairseq["first batch"] / small["first batch"],
        40,
    )
    yield (
        "First batch of 10M: fairseq's memory over ours",
        fairseq["first batch MB"] / small["first batch MB"],
        3,
    )
    yield "Later epoch: speed over fairseq", fairseq["later epoch"] / small["later epoch"], 15
    yield "Resume: speed over a first batch", small["first batch"] / small["resume"], 0.9
    yield (
        "100M: 15 times 10M's time, over its own",
        15 * small["first batch"] / large["first batch"],
        1,
    )
    yield "100M: 20 bytes a sample, over its peak", 2000 / large["later epoch MB"], 1
