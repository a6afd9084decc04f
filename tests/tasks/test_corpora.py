"""`corpora` in each built-in task, and in training and the tools."""

import itertools
import json
import shutil
import tarfile

import numpy as np
import pytest
import torch

import taskdata
from taskdata import TaskdataError
from taskdata.tasks.setup import validation_sets
from tests.support.commands import figures, read_metrics
from tests.support.files import write_audio, write_image, write_text
from tests.support.loading import frozen, iterator, make_task, one_epoch
from tests.support.objectives import TINY, write_rows


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """`one` has folders of files, and `two` a tar of pictures and tables that list its sound."""
    root = tmp_path_factory.mktemp("corpora")
    for split, count in (("train", 8), ("valid", 3)):
        rows = {"one": [], "two": []}
        for n, name in itertools.product(range(count), rows):
            seed, label = (
                100 * count + 2 * n + (name == "one"),
                ("ab" if name == "one" else "cb")[n % 2],
            )
            sound = f"{name}/audio/{split}/{n}.{'wav' if name == 'one' else 'flac'}"
            write_audio(root / sound, 4000 + 320 * n, seed=seed)
            write_image(root / name / "image" / split / label / f"{n}.png", seed=seed)
            said = {"text" if name == "one" else "said": f"{label} {name}", "label": label}
            frames = " ".join([str(n)] * round((4000 + 320 * n) / 320))
            rows[name].append({"audio": f"../../{sound}", **said, "frame_labels": frames})
        for name, own in rows.items():
            write_rows(root / name / "paired" / f"{split}.jsonl", own)
        write_text(root / "one/text" / f"{split}.txt", 6 * count, count)
        write_rows(
            root / "two/text" / f"{split}.jsonl", [{"body": f"{split} x{n} y"} for n in range(30)]
        )
        with tarfile.open(root / "two/image" / f"{split}.tar", "w") as tar:
            tar.add(root / "two/image" / split, split)
        shutil.rmtree(root / "two/image" / split)
    return root


def corpora(data, kind, one="", two="", key="task"):
    own = {"text": "text_column: body", "paired": "columns: {text: said}"}.get(kind, "")
    one, two = (", ".join(filter(None, keys)) for keys in ([one], [own, two]))
    return (
        f"{key}.corpora.one={{data: {data}/one/{kind}, {one}}}",
        f"{key}.corpora.two={{data: {data}/two/{kind}, {two}}}",
    )


def rows_in(batch):
    """Each sample's inputs, without padding."""
    inputs = [batch["net_input"], *batch.get("fields", {}).values()]
    return [
        [
            frozen(
                x["source"][row][~x["padding_mask"][row]]
                if "padding_mask" in x
                else x["source"][row]
            )
            for x in inputs
        ]
        for row in range(batch["nsentences"])
    ]


