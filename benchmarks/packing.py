"""Packing and blends."""

import json
from pathlib import Path

from benchmarks.contestants.work import END_OF_TEXT, IMAGE_BATCH, ROW, ROWS
from benchmarks.corpora import MANY_CORPORA
from benchmarks.loaders import CORES, settings
from benchmarks.race import HOME, Entry, one_shot, rates, throughput
from benchmarks.table import Figure, Row

PACKED = {
    "_name": "language_modeling",
    "sampler": "pack",
    "tokens_per_sample": ROW,
    "batch_size": ROWS,
}
TOKENS = {**PACKED, "eos_id": END_OF_TEXT, "vocab_size": END_OF_TEXT + 1, "token_dtype": "uint16"}
PHOTOS = {"_name": "mae_image_pretraining", "batch_size": IMAGE_BATCH}


def ours(name, function, task, **arguments):
    """The config is a file, since a thousand corpora would fill a command line."""
    path = HOME / "configs" / f"{''.join(filter(str.isalnum, name))}-{function}.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"task": task}))
    return Entry(name, "ours", function, {"config": str(path), **arguments})


def fill(folders, rounds):
    """Of one whole pass, which is the same in each run."""
    folder, questions = Path(folders["paragraphs"]), folders.corpora / "text/banking77/train.csv"
    once, repeated = ({"data": str(folder / f"{name}.txt")} for name in ("once", "repeated"))
    short = {"data": str(questions), "text_column": "text", "weight": 1}
    blend = {"corpora": {"wiki": {**repeated, "weight": 3}, "questions": short}}
    cases = {
        "WikiText-2, rows of 256": {**once, "tokens_per_sample": 256},
        "WikiText-2 five times, rows of 2,048": repeated,
        "A blend, rows of 256": {**blend, "tokens_per_sample": 256},
        "A blend, rows of 2,048": blend,
    }
    entries = [ours(name, "packed_pass", {**PACKED, **keys}) for name, keys in cases.items()]
    lowest = min(result["fill"].median for result in one_shot(entries, 1).values())
    yield Row(
        "Packed WikiText-2, % full in the worst of four cases", Figure(100 * lowest), at_least=99.5
    )


def packed_planning(folders, rounds):
    cases = {
        "`length`, 10M": {"sampler": "length", "count": 10**7},
        "`pack`, 10M": {"sampler": "pack", "count": 10**7},
        "`pack`, 100M": {"sampler": "pack", "count": 10**8},
    }
    entries = [Entry(name, "ours", "first_planned", case) for name, case in cases.items()]
    length, small, large = one_shot(entries, rounds).values()
    yield Row(
        "Packing 10M documents, s to a batch",
        small["batch"],
        "`length`",
        length["batch"],
        at_most=5,
    )
    yield Row("The same, peak bytes a document", small["batch MB"] * 0.1, at_most=40)
    yield Row("Packing 100M, s to a batch", large["batch"], "10M", small["batch"], at_most=15)


def packed_tokens(folders, rounds):
    path = f"{folders['web-tokens']}/one/train.bin"

    def peer(name, algorithm, bins, workers):
        title = f"{name}, {algorithm.replace('_', ' ')} in {bins:,} bins"
        arguments = {"path": path, "algorithm": algorithm, "bins": bins}
        return settings(title, "packing_peers", name.lower(), workers, **arguments)

    # More bins make rows fuller. They cost Grain nothing, and Zephon a little.
    peers = [
        *peer("Grain", "first_fit", 1000, (0, CORES)),
        *peer("Grain", "best_fit", 1000, (0, CORES)),
        *peer("Zephon", "first_fit", 8, [0]),
        *peer("Zephon", "best_fit", 64, (0, CORES)),
    ]
    results = throughput([ours("taskdata", "packed", {**TOKENS, "data": path}), *peers], rounds)
    own = results.pop("taskdata")
    for work, key, scale, target in (
        ("Packed tokens, M/s", "rate", 1e-6, 10),
        ("The same, % full", "fill", 100, 1),
    ):
        _, best = max((result[key].median, name) for name, result in results.items())
        yield Row(work, own[key] * scale, best, results[best][key] * scale, target)


def raw_text(folders, rounds):
    """Zephon tokenises as it goes, and taskdata before its first batch."""
    folder, tokenizer = folders["web-text"], folders["gpt2"]
    entries = [
        ours("taskdata", "packed_pass", {**PACKED, "data": folder, "tokenizer": tokenizer}),
        *settings(
            "Zephon", "packing_peers", "zephon_pass", [CORES], folder=folder, tokenizer=tokenizer
        ),
    ]
    own, peer = one_shot(entries, rounds).values()
    for work, key in (("Raw text, packed, s to a batch", "batch"), ("The same, s a pass", "pass")):
        yield Row(work, own[key], "Zephon", peer[key], at_most=1)


def many_corpora(folders, rounds):
    # Descriptors and state are watched for enough batches to read from every corpus.
    kinds = {
        "Packed tokens": ("web-tokens", TOKENS, "packed", 2000, "M/s", 1e-6),
        "Photos": ("dealt-photos", PHOTOS, "images", 100, "images/s", 1),
    }
    for kind, (data, keys, function, batches, unit, scale) in kinds.items():
        folder = folders[data]
        corpora = {f"corpus{n}": {"data": f"{folder}/many/{n}"} for n in range(MANY_CORPORA)}
        tasks = {"one": {**keys, "data": f"{folder}/one"}, "many": {**keys, "corpora": corpora}}
        # This comes first, so that it leaves the indexes.
        (held,) = one_shot([ours(kind, "most_held", tasks["many"], batches=batches)], 1).values()
        (start,) = one_shot([ours(kind, "first_from_file", tasks["many"])], rounds).values()
        one, many = rates([ours(n, function, t) for n, t in tasks.items()], rounds).values()
        work = f"{kind} from {MANY_CORPORA:,} corpora, {unit}"
        yield Row(work, many * scale, "one corpus", one * scale, 0.8)
        yield Row("The same, indexed, s to a batch", start["batch"], at_most=10)
        yield Row("The same, most descriptors", held["descriptors"], at_most=1024)
        yield Row("The same, KB of state", held["state"] * 1e-3, at_most=200)
