"""A small lower-case BPE. Most whole words would be too rare to learn anything of."""

import csv
from pathlib import Path

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

TOKENS = 4000
QUESTION_REPEATS = 10  # Or the far longer WikiText would choose most tokens.


def write_tokenizer(texts: Path, path: Path) -> Path:
    if path.exists():
        return path
    with open(texts / "banking77/train.csv", encoding="utf-8", newline="") as rows:
        lines = [row["text"] for row in csv.DictReader(rows)] * QUESTION_REPEATS
    for article in sorted(texts.glob("wikitext-2/*.txt")):
        lines += article.read_text(encoding="utf-8").splitlines()
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    trainer = trainers.BpeTrainer(vocab_size=TOKENS, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(lines, trainer)
    path.parent.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(path))
    return path
