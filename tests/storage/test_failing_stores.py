"""A store's faults cost time. They never change the data, nor stay in a cache."""

import os
import shutil
import stat
import zipfile
from collections import Counter

import pytest
import soundfile

from taskdata import TaskdataError, open_storage
from taskdata.errors import OutageError
from tests.support import buckets, files
from tests.support.buckets import s3_keys
from tests.support.loading import frozen, iterator, make_task
from tests.support.packing import files_below, write_parquet, write_tar, write_zip
from tests.support.web import WebServer

AUDIO = "audio_pretraining", "task.max_tokens=20000", "dataset.on_error=skip"


def names_at(url, **settings):
    store = open_storage(url, settings)
    return sorted(entry.name for entry in store.list(store.root))


def write_many(folder, count):
    names = [f"{number:04d}.wav" for number in range(count)]
    for name in names:
        (folder / name).write_bytes(b"ab")
    return names


def tsv_of(corpus, root, spell=str):
    paths = sorted(corpus.glob("audio/train/*"))
    rows = (f"{spell(path.name)}\t{soundfile.info(path).frames}\n" for path in paths)
    return f"{root}\n{''.join(rows)}"


@pytest.mark.parametrize("fault", ["truncate", "truncate quietly"])
@pytest.mark.parametrize("page", ["{}", "<html><pre>{}</pre></html>"])
@pytest.mark.parametrize("count", [20, 21, 22])
def test_a_page_of_links_that_is_cut_off_is_asked_for_again(web, fault, page, count):
    names, web.page = write_many(web.folder, count), page
    web.fault = lambda request: fault if len(web.requests) == 1 else None
    assert names_at(web.url) == names


def test_a_page_that_is_always_cut_off_is_an_outage(web):
    write_many(web.folder, 20)
    web.page, web.fault = "<html>{}</html>", lambda request: "truncate quietly"
    with pytest.raises(OutageError, match="cut short"):
        names_at(web.url)


def test_one_failure_in_a_listing_costs_one_request(web):
    names, tries = write_many(web.folder, 300), Counter()

    def fail_once(request):
        tries[request.path] += 1
        return 503 if request.path.endswith("0.wav") and tries[request.path] == 1 else None

    web.fault = fail_once
    assert names_at(web.url, retries=1) == names
    assert len(web.requests) == 1 + 300 + 30


def test_a_listings_retries_do_not_multiply(web):
    write_many(web.folder, 3)
    web.fault = lambda request: 503 if request.path == "/0001.wav" else None
    with pytest.raises(OutageError, match=r"HTTP 503.*after 3 tries"):
        names_at(web.url, retries=2)
    assert Counter(request.path for request in web.requests)["/0001.wav"] == 3


@pytest.mark.parametrize("fault", ["SlowDown", "truncate", "truncate quietly", "blank"])
def test_a_page_of_a_bucket_is_retried_alone(fault):
    names, tries = [f"{number:02d}.wav" for number in range(20)], Counter()

    def fail_once(request):
        if "delimiter" not in request.query:
            return None
        tries[page := request.query.get("continuation-token")] += 1
        return fault if tries[page] == 1 else None

    with buckets.serving({f"data/{name}": b"ab" for name in names}, fail_once, 5) as endpoint:
        options = {"s3": {"endpoint_url": endpoint, "key": "a", "secret": "b"}}
        assert names_at("s3://bucket/data", options=options, retries=1) == names
    assert list(tries.values()) == [2] * 4


