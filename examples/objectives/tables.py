"""Writes the transcripts, captions and few labels that the learning recipe's corpora lack."""

import csv
import random
import shutil
from collections import defaultdict
from pathlib import Path

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
FASHION = "fashion/fashion-mnist-10k.zip"
HELD_OUT = 0.15


def rows_of(corpora: Path, pictures: Path, mode: str, split: str) -> list[dict[str, str]]:
    if mode == "audio":
        paths = sorted((corpora / "digits" / split).glob("*/*.wav"))
        words = (DIGITS[int(path.parent.name)] for path in paths)
        return [{"audio": str(p), "label": w, "text": w} for p, w in zip(paths, words, strict=True)]
    if mode == "image":
        if not pictures.exists():
            shutil.unpack_archive(corpora / FASHION, draft := pictures.with_suffix(".draft"))
            draft.rename(pictures)
        return [
            {"image": str(p), "label": p.parent.name, "text": f"a photo of a {p.parent.name}"}
            for p in sorted((pictures / split).glob("*/*.png"))
        ]
    with open(corpora / f"text/banking77/{split}.csv", newline="", encoding="utf-8") as file:
        return [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]


def write_tables(
    corpora: Path, mode: str, folder: Path, tunes: bool, per_class: int | None, seed: int
) -> None:
    """`train.csv`, and as `valid.csv` the test split, or when tuning a part of the train split."""
    pictures = folder.parents[1] / "fashion"
    train, scored = (rows_of(corpora, pictures, mode, split) for split in ("train", "test"))
    if tunes:
        random.Random(0).shuffle(train)
        count = int(HELD_OUT * len(train))
        scored, train = train[:count], train[count:]
    if per_class:
        by_class = defaultdict(list)
        for row in train:
            by_class[row["label"]].append(row)
        draw = random.Random(seed)
        train = [row for rows in by_class.values() for row in draw.sample(rows, per_class)]
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in (("train", train), ("valid", scored)):
        with open(folder / f"{split}.csv", "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
