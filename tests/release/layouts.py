"""A small corpus in each layout that is read, with the keys that read it.

Samples are lossless and written byte by byte, so no library's version changes them. In names, keys
and lists, `.X` stands for the modality's extension, `$ROOT` for the corpus's folder, and `$URL` for
the same folder on a web server. In names, braces are expanded as in a shell, and `·` is a space.
"""

import bz2
import gzip
import hashlib
import io
import json
import lzma
import struct
import tarfile
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pyarrow
import pyarrow.parquet

from tests.corpus import miniature
from tests.corpus.known_corpora import CORPORA
from tests.corpus.miniature import expand, lines

EXTENSIONS = {"image": ".png", "audio": ".wav", "plugin": ".row", "text": ".txt"}
FILES = "image audio plugin"
ALL = f"{FILES} text"
PROSE = "These words describe the corpus.\n"
WORDS = [f"w{n}" for n in range(24)]


class Site(NamedTuple):
    """Where a corpus is being written, and of what modality."""

    kind: str
    root: Path
    url: str

    def fill(self, text):
        text = text.replace(".X", EXTENSIONS.get(self.kind, ""))
        return text.replace("$ROOT", str(self.root)).replace("$URL", self.url)

    def content(self, name, given=None):
        """With nothing given, it is a sample of the kind that its name's extension says."""
        given = given(self) if callable(given) else given
        if given is None:
            return _SAMPLES[name.rpartition(".")[2].lower()](name)
        return self.fill(given).encode() if isinstance(given, str) else given

    def files(self, groups):
        """A group is the names of samples, or a dict from names to their content."""
        return {
            name: self.content(name, given)
            for group in groups
            for names, given in ({group: None} if isinstance(group, str) else group).items()
            for name in (own.replace("·", " ") for own in expand(self.fill(names)))
        }


@dataclass(frozen=True)
class Layout:
    #: A key of `EXTENSIONS`, "multimodal" or "generic".
    kind: str
    groups: tuple
    keys: dict
    #: False where the last bits of its floats depend on the CPU.
    is_exact: bool = True
    #: Whether its web server has a page of links for each folder.
    is_listed: bool = True

    @property
    def is_served(self):
        return "$URL" in json.dumps(self.keys)

    def write(self, site):
        for name, content in site.files(self.groups).items():
            path = site.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(content) if isinstance(content, Path) else path.write_bytes(content)


class KnownCorpus(Layout):
    def write(self, site):
        """Its JPEG and FLAC files hold PNG and WAV, since content decides a file's format."""

        def writer(encode):
            def write(path, *size, seed, **options):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(encode(str(seed)))
                return path

            return write

        with mock.patch.multiple(miniature, write_image=writer(png), write_audio=writer(wav)):
            self.groups[0].write(site.root, with_archives=True)


LAYOUTS = {}


def add(name, kinds, *groups, data="corpus", is_exact=True, is_listed=True, **keys):
    for kind in kinds.split():
        assert f"{kind}-{name}" not in LAYOUTS
        given = keys if data is None else {"data": data, **keys}
        LAYOUTS[f"{kind}-{name}"] = Layout(kind, groups, given, is_exact, is_listed)


# Samples


def noise(name, count):
    return hashlib.shake_128(name.encode()).digest(count)


def png(name):
    width, height = (10 + byte % 12 for byte in noise(f"size of {name}", 2))
    rows = b"".join(b"\0" + noise(f"{name} {row}", 3 * width) for row in range(height))
    stored = struct.pack("<BHH", 1, len(rows), len(rows) ^ 0xFFFF) + rows
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),
        b"IDAT\x78\x01" + stored + struct.pack(">I", zlib.adler32(rows)),
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(own) - 4) + own + struct.pack(">I", zlib.crc32(own)) for own in chunks
    )


def frames(name):
    return 800 + 3 * noise(f"size of {Path(name).name}", 1)[0]


def wav(name, rate=16_000, channels=1):
    sound, width = noise(name, 2 * channels * frames(name)), 2 * channels
    header = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, channels, rate, rate * width, width, 16)
    body = b"WAVE" + header + b"data" + struct.pack("<I", len(sound)) + sound
    return b"RIFF" + struct.pack("<I", len(body)) + body


def row(name):
    """The plugin's format: a mark, a count, and that many bytes."""
    count = 3 + noise(f"size of {name}", 1)[0] % 6
    return b"ROW" + bytes([count]) + noise(name, count)


def sentences(name, count=3):
    drawn = (noise(f"{name} {line}", 9) for line in range(count))
    return [" ".join(WORDS[n % len(WORDS)] for n in own[1 : 3 + own[0] % 7]) for own in drawn]


def text(name, count=3):
    return "".join(f"{line}\n" for line in sentences(name, count)).encode()


_SAMPLES = {"png": png, "wav": wav, "row": row, "txt": text}


def sample(name):
    return lambda site: site.content(site.fill(name))


# Containers and lists


def tar(*groups):
    def pack(site):
        file = io.BytesIO()
        with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for group in groups:  # One at a time, so that a name may come twice.
                for name, content in site.files([group]).items():
                    member = tarfile.TarInfo(name)
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
        return file.getvalue()

    return pack


def zipped(*groups, method=zipfile.ZIP_STORED):
    def pack(site):
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in site.files(groups).items():
                archive.writestr(zipfile.ZipInfo(name), content, method)
        return file.getvalue()

    return pack


def gz(content):
    return lambda site: gzip.compress(site.content("", content), mtime=0)


def encoded(content, encoding):
    return lambda site: site.content("", content).decode().encode(encoding)


def parquet(columns, classes=None):
    def pack(site):
        features = {"label": {"names": classes.split(), "_type": "ClassLabel"}} if classes else {}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        cells = {name: own(site) if callable(own) else own for name, own in columns.items()}
        file = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.table(cells, metadata=metadata), file, 3)
        return file.getvalue()

    return pack


def cells(names, has_paths=True):
    def column(site):
        files = site.files([names]).items()
        return [{"bytes": own, "path": name} if has_paths else own for name, own in files]

    return column


def web_dataset(keys, first_label=0):
    stems = enumerate(expand(keys), first_label)
    return tar(*({f"{k}.X": None, f"{k}.cls": str(n % 3), f"{k}.json": "{}"} for n, k in stems))


def labelled(names, form="{} {label}"):
    """A line for each name, whose first folder is its `label`, with `number` for that."""
    found = [(name, name.split("/")[0]) for name in expand(names)]
    classes = sorted({label for _, label in found})
    return "".join(
        form.format(name, label=label, number=classes.index(label), stem=name[:-2]) + "\n"
        for name, label in found[::-1]
    )


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def exclude_list(*entries):
    return json_lines([{"format": "taskdata-exclude", "version": 1}, *entries])


