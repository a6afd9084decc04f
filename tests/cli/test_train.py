import os
import pty
import re
import select
import shutil
import subprocess
from contextlib import suppress

import pytest
import torch

import taskdata
from taskdata.cli.main import main
from taskdata.cli.train import main as train_main
from tests.support import commands, files
from tests.support.commands import read_metrics, saved_tensors

MULTIMODAL = "--task=multimodal_pretraining"


def test_a_run_logs_validates_saves_and_can_be_loaded(train, small_run, tmp_path):
    output = train(*small_run, "optimization.max_update=25").succeeded()
    run = tmp_path / "run"
    lines = read_metrics(run)
    assert [(line["update"], line["epoch"]) for line in lines] == [
        (update, 1 if update <= 21 else 2) for update in range(1, 26)
    ]
    assert all(line["loss"] > 0 and line["data_wait"] >= 0 for line in lines)
    validated = [(line["update"], line["subtask"]) for line in read_metrics(run, "valid")]
    assert validated == [(update, mode) for update in (21, 25) for mode in taskdata.Modality]
    assert re.search(r"^image +\d+( +\d+\.\d{3}){3}$", output, re.MULTILINE)
    assert "\r" not in output
    assert taskdata.load_config(run / "config.yaml").optimization.max_update == 25

    model = taskdata.load_model(run)
    saved = saved_tensors(run)
    assert all(torch.equal(saved[f"model.{name}"], t) for name, t in model.state_dict().items())
    assert model.extract_features(torch.randn(2, 16_000), mode="audio")["x"].shape == (2, 49, 16)
    assert (model.training, model.num_updates) == (False, 25)


@pytest.mark.slow
def test_each_interval_logs_every_subtask_with_its_mean(train, corpus, tmp_path):
    for interval in (1, 6):
        arguments = commands.small_run(corpus, tmp_path / str(interval))
        train(*arguments, f"common.log_interval={interval}").succeeded()
    each, windows = read_metrics(tmp_path / "1"), read_metrics(tmp_path / "6")
    assert len(windows) == 6
    for window in windows:
        start = (window["update"] - 1) // 6 * 6
        own = [line for line in each[start : start + 6] if line["subtask"] == window["subtask"]]
        assert (window["update"], window["updates"]) == (own[-1]["update"], len(own))
        assert window["tokens"] == sum(line["tokens"] for line in own)
        losses = [line["loss"] for line in own]
        assert min(losses) <= window["loss"] <= max(losses)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "mode", "model"),
    [
        ("audio_pretraining", "audio", "data2vec_multi"),
        ("mae_image_pretraining", "image", "data2vec_multi"),
        ("masked_lm", "text", "masked_lm"),
    ],
)
def test_each_subtask_trains_alone_and_learns(train, corpus, tmp_path, task, mode, model):
    keys = [f"task.data={corpus / mode}", "optimization={max_update: 12, lr: 0.003}"]
    keys += ["common.log_interval=1", "model.depth=1", "checkpoint.save_interval=0"]
    keys += ["dataset.validate_interval=0"]
    keys += ["task.input_size=64"] if mode == "image" else []
    train("--task", task, *keys, f"checkpoint.save_dir={tmp_path}").succeeded()
    lines = read_metrics(tmp_path)
    assert {line["subtask"] for line in lines} == {task}
    assert lines[-1]["loss"] < lines[0]["loss"]
    assert taskdata.load_model(tmp_path).cfg._name == model


@pytest.mark.slow
def test_max_epoch_ends_the_run_and_its_schedule(train, small_run, tmp_path):
    keys = "optimization={max_update: 0, max_epoch: 2, update_freq: [2, 4]}"
    train(*small_run, keys).succeeded()
    lines = read_metrics(tmp_path / "run")
    assert [line["epoch"] for line in lines] == [1] * 12 + [2] * 7
    assert lines[-1]["lr"] < lines[0]["lr"] / 50


def test_data_without_validation_trains_without_and_says_so(train, corpus, tmp_path):
    keys = f"task.data={corpus}/text/train.txt", "optimization.max_update=1"
    output = train("--task=masked_lm", *keys, f"checkpoint.save_dir={tmp_path}").succeeded()
    assert "Training without validation" in output
    assert read_metrics(tmp_path, "valid") == []