@pytest.mark.parametrize("layout", ["folder", "tsv", "tsv without ranges", "tar"])
def test_a_short_body_is_blamed_on_the_store_and_never_cached(
    corpus, web, tmp_path, expected, layout
):
    shutil.copytree(corpus / "audio/train", web.folder / "sound")
    (web.folder / "train.tsv").write_text(tsv_of(corpus, "sound"))
    write_tar(web.folder / "a.tar", files_below(corpus / "audio/train"))
    web.has_ranges = layout != "tsv without ranges"
    data = {"folder": "sound", "tar": "a.tar"}.get(layout, "train.tsv")
    cache = f"storage={{retries: 1, disk_cache: {{dir: {tmp_path}/cache, max_size: 1GB}}}}"
    task = make_task(*AUDIO, f"task.data={web.url}/{data}", cache)
    web.fault = lambda request: None if request.range == "bytes=0-0" else "truncate quietly"
    with iterator(task, num_workers=0) as batches:
        with pytest.raises(OutageError, match="the store is down"):
            next(iter(batches))
        web.fault = lambda request: None
        assert frozen(list(batches)) == expected("audio")
        assert batches.skipped == []


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["truncate", "truncate quietly", "blank"])
def test_a_short_body_of_a_bucket_is_asked_for_again(corpus, batches_of, expected, fault):
    objects = {f"sound/{name}": data for name, data in files_below(corpus / "audio/train").items()}
    objects["train.tsv"], tries = tsv_of(corpus, "sound").encode(), Counter()

    def fail_every_other(request):
        tries[request.key, request.range] += 1
        return fault if request.range and tries[request.key, request.range] % 2 else None

    with buckets.serving(objects, fail_every_other) as endpoint:
        keys = s3_keys(endpoint), "dataset.on_error=skip"
        assert batches_of("audio", "s3://bucket/train.tsv", *keys) == expected("audio")


def test_other_bytes_of_the_right_length_are_not_cached(corpus, web, tmp_path, expected):
    shutil.copytree(corpus / "audio/train", web.folder / "sound")
    cache = f"storage.disk_cache={{dir: {tmp_path}/cache, max_size: 1GB}}"
    keys = *AUDIO, f"task.data={web.url}/sound", cache
    task, path = make_task(*keys), web.folder / "sound/03.wav"
    sound, status = path.read_bytes(), path.stat()

    def serve(data):
        path.write_bytes(data)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    serve(bytes(len(sound)))
    with iterator(task) as batches:
        assert frozen(list(batches)) != expected("audio")
    serve(sound)
    assert frozen(list(iterator(make_task(*keys)))) == expected("audio")


def with_other_endings(contents):
    """Neither their sizes nor their first bytes tell these from the others."""
    return {name: data[:-2] + bytes([data[-2] ^ 1, data[-1]]) for name, data in contents.items()}


def write_slices(path, contents):
    write_zip(path.with_suffix(".zip"), contents)
    with zipfile.ZipFile(path.with_suffix(".zip")) as archive:
        places = [(i.header_offset + 30 + len(i.filename), i.file_size) for i in archive.infolist()]
    if not path.exists():
        path.write_text(".\n" + "".join(f"a.zip:{at}:{size}\t20000\n" for at, size in places))


