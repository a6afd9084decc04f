"""taskdata, through its public iterator, with its default workers and all checks."""

import itertools
import json
import os
import resource
import tempfile
import threading
import time

import numpy as np
import psutil
import torch  # noqa: F401  (Importing it is not part of any figure.)

import taskdata
from benchmarks.contestants import work

KEYS = {
    "image": [f"batch_size={work.IMAGE_BATCH}"],
    "audio": [
        f"min_sample_size={work.MIN_SAMPLES}",
        f"max_sample_size={work.MAX_SAMPLES}",
        "enable_padding=false",  # The peers crop each batch to its shortest.
    ],
    "text": [f"batch_size={work.TEXT_BATCH}", f"tokens_per_sample={work.TEXT_BLOCK}"],
}
AMOUNT = {
    "image": lambda batch: batch["nsentences"],
    "audio": lambda batch: batch["ntokens"] / work.RATE,
    "text": lambda batch: batch["ntokens"],
}


def loaded_task(keys=(), config=None):
    task = taskdata.setup_task(taskdata.load_config(config, keys))
    task.load_dataset("train")
    return task


def iterator_of(task, **arguments):
    return task.get_batch_iterator(task.dataset("train"), **arguments)


def open_iterator(folders, *overrides):
    keys = [
        f"task.{mode}.{key}" for mode in folders for key in [f"data={folders[mode]}", *KEYS[mode]]
    ]
    # The base preset has the paper's masks: 16 clones of an image, and 8 of a waveform.
    named = ["task._name=multimodal_pretraining", "model.preset=base"]
    return iterator_of(loaded_task([*named, *keys, *overrides]))


def batches(folder, mode, keys=(), workers=None, kind=None):
    own = [f"task.{mode}.{key}" for key in keys]
    if workers is not None:
        own += [f"dataset.num_workers={workers}", f"dataset.worker_type={kind}"]
    return map(AMOUNT[mode], work.endless(open_iterator({mode: folder}, *own)))


def paired(data, mode):
    size = {"audio": work.SEGMENT_BATCH, "image": work.IMAGE_BATCH}[mode]
    keys = ["_name=paired", f"data={data}", f"fields=[{mode},text]", f"batch_size={size}"]
    task = loaded_task([f"task.{key}" for key in keys])
    return map(AMOUNT[mode], work.endless(iterator_of(task)))


def mixed(folders, rounds):
    """Seconds for an epoch of all three, and for an epoch of each alone, in turns."""
    ratios = {"image": 0.08, "audio": 0.05, "text": 0.25}
    iterators = {
        name: open_iterator(
            {mode: folders[mode] for mode in modes}, *(f"task.{m}.ratio={ratios[m]}" for m in modes)
        )
        for name, modes in {"mixed": list(folders), **{mode: [mode] for mode in folders}}.items()
    }
    seconds = dict.fromkeys(iterators, 0.0)
    for number, name in itertools.product(range(rounds + 1), iterators):
        started = time.perf_counter()
        for _ in iterators[name]:
            pass
        seconds[name] += (time.perf_counter() - started) / rounds if number else 0
    return {"mixed": seconds.pop("mixed"), "parts": sum(seconds.values())}


def first_index(folder, mode, rounds):
    """Seconds to an iterator with nothing cached, and to read each file's first 16 KB."""
    laps, paths = [], []
    next(iter(open_iterator({mode: f"{folder}/0"})))  # Imports are not part of it.
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as os.environ["TASKDATA_CACHE"]:
            paths = [f"{top}/{name}" for top, _, names in os.walk(folder) for name in names]
            meter = work.Meter()
            for path in paths:
                with open(path, "rb") as file:
                    file.read(16_384)
            meter.lap("heads")
            iterator = open_iterator({mode: folder})
            len(iterator)
            meter.lap("index")
            laps.append(meter.figures)
    medians = {name: np.median([lap[name] for lap in laps]) for name in ("heads", "index")}
    return {**medians, "files": len(paths)}


def first_batch(folder, mode, cache):
    os.environ["TASKDATA_CACHE"] = cache
    return work.first_batch(lambda: open_iterator({mode: folder}))


