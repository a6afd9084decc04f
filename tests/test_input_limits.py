"""Input past each limit in docs/reference/limits.md, in one process with 2 GB of address space."""

import gzip
import io
import json
import os
import struct
import sys
import tarfile
import zipfile

import numpy as np
import pyarrow.parquet
import pytest
import soundfile
from PIL import Image

from taskdata import TaskdataError, load_config
from taskdata.config import sources
from taskdata.config.nodes import MAX_INTERPOLATIONS
from taskdata.corpus.formats import archive_members as members
from taskdata.corpus.formats.columnar.parquet import MAX_ROW_GROUP_BYTES
from taskdata.corpus.listing import MAX_SHARDS
from taskdata.corpus.quoting import MAX_RECORD_CHARACTERS
from taskdata.modalities.audio import waveforms as audio
from taskdata.modalities.image.dataset import MAX_BATCH_VALUES
from taskdata.modalities.image.decoding import MAX_PIXELS
from taskdata.planning.samplers.image_size import MAX_SIDE
from taskdata.system.compression import MAX_EXPANSION
from taskdata.system.text import MAX_LINE_CHARACTERS, MAX_MANIFEST_LINE_CHARACTERS
from tests.support.commands import ROOT, Job
from tests.support.loading import one_epoch
from tests.support.sounds import encoded, replaced, with_flac_length

READ_EACH = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))  # Work without end fails, and does not hang.
import taskdata
from taskdata.modalities.audio import decoding as audio
from taskdata.modalities.image import decoding as image

def loader(task, key="data", *more):
    def load(path):
        cfg = taskdata.load_config(None, [f"task._name={task}", f"task.{key}={path}", *more])
        taskdata.setup_task(cfg).load_dataset("train")
    return load

READERS = {
    "audio": [audio.probe, audio.decode],
    "image": [image.probe, image.decode],
    "text": [loader("masked_lm")],
    "files": [loader("audio_pretraining")],
    "manifest": [loader("audio_pretraining", "manifest", "task.data=.")],
    "config": [taskdata.load_config],
}
for kind, path in zip(sys.argv[1::2], sys.argv[2::2]):
    errors = []
    for read in READERS[kind]:
        try:
            read(path)
            errors.append("no error")
        except taskdata.TaskdataError as error:
            errors.append(str(error))
    print(json.dumps(errors))
