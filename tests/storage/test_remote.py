import itertools
import json
import pickle
import shutil
import sys
import threading
import time
import zipfile
from collections import Counter

import fsspec
import pytest
import soundfile

from taskdata import TaskdataError, open_storage, testing
from taskdata.errors import OutageError
from taskdata.modalities.image.dataset import ImageDataset
from taskdata.storage.base import Span
from tests.support import commands, files
from tests.support.loading import frozen, iterator, make_task
from tests.support.packing import files_below, write_parquet, write_tar, write_zip
from tests.support.servers import S3_SECRET

MODES = ("audio", "image", "text")


def served(web, source):
    shutil.copytree(source, web.folder / source.name)
    return f"{web.url}/{source.name}"


def s3_keys(s3, **changes):
    return f"storage.options.s3={json.dumps({**s3[0], **changes})}"


@pytest.mark.parametrize("mode", MODES)
def test_a_web_folder_gives_the_local_batches(corpus, web, batches_of, expected, mode):
    data = served(web, corpus / mode)
    for split in ("train", "valid"):
        assert batches_of(mode, data, split=split) == expected(mode, split=split)


@pytest.mark.parametrize("mode", MODES)
def test_any_scheme_of_fsspecs_does_too(corpus, tmp_path, batches_of, expected, mode):
    fsspec.filesystem("memory").put(str(corpus / mode), f"/{tmp_path.name}", recursive=True)
    assert batches_of(mode, f"memory://{tmp_path.name}") == expected(mode)


@pytest.mark.slow
def test_s3_gives_the_local_batches_in_threads_and_processes(
    corpus, tmp_path, s3, batches_of, expected
):
    write_tar(tmp_path / "shards/a.tar", files_below(corpus / "image"))
    write_parquet(tmp_path / "tables/a.parquet", "audio", files_below(corpus / "audio/train"))
    for folder in (corpus, tmp_path):
        s3[1].put(f"{folder}/", "bucket/same/", recursive=True)
    s3[1].call_s3("put_object", Bucket="bucket", Key="same/image/train/", Body=b"")
    for mode, folder in [
        *zip(MODES, MODES, strict=True),
        ("image", "shards/*.tar"),
        ("audio", "tables"),
    ]:
        assert batches_of(mode, f"s3://bucket/same/{folder}", s3_keys(s3)) == expected(mode)
    process_map = s3_keys(s3), "dataset={worker_type: process, num_workers: 1}"
    assert batches_of("audio", "s3://bucket/same/audio", *process_map) == expected("audio")


@pytest.mark.slow
def test_s3_listings_past_1000_keys_are_whole(tmp_path, s3):
    data = files.write_audio(tmp_path / "a.wav", 100).read_bytes()
    s3[1].pipe({f"bucket/many/{number:04d} +é.wav": data for number in range(1010)})
    task = make_task("audio_pretraining", "task.data=s3://bucket/many", s3_keys(s3))
    assert task.dataset("train").sizes.tolist() == [100] * 1010


@pytest.mark.slow
def test_s3_passes_the_conformance_suite_and_names_what_is_wrong(
    corpus, s3, batches_of, monkeypatch
):
    s3[1].put(f"{corpus}/image/valid/", "bucket/suite/", recursive=True)
    with monkeypatch.context() as patch:
        for name, key in (
            ("ENDPOINT_URL", "endpoint_url"),
            ("ACCESS_KEY_ID", "key"),
            ("SECRET_ACCESS_KEY", "secret"),
        ):
            patch.setenv(f"AWS_{name}", s3[0][key])
        testing.check_storage("s3://bucket/suite", corpus / "image/valid")
    with pytest.raises(OutageError, match="access is refused") as refusal:
        batches_of("image", "s3://bucket/suite", s3_keys(s3, secret="wrong" + S3_SECRET))
    assert S3_SECRET not in str(refusal.value)
    for address in ("s3://bucket/none", "s3://no-bucket/none"):
        with pytest.raises(TaskdataError, match=f"{address} does not exist"):
            batches_of("image", address, s3_keys(s3))
    with pytest.raises(TaskdataError, match=r"endpoint.*storage\.options\.s3"):
        batches_of("image", "s3://bucket/suite", s3_keys(s3, endpoint="x"))


@pytest.mark.slow
def test_http_passes_the_conformance_suite(corpus, web):
    testing.check_storage(served(web, corpus / "image"), corpus / "image")


def test_names_that_urls_must_quote_are_read(web, batches_of):
    for name in ("a b/50%.png", "a b/#1?.png", "é/+.png"):
        files.write_image(web.folder / "my data" / name)
    assert batches_of("image", f"{web.url}/my%20data") == batches_of(
        "image", web.folder / "my data"
    )