# Folders

FLAT = "corpus/{a,b,c,d,e,f,g}.X"
CLASSES = "corpus/{cat,dog,eel}/{1,2,3}.X"
SPLITS = "corpus/train/{cat,dog}/{1,2,3}.X corpus/{val,test}/{cat,dog}/{4,5}.X"
PARTS = "corpus/{train-clean-100,train-other-500,dev-clean,dev-other,test-clean}/{19,103}/{1,2}.X"
VEHICLES = "corpus/{bus,car,train}/{1,2}.X"
THREE = "{one,two,three}/{cat,dog}/{1,2}.X"

add("flat", ALL, FLAT)
add("absolute_path", "image text", FLAT, data="$ROOT/corpus/")
add("file_url", "audio text", SPLITS, data="file://$ROOT/corpus")
add("named_classes", ALL, CLASSES)
add("numbered_classes", FILES, "corpus/{0,1,2,3,4,5,6,7,8,9,10}/a.X")
add("numbered_classes_with_gaps", "image", "corpus/{1,2,10}/{a,b}.X")
add("nested_classes", FILES, "corpus/{cat,dog}/{young,old}/{1,2}.X")
add("classes_around_wrappers", "image", "corpus/{cat,dog}/images/{1,2}.X")
add("classes_by_initial", "image", "corpus/{a/abbey,a/alley,c/church/indoor}/{1,2}.X")
add("classes_beside_a_loose_file", "image audio", CLASSES, "corpus/cover.X")
add("classes_with_split_words", "image", "corpus/{bullet_train,disc,test_tube}/{1,2}.X")
add("classes_spelt_otherwise", "image", "corpus/{train/{cat,dog},val/{Cat,DOG}}/{1,2}.X")
add("class_that_training_lacks", "image", "corpus/{train/{cat,dog},val/{dog,eel}}/{1,2}.X")
add("splits_in_classes", FILES, "corpus/{cat,dog}/{train,val}/{1,2}.X")
add("split_folders", ALL, SPLITS)
add("flat_split_folders", ALL, "corpus/{Training,VALIDATION,eval}/{a,b,c,d}.X")
add("splits_in_file_names", ALL, "corpus/{train,val,test}_{1,2,3,4}.X")
add("rest_beside_held_out", ALL, "corpus/{cat,dog,val/cat,val/dog}/{1,2}.X")
add("held_out_files_beside_classes", "image", CLASSES, "corpus/val_{1,2,3}.X")
add("loose_files_beside_held_out", "image text", FLAT, "corpus/val/{1,2}.X")
add("wrappers", ALL, "corpus/v1/data/{train,valid}/{cat,dog}/{1,2}.X")
add("splits_in_train", "image text", "corpus/train/{train,val}/{cat,dog}/{1,2}.X")
add("splits_in_each_language", "audio text", "corpus/{de,en}/{train,dev}/{1,2}.X")
add("extra_beside_splits", "image text", SPLITS, "corpus/extra/cat/{6,7}.X")
add("copies_beside_splits", "image", "corpus/{all,cut/train,cut/val}/{1,2}.X", train_subset="train")
add("folds", "image", "corpus/fold{1,2}/{train,val}/{1,2}.X")
add("folds_joined", "image", "corpus/fold{1,2}/{train,val}/{1,2}.X", train_subset="train")
add("parts", ALL, PARTS)
add("one_part", "audio text", PARTS, train_subset="train-other-500", valid_subset="dev-clean")
add("subsets", ALL, PARTS, train_subset="train-other-500,train-clean-100", valid_subset="dev")
add("subset_by_a_word", "audio", PARTS, train_subset="clean", valid_subset="test")
add("subset_by_path", "image text", SPLITS, train_subset="train/dog")
add("subsets_of_any_name", ALL, "corpus/{a,b,c}/{1,2,3}.X", train_subset="a,c", valid_subset="b")
add("subsets_for_all_tasks", "audio text", PARTS, **{"dataset.train_subset": "train-other-500"})
add("everything", ALL, SPLITS, train_subset=".")
add("two_readings", "image text", VEHICLES)
add("two_readings_as_classes", FILES, VEHICLES, train_subset=".")
add("two_readings_as_a_split", "image", VEHICLES, train_subset="train")
add("held_out_folder_as_data", "audio text", PARTS, data="corpus/test-clean")
add("train_folder_as_data", "image", SPLITS, data="corpus/train")
add("list", ALL, THREE, data=["two", "one"])
add("list_of_splits", ALL, SPLITS, data=["corpus/val", "corpus/train"])
add("list_with_subsets", "image text", THREE, data=["one", "two", "three"], valid_subset="two")
add("list_of_corpora", "audio text", SPLITS, "more/{train,dev}/eel/{1,2}.X", data="more:corpus")
add("list_preloaded", "image", THREE, data=["two", "one"], preload=True)
add("colons", ALL, THREE, data="one:three:two")
add("colon_in_a_name", "image", "a:b/{1,2,3,4}.X", data="a:b")
add("glob_of_files", ALL, CLASSES, data="corpus/*/[12].X")
add("glob_of_folders", ALL, PARTS, data="corpus/*-clean*")
add("glob_at_any_depth", "image text", SPLITS, data="corpus/**/*.X")
add("braces", "image text", THREE, data="{one,three}")
add("valid_fraction", ALL, CLASSES, valid_fraction=0.3)
add("valid_fraction_of_parts", "audio text", "corpus/train-{a,b}/{1,2,3,4}.X", valid_fraction=0.3)
add("valid_fraction_of_a_list", "image text", THREE, data=["one", "two"], valid_fraction=0.3)
add("valid_fraction_beside_valid", "image", SPLITS, valid_fraction=0.3)
add(
    "litter",
    ALL,
    CLASSES,
    "corpus/{.hidden,__MACOSX,cat/@eaDir}/1.X corpus/cat/._1.X",
    {"corpus/README.md corpus/dog/notes.xml": PROSE},
)
add("odd_names", ALL, "corpus/{café,Zoo,a·b}/{10,9,é·1}.X")
add("upper_case_extensions", "image", "corpus/{a,b}.PNG corpus/{c,d}.png")
add("no_extensions", ALL, FLAT, {f"corpus/bare{n}": sample(f"{n}.X") for n in range(2)})
add("symlinks", ALL, CLASSES, THREE, {"corpus/fox": Path("../one/cat")})
add("missing", "image text", FLAT, data="elsewhere")