WRITERS = {
    "a.tar": write_tar,
    "a.zip": write_zip,
    "a.parquet": lambda path, contents: write_parquet(path, "audio", contents),
    "a.tsv": write_slices,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_no_range_is_read_from_another_version(web, tmp_path, name, scheme):
    sounds = (files.write_audio(tmp_path / f"{number}.wav", 20_000) for number in range(3))
    contents = {path.name: path.read_bytes() for path in sounds}
    WRITERS[name](web.folder / name, contents)
    with buckets.serving(objects := files_below(web.folder)) as endpoint:
        root = web.url if scheme == "http" else "s3://bucket"
        task = make_task(*AUDIO, f"task.data={root}/{name}", s3_keys(endpoint))
        WRITERS[name](web.folder / name, with_other_endings(contents))
        objects.update(files_below(web.folder))
        with pytest.raises(OutageError, match=r"a\.\w+ has changed since it was indexed"):
            list(iterator(task))
        again = make_task(*AUDIO, f"task.data={root}/{name}", s3_keys(endpoint))
        assert len(list(iterator(again))) == 3


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_remote_file_that_is_replaced_under_a_job_is_a_broken_sample(web, tmp_path, is_cached):
    paths = [files.write_audio(web.folder / f"{number}.wav", 20_000) for number in range(3)]
    cache = [f"storage.disk_cache={{dir: {tmp_path}/cache, max_size: 1GB}}"] * is_cached
    task = make_task(*AUDIO, f"task.data={web.url}", *cache)
    paths[1].write_bytes(with_other_endings({"": paths[1].read_bytes()})[""])
    with iterator(task) as batches:
        list(batches)
        assert [own["address"] for own in batches.skipped] == [f"{web.url}/1.wav"]


@pytest.mark.parametrize("scheme", ["http", pytest.param("s3", marks=pytest.mark.slow)])
def test_a_manifest_needs_no_leave_to_list(corpus, web, batches_of, expected, scheme):
    shutil.copytree(corpus / "audio/train", web.folder / "sound")
    (web.folder / "train.tsv").write_text(tsv_of(corpus, "sound"))
    names = sorted(f"sound/{path.name}" for path in web.folder.glob("sound/*"))
    (web.folder / "train.txt").write_text("\n".join(names))
    objects = files_below(web.folder)
    web.fault = lambda request: None if request.path[1:] in objects else 403
    with buckets.serving(objects, lambda r: None if r.key in objects else "AccessDenied") as at:
        root = web.url if scheme == "http" else "s3://bucket"
        assert batches_of("audio", root, s3_keys(at)) == expected("audio")
        listed = "task.manifest='{split}.txt'"
        assert batches_of("audio", root, s3_keys(at), listed) == expected("audio")
        for keys in ([], [listed]):
            with pytest.raises(TaskdataError, match="access is refused"):
                batches_of("audio", f"{root}/sound", s3_keys(at), *keys)


def test_a_redirect_is_followed_as_it_is_spelt_and_takes_no_login_elsewhere(web):
    (web.folder / "a~b").write_bytes(b"abc")
    signed = "/a%7Eb?sig=a%2Fb%3d%7E%27&when=1%3A2"
    with WebServer(web.folder) as hub:
        hub.fault = lambda request: web.url + signed
        web.fault = lambda request: None if request.target == signed else 403
        for url, options in [
            (hub.url.replace("//", "//me:hush@"), {}),
            (hub.url, {"http": {"headers": {"Authorization": "Bearer hush"}}}),
        ]:
            assert open_storage(url, {"options": options}).read(f"{hub.url}/x", 1, 2) == b"bc"
    assert [request.login for request in hub.requests] == ["me:hush", "hush"]
    assert [request.login for request in web.requests] == ["", ""]


def test_redirects_that_never_end_are_an_outage(web):
    web.fault = lambda request: f"{web.url}/a"
    with pytest.raises(OutageError, match="redirects more than"):
        open_storage(web.url, {"retries": 0}).read(f"{web.url}/a")


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy"])
def test_the_proxy_variables_are_followed(web, monkeypatch, variable):
    (web.folder / "a").write_bytes(b"abc")
    with WebServer(web.folder) as proxy:
        monkeypatch.setenv(variable, proxy.url)
        assert open_storage(web.url).read(f"{web.url}/a") == b"abc"
        assert ([own.target for own in proxy.requests], web.requests) == ([f"{web.url}/a"], [])
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert open_storage(web.url).read(f"{web.url}/a") == b"abc"
        assert len(proxy.requests) == len(web.requests) == 1


@pytest.mark.parametrize("was_open", [False, True])
def test_the_disk_cache_is_its_owners(corpus, tmp_path, batches_of, was_open):
    shard = write_tar(tmp_path / "a.tar", files_below(corpus / "audio/train"))
    folder, usual = tmp_path / "cache/taskdata-v1", os.umask(0)
    try:
        if was_open:
            folder.mkdir(parents=True)
        cache = f"storage.disk_cache={{dir: {folder.parent}, max_size: 1GB}}"
        batches_of("audio", shard, cache, "task.sampler={_name: block, shard_size: 4}")
    finally:
        os.umask(usual)
    paths = [folder, *folder.rglob("*")]
    assert {"ledger", "locks"} < {path.name for path in paths}
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}
