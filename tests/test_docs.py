"""The manual's commands and code run, and its generated pages are current."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch

import taskdata
from docs import api_reference, config_reference
from taskdata import registry
from taskdata.tasks.exclusions import read_list
from tests.support import commands
from tests.support.commands import ROOT, read_metrics
from tests.support.files import write_audio, write_image

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)
QUICK = "model.depth=1", "dataset.batch_size=2", "dataset.num_workers=0"


def blocks(page, language):
    return [code for kind, code in BLOCK.findall((ROOT / page).read_text()) if kind == language]


def command_lines(code):
    return [shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines()]


class Reader:
    """Follows a page from top to bottom in the working folder, with runs of an update or so."""

    def __init__(self, train, command):
        self.train, self.command = train, command
        self.names, self.printed, self.resumes = {"__name__": __name__}, {}, 0

    def follow(self, page):
        text = (ROOT / page).read_text()
        for block in BLOCK.finditer(text):
            language, code = block.groups()
            if named := re.match(r"# (\S+\.\w+)\n", code):
                Path(named[1]).write_text(code)
            elif language == "csv":
                Path(re.findall(r"`(\S+\.csv)`", text[: block.start()])[-1]).write_text(code)
            elif language == "python":
                exec(code, self.names)
            elif language == "console":
                for program, *arguments in command_lines(code):
                    self.run(program, arguments)

    def run(self, program, arguments):
        if program == "taskdata":
            self.printed[arguments[0]] = self.command(*arguments)
        elif program == "taskdata-train":
            self.resumes += "--config" in arguments
            # A model that is taken from another run keeps its depth.
            keys = *QUICK, f"optimization.max_update={max(self.resumes, 1)}"
            is_tuned = "finetune_from_model" in " ".join(arguments)
            self.printed["train"] = self.train(*arguments, *keys[is_tuned:]).succeeded()

    @property
    def predictions(self):
        return [json.loads(line) for line in self.printed["predict"].splitlines()]


@pytest.fixture
def users_folder(corpus, tmp_path, monkeypatch):
    """The data that the pages name."""
    monkeypatch.chdir(tmp_path)
    names = {"speech": "audio/train", "photos": "image/train", "corpus.txt": "text/train.txt"}
    for name, target in {**names, "other-photos": "image/valid"}.items():
        Path(name).symlink_to(corpus / target)
    Path("examples").symlink_to(ROOT / "examples")
    for n in range(4):
        chapter = Path(f"LibriSpeech/train-clean-100/{n % 2}/{n}")
        write_audio(chapter / f"{n % 2}-{n}-0000.flac", 8000, seed=n)
        (chapter / f"{n % 2}-{n}.trans.txt").write_text(f"{n % 2}-{n}-0000 SOME WORDS")
        write_image(Path(f"coco/train2017/{n}.jpg"), seed=n)
    write_audio(Path("talk.flac"), 64_000)
    images = [{"id": n, "file_name": f"{n}.jpg"} for n in range(4)]
    captions = [{"image_id": n // 2, "caption": f"picture {n}"} for n in range(8)]
    tagged = (f'coco/train2017/{n}.jpg,"dog,{n % 2}",picture {n}\n' for n in range(4))
    texts = {
        "coco/annotations/captions_train2017.json": json.dumps(
            {"images": images, "annotations": captions}
        ),
        "code.jsonl": '{"text": "x = 1"}\n{"text": "print(x)"}\n',
        "intents/train.csv": "text,category\nw1 w2,low\nw3,high\n",
        "tagged.csv": "image,tags,description\n" + "".join(tagged),
        "train.playlist": "track,genre\nspeech/00.wav,folk\nspeech/01.wav,jazz\n",
        "run.yaml": blocks("docs/tutorials/first-run.md", "yaml")[0],
    }
    for name, text in texts.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture
def reader(users_folder, tmp_path, train, command, monkeypatch, forget_components):
    """Afterwards, the plugins of the page are forgotten."""
    monkeypatch.syspath_prepend(tmp_path)
    before = set(registry.user_modules)
    yield Reader(train, command)
    for name in registry.user_modules - before:
        registry.user_modules.remove(name)
        del sys.modules[name]


@pytest.fixture(scope="module")
def small_model(corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("pretrained")
    commands.run_training(
        [*commands.small_run(corpus, run), "optimization.max_update=1"]
    ).succeeded()
    return run


@pytest.fixture
def pretrained(small_model, tmp_path):
    (tmp_path / "pretrained").symlink_to(small_model)


@pytest.mark.parametrize("generator", [api_reference, config_reference])
def test_the_generated_pages_are_current(generator):
    for path, text in generator.pages().items():
        assert path.read_text() == text, "run `make docs`"


def test_links_lead_somewhere():
    links = [(p, link) for p in PAGES for link in re.findall(r"\]\(([^)#]+)", p.read_text())]
    assert len(links) > 10
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_index_lists_every_page():
    index, docs = (ROOT / "docs/index.md").read_text(), ROOT / "docs"
    unlisted = {p.name for p in PAGES[1:] if f"({p.relative_to(docs)})" not in index}
    assert unlisted == {"index.md", "development.md"}


def test_every_config_that_is_shown_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "none")
    pages = [page for page in PAGES if page.name != "first-plugin.md"]  # It has a test of its own.
    configs = [code for page in pages for code in blocks(page, "yaml")]
    assert len(configs) > 10
    for code in configs:
        (tmp_path / "shown.yaml").write_text(code)
        has_task = re.search("^task:", code, re.MULTILINE)
        taskdata.load_config(tmp_path / "shown.yaml", [] if has_task else ["task._name=masked_lm"])


def test_the_readme(reader, capsys):
    reader.follow("README.md")
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines()} == {"audio", "text"}
    assert [line.keys() for line in reader.predictions] == [{"file", "text"}] * 18
    assert "top1" in reader.printed["evaluate"]


@pytest.mark.slow
def test_the_first_run(reader):
    reader.follow("docs/tutorials/first-run.md")
    assert reader.names["features"].shape == (2, 49, 96)


@pytest.mark.slow
def test_the_way_from_recordings_to_transcripts(reader, capsys):
    lengths = {"recordings/a": 90_000, "recordings/b": 9000, "new/interview": 99_000}
    for name, samples in {**lengths, "transcribed/001": 16_000, "transcribed/002": 16_001}.items():
        write_audio(Path(f"{name}.wav"), samples, seed=samples)
    reader.follow(page := "docs/tutorials/recordings-to-transcripts.md")
    logged = reader.printed["train"]
    assert all(line in logged for line in blocks(page, "text")[0].splitlines())
    assert "| wer " in logged
    (predicted,), shown = reader.predictions, json.loads(blocks(page, "json")[0])
    assert (predicted.keys(), predicted["file"]) == (shown.keys(), shown["file"])
    assert capsys.readouterr().out == f"{[predicted['text']]}\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guide", "predicts"),
    [("fine-tune", {"label", "score"}), ("transcripts", {"text"}), ("captions", {"embedding"})],
)
def test_the_guides_to_a_head(guide, predicts, reader, pretrained):
    reader.follow(f"docs/guides/{guide}.md")
    assert reader.predictions[0].keys() - {"file", "line"} == predicts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guide", "run", "updates"),
    [
        ("pretrain", "run", 1),
        ("load-faster", "fast-run", 1),
        ("mix", "mix-run", 3),
        ("blends", "blend-run", 2),
    ],
)
def test_the_guides_to_a_run(guide, run, updates, reader):
    reader.follow(f"docs/guides/{guide}.md")
    assert taskdata.load_model(run).num_updates == updates


def test_the_guide_to_language_models(reader):
    ((program, *arguments),) = command_lines(blocks("docs/guides/language-models.md", "console")[0])
    reader.run(program, arguments)
    assert "perplexity" in read_metrics(Path("lm-run"), "valid")[0]


def test_the_guide_to_checking_data(reader):
    reader.follow(page := "docs/guides/check-data.md")
    assert reader.printed.keys() == {"plan", "check", "preview", "prepare"}
    Path("list.jsonl").write_text(blocks(page, "json")[0])
    assert len(read_list("list.jsonl", None)) == 2


def test_the_guide_to_ones_own_loop(reader):
    reader.follow("docs/guides/own-loop.md")
    assert reader.names["objective"].model.num_updates == 2


def test_the_guide_to_ones_own_dataset(reader, capsys):
    reader.follow(page := "docs/guides/any-dataset.md")
    assert "torch.Size([32, 8]) torch.Size([32])" in capsys.readouterr().out
    assert reader.names["batch"]["source"].numel() <= 256
    Path("run.yaml").write_text(blocks(page, "yaml")[0])
    task, counts = taskdata.setup_task(taskdata.load_config("run.yaml")), {}
    for split in ("train", "valid", "preview"):
        task.load_dataset(split)
        with task.get_batch_iterator(task.dataset(split)) as batches:
            counts[split] = sorted(batch["nsentences"] for batch in batches)
    assert counts == {"train": [2, 8, 8], "valid": [5], "preview": [1] * 6}


@pytest.mark.slow
def test_the_guide_to_plugins(reader):
    reader.follow("docs/guides/write-a-plugin.md")
    assert "2 samples in 2 classes" in reader.printed["plan"]
    assert list(taskdata.load_model("waves-run").encoders) == ["waves"]


@pytest.mark.slow
def test_the_guide_to_fields(reader):
    reader.follow("docs/guides/write-a-field.md")
    assert taskdata.load_model("genes-run").criteria["paired"].classes == ["coding", "silent"]
    assert [line["line"] for line in reader.predictions] == [1, 2]
    assert {line["label"] for line in reader.predictions} <= {"coding", "silent"}


@pytest.mark.slow
def test_the_guide_to_criteria(reader):
    reader.follow("docs/guides/write-a-criterion.md")
    assert read_metrics(Path("rater"), "valid")[0]["mae"] > 0
    assert reader.predictions[0].keys() == {"file", "score"}


def first_batch(*overrides, config=None):
    task = taskdata.setup_task(taskdata.load_config(config, overrides))
    task.load_dataset("train")
    with task.get_batch_iterator(task.dataset("train"), num_workers=0) as batches:
        return next(iter(batches))


def test_the_page_on_fields(users_folder):
    Path("run.yaml").write_text(blocks("docs/reference/fields.md", "yaml")[0])
    assert sorted(first_batch(config="run.yaml")["target"].tolist()) == [0, 0, 1, 1]


def test_the_page_on_images_normalises_bytes_as_the_loader_would(users_folder):
    keys = "task._name=mae_image_pretraining", "task={data: photos, input_size: 16}"
    names = {"batch": first_batch(*keys, "task.dtype=uint8")}
    exec(blocks("docs/reference/images.md", "python")[0], names)
    torch.testing.assert_close(names["images"], first_batch(*keys)["net_input"]["source"])
