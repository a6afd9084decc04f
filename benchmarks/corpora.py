"""The benchmark's data, made once from the test corpora by listing their files many times."""

import io
import itertools
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from functools import partial

import numpy as np
import soundfile
import soxr
from PIL import Image

from benchmarks.contestants.work import END_OF_TEXT, RATE, SEGMENT_SECONDS, web_like_lengths
from benchmarks.race import HOME
from taskdata.modalities.text.binarised import write_idx
from taskdata.modalities.text.dictionary import EOS, dictionary_lines, parse_dictionary

REPEATS, SERVED_REPEATS = 60, 12
TEXT_TOKENS, MANY_FILES, MANY_LINES = 100_000_000, 1_000_000, 10_000_000
WEB_DOCUMENTS, RAW_DOCUMENTS, RAW_SHARDS, MANY_CORPORA = 120_000, 6000, 8, 1000
LOOSE_FILES = 50_000
RAW_REPEATS, FIRST_RELEASE = 12, "1a95c8e"


class Folders:
    """Each workload's folder, which is written when it is first asked for."""

    def __init__(self, corpora, root):
        self.corpora, self.root = corpora, root

    def __getitem__(self, name):
        folder, draft = self.root / name, self.root / f"{name}.draft"
        if not folder.exists():
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            _WRITERS[name](self.corpora, draft)
            draft.rename(folder)
        return str(folder)


def _link_many_times(paths, folder, repeats=REPEATS):
    for repeat in range(repeats):
        (folder / str(repeat)).mkdir(parents=True)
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


def _recorded(corpora, folder, rate, channels, extension):
    """The speech as microphones at other distances would hear it, each with its own hiss."""
    random, rows = np.random.RandomState(0), ""
    for path in sorted(corpora.glob("speech/**/*.flac"))[::4]:
        voice, name = soxr.resample(soundfile.read(path)[0], RATE, rate), path.stem + extension
        heard = np.column_stack([np.roll(voice, 7 * n) * 0.8 ** (n + 1) for n in range(channels)])
        soundfile.write(folder / name, heard + random.normal(0, 3e-4, heard.shape), rate, "PCM_16")
        rows += f"{name}\t{len(heard)}\n"
    (folder / "train.tsv").write_text(f"{folder.with_suffix('')}\n{rows * REPEATS}")


def _long_speech(corpora, folder):
    """An hour of the speech end to end, under eight names, in segments with real transcripts."""
    clips = [
        soundfile.read(path, dtype="int16")[0] for path in sorted(corpora.glob("speech/**/*.flac"))
    ]
    soundfile.write(folder / "0.flac", np.resize(np.concatenate(clips), 3600 * RATE), RATE)
    lines = (corpora / "speech-transcripts.tsv").read_text().splitlines()[1:]
    texts = itertools.cycle(line.partition("\t")[2] for line in lines)
    with open(folder / "train.jsonl", "w") as manifest:
        for number in range(8):
            if number:
                os.link(folder / "0.flac", folder / f"{number}.flac")
            for start in range(0, 3600, SEGMENT_SECONDS):
                row = {"audio_filepath": f"{number}.flac", "offset": start, "text": next(texts)}
                print(json.dumps({**row, "duration": SEGMENT_SECONDS}), file=manifest)


def _captioned(corpora, folder):
    stated = json.loads((corpora / "captions/annotations/captions_train2017.json").read_text())
    captions = itertools.cycle(each["caption"].encode() for each in stated["annotations"])
    for number in range(SERVED_REPEATS):
        with tarfile.open(folder / f"{number:05}.tar", "w") as shard:
            for key, path in enumerate(sorted(corpora.glob("photos/*/*.jpg"))):
                for extension, data in (("jpg", path.read_bytes()), ("txt", next(captions))):
                    member = tarfile.TarInfo(f"{number:05}{key:04}.{extension}")
                    member.size = len(data)
                    shard.addfile(member, io.BytesIO(data))


