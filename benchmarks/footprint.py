"""What it takes to open a large corpus, and whether memory grows from epoch to epoch."""

import tempfile

from benchmarks.race import Entry, one_shot
from benchmarks.server import serving
from benchmarks.table import Figure, Row

EPOCHS, SETTLED = 20, 10
LOOSE_KINDS = {"JPEG": "image", "PNG": "image", "WAV": "audio", "FLAC": "audio", "MP3": "audio"}


def first_index(folders, rounds):
    """Loose files in the page cache, where nothing hides our own work behind a disk's."""
    for kind, mode in LOOSE_KINDS.items():
        arguments = {"folder": f"{folders['loose-files']}/{kind.lower()}", "rounds": rounds}
        entry = Entry(kind, "ours", "first_index", {**arguments, "mode": mode})
        (own,) = one_shot([entry], 1).values()
        work, scale = f"First index, {kind}, µs a file", 1e6 / own["files"].median
        yield Row(work, own["index"] * scale, "reading 16 KB", own["heads"] * scale, at_most=5)
        if kind == "JPEG":
            (peer,) = one_shot([Entry(kind, "peers", "image_folder", arguments)], 1).values()
            yield Row(work, own["index"] * scale, "ImageFolder", peer["index"] * scale, at_most=1)


def _starts(name, function, rounds, **arguments):
    """The figures of a first start, and of later ones with its index."""
    with tempfile.TemporaryDirectory() as cache:
        entry = Entry(name, "ours", function, {**arguments, "cache": cache})
        return [one_shot([entry], count)[name] for count in (1, rounds)]


def start_up(folders, rounds):
    first, later = _starts("1M", "first_batch", rounds, folder=folders["many-files"], mode="image")
    yield Row("1M tiny JPEGs, s to a first batch", first["batch"])
    yield Row("The same, peak MB", first["batch MB"])
    yield Row("The same once indexed, s", later["batch"])


def manifests(folders, rounds):
    """Tables of 10M rows that state durations, beside PyArrow and a fairseq manifest."""
    _, fairseq = _starts("tsv", "first_of_table", rounds, data=f"{folders['many-lines']}/train.tsv")
    for kind, extension in (("JSON Lines", "jsonl"), ("CSV", "csv")):
        folder = folders[f"many-{extension}"]
        data = f"{folder}/train.{extension}"
        (parse,) = one_shot([Entry(kind, "limits", "parse", {"path": data})], rounds).values()
        for fields, words in (("audio", None), ("audio and text", f"{folder}/words.txt")):
            work = f"10M rows of {kind}, {fields}, s to a batch"
            first, later = _starts(work, "first_of_table", rounds, data=data, dictionary=words)
            yield Row(work, first["batch"], "PyArrow's parse", parse["batch"], at_most=3)
            yield Row(
                "The same once indexed", later["batch"], "a `.tsv`", fairseq["batch"], at_most=1
            )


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
    for kind, result in results.items():
        early, late = (
            Figure(max(result[f"MB {n}"].median for n in range(end))) for end in (SETTLED, EPOCHS)
        )
        work = f"{kind}, most MB in {EPOCHS} epochs"
        yield Row(work, late, f"the first {SETTLED}", early, at_most=1.05)
