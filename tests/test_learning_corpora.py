"""The script that lays out the recipe's corpora, on small archives in their publishers' layouts."""

import gzip
import hashlib
import io
import struct
import zipfile

import numpy as np
import pytest
from PIL import Image

from examples.learning import corpora as script
from tests.release.layouts import Site, gz, tar, wav, zipped
from tests.support.commands import ROOT
from tests.support.loading import make_task

PICTURES = np.random.RandomState(0).randint(0, 256, (7, 28, 28), np.uint8)
CLOTHES = [9, 0, 9, 9, 0, 0, 0]
BANKING = {split: f'text,category\n"Lost,\nmy {split} card",card\n' for split in ("train", "test")}
# A speaker's first chapter is the first by name, and comes last in the archive.
UTTERANCES = ["533-9-0000", "533-10-0001", "533-10-0000", "367-5-0000"]


def published():
    recordings = "set-26eb9aa/recordings/{0,7}_{theo,george}_{0,4,5,10}.wav"
    speech = {"LibriSpeech/README.TXT": "Read me"}
    for name in UTTERANCES:
        speaker, chapter, _ = name.split("-")
        folder = f"LibriSpeech/test-other/{speaker}/{chapter}"
        table = f"{folder}/{speaker}-{chapter}.trans.txt"
        speech[f"{folder}/{name}.flac"] = wav(name)
        speech[table] = speech.get(table, "") + f"{name} WE SAY {name}\n"
    strays = {"set-26eb9aa/README.md ../0_theo_1.wav set-26eb9aa/recordings/../0_theo_2.wav": "no"}
    texts = {f"wikitext-2/wiki.{s}.tokens": f" = {s} = \n" for s in ("train", "valid", "test")}
    files = {
        "free-spoken-digit-dataset.zip": zipped(recordings, strays),
        "t10k-images-idx3-ubyte.gz": gz(struct.pack(">4I", 2051, 7, 28, 28) + PICTURES.tobytes()),
        "t10k-labels-idx1-ubyte.gz": gz(struct.pack(">2I", 2049, 7) + bytes(CLOTHES)),
        "wikitext-2-v1.zip": zipped(texts),
        "test-other.tar.gz": gz(tar(speech)),
    }
    files |= {f"banking77-{split}.csv": text for split, text in BANKING.items()}
    return Site("audio", ROOT, "").files([files])


@pytest.fixture
def hosts(web, monkeypatch):
    """One server on loopback stands for all the publishers."""
    downloads = {}
    for name, content in published().items():
        (path := web.folder / name).write_bytes(content)
        real = script.DOWNLOADS[name]
        sha256 = hashlib.sha256(b"".join(real.content(path))).hexdigest()
        downloads[name] = real._replace(url=f"{web.url}/{name}", sha256=sha256)
    monkeypatch.setattr(script, "DOWNLOADS", downloads)
    monkeypatch.setattr(script, "PICTURES_IN_TRAIN", 2)
    monkeypatch.setattr(script, "UTTERANCES_PER_SPEAKER", 2)
    return web


@pytest.fixture
def out(tmp_path):
    return tmp_path / "corpora"


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def pictures_in(path):
    with zipfile.ZipFile(path) as archive:
        read = (Image.open(io.BytesIO(archive.read(name))) for name in archive.namelist())
        return {name: one.tobytes() for name, one in zip(archive.namelist(), read, strict=True)}


def refusal(out, capsys):
    with pytest.raises(SystemExit, match="2"):
        script.main([str(out)])
    return capsys.readouterr().err