def test_collapsed_targets_stop_the_run_with_advice(train, tmp_path):
    for number in range(4):
        files.write_audio(tmp_path / f"data/{number}.wav", 8000)
    keys = [f"task.data={tmp_path}/data", f"checkpoint.save_dir={tmp_path}/run", "model.depth=1"]
    # A step of this size wipes out every matrix, and the teacher copies the student.
    keys += ["optimizer.weight_decay=1e9", "optimization.lr=1e-9", "lr_scheduler.warmup_updates=0"]
    error = train("--task=audio_pretraining", *keys, "model.ema_decay=0").refused()
    assert re.search("audio targets have collapsed.*lower optimization.lr", error)


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(small_run):
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "30"], stdin=theirs, check=True)
    terminal = os.ttyname(theirs)

    def attach():
        for stream in (1, 2):
            os.dup2(os.open(terminal, os.O_WRONLY | os.O_NOCTTY), stream)

    job = commands.start_training(small_run, preexec_fn=attach)
    job.wait_until(lambda: select.select([ours], [], [], 0)[0])  # It has the terminal open.
    os.close(theirs)
    screen = b""
    with suppress(OSError):  # How Linux says that the other side has closed.
        while chunk := os.read(ours, 4096):
            screen += chunk
    os.close(ours)
    assert job.finish().code == 0
    assert re.search(r"12/12 .*audio=.*image=.*text=", screen.decode())
    assert re.search(r"\rtext \| .*explained -?\d", screen.decode())
    assert b"train | update" not in screen


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["task.audio.data={tmp}/nowhere"], "task.audio: .*nowhere does not exist. Check the path"),
        (["task.image.data={tmp}/empty"], "task.image: .*empty holds no image files.*Point data"),
        (["task.text.data={tmp}/empty"], "task.text: .*empty holds no text files"),
        (["task.text.data={tmp}/empty.txt"], "empty.txt holds no words"),
        (["task.audio.data={tmp}/bad"], "x.wav: cannot decode it as audio.*Mend the file"),
        (["task.image.data={tmp}/bad"], "x.jpg: cannot decode it as an image. Mend the file"),
        (["task.text.data={tmp}/bad/x.txt"], "x.txt:1: this is not UTF-8"),
        (["task.audio.data={tmp}/moved.tsv"], "/moved/a.wav does not exist.*set root"),
        (["task.audio.data=s4://bucket"], 'no storage "s4"'),
        (["task.audio.max_tokens=5000"], "17.wav has size 7587, over max_tokens.*max_sample_size"),
        (["task.audio_ratio=-1"], "task.audio_ratio: -1.0 is out of range. Give"),
        ([f"task.{m}_ratio=0" for m in taskdata.Modality], "all ratios are zero.*Make one"),
        (["optimization.update_freq=[0]"], "update_freq: 0 is out of range. Give"),
        (["task.update_freq=[2]"], r"task.update_freq is \[2\], but optimization.update_freq"),
        (["--config={tmp}/broken.yaml"], "broken.yaml:2: broken YAML.*Check"),
        (["--config={tmp}/missing.yaml"], "missing.yaml: No such file"),
        (["--config={tmp}/missing.yaml", "--config={tmp}/empty.txt"], "missing.yaml: No such"),
        (["task._name=masked_lm"], "masked_lm and multimodal_pretraining are both named"),
        (["task.audio.data={tmp}/gap.tsv"], "gone.wav does not exist"),
        (["task.text.random_token_prob=0.2"], "random_token_prob is for BERT's masks"),
        (["task.text.max_tokens=16"], "or lower task.text.tokens_per_sample"),
        (["model.supported_modalities=[image]"], "the model takes it from the task"),
        (["--print-confg"], 'Did you mean "--print-config"'),
        (["--user-dir={tmp}/nowhere"], "--user-dir .*nowhere does not exist"),
        (["dataset.valid_subset=noisy"], 'No sub-task has the split "noisy"'),
        (["model._name=masked_lm"], "unknown key"),
        (["task.text.skip_masking=false"], "data2vec_multi draws its own.*skip_masking=true"),
        (["checkpoint.save_dir={tmp}/empty.txt"], "Set checkpoint.save_dir to a writable folder"),
    ],
)
def test_bad_input_exits_2_before_training(train, small_run, tmp_path, arguments, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty.txt").touch()
    (tmp_path / "bad").mkdir()
    for name in ("x.wav", "x.jpg", "x.txt"):
        (tmp_path / "bad" / name).write_bytes(b"\xe9 garbage" * 20)
    (tmp_path / "moved.tsv").write_text("/moved\na.wav\t700\n")
    files.write_audio(tmp_path / "here.wav", 700)
    (tmp_path / "gap.tsv").write_text(".\nhere.wav\t700\ngone.wav\t700\n")
    (tmp_path / "broken.yaml").write_text("task: {audio: [\n")
    error = train(*small_run, *(text.format(tmp=tmp_path) for text in arguments)).refused()
    assert re.search(message, error), error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--nproc-per-node 2", "torchrun --nproc-per-node N -m taskdata.train"),
        ("--master_port=1", "torchrun starts the ranks"),
        ("--distributed-world-size 2", "torchrun starts the ranks"),
        ("--max-update 6", ": optimization.max_update=VALUE."),
        ("--max-updates=6", ": optimization.max_update=VALUE."),
        ("--lr 0.1", ": optimization.lr=VALUE."),
        ("--lr-scheduler cosine", ": lr_scheduler._name=VALUE."),
        ("--tokens-per-sample 64", ": task.tokens_per_sample=VALUE."),
        ("--embed-dim 64", ": model.embed_dim=VALUE."),
        ("--print_config", 'Did you mean "--print-config"?'),
        ("--zzzzzzzzzz", "Choose from: --config, --debug, --fairseq-config, --help, --help-model,"),
    ],
)
def test_a_flag_of_another_program_is_pointed_to_its_place(train, flag, advice):
    error = train("--task=masked_lm", *flag.split()).refused()
    assert f"There is no flag {re.split('[ =]', flag)[0]}. " in error
    assert advice in error
    assert ("--nproc-per-node" in error) == ("torchrun" in advice)


