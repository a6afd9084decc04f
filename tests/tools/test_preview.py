import base64
import io
import json
import os
import re
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import taskdata
from taskdata import Encoder
from tests.support.browser import chromium
from tests.support.files import write_audio, write_image
from tests.support.loading import one_epoch
from tests.support.web import WebServer

MARKUP = "<img src=x onerror=alert(1)>\"'&amp;{{7*7}}"
# What the browser finds to be covered, for each cell of a mask.
COVERED = """(() => {
    const {width, height} = e.viewBox.baseVal, path = e.firstChild;
    const at = n => new DOMPoint(n % width + 0.5, Math.floor(n / width) + 0.5);
    return Array.from({length: width * height}, (_, n) => path.isPointInFill(at(n)));
})()"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as running:
        yield running


@pytest.fixture
def page(tmp_path):
    return tmp_path / "page.html"


@pytest.fixture
def preview(command, page):
    def run(*arguments):
        return json.loads(command("preview", *arguments, "--out", page, "--json"))

    return run


@pytest.fixture
def show(preview, browser, page):
    """Opens the page of a task on its own, and gives the report's one batch."""

    def run(task, *arguments):
        (subtask,) = preview("--task", task, *arguments, "--batches", 1)["subtasks"].values()
        browser.open(page)
        return subtask["shown"][0]

    return run


def file_in(address):
    return io.BytesIO(base64.b64decode(address.partition(",")[2]))