def _wikitext(corpora):
    return "".join(path.read_text() for path in sorted(corpora.glob("text/wikitext-2/*.txt")))


def _text(corpora, folder):
    text = _wikitext(corpora)
    entries = dictionary_lines(Counter(text.split()), None)
    (folder / "dict.txt").write_text("\n".join(entries) + "\n")
    dictionary = parse_dictionary(entries, "dict.txt")
    lines = [[*map(dictionary.index, line.split()), EOS] for line in text.splitlines()]
    tokens = np.concatenate(lines).astype("<u2")
    repeats = TEXT_TOKENS // len(tokens)
    np.tile(tokens, repeats).tofile(folder / "train.bin")
    write_idx(folder / "train.idx", np.tile(list(map(len, lines)), repeats), tokens.dtype)


def _paragraphs(corpora, folder):
    text = _wikitext(corpora)
    (folder / "once.txt").write_text(text)
    (folder / "repeated.txt").write_text(text * 5)


def _raw_words(corpora, folder):
    (folder / "train.txt").write_text(_wikitext(corpora) * RAW_REPEATS)


def _first_release(corpora, folder):
    """taskdata 0.1.0 with its own entry points, from this repository's history."""
    with tempfile.TemporaryDirectory() as source:
        archive = f"{source}/taskdata.tar.gz"
        subprocess.run(
            ["git", "archive", "-o", archive, FIRST_RELEASE], cwd=HOME.parent, check=True
        )
        options = ["--quiet", "--no-deps", "--target", folder]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, archive], check=True)


def _gpt2(corpora, folder):
    """Fetched ahead, so that no contestant waits for the network."""
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download("openai-community/gpt2", name), folder / name)


def _web_documents(corpora, count):
    """GPT-2's tokenizer, and stretches of WikiText-2 in its ids, as long as web pages."""
    from tokenizers import Tokenizer

    tokenizer, random = Tokenizer.from_pretrained("openai-community/gpt2"), np.random.RandomState(0)
    ids = np.array(tokenizer.encode(_wikitext(corpora)).ids, "<u2")
    lengths = web_like_lengths(count, random) - 1  # Less the end of text.
    starts = random.randint(len(ids) - lengths)
    return tokenizer, [ids[at : at + length] for at, length in zip(starts, lengths, strict=True)]


def _web_text(corpora, folder):
    tokenizer, documents = _web_documents(corpora, RAW_DOCUMENTS)
    for number in range(RAW_SHARDS):
        texts = (tokenizer.decode(ids.tolist()).strip() for ids in documents[number::RAW_SHARDS])
        lines = (json.dumps({"text": text}) + "\n" for text in texts)
        (folder / f"{number}.jsonl").write_text("".join(lines))


def _web_tokens(corpora, folder):
    """The same documents in one flat file, and dealt out to many."""
    _, documents = _web_documents(corpora, WEB_DOCUMENTS)
    parts = {f"many/{n}": documents[n::MANY_CORPORA] for n in range(MANY_CORPORA)}
    for name, own in {"one": documents, **parts}.items():
        (folder / name).mkdir(parents=True)
        with open(folder / name / "train.bin", "wb") as file:
            file.writelines(ids.tobytes() + END_OF_TEXT.to_bytes(2, "little") for ids in own)


def _dealt_photos(corpora, folder):
    paths = sorted(corpora.glob("photos/*/*.jpg")) * REPEATS
    for number, path in enumerate(paths):
        for part in (folder / "one", folder / f"many/{number % MANY_CORPORA}"):
            part.mkdir(parents=True, exist_ok=True)
            (part / f"{number}.jpg").symlink_to(path)


def _served(corpora, folder):
    _link_many_times(sorted(corpora.glob("photos/*/*.jpg")), folder / "photos", SERVED_REPEATS)
    _link_many_times(sorted(corpora.glob("speech/**/*.flac")), folder / "speech", SERVED_REPEATS)
    (folder / "shards").mkdir()
    for part in (folder / "photos").iterdir():
        with tarfile.open(folder / "shards" / f"{part.name}.tar", "w", dereference=True) as shard:
            shard.add(part, part.name)