KINDS = {
    "audio": ("audio_pretraining", "task={max_sample_size: 5000, enable_padding: true}"),
    "image": (
        "mae_image_pretraining",
        "task={input_size: 32, precompute_mask_config: {patch_size: 8}}",
    ),
    "text": ("masked_lm", "task.tokens_per_sample=16"),
    "paired": (
        "paired",
        "task.fields={audio: {max_sample_size: 4800}, text: {}, label: {}, frame_labels: {}, "
        "view: {_name: audio, column: audio, max_sample_size: 3200}}",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_sample_is_the_same_whatever_it_shares_a_batch_with(data, kind):
    def first_passes(batch_size, *more):
        keys = *KINDS[kind], *corpora(data, kind, "weight: 1", "weight: 1"), *more
        found, mixed = {}, 0
        with iterator(make_task(*keys, f"task.batch_size={batch_size}")) as batches:
            for batch in itertools.islice(batches.endless(), 24 // batch_size):
                names = zip(batch["corpus"], batches.addresses(batch), rows_in(batch), strict=True)
                for corpus, address, row in names:
                    assert f"{data}/{corpus}/" in address
                    found.setdefault(address, row)
                mixed += len(set(batch["corpus"])) > 1
        return found, mixed

    (alone, _), (together, mixed) = first_passes(1), first_passes(4, "task.echo=1")
    assert mixed
    assert len(both := alone.keys() & together.keys()) >= 16
    assert all(alone[address] == together[address] for address in both)


@pytest.mark.parametrize("kind", KINDS)
def test_validation_gives_each_corpus_as_it_is_alone(data, kind):
    def sources(*keys):
        batches = one_epoch(*KINDS[kind], "task.batch_size=2", *keys, split="valid")
        return [(b.get("corpus", ["one"])[0], b["id"].tolist(), b["ntokens"]) for b in batches]

    blended = sources(*corpora(data, kind))
    assert [each for each in blended if each[0] == "one"] == sources(f"task.data={data}/one/{kind}")
    assert blended[-1][0] == "two"


@pytest.mark.slow
def test_processes_and_echoes_give_the_batches_of_threads(data):
    keys = [f"task.extra.{kind}._name={name}" for kind, (name, _) in KINDS.items()]
    for kind, (_, own) in KINDS.items():
        key = f"task.extra.{kind}"
        keys += [own.replace("task", key, 1), f"{key}={{batch_size: 4, echo: 2}}"]
        keys += corpora(data, kind, key=key)
    threads, processes = (
        one_epoch(
            "multimodal_pretraining", *keys, f"dataset={{worker_type: {kind}, num_workers: 1}}"
        )
        for kind in ("thread", "process")
    )
    assert frozen(threads) == frozen(processes)
    first, echo, *_ = (batch for batch in threads if batch["subtask"] == "image")
    assert first["id"].equal(echo["id"])
    assert not first["net_input"]["source"].equal(echo["net_input"]["source"])


def test_a_picture_that_breaks_as_it_is_cropped_is_the_one_that_is_skipped(tmp_path):
    for name, n in itertools.product("ab", range(3)):
        path = write_image(tmp_path / name / f"{n}.jpg", (200, 200), seed=n)
    path.write_bytes(path.read_bytes()[:1500])
    keys = [f"task.corpora.{name}.data={tmp_path / name}" for name in "ab"]
    task = make_task("mae_image_pretraining", *keys, "task.batch_size=6", "dataset.on_error=skip")
    with iterator(task) as batches:
        assert [batch["nsentences"] for batch in batches] == [5]
        assert [(each["corpus"], each["address"]) for each in batches.skipped] == [("b", str(path))]


def test_unpadded_sound_is_cropped_to_the_shortest_of_all_corpora(data):
    keys = *corpora(data, "audio"), "task={enable_padding: false, batch_size: 5, sampler: random}"
    for batch in one_epoch("audio_pretraining", *keys):
        assert len(set(batch["corpus"])) == 2
        assert batch["net_input"]["source"].shape == (5, 4000 + 320 * batch["id"].min())


@pytest.mark.parametrize("kind", ["image", "paired"])
def test_a_class_has_one_number_in_all_corpora_and_splits(data, kind, tmp_path):
    shutil.copytree(data, tmp_path, dirs_exist_ok=True)
    valid = tmp_path / "one" / kind / "valid"
    shutil.rmtree(valid) if kind == "image" else valid.with_suffix(".jsonl").unlink()
    for split, names in (("valid", {"two"}), ("train", {"one", "two"})):
        task = make_task(*KINDS[kind], *corpora(tmp_path, kind), splits=[split])
        assert (classes := task.dataset(split).classes) == ["a", "b", "c"]
        with iterator(task, split) as batches:
            for batch in batches:
                assert set(batch["corpus"]) == names
                stems = (address.rpartition("/")[2] for address in batches.addresses(batch))
                rows = zip(batch["corpus"], stems, strict=True)
                expected = [{"one": "ab", "two": "cb"}[c][int(stem[0]) % 2] for c, stem in rows]
                assert [classes[label] for label in batch["target"]] == expected


def test_several_labels_in_one_corpus_give_all_a_float_for_each_class(tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"text": "x", "label": "red"}])
    write_rows(tmp_path / "b.jsonl", [{"text": "y", "label": ["big", "red"]}])
    keys = [f"task.corpora.{name}.data={tmp_path}/{name}.jsonl" for name in "ab"]
    (batch,) = one_epoch("paired", "task={fields: [text, label], batch_size: 2}", *keys)
    assert dict(zip(batch["corpus"], batch["target"].tolist(), strict=True)) == {
        "a": [0, 1],
        "b": [1, 1],
    }


@taskdata.register_dataset("steps")
class Steps:
    def __init__(self, count: int, value: int = 0, names: str = "ab"):
        self.sizes, self.value, self.classes = list(range(1, count + 1)), value, list(names)

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        source = np.full(index + 1, self.value)
        return {"source": source, "pass": taskdata.current_pass(), "noise": torch.rand(())}


def test_generic_blends_plain_datasets_by_their_keys_and_packs_them():
    keys = (
        "task.dataset={_name: steps, count: 2}",
        "task.corpora={low: {value: 1, weight: 1}, high: {value: 7, count: 6, weight: 1}}",
        "task={sampler: {_name: pack, row_size: 8}, batch_size: 2}",
        "task.collator={_name: pad, pad_value: -1}",
    )
    batches = one_epoch("generic", *keys, "dataset.updates_per_epoch=4")
    samples = set()
    for batch in batches:
        rows = list(zip(batch["corpus"], batch["id"].tolist(), batch["pass"].tolist(), strict=True))
        values = [value for name, n, _ in rows for value in [7 if name == "high" else 1] * (n + 1)]
        assert batch["source"][batch["source"] != -1].tolist() == values
        samples.update(zip(rows, batch["noise"].tolist(), strict=True))
    assert (
        len(samples)
        == len({noise for _, noise in samples})
        == sum(b["nsentences"] for b in batches)
    )
    assert max(number for (name, _, number), _ in samples if name == "low") > 5


ONE = "task.corpora.a.data=DATA/one/audio"
TWO = "task.corpora.b.data=DATA/two/audio"
STEPS = "generic", "task.dataset={_name: steps, count: 2}"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ([ONE, "task.data=x"], "data and corpora are both given"),
        ([ONE, "task.exclude=x"], "Move it under that corpus"),
        ([ONE, TWO, "task.corpora.a.weight=2"], 'no weight for "b"'),
        ([ONE, "task.corpora.a.weight=2", "task.blend_temperature=2"], "both given"),
        ([ONE, "task.corpora.a.weight=0"], "all corpora are zero"),
        (["task.data=x", "task.blend_temperature=2"], "there are none"),
        (["task.corpora.a.weight=1"], "task.corpora.a: data is not set"),
        ([ONE, "task.corpora.a.text_column=x"], "corpora.a: text_column is not a key of this task"),
        ([ONE, "task.corpora.b.data=/nowhere"], "corpora.b: .*/nowhere"),
        ([ONE, "task.rebuild_batches=false"], "never the same twice"),
        (
            [
                "mae_image_pretraining",
                "task={corpora: {a: {data: DATA/one/image}}, sampler: image_size}",
            ],
            "cannot be blended",
        ),
        (
            ["masked_lm", "task.corpora={a: {data: DATA/one/text}, b: {data: /nowhere}}"],
            "^/nowhere does not exist",
        ),
        (
            ["masked_lm", "task={data: x, sampler: pack, sample_break_mode: complete}"],
            "joins lines itself",
        ),
        (
            [
                "language_modeling",
                "task.corpora.a={data: DATA/one/paired, label_column: label}",
                "task.corpora.b.data=DATA/one/text",
            ],
            "Labelled rows and blocks",
        ),
        ([*STEPS, "task.corpora={a: {}, b: {names: ba}}"], "differ in their classes"),
        (
            ["generic", "task.dataset._name=audio", ONE, TWO, "task.corpora.b.normalize=false"],
            "differ in their normalize",
        ),
    ],
)
def test_a_mistake_in_a_blend_is_named(data, keys, cause):
    keys = [key.replace("DATA", str(data)) for key in keys]
    with pytest.raises(TaskdataError, match=cause):
        iterator(make_task(*["audio_pretraining"] * ("=" in keys[0]), *keys))