def first_of_table(data, cache, dictionary=None):
    """With a dictionary, its rows are speech with transcripts."""
    os.environ["TASKDATA_CACHE"] = cache
    fields = f"fields={{audio: {{}}, text: {{dictionary: {dictionary}}}}}"
    keys = [
        f"data={data}",
        *(["_name=paired", fields] if dictionary else ["_name=audio_pretraining"]),
    ]
    return work.first_batch(lambda: iterator_of(loaded_task([f"task.{key}" for key in keys])))


def epochs(folders, keys, count):
    """After each epoch, the memory and open files of this process and its workers."""
    iterator, figures = open_iterator(folders, "task.text.ratio=0.002", *keys), {}
    for number in range(count):
        for _ in iterator:
            pass
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        # Without pages of mapped files, which the system takes back at will.
        memories = (process.memory_info() for process in family)
        figures[f"MB {number}"] = sum(memory.rss - memory.shared for memory in memories) / 1e6
        figures[f"files {number}"] = sum(process.num_fds() for process in family)
    return figures


class Sized(taskdata.Dataset):
    def __init__(self, sizes):
        self.sizes = sizes

    def __len__(self):
        return len(self.sizes)

    def load(self, ids):
        return None

    def transform(self, loaded, draw):
        return {}


def task_with(dataset, *overrides):
    @taskdata.register_task("given")
    class Given(taskdata.Task):
        def load_dataset(self, split):
            self.datasets[split] = dataset

    return loaded_task(["task._name=given", *overrides])


def plain(folder, dataset):
    task = task_with(getattr(work, dataset)(folder), f"task.batch_size={work.IMAGE_BATCH}")
    iterator = work.endless(iterator_of(task))
    return (batch["nsentences"] for batch in iterator)


def plain_start(folder, dataset):
    return work.first_batch(lambda: plain(folder, dataset))


def planning(count, ranks):
    task = task_with(Sized(work.speech_like_sizes(count)), f"task.max_tokens={work.MAX_TOKENS}")

    def open_on(ranks):
        return iterator_of(task, num_shards=ranks, shard_id=ranks - 1)

    meter = work.Meter()
    first = open_on(ranks)
    next(iter(first))
    meter.lap("first batch")
    first.seek(len(first))
    next(iter(first))
    meter.lap("later epoch")
    first.seek(int(999.6 * len(first)))
    state = first.state_dict()
    first.close()
    del first

    meter.restart()
    resumed = open_on(ranks + 7)
    resumed.load_state_dict(state)
    next(iter(resumed))
    meter.lap("resume")
    return meter.figures


class SizedSequences(Sized):
    """A packed batch needs sequences to join, so each sample has one token."""

    def transform(self, loaded, draw):
        return {"net_input": {"source": np.zeros((len(draw.ids), 1), np.int64)}}


def first_planned(count, sampler):
    keys = [f"task.sampler={sampler}", f"task.max_tokens={work.ROWS * work.ROW}"]
    rows = [f"task.batch_size={work.ROWS}"] if sampler == "pack" else []
    task = task_with(SizedSequences(work.web_like_sizes(count)), *keys, *rows)
    return work.first_batch(lambda: iterator_of(task))


def from_file(config):
    return iterator_of(loaded_task(config=config))


def _packed(batches):
    return work.Packed((batch["ntokens"], batch["target"].numel()) for batch in batches)


def packed(config):
    return _packed(from_file(config).endless())


def images(config):
    return map(AMOUNT["image"], from_file(config).endless())


def packed_pass(config):
    """With nothing cached, not even the index."""
    with tempfile.TemporaryDirectory() as os.environ["TASKDATA_CACHE"]:
        meter = work.Meter()
        return work.first_pass(meter, _packed(from_file(config)))


def first_from_file(config):
    return work.first_batch(lambda: from_file(config))


def most_held(config, batches):
    """The most descriptors from the start on, and the longest state, under the usual limit."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    most, is_done = {"descriptors": 0, "state": 0}, threading.Event()

    def count_descriptors():
        while not is_done.wait(0.005):
            most["descriptors"] = max(most["descriptors"], psutil.Process().num_fds())

    threading.Thread(target=count_descriptors, daemon=True).start()
    iterator = from_file(config)
    for number, _ in enumerate(itertools.islice(iterator.endless(), batches), 1):
        if number % (batches // 20) == 0:
            most["state"] = max(most["state"], len(json.dumps(iterator.state_dict())))
    is_done.set()
    return most