@pytest.mark.slow
def test_the_page_asks_for_nothing_and_all_on_it_loads(preview, small_run, browser, page):
    preview(*small_run)
    browser.open(page)
    asked = {event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")}
    assert {url for url in asked if not url.startswith("data:")} == {page.as_uri()}
    assert browser.seen("Log.entryAdded") == []  # A request that was blocked would be there.
    assert set(browser.each("img", "e.naturalWidth")) == {32}
    played = "(e.muted = true, await e.play(), e.pause(), e.duration)"
    assert min(browser.each("audio", played)) >= 4000 / 16000
    assert browser.each(".subtask h2", "e.textContent") == ["audio", "image", "text"]
    for width in (1200, 380):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.call("Emulation.setDeviceMetricsOverride", **size)
        assert browser.evaluate("document.documentElement.scrollWidth") <= width
    browser.call("Emulation.clearDeviceMetricsOverride")


@pytest.mark.slow
def test_the_masks_are_those_that_the_model_draws_in_training(
    preview, train, small_run, browser, page, monkeypatch
):
    run = *small_run, "model.modalities.text.dropout=0.1", "optimization.skip_updates=[2]"
    report = preview(*run, "--samples", 99)
    drawn, draw = [], Encoder.draw_masks
    monkeypatch.setattr(Encoder, "draw_masks", lambda *a: drawn.append(draw(*a)) or drawn[-1])
    train(*run, "dataset.disable_validation=true").succeeded()
    of_update = dict(zip([1, *range(3, 13)], drawn, strict=True))
    browser.open(page)
    for number, (name, subtask) in enumerate(report["subtasks"].items(), 1):
        assert len(subtask["shown"]) == 2
        assert 2 not in [batch["update"] for batch in subtask["shown"]]
        rows = [row for b in subtask["shown"] for row in of_update[b["update"]][::2].tolist()]
        if name == "text":
            marks = browser.each(".tokens", "e.querySelectorAll('mark').length")
            assert marks == list(map(sum, rows))
        else:
            assert browser.each(f"#subtask{number} .mask", COVERED) == rows


@pytest.mark.slow
def test_images_are_the_batchs_in_their_own_colours(show, browser, corpus):
    keys = f"task.data={corpus / 'image'}", "task.input_size=48", "task.precompute_mask_config={}"
    assert show("mae_image_pretraining", *keys, "--samples", 99)["masks_drawn_by"] == "loader"
    plain = "task.mean=[0,0,0]", "task.std=[1,1,1]"
    inputs = one_epoch("mae_image_pretraining", *keys, *plain)[0]["net_input"]
    shown = np.stack(
        [Image.open(file_in(src)) for src in browser.each(".frame + .frame img", "e.src")]
    )
    assert (shown == np.rint(inputs["source"].permute(0, 2, 3, 1).numpy() * 255)).all()
    assert browser.each(".mask", COVERED) == inputs["precomputed_mask"][::2].tolist()
    box = "JSON.stringify(e.getBoundingClientRect())"
    assert browser.each(".mask", box) == browser.each(".frame + .frame img", box)
    browser.each("#masks", "e.click()")
    assert set(browser.each(".mask", "getComputedStyle(e).opacity")) == {"0"}


def test_batches_that_the_model_cannot_take_are_shown_with_the_reason(preview, corpus):
    keys = f"task.data={corpus / 'image'}", "task.sampler._name=image_size", "--samples", 1
    (subtask,) = preview("--task", "mae_image_pretraining", *keys)["subtasks"].values()
    assert subtask["shown"][0]["shown_as"] == "picture"
    assert "cannot train on" in subtask["shown"][0]["why_no_masks"]


@pytest.mark.slow
def test_sounds_are_the_batchs_without_padding_or_clipping(show, browser, corpus):
    keys = f"task.data={corpus / 'audio'}", "task.enable_padding=true", "task.sample_rate=8000"
    show("audio_pretraining", *keys, "--samples", 99)
    inputs = one_epoch("audio_pretraining", *keys)[0]["net_input"]
    rows = zip(
        browser.each("audio", "e.src"), inputs["source"], inputs["padding_mask"], strict=True
    )
    for address, row, padding in rows:
        sound, rate = soundfile.read(file_in(address))
        assert rate == 8000
        np.testing.assert_allclose(sound, row[~padding] / row.abs().max(), atol=1e-4)
    assert len(browser.each(".padding", "1")) == len(inputs["source"]) - 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bytes", "word pieces", "sentence pieces"])
def test_subwords_read_as_the_text_with_each_masked_one_marked(show, browser, tmp_path, kind):
    text = "unhappiness crosses the naïve 日本 bridge"
    tokenizer = Tokenizer(models.WordPiece() if kind == "word pieces" else models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder, trainer = {
        "bytes": (pre_tokenizers.ByteLevel(False), decoders.ByteLevel(), trainers.BpeTrainer),
        "word pieces": (
            pre_tokenizers.Whitespace(),
            decoders.WordPiece(),
            trainers.WordPieceTrainer,
        ),
        "sentence pieces": (pre_tokenizers.Metaspace(), decoders.Metaspace(), trainers.BpeTrainer),
    }[kind]
    tokenizer.train_from_iterator([text], trainer(vocab_size=9, special_tokens=["[UNK]"]))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    keys = f"task.data={tmp_path / 'a.txt'}", f"task.tokenizer={tmp_path / 'tokenizer.json'}"
    keys = *keys, "model._name=data2vec_multi", "task.mask_whole_words=true"
    show("masked_lm", *keys)
    (shown,) = browser.each(".tokens", "e.textContent")
    assert shown.removeprefix("<s>").removesuffix("</s>").strip() == text
    inputs = one_epoch("masked_lm", *keys)[0]["net_input"]
    ids = inputs["source"][0, 1:-1][inputs["precomputed_mask"][0, 1:-1]].tolist()
    marked = re.sub("</?s>| ", "", "".join(browser.each("mark", "e.textContent")))
    assert ids
    assert marked == re.sub("##| ", "", tokenizer.decode(ids))


@pytest.mark.slow
def test_berts_masks_show_the_word_and_what_became_of_it(show, browser, corpus):
    keys = f"task.data={corpus / 'text'}", "task.mask_prob=0.5", "task.random_token_prob=0.3"
    show("masked_lm", *keys, "--samples", 99)
    task = taskdata.setup_task(taskdata.load_config(None, ["task._name=masked_lm", *keys]))
    batch, words = one_epoch("masked_lm", *keys)[0], task.source_dictionary
    chosen, expected = batch["target"] != words.pad(), []
    for given, word in zip(
        batch["net_input"]["source"][chosen], batch["target"][chosen], strict=True
    ):
        fate = {int(word): "kept", words.mask(): "masked"}.get(int(given), "swapped")
        expected.append([words[word], fate, words[given] if fate == "swapped" else None])
    assert {fate for _, fate, _ in expected} == {"kept", "masked", "swapped"}
    assert (
        browser.each(".tokens mark", "[e.textContent, e.className, e.dataset.instead]") == expected
    )


@pytest.mark.slow
def test_names_and_text_stay_text(preview, browser, page, tmp_path):
    sound = write_audio(tmp_path / "a.wav", 4000)
    (tmp_path / "audio").mkdir()
    for name in (f"{MARKUP}.wav", os.fsdecode(b"caf\xe9\x1b.wav")):
        shutil.copy(sound, tmp_path / "audio" / name)
    write_image(tmp_path / "image" / f"{MARKUP}.png")
    (tmp_path / "a.txt").write_text(f"</p><script>alert(1)</script> {MARKUP}")
    own = {"_name": "masked_lm", "data": str(tmp_path / "a.txt")}
    task = {name: {"data": str(tmp_path / name)} for name in ("audio", "image")}
    task.update(_name="multimodal_pretraining", extra={'<i title="a">': own})
    (tmp_path / "run.yaml").write_text(json.dumps({"task": task}))
    preview("--config", tmp_path / "run.yaml", "--batches", 1)
    browser.open(page)
    assert browser.each("script, [onerror], [src=x], [title=a]", "e.outerHTML") == []
    names = {f"{MARKUP}.wav", f"{MARKUP}.png", r"caf\udce9\x1b.wav"}
    assert names < set(browser.each(".name", "e.textContent"))
    assert f"{tmp_path}/image/{MARKUP}.png" in browser.each("figcaption", "e.title")
    assert browser.each(".tokens", "e.textContent") == [
        f"<s> </p><script>alert(1)</script> {MARKUP} </s>"
    ]
    assert '<i title="a"> text' in browser.each("h2", "e.textContent")


def test_no_secret_of_a_url_is_in_the_page(preview, corpus, page, tmp_path):
    with WebServer(corpus) as server:
        url = server.url.replace("://", "://me:SECRET@")
        rows = (f"train/a/{n:02d}.png\n" for n in (0, 2))
        (tmp_path / "list.txt").write_text("".join(rows))
        report = preview(
            *("--task", "multimodal_pretraining", f"task.audio.data={url}/audio"),
            *(
                f"task.image.data={url}/image?sig=a/SECRET",
                f"task.image.manifest={tmp_path / 'list.txt'}",
            ),
            f"task.text.data={url}/text/train.txt?sig=a/SECRET",
        )
        assert any("SECRET" in request.query for request in server.requests)
    assert all(subtask["shown"] for subtask in report["subtasks"].values())
    assert "SECRET" not in page.read_text(encoding="utf-8") + json.dumps(report)


@dataclass
class ShapedConfig(taskdata.TaskConfig):
    shape: tuple[int, ...] = ()
    key: str = "source"
    positions: int = 0
    scale: float = 1


@pytest.fixture(scope="module")
def shaped():
    @taskdata.register_task("previewed", dataclass=ShapedConfig)
    class Shaped(taskdata.Task):
        def load_dataset(self, split):
            cfg, link = self.cfg, "https://host/a?sig=SECRET" + "x" * 400
            sample = {
                cfg.key: cfg.scale * torch.randn(cfg.shape) if cfg.shape else f"{MARKUP} {link}"
            }
            if cfg.positions:
                sample["precomputed_mask"] = torch.arange(cfg.positions) % 3 == 0
            self.datasets[split] = [sample] * 2

    return Shaped


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "kind", "selector", "count"),
    [
        ("shape=[50] positions=10", "series", ".timeline .mask", 2),
        ("shape=[50,3] key=x", "series", ".traces path", 6),
        ("shape=[900,80]", "series", ".timeline img", 2),
        ("shape=[1,16,24] positions=6", "picture", ".mask[viewBox='0 0 3 2']", 2),
        ("shape=[16,16,3] positions=7", "picture", ".sample .quiet", 2),
        ("shape=[4,3,16,16] positions=8", "clip", ".mask[viewBox='0 0 2 2']", 8),
        ("shape=[5,6,7]", "fields", ".fields dd", 2),
        ("key=caption", "fields", ".fields dd", 2),
    ],
)
def test_a_plugins_samples_are_shown_by_their_shape(
    shaped, show, browser, page, keys, kind, selector, count
):
    batch = show("previewed", *(f"task.{key}" for key in keys.split()))
    assert batch["shown_as"] == kind
    assert len(browser.each(selector, "1")) == count
    why = 'no tensor "source"' if "key=" in keys else "needs an encoder"
    assert "positions" in keys or why in batch["why_no_masks"]
    assert "SECRET" not in page.read_text(encoding="utf-8")