def test_a_corpus_of_weight_0_is_not_opened(data):
    keys = ONE.replace("DATA", str(data)), "task.corpora.b={data: /nowhere, weight: 0}"
    assert {name for b in one_epoch("audio_pretraining", *keys) for name in b["corpus"]} == {"a"}


def test_corpora_binarised_with_other_dictionaries_are_refused(data, command, tmp_path):
    command("prepare", "text", data / "one/text", "--out", tmp_path / "one/text")
    command("prepare", "text", data / "one/text/valid.txt", "--out", tmp_path / "two/text")
    keys = [f"task.corpora.{name}.data={tmp_path}/{name}/text" for name in ("one", "two")]
    with pytest.raises(TaskdataError, match="different dictionaries"):
        make_task("language_modeling", *keys)


@pytest.mark.slow
def test_a_run_reports_traces_and_goes_on_with_other_corpora(data, train, command, tmp_path):
    def run(folder, *keys):
        result = train(
            *("--task=language_modeling", *TINY, f"checkpoint.save_dir={tmp_path / folder}"),
            "task={sampler: pack, tokens_per_sample: 16, batch_size: 2}",
            "optimization={update_freq: 2, lr: 0.01}",
            "lr_scheduler._name=fixed",
            *keys,
        )
        assert result.code == 0, result.output
        return result.output

    keys = (
        *corpora(data, "text", "weight: 3", "weight: 1"),
        "checkpoint.best_checkpoint_metric=two/loss",
    )
    printed = run("whole", *keys, "optimization.max_update=4")
    assert "valid | language_modeling.two | loss " in printed
    assert "the lowest two/loss" in printed
    one, two, whole = read_metrics(tmp_path / "whole", "valid")
    assert (one["corpus"], two["corpus"], one["samples"], two["samples"]) == ("one", "two", 18, 30)
    assert whole["samples"] == 48
    assert (
        min(one["perplexity"], two["perplexity"])
        < whole["perplexity"]
        < max(one["perplexity"], two["perplexity"])
    )

    for last in (1, 4):
        run("run", *keys, f"optimization.max_update={last}")
    assert figures(tmp_path / "run")[:4] == figures(tmp_path / "whole")[:4]

    write_text(tmp_path / "three.txt", 20, seed=5)
    later = (
        keys[0].replace("weight: 3", "weight: 1"),
        f"task.corpora.three={{data: {tmp_path}/three.txt, weight: 1}}",
    )
    printed = run("run", *later, "optimization.max_update=6")
    assert '"two" is dropped' in printed
    starts = command("plan", "--run-dir", tmp_path / "run")
    assert starts.index("one 75%, two 25%") < starts.index("one 50%, three 50%")
    traced = [
        json.loads(command("plan", "--run-dir", tmp_path / "run", "--update", n, "--json"))[
            "batches"
        ]
        for n in range(1, 7)
    ]
    samples = [
        [sample for b in update for sample in zip(b["corpora"], b["passes"], b["ids"], strict=True)]
        for update in traced
    ]
    assert len({*itertools.chain(*samples)}) == sum(map(len, samples))
    assert {corpus for corpus, *_ in samples[4] + samples[5]} == {"one", "three"}
    assert f"  three, pass 1: {tmp_path}/three.txt[row " in command(
        "plan", "--run-dir", tmp_path / "run", "--update", 6
    )

    out = tmp_path / "scores"
    printed = command(
        "evaluate", "--run-dir", tmp_path / "whole", "--split=valid", "--out", out, "--features"
    )
    assert f"language_modeling.one | loss {one['loss']:.4f}" in printed
    assert np.load(out / "features.language_modeling.npy").shape == (48, 16)
    command("export", "--run-dir", tmp_path / "whole", "--out", tmp_path / "model")
    for model in ("model", "whole"):
        other = f"task.data={data}/one/text"
        printed = command(
            "evaluate", "--run-dir", tmp_path / model, "--split=valid", "--out", out, other
        )
        assert f"loss {one['loss']:.4f}" in printed


