"""A corpus in one archive gives what its folder gives, or is refused."""

import gzip
import io
import re
import subprocess
import tarfile

import pyarrow
import pyarrow.parquet
import pytest

from taskdata import DataError, Format, Reference
from taskdata.corpus import corpus
from taskdata.corpus.formats import archives, as_unpacked
from tests.corpus.fields import columns_of, texts
from tests.corpus.reading import lines_of, read, task_on
from tests.corpus.test_split_columns import lines, png, wav, write
from tests.release.layouts import binarised

RECORDINGS = {f"wav/{name}.wav": wav(16_000) for name in "abc"}
KALDI = {"data/train/wav.scp": "a wav/a.wav\nb wav/b.wav\n", "data/test/wav.scp": "c wav/c.wav\n"}


def packed(folder, contents, form="tar"):
    """As a download is, with a folder around its files."""
    return write(folder, {f"corpus/{n}": own for n, own in contents.items()}, form) / f"0.{form}"


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    return file.getvalue()


def tar_of(name, content):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        (member := tarfile.TarInfo(name)).size = len(content)
        tar.addfile(member, io.BytesIO(content))
    return file.getvalue()


def lhotse(*times):
    source = {"type": "file", "channels": [0]}
    recording = {"sampling_rate": 16_000, "duration": 1}
    return {
        "recordings.jsonl": lines(
            *({"id": n, "sources": [source | {"source": n}], **recording} for n in RECORDINGS)
        ),
        "supervisions.jsonl": lines(
            *(
                {"id": f"{n}{at}", "recording_id": n, "start": at, "duration": length, "text": n[4]}
                for n in RECORDINGS
                for at, length in times
            )
        ),
    }


class Cues(Format):
    """A recording's parts, in a file of its name."""

    extensions = (".cue",)

    def rows(self, file):
        sound = f"{file.address.rpartition('/')[2][:-4]}.wav"
        return ({"audio": Reference(sound, start_time=float(line))} for line in file.lines())


@pytest.mark.parametrize(
    ("kind", "contents", "named", "counts"),
    [
        ("audio", KALDI, "data/test/wav.scp", (2, None, 1)),
        ("audio", lhotse((0, 0.5), (0.5, 0.5)), "supervisions.jsonl", (6, None, None)),
        ("audio", {"train.tsv": "wav\na.wav\t16000\n"}, "train.tsv", (1, None, None)),
        ("audio", {"wav/a.cue": "0\n0.5\n"}, "wav/a.cue", (2, None, None)),
        ("audio", {"more.tar": tar_of("d.wav", wav(900))}, "more.tar", (4, None, None)),
        ("audio", {"a.parquet": parquet(audio=[wav(900)])}, "a.parquet", (4, None, None)),
        ("image", {"a.parquet": parquet(image=[png(9)])}, "a.parquet", (1, None, None)),
        ("text", {"a.txt": "a", "b.parquet": parquet(text=["b"])}, "b.parquet", (2, None, None)),
        ("text", {"a.txt": "a", "dict.txt": "b 2\na 1\n"}, "dict.txt", (1, None, None)),
        ("text", {"dict.txt": "a 1", **binarised("train", b"w23")}, "train.idx", (1, None, None)),
    ],
)
def test_a_list_that_would_be_ignored_is_refused_with_a_command_that_works(
    tmp_path, register_format, kind, contents, named, counts
):
    register_format("cues", Cues)
    archive = packed(tmp_path / "my data", RECORDINGS | contents)
    with pytest.raises(DataError, match=re.escape(f"{archive} holds corpus/{named},")) as refusal:
        task_on(kind, archive)
    folder, command = re.search(
        "data at (.*), after you unpack it: (.*)", str(refusal.value)
    ).groups()
    subprocess.run(command, shell=True, check=True)
    assert read(kind, folder).counts == counts


def test_a_remote_zip_is_refused_until_its_format_is_named(web):
    packed(web.folder, RECORDINGS | KALDI, "zip")
    with pytest.raises(DataError, match=r"wav\.scp, .* at 0/corpus, .* unzip 0\.zip -d 0$"):
        task_on("audio", f"{web.url}/0.zip")
    assert read("audio", f"{web.url}/0.zip", "format=archive").counts == (3, None, None)


