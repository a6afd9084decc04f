"""fsspec's synchronous file systems, such as FTP."""

import shutil
import threading
import time
from collections import Counter

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from taskdata import ConfigError, Entry, open_storage, testing
from taskdata.errors import OutageError
from taskdata.storage.base import Span
from tests.support import ftp as ftp_servers
from tests.support.packing import files_below, write_tar


@pytest.fixture
def ftp(corpus, tmp_path):
    shutil.copytree(corpus, tmp_path / "ftp")
    write_tar(tmp_path / "ftp/a.tar", files_below(corpus / "audio"))
    with ftp_servers.serving(tmp_path / "ftp", "p@ss/w?rd") as server:
        yield server


@pytest.mark.parametrize(
    ("mode", "path"), [("audio", "a.tar"), ("image", "image"), ("text", "text")]
)
def test_ftp_gives_the_local_batches(ftp, batches_of, expected, mode, path):
    keys = "dataset.num_workers=4", "storage.retries=0"
    assert batches_of(mode, f"{ftp.url}/{path}", *keys) == expected(mode)


def test_a_server_without_machine_listings_does_too(ftp, batches_of, expected):
    ftp.fault = lambda line: "500 What?" if line.startswith("MLS") else None
    assert batches_of("image", f"{ftp.url}/image") == expected("image")


def test_an_old_servers_550_is_an_empty_folder_or_a_dead_link(ftp):
    store = open_storage(ftp.url, {"retries": 0})
    replies = {"MLSD": "500 What?", "SIZE /a.tar": "550 No such file"}
    ftp.fault = replies.get
    assert Entry("a.tar", False) in store.list(store.root)
    replies["NLST"] = "550 No files found"
    assert store.list(store.root) == []


def test_a_scheme_whose_package_is_missing_says_so_at_the_first_request():
    fsspec.register_implementation("absent", "no_such_package.Files", True, "Install it")
    store = open_storage("absent://host/a")
    with pytest.raises(ConfigError, match="absent:// needs more: Install it"):
        store.stat(store.root)


@pytest.mark.slow
def test_ftp_passes_the_conformance_suite(corpus, ftp):
    testing.check_storage(f"{ftp.url}/image/valid", corpus / "image/valid")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["reset", "stall", "421 Busy"])
def test_a_failing_ftp_server_costs_only_time(ftp, batches_of, expected, fault):
    tries = Counter()

    def fail_at_first(line):
        tries[line] += 1
        return fault if tries[line] == 1 and line.startswith(("MLSD", "RETR /audio/t")) else None

    ftp.fault = fail_at_first
    keys = "dataset.on_error=skip", f"storage.timeout={0.5 if fault == 'stall' else 30}"
    assert batches_of("audio", f"{ftp.url}/audio", *keys) == expected("audio")
    assert tries["RETR /audio/train/00.wav"] > 2


def test_a_wrong_password_is_a_refusal(ftp, batches_of):
    with pytest.raises(OutageError, match=r"ftp://127.0.0.1:\d+/audio: access is refused"):
        batches_of("audio", f"{ftp.url.replace('ss/', 'xx/')}/audio")


def test_no_range_is_read_from_another_version(ftp):
    store = open_storage(ftp.url)
    entry = store.stat(address := f"{store.root}/a.tar")
    with store.open_entry(entry._replace(name=address)) as file:
        (ftp.folder / "a.tar").write_bytes(bytes(entry.size + 1))
        with pytest.raises(OutageError, match="has changed"):
            file.read(10)


@pytest.fixture
def plain_client():
    """As most are: one connection, no time-out, and files that read ahead."""

    class File(AbstractBufferedFile):
        def _fetch_range(self, start, end):
            with self.fs.connection:
                Client.fetched.append(end - start)
                time.sleep(0.002)
                if start == 13:
                    Client.released.wait(600)
            return bytes([start % 256]) * (end - start)

    class Connection:
        is_busy = False

        def __enter__(self):
            assert not self.is_busy
            self.is_busy = True

        def __exit__(self, *error):
            self.is_busy = False

    class Client(AbstractFileSystem):
        protocol, fetched, released = "plain", [], threading.Event()

        def __init__(self, **options):
            super().__init__(**options)
            self.connection = Connection()

        def info(self, path, **options):
            return {"name": path, "type": "file", "size": 10**9}

        def _open(self, path, mode="rb", **options):
            return File(self, path, mode)

    fsspec.register_implementation("plain", Client, clobber=True)
    yield Client
    Client.released.set()


def test_a_client_serves_one_thread_and_reads_only_what_is_asked_for(plain_client):
    spans = [Span("plain://host/a", start, 100, 100) for start in range(20, 60)]
    found = open_storage("plain://host", {"retries": 0}).fetch(spans)
    assert found == [bytes([span.start]) * 100 for span in spans]
    assert plain_client.fetched == [100] * 40


def test_a_client_without_a_time_out_gets_one(plain_client):
    store = open_storage("plain://host", {"retries": 1, "timeout": 0.1})
    with pytest.raises(OutageError, match=r"no answer in 0.1 s.*after 2 tries"):
        store.read("plain://host/a", 13, 1)
