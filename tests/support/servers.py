"""Real memcached and S3 servers, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest

from tests.support.commands import ROOT, free_port

S3_KEY, S3_SECRET = "AKIATESTONLY", "not-a-real-secret"


def find_program(name, how):
    """Skips the test if the program is missing, except in CI, where that is a failure."""
    path = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], f"{ROOT}/.servers/bin"]))
    if path is None:
        stop = pytest.fail if os.environ.get("TASKDATA_REQUIRE_PROGRAMS") else pytest.skip
        stop(f"needs {name}: {how}")
    return path


@contextmanager
def running(command, port, log):
    with open(log, "ab") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while True:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def memcached(folder, *options):
    """Gives its HOST:PORT and its process."""
    program, port = find_program("memcached", "apt-get install memcached"), free_port()
    user = ["-u", "nobody"] if os.geteuid() == 0 else []
    command = [program, "-l", "127.0.0.1", "-p", port, "-U", 0, *user, *options]
    with running(command, port, folder / "memcached.log") as process:
        yield f"127.0.0.1:{port}", process


@contextmanager
def seaweedfs(folder):
    """Gives the `storage.options.s3` that reach it, and a client with an empty `bucket`."""
    import s3fs

    program = find_program("weed", "make servers")
    credentials = [{"accessKey": S3_KEY, "secretKey": S3_SECRET}]
    identity = {"name": "tests", "credentials": credentials, "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    flags = {
        **ports,
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.ip.bind": "127.0.0.1",
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 32,
        "volume.minFreeSpace": "100MiB",
    }
    command = [program, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    options = {
        "endpoint_url": f"http://127.0.0.1:{ports['s3.port']}",
        "key": S3_KEY,
        "secret": S3_SECRET,
    }
    with running(command, ports["s3.port"], folder / "weed.log"):
        client = s3fs.S3FileSystem(**options, skip_instance_cache=True, use_listings_cache=False)
        client.mkdir("bucket")
        yield options, client


def _free_ports(count):
    ports = set()
    while len(ports) < count:
        ports.add(free_port())
    return ports