def test_the_corpora_are_laid_out_as_the_recipe_reads_them(hosts, out):
    script.main([str(out)])
    assert names_in(out / "digits") == sorted(
        f"{'test' if n < 5 else 'train'}/{digit}/{digit}_{speaker}_{n}.wav"
        for digit in (0, 7)
        for speaker in ("theo", "george")
        for n in (0, 4, 5, 10)
    )
    pictures = pictures_in(out / "fashion/fashion-mnist-10k.zip")
    places = [f"train/{name}" for name in ("ankle-boot", "t-shirt", "ankle-boot")]
    places += ["test/ankle-boot", "train/t-shirt", "test/t-shirt", "test/t-shirt"]
    assert pictures == {f"{own}/{n:05d}.png": PICTURES[n].tobytes() for n, own in enumerate(places)}
    taken = ["367/367-5-0000", "533/533-10-0000", "533/533-10-0001"]
    assert names_in(out / "speech") == [f"{name}.flac" for name in taken]
    assert (out / "speech/533/533-10-0001.flac").read_bytes() == wav("533-10-0001")
    rows = (out / "speech-transcripts.tsv").read_text().splitlines()
    assert rows == ["path\ttext", *(f"{name}.flac\tWE SAY {name[4:]}" for name in taken)]
    texts = {name: (out / "text" / name).read_text() for name in names_in(out / "text")}
    wiki = {f"wikitext-2/{split}.txt": f" = {split} = \n" for split in ("valid", "test")}
    assert texts == wiki | {f"banking77/{split}.csv": text for split, text in BANKING.items()}
    assert len(hosts.requests) == len(script.DOWNLOADS)
    task = make_task("audio_pretraining", f"task.data={out}/digits")
    assert (len(task.dataset("train")), task.dataset("train").classes) == (8, ["0", "7"])


def test_files_that_are_there_are_neither_fetched_nor_replaced(hosts, out):
    (out / "speech").mkdir(parents=True)
    (out / "speech/mine.flac").write_text("mine")
    script.main([str(out), f"--downloads={hosts.folder}"])
    assert (names_in(out / "speech"), hosts.requests) == (["mine.flac"], [])
    assert all((out / part).exists() for part in script.PARTS)


@pytest.mark.parametrize("fault", [404, "truncate", "truncate quietly", "reset"])
def test_a_failed_download_leaves_nothing_and_is_made_up_for(hosts, out, capsys, fault):
    hosts.fault = lambda request: fault if "t10k-images" in request.path else None
    message = refusal(out, capsys)
    assert f"{hosts.url}/t10k-images" in message
    assert f"save it as {out}/downloads/t10k-images-idx3-ubyte.gz" in message
    assert [part for part in script.PARTS if not (out / part).exists()] == ["fashion"]
    assert [*out.rglob(".draft*"), *out.rglob("t10k*")] == []
    hosts.fault = lambda request: None
    hosts.forget()
    script.main([str(out)])
    assert (len(hosts.requests), (out / "fashion").is_dir()) == (2, True)


def test_other_content_is_refused(hosts, out, capsys):
    (hosts.folder / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(15)))
    (out / "downloads").mkdir(parents=True)
    (out / "downloads/free-spoken-digit-dataset.zip").write_text("<html>Sign in</html>")
    digits, fashion = refusal(out, capsys).splitlines()
    assert "free-spoken-digit-dataset.zip fails its checksum. Delete it" in digits
    assert "t10k-labels-idx1-ubyte.gz sent fails its checksum" in fashion
    assert not (out / "digits").exists()


@pytest.mark.slow
def test_the_checksums_are_those_of_the_corpora_that_were_measured(test_data, tmp_path):
    measured, pictures = test_data / "corpora", {}
    with zipfile.ZipFile(tmp_path / "free-spoken-digit-dataset.zip", "w") as archive:
        for path in measured.glob("digits/*/*/*.wav"):
            archive.write(path, f"set/recordings/{path.name}")
    for name, pixels in pictures_in(measured / "fashion/fashion-mnist-10k.zip").items():
        _, kind, file = name.split("/")
        pictures[file] = pixels, bytes([script.CLOTHES.index(kind)])
    images, labels = map(b"".join, zip(*(pictures[own] for own in sorted(pictures)), strict=True))
    files = {
        "t10k-images-idx3-ubyte.gz": struct.pack(">4I", 2051, 10_000, 28, 28) + images,
        "t10k-labels-idx1-ubyte.gz": struct.pack(">2I", 2049, 10_000) + labels,
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(gzip.compress(content, 0))
    for split in BANKING:
        (tmp_path / f"banking77-{split}.csv").symlink_to(measured / f"text/banking77/{split}.csv")
    intact = [script.is_intact(path, script.DOWNLOADS[path.name]) for path in tmp_path.iterdir()]
    assert intact == [True] * 5
