"""Raw text, from a cold start to its first batch."""

from benchmarks.race import Entry, Failed, one_shot
from benchmarks.table import Figure, Row


def _row(work, entries, rounds, target):
    results = one_shot(entries, rounds)
    if len({result["digest"] for result in results.values()}) > 1:
        raise Failed(f"{' and '.join(results)} gave different ids.")
    own, other = (
        Figure(result["tokens"].median / result["seconds"].median / 1e6, result["seconds"].spread)
        for result in results.values()
    )
    return Row(f"{work}, M tokens/s", own, entries[1].name, other, target)


def split_text(folders, rounds):
    keys = {"keys": [f"task.data={folders['raw-words']}"]}
    entries = [
        Entry("taskdata", "text", "first_batch", keys),
        Entry("0.1.0", "text", "first_batch", {**keys, "release": folders["taskdata-0.1.0"]}),
    ]
    yield _row("Raw text to a batch, split at white space", entries, rounds, 5)


def tokenised_text(folders, rounds):
    file, tokenizer = f"{folders['raw-words']}/train.txt", folders["gpt2"]
    keys = {"keys": [f"task.data={file}", f"task.tokenizer={tokenizer}"]}
    entries = [
        Entry("taskdata", "text", "first_batch", keys),
        Entry("it alone", "text", "tokenizer_alone", {"file": file, "tokenizer": tokenizer}),
    ]
    yield _row("The same with GPT-2's tokenizer", entries, rounds, 1)
