"""Raw text from a cold start. Each function gives its `seconds` and its `tokens`."""

import hashlib
import itertools
import os
import tempfile
import time
from pathlib import Path

import numpy as np

LINES_AT_ONCE = 4096


def first_batch(keys):
    """The `digest` is of the ids in its cache."""
    import torch  # noqa: F401  (Importing it is not part of any figure.)

    import taskdata

    with tempfile.TemporaryDirectory() as os.environ["TASKDATA_CACHE"]:
        config = taskdata.load_config(None, ["task._name=masked_lm", *keys])
        started = time.perf_counter()
        task = taskdata.setup_task(config)
        task.load_dataset("train")
        next(iter(task.get_batch_iterator(task.dataset("train"))))
        seconds = time.perf_counter() - started
        (file,) = Path(os.environ["TASKDATA_CACHE"]).rglob("*.bin")
        return _figures(seconds, np.fromfile(file, "<u2"))


def tokenizer_alone(file, tokenizer):
    """Only its fastest call is timed, on lines in memory. Reading the ids out is not."""
    from tokenizers import Tokenizer

    library, seconds, rows = Tokenizer.from_file(f"{tokenizer}/tokenizer.json"), 0, []
    lines, end = map(str.strip, Path(file).read_text().splitlines()), library.get_vocab_size() - 1
    while batch := list(itertools.islice(lines, LINES_AT_ONCE)):
        started = time.perf_counter()
        encodings = library.encode_batch_fast(batch, add_special_tokens=False)
        seconds += time.perf_counter() - started
        rows += [np.array([*encoding.ids, end], "<u2") for encoding in encodings]
    return _figures(seconds, np.concatenate(rows))


def _figures(seconds, ids):
    digest = int.from_bytes(hashlib.sha256(ids).digest()[:6], "little")
    return {"seconds": seconds, "tokens": len(ids), "digest": digest}