_EXCLUDED = exclude_list(
    {"split": "train", "name": "cat/2.X"}, {"split": "valid", "name": "dog/4.X", "id": 0}
)
add("exclude", FILES, SPLITS, {"out.jsonl": _EXCLUDED}, exclude="out.jsonl")
add(
    "exclude_with_valid_fraction",
    "image",
    CLASSES,
    {"out.jsonl": exclude_list({"name": "cat/2.X"}, {"name": "eel/1.X"})},
    exclude="out.jsonl",
    valid_fraction=0.3,
)
add("broken_file", "image audio", CLASSES, {"corpus/dog/0.X": "junk"})
add("skipped_file", FILES, CLASSES, {"corpus/dog/0.X": "junk"}, **{"dataset.on_error": "skip"})
add("preload", ALL, SPLITS, preload=True)
add("echo", ALL, SPLITS, echo=2)
add("block_sampler", "image audio", CLASSES, sampler={"_name": "block", "shard_size": 2})

# Lists of paths

_TRAIN, _VALID = "{cat,dog,eel}/{1,2}.X", "{cat,dog,eel}/3.X"
_CSV = "path,label\n" + labelled(_TRAIN, "{},{label}")
_WITH_SPLITS = (
    "path,label,split\n"
    + labelled(_TRAIN, "{},{label},train")
    + labelled(_VALID, "{},{label},validation")
)


def add_manifest(name, kinds, file, content, **keys):
    add(f"manifest_{name}", kinds, CLASSES, {file: content}, manifest=file, **keys)


add_manifest("of_paths", FILES, "list.txt", labelled(_TRAIN, "{}"))
add_manifest("with_names", FILES, "list.txt", labelled(_TRAIN))
add_manifest("with_numbers", FILES, "list.txt", labelled(_TRAIN, "{} 1{number}"))
add_manifest("with_tabs", "image", "list.tsv", labelled(_TRAIN, "{}\t{label} of ours"))
add_manifest("with_semicolons", "image", "list.txt", labelled(_TRAIN, "{};{number}"))
add_manifest("with_quotes", "image", "list.csv", labelled(_TRAIN, '"{}","{label}"'))
add_manifest("with_a_title", "image audio", "list.txt", "Our files\n\n" + labelled(_TRAIN))
add_manifest("without_extensions", "image audio", "list.txt", labelled(_TRAIN, "{stem} {number}"))
add_manifest("with_dots", "image", "list.txt", labelled(_TRAIN, "./{} {number}"))
add_manifest("with_absolute_paths", "image", "list.txt", labelled(_TRAIN, "$ROOT/corpus/{}"))
add_manifest("with_backslashes", "image", "list.txt", labelled(_TRAIN).replace("/", "\\"))
add_manifest("with_a_row_twice", "image", "list.txt", labelled(_TRAIN) + "cat/1.X cat\n")
add_manifest("with_sentences", "audio", "list.tsv", lines(_TRAIN, "{}\t{sentence}"))
add_manifest("csv", FILES, "list.csv", _CSV)
add_manifest("csv_with_a_title", "image", "list.csv", "Exported from our shelf\n" + _CSV)
add_manifest("csv_joined", "image", "list.csv", _CSV + "\ufeffpath,label\ncat/3.X,cat\n")
add_manifest("csv_with_bars", "image", "list.csv", _CSV.replace(",", "|"))
add_manifest("csv_with_semicolons", "image", "list.csv", _CSV.replace(",", ";"))
add_manifest("tsv", "image audio", "list.tsv", _CSV.replace(",", "\t").replace("path", "file_name"))
add_manifest("utf16", "image", "list.csv", encoded("\ufeff" + _CSV, "utf-16-le"))
add_manifest("utf32", "image", "list.csv", encoded("\ufeff" + _CSV, "utf-32-be"))
add_manifest("crlf", "image", "list.csv", "\ufeff" + _CSV.replace("\n", "\r\n"))
add_manifest("gzip", FILES, "list.csv.gz", gz(_CSV))
add_manifest("jsonl", FILES, "list.jsonl", labelled(_TRAIN, '{{"path": "{}", "label": "{label}"}}'))
add_manifest(
    "with_chosen_columns",
    FILES,
    "list.csv",
    "id,where,kind,label\n" + labelled(_TRAIN, "7,{},{label},x"),
    column="where",
    label_column="kind",
)
add_manifest("with_a_split_column", FILES, "list.csv", _WITH_SPLITS)
add_manifest("with_a_split_column_whole", "image", "list.csv", _WITH_SPLITS, train_subset=".")
add_manifest("with_valid_fraction", FILES, "list.csv", _CSV, valid_fraction=0.3)
add_manifest("with_spellings", "image", "list.csv", _CSV + "cat/3.X,Cat.\n")
add_manifest("with_exact_labels", "image", "list.csv", _CSV + "cat/3.X,Cat\n", exact_labels=True)
add_manifest(
    "with_whole_durations",
    "audio",
    "list.jsonl",
    json_lines(
        {"audio_filepath": name, "duration": frames(name[:-2] + ".wav") / 16_000, "text": "a b"}
        for name in expand(_TRAIN)
    ),
)
_LISTS = {"corpus/meta/train.txt": labelled(_TRAIN), "corpus/meta/val.txt": labelled(_VALID)}
add("manifest_for_each_split", FILES, CLASSES, _LISTS, manifest="meta/{split}.txt")
add(
    "manifests_as_subsets",
    "image",
    CLASSES,
    {"a.txt": labelled("{cat,dog}/1.X"), "b.txt": labelled("eel/{1,2}.X"), "c.txt": "cat/3.X cat"},
    manifest="{split}.txt",
    train_subset="b,a",
    valid_subset="c",
)
add(
    "manifests_of_numbers_beside_names",
    "image",
    CLASSES,
    {"train.txt": labelled(_TRAIN), "val.txt": labelled(_VALID, "{} {number}")},
    manifest="{split}.txt",
)

# Lists that lie beside the files

