"""Lays out the learning recipe's five corpora from their publishers' downloads, of about 360 MB.

    python examples/learning/corpora.py CORPORA [--downloads FOLDER]

Each download is checked against a SHA-256 and kept. One that is already in the downloads' folder is
not fetched again, so you can also put it there by hand. Nothing in CORPORA is ever replaced.

This script has never been run against the publishers' hosts, so an address may have moved.

The figures in docs/reference/learning.md were measured on the same digits, pictures and Banking77.
Two corpora, which have no labels in the recipe, differ:

  speech      This takes the first ten utterances of each speaker in LibriSpeech's test-other. The
              figures had 188 utterances: ten of each of ten such speakers, and 88 from the 6 GB
              train-clean-100. speech-transcripts.tsv, for wav2vec2.py, differs likewise.
  wikitext-2  This takes the author's archive. The figures had the copy of its validation and test
              text in pytorch/examples, which has not been compared with it.

Each corpus keeps its own licence. docs/reference/learning.md names the authors and licences.
"""

import argparse
import gzip
import hashlib
import http.client
import io
import re
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

#: Paths below CORPORA, each with its content. No path is taken from an archive as it stands.
Files = Iterator[tuple[str, bytes]]

DIGITS_IN_TEST, PICTURES_IN_TRAIN, UTTERANCES_PER_SPEAKER = 5, 800, 10
CLOTHES = (
    *("t-shirt", "trouser", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "ankle-boot"),
)
RECORDING = re.compile(r"[^/]+/recordings/((\d)_[a-z]+_(\d+)\.wav)")
UTTERANCE = re.compile(r"LibriSpeech/test-other/(\d+)/\d+/([\d-]+)\.flac")


class Refusal(Exception):
    """Something that the user must put right."""


def as_stored(path: Path, open_file: Callable = open) -> Iterator[bytes]:
    with open_file(path, "rb") as file:
        yield from iter(lambda: file.read(1 << 20), b"")


def gunzipped(path: Path) -> Iterator[bytes]:
    return as_stored(path, gzip.open)


def recordings_in(path: Path) -> Iterator[bytes]:
    return (content for _, content in digits(path))


class Download(NamedTuple):
    url: str
    sha256: str
    #: What the checksum is of. GitHub and mirrors may compress the same files in other ways.
    content: Callable[[Path], Iterator[bytes]] = as_stored


FASHION = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
BANKING = "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data"
DOWNLOADS = {
    "free-spoken-digit-dataset.zip": Download(
        "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/"
        "26eb9aaf76e81b692f806f9140c2d2777410d7a1.zip",
        "ddb17656a0bca4c5ddace082be188ca630516dc2ef1110afe3c4e9cc71173de4",
        recordings_in,
    ),
    "t10k-images-idx3-ubyte.gz": Download(
        f"{FASHION}/t10k-images-idx3-ubyte.gz",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        gunzipped,
    ),
    "t10k-labels-idx1-ubyte.gz": Download(
        f"{FASHION}/t10k-labels-idx1-ubyte.gz",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        gunzipped,
    ),
    "banking77-train.csv": Download(
        f"{BANKING}/train.csv", "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b"
    ),
    "banking77-test.csv": Download(
        f"{BANKING}/test.csv", "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d"
    ),
    "wikitext-2-v1.zip": Download(
        "https://wikitext.smerity.com/wikitext-2-v1.zip",
        "92675f1d63015c1c8b51f1656a52d5bdbc33aafa60cc47a218a66e7ee817488c",
    ),
    "test-other.tar.gz": Download(
        "https://www.openslr.org/resources/12/test-other.tar.gz",
        "d09c181bba5cf717b3dee7d4d592af11a3ee3a09e08ae025c5506f6ebe961c29",
    ),
}


def digits(path: Path) -> Files:
    """The publisher's split: each speaker's first recordings of each digit are the test set."""
    with zipfile.ZipFile(path) as archive:
        for match in filter(None, map(RECORDING.fullmatch, sorted(archive.namelist()))):
            name, digit, number = match.groups()
            split = "test" if int(number) < DIGITS_IN_TEST else "train"
            yield f"digits/{split}/{digit}/{name}", archive.read(match[0])


def fashion(images: Path, labels: Path) -> Files:
    """The official test set, divided anew: the first pictures of each class are for training."""
    pictures = np.frombuffer(gzip.decompress(images.read_bytes()), np.uint8, offset=16)
    numbers, seen, members = gzip.decompress(labels.read_bytes())[8:], Counter(), {}
    for index, (pixels, label) in enumerate(
        zip(pictures.reshape(-1, 28, 28), numbers, strict=True)
    ):
        seen[label] += 1
        split = "train" if seen[label] <= PICTURES_IN_TRAIN else "test"
        Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
        members[f"{split}/{CLOTHES[label]}/{index:05d}.png"] = png.getvalue()
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name in sorted(members):
            archive.writestr(zipfile.ZipInfo(name), members[name])
    yield "fashion/fashion-mnist-10k.zip", packed.getvalue()