"""


def huge_image(kind):
    Image.new("L", (17, 19)).save(file := io.BytesIO(), kind)
    order = ">" if kind == "JPEG" else "<"
    sides = struct.pack(f"{order}HH", *((19, 17) if kind == "JPEG" else (17, 19)))
    return file.getvalue().replace(sides, struct.pack(f"{order}HH", 13_400, 13_400))


def day_long(kind):
    """At one frame a second."""
    soundfile.write(file := io.BytesIO(), np.zeros(audio.MAX_HOURS * 3600 + 1), 1, format=kind)
    return file.getvalue()


def index(lines, *columns):
    return struct.pack("<9sQBQ", b"MMIDIDX", 1, 8, lines) + b"".join(columns)


def zip_that_unpacks_to(size):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.wav", b"a")
        archive.getinfo("a.wav").file_size = size
    return file.getvalue()


def end_of_zip(directory_bytes):
    """The records that follow a directory which fills all of the file before them."""
    records = struct.pack("<4sQ2H2L4Q", b"PK\6\6", 44, 45, 45, 0, 0, 1, 1, directory_bytes, 0)
    return records + struct.pack("<4sLQL4s18x", b"PK\6\7", 0, directory_bytes, 1, b"PK\5\6")


def tar_with_header(size):
    info = tarfile.TarInfo("a.wav")
    info.pax_headers = {"comment": "a" * size}
    return info.tobuf() + bytes(1024)


def parquet_with_group(size):
    def field(number):  # A 64-bit number, as Thrift's compact protocol spells it.
        sevens = [2 * number >> shift & 127 for shift in range(0, (2 * number).bit_length(), 7)]
        return bytes([0x16, *(seven | 128 for seven in sevens[:-1]), sevens[-1]])

    pyarrow.parquet.write_table(pyarrow.table({"audio": [bytes(999)]}), file := io.BytesIO())
    data, metadata = file.getvalue()[:-8], pyarrow.parquet.read_metadata(file)
    rows, footer = data[: -metadata.serialized_size], data[-metadata.serialized_size :]
    footer = footer.replace(field(metadata.row_group(0).total_byte_size), field(size))
    return rows + footer + struct.pack("<I4s", len(footer), b"PAR1")


def doubling(entry):
    return "".join(f"  k{n + 1}: {entry.format(n=n, next=n + 1)}\n" for n in range(30))


def cases():
    """Each kind, file name, content, and what the error says."""
    yield "image", "a.jpg", huge_image("JPEG"), "178,956,970 pixels"
    yield "image", "a.gif", huge_image("GIF"), "178,956,970 pixels"
    yield "image", "a.ppm", b"P6 2000000000 2000000000 255 ", "178,956,970 pixels"
    yield "audio", "a.wav", day_long("WAV"), "24 hours"
    yield "audio", "a.flac", day_long("FLAC"), "24 hours"
    yield "audio", "b.flac", with_flac_length(day_long("FLAC"), 0), "24 hours"
    yield "audio", "sparse.wav", replaced(encoded("RF64 PCM_16"), 20, bytes(24)), "2,147,483,648"
    yield "text", "a.txt", b"a " * (MAX_LINE_CHARACTERS // 2 + 1), "a.txt:1: a line may have"
    yield "text", "a.jsonl", b"[" * (MAX_RECORD_CHARACTERS + 1), "a.jsonl:1: a line may have"
    yield "text", "b.jsonl", b'{"text": ' + b"[" * 1_000_000, "nested too deeply"
    yield "text", "a.csv", b'text\n"' + (b"a" * 999 + b"\n") * 34_000, "a.csv:2: a row may have"
    yield "text", "a.txt.gz", gzip.compress(b"\n" * (1 << 22)) * 4000, "over 200 times its size"
    yield "text", "count/train.idx", index(2**60), "too short for the"
    length, far = struct.pack("<i", 2**31 - 1), struct.pack("<q", 2**62)
    yield "text", "length/train.idx", index(1, length, bytes(8)), "but its .idx describes"
    yield "text", "offset/train.idx", index(1, length, far), "offsets that disagree"
    line = b"a" * (MAX_MANIFEST_LINE_CHARACTERS + 1)
    yield "files", "a.tsv", b".\n" + line, "a.tsv:2: a line may have 1,048,576"
    yield "manifest", "list.txt", line, "list.txt:1: a line may have 1,048,576"
    yield "files", "a.zip", zip_that_unpacks_to(members.MAX_UNPACKED_BYTES + 1), "limit is 1 GiB"
    yield "files", "a.tar", tar_with_header(members.MAX_TAR_HEADER_BYTES), "at most 1,048,576"
    yield "files", "a.parquet", parquet_with_group(MAX_ROW_GROUP_BYTES + 1), "limit is 4 GiB"
    yield "files", f"{{0..{MAX_SHARDS}}}.tar", None, "over 1,000,000 shards"
    yield "files", "sparse.zip", None, "at most 4,294,967,296"
    yield "config", "a.yaml", b"#" * (sources.MAX_FILE_BYTES + 1), "at most 1 MB"
    yield "config", "b.yaml", b"a: " + b"[" * 1_000_000, "32 levels deep"
    yield "config", "c.yaml", b"a: [" + b"b," * 500_000 + b"]", "100,000 values"
    aliases = "a:\n  k0: &k0 [x]\n" + doubling("&k{next} [*k{n}, *k{n}]")
    yield "config", "d.yaml", aliases.encode(), "100,000 values"
    references = "a:\n  k0: x\n" + doubling("'${{a.k{n}}}${{.k{n}}}'")
    yield "config", "e.yaml", references.encode(), "5,000 interpolations"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_input_past_a_limit_is_refused_within_2_gb(tmp_path):
    arguments, messages = ["config", "/dev/zero"], ["at most 1 MB"]
    for kind, name, data, message in cases():
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        if data is not None:
            path.write_bytes(data)
        if path.suffix == ".idx":
            path.with_suffix(".bin").write_bytes(bytes(2))
            (path.parent / "dict.txt").write_text("a 1")
        arguments += kind, tmp_path / name.partition("/")[0]
        messages.append(message)
    os.truncate(tmp_path / "sparse.wav", 2 * audio.MAX_SAMPLES + 1000)
    with open(tmp_path / "sparse.zip", "wb") as file:
        file.write(end_of_zip(file.seek(members.MAX_ZIP_DIRECTORY_BYTES + 1)))
    output = Job([sys.executable, "-c", READ_EACH, *arguments]).finish().succeeded()
    for line, message in zip(output.splitlines(), messages, strict=True):
        assert all(message in error for error in json.loads(line)), line
    for name in ("a.txt", "a.jsonl", "a.csv", "sparse.wav", "sparse.zip"):
        (tmp_path / name).unlink()  # pytest keeps its folders.


def test_the_docs_state_the_limits():
    page = (ROOT / "docs/reference/limits.md").read_text()
    stated = [MAX_PIXELS, audio.MAX_SAMPLES, audio.MAX_HOURS, MAX_EXPANSION, MAX_LINE_CHARACTERS]
    stated += MAX_RECORD_CHARACTERS, sources.MAX_FILE_BYTES, sources.MAX_VALUES, sources.MAX_DEPTH
    stated += MAX_INTERPOLATIONS, MAX_MANIFEST_LINE_CHARACTERS, MAX_SHARDS, MAX_ROW_GROUP_BYTES
    stated += members.MAX_UNPACKED_BYTES, members.MAX_TAR_HEADER_BYTES
    stated.append(members.MAX_ZIP_DIRECTORY_BYTES)
    stated += audio.MAX_RATE, audio.MAX_UPSAMPLING, MAX_SIDE, MAX_BATCH_VALUES
    assert [limit for limit in stated if f" {limit:,} " not in page] == []


LONG_VALUES = {"one word": "x" * 100_000, "many words": "x y " * 25_000, "digits": "9" * 4000}


@pytest.mark.parametrize("value", LONG_VALUES.values(), ids=LONG_VALUES)
@pytest.mark.parametrize(
    "override",
    [
        *("{}=1", "task._name={}", "task.sampler={}", "task.input_size={}", "task.data={}"),
        *("task.transform={}", "task.manifest={}", "task.exclude={}", "task.data=${{{}}}"),
        *("dataset.worker_type={}", "model.preset={}", "task.train_subset={}", "task.mean=[{}"),
    ],
)
def test_an_error_never_echoes_a_whole_value(corpus, override, value):
    with pytest.raises(TaskdataError) as caught:
        one_epoch("mae_image_pretraining", f"task.data={corpus}/image", override.format(value))
    assert len(str(caught.value)) < 1000


def test_an_error_never_lists_every_column(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({f"c{n} " * 30: "a" for n in range(3000)}))
    with pytest.raises(TaskdataError, match=r"a\.jsonl") as caught:
        one_epoch("masked_lm", f"task.data={tmp_path}/a.jsonl", "task.text_column=words")
    assert len(str(caught.value)) < 2000


@pytest.mark.parametrize(
    "key",
    [
        *("task.tokens_per_sample", "optimization.update_freq", "model.embed_dim", "model.depth"),
        *("model.mlp_ratio", "model.clone_batch"),
    ],
)
def test_a_size_that_nothing_could_hold_is_refused_with_the_config(key):
    keys = ["task._name=masked_lm", "model._name=data2vec_multi", f"{key}=16e9"]
    with pytest.raises(TaskdataError, match=rf"{key}: .* at most (\d+)") as caught:
        load_config(None, keys)
    assert (
        f" {int(str(caught.value).split()[-1][:-1]):,} "
        in (ROOT / "docs/reference/limits.md").read_text()
    )