def test_speech_in_two_corpora_is_scored_apart_and_goes_on_with_one(data, train, tmp_path):
    keys = [key.replace("columns: {text: said}", "labels: said") for key in corpora(data, "paired")]
    run = "--task=audio_finetuning", *TINY, "task.batch_size=4", f"checkpoint.save_dir={tmp_path}"
    train(*run, *keys, "optimization.max_update=1").succeeded()
    lines = read_metrics(tmp_path, "valid")
    assert [(line.get("corpus"), line["samples"], "wer" in line) for line in lines] == [
        *(("one", 3, True), ("two", 3, True), (None, 6, True))
    ]
    assert '"two" is dropped' in train(*run, keys[0], "optimization.max_update=2").succeeded()
    assert set("onetw") <= set(taskdata.load_model(tmp_path).criteria["audio_finetuning"].classes)


def test_a_corpus_brings_the_letters_that_fairseq_lists_for_it(data, tmp_path):
    shutil.copytree(data, tmp_path, dirs_exist_ok=True)
    (tmp_path / "two/paired/dict.said.txt").write_text("Q 1\n")
    one, two = corpora(tmp_path, "paired")
    two = two.replace("columns: {text: said}", "labels: said")
    assert {"Q", "one"} <= set(make_task("audio_finetuning", one, two).target_dictionary.symbols)
    assert "two" not in make_task("audio_finetuning", two).target_dictionary


