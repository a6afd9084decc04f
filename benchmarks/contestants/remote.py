"""taskdata on stores, with all of a section's settings in one process."""

import json
import os
import tempfile
import time
from contextlib import ExitStack
from urllib.request import urlopen

from benchmarks.contestants.ours import AMOUNT, iterator_of, loaded_task, open_iterator

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def first_epochs(settings, rounds):
    """{name: figures} from {name: [mode, data, *keys]}. The first round starts with no index."""
    figures = {name: {"rates": []} for name in settings}
    with tempfile.TemporaryDirectory() as os.environ["TASKDATA_CACHE"]:
        for name in [*settings] * rounds:
            mode, data, *keys = settings[name]
            with open_iterator({mode: data}, *keys) as batches:
                started = time.perf_counter()
                amount = sum(map(AMOUNT[mode], batches))
                figures[name]["rates"].append(amount / (time.perf_counter() - started))
    return figures


def traffic(url, keys, layouts):
    """The requests and bytes of a pass, for each [nodes, ranks on each, whether they cache]."""
    with tempfile.TemporaryDirectory() as os.environ["TASKDATA_CACHE"]:
        return {"passes": [_traffic(url, keys, *layout) for layout in layouts]}


def _traffic(url, keys, nodes, ranks_per_node, has_cache):
    with ExitStack() as stack:
        caches, ranks = stack.enter_context(tempfile.TemporaryDirectory()), []
        for rank in range(world_size := nodes * ranks_per_node):
            cache = [f"storage.disk_cache.dir={caches}/{rank // ranks_per_node}"] * has_cache
            batches = iterator_of(
                loaded_task([*keys, *cache]), num_shards=world_size, shard_id=rank
            )
            ranks.append(stack.enter_context(batches))
        before = _counts(url)
        for _ in zip(*ranks, strict=True):
            pass
        return {name: count - before[name] for name, count in _counts(url).items()}


def _counts(url):
    with urlopen(f"{url}/counts") as answer:
        return json.load(answer)
