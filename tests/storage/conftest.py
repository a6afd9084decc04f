import socket

import pytest

from taskdata.storage import retries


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
