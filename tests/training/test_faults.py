"""Signals, kills and errors, in real processes."""

import os
import re
import signal
import socket

import pytest

from tests.soak import soak
from tests.support import commands, files
from tests.support.commands import (
    CUED,
    FAULTS,
    TRAIN,
    PythonJob,
    differing_tensors,
    figures,
    free_port,
    newest_update,
    points,
    read_metrics,
    run_training,
    saved_tensors,
    start_ranks,
    start_training,
    torchrun,
)
from tests.support.web import WebServer

slow = pytest.mark.slow
ENDLESS = "optimization.max_update=1000000"


@pytest.fixture(scope="module")
def two_ranks(corpus, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("two_ranks")
    run_training([*commands.small_run(corpus, run_dir), *CUED], ranks=2).succeeded()
    return run_dir


def start_agent(ranks, options, arguments, env=None, port=None, fresh=False):
    """One node's real torchrun. Unless it is `fresh`, it forks its ranks, which saves 5 s each."""
    _, *launcher = torchrun(ranks, *options, port=port)
    program = ["-m", "taskdata.train"] if fresh else ["--start-method=fork", "--run-path", TRAIN]
    return PythonJob([*launcher, *program, *arguments], env=env, fresh=fresh)


def assert_saved_on_stopping(run_dir):
    assert newest_update(run_dir) == read_metrics(run_dir)[-1]["update"] > 0
    assert not (run_dir / "finished").exists()


@pytest.mark.parametrize(
    ("number", "rank"),
    [
        (signal.SIGTERM, 1),
        pytest.param(signal.SIGUSR1, 0, marks=slow),
        pytest.param(signal.SIGINT, 1, marks=slow),
    ],
)
def test_a_signal_to_one_rank_has_all_save_and_exit_0(small_run, tmp_path, number, rank):
    ranks = start_ranks([*small_run, ENDLESS], 2)
    ranks[0].wait_for("update 3 ")
    ranks[rank].process.send_signal(number)
    first, _ = (job.finish().succeeded() for job in ranks)
    assert f"Stopped by {number.name}" in first
    assert_saved_on_stopping(tmp_path / "run")


@slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_reaches_the_whole_group_and_still_saves(small_run, tmp_path, ranks):
    arguments = [*small_run, ENDLESS, "dataset.worker_type=process"]
    job = start_training(arguments, ranks, fresh=ranks > 1, start_new_session=True)
    job.wait_for("update 3 ")
    everyone = job.process.children(recursive=True)
    os.killpg(job.process.pid, signal.SIGINT)
    assert "Stopped by SIGINT" in job.finish().output
    assert_saved_on_stopping(tmp_path / "run")
    assert all(commands.has_ended(process, within=0) for process in everyone)


def test_a_second_ctrl_c_ends_the_run_at_once(small_run):
    job = start_training([*small_run, *CUED], env={"SIGINT": "0:2", "HANG": "0:2"})
    job.wait_for("hanging")
    job.process.send_signal(signal.SIGINT)
    code, output = job.finish()
    assert (code, "Traceback" in output) == (130, False)


def test_the_time_limit_saves_and_exits_0(train, small_run, tmp_path):
    output = train(*small_run, "optimization.stop_time_hours=1e-9").succeeded()
    assert "Stopped by optimization.stop_time_hours after update 1" in output
    assert_saved_on_stopping(tmp_path / "run")


@slow
def test_a_stop_during_validation_cuts_it_short_and_the_next_launch_makes_it_up(
    small_run, tmp_path
):
    arguments = [*small_run, *CUED, "task.text={batch_size: 1, tokens_per_sample: 6}"]
    run_training(arguments, env={"SIGTERM_IN_VALIDATION": "0:13"}).succeeded()
    assert_saved_on_stopping(tmp_path / "run")
    assert read_metrics(tmp_path / "run", "valid") == []
    for _ in range(2):
        run_training(arguments).succeeded()
        assert [line["update"] for line in read_metrics(tmp_path / "run", "valid")] == [12] * 3
        assert (tmp_path / "run/finished").exists()


@slow
def test_an_error_on_one_rank_ends_all_with_its_message(small_run, monkeypatch):
    # Rank 2 is in no collective, so no closed socket can be what ends it.
    monkeypatch.setenv("RAISE", "1:3")
    monkeypatch.setenv("HANG", "2:3")
    results = [job.finish() for job in start_ranks([*small_run, *CUED], 3)]
    assert [code for code, _ in results] == [1, 1, 1]
    assert all("error: rank 1: ZeroDivisionError: on cue" in output for _, output in results)
    assert ["Traceback" in output for _, output in results] == [False, True, False]


@slow
def test_a_second_run_on_the_same_folder_is_refused_on_all_its_ranks(small_run, tmp_path):
    first = start_training([*small_run, *CUED], env={"HANG": "0:2"})
    first.wait_for("hanging")
    config = (tmp_path / "run/config.yaml").read_text()
    for job in start_ranks(small_run, 2):
        assert "in use by another run" in job.finish().refused()
    assert (tmp_path / "run/config.yaml").read_text() == config
    assert len(read_metrics(tmp_path / "run")) == 1


@pytest.mark.parametrize("backend", ["pytorch_ddp", pytest.param("fully_sharded", marks=slow)])
def test_a_nan_on_one_rank_skips_the_update_on_all_and_names_its_samples(tmp_path, backend):
    keys = (
        "task={nan_at: [7], sampler: sequential}",
        "optimization.max_update=4",
        f"distributed_training.ddp_backend={backend}",
    )
    assert (
        "Update 2 (points) has a non-finite" in run_training(points(tmp_path, *keys), 2).succeeded()
    )
    lines = read_metrics(tmp_path)
    assert [line["loss"] is None for line in lines] == [False, True, False, False]
    assert lines[1]["addresses"] == ["Points[6]", "Points[7]"]
    saved = saved_tensors(tmp_path)
    assert saved["optimizer.centre.step"] == 3
    assert saved["model.centre"].isfinite().all()


def test_nans_that_persist_in_one_subtask_stop_the_run(tmp_path):
    keys = [
        "task.extra.good={_name: points, batch_size: 1}",
        f"task.extra.bad={{_name: points, batch_size: 1, nan_at: {list(range(23))}}}",
        f"checkpoint.save_dir={tmp_path}",
    ]
    result = run_training([FAULTS, "--task=multimodal_pretraining", "model._name=centre", *keys])
    assert '5 updates of "bad" in a row' in result.refused()


@slow
def test_two_torchrun_agents_train_as_one_does(corpus, tmp_path, two_ranks):
    port, arguments = free_port(), [*commands.small_run(corpus, tmp_path), *CUED]
    nodes = [
        start_agent(1, ["--nnodes", 2, "--node-rank", n], arguments, port=port) for n in range(2)
    ]
    for node in nodes:
        node.finish().succeeded()
    assert differing_tensors(tmp_path, two_ranks) == []


@slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_an_elastic_restart_after_a_killed_worker_changes_nothing(
    corpus, tmp_path, two_ranks, nodes
):
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    options = [*rendezvous, "--local-addr", "127.0.0.1", "--nnodes", nodes, "--max-restarts", 3]
    arguments = [*commands.small_run(corpus, tmp_path), *CUED, "checkpoint.save_interval_updates=3"]
    jobs = [start_agent(2 // nodes, options, arguments, {"KILL": "1:8"}) for _ in range(nodes)]
    # The kill may come while the second checkpoint is being written.
    assert re.search("after update [36]", "".join(job.finish().succeeded() for job in jobs))
    assert differing_tensors(tmp_path, two_ranks) == []
    assert figures(tmp_path) == figures(two_ranks)


@slow
def test_ranks_do_not_outlive_a_killed_torchrun(small_run):
    job = start_training([*small_run, ENDLESS], ranks=2, fresh=True)
    job.wait_for("update 3 ")
    ranks = job.process.children()
    job.process.kill()
    ended = [commands.has_ended(rank, within=60) for rank in ranks]
    for rank, has_ended in zip(ranks, ended, strict=True):
        if not has_ended:
            rank.kill()
    assert ended == [True, True]


@slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_kills_at_random_moments_change_nothing(tmp_path, monkeypatch, capsys, ranks):
    monkeypatch.setenv("TASKDATA_CACHE", str(tmp_path / "cache"))
    with WebServer(tmp_path / "corpus") as store:
        soak(tmp_path, store, 4, ranks, "pytorch_ddp", seed=1, fresh=False)
    assert "4 kills" in capsys.readouterr().out


@slow
def test_a_rank_that_falls_silent_is_named(small_run):
    ranks = start_ranks([*small_run, ENDLESS, "distributed_training.heartbeat_timeout=8"], 2)
    ranks[0].wait_for("update 3 ")
    ranks[1].process.suspend()  # Its sockets stay open, as those of a lost node seem to.
    code, output = ranks[0].finish()
    assert (code, "error: rank 1 has shown no sign of life" in output) == (1, True)


@slow
def test_when_the_stores_node_is_lost_the_other_nodes_ranks_and_torchrun_end(tmp_path):
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    options = [*rendezvous, "--local-addr", "127.0.0.1", "--nnodes", 2, "--max-restarts", 3]
    keys = points(tmp_path, ENDLESS, "task.delay=0.02", "distributed_training.heartbeat_timeout=5")
    host = start_agent(1, [*options, "--rdzv-conf=is_host=1"], keys)
    # Not forked, since a rank knows its torchrun by the command line.
    other = start_agent(1, [*options, "--rdzv-conf=is_host=0"], keys, fresh=True)
    other.wait_until(lambda: "update 3 " in host.output + other.output)
    ranks = other.process.children()
    for process in [host.process, *host.process.children(recursive=True)]:
        process.suspend()
    code, output = other.finish()
    assert code != 0
    assert "error: The node that hosts the rendezvous store has shown no sign of life" in output
    assert all(commands.has_ended(rank, within=60) for rank in ranks)


@slow
def test_a_store_that_falls_silent_while_the_ranks_meet_ends_them(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = str(silent.getsockname()[1])
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "RANK": "1"}
        waits = "distributed_training={distributed_timeout: 1, heartbeat_timeout: 2}"
        code, output = run_training(points(tmp_path, waits), env=env)
    assert (code, "error: The node that hosts the rendezvous store" in output) == (1, True)


@slow
def test_one_ranks_long_indexing_or_probe_does_not_time_the_others_out(tmp_path):
    (tmp_path / "unhurried.py").write_text(
        "import os, time, taskdata\n"
        "from taskdata.modalities.text.dataset import MaskedLMConfig, MaskedLMTask\n"
        "@taskdata.register_task('unhurried', dataclass=MaskedLMConfig)\n"
        "class Indexing(MaskedLMTask):\n"
        "    def load_dataset(self, split):\n"
        "        time.sleep(7 * (os.environ['RANK'] == '1' and split == 'train'))\n"
        "        super().load_dataset(split)\n"
        "@taskdata.register_evaluator('unhurried')\n"
        "class Probe(taskdata.Evaluator):\n"
        "    def evaluate(self, results):\n"
        "        time.sleep(7)\n"
        "        return {'score': 7}\n"
    )
    files.write_text(tmp_path / "text/train.txt", 20)
    files.write_text(tmp_path / "text/valid.txt", 5)
    keys = [f"--user-dir={tmp_path}/unhurried.py", "--task=unhurried", "evaluator=unhurried"]
    keys += [f"task.data={tmp_path}/text", f"checkpoint.save_dir={tmp_path}/run"]
    keys += ["optimization.max_update=1", "distributed_training.distributed_timeout=5"]
    run_training([*keys, "model={embed_dim: 8, depth: 1}"], ranks=2).succeeded()
    assert [line["score"] for line in read_metrics(tmp_path / "run", "valid")] == [7]


def test_a_rank_that_never_comes_is_an_error_without_a_traceback(small_run):
    env = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
        "RANK": "0",
    }
    result = run_training([*small_run, "distributed_training.distributed_timeout=1"], env=env)
    assert "The ranks could not meet" in result.refused()


def test_an_update_with_nothing_to_predict_is_skipped_and_its_samples_named(train, tmp_path):
    for number, length in enumerate([8000, 8000, 300]):
        files.write_audio(tmp_path / f"data/{number}.wav", length)
    keys = f"task.data={tmp_path}/data", f"checkpoint.save_dir={tmp_path}/run"
    result = train("--task=audio_pretraining", "task.enable_padding=false", *keys)
    assert "2.wav has only 300 samples, and its whole batch is cropped" in result.output
    assert "in a row had nothing to predict" in result.refused()
