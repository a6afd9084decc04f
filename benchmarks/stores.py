"""Data behind a slow link, beside the same data on disk."""

from benchmarks.race import Entry, one_shot
from benchmarks.server import serving

DELAY = 0.03
NARROW_LINK = 10e6  # About a hundred photos a second.
STAGES = ("index", "first epoch")


def remote(folders, rounds):
    folder = folders["served"]
    kinds = {
        "Photos, loose": ("photos", "image"),
        "Photos, in tar": ("shards", "image"),
        "Speech, loose": ("speech", "audio"),
    }
    with serving(folder, 0) as prompt, serving(folder, DELAY) as delayed:
        places = {"on disk": folder, "served at once": prompt, "30 ms away": delayed}
        entries = [
            Entry(f"{kind}, {place}", "ours", "cold", {"folder": f"{root}/{name}", "mode": mode})
            for kind, (name, mode) in kinds.items()
            for place, root in places.items()
        ]
        results = one_shot(entries, rounds)
    print("\n| From a cold start | Index, s | First epoch, s |\n| --- | ---: | ---: |")
    for name, result in results.items():
        print(f"| {name} | {' | '.join(str(result[stage]) for stage in STAGES)} |")
    for kind in kinds:
        disk, near, far = (results[f"{kind}, {place}"]["rate"].median for place in places)
        yield f"{kind}, 30 ms away: share of the speed on disk", far / disk, 0.8
        yield f"{kind}, 30 ms away: share of the speed with no delay", far / near, 0.8


def echo(folders, rounds):
    with serving(folders["served"], DELAY, NARROW_LINK) as url:
        shards = {"folder": url + "/shards/{0..2}.tar", "mode": "image"}
        entries = [
            Entry(f"`echo: {count}`", "ours", "cold", {**shards, "keys": [f"echo={count}"]})
            for count in (1, 4)
        ]
        results = one_shot(entries, rounds)
    print("\n| Photos over 10 MB/s | images/s |\n| --- | ---: |")
    for name, result in results.items():
        print(f"| {name} | {result['rate']} |")
    once, echoed = (result["rate"].median for result in results.values())
    yield "`echo: 4` over a narrow link: speed over no echo", echoed / once, 3
