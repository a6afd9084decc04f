import os
import random
import signal
import time

import pymemcache
import pytest
import torch

from taskdata import TaskdataError, open_storage
from taskdata.config.groups import DiskCacheConfig, StorageConfig
from taskdata.corpus import file_column
from taskdata.storage.disk_cache import DiskCache
from tests.support import commands, files, servers
from tests.support.loading import frozen, iterator, make_task
from tests.support.packing import files_below, in_parts, write_parquet, write_tar


@pytest.fixture
def memcached(tmp_path):
    with (
        servers.memcached(tmp_path) as (first, process),
        servers.memcached(tmp_path) as (second, _),
    ):
        yield [first, second], process


@pytest.fixture(params=["disk", "memcached"])
def cache(request, tmp_path):
    if request.param == "disk":
        return f"storage.disk_cache.dir={tmp_path}/cache"
    return f"storage.memcached.servers={request.getfixturevalue('memcached')[0]}"


def fetches(web):
    return [
        request for request in web.requests if request.range != "bytes=0-0" and "." in request.path
    ]


def entries(folder):
    return [path for path in folder.glob("*/??/*") if path.is_file()]


def bytes_in(folder):
    return sum(path.stat().st_size for path in entries(folder))


def as_loose(folder, clips):
    for name, data in clips.items():
        (folder / name).write_bytes(data)


def as_listed(folder, clips):
    as_loose(folder, clips)
    if not (folder / "train.tsv").exists():
        rows = (f"{name}\t{(len(data) - 44) // 2}\n" for name, data in clips.items())
        (folder / "train.tsv").write_text(".\n" + "".join(rows))


def as_tar(folder, clips):
    write_tar(folder / "a.tar", clips)


def as_parquet(folder, clips):
    write_parquet(folder / "a.parquet", "audio", clips)


@pytest.mark.parametrize(
    "store",
    [as_loose, as_tar, *(pytest.param(s, marks=pytest.mark.slow) for s in (as_listed, as_parquet))],
)
def test_a_later_run_fetches_nothing_until_the_source_changes(
    corpus, web, batches_of, expected, cache, store
):
    clips = files_below(corpus / "audio/train")
    store(web.folder, clips)
    assert batches_of("audio", web.url, cache) == expected("audio")
    web.forget()
    assert batches_of("audio", web.url, cache) == expected("audio")
    assert fetches(web) == []
    # The same size and the same start, so only the file's version tells.
    store(web.folder, {**clips, "17.wav": clips["17.wav"][:-5000] + bytes(5000)})
    assert (
        batches_of("audio", web.url, cache) == batches_of("audio", web.folder) != expected("audio")
    )


def test_a_large_local_folder_is_not_served_stale_either(tmp_path, batches_of, cache, monkeypatch):
    monkeypatch.setattr(file_column, "MAX_FILES_COMPARED", 0)
    path = files.write_audio(tmp_path / "data/a.wav", 15_000)
    before = batches_of("audio", path.parent, cache)
    time.sleep(0.02)  # Past the file system's clock tick.
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    assert batches_of("audio", path.parent, cache) == batches_of("audio", path.parent) != before


def test_a_plugins_reads_go_through_the_caches(web, tmp_path):
    (web.folder / "a.bin").write_bytes(b"abcdef")
    settings = StorageConfig(disk_cache=DiskCacheConfig(tmp_path))
    assert [open_storage(web.url, settings).read(f"{web.url}/a.bin", 1, 3) for _ in "12"] == [
        b"bcd"
    ] * 2
    assert len(fetches(web)) == 1