def _many_files(corpora, folder):
    """Hard links, so that they take no room."""
    for number in range(MANY_FILES // 1000):
        (part := folder / str(number)).mkdir()
        Image.new("RGB", (8, 8)).save(part / "0.jpg")
        for copy in range(1, 1000):
            os.link(part / "0.jpg", part / f"{copy}.jpg")


def _loose_files(corpora, folder):
    """Real files of each kind. Hard links, since following a symbolic one is work too."""
    photos, speech = (sorted(corpora.glob(g)) for g in ("photos/*/*.jpg", "speech/**/*.flac"))
    for kind in ("jpeg", "png", "flac", "wav", "mp3"):
        (first := folder / kind / "0").mkdir(parents=True)
        for path in photos if kind in ("jpeg", "png") else speech:
            copy = first / f"{path.stem}.{kind}"
            if kind in ("jpeg", "flac"):
                shutil.copyfile(path, copy)
            elif kind == "png":
                Image.open(path).save(copy, compress_level=1)
            else:
                soundfile.write(copy, *soundfile.read(path))
        files = sorted(first.iterdir())
        for number in range(len(files), LOOSE_FILES // {"jpeg": 1, "mp3": 25}.get(kind, 2)):
            part, place = divmod(number, len(files))
            (folder / kind / str(part)).mkdir(exist_ok=True)
            os.link(files[place], folder / kind / str(part) / files[place].name)


def _many_lines(corpora, folder):
    _speech(corpora, folder)
    root, *rows = (folder / "train.tsv").read_text().splitlines(keepends=True)
    with open(folder / "train.tsv", "w") as manifest:
        manifest.write(root)
        manifest.writelines(rows[number % len(rows)] for number in range(MANY_LINES))


def write_table(corpora, path, count=MANY_LINES):
    """The speech over and over, with its transcripts and durations to two decimals."""
    lines = (corpora / "speech-transcripts.tsv").read_text().splitlines()[1:]
    rows = []
    for name, text in (line.split("\t") for line in lines):
        seconds = round(soundfile.info(file := corpora / "speech" / name).duration, 2)
        rows.append({"audio_filepath": str(file), "duration": seconds, "text": text})
    words = Counter(word for row in rows for word in row["text"].split())
    path.with_name("words.txt").write_text("\n".join(dictionary_lines(words, None)) + "\n")
    with open(path, "w") as table:
        if path.suffix == ".csv":
            print("path,duration,text", file=table)
        lines = [
            (",".join(map(str, row.values())) if path.suffix == ".csv" else json.dumps(row)) + "\n"
            for row in rows
        ]
        table.writelines(itertools.islice(itertools.cycle(lines), count))


_WRITERS = {
    "many-jsonl": lambda corpora, folder: write_table(corpora, folder / "train.jsonl"),
    "many-csv": lambda corpora, folder: write_table(corpora, folder / "train.csv"),
    "photos": _photos,
    "large": _large_photos,
    "speech": _speech,
    "stereo-flac": partial(_recorded, rate=44_100, channels=2, extension=".flac"),
    "stereo-wav": partial(_recorded, rate=44_100, channels=2, extension=".wav"),
    "studio-wav": partial(_recorded, rate=48_000, channels=1, extension=".wav"),
    "long-speech": _long_speech,
    "captioned": _captioned,
    "text": _text,
    "paragraphs": _paragraphs,
    "raw-words": _raw_words,
    "taskdata-0.1.0": _first_release,
    "gpt2": _gpt2,
    "web-text": _web_text,
    "web-tokens": _web_tokens,
    "dealt-photos": _dealt_photos,
    "served": _served,
    "many-files": _many_files,
    "loose-files": _loose_files,
    "many-lines": _many_lines,
}
