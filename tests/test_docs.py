"""The docs' code runs, and their generated pages are current."""

import json
import re
import shlex

import numpy as np
import pytest

import taskdata
from docs import api_reference, config_reference
from taskdata.cli.main import main
from taskdata.tasks.exclusions import read_list
from tests.support.commands import ROOT
from tests.support.files import write_audio, write_image

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def users_folder(corpus, tmp_path, monkeypatch):
    names = {"speech": "audio/train", "photos": "image/train", "corpus.txt": "text/train.txt"}
    for name, target in names.items():
        (tmp_path / name).symlink_to(corpus / target)
    for n in range(4):
        write_audio(
            tmp_path / f"LibriSpeech/train-clean-100/{n % 2}/{n}/{n % 2}-{n}-0000.flac",
            8000,
            seed=n,
        )
        said = tmp_path / f"LibriSpeech/train-clean-100/{n % 2}/{n}/{n % 2}-{n}.trans.txt"
        said.write_text(f"{n % 2}-{n}-0000 SOME WORDS")
        write_image(tmp_path / f"coco/train2017/{n}.jpg", seed=n)
    images = [{"id": n, "file_name": f"{n}.jpg"} for n in range(4)]
    captions = [{"image_id": n // 2, "caption": f"picture {n}"} for n in range(8)]
    (tmp_path / "coco/annotations").mkdir()
    stated = json.dumps({"images": images, "annotations": captions})
    (tmp_path / "coco/annotations/captions_train2017.json").write_text(stated)
    (tmp_path / "code.jsonl").write_text('{"text": "x = 1"}\n{"text": "print(x)"}\n')
    (tmp_path / "run.yaml").write_text(blocks("docs/tutorials/first-run.md", "yaml")[0])
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("generator", [api_reference, config_reference])
def test_the_generated_pages_are_current(generator):
    for path, text in generator.pages().items():
        assert path.read_text() == text, "run `make docs`"


def test_links_lead_somewhere():
    links = [(p, link) for p in PAGES for link in re.findall(r"\]\(([^)#]+)", p.read_text())]
    assert len(links) > 10
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_readmes_loop_runs(users_folder, capsys):
    exec(blocks("README.md", "python")[0], {})
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines()} == {"audio", "text"}


@pytest.mark.parametrize(
    "page", ["README.md", "docs/tutorials/first-run.md", "docs/guides/language-models.md"]
)
def test_training_commands_run(page, users_folder, train, command):
    lines = "".join(blocks(page, "console")).replace("\\\n", " ").splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if "taskdata-train" in line]
    assert commands
    for words in commands:
        train(*words[1:], "optimization.max_update=2").succeeded()
    for line in (line for line in lines if line.startswith("taskdata predict")):
        printed = command(*shlex.split(line, comments=True)[1:]).splitlines()
        assert [json.loads(each).keys() for each in printed] == [{"file", "text"}] * 18
    if "first-run" in page:
        names = {}
        exec(blocks(page, "python")[0], names)
        assert names["features"].shape == (2, 49, 96)


@pytest.mark.slow
@pytest.mark.parametrize("page", ["docs/guides/mix.md", "docs/guides/blends.md"])
def test_the_pages_on_mixing_run(page, users_folder, tmp_path, train):
    (tmp_path / "run.yaml").write_text(blocks(page, "yaml")[0])
    lines = "".join(blocks(page, "console")).replace("\\\n", " ").splitlines()
    assert len(lines) > 3
    for number, line in enumerate(lines, 1):
        program, *arguments = shlex.split(line, comments=True)
        if program == "taskdata":
            assert main(arguments) == 0
        else:
            train(*arguments, f"optimization.max_update={number}", "task.batch_size=2").succeeded()


def test_the_loaders_page_runs(users_folder, corpus, tmp_path, capsys):
    exec(blocks("docs/guides/any-dataset.md", "python")[0], {})
    assert "torch.Size([32, 8]) torch.Size([32])" in capsys.readouterr().out
    (tmp_path / "other-photos").symlink_to(corpus / "image/valid")
    (tmp_path / "run.yaml").write_text(blocks("docs/guides/any-dataset.md", "yaml")[0])
    task, counts = taskdata.setup_task(taskdata.load_config("run.yaml")), {}
    for split in ("train", "valid", "preview"):
        task.load_dataset(split)
        with task.get_batch_iterator(task.dataset(split)) as batches:
            counts[split] = sorted(batch["nsentences"] for batch in batches)
    assert counts == {"train": [2, 8, 8], "valid": [5], "preview": [1] * 6}


def test_the_fields_page_runs(users_folder, tmp_path):
    names = {"taskdata": taskdata, "np": np}
    for block in blocks("docs/reference/fields.md", "python"):
        exec(block, names)
    assert (names["waveform"].shape, names["pixels"].shape) == ((2000,), (40, 48, 3))
    (tmp_path / "run.yaml").write_text(blocks("docs/reference/fields.md", "yaml")[0])
    task = taskdata.setup_task(
        taskdata.load_config("run.yaml", ["task.fields.letters.column=text"])
    )
    task.load_dataset("train")
    with task.get_batch_iterator(task.dataset("train"), num_workers=0) as batches:
        (batch,) = batches
    assert bytes(batch["fields"]["letters"]["source"][0].tolist()) == b"SOME WORDS"
    assert sorted(batch["target"].tolist()) == [0, 0, 1, 1]


def test_the_commands_about_data_run(users_folder, tmp_path):
    text = "".join(blocks("README.md", "console") + blocks("docs/guides/check-data.md", "console"))
    lines = (line for line in text.splitlines() if re.match("taskdata (?!predict)", line))
    commands = [shlex.split(line, comments=True)[1:] for line in lines]
    assert {words[0] for words in commands} >= {"plan", "check", "preview", "prepare"}
    for words in commands:
        assert main(words) == 0, words
    (tmp_path / "list.jsonl").write_text(blocks("docs/guides/check-data.md", "json")[0])
    assert len(read_list(str(tmp_path / "list.jsonl"), None)) == 2


def test_the_way_from_recordings_to_transcripts(tmp_path, monkeypatch, train, command, capsys):
    monkeypatch.chdir(tmp_path)
    for name, samples in (
        ("recordings/a", 90_000),
        ("recordings/b", 9000),
        ("new/interview", 99_000),
    ):
        write_audio(tmp_path / f"{name}.wav", samples)
    for n in (1, 2):
        write_audio(tmp_path / f"transcribed/00{n}.wav", 16_000, seed=n)
    (tmp_path / "transcribed/table.csv").write_text(
        blocks(page := "docs/tutorials/recordings-to-transcripts.md", "csv")[0]
    )
    for line in "".join(blocks(page, "console")).replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line)
        if program == "taskdata":
            printed = command(*arguments)
        else:
            logged = train(*arguments, "optimization.max_update=2").succeeded()
    assert all(line in logged for line in blocks(page, "text")[0].splitlines())
    assert "| wer " in logged
    predicted, shown = json.loads(printed), json.loads(blocks(page, "json")[0])
    assert (predicted.keys(), predicted["file"]) == (shown.keys(), shown["file"])
    exec(blocks(page, "python")[0], {})
    assert capsys.readouterr().out == f"{[predicted['text']]}\n"