@pytest.mark.slow
def test_values_that_cannot_be_drawn_are_pointed_out(shaped, show, browser):
    show("previewed", "task.shape=[20]", "task.scale=1e300")
    assert ["NaN or infinite" in text for text in browser.each(".sample p", "e.textContent")] == [
        1,
        1,
    ]


@pytest.mark.slow
def test_a_plugins_encoder_draws_its_masks(shaped, show, browser):
    @taskdata.register_encoder("previewed_pairs")
    class Pairs(taskdata.Encoder):
        def build_frontend(self, width):
            return torch.nn.Sequential(torch.nn.Unflatten(1, (-1, 2)), torch.nn.Linear(2, width))

        def draw_masks(self, sample_keys, lengths, width):
            return np.tile(np.arange(width) < 2, (len(lengths), 1))

    taskdata.register_task("previewed_pairs", ShapedConfig)(type("Paired", (shaped,), {}))
    assert show("previewed_pairs", "task.shape=[10]")["masks_drawn_by"] == "model"
    assert browser.each(".mask", COVERED) == [[True, True, False, False, False]] * 2


def test_a_plugins_model_draws_its_masks(shaped, preview):
    @dataclass
    class OwnConfig:
        draws_masks = True

    @taskdata.register_model("previewed_model", OwnConfig)
    class Own(taskdata.Model):
        @classmethod
        def mask_drawer(cls, cfg, mode):
            return lambda source, padding_mask: np.eye(len(source), 5, dtype=bool)

    report = preview("--task=previewed", "task.shape=[10]", "model._name=previewed_model")
    assert report["subtasks"]["previewed"]["shown"][0]["masks_drawn_by"] == "model"