def test_any_part_of_an_entry_comes_back(tmp_path):
    cache, data = DiskCache(str(tmp_path), 10**7), os.urandom(3 << 15)
    for size in (0, 1, 1 << 15, (1 << 15) + 1, len(data)):
        cache.put(key := f"{size:040x}", data[:size])
        for start, length in [
            (0, None),
            (0, 0),
            (size, 5),
            (size // 2, 40_000),
            (32_767, 2),
            (10**6, 1),
        ]:
            assert cache.get(key, start, length) == data[:size][start:][:length]


@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "swap"])
def test_a_damaged_disk_cache_costs_one_warning(
    corpus, tmp_path, batches_of, expected, caplog, damage
):
    arguments = "audio", corpus / "audio", f"storage.disk_cache.dir={tmp_path}"
    batches_of(*arguments)
    held = {path: path.read_bytes() for path in entries(tmp_path)}
    for (path, data), other in zip(held.items(), reversed(held.values()), strict=True):
        flipped = data[:900] + bytes([data[900] ^ 1]) + data[901:]
        path.write_bytes({"flip": flipped, "cut": data[:-1], "empty": b"", "swap": other}[damage])
    next(tmp_path.glob("*/ledger")).write_text("0 nonsense")
    assert batches_of(*arguments) == expected("audio")
    assert caplog.text.count("This costs only speed") == 1
    assert {path: path.read_bytes() for path in entries(tmp_path)} == held


@pytest.mark.parametrize("setting", ["{dir: FOLDER/file/cache}", "{dir: FOLDER, max_size: 1KB}"])
def test_a_disk_cache_that_takes_nothing_costs_one_warning(
    corpus, tmp_path, batches_of, expected, caplog, setting
):
    (tmp_path / "file").touch()
    data = write_tar(tmp_path / "a.tar", files_below(corpus / "audio"))
    keys = "task.sampler={_name: block, shard_size: 4}", f"storage.disk_cache={setting}"
    own = batches_of("audio", data, keys[0], keys[1].replace("FOLDER", str(tmp_path)))
    assert own == expected("audio", keys[0])
    assert caplog.text.count("This costs only speed") == 1


WRITER = """
import random, resource, signal, sys
from taskdata.storage.disk_cache import DiskCache
cache = DiskCache(sys.argv[1], 2_000_000)
if sys.argv[2:]:
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
for turn in range(10**9):
    number = random.SystemRandom().randrange(200)
    key, data = f"{number:040x}"[::-1], random.Random(number).randbytes(500 * number)
    with cache.locked([key]):
        if (found := cache.get(key)) is None:
            cache.put(key, data)
    assert found in (None, data)
    if turn == 200:
        print("busy", flush=True)
"""


@pytest.mark.slow
def test_the_disk_cache_stays_right_and_bounded_under_kills_and_a_full_disk(tmp_path):
    (tmp_path / "ab").mkdir()
    (tmp_path / "ab/mine").write_text("The user's own file.")
    for _ in range(3):
        jobs = [commands.PythonJob(["-c", WRITER, tmp_path, *full]) for full in ([], [], ["full"])]
        for job in jobs:
            job.wait_for("busy")
        results = [job.kill() for job in jobs]
        assert [result.code for result in results] == [-signal.SIGKILL] * 3, results
        assert [result.output.count("costs only speed") for result in results] == [0, 0, 1]
        assert 1_000_000 < bytes_in(tmp_path) <= 2_000_000
    assert (tmp_path / "ab/mine").exists()


def client_of(server):
    return pymemcache.Client(server, default_noreply=False)


def test_memcached_takes_large_values_and_long_addresses_on_all_servers(web, batches_of, memcached):
    folder = web.folder / ("long name " * 20) / ("é" * 100)
    for number in range(20):
        files.write_audio(folder / f"{number}.wav", 1_200_000 if number == 0 else 3000, seed=number)
    keys = f"storage.memcached.servers={memcached[0]}", "task.max_sample_size=5000"
    local = batches_of("audio", web.folder, keys[1])
    assert batches_of("audio", web.url, *keys) == local
    web.forget()
    assert batches_of("audio", web.url, *keys) == local
    assert fetches(web) == []
    assert all(client_of(server).stats()[b"curr_items"] for server in memcached[0])