_METADATA = "file_name,label\n" + lines("{a,b,c}.X", "{},yes") + lines("{d,e,f,g}.X", "{},no")
add("metadata_csv", FILES, FLAT, {"corpus/metadata.csv": _METADATA})
add(
    "metadata_with_a_chosen_column",
    "image",
    FLAT,
    {"corpus/metadata.csv": _METADATA.replace("label", "answer")},
    label_column="answer",
)
add(
    "metadata_jsonl_in_each_split",
    "image audio",
    "corpus/{train,validation}/{a,b,c,d}.X",
    {
        "corpus/{train,validation}/metadata.jsonl": lines(
            "{d,c,b,a}.X", '{{"file_name": "{}", "label": {n}}}'
        )
    },
)
add(
    "labels_of_a_flat_held_out_folder",
    FILES,
    "corpus/train/{cat,dog}/{1,2}.X corpus/val/{a,b,c}.X",
    {"corpus/val_labels.txt": "a.X dog\nb.X cat\nc.X dog\n"},
)
add("held_out_by_a_list", FILES, CLASSES, {"corpus/validation_list.txt": lines(_VALID)})
add(
    "splits_by_lists",
    "image audio",
    CLASSES,
    {"corpus/train.txt": lines("{cat,dog}/{1,2}"), "corpus/test.json": '["cat\\/3.X", "eel/3.X"]'},
)
add("splits_by_a_table", FILES, CLASSES, {"corpus/index.csv": _WITH_SPLITS})
add(
    "splits_by_json_lines",
    "image",
    CLASSES,
    {"corpus/index.jsonl": lines(_VALID, '{{"file": "{}", "split": "dev"}}')},
)

# Archives

_IN_CLASSES = "{dog,cat}/{2,1,3}.X"
_IN_SPLITS = "{train,val}/{dog,cat}/{1,2}.X"
_SHARDS = {f"corpus/shard-00{n}.tar": web_dataset(f"{n}{{a,b,c}}", n) for n in range(3)}

for _name, _pack in (("tar", tar), ("zip", zipped)):
    _one = f"one.{_name}"
    add(f"{_name}_flat", ALL, {_one: _pack("{c,a,b,d}.X")}, data=_one)
    add(f"{_name}_with_classes", FILES, {_one: _pack(_IN_CLASSES)}, data=_one)
    add(f"{_name}_with_splits", ALL, {_one: _pack(_IN_SPLITS)}, data=_one)
    add(f"{_name}_with_a_wrapper", "image text", {_one: _pack(f"set/{_IN_SPLITS}")}, data=_one)
    add(
        f"{_name}_for_each_split",
        ALL,
        {f"corpus/train.{_name}": _pack(_IN_CLASSES), f"corpus/val.{_name}": _pack("dog/{4,5}.X")},
    )
    add(
        f"{_name}_with_valid_fraction",
        "image text",
        {_one: _pack(f"set/{_IN_CLASSES}")},
        data=_one,
        valid_fraction=0.3,
    )
    add(
        f"{_name}_with_a_manifest",
        FILES,
        {f"corpus/{_one}": _pack("{cat,dog,eel}/{1,2,3}.X"), "list.csv": _WITH_SPLITS},
        manifest="list.csv",
    )
add("zip_deflated", ALL, {"corpus/a.zip": zipped(_IN_SPLITS, method=zipfile.ZIP_DEFLATED)})
add("zip_with_litter", "image", {"corpus/a.zip": zipped(_IN_CLASSES, "__MACOSX/cat/._1.X")})
add(
    "zip_with_a_list_inside",
    "image audio",
    {"corpus/a.zip": zipped(_IN_CLASSES, {"val_list.txt": "cat/1.X\ndog/3.X\n"})},
)
add(
    "zip_beside_a_list",
    "image",
    {"corpus/a.zip": zipped(_IN_CLASSES), "corpus/val.txt": "cat/1.X\ndog/3.X\n"},
)
add(
    "zip_with_subsets",
    "image text",
    {"corpus/all.zip": zipped("{a,b,c}/{1,2,3}.X")},
    train_subset="c,a",
    valid_subset="b",
)
add("zip_whole", "image text", {"corpus/a.zip": zipped(_IN_SPLITS)}, train_subset=".")
add(
    "zip_with_exclude",
    "image audio",
    {"corpus/a.zip": zipped(SPLITS.replace("corpus/", "")), "out.jsonl": _EXCLUDED},
    exclude="out.jsonl",
)
add("zip_preloaded", "image", {"corpus/a.zip": zipped(_IN_SPLITS)}, preload=True)
add("tar_with_dots", "image", {"corpus/a.tar": tar(f"./{_IN_SPLITS}")})
add("tar_named_train_with_splits", "image text", {"corpus/train.tar": tar(_IN_SPLITS)})
add("tar_for_each_class", FILES, {f"corpus/{c}.tar": tar(f"{c}_{{1,2}}.X") for c in ("ox", "cat")})
add("tars_in_class_folders", "image", {f"corpus/{c}/0.tar": tar(f"{c}{{1,2}}.X") for c in "ab"})
add("tar_with_a_name_twice", "image", {"corpus/a.tar": tar("{a,b}.X", {"a.X": sample("c.X")})})
add("tar_gz", "image text", {"one.tar.gz": gz(tar(_IN_CLASSES))}, data="one.tar.gz")
add("tar_gz_beside_its_files", ALL, SPLITS, {"corpus/all.tar.gz": gz(tar(SPLITS))})
add("tar_gz_beside_its_tar", "image", {"corpus/a.tar": tar(FLAT), "corpus/a.tar.gz": gz(tar(FLAT))})
add("zip_beside_its_files", "image text", SPLITS, {"corpus/all.zip": zipped(SPLITS)})
add("web_dataset", FILES, _SHARDS)
add("web_dataset_by_a_range", FILES, _SHARDS, data="corpus/shard-{001..002}.tar")
add("web_dataset_by_a_glob", "image", _SHARDS, data="corpus/*.tar")
add("web_dataset_by_a_list", "image", _SHARDS, data=[*_SHARDS][::-1])
add("web_dataset_by_colons", "audio", _SHARDS, data=":".join(_SHARDS))
add("web_dataset_with_valid_fraction", "image", _SHARDS, valid_fraction=0.3)
add("web_dataset_in_blocks", "image", _SHARDS, sampler={"_name": "block", "shard_size": 3})
add(
    "web_dataset_with_splits",
    ALL,
    {
        f"corpus/{s}.tar": web_dataset(f"{s[0]}{s[-1]}{{a,b,c}}")
        for s in expand("{train,val}-{0,1}")
    },
)
add(
    "web_dataset_with_several_labels",
    "image",
    {
        "corpus/0.tar": tar(
            "{a,b,c,d}.X", {"{a,b,c,d}.in.cls {a,c}.out.cls": "1", "{b,d}.out.cls": "0"}
        )
    },
    label_column="out.cls",
)
add(
    "web_dataset_with_two_files_for_a_key",
    "image",
    {"corpus/0.tar": tar("{a,b}.{left,right}.X", {"a.cls": "cat", "b.cls": "dog"})},
)