@pytest.mark.slow
@pytest.mark.parametrize("fault", [503, 429, "reset", "truncate", "truncate quietly", "stall"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_a_server_that_fails_now_and_then_costs_only_time(
    corpus, web, batches_of, expected, fault, is_packed
):
    data = served(web, corpus / "audio")
    if is_packed:
        write_tar(web.folder / "a.tar", files_below(corpus / "audio"))
        data = f"{web.url}/a.tar"
    tries = Counter()

    def fail_at_first(request):
        tries[request] += 1
        is_spared = fault == "stall" and request.range == "bytes=0-0"
        return (
            fault
            if tries[request] == 1 and request.path[-4:] in (".wav", ".tar") and not is_spared
            else None
        )

    web.fault = fail_at_first
    keys = "dataset.on_error=skip", f"storage.timeout={0.3 if fault == 'stall' else 30}"
    assert batches_of("audio", data, *keys) == expected("audio")
    assert max(tries.values()) > 1


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_read_goes_on_while_bytes_arrive_and_is_tried_again_when_they_stop(web, scheme):
    (web.folder / "bucket").mkdir()
    (web.folder / "bucket/a.bin").write_bytes(data := bytes(range(256)) * 4096)
    address = f"{web.url}/bucket/a.bin" if scheme == "http" else "s3://bucket/a.bin"
    options = {"s3": {"endpoint_url": web.url}}
    store = open_storage(address, {"timeout": 0.4, "retries": 2, "options": options})
    web.fault = lambda request: "slow" if web.requests[1:] else "stall midway"
    assert store.fetch([Span(address, 0, len(data)), Span(address)]) == [data, data]


def test_retries_are_bounded_and_their_pauses_grow(web, monkeypatch):
    pauses = []
    monkeypatch.setattr("taskdata.storage.store.pause", pauses.append)
    web.fault = lambda request: 503
    with pytest.raises(OutageError, match=r"HTTP 503.*after 9 tries"):
        open_storage(web.url).read(f"{web.url}/a")
    assert (len(web.requests), len(pauses)) == (9, 8)
    assert all(later > earlier for earlier, later in zip(pauses, pauses[2:], strict=False))


def test_a_batchs_reads_are_open_at_once(corpus, web):
    task = make_task("mae_image_pretraining", f"task.data={served(web, corpus / 'image')}")
    together = threading.Barrier(18, timeout=60)

    def wait_for_the_others(request):
        together.wait()

    web.fault = wait_for_the_others
    with iterator(task, num_workers=0, max_sentences=18) as batches:
        assert next(iter(batches))["nsentences"] == 18
    assert not together.broken


def test_many_batches_wait_for_a_store_but_only_the_workers_decode(corpus, web, monkeypatch):
    task = make_task("mae_image_pretraining", f"task.data={served(web, corpus / 'image')}")
    many_wait, decoding, counts = threading.Event(), [], []
    transform = ImageDataset.transform
    web.forget()

    def wait_for_the_others(request):
        if len(web.requests) >= 9:
            many_wait.set()
        return None if many_wait.wait(20) else 403

    def counted(*arguments):
        decoding.append(None)
        time.sleep(0.02)  # Lets the other threads in, if anything does.
        counts.append(len(decoding))
        decoding.pop()
        return transform(*arguments)

    web.fault = wait_for_the_others
    monkeypatch.setattr(ImageDataset, "transform", counted)
    with iterator(task, num_workers=2, max_sentences=1) as batches:
        assert len(list(batches)) == 18
    assert max(counts) <= 2


@pytest.mark.parametrize("fault", [503, 403, "reset"])
def test_an_outage_skips_nothing_and_the_iterator_goes_on_after_it(corpus, web, expected, fault):
    keys = (
        f"task.data={served(web, corpus / 'audio')}",
        "task.max_tokens=20000",
        "dataset.on_error=skip",
    )
    with iterator(make_task("audio_pretraining", *keys), num_workers=0) as batches:
        first = list(itertools.islice(batches, 2))
        web.fault = lambda request: fault
        with pytest.raises(OutageError, match=r"\.wav: (the store is down|access is refused)"):
            next(iter(batches))
        web.fault = lambda request: None
        assert frozen(first + list(batches)) == expected("audio")
        assert batches.skipped == []


def test_a_shard_that_has_gone_is_an_outage(corpus, tmp_path):
    path = write_tar(tmp_path / "a.tar", files_below(corpus / "audio"))
    task = make_task("audio_pretraining", f"task.data={path}", "dataset.on_error=skip")
    path.unlink()
    with pytest.raises(OutageError, match="It was there when the run began"):
        list(iterator(task))


def test_closing_does_not_wait_for_a_server_that_stalls(corpus, web):
    task = make_task(
        "audio_pretraining",
        f"task.data={served(web, corpus / 'audio')}",
        "storage.timeout=1e6",
        "task.batch_size=1",
    )
    first = task.dataset("train").address(int(next(iter(iterator(task, num_workers=0)))["id"]))
    web.fault = lambda request: None if first.endswith(request.path) else "stall"
    with iterator(task) as batches:
        next(iter(batches))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("taskdata")]


def test_no_client_is_opened_before_it_is_needed_or_crosses_to_a_worker(web):
    (web.folder / "a").write_bytes(b"abc")
    store = open_storage(web.url)
    assert store.backend._connection is None
    assert store.read(f"{web.url}/a", 1, 5) == b"bc"
    copy = pickle.loads(pickle.dumps(store))
    assert (copy.backend._connection, copy.read(f"{web.url}/a")) == (None, b"abc")


def test_a_change_within_the_second_of_a_date_is_noticed(web):
    web.has_etags = False
    sizes = []
    for rate in (16_000, 8_000):
        files.write_audio(web.folder / "a.wav", 100, rate)
        sizes += (
            make_task("audio_pretraining", f"task.data={web.url}").dataset("train").sizes.tolist()
        )
    assert sizes == [100, 200]


def write_manifest(path, root, rows):
    path.write_text(f"{root}\n" + "".join(f"{name}\t{frames}\n" for name, frames in rows))


def test_a_tsv_is_read_from_a_server_without_listings(corpus, web, batches_of, expected):
    data, web.has_listings = served(web, corpus / "audio"), False
    rows = [
        (path.name, soundfile.info(path).frames) for path in sorted(corpus.glob("audio/train/*"))
    ]
    write_manifest(web.folder / "audio/train.tsv", "train", rows)
    assert batches_of("audio", data) == expected("audio")


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_tsv_takes_slices_of_a_zip_and_a_root_that_has_moved(
    corpus, web, batches_of, expected, is_remote
):
    path = write_zip(web.folder / "all.zip", files_below(corpus / "audio/train"))
    with zipfile.ZipFile(path) as archive:
        rows = []
        for number, info in enumerate(archive.infolist()):
            offset = info.header_offset + 30 + len(info.filename)
            name = f"{'/old/' * (number % 2)}all.zip:{offset}:{info.file_size}"
            rows.append((name, soundfile.info(corpus / "audio/train" / info.filename).frames))
    write_manifest(web.folder / "train.tsv", "/old", rows)
    root = web.url if is_remote else web.folder
    assert batches_of("audio", web.folder, f"task.root={root}") == expected("audio")
    with pytest.raises(TaskdataError, match=r"/old/all\.zip:\d+:\d+ does not exist.*set root"):
        batches_of("audio", web.folder)


def test_binarised_text_is_fetched_once(test_data, web, batches_of):
    folder = test_data / "reference/text/bin"
    data = served(web, folder)
    assert batches_of("text", data, "task.ratio=0.02") == batches_of(
        "text", folder, "task.ratio=0.02"
    )
    web.forget()
    batches_of("text", data, "task.ratio=0.02")
    assert {r.path for r in web.requests if r.range != "bytes=0-0"} <= {"/bin/dict.txt", "/bin/"}


def test_secrets_reach_the_server_and_nothing_else(corpus, web, tmp_path, train, monkeypatch):
    monkeypatch.setenv("OWN_KEY", "hush-from-environment")
    data = served(web, corpus / "audio")
    (web.folder / "audio/train/03.wav").write_bytes(b"broken")
    web.fault = lambda request: None if request.query == "X-Amz-Signature=hush%2Fa" else 403
    arguments = [
        *commands.small_run(corpus, tmp_path / "run"),
        f"task.audio.data={data.replace('//', '//me:hush-b@')}?X-Amz-Signature=hush%2Fa",
        "storage.options.s3={key: '${oc.env:OWN_KEY}', secret: hush-c, endpoint_url: 'http://127.0.0.1:1'}",
        "storage.options.http.headers.X-Token=hush-d",
        "--debug",
    ]
    outputs = [train(*arguments, "--print-config").succeeded(), train(*arguments).output]
    outputs.append(train(*arguments, "dataset.on_error=skip").succeeded())
    web.fault = lambda request: "reset"
    outputs.append(train(*arguments).output)
    outputs.append(train(*arguments, "storage.options.s3={secret: hush-e").output)
    assert "03.wav" in outputs[1]
    assert "the store is down" in outputs[3]
    written = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not [text for text in [*map(str.encode, outputs), *written] if b"hush" in text]
    saved = (tmp_path / "run/config.yaml").read_text()
    assert all(
        kept in saved for kept in ("${oc.env:OWN_KEY}", "http://127.0.0.1:1", "secret: <hidden>")
    )
    assert "Give what is <hidden> again" in train(f"--config={tmp_path}/run/config.yaml").refused()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["task.data=s33://a/b"], 'There is no storage "s33". Did you mean "s3"'),
        (["storage.options.s33.key=a"], "storage.options.s33"),
        (["storage.disk_cache={dir: x, max_size: lots}"], "is not a size"),
        (["storage.memcached.servers=['a b']"], "is not HOST:PORT"),
    ],
)
def test_a_wrong_setting_is_named(corpus, batches_of, keys, message):
    with pytest.raises(TaskdataError, match=message):
        batches_of("audio", corpus / "audio", *keys)


@pytest.mark.parametrize(
    ("module", "key"),
    [
        ("s3fs", "task.data=s3://bucket/a"),
        ("aiohttp", "task.data=http://127.0.0.1:1/a"),
        ("pymemcache", "storage.memcached.servers=['127.0.0.1:1']"),
    ],
)
def test_a_missing_extra_says_what_to_install(corpus, batches_of, monkeypatch, module, key):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(TaskdataError, match=f"pip install {module}"):
        batches_of("audio", corpus / "audio", key)