@pytest.mark.slow
def test_a_histogram_counts_what_is_trained_on_before_cropping(preview, browser, page, tmp_path):
    for number, samples in enumerate([100, 8000, 8000, 16000, 48000]):
        write_audio(tmp_path / "audio" / f"{number}.wav", samples)
    keys = (
        f"task.data={tmp_path / 'audio'}",
        "task.min_sample_size=200",
        "task.max_sample_size=9600",
    )
    (subtask,) = preview("--task", "audio_pretraining", *keys, "--batches", 0)["subtasks"].values()
    lengths = subtask["lengths"]
    counts = zip(lengths["edges"], lengths["counts"], strict=False)
    assert {edge: count for edge, count in counts if count} == {0.5: 2, 1: 1, 3: 1}
    assert lengths["limit"] == {"key": "max_sample_size", "at": 0.6}
    browser.open(page)
    assert browser.each(".bars i", "e.style.height") == ["100%", "50%", "50%"]


@pytest.mark.slow
def test_the_mix_and_the_batches_follow_the_schedule(preview, small_run, browser, page):
    report = preview(
        *small_run,
        "task.mix.weights={audio: 1, image: 1, text: 0}",
        "task.mix.schedule=[{update: 31, weights: {audio: 0, image: 0, text: 1}}]",
        *("optimization.max_update=40", "--world-size", 3),
    )
    assert [batch["update"] for batch in report["subtasks"]["text"]["shown"]] == [31, 32]
    assert [own["run_updates"] for own in report["subtasks"].values()] == [15, 15, 10]
    browser.open(page)
    covers = "[[0.4, 0.25], [0.4, 0.75], [0.95, 0.5]].map(p => e.isPointInFill(new DOMPoint(...p)))"
    assert browser.each(".shares path", covers) == np.eye(3, dtype=bool).tolist()
    assert browser.each(".shares b", "e.textContent") == ["50%", "50%", "100%"]


def test_a_failure_leaves_the_old_page(command, corpus, page, tmp_path):
    data = shutil.copytree(corpus / "image/valid", tmp_path / "data")
    arguments = "preview", "--task", "mae_image_pretraining", f"task.data={data}", "--out", page
    assert str(page) in command(*arguments)
    before = page.read_bytes()
    command(*arguments)
    assert page.read_bytes() == before
    (data / "a/00.png").write_bytes(b"no")
    assert "a/00.png" in command(*arguments, code=2)
    assert page.read_bytes() == before
    assert {path.name for path in tmp_path.iterdir()} == {"data", "page.html"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out run.yaml", "ends in .html"),
        ("--out .", "is a folder"),
        ("--out s3://bucket/a.html", "on this machine"),
        ("--out a.html --world-size 0", "--world-size"),
        ("--out a.html --samples 0", "--samples"),
        ("--out a.html task.data=nowhere", "does not exist"),
    ],
)
def test_a_mistake_is_named(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in command("preview", "--task", "masked_lm", *arguments.split(), code=2)
    assert not [*tmp_path.iterdir()]