# Parquet

_TABLE = {"file": cells("{a,b,c,d,e,f,g}.X"), "label": [2, 0, 1, 0, 2, 1, 1]}
_HUB = {
    "corpus/data/train-00000-of-00002.parquet": parquet(_TABLE, "ox cat dog"),
    "corpus/data/train-00001-of-00002.parquet": parquet(
        {"file": cells("{h,i}.X"), "label": [1, 0]}, "ox cat dog"
    ),
    "corpus/data/validation-00000-of-00001.parquet": parquet(
        {"file": cells("{j,k,l,m}.X"), "label": [1, 0, 0, 1]}, "dog ox"
    ),
    "corpus/README.md": PROSE,
}
_SIDES = ["train", "test", "train", "validation", "train", "validation", "train"]
_BARE = {"file": cells("{a,b,c,d,e,f,g}.X", has_paths=False)}

add("parquet", FILES, {"one.parquet": parquet(_TABLE)}, data="one.parquet")
add("parquet_from_the_hub", FILES, _HUB)
add("parquet_by_a_glob", "image", _HUB, data="corpus/data/train-*.parquet")
add("parquet_of_bare_bytes", "image audio", {"corpus/a.parquet": parquet(_BARE)})
add("parquet_with_names", "image", {"corpus/a.parquet": parquet(_BARE | {"label": [*"bacabca"]})})
add("parquet_with_a_split_column", FILES, {"corpus/a.parquet": parquet(_TABLE | {"split": _SIDES})})
add(
    "parquet_with_chosen_columns",
    FILES,
    {
        "corpus/a.parquet": parquet(
            _TABLE | {"other": cells("{1,2,3,4,5,6,7}.X"), "k": [*"xyxyxxy"]}
        )
    },
    column="other",
    label_column="k",
)
add("parquet_in_class_folders", "image", {"corpus/{cat,dog}/a.parquet": parquet(_BARE)})
add("parquet_with_valid_fraction", FILES, {"corpus/a.parquet": parquet(_TABLE)}, valid_fraction=0.3)
add("parquet_bare_with_fraction", "image", {"corpus/a.parquet": parquet(_BARE)}, valid_fraction=0.3)
add(
    "parquet_with_a_manifest",
    "image",
    {"corpus/data/a.parquet": parquet(_TABLE), "list.txt": "g.X 1\na.X 0\nc.X 1\nb.X 0\n"},
    manifest="list.txt",
)
add(
    "parquet_with_exclude",
    "image",
    _HUB,
    {"out.jsonl": exclude_list({"name": "b.X"})},
    exclude="out.jsonl",
)
add(
    "files_archives_and_parquet",
    FILES,
    "corpus/{cat,dog}/{8,9}.X",
    {
        "corpus/a.zip": zipped(_IN_CLASSES),
        "corpus/b.tar": tar("eel/{4,5}.X"),
        "corpus/c.parquet": parquet(_TABLE, "ox cat dog"),
    },
)

# Images

add("larger_crops", "image", SPLITS, input_size=48, min_crop_scale=0.6, flip_prob=0.2)
add("masks", "image audio", SPLITS, precompute_mask_config={})

# Audio

_CLIPS, _HELD = "{s2,s1}/{a,b,c}.wav", "s3/{d,e,f,g}.wav"
_SOUNDS = f"sounds/{_CLIPS} sounds/{_HELD}"


def fairseq_rows(names, form="{}\t{frames}"):
    return "".join(form.format(name, frames=frames(name)) + "\n" for name in expand(names))


def fairseq_manifests(root, form="{}\t{frames}"):
    splits = {"train": _CLIPS, "valid": _HELD}.items()
    return {f"corpus/{s}.tsv": f"{root}\n{fairseq_rows(names, form)}" for s, names in splits}


def zip_slices(root, archive):
    """The rows for the members of `zipped(_CLIPS)`."""

    def manifest(site):
        members = zipfile.ZipFile(io.BytesIO(zipped(_CLIPS)(site))).infolist()
        return f"{root}\n" + "".join(
            f"{archive}:{own.header_offset + 30 + len(own.filename)}:{own.file_size}"
            f"\t{frames(own.filename)}\n"
            for own in members
        )

    return manifest


def add_fairseq(name, *groups, **keys):
    add(f"fairseq_{name}", "audio", _SOUNDS, *groups, **keys)