def test_a_command_that_plans_for_ranks_names_its_own_flag(command):
    assert "as --world-size" in command("plan", "--nproc-per-node=2", code=2)


def test_a_flag_that_comes_too_early_is_not_offered_for_itself(command):
    error = command("prepare", "--workers=2", "text", "a.txt", "--out=bin", code=2)
    assert 'Give it after "taskdata prepare text"' in error


@pytest.mark.parametrize(
    ("word", "advice"),
    [
        ("train", 'no command "train". To train, run taskdata-train.'),
        ("finetune", "To train, run taskdata-train."),
        ("--config", "The command comes before any flag."),
        ("eval", 'Did you mean "evaluate"?'),
    ],
)
def test_a_word_that_is_no_command_gets_a_pointer(capsys, word, advice):
    with pytest.raises(SystemExit, match="2"):
        main([word, "run.yaml"])
    assert advice in capsys.readouterr().err


def test_saving_lets_no_warning_of_torchs_through(train, small_run, recwarn):
    torch.storage._reset_warn_typed_storage_removal()  # It is given once in a process.
    train(*small_run, "optimization.max_update=1", "dataset.disable_validation=true").succeeded()
    assert [str(each.message) for each in recwarn if "checkpoint" in each.filename] == []


def test_debug_adds_the_traceback(train, small_run):
    code, output = train(*small_run, "task.audio.data=/nowhere", "--debug")
    assert (code, "Traceback" in output) == (2, True)


def test_help_shows_the_chosen_tasks_keys(train):
    assert re.search(
        r"task\.audio\.min_sample_size=1 +Leave out", train(MULTIMODAL, "-h").succeeded()
    )
    lone = train("--task=masked_lm", "--help").succeeded()
    assert "task.tokens_per_sample=512" in lone
    assert "task.audio" not in lone
    assert "multimodal_pretraining" in train("--help").succeeded()
    assert "model.modalities.image.mask_prob=0.8" in train(MULTIMODAL, "--help-model").succeeded()


@pytest.mark.parametrize(
    ("task", "own"),
    [
        ("multimodal_pretraining", ["audio.data", "image.data", "text.data"]),
        ("paired", ["data", "valid_fraction", "fields"]),
        ("generic", ["data", "dataset"]),
    ],
)
def test_help_leads_with_the_keys_that_most_runs_need(train, task, own):
    lead, _ = train(f"--task={task}", "--help").succeeded().split("All others follow.")
    assert re.findall(r"^  task\.(\S+?)=", lead, re.MULTILINE) == own
    assert "  checkpoint.save_dir=checkpoints " in lead
    assert len(re.findall(r"^  \w+\.\S+=", lead, re.MULTILINE)) <= 12


@pytest.mark.parametrize("command", [train_main, main])
def test_both_commands_tell_their_version(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        command(["--version"])
    assert capsys.readouterr().out == f"taskdata {taskdata.__version__}\n"


def test_a_printed_config_runs_without_the_task_flag(train, small_run, tmp_path):
    (tmp_path / "run.yaml").write_text(train(*small_run, "--print-config").succeeded())
    assert not (tmp_path / "run").exists()
    train("--config", tmp_path / "run.yaml", "optimization.max_update=2").succeeded()
    assert len(read_metrics(tmp_path / "run")) == 2


def test_a_model_loads_with_its_data_gone(train, corpus, tmp_path):
    data = shutil.copytree(corpus, tmp_path / "data")
    train(*commands.small_run(data, tmp_path / "run"), "optimization.max_update=1").succeeded()
    shutil.rmtree(data)
    features = taskdata.load_model(tmp_path / "run").extract_features(
        torch.ones(1, 5).long(), "text"
    )
    assert features["x"].shape == (1, 5, 16)


@pytest.mark.parametrize(
    "key", ["task.audio.data=/nowhere", "task.text.data=", "task.image.batch_size=2", "task.audio="]
)
def test_the_demo_never_stands_in_for_data_that_is_missing(train, tmp_path, key):
    result = train(MULTIMODAL, key, f"checkpoint.save_dir={tmp_path}")
    assert key.split("=")[0][:9] in result.refused()
    assert "DEMO" not in result.output
