"""Prints what ten times the input costs each parser, for docs/reference/limits.md. Needs Linux.

python -m benchmarks.growth [WORD ...]
"""

import gzip
import io
import itertools
import json
import multiprocessing
import os
import sys
import tarfile
import tempfile
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet
import soundfile
import tokenizers
from PIL import Image

import taskdata
from benchmarks.memory import Peak
from taskdata.config.sources import read_file
from taskdata.corpus.formats.path_list_file import PathList
from taskdata.modalities.audio import decoding as audio
from taskdata.modalities.image import decoding as image
from taskdata.modalities.text.binarised import write_idx
from taskdata.modalities.text.dictionary import parse_dictionary
from taskdata.system.text import read_lines

WORDS = 5000


def sentences(count):
    numbers = np.random.default_rng(0).integers(WORDS, size=(count, 12))
    return (" ".join(f"w{number}" for number in row) for row in numbers.tolist())


def lines_file(path, lines):
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt") as file:
        file.writelines(f"{line}\n" for line in lines)
    return path


def rows(name, row, header=()):
    def write(folder, count):
        lines = (row.format(n=n, text=text) for n, text in enumerate(sentences(count)))
        return lines_file(folder / name, itertools.chain(header, lines))

    return write


def one_line(folder, count):
    return lines_file(folder / "a.txt", [" ".join(sentences(count // 12))])


def with_tokenizer(write):
    def write_both(folder, count):
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(sentences(2000), vocab_size=1000, show_progress=False)
        tokenizer.save(str(folder / "tokenizer.json"))
        return write(folder, count)

    return write_both


def binarised(folder, count):
    write_idx(folder / "train.idx", np.full(count, 12), np.dtype("<u2"))
    np.full(count * 12, 4, "<u2").tofile(folder / "train.bin")
    lines_file(folder / "dict.txt", ["a 1"])
    return folder


def small_images(count):
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "PNG")
    return {f"{n % 10}/{n}.png": file.getvalue() for n in range(count)}


def as_zip(folder, count):
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        for name, data in small_images(count).items():
            archive.writestr(name, data)
    return folder


def as_tar(folder, count):
    with tarfile.open(folder / "a.tar", "w") as archive:
        for name, data in small_images(count).items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return folder


def as_parquet(folder, count):
    table = pyarrow.table({"image": list(small_images(count).values())})
    pyarrow.parquet.write_table(table, folder / "a.parquet", row_group_size=1000)
    return folder


def sound(name):
    def write(folder, seconds):
        soundfile.write(folder / name, np.sin(np.arange(16_000 * seconds) / 9) / 2, 16_000)
        return folder / name

    return write


def picture(folder, pixels):
    Image.radial_gradient("L").resize((1000, pixels // 1000)).convert("RGB").save(folder / "a.png")
    return folder / "a.png"


def loading(task, *keys):
    def load(path):
        own = [key.format(folder=path.parent) for key in keys]
        cfg = taskdata.load_config(None, [f"task._name={task}", f"task.data={path}", *own])
        taskdata.setup_task(cfg).load_dataset("train")

    return load


def read_paths(path):
    file = taskdata.CorpusFile(str(path), 0, lambda: path.open("rb"))
    for _ in PathList(file, (), image.EXTENSIONS, (None, None)).blocks():
        pass


def read_dictionary(path):
    with open(path, "rb") as file:
        parse_dictionary(read_lines(file, path.name), path.name)


def read_sound(path):
    audio.decode(str(path))


TEXT = loading("masked_lm", "task.sample_break_mode=complete")
TOKENS = loading("masked_lm", "task.tokenizer={folder}/tokenizer.json")
IMAGES, SPEECH = loading("mae_image_pretraining"), loading("audio_pretraining")
PLAIN, TSV = rows("a.txt", "{text}"), ["/nowhere"]
JSON_TEXT, JSON_PATH = (
    "{" + json.dumps(record) + "}" for record in ({"text": "{text}"}, {"path": "{n}.png"})
)
#: Each input's smaller size and its unit, how to write it, and how to read it.
CASES = {
    "Audio `.tsv`": (200_000, "rows", rows("a.tsv", "{n}.flac\t16000", TSV), SPEECH),
    "Audio `.tsv`, quoted": (30_000, "rows", rows("a.tsv", '"{n}.flac",16000.0', TSV), SPEECH),
    "Manifest of lines": (20_000, "rows", rows("a.txt", "{n}.png 1"), read_paths),
    "Manifest in CSV": (20_000, "rows", rows("a.csv", "{n}.png,1", ["path,label"]), read_paths),
    "Manifest in JSON Lines": (20_000, "rows", rows("a.jsonl", JSON_PATH), read_paths),
    "Dictionary": (30_000, "tokens", rows("dict.txt", "w{n} 1"), read_dictionary),
    "`.idx` and `.bin`": (500_000, "lines", binarised, TEXT),
    "Text": (20_000, "lines", PLAIN, TEXT),
    "Text on one line": (240_000, "words", one_line, TEXT),
    "Text in CSV": (15_000, "rows", rows("a.csv", '{n},"{text}"', ["id,text"]), TEXT),
    "Text in gzipped JSON Lines": (15_000, "rows", rows("a.jsonl.gz", JSON_TEXT), TEXT),
    "Text with a tokenizer": (8000, "lines", with_tokenizer(PLAIN), TOKENS),
    "One line with a tokenizer": (96_000, "words", with_tokenizer(one_line), TOKENS),
    "YAML": (4000, "keys", rows("a.yaml", "k{n}: [a]"), read_file),
    "Zip": (3000, "files", as_zip, IMAGES),
    "Tar": (3000, "files", as_tar, IMAGES),
    "Parquet": (3000, "rows", as_parquet, IMAGES),
    "WAV": (300, "seconds", sound("a.wav"), read_sound),
    "FLAC": (300, "seconds", sound("a.flac"), read_sound),
    "PNG": (3_000_000, "pixels", picture, lambda path: image.decode(str(path))),
}


def write(name, folder, count):
    folder.mkdir()
    return CASES[name][2](folder, count)


def measure(name, small, path):
    """CPU seconds, and the peak in MB above what the imports and a small input leave."""
    read = CASES[name][3]
    with tempfile.TemporaryDirectory() as os.environ["TASKDATA_CACHE"]:
        read(small)
        peak, start = Peak(), time.process_time()
        read(path)
        seconds = time.process_time() - start
    return seconds, peak.mb()


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def main(words):
    print("| Input | Larger size | CPU s | Times the smaller's | Peak MB | Times the smaller's |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, (count, unit, _, _) in CASES.items():
        if words and not any(word.lower() in name.lower() for word in words):
            continue
        with tempfile.TemporaryDirectory() as folder:
            sizes = count // 100, count, 10 * count
            small, *paths = (in_own_process(write, name, Path(folder, str(n)), n) for n in sizes)
            once, tenfold = np.array([in_own_process(measure, name, small, p) for p in paths])
        ratios = tenfold / once
        print(
            f"| {name} | {10 * count:,} {unit} | {tenfold[0]:.2f} | {ratios[0]:.1f} "
            f"| {tenfold[1]:,.0f} | {ratios[1]:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])