_MANIFESTS = fairseq_manifests("$ROOT/sounds")
add_fairseq("manifests", _MANIFESTS)
add_fairseq("one_manifest", _MANIFESTS, data="corpus/train.tsv")
add_fairseq("list_of_manifests", _MANIFESTS, data=["corpus/valid.tsv", "corpus/train.tsv"])
add_fairseq("root_from_the_manifest", fairseq_manifests("../sounds"))
add_fairseq("root_from_the_working_folder", fairseq_manifests("sounds"))
add_fairseq("blank_root", fairseq_manifests("", "sounds/{}\t{frames}"))
add_fairseq("absolute_rows", fairseq_manifests("/", "$ROOT/sounds/{}\t{frames}"))
add_fairseq("moved", fairseq_manifests("/old/place"), root="sounds")
add_fairseq("moved_absolute_rows", fairseq_manifests("/old", "/old/{}\t{frames}"), root="sounds")
add_fairseq("header", fairseq_manifests("../sounds\npath\tframes"))
add_fairseq("title", fairseq_manifests("Our recordings\n../sounds"))
add_fairseq("spaces", fairseq_manifests("../sounds", "{}  {frames}"))
add_fairseq("spreadsheet", fairseq_manifests('"../sounds";\r', '"{}";{frames}.0\r'))
add_fairseq("gzip", {f"{name}.gz": gz(own) for name, own in _MANIFESTS.items()})
add_fairseq("utf16", {n: encoded("\ufeff" + own, "utf-16-le") for n, own in _MANIFESTS.items()})
add_fairseq(
    "label_files",
    _MANIFESTS,
    {"corpus/{train,valid}.{ltr,wrd,km}": "A B |\n" * 6, "corpus/dict.ltr.txt": "A 1\nB 1\n"},
)
add_fairseq(
    "subsets",
    {f"corpus/{s}.tsv": "../sounds\n" + fairseq_rows(f"{s}/{{a,b,c}}.wav") for s in ("s1", "s2")},
    {"corpus/dev_other.tsv": _MANIFESTS["corpus/valid.tsv"]},
    train_subset="s2,s1",
    valid_subset="dev_other",
)
add_fairseq("valid_fraction", _MANIFESTS, data="corpus/train.tsv", valid_fraction=0.3)
add_fairseq("preload", _MANIFESTS, preload=True)
add_fairseq(
    "exclude", _MANIFESTS, {"out.jsonl": exclude_list({"name": "s1/b.wav"})}, exclude="out.jsonl"
)
add_fairseq("manifest_and_folder", _MANIFESTS, data=["corpus/train.tsv", "sounds/s3"])
add_fairseq(
    "missing_file",
    {"corpus/train.tsv": "../sounds\n" + fairseq_rows(f"s1/gone.wav {_CLIPS}")},
    **{"dataset.on_error": "skip"},
)
add(
    "fairseq_manifest_beside_its_files",
    "audio",
    f"corpus/{_CLIPS} corpus/{_HELD}",
    fairseq_manifests("."),
)
add(
    "fairseq_valid_manifest_alone",
    "audio",
    f"corpus/{_CLIPS} corpus/{_HELD}",
    {"corpus/valid.tsv": ".\n" + fairseq_rows(_HELD)},
)
add(
    "fairseq_zip_slices",
    "audio",
    {"corpus/all.zip": zipped(_CLIPS), "corpus/train.tsv": zip_slices(".", "all.zip")},
)
_RATES = {"a": 8_000, "b": 16_000, "c": 22_050, "d": 44_100, "e": 8_000}
_AT_RATES = {f"sounds/{name}.wav": wav(f"{name}.wav", rate) for name, rate in _RATES.items()}
add(
    "fairseq_other_rates",
    "audio",
    _AT_RATES,
    {"corpus/train.tsv": "../sounds\n" + fairseq_rows("{a,b,c,d,e}.wav")},
    is_exact=False,
)
add("other_rates", "audio", _AT_RATES, data="sounds", is_exact=False)
add("stereo", "audio", {f"corpus/{n}.wav": wav(n, channels=2) for n in "abcd"}, is_exact=False)
add("normalised", "audio", SPLITS, normalize=True, is_exact=False)
add("cropped_and_filtered", "audio", SPLITS, min_sample_size=900, max_sample_size=1200)
add("padded", "audio", SPLITS, enable_padding=True)
add("unpadded", "audio", SPLITS, enable_padding=False)
add("max_tokens", "audio", SPLITS, max_tokens=3200, batch_size=None)

# Raw text

_TEXTS = {"corpus/train.txt": text("train", 12), "corpus/valid.txt": text("valid", 5)}
_DOCUMENTS = {"corpus/train.txt": b"\n".join(text(f"part {n}", 1 + n % 3) for n in range(8))}
_RECORDS = [
    {"text": line, "topic": ("news", "law", "art")[n % 3], "split": _SIDES[n]}
    for n, line in enumerate(sentences("records", 7))
]
_DICTIONARY = "".join(f"{word} {100 - n}\n" for n, word in enumerate(WORDS[::-1]))


def records(*columns):
    return [{name: record[name] for name in columns} for record in _RECORDS]


def table(*columns, delimiter=","):
    rows = [columns, *(record.values() for record in records(*columns))]
    return "".join(delimiter.join(own) + "\n" for own in rows)


def text_parquet(*columns):
    return parquet({name: [record[name] for record in _RECORDS] for name in columns})


def add_text(name, file, content, **keys):
    add(name, "text", {f"corpus/{file}": content}, **keys)


add("one_file", "text", _TEXTS, data="corpus/train.txt")
add("file_for_each_split", "text", _TEXTS)
add("list_of_files", "text", _TEXTS, data=["corpus/valid.txt", "corpus/train.txt"])
add("one_file_of_any_extension", "text", {"a.dat": text("a", 6)}, data="a.dat")
add("doubtful_extensions", "text", {f"corpus/a.{e}": text(e) for e in ("md", "rst", "raw", "text")})
add("languages", "text", {f"corpus/{s}.en": text(s, 5) for s in ("train", "valid")})
add("splits_as_extensions", "text", {f"corpus/wiki.{s}": text(s, 5) for s in ("train", "valid")})
add("notes_beside", "text", _TEXTS, {"corpus/{README,LICENSE}.txt": PROSE, "corpus/a.json": "{}"})
add_text("utf16", "a.txt", encoded(b"\xef\xbb\xbf" + text("a", 6), "utf-16-be"))
add_text("line_ends", "a.txt", "\ufeffa b\r\n  c é \r\n\r\nd\re f a\nb")
add_text("control_tokens", "a.txt", "a </s> b\n<pad> c\n<mask> <unk>\n<s> a\n")
add(
    "compressed",
    "text",
    {
        "corpus/a.txt.gz": gz(text("a")),
        "corpus/b.txt.bz2": bz2.compress(text("b")),
        "corpus/c.txt.xz": lzma.compress(text("c")),
        "corpus/d.jsonl.zst": pyarrow.compress(
            json_lines(records("text")).encode(), "zstd", asbytes=True
        ),
    },
)
add("compressed_beside_plain", "text", _TEXTS, {"corpus/train.txt.gz": gz(text("train", 12))})
for _mode in ("none", "complete", "complete_doc", "eos"):
    _keys = {"sample_break_mode": _mode, "tokens_per_sample": 16}
    add(f"break_{_mode}", "text", _TEXTS, _DOCUMENTS, **_keys)
    add(f"break_{_mode}_with_valid_fraction", "text", _DOCUMENTS, valid_fraction=0.3, **_keys)
    add_text(
        f"break_{_mode}_in_records",
        "a.jsonl",
        json_lines({"text": text(str(n), 2).decode() if n != 2 else None} for n in range(7)),
        **_keys,
    )
add_text(
    "one_line_with_valid_fraction",
    "a.txt",
    text("a", 20).replace(b"\n", b" "),
    valid_fraction=0.3,
    sample_break_mode="none",
    tokens_per_sample=16,
)
for _method in ("truncate", "random_crop"):
    add(_method, "text", _TEXTS, shorten_method=_method, tokens_per_sample=5)
add("bert_masks", "text", _TEXTS, skip_masking=False, mask_prob=0.4)
add("masks", "text", _TEXTS, precompute_mask_config={}, **{"model._name": "data2vec_multi"})
add(
    "exclude",
    "text",
    _TEXTS,
    {"out.jsonl": exclude_list({"split": "train", "id": 3}, {"split": "valid", "id": 0})},
    exclude="out.jsonl",
)
add("max_tokens", "text", _TEXTS, max_tokens=24, batch_size=None)