def test_damaged_values_in_memcached_cost_one_warning(
    corpus, batches_of, expected, memcached, caplog, monkeypatch
):
    stored, set_many = [], pymemcache.PooledClient.set_many
    monkeypatch.setattr(
        pymemcache.PooledClient,
        "set_many",
        lambda self, values, **options: stored.append(values) or set_many(self, values, **options),
    )
    arguments = "audio", corpus / "audio", f"storage.memcached.servers={memcached[0][:1]}"
    batches_of(*arguments)
    values = {name: value for some in stored for name, value in some.items()}
    for number, (name, value) in enumerate(values.items()):
        wrong = [value[:-1] + b"?", b"", b"\xff" * 9, next(iter(values.values()))][number % 4]
        client_of(memcached[0][0]).set(
            name, wrong, flags=1
        )  # To other clients, that means a pickle.
    assert batches_of(*arguments) == expected("audio")
    assert caplog.text.count("This costs only speed") == 1


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_memcached_that_dies_or_hangs_costs_one_warning(
    corpus, expected, memcached, caplog, number, monkeypatch
):
    monkeypatch.setattr("taskdata.storage.caches._TIMEOUT_SECONDS", 0.5)
    keys = (
        f"task={{data: {corpus}/audio, max_tokens: 20000}}",
        f"storage.memcached.servers={memcached[0][:1]}",
    )
    with iterator(make_task("audio_pretraining", *keys), num_workers=0) as batches:
        first = next(iter(batches))
        memcached[1].send_signal(number)
        assert frozen([first, *batches]) == expected("audio")
    assert caplog.text.count("This costs only speed") == 1


def test_a_full_memcached_costs_one_warning(tmp_path, batches_of, caplog):
    for number in range(8):
        files.write_audio(tmp_path / f"data/{number}.wav", 400_000, seed=number)
    arguments = "audio", tmp_path / "data", "task.max_sample_size=5000"
    with servers.memcached(tmp_path, "-m", 2, "-M") as (server, _):
        for _ in range(2):
            assert batches_of(*arguments, f"storage.memcached.servers=[{server}]") == batches_of(
                *arguments
            )
    assert caplog.text.count("This costs only speed") == 1


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """2,600 clips of 2 to 5 KB, in ten tar files."""
    folder, chance = tmp_path_factory.mktemp("shards"), random.Random(0)
    kinds = [
        files.write_audio(folder / "a.wav", 1000 + 50 * n, seed=n).read_bytes() for n in range(30)
    ]
    (folder / "a.wav").unlink()
    for number, part in enumerate(
        in_parts({f"{n:05d}.wav": chance.choice(kinds) for n in range(2600)}, 10)
    ):
        write_tar(folder / f"{number}.tar", part)
    return folder


@pytest.mark.slow
def test_with_a_fifth_in_cache_a_node_fetches_the_data_about_once_a_pass(shards, web, tmp_path):
    web.folder, size = shards, sum(path.stat().st_size for path in shards.iterdir())
    cache = f"storage.disk_cache={{dir: {tmp_path}/cache, max_size: {size // 5}}}"
    keys = f"task.data={web.url}/{{0..9}}.tar", "task={sampler: block, max_tokens: 15000}", cache
    ranks = [
        iterator(make_task("audio_pretraining", *keys), num_shards=2, shard_id=r, num_workers=1)
        for r in (0, 1)
    ]
    for _ in range(2):
        web.forget()
        real = [b["id"] for step in zip(*ranks, strict=True) for b in step if not b["filler"]]
        assert sorted(torch.cat(real).tolist()) == list(range(2600))
        assert 0.6 * size < sum(web.sent) <= 1.2 * size
        assert len(fetches(web)) < 2600 / 7
        assert bytes_in(tmp_path / "cache") <= size // 5
    for batches in ranks:
        batches.close()


def test_open_storage_takes_its_settings_as_a_dict(tmp_path):
    (path := tmp_path / "sample").write_bytes(b"abc")
    storage = open_storage(path, {"disk_cache": {"dir": str(tmp_path / "cache")}})
    assert storage.read(str(path)) == b"abc"
    assert len(entries(tmp_path / "cache")) == 1
    with pytest.raises(TaskdataError, match=r'Did you mean "storage\.retries"'):
        open_storage(path, {"retry": 1})
