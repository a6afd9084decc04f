"""How many requests and bytes remote shards cost, on one rank and on many nodes."""

import gc
import itertools
import random
import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskdata import TaskdataError
from taskdata.errors import OutageError
from taskdata.storage import joined_reads
from taskdata.storage.base import Pin, Span
from taskdata.storage.joined_reads import JoinedReads
from tests.support import buckets, files
from tests.support.loading import frozen, iterator, make_task
from tests.support.packing import files_below, in_parts, write_tar, write_zip

COUNT, RUN = 120, 10
BLOCK = f"task={{sampler: {{_name: block, shard_size: {RUN}, window: 3}}, batch_size: 4}}"


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("clips"), random.Random(0)
    for number in range(COUNT):
        files.write_audio(folder / f"{number:03}.wav", chance.randrange(5000, 7000), seed=number)
    return files_below(folder)


@pytest.fixture(scope="module")
def tars(tmp_path_factory, clips):
    folder = tmp_path_factory.mktemp("tars")
    for number, part in enumerate(in_parts(clips, 3)):
        write_tar(folder / f"{number}.tar", part)
    return folder


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def opened(data, *keys, **arguments):
    task = make_task("audio_pretraining", f"task.data={data}", BLOCK, *keys)
    return iterator(task, **arguments)


def epoch(web, data, *keys, **arguments):
    """Its batches. `web` has then seen only their requests."""
    with opened(data, *keys, **arguments) as batches:
        web.forget()
        return frozen(list(batches))


def held_bytes():
    return sum(stretch.held_bytes for stretch in joined_reads._holders)


@pytest.mark.parametrize("key", ["dataset.num_workers=0", "task.echo=2", "task.ratio=0.5"])
def test_one_rank_fetches_a_shard_in_one_request(web, tars, key):
    web.folder = tars
    assert epoch(web, tars, key) == epoch(web, web.url, key)
    if "ratio" in key:  # The shards of its last window are read in part, and fetched in part.
        assert sum(web.sent) < 0.55 * size_of(tars)
    else:
        assert len(web.requests) <= COUNT / RUN
        assert sum(web.sent) < size_of(tars)


def test_shards_on_s3_come_in_joined_requests(tars):
    requests = []
    objects = {f"data/{name}": data for name, data in files_below(tars).items()}
    with buckets.serving(objects, requests.append) as endpoint:
        batches = opened("s3://bucket/data", buckets.s3_keys(endpoint))
        requests.clear()
        with batches, opened(tars) as local:
            assert frozen(list(batches)) == frozen(list(local))
    assert 0 < len(requests) <= COUNT / RUN


def test_a_zip_comes_in_joined_requests(web, tars, clips):
    write_zip(web.folder / "a.zip", clips, zipfile.ZIP_DEFLATED)
    assert epoch(web, tars) == epoch(web, web.url)
    assert len(web.requests) <= COUNT / RUN + 1


def test_each_corpus_of_a_blend_comes_in_joined_requests(web, tars):
    web.folder, found = tars, []
    for root in (tars, web.url):
        corpora = ", ".join(f"c{n}: {{data: '{root}/{n}.tar'}}" for n in range(3))
        with iterator(make_task("audio_pretraining", f"task.corpora={{{corpora}}}", BLOCK)) as own:
            web.forget()
            found.append([frozen(batch) | own.state_dict() for batch in own])
    assert found[0] == found[1]
    assert len(web.requests) < COUNT / 4
    assert sum(web.sent) < 1.05 * size_of(tars)


def test_requests_are_joined_across_captions(web, clips):
    captions = {name.replace("wav", "txt"): b"a b c" for name in clips}
    write_tar(web.folder / "a.tar", dict(sorted((clips | captions).items())))
    task = make_task("paired", f"task.data={web.url}", "task.fields=[audio,text]", BLOCK)
    with iterator(task) as batches:
        web.forget()
        assert sum(batch["nsentences"] for batch in batches) == COUNT
    assert len(web.requests) <= COUNT / RUN + 1