# Text in tables

_TOPICS = {"label_column": "topic"}
add_text("jsonl", "a.jsonl", json_lines(records("text", "topic")))
add_text("json_of_lines", "a.json", json_lines(records("text")))
add_text("jsonl_with_labels", "a.ndjson", json_lines(records("text", "topic")), **_TOPICS)
add_text("jsonl_with_a_split_column", "a.jsonl", json_lines(_RECORDS), **_TOPICS)
add_text("csv", "a.csv", table("topic", "text"))
add_text("csv_with_labels", "a.csv", table("topic", "text"), **_TOPICS)
add_text("csv_labels_and_fraction", "a.csv", table("topic", "text"), valid_fraction=0.3, **_TOPICS)
add_text("csv_with_a_split_column", "a.csv", table("split", "text"))
add_text("csv_with_a_split_column_whole", "a.csv", table("split", "text"), train_subset=".")
add_text("csv_with_a_title", "a.csv", "Our sentences\n" + table("topic", "text", delimiter=";"))
add_text("csv_with_bars", "a.csv", table("topic", "text", delimiter="|"))
add_text("csv_with_quotes", "a.csv", 'n,text\n1,"a, b"\n2,"c\nd"\nn,text\n3,"e ""f"""\n4,g "h\n')
add_text("csv_gzip", "a.csv.gz", gz(table("topic", "text")), **_TOPICS)
add_text("csv_utf16", "a.csv", encoded("\ufeff" + table("topic", "text"), "utf-16-le"))
add_text(
    "csv_without_a_header",
    "a.csv",
    table("topic", "text").partition("\n")[2],
    text_column="2",
    label_column="1",
)
add_text(
    "tsv_with_a_chosen_column",
    "a.tsv",
    table("text", "topic", delimiter="\t").replace("text", "sentence"),
    text_column="sentence",
    **_TOPICS,
)
add(
    "labels_across_splits",
    "text",
    {"corpus/train.csv": table("text", "topic"), "corpus/dev.csv": "text,topic\nw1,Law\nw2,sea\n"},
    **_TOPICS,
)
add(
    "labels_from_several_sources",
    "text",
    {"a.csv": table("text", "topic"), "b.parquet": text_parquet("text", "topic")},
    data=["b.parquet", "a.csv"],
    **_TOPICS,
)
add_text("parquet", "a.parquet", text_parquet("text", "topic"))
add_text("parquet_with_labels", "a.parquet", text_parquet("text", "topic"), **_TOPICS)
add_text("parquet_with_a_split_column", "a.parquet", text_parquet(*_RECORDS[0]), **_TOPICS)
add(
    "parquet_with_label_names",
    "text",
    {
        f"corpus/data/{split}-00000-of-00001.parquet": parquet(
            {"sentence": sentences(split, 5), "label": [1, 0, 0, 1, 1]}, classes
        )
        for split, classes in (("train", "pos neg"), ("validation", "neg pos"))
    },
    label_column="label",
)
add_text(
    "tables_in_a_zip",
    "a.zip",
    zipped({"train.csv": table("text", "topic"), "dev.jsonl.gz": gz(json_lines(_RECORDS[:3]))}),
    **_TOPICS,
)
add(
    "every_form_in_one_folder",
    "text",
    "corpus/z.txt",
    {
        "corpus/a.parquet": text_parquet("text"),
        "corpus/b.tar": tar("{1,2}.txt"),
        "corpus/c.jsonl": json_lines(records("text")[:2]),
    },
)

# Dictionaries, tokenizers and binarised text

_PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "w", *(f"##{n}" for n in range(10))]
_TOKENIZER = json.dumps(
    {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {piece: n for n, piece in enumerate(_PIECES)},
        },
    }
)


def binarised(stem, content, code=8, letter="H"):
    """fairseq's `mmap` format, for `_DICTIONARY`. `code` and `letter` name the type of a token."""
    rows = [
        [4 + WORDS[::-1].index(word) for word in line.split()] + [2]
        for line in content.decode().splitlines()
    ]
    packed = [struct.pack(f"<{len(own)}{letter}", *own) for own in rows]
    starts = [sum(map(len, packed[:n])) for n in range(len(rows))]
    header = struct.pack("<9sQBQ", b"MMIDIDX", 1, code, len(rows))
    places = struct.pack(f"<{len(rows)}i{len(rows)}q", *map(len, rows), *starts)
    return {f"{stem}.bin": b"".join(packed), f"{stem}.idx": header + places}


def data_bin(folder):
    return {
        f"{folder}/dict.txt": _DICTIONARY,
        **binarised(f"{folder}/train", text(f"{folder} train", 9)),
        **binarised(f"{folder}/valid", text(f"{folder} valid", 4)),
    }


add("own_dictionary", "text", _TEXTS, {"corpus/dict.txt": _DICTIONARY})
add("chosen_dictionary", "text", _TEXTS, {"d.txt": "word,count\nw3,9\nw1,4\n"}, dictionary="d.txt")
add("dictionary_in_a_folder", "text", _TEXTS, {"run/dict.txt": _DICTIONARY}, dictionary="run")
add(
    "dictionary_with_a_title",
    "text",
    _TEXTS,
    {"corpus/dict.txt": "Our words, by count\nword\tcount\nw3\t9\nw1\t4\n"},
)
add(
    "whole_words_from_a_dictionary",
    "text",
    {"corpus/train.txt": "un@@ do it\nre@@ do un@@ it it\n" * 4},
    {"corpus/dict.txt": "un@@ 4\nre@@ 3\ndo 2\nit 1\n"},
    mask_whole_words=True,
    skip_masking=False,
    mask_prob=0.4,
)
add("max_words", "text", _TEXTS, max_words=7)
add("tokenizer", "text", _TEXTS, {"pieces.json": _TOKENIZER}, tokenizer="pieces.json")
add(
    "tokenizer_and_whole_words",
    "text",
    _TEXTS,
    {"pieces/tokenizer.json": _TOKENIZER},
    tokenizer="pieces",
    mask_whole_words=True,
    skip_masking=False,
)
add("binarised", "text", data_bin("corpus"))
add("binarised_index_as_data", "text", data_bin("corpus"), data="corpus/train.idx")
add("binarised_int32", "text", data_bin("corpus"), binarised("corpus/train", text("a", 7), 4, "i"))
add(
    "binarised_numbered",
    "text",
    data_bin("corpus"),
    *(binarised(f"corpus/train{n}", text(str(n), 1)) for n in range(1, 11)),
)
add("binarised_shards", "text", *map(data_bin, "abc"), data="b:a:c")
add(
    "binarised_subsets",
    "text",
    data_bin("corpus"),
    binarised("corpus/books", text("books")),
    train_subset="books,train",
)
add(
    "binarised_beside_its_text",
    "text",
    data_bin("a"),
    {"a/train.txt": text("a train", 9)},
    data="a",
)
add("binarised_and_raw", "text", data_bin("a"), _TEXTS, data=["a", "corpus"])
add("binarised_with_labels", "text", data_bin("corpus"), **_TOPICS)
add("binarised_preloaded", "text", data_bin("corpus"), preload=True)
for _mode in ("none", "complete", "complete_doc"):
    _groups = {"corpus/dict.txt": _DICTIONARY}, binarised("corpus/train", *_DOCUMENTS.values())
    _keys = {"sample_break_mode": _mode, "tokens_per_sample": 16, "valid_fraction": 0.3}
    add(f"binarised_break_{_mode}", "text", *_groups, **_keys)

