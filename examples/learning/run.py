"""Pretrains recipe.yaml once for each seed, and prints what linear probes make of it.

    python examples/learning/run.py CORPORA OUT [--tune] [--seeds N,N] [KEY=VALUE ...]

Run it again with the same arguments, and training goes on where it was stopped.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from baselines import probe_plain_features
from tokenizer import write_tokenizer

import taskdata

RECIPE = Path(__file__).with_name("recipe.yaml")
LABELLED = {"audio": "Spoken digits", "image": "Fashion-MNIST", "text": "Banking77"}
CORPORA = (
    *("digits/train", "digits/test", "fashion/fashion-mnist-10k.zip", "speech"),
    *("text/banking77/train.csv", "text/banking77/test.csv", "text/wikitext-2"),
)
HELD_OUT = 0.2
WITHOUT_EXTRAS = "task.extra=null", "task.mix=null"


def call(module: str, *arguments: str) -> None:
    """Its output goes to stderr, so that stdout has only the table."""
    command = [sys.executable, "-m", module, *arguments]
    if code := subprocess.call(command, stdout=sys.stderr):
        sys.exit(code)


def accuracies(folder: Path) -> dict[str, float]:
    figures = json.loads((folder / "metrics.json").read_text())["subtasks"]
    return {name: 100 * figures[name]["top1"] for name in LABELLED}


def probe(run: Path, split: str, out: Path, *flags: str) -> dict[str, float]:
    where = f"--run-dir={run}", f"--split={split}", f"--out={out}"
    subtasks = (f"--subtask={name}" for name in LABELLED)
    call("taskdata", "evaluate", *where, *subtasks, *flags, "evaluator=linear_probe")
    return accuracies(out)


def over_seeds(results: list[dict[str, float]], name: str) -> str:
    own = [result[name] for result in results]
    return f"{statistics.fmean(own):.1f} ({min(own):.1f} to {max(own):.1f})"


def numbers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpora", type=Path, help="has digits, fashion, speech and text")
    parser.add_argument("out", type=Path, help="gets the runs and their scores")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE", help="wins over recipe.yaml")
    parser.add_argument("--tune", action="store_true", help="score a held-out fifth of train")
    parser.add_argument("--seeds", type=numbers, default="1,2,3")
    options = parser.parse_intermixed_args()

    split, keys = "test", options.keys
    if options.tune:
        split = "valid"
        keys = [*(f"task.{name}.valid_fraction={HELD_OUT}" for name in LABELLED), *keys]
    out, corpora = options.out.resolve() / split, options.corpora.resolve()
    if missing := [name for name in CORPORA if not (corpora / name).exists()]:
        parser.error(f"{corpora} lacks {', '.join(missing)}. Run corpora.py, beside this script.")
    if not importlib.util.find_spec("sklearn"):
        parser.error('the probe needs scikit-learn: "pip install scikit-learn".')
    # A finished run would otherwise be scored again, as if the new keys had made it.
    out.mkdir(parents=True, exist_ok=True)
    record, settings = out / "settings.txt", "\n".join([RECIPE.read_text(), *keys])
    if record.exists() and record.read_text() != settings:
        parser.error(f"{out} has runs of another recipe or other keys. Choose a new OUT.")
    record.write_text(settings)
    os.environ["CORPORA"] = str(corpora)
    os.environ["TOKENIZER"] = str(write_tokenizer(corpora / "text", out / "tokenizer.json"))

    pretrained, untrained = [], []
    for seed in options.seeds:
        folder = out / f"seed{seed}"
        own = f"common.seed={seed}", f"checkpoint.save_dir={folder / 'run'}"
        call("taskdata.train", f"--config={RECIPE}", *keys, *own)
        pretrained.append(probe(folder / "run", split, folder / "pretrained"))
        untrained.append(probe(folder / "run", split, folder / "untrained", "--untrained"))
    labelled_only = taskdata.load_config(RECIPE, [*keys, *WITHOUT_EXTRAS])
    probe_plain_features(labelled_only, split, out / "plain")
    plain = accuracies(out / "plain")

    print(f"| Top-1 on {split}, % | Pretrained | Untrained | Plain features |")
    print("| --- | ---: | ---: | ---: |")
    for name, title in LABELLED.items():
        cells = over_seeds(pretrained, name), over_seeds(untrained, name), f"{plain[name]:.1f}"
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