def test_a_batch_of_neighbours_is_one_request_under_any_sampler(web, tars):
    web.folder = tars
    keys = f"task.data={web.url}", "task={sampler: sequential, batch_size: 8}"
    with iterator(make_task("audio_pretraining", *keys)) as batches:
        web.forget()
        assert len(list(batches)) == len(web.requests) == COUNT / 8


def test_a_resumed_run_fetches_only_what_is_left(web, tars):
    web.folder = tars
    with opened(tars) as local, opened(web.url) as batches:
        list(itertools.islice(local, COUNT // 8))
        batches.load_state_dict(local.state_dict())
        web.forget()
        assert frozen(list(batches)) == frozen(list(local))
    assert sum(web.sent) < 0.55 * size_of(tars)


@pytest.mark.slow
@pytest.mark.parametrize(("nodes", "ranks", "has_cache"), [(2, 1, False), (3, 2, True)])
def test_nodes_fetch_one_copy_between_them(web, tars, tmp_path, nodes, ranks, has_cache):
    web.folder, world = tars, nodes * ranks

    def read(data):
        with ExitStack() as stack:
            each = []
            for rank in range(world):
                cache = [f"storage.disk_cache.dir={tmp_path}/{rank // ranks}"] * has_cache
                own = opened(data, *cache * (data != tars), num_shards=world, shard_id=rank)
                each.append(stack.enter_context(own))
            web.forget()
            return [frozen(list(step)) for step in zip(*each, strict=True)]

    assert read(tars) == read(web.url)
    assert 0.9 * size_of(tars) < sum(web.sent) < size_of(tars)
    if world == 2 and not has_cache:  # Each has half of a sample's neighbours.
        assert len(web.requests) < 0.65 * COUNT


def test_the_ranks_of_one_node_share_whole_shards(web, tars, tmp_path):
    web.folder, keys = tars, (f"storage.disk_cache.dir={tmp_path}", "dataset.num_workers=0")
    for most in (COUNT / RUN + 4, 0):  # The first rank's first batch does not know of the others.
        each = [opened(web.url, *keys, num_shards=2, shard_id=rank) for rank in (0, 1)]
        web.forget()
        assert len(list(zip(*each, strict=True))) == COUNT / 8
        assert len(web.requests) <= most
        assert sum(web.sent) < 1.05 * size_of(tars)
        shutil.rmtree(next(tmp_path.glob("*/ranks")))  # As if the next run came much later.


@pytest.mark.slow
def test_worker_processes_fetch_only_their_ranks_samples(web, tars, tmp_path):
    web.folder, share = tars, {"num_shards": 2, "shard_id": 1}
    keys = "dataset={worker_type: process, num_workers: 1}", f"storage.disk_cache.dir={tmp_path}"
    assert epoch(web, tars, **share) == epoch(web, web.url, *keys, **share)
    assert sum(web.sent) < 0.55 * size_of(tars)


def test_memory_is_bounded_and_goes_with_the_loop(web, tars, monkeypatch):
    web.folder, most = tars, 250_000
    monkeypatch.setattr(joined_reads, "MOST_HELD_BYTES", most)
    gc.collect()
    with opened(web.url, "dataset.num_workers=0") as batches:
        web.forget()
        assert most / 2 < max(held_bytes() for _ in batches) <= most
        assert COUNT / RUN < len(web.requests) < COUNT
        assert sum(web.sent) < size_of(tars)
        next(iter(batches))
        assert held_bytes()
    assert not held_bytes()


def test_the_samples_of_a_failed_request_are_tried_again(web, tars):
    web.folder, faults = tars, itertools.cycle(["truncate", 503, "truncate quietly"])
    with opened(web.url) as batches, opened(tars) as local:
        web.fault = lambda request: next(faults) if web.requests.count(request) < 2 else None
        web.forget()
        assert frozen(list(batches)) == frozen(list(local))
    assert len(web.requests) > 2 * COUNT


def test_a_link_too_narrow_for_joined_requests_brings_single_samples(web, tars):
    web.folder, stalled = tars, []

    def stall_if_joined(request):
        first, last = map(int, request.range.removeprefix("bytes=").split("-"))
        if last - first > 20_000:
            stalled.append(request)
            return "stall"
        return None

    with opened(tars) as local:
        expected = frozen(list(local))
    with opened(web.url, "storage={timeout: 0.3, retries: 2}", "dataset.num_workers=0") as batches:
        web.fault = stall_if_joined
        assert frozen(list(batches)) == expected
    assert 0 < len(stalled) <= 4  # Those of the first batch.


def test_a_loop_goes_on_after_an_outage(web, tars):
    web.folder, found = tars, []
    with opened(web.url, "storage.retries=0") as batches, opened(tars) as local:
        found.append(next(iter(batches)))
        web.fault = lambda request: 503
        with pytest.raises(OutageError):
            found.extend(batches)
        web.fault = lambda request: None
        assert frozen([*found, *batches]) == frozen(list(local))


def test_a_shard_that_is_replaced_stops_the_loop(web, clips):
    write_tar(web.folder / "a.tar", clips)
    with opened(web.url, "dataset={on_error: skip, num_workers: 0}") as batches:
        next(iter(batches))
        write_tar(web.folder / "a.tar", {k: v[:-9] + bytes(9) for k, v in clips.items()})
        with pytest.raises(TaskdataError, match=r"a\.tar has changed since it was indexed"):
            list(batches)


def test_a_damaged_sample_spares_those_that_came_with_it(web, clips):
    path = write_zip(web.folder / "a.zip", clips)
    middle = clips["030.wav"][-100:]
    path.write_bytes(path.read_bytes().replace(middle, bytes(100)))
    with opened(web.url, "dataset.on_error=skip") as batches:
        assert sum(batch["nsentences"] for batch in batches) == COUNT - 1
        assert [sample["id"] for sample in batches.skipped] == [30]


SPANS = st.builds(
    Span, st.sampled_from("ab"), st.integers(0, 40).map(lambda n: n * 900), st.integers(1, 3000)
)


@settings(max_examples=60)
@given(st.lists(st.lists(SPANS, min_size=1, max_size=6), max_size=8), st.lists(SPANS, max_size=9))
def test_any_spans_come_back_as_they_are(batches, never_read):
    data = {name: random.Random(name).randbytes(38_000) for name in "ab"}

    def fetch(spans):
        return [data[span.address][span.start : span.end] for span in spans]

    reads = JoinedReads(fetch, fetch)
    _kept = list(map(reads.expect, [*batches, never_read]))
    assert list(map(reads.fetch, batches)) == list(map(fetch, batches))


def test_a_part_is_never_taken_from_another_version_or_from_a_failure():
    answers = iter([b"abcd", b"CD", *[FileNotFoundError()] * 2, b"cd"])
    reads = JoinedReads(*[lambda spans: [next(answers) for _ in spans]] * 2)
    first, second = Span("a", 0, 2), Span("a", 2, 2)
    _kept = reads.expect([second])
    assert reads.fetch([first]) == [b"ab"]
    assert reads.fetch([second._replace(pin=Pin(4, 1))]) == [b"CD"]
    _kept = reads.expect([second])
    assert isinstance(reads.fetch([first])[0], FileNotFoundError)
    assert reads.fetch([second]) == [b"cd"]


def test_one_who_waits_for_a_failed_request_makes_their_own():
    first, second = Span("a", 0, 2), Span("a", 2, 2)
    started, may_fail = threading.Semaphore(0), threading.Semaphore(0)

    def fetch(spans):
        if spans[0].length == 4:
            started.release()
            may_fail.acquire()
            raise OutageError("down")
        return [b"cd"]

    reads = JoinedReads(fetch, fetch)
    (stretch,) = reads.expect([second])
    with ThreadPoolExecutor(2) as pool:
        failing = pool.submit(reads.fetch, [first])
        started.acquire()
        waiting = pool.submit(reads.fetch, [second])
        while stretch.held:
            pass
        may_fail.release()
        assert (type(failing.exception()), waiting.result()) == (OutageError, [b"cd"])
