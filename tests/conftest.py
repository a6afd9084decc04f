import functools
import gc
import logging
import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from taskdata.cli.main import main
from taskdata.loading.workers import pool
from tests.support import commands, files, objectives, servers
from tests.support.components import temporary_components
from tests.support.loading import frozen, one_epoch
from tests.support.web import WebServer

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
_HAS_GPU, _VISIBLE_GPUS = torch.cuda.is_available(), os.environ.get("CUDA_VISIBLE_DEVICES")
TASKS = {
    "audio": ("audio_pretraining", "task.max_tokens=20000"),
    "image": ("mae_image_pretraining", "task={input_size: 32, batch_size: 4}"),
    "text": ("masked_lm", "task={tokens_per_sample: 24, batch_size: 3}"),
}
_USUAL_HANDLERS = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGUSR1: signal.SIG_DFL,
}


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TASKDATA_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("GLOO_SOCKET_IFNAME", commands.LOOPBACK_INTERFACE)
        # Without these, an S3 client would ask a cloud's metadata address, or Amazon itself.
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
        patch.setenv("AWS_ACCESS_KEY_ID", "none")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "none")
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")  # Its telemetry too.
        patch.setenv("WANDB_BASE_URL", "http://127.0.0.1:1")
        for name in [own for own in os.environ if own.lower().endswith("_proxy")]:
            patch.delenv(name)  # It would lead away from loopback.
        patch.setenv("OMP_NUM_THREADS", "1")
        # Exact comparisons, and more ranks than GPUs, need the CPU whatever the machine has.
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr(torch.cuda, "is_available", lambda: False)
        yield


@pytest.fixture(autouse=True)
def show_gpus_to_cuda_tests(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("cuda"):
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.delenv("CUDA_VISIBLE_DEVICES")
            if _VISIBLE_GPUS is not None:
                patch.setenv("CUDA_VISIBLE_DEVICES", _VISIBLE_GPUS)
        yield


@pytest.fixture(autouse=True)
def spare_the_processes(request, monkeypatch):
    """A worker takes seconds to import torch, so `auto` starts one only where that is tested."""
    if not request.node.get_closest_marker("auto_workers"):
        choose = pool.choose_runner

        def sparing(traits, kind):
            is_spared = kind == "auto" and traits.uses_global_generators
            return pool.Runner.CALLER if is_spared else choose(traits, kind)

        monkeypatch.setattr(pool, "choose_runner", sparing)


@pytest.fixture(scope="module", autouse=True)
def spare_the_collector():
    """Each full collection would otherwise walk through all that torch has ever defined."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def leave_the_process_as_it_was():
    """The command takes over logging and signals, and some tests call it in this process."""
    # Beforehand, since a wider fixture may have trained, and a background job ignores Ctrl-C.
    for number, handler in _USUAL_HANDLERS.items():
        signal.signal(number, handler)
    yield
    logger = logging.getLogger("taskdata")
    logger.handlers.clear()
    logger.propagate = True
    logger.setLevel(logging.NOTSET)
    commands.end_leftovers()


@pytest.fixture
def forget_components():
    with temporary_components():
        yield


@pytest.fixture(scope="session")
def test_data():
    """The folder with `corpora`, `formats` and `reference`."""
    folder = os.environ.get("TASKDATA_TEST_DATA")
    if not folder:
        pytest.skip("set TASKDATA_TEST_DATA to the folder with corpora, formats and reference")
    return Path(folder).resolve(strict=True)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A few small files of each modality, in `audio`, `image` and `text`, with both splits."""
    return files.write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """Sound, pictures, words and labels, in a table for each split."""
    return objectives.write_table(tmp_path_factory.mktemp("table"))


@pytest.fixture
def small_run(corpus, tmp_path):
    """The arguments of a quick run on all three modalities, which saves in `tmp_path / "run"`."""
    return commands.small_run(corpus, tmp_path / "run")


@pytest.fixture
def train(capsys):
    """Runs `taskdata-train` in this process."""
    return lambda *arguments: commands.train_here(arguments, capsys)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports leave little garbage, and looking for it would take a fifth of their time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not _HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def command(capsys):
    """Runs `taskdata` in this process. It gives what was printed, or the error if `code` is 2."""

    def run(*arguments, code=0):
        capsys.readouterr()
        returned = main([str(argument) for argument in arguments])
        printed, run.logged = capsys.readouterr()
        assert returned == code, printed + run.logged
        return run.logged if code == 2 else printed

    return run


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
