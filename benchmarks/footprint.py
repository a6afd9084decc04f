"""What it takes to open a large corpus, and whether memory grows from epoch to epoch."""

import tempfile

from benchmarks.race import Entry, one_shot
from benchmarks.server import serving

EPOCHS, SETTLED = 20, 10
LOOSE_KINDS = {"JPEG": "image", "PNG": "image", "WAV": "audio", "FLAC": "audio", "MP3": "audio"}


def first_index(folders, rounds):
    """Loose files in the page cache, where nothing hides our own work behind a disk's."""
    print("\n| First index | Files | taskdata, µs a file | First 16 KB, µs | ImageFolder, µs |")
    print("| --- | ---: | ---: | ---: | ---: |")
    root, ratios = folders["loose-files"], []
    for kind, mode in LOOSE_KINDS.items():
        folder = f"{root}/{kind.lower()}"
        arguments = {"folder": folder, "mode": mode, "rounds": rounds}
        (own,) = one_shot([Entry(kind, "ours", "first_index", arguments)], 1).values()
        count, index, heads = (own[name].median for name in ("files", "index", "heads"))
        seconds = [index, heads]
        ratios.append((f"{kind}: 5 times reading 16 KB a file, over its index", 5 * heads / index))
        if kind == "JPEG":
            entry = Entry(kind, "peers", "image_folder", {"folder": folder, "rounds": rounds})
            seconds.append(peer := one_shot([entry], 1)[kind]["index"].median)
            ratios.append(("JPEG: index's speed over ImageFolder, which opens none", peer / index))
        cells = (f"{value / count * 1e6:.3g}" for value in seconds)
        print(f"| {kind} | {count:,.0f} | {' | '.join(cells)} |")
    return [(name, ratio, 1) for name, ratio in ratios]


def start_up(folders, rounds):
    kinds = {"1M image files": ("many-files", "image")}
    print("\n| To the first batch | First, s | Peak MB | Indexed, s | Peak MB |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for kind, (name, mode) in kinds.items():
        with tempfile.TemporaryDirectory() as cache:
            arguments = {"folder": folders[name], "mode": mode, "cache": cache}
            entry = Entry(kind, "ours", "first_batch", arguments)
            runs = [one_shot([entry], count)[kind] for count in (1, rounds)]
        cells = (f"{run['batch'].median:.3g} | {run['batch MB'].median:,.0f}" for run in runs)
        print(f"| {kind} | {' | '.join(cells)} |")
    return ()


def manifests(folders, rounds):
    """Tables of 10M rows that state durations, beside PyArrow and a fairseq manifest."""

    def starts(name, data, **arguments):
        with tempfile.TemporaryDirectory() as cache:
            entry = Entry(
                name, "ours", "first_of_table", {"data": data, "cache": cache, **arguments}
            )
            runs = [one_shot([entry], count)[name] for count in (1, rounds)]
        cells = (f"{run['batch'].median:.3g} | {run['batch MB'].median:,.0f}" for run in runs)
        print(f"| {name} | {' | '.join(cells)} |")
        return [run["batch"].median for run in runs]

    print("\n| 10M rows, to the first batch | First, s | Peak MB | Indexed, s | Peak MB |")
    print("| --- | ---: | ---: | ---: | ---: |")
    _, fairseq = starts("fairseq's `.tsv`", f"{folders['many-lines']}/train.tsv")
    for kind, extension in (("JSON Lines", "jsonl"), ("CSV", "csv")):
        folder = folders[f"many-{extension}"]
        data = f"{folder}/train.{extension}"
        (parse,) = one_shot([Entry(kind, "limits", "parse", {"path": data})], rounds).values()
        seconds = parse["batch"].median
        print(
            f"| {kind}, parsed by PyArrow | {seconds:.3g} | {parse['batch MB'].median:,.0f} | | |"
        )
        for fields, words in (("audio", None), ("audio and text", f"{folder}/words.txt")):
            first, later = starts(name := f"{kind}, {fields}", data, dictionary=words)
            yield f"{name}: 3 times PyArrow's parse, over a first start", 3 * seconds / first, 1
            yield f"{name}: a later start's speed over a `.tsv`'s", fairseq / later, 1


def memory(folders, rounds):
    root = folders["served"]
    with serving(root, 0) as url, tempfile.TemporaryDirectory() as cache:
        local = {"image": f"{root}/photos/0", "audio": f"{root}/speech/0", "text": folders["text"]}
        served = {**local, "image": f"{url}/shards/0.tar", "audio": f"{url}/speech/0"}
        cached = [f"storage.disk_cache={{dir: {cache}, max_size: 20MB}}", "task.image.echo=2"]
        kinds = {
            "Threads": (local, ["dataset.worker_type=thread"]),
            "Processes": (local, ["dataset.worker_type=process"]),
            "HTTP, a small disk cache and echo": (served, cached),
            "HTTP and preload": (served, ["task.image.preload=true", "task.audio.preload=true"]),
        }
        entries = [
            Entry(kind, "ours", "epochs", {"folders": own, "keys": keys, "count": EPOCHS})
            for kind, (own, keys) in kinds.items()
        ]
        results = one_shot(entries, 1)
    print(f"\n| Epochs 1 to {SETTLED}, and to {EPOCHS} | Most MB | Most open files |")
    print("| --- | ---: | ---: |")
    for kind, result in results.items():
        megabytes, files = (
            [max(result[f"{what} {n}"].median for n in range(end)) for end in (SETTLED, EPOCHS)]
            for what in ("MB", "files")
        )
        print("| {} | {:,.0f}, {:,.0f} | {:.0f}, {:.0f} |".format(kind, *megabytes, *files))
        yield f"{kind}: early memory over late", megabytes[0] / megabytes[1], 0.95