def banking77(train: Path, test: Path) -> Files:
    yield "text/banking77/train.csv", train.read_bytes()
    yield "text/banking77/test.csv", test.read_bytes()


def wikitext(path: Path) -> Files:
    with zipfile.ZipFile(path) as archive:
        for split in ("valid", "test"):
            yield f"text/wikitext-2/{split}.txt", archive.read(f"wikitext-2/wiki.{split}.tokens")


def chosen_utterances(archive: tarfile.TarFile) -> dict[str, str]:
    """The path below speech/ of each member that is taken."""
    chosen, seen = {}, Counter()
    for match in filter(None, map(UTTERANCE.fullmatch, sorted(archive.getnames()))):
        speaker, utterance = match.groups()
        seen[speaker] += 1
        if seen[speaker] <= UTTERANCES_PER_SPEAKER:
            chosen[match[0]] = f"{speaker}/{utterance}.flac"
    return chosen


def speech(path: Path) -> Files:
    with tarfile.open(path) as archive:
        chosen = chosen_utterances(archive)
        for member in archive:  # In the archive's order, since gzip cannot seek back.
            if member.name in chosen:
                yield f"speech/{chosen[member.name]}", archive.extractfile(member).read()


def transcripts(path: Path) -> Files:
    with tarfile.open(path) as archive:
        chosen = chosen_utterances(archive).values()
        tables = (archive.extractfile(own) for own in archive if own.name.endswith(".trans.txt"))
        said = dict(line.decode().strip().split(" ", 1) for table in tables for line in table)
    rows = (f"{name}\t{said[Path(name).stem]}\n" for name in chosen)
    yield "speech-transcripts.tsv", "".join(["path\ttext\n", *rows]).encode()


#: What makes each part of CORPORA, and from which downloads.
PARTS = {
    "digits": (digits, "free-spoken-digit-dataset.zip"),
    "fashion": (fashion, "t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
    "text/banking77": (banking77, "banking77-train.csv", "banking77-test.csv"),
    "text/wikitext-2": (wikitext, "wikitext-2-v1.zip"),
    "speech": (speech, "test-other.tar.gz"),
    "speech-transcripts.tsv": (transcripts, "test-other.tar.gz"),
}


def is_intact(path: Path, download: Download) -> bool:
    digest = hashlib.sha256()
    try:
        for piece in download.content(path):
            digest.update(piece)
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error):
        return False
    return digest.hexdigest() == download.sha256


def fetched(path: Path) -> Path:
    download = DOWNLOADS[path.name]
    if path.exists():
        if not is_intact(path, download):
            raise Refusal(f"{path} fails its checksum. Delete it, and it is fetched again.")
        return path
    by_hand = f"Try again, or find the file elsewhere and save it as {path}."
    # Some hosts turn away urllib's own name.
    request = urllib.request.Request(download.url, headers={"User-Agent": "taskdata"})
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        try:
            with (
                urllib.request.urlopen(request, timeout=60) as answer,
                open(draft, "wb") as file,
                tqdm.wrapattr(file, "write", answer.length, desc=path.name, disable=None) as shown,
            ):
                shutil.copyfileobj(answer, shown)
        except (OSError, http.client.HTTPException) as error:
            raise Refusal(f"{download.url} could not be fetched: {error}. {by_hand}") from error
        if not is_intact(draft, download):
            raise Refusal(f"What {download.url} sent fails its checksum. {by_hand}")
        return draft.rename(path)


def lay_out(corpora: Path, part: str, downloads: Path) -> None:
    """A part appears whole or not at all, so that one which exists needs no further look."""
    make, *names = PARTS[part]
    for folder in (downloads, (corpora / part).parent):
        folder.mkdir(parents=True, exist_ok=True)
    sources = [fetched(downloads / name) for name in names]
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=corpora) as draft:
        for name, content in make(*sources):
            Path(draft, name).parent.mkdir(parents=True, exist_ok=True)
            Path(draft, name).write_bytes(content)
        Path(draft, part).rename(corpora / part)


def main(arguments: list[str] | None = None) -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("corpora", type=Path, help="gets digits, fashion, speech and text")
    parser.add_argument("--downloads", type=Path, metavar="FOLDER", help="or CORPORA/downloads")
    options = parser.parse_args(arguments)
    failures = []
    for part in PARTS:
        if (path := options.corpora / part).exists():
            print(f"{path} is already there.")
            continue
        try:
            lay_out(options.corpora, part, options.downloads or options.corpora / "downloads")
            print(f"{path} is ready.")
        except (OSError, Refusal) as error:  # One host's outage need not hold up the others.
            failures.append(f"error: {error}\n")
    if failures:
        parser.exit(2, "".join(dict.fromkeys(failures)))


if __name__ == "__main__":
    main()
