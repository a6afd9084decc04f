"""`taskdata evaluate`, and evaluators in training."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch

import taskdata
from taskdata.cli.main import main
from taskdata.cli.train import main as train_main
from tests.support import commands, files
from tests.test_docs import blocks, command_lines


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    """Its audio is cropped to each batch's shortest."""
    folder = tmp_path_factory.mktemp("evaluated") / "run"
    keys = "task.audio={enable_padding: false, min_sample_size: 4000}", "optimization.max_update=3"
    assert train_main([*commands.small_run(corpus, folder), *keys]) == 0
    return folder


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """Tones and sentences that their classes can be told from. No run was trained on them."""
    root = tmp_path_factory.mktemp("labelled")
    (root / "intents").mkdir()
    for split, count in (("train", 12), ("test", 7)):
        rows = ["text,category"]
        for n in range(count):
            name, hertz, word = [("low", 200, "w1"), ("high", 5000, "w2")][n % 2]
            path = root / "tones" / split / name / f"{n}.wav"
            path.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, np.sin(np.arange(1500 + 170 * n) * hertz / 2546) / 2, 16_000)
            files.write_image(root / "photos" / split / name / f"{n}.png", seed=n % 2)
            rows.append(f"{' '.join([word] * (3 + 4 * n))},{name}")
        (root / "intents" / f"{split}.csv").write_text("\n".join(rows))
    return root


@pytest.fixture
def probing(run, labelled):
    return [
        *(f"--run-dir={run}", "--split=test", "evaluator=linear_probe"),
        *(f"task.audio.data={labelled}/tones", f"task.image.data={labelled}/photos"),
        f"task.text={{data: {labelled}/intents, label_column: category}}",
    ]


@pytest.fixture
def evaluate(capsys):
    def in_this_process(*arguments):
        capsys.readouterr()
        code = main(["evaluate", *map(str, arguments)])
        captured = capsys.readouterr()
        return commands.Result(code, captured.err + captured.out)

    return in_this_process


def figures(out):
    return json.loads((out / "metrics.json").read_text())["subtasks"]


def lines(out):
    return [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]


def features(out):
    return np.concatenate([np.load(path) for path in sorted(out.glob("features.*.npy"))])


def test_the_loss_is_that_of_the_runs_validation(evaluate, run, tmp_path):
    printed = evaluate("--run-dir", run, "--split=valid", "--out", tmp_path, "--json").succeeded()
    assert printed.endswith((tmp_path / "metrics.json").read_text())
    validated = commands.read_metrics(run, "valid")
    assert len(validated) == 3
    for line in validated:
        assert figures(tmp_path)[line["subtask"]].items() <= line.items()
    assert len({line["loss"] for line in lines(tmp_path)}) == len(lines(tmp_path))
    assert not list(run.glob(".validating*"))


@pytest.mark.slow
def test_three_ranks_give_the_results_of_one(evaluate, probing, tmp_path):
    probing.append("evaluator=knn")  # A new process would take seconds to import scikit-learn.
    commands.run_taskdata(["evaluate", *probing, "--out", tmp_path], ranks=3).succeeded()
    shared = lines(tmp_path), features(tmp_path), features(tmp_path / "fit"), figures(tmp_path)
    output = evaluate(*probing, "--out", tmp_path).succeeded()
    alone = lines(tmp_path), features(tmp_path), features(tmp_path / "fit"), figures(tmp_path)
    np.testing.assert_equal(shared, alone)
    assert [(line["subtask"], line["id"]) for line in alone[0]] == [
        (mode, index) for mode in taskdata.Modality for index in range(7)
    ]
    assert [own["per_class"] for own in alone[3].values()] == [{"high": 1, "low": 1}] * 3
    assert "task.audio.min_sample_size=4000 was for the run's data" in output


def test_a_samples_features_do_not_depend_on_its_batch(evaluate, probing, tmp_path):
    evaluate(*probing, "--out", tmp_path / "a").succeeded()
    singly = [f"task.{mode}.batch_size=1" for mode in taskdata.Modality]
    evaluate(*probing, *singly, "--out", tmp_path / "b").succeeded()
    np.testing.assert_allclose(features(tmp_path / "a"), features(tmp_path / "b"), atol=1e-5)