def test_lists_in_an_archive_of_their_own_are_judged_with_the_files_in_the_others(tmp_path):
    write(tmp_path, RECORDINGS, "tar")
    write(tmp_path, {"all.csv": "path,speaker\nwav/a.wav,ann\n"}, "zip")
    assert read("audio", tmp_path).counts == (3, None, None)
    write(tmp_path, KALDI, "zip")
    with pytest.raises(DataError, match=r"0\.zip holds data/test/wav\.scp"):
        task_on("audio", tmp_path)


@pytest.mark.parametrize(
    ("lists", "named"),
    [
        (KALDI, "data/test/wav.scp"),
        ({"wav.scp": "a wav/a.wav\n", "segments": "x a 0 0.5\n"}, "wav.scp"),
        (lhotse((0, 0.5), (0.5, 0.5)), "supervisions.jsonl"),
        ({"train.json": lines({"audio_filepath": "wav/a.wav", "offset": 0.5})}, "train.json"),
    ],
)
def test_segments_and_splits_beside_an_archive_are_not_ignored(tmp_path, lists, named):
    write(write(tmp_path, RECORDINGS, "tar"), lists)
    with pytest.raises(DataError, match=re.escape(f"{tmp_path}/{named} gives segments or splits")):
        task_on("audio", tmp_path)
    assert read("audio", tmp_path, "format=archive").counts == (3, None, None)


@pytest.mark.parametrize(
    ("splits", "counts"), [(["train"], (1, None, None)), (["train", "dev", "test"], (1, 1, 1))]
)
def test_kaldis_folders_beside_an_archive_may_repeat_its_splits(tmp_path, splits, counts):
    paths = {split: f"wav/{split if splits[1:] else 'all'}/a.wav" for split in splits}
    packed(tmp_path, dict.fromkeys(paths.values(), wav(900)))
    write(tmp_path, {f"data/{split}/wav.scp": f"a {path}\n" for split, path in paths.items()})
    assert read("audio", tmp_path).counts == counts


def test_kaldis_lists_beside_archives_give_text_and_may_lead_into_them(tmp_path):
    for split, names in (("train", "ab"), ("test", "c")):
        files = {f"wav/{name}.wav": wav(16_000) for name in names}
        (write(tmp_path, files, "tar") / "0.tar").rename(tmp_path / f"{split}.tar")
        listed = "".join(f"{name} ../../{split}.tar/wav/{name}.wav\n" for name in names)
        said = "".join(f"{name} {name}\n" for name in names)
        write(tmp_path, {f"data/{split}/wav.scp": listed, f"data/{split}/text": said})
    assert read("audio", tmp_path).counts == (2, None, 1)
    assert texts(columns_of("audio", tmp_path)) == [*"ab"]
    write(tmp_path / "data/train", {"segments": "x a 0 0.5\ny a 0.5 1\nz b 0 0.5\n"})
    assert read("audio", tmp_path, "format=kaldi").counts == (3, None, 1)


@pytest.mark.parametrize("form", ["tar", "zip"])
@pytest.mark.parametrize(
    "lists",
    [
        lhotse((0, 1)),
        {"wav.scp": "c wav/c.wav\na wav/a.wav\nb wav/b.wav\n", "text": "a a\nb b\nc c\n"},
    ],
    ids=["lhotse", "kaldi"],
)
def test_lists_of_all_the_whole_recordings_give_their_text(tmp_path, lists, form):
    assert texts(columns_of("audio", packed(tmp_path, RECORDINGS | lists, form))) == [*"abc"]


def test_manifests_that_give_what_the_archive_gives_are_not_refused(web):
    manifests = {"train.tsv": "wav\nb.wav\t16000\na.wav\t16000\n", "valid.tsv": "wav\nc.wav\t16000"}
    archive = packed(web.folder, RECORDINGS | manifests)
    for data in (archive, f"{web.url}/0.tar"):
        assert read("audio", data).counts == (2, 1, None)