def test_a_head_keeps_its_classes_when_corpora_change_places_or_go(data, train, tmp_path):
    def loss(last, *keys):
        run = *TINY, "optimization.lr=1e-12", f"optimization.max_update={last}"
        own = "task={input_size: 32, batch_size: 4, criterion: cross_entropy}"
        save = f"checkpoint.save_dir={tmp_path}"
        printed = train("--task=mae_image_pretraining", own, *run, save, *keys).succeeded()
        lines = read_metrics(tmp_path, "valid")
        return [line["loss"] for line in lines if line.get("corpus") == "two"][-1], printed

    one, two = corpora(data, "image")
    (first, _), (swapped, quiet), (alone, printed) = (
        loss(1, one, two),
        loss(2, two, one),
        loss(3, two),
    )
    assert first == pytest.approx(swapped) == alone
    assert "has changed" not in quiet
    assert "the classes are numbered anew" in printed


def test_each_corpus_is_validated_on_what_it_has(data):
    keys = "task.corpora.held={data: DATA/one/audio/train, valid_fraction: 0.5}", TWO
    keys = [key.replace("DATA", str(data)) for key in keys]
    task = make_task("audio_pretraining", *keys, "dataset.valid_subset=val,dev", splits=())
    assert validation_sets(task) == {"audio_pretraining": ["valid", "val", "dev"]}
    task = make_task("audio_pretraining", *keys, "task.corpora.b.valid_subset=nope", splits=())
    with pytest.raises(TaskdataError, match=r"corpora\.b: .*nope"):
        task.load_dataset("valid")
    with pytest.raises(TaskdataError, match='No corpus has the split "test"'):
        task.load_dataset("test")


def test_plan_gives_each_corpuss_share_and_passes(data, command):
    keys = *corpora(data, "audio", "weight: 9", "weight: 1"), "task.batch_size=4"
    arguments = "plan", "--task=audio_pretraining", *keys, "optimization.max_update=100"
    found = json.loads(command(*arguments, "--json"))["subtasks"]["audio_pretraining"]["corpora"]
    assert {name: own["share"] for name, own in found.items()} == {"one": 0.9, "two": 0.1}
    assert [own["run_passes"] for own in found.values()] == pytest.approx([45, 5], rel=0.02)
    assert 'repeats "one" many times' in command(*arguments)


def test_check_writes_a_list_for_each_corpus_that_its_exclude_takes(data, command, tmp_path):
    shutil.copytree(data, tmp_path / "data")
    shutil.copy(data / "one/audio/valid/1.wav", tmp_path / "data/two/audio/train/leak.wav")
    keys = corpora(tmp_path / "data", "audio")
    printed = command(
        "check", "--task=audio_pretraining", *keys, "--out", tmp_path / "lists", code=1
    )
    listed = f"task.corpora.two.exclude={tmp_path}/lists/audio_pretraining.two.jsonl"
    assert listed in printed
    for more, is_seen in (((), True), ((listed,), False)):
        with iterator(make_task("audio_pretraining", *keys, *more)) as batches:
            assert any("leak" in name for b in batches for name in batches.addresses(b)) == is_seen


def test_preview_shows_each_packed_document_with_its_corpus(data, command, tmp_path):
    keys = *corpora(data, "text"), "task={sampler: pack, tokens_per_sample: 16, batch_size: 4}"
    command("preview", "--task=masked_lm", *keys, "--samples=30", "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "one: train.txt[row " in page
    assert "two: train.jsonl[row " in page