@pytest.mark.slow
def test_other_text_gets_the_runs_dictionary(evaluate, run, corpus, probing, tmp_path):
    config = shutil.copytree(run, tmp_path / "run") / "config.yaml"
    config.write_text(config.read_text().replace(str(corpus), "/gone"))
    evaluate(*probing, "--run-dir", config.parent, "--subtask=text", "--out", tmp_path).succeeded()
    assert list(figures(tmp_path)) == ["text"]
    words = taskdata.setup_task(taskdata.load_config(run / "config.yaml")).source_dictionary
    tokens = torch.tensor([[words.bos(), *[words.index("w1")] * 3, words.eos()]])
    expected = taskdata.load_model(run).extract_features(tokens, mode="text")["x"][0].mean(0)
    np.testing.assert_allclose(features(tmp_path)[0], expected.detach(), atol=1e-5)


@pytest.mark.slow
def test_untrained_is_the_model_that_the_run_began_with(evaluate, train, run, small_run, tmp_path):
    train(*small_run, "optimization={max_update: 1, lr: [0]}").succeeded()
    ways = {"trained": [run], "untrained": [run, "--untrained"], "still": [tmp_path / "run"]}
    for name, way in ways.items():
        flags = "--split=valid", "--features", "--out", tmp_path / name
        evaluate("--run-dir", *way, *flags).succeeded()
    trained, untrained, still = (features(tmp_path / name) for name in ways)
    np.testing.assert_array_equal(untrained, still)
    assert not np.allclose(trained, untrained, atol=1e-4)


def test_rescoring_needs_only_the_results(evaluate, probing, tmp_path):
    evaluate(*probing, "--subtask=image", "--out", tmp_path).succeeded()
    first = (tmp_path / "metrics.json").read_text()
    (tmp_path / "results.jsonl").unlink()
    assert "image | loss" in evaluate("--rescore", "--out", tmp_path, "evaluator=loss").succeeded()
    (tmp_path / "ranks/00000.dump").write_text("{")
    assert "00000.dump is torn" in evaluate("--rescore", "--out", tmp_path).refused()
    shutil.rmtree(tmp_path / "ranks")
    evaluate("--rescore", "--out", tmp_path).succeeded()
    assert (tmp_path / "metrics.json").read_text() == first
    other = evaluate("--rescore", "--out", tmp_path, "evaluator.fit_split=dev")
    assert '"split" is train, not dev' in other.refused()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["evaluator=knn", "--subtask=audio"],
            'label, and "audio" gives none',
        ),
        (["evaluator=accuracy", "--subtask=image"], "needs each sample's logits"),
        (["evaluator={_name: knn, fit_split: other}"], "evaluator.fit_split: No sub-task has"),
        (["--split=other"], 'No sub-task has the split "other"'),
        (["--subtask=txet"], 'Did you mean "text"'),
        (["model.depth=1"], "model cannot be set here"),
        (["task.image.input_size=64"], "needs input_size 64, but the model has 32"),
        (["task.text.tokens_per_sample=99"], "needs max_source_positions 99"),
        (["--run-dir=nowhere"], "nowhere does not exist"),
        (["task.text.max_words=5"], "text gets the run's own dictionary"),
        (["--rescore"], "Leave out --run-dir"),
    ],
)
def test_a_mistake_is_explained_and_gives_no_results(evaluate, run, tmp_path, arguments, message):
    result = evaluate("--run-dir", run, "--split=valid", "--out", tmp_path, *arguments)
    assert message in result.refused()
    assert not list(tmp_path.glob("*.json*"))


@pytest.mark.parametrize(
    ("was", "now", "message"),
    [
        ("transform: null", "transform: os:getcwd", "no code is run"),
        ("exclude: null", "exclude: a${oc.env:HOME}", "holds an interpolation"),
        ("_name: loss", "_name: this:Zen", "this:Zen"),
    ],
)
def test_a_saved_config_runs_no_code(evaluate, run, tmp_path, was, now, message):
    (tmp_path / "config.yaml").write_text((run / "config.yaml").read_text().replace(was, now))
    result = evaluate("--run-dir", tmp_path, "--split=valid", "--out", tmp_path / "out")
    assert message in result.refused()
    assert "Beautiful is better" not in result.output


