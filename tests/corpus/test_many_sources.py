"""What a job holds does not grow with its sub-tasks or shards. benchmarks/scale.py has 1,000."""

import errno
import gc
import json
import tracemalloc

import psutil
import pytest

from taskdata import TaskdataError, open_storage
from taskdata.cli.main import main
from taskdata.corpus import index as index_cache
from taskdata.corpus.formats.columnar import row_groups
from taskdata.system import memory as mapping
from taskdata.system import memory as node_memory
from tests.support import buckets, files, ftp, servers
from tests.support.loading import frozen, iterator, make_task
from tests.support.packing import write_parquet

FEW, MANY = 2, 14
TASKS = {"audio": "audio_pretraining", "image": "mae_image_pretraining", "text": "masked_lm"}


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(mapping, "_MOST_COPIED_BYTES", 0)
    monkeypatch.setattr(node_memory, "_MANY_MEMFDS", 2)


def write_places(root, samples=900):
    for n in range(MANY):
        files.write_audio(root / f"audio/{n}/a.wav", samples, seed=n)
        files.write_image(root / f"image/{n}/a.png", seed=n)
        files.write_text(root / f"text/{n}/a.txt", 5, seed=n)
    return root


def subtasks(kind, place, count, *overrides, **keys):
    extra = {f"s{n}": {"_name": TASKS[kind], "data": place.format(n), **keys} for n in range(count)}
    return make_task("multimodal_pretraining", f"task.extra={json.dumps(extra)}", *overrides)


def growth(task_of):
    """How many more descriptors and threads an epoch ends with, from MANY than from FEW."""
    process, held = psutil.Process(), []
    for count in (FEW, MANY):
        gc.collect()
        with iterator(task_of(count), num_workers=0) as batches:
            assert sum(batch["nsentences"] for batch in batches) >= count
            held.append(process.num_fds() + process.num_threads())
        del batches
    return held[1] - held[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "keys"),
    [("text", {"sample_break_mode": "eos"}), ("image", {}), ("audio", {"preload": True})],
)
def test_subtasks_hold_no_descriptor_or_thread(tmp_path, kind, keys):
    place = f"{write_places(tmp_path)}/{kind}/{{}}"
    assert growth(lambda count: subtasks(kind, place, count, **keys)) <= 0


def test_binarised_shards_hold_no_descriptor(tmp_path):
    text = files.write_text(tmp_path / "raw/train.txt", 5).parent

    def task_of(count):
        out = tmp_path / str(count)
        assert main(["prepare", "text", str(text), "--out", str(out)]) == 0
        for suffix in (".bin", ".idx"):
            for n in range(1, count):
                (out / f"train{n}{suffix}").hardlink_to(out / f"train{suffix}")
        return make_task("masked_lm", f"task.data={out}")

    assert growth(task_of) <= 0


@pytest.mark.parametrize("scheme", ["http", "ftp"])
def test_subtasks_share_their_connections_to_a_server(web, scheme):
    with ftp.serving(write_places(web.folder)) as other:
        place = f"{web.url if scheme == 'http' else other.url}/audio/{{}}"
        assert growth(lambda count: subtasks("audio", place, count, "storage.concurrency=1")) < 4


def test_a_client_is_shared_by_buckets_but_never_by_other_keys(monkeypatch):
    def client(endpoint, bucket, key="a"):
        options = {"s3": {"endpoint_url": endpoint, "key": key, "secret": "b"}}
        store = open_storage(f"s3://{bucket}/a", {"options": options})
        assert store.read(store.root) == b"abc"
        return store.backend._connection

    with buckets.serving({"a": b"abc"}) as endpoint:
        first = client(endpoint, "one")
        assert client(endpoint, "two") is first
        assert client(endpoint, "one", key="other") is not first
        assert client(endpoint, "me:word@one") is not first
        monkeypatch.setenv("AWS_SESSION_TOKEN", "renewed")
        assert client(endpoint, "one") is not first


def test_subtasks_share_their_connections_to_memcached(tmp_path):
    place = f"{write_places(tmp_path)}/audio/{{}}"
    with servers.memcached(tmp_path) as (server, _):
        key = f"storage.memcached.servers=['{server}']"
        assert growth(lambda count: subtasks("audio", place, count, key)) <= 0


def test_preloaded_subtasks_that_share_a_descriptor_keep_their_own_samples(tmp_path):
    place = f"{write_places(tmp_path)}/audio/{{}}"
    expected = frozen(list(iterator(subtasks("audio", place, 5))))
    task = subtasks("audio", place, 5, "dataset.worker_type=process", preload=True)
    with iterator(task, num_workers=1) as batches:
        assert frozen(list(batches)) == expected


@pytest.mark.parametrize("holder", ["echo", "parquet"])
def test_subtasks_that_wait_their_turn_keep_no_samples(tmp_path, monkeypatch, holder):
    write_places(tmp_path, samples := 200_000)
    place, keys = f"{tmp_path}/audio/{{}}", {"echo": 2}
    if holder == "parquet":
        monkeypatch.setattr(row_groups, "CACHED_BYTES", 1000)
        place, keys = f"{tmp_path}/{{}}.parquet", {}
        for n in range(MANY):
            clip = (tmp_path / f"audio/{n}/a.wav").read_bytes()
            write_parquet(tmp_path / f"{n}.parquet", "audio", {"a.wav": clip})
    task = subtasks("audio", place, MANY, **keys)
    with iterator(task, num_workers=0) as batches:
        tracemalloc.start()
        try:
            assert sum(1 for _ in batches) >= MANY
            assert tracemalloc.get_traced_memory()[0] < MANY * samples  # Half of the files' bytes.
        finally:
            tracemalloc.stop()


def test_a_lack_of_descriptors_is_not_blamed_on_the_cache(tmp_path, monkeypatch):
    def refuse(path):
        raise OSError(errno.EMFILE, "Too many open files", path)

    monkeypatch.setattr(index_cache, "map_file", refuse)
    with pytest.raises(TaskdataError, match=r"Too many open files.* ulimit -n"):
        subtasks("audio", f"{write_places(tmp_path)}/audio/{{}}", 1)
