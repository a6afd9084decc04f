"""The default model on real text, where the paper's targets do harm."""

import csv
import json

import pytest

from taskdata.cli.main import main


def with_a_third_of_the_classes(source, folder):
    folder.mkdir()
    for name in ("train.csv", "test.csv"):
        with open(source / name, newline="", encoding="utf-8") as file:
            header, *rows = csv.reader(file)
        kept = sorted({category for _, category in rows})[::3]
        with open(folder / name, "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *(row for row in rows if row[1] in kept)])
    return folder


@pytest.mark.slow
def test_pretraining_with_the_defaults_improves_a_probe_of_short_texts(test_data, train, tmp_path):
    data = with_a_third_of_the_classes(test_data / "corpora/text/banking77", tmp_path / "data")
    run = tmp_path / "run"
    train(
        "--task=multimodal_pretraining",
        f"task.text={{data: {data}, label_column: category, max_tokens: 512}}",
        "dataset={disable_validation: true, num_workers: 0}",
        "optimization.max_update=400",
        f"checkpoint={{save_dir: {run}, save_interval: 0}}",
    ).succeeded()

    def top1(*flags):
        where = f"--run-dir={run}", "--split=test", f"--out={tmp_path / 'probe'}"
        assert main(["evaluate", *where, *flags, "evaluator=linear_probe"]) == 0
        return json.loads((tmp_path / "probe/metrics.json").read_text())["subtasks"]["text"]["top1"]

    assert top1() > top1("--untrained") + 0.01