def test_a_task_overrides_what_is_dumped(evaluate, train, tmp_path):
    train(*commands.points(tmp_path / "run", "optimization.max_update=1")).succeeded()
    points = taskdata.setup_task(taskdata.load_config(tmp_path / "run/config.yaml"))

    @taskdata.register_task("guessing", dataclass=type(points.cfg))
    class Guessing(type(points)):
        def sample_results(self, model, batch, results):
            logits = torch.tensor([1.0, 0]).expand(len(batch["id"]), -1)
            return {**results, "label": batch["id"] % 2, "logits": logits}

    arguments = "--run-dir", tmp_path / "run", "--split=train", "--out", tmp_path
    evaluate(*arguments, "task._name=guessing", "evaluator=accuracy").succeeded()
    assert figures(tmp_path)["guessing"]["top1"] == 12 / 23
    assert all(line["loss_is_of_batch"] for line in lines(tmp_path))


def test_berts_masks_do_not_reach_the_features(evaluate, train, labelled, tmp_path):
    data = f"task={{data: {labelled}/intents, label_column: category}}"
    keys = "model={embed_dim: 16, depth: 1, num_heads: 2}", "optimization.max_update=1"
    train("--task=masked_lm", data, *keys, f"checkpoint.save_dir={tmp_path}").succeeded()
    for name, share in (("a", 0.15), ("b", 0.9)):
        flags = "--split=test", "--features", "--out", tmp_path / name
        evaluate("--run-dir", tmp_path, *flags, f"task.mask_prob={share}").succeeded()
    np.testing.assert_array_equal(features(tmp_path / "a"), features(tmp_path / "b"))
    assert [line["label"] for line in lines(tmp_path / "a")] == [1, 0, 1, 0, 1, 0, 1]


@pytest.mark.slow
def test_a_sharded_run_validates_with_a_probe(small_run, labelled, evaluate, tmp_path):
    keys = "task={audio: null, text: null}", f"task.image.data={labelled}/photos", "evaluator=knn"
    more = "dataset.valid_subset=test", "optimization.max_update=1", commands.SHARDED
    commands.run_training([*small_run, *keys, *more], ranks=2).succeeded()
    evaluate("--run-dir", tmp_path / "run", "--split=test", "--out", tmp_path).succeeded()
    (line,) = commands.read_metrics(tmp_path / "run", "test")
    assert figures(tmp_path)["image"].items() <= line.items()
    assert (line["top1"], line["fit_samples"]) == (1, 12)


def test_a_sample_that_is_a_whole_batch_has_one_result(evaluate, train, tmp_path):
    @taskdata.register_task("ready_made")
    class ReadyMade(taskdata.Task):
        modality = "audio"

        def load_dataset(self, split):
            self.datasets[split] = [{"source": torch.eye(3, 4000), "target": torch.arange(3)}] * 2

    keys = "model={embed_dim: 16, depth: 2, num_heads: 2}", "optimization.max_update=1"
    run = "--task=ready_made", "task.collator=passthrough", "dataset.num_workers=0"
    train(*run, *keys, f"checkpoint.save_dir={tmp_path}").succeeded()
    evaluate("--run-dir", tmp_path, "--split=valid", "--out", tmp_path).succeeded()
    assert [(line["id"], "label" in line) for line in lines(tmp_path)] == [(0, False), (1, False)]


def test_a_generic_tasks_audio_is_not_cropped_for_a_probe(evaluate, train, labelled, tmp_path):
    data = f"task.dataset={{_name: audio, data: {labelled}/tones}}"
    keys = "model={embed_dim: 16, depth: 2, num_heads: 2}", "optimization.max_update=1"
    train("--task=generic", data, *keys, f"checkpoint.save_dir={tmp_path}").succeeded()
    for size in (1, 7):
        flags = "--split=test", "evaluator=knn", "--out", tmp_path / str(size)
        evaluate("--run-dir", tmp_path, *flags, f"task.batch_size={size}").succeeded()
    np.testing.assert_allclose(features(tmp_path / "1"), features(tmp_path / "7"), atol=1e-5)


def test_the_docs_examples_run(evaluate, run, labelled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").symlink_to(run)
    (tmp_path / "intents").symlink_to(labelled / "intents")
    for code in blocks("docs/guides/evaluate.md", "console"):
        for words in command_lines(code):
            evaluate(*words[2:]).succeeded()
    names = {}
    exec(blocks("docs/guides/evaluate.md", "python")[0], names)
    assert names["figures"].keys() == figures(tmp_path / "scores").keys()
