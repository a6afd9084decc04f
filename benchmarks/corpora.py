"""The benchmark's data, made once from the test corpora by listing their files many times."""

import shutil
from collections import Counter

import numpy as np
import soundfile
from PIL import Image

from taskdata.modalities.text.binarised import write_idx
from taskdata.modalities.text.dictionary import EOS, dictionary_lines
from taskdata.modalities.text.dictionary_file import parse_dictionary

REPEATS = 60
TEXT_TOKENS = 100_000_000


def prepare(corpora, root):
    """Returns each workload's folder."""
    writers = {"photos": _photos, "large": _large_photos, "speech": _speech, "text": _text}
    for name, write in writers.items():
        if not (root / name).exists():
            shutil.rmtree(root / "draft", ignore_errors=True)
            (root / "draft").mkdir(parents=True)
            write(corpora, root / "draft")
            (root / "draft").rename(root / name)
    return {name: str(root / name) for name in writers}


def _link_many_times(paths, folder):
    for repeat in range(REPEATS):
        (folder / str(repeat)).mkdir()
        for path in paths:
            (folder / str(repeat) / path.name).symlink_to(path)


def _photos(corpora, folder):
    _link_many_times(sorted(corpora.glob("photos/*/*.jpg")), folder)


def _large_photos(corpora, folder):
    originals = folder.parent / "large-originals"
    originals.mkdir(exist_ok=True)
    for path in sorted(corpora.glob("photos/*/*.jpg"))[::5]:
        with Image.open(path) as image:
            size = [round(side * 2000 / max(image.size)) for side in image.size]
            image.resize(size, Image.Resampling.BICUBIC).save(originals / path.name, quality=90)
    _link_many_times(sorted(originals.iterdir()), folder)


def _speech(corpora, folder):
    root = corpora / "speech"
    paths = sorted(root.rglob("*.flac"))
    rows = "".join(f"{path.relative_to(root)}\t{soundfile.info(path).frames}\n" for path in paths)
    (folder / "train.tsv").write_text(f"{root}\n{rows * REPEATS}")


def _text(corpora, folder):
    text = "".join(path.read_text() for path in sorted(corpora.glob("text/wikitext-2/*.txt")))
    entries = dictionary_lines(Counter(text.split()), None)
    (folder / "dict.txt").write_text("\n".join(entries) + "\n")
    dictionary = parse_dictionary(entries, "dict.txt")
    lines = [[*map(dictionary.index, line.split()), EOS] for line in text.splitlines()]
    tokens = np.concatenate(lines).astype("<u2")
    repeats = TEXT_TOKENS // len(tokens)
    np.tile(tokens, repeats).tofile(folder / "train.bin")
    write_idx(folder / "train.idx", np.tile(list(map(len, lines)), repeats), tokens.dtype)