# Over HTTP

_WEB = "$URL/corpus"
add("http_folders", ALL, SPLITS, data=_WEB)
add("http_signed_folder", "image text", SPLITS, data=f"{_WEB}?token=secret")
add("http_glob", "image", _SHARDS, data=f"{_WEB}/*.tar")
add("http_range_of_shards", FILES, _SHARDS, data=_WEB + "/shard-{000..002}.tar")
add("http_zip", "image text", {"corpus/a.zip": zipped(_IN_SPLITS)}, data=f"{_WEB}/a.zip")
add("http_parquet", "image", _HUB, data=_WEB)
add("http_manifests", "image", CLASSES, _LISTS, data=_WEB, manifest="meta/{split}.txt")
add("http_beside_a_folder", "image text", THREE, data="$URL/one:./two")
add("http_binarised", "text", data_bin("corpus"), data=_WEB)
add("http_disk_cache", "audio", SPLITS, data=_WEB, storage={"disk_cache": {"dir": "$ROOT/kept"}})
add(
    "http_signed_rows",
    "image audio",
    CLASSES,
    {"list.txt": labelled(_TRAIN, _WEB + "/{}?signature=s{number} {label}")},
    data="$URL",
    manifest="list.txt",
)
add_fairseq("http", fairseq_manifests("../sounds"), data=_WEB)
add_fairseq("http_root", fairseq_manifests("/old/place"), root="$URL/sounds")
add_fairseq("http_signed_root", fairseq_manifests("$URL/sounds?token=secret"), data=_WEB)
add_fairseq(
    "http_signed_rows", fairseq_manifests("/", "$URL/sounds/{}?s={frames}\t{frames}"), data=_WEB
)
add(
    "fairseq_http_signed_zip_slices",
    "audio",
    {"all.zip": zipped(_CLIPS), "corpus/train.tsv": zip_slices("/", "$URL/all.zip?token=secret")},
    data=_WEB,
)
add("http_signed_beside_a_folder", "image", THREE, data="$URL/one?token=a:/b:./two")
add("http_unlisted_text", "text", _TEXTS, data=_WEB, is_listed=False)
add("http_unlisted_binarised", "text", data_bin("corpus"), data=_WEB, is_listed=False)
add("http_unlisted_range", "image", _SHARDS, data=_WEB + "/shard-{000..002}.tar", is_listed=False)
add(
    "http_unlisted_manifests",
    "image",
    CLASSES,
    _LISTS,
    data=_WEB,
    manifest="meta/{split}.txt",
    is_listed=False,
)
add_fairseq("http_unlisted", fairseq_manifests("../sounds"), data=_WEB, is_listed=False)
add(
    "http_shards_in_blocks",
    "image",
    _SHARDS,
    data=_WEB,
    sampler={"_name": "block", "shard_size": 3},
    storage={"disk_cache": {"dir": "$ROOT/kept"}},
)
add("http_parquet_cached", "image", _HUB, data=_WEB, storage={"disk_cache": {"dir": "$ROOT/kept"}})

# Several corpora in one task

_THREE_KINDS = (
    "speech/{train,dev}/{s1,s2}/{1,2}.wav photos/{train,val}/{cat,dog}/{1,2,3}.png",
    _TEXTS,
)
_SUBTASKS = {
    "audio": {"data": "speech", "normalize": False},
    "image": {"data": "photos", "input_size": 32},
    "text": {"data": "corpus", "tokens_per_sample": 16},
}


def add_multimodal(name, *groups, **keys):
    add(name, "multimodal", *_THREE_KINDS, *groups, data=None, **_SUBTASKS | keys)


add_multimodal("folders")
add_multimodal("ratios", audio_ratio=2, text_ratio=0.5, **{"optimization.update_freq": [2]})
add_multimodal("weights", mix={"weights": {"audio": 1, "image": 2, "text": 1}})
add_multimodal(
    "second_text",
    {"more.txt": "other words\nand w1 too\n"},
    extra={"more": {"_name": "masked_lm", "data": "more.txt", "sample_break_mode": "eos"}},
)
add_multimodal(
    "packed",
    _SOUNDS,
    {"lists/train.tsv": _MANIFESTS["corpus/train.tsv"]},
    {f"shards/{n}.tar": tar(f"{n}{{a,b,c}}.png") for n in range(2)},
    data_bin("bin"),
    audio=_SUBTASKS["audio"] | {"data": "lists"},
    image=_SUBTASKS["image"] | {"data": "shards/*.tar", "valid_fraction": 0.3},
    text=_SUBTASKS["text"] | {"data": "bin"},
)
for _kind, _own in _SUBTASKS.items():
    add(_kind, "generic", *_THREE_KINDS, data=None, dataset={"_name": _kind, **_own})

# Much-used corpora, as they unpack

_KINDS = {miniature.AUDIO: "audio", miniature.IMAGE: "image", miniature.TEXT: "text"}
for _name, _corpus in CORPORA.items():
    _kind, _data = _KINDS[_corpus.task], _corpus.data[0]
    _keys = dict(key.split("=") for key in _corpus.keys.split())
    _keys["data"] = _data[1:-1].split(",") if _data.startswith("[") else _data
    LAYOUTS[f"{_kind}-known_{_name}"] = KnownCorpus(_kind, (_corpus,), _keys)
    if _corpus.plain:
        _keys = {"data": _corpus.plain}
        LAYOUTS[f"{_kind}-known_{_name}_without_keys"] = KnownCorpus(_kind, (_corpus,), _keys)
