import functools
import socket

import pytest

from taskdata.storage import retries
from tests.support import servers
from tests.support.loading import frozen, one_epoch
from tests.support.web import WebServer

TASKS = {
    "audio": ("audio_pretraining", "task.max_tokens=20000"),
    "image": ("mae_image_pretraining", "task={input_size: 32, batch_size: 4}"),
    "text": ("masked_lm", "task={tokens_per_sample: 24, batch_size: 3}"),
}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)


@pytest.fixture(autouse=True)
def no_other_hosts(monkeypatch):
    """A piece of a password that is taken for a host must not be looked up."""
    look_up = socket.getaddrinfo

    def on_loopback(host, *arguments, **keywords):
        assert host in ("127.0.0.1", "localhost")
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", on_loopback)


@pytest.fixture(scope="session")
def batches_of():
    """One epoch of a modality's data, in a form that == compares bit for bit."""

    def read(mode, data, *overrides, split="train"):
        return frozen(one_epoch(*TASKS[mode], f"task.data={data}", *overrides, split=split))

    return read


@pytest.fixture(scope="session")
def expected(corpus, batches_of):
    """The same, of the plain local folder."""
    return functools.cache(
        lambda mode, *keys, split="train": batches_of(mode, corpus / mode, *keys, split=split)
    )


@pytest.fixture
def web(tmp_path):
    """Serves `web.folder`, which starts empty."""
    (tmp_path / "www").mkdir()
    with WebServer(tmp_path / "www") as server:
        yield server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with servers.seaweedfs(tmp_path_factory.mktemp("s3")) as options_and_client:
        yield options_and_client
