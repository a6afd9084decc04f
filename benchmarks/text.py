"""Raw text to its first batch. Each section prints a table, and yields (name, ratio, target)."""

import sys

from benchmarks.race import Entry, one_shot


def speed_ratio(title, entries, rounds):
    """The first one's speed over the second's."""
    results = one_shot(entries, rounds)
    if len({result["digest"] for result in results.values()}) > 1:
        sys.exit(f"{title}: {' and '.join(results)} gave different ids.")
    print(f"\n| {title} | Seconds | M tokens/s |\n| --- | ---: | ---: |")
    for name, result in results.items():
        rate = result["tokens"].median / result["seconds"].median
        print(f"| {name} | {result['seconds']} | {rate / 1e6:.2f} |")
    own, other = (result["seconds"].median for result in results.values())
    return other / own


def split_text(folders, rounds):
    keys = {"keys": [f"task.data={folders['raw-words']}"]}
    entries = [
        Entry("taskdata", "text", "first_batch", keys),
        Entry("0.1.0", "text", "first_batch", {**keys, "release": folders["taskdata-0.1.0"]}),
    ]
    title = "Raw text, split at white space"
    yield f"{title}: speed over 0.1.0", speed_ratio(title, entries, rounds), 5


def tokenised_text(folders, rounds):
    file, tokenizer = f"{folders['raw-words']}/train.txt", folders["gpt2"]
    keys = {"keys": [f"task.data={file}", f"task.tokenizer={tokenizer}"]}
    entries = [
        Entry("taskdata", "text", "first_batch", keys),
        Entry("The tokenizer", "text", "tokenizer_alone", {"file": file, "tokenizer": tokenizer}),
    ]
    title = "Raw text, with a tokenizer"
    yield f"{title}: speed over the tokenizer alone", speed_ratio(title, entries, rounds), 1