@pytest.mark.parametrize("form", ["loose", "tar"])
@pytest.mark.parametrize(("name", "ids"), [("eval_sentences10.tsv", "xyz"), ("train.tsv", "abc")])
def test_a_table_of_sentences_is_no_manifest(tmp_path, name, ids, form):
    table = "{}\tAs in LibriTTS.\n{}\tYes.\n{}\tNo, 2\n".format(*ids)
    recordings = {f"train-clean-100/{path}": own for path, own in RECORDINGS.items()}
    write(tmp_path, recordings | {name: table}, form)
    assert read("audio", tmp_path).counts == (3, None, None)


def test_numbered_folders_of_downloads_are_never_classes(tmp_path):
    contents = {}
    for number in ("00000", "00001"):
        contents[f"{number}/{number}0.png"], contents[f"{number}_stats.json"] = png(9), "{}"
        contents[f"{number}.parquet"] = parquet(url=["a"])
    with pytest.raises(DataError, match=r"holds corpus/00000\.parquet"):
        task_on("image", packed(tmp_path, contents))


def test_no_other_file_hides_a_list_of_held_out_files(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_MOST_LISTS", 3)
    notes = {f"notes/{n}.txt": "" for n in range(5)}
    images = {f"{name}.png": png(9) for name in ("a", "b", "c", "val")}
    archive = packed(tmp_path, notes | images | {"lists/val.txt": "a.png\n"})
    assert read("image", archive).counts == (3, 1, None)


def test_a_member_without_an_extension_is_judged_by_its_header(tmp_path):
    archive = packed(tmp_path, {"LICENSE": "none", "a.png": png(9), "b": png(9)})
    dataset = task_on("image", archive).dataset("train")
    assert [dataset.address(n) for n in range(len(dataset))] == [
        f"{archive}/corpus/{name}" for name in ("a.png", "b")
    ]


def test_text_is_read_once_and_a_named_dictionary_outweighs_the_archives(tmp_path):
    contents = {"a.txt": "a b", "a.txt.gz": gzip.compress(b"a b"), "dict.txt": "a 1\n"}
    (tmp_path / "own.txt").write_text("b 1\n")
    task = task_on("text", packed(tmp_path, contents), f"dictionary={tmp_path}/own.txt")
    assert lines_of(task) == ["<unk> b"]


def test_a_manifest_is_not_looked_for_in_an_archive(tmp_path):
    with pytest.raises(DataError, match=r"0\.tar\. If it is in that archive, unpack it"):
        task_on("audio", packed(tmp_path, RECORDINGS | {"a.txt": "wav/a.wav"}), "manifest=a.txt")


def test_webdatasets_shards_are_never_looked_at_again_and_other_archives_once(
    tmp_path, monkeypatch
):
    looks, look = [], corpus.as_unpacked
    monkeypatch.setattr(
        corpus, "as_unpacked", lambda *own, **keys: looks.append(1) or look(*own, **keys)
    )
    shard = {"0.wav": wav(900), "0.json": "{}", "0.txt": "a", "0.cls": "1"}
    assert read("audio", write(tmp_path / "shards", shard, "tar")).counts == (1, None, None)
    assert not looks
    archive = packed(tmp_path / "one", RECORDINGS | {"info.json": "{}"})
    assert read("audio", archive).counts == read("audio", archive).counts == (3, None, None)
    assert len(looks) == 1


@pytest.mark.parametrize("form", ["tar", "zip"])
def test_a_table_of_labels_and_splits_costs_no_further_pass(web, monkeypatch, form):
    passes, read_members = [], archives.read_members
    for module in (archives, as_unpacked):
        monkeypatch.setattr(
            module, "read_members", lambda *own: passes.append(1) or read_members(*own)
        )
    table = "filename,label,split\na.wav,cat,train\nb.wav,dog,train\nc.wav,cat,test\n"
    packed(web.folder, RECORDINGS | {"meta.csv": table}, form)
    found = read("audio", f"{web.url}/0.{form}")
    assert (found.counts, found.classes, len(passes)) == ((2, None, 1), ["cat", "dog"], 1)
