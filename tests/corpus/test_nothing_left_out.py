import errno
import io
import os
import tarfile
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest

from taskdata import DataError, open_storage
from taskdata.errors import OutageError
from tests.support import buckets
from tests.support.buckets import s3_keys
from tests.support.loading import make_task
from tests.support.packing import files_below, write_tar


def images(data, *keys):
    return make_task("mae_image_pretraining", f"task.data={data}", *keys).dataset("train")


def labels(dataset):
    return dataset.labels(np.arange(len(dataset))).tolist()


@pytest.fixture
def pictures(corpus):
    return list(files_below(corpus / "image/train").values())


def pack(path, *members):
    """Each is a name, and bytes or a link's type and target."""
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (info.type, info.linkname), content = content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def test_each_sample_has_the_label_beside_it(test_data):
    cases = test_data / "cases"
    assert labels(images(cases / "repeated_tar_names/same_key.tar")) == [0, 2, 1, 3]
    assert labels(images(cases / "repeated_tar_names/dotted_label.tar")) == [2, 0, 1]
    with pytest.raises(DataError, match=r"2\.png has no label"):
        images(cases / "label_spellings/empty.tar")


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_members_with_one_name_are_two_samples(tmp_path, pictures):
    members = ("a.png", pictures[0]), ("a.cls", b"5"), ("a.cls", b"7"), ("a.png", pictures[1])
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for member in members:
            archive.writestr(*member)
    for path in (tmp_path / "a.zip", pack(tmp_path / "a.tar", *members)):
        found = images(path)
        assert (found.files.read([0, 1]), labels(found)) == (pictures[:2], [5, 7])


@pytest.mark.parametrize("names", ["a.png a.cls b.png b.cls a.png", "a.1.png a.1.cls a.2.png"])
def test_no_sample_borrows_anothers_label(tmp_path, pictures, names):
    members = [(name, b"1" if "cls" in name else pictures[0]) for name in names.split()]
    with pytest.raises(DataError, match=f"{members[-1][0]} has no label"):
        images(pack(tmp_path / "a.tar", *members))


def test_label_column_picks_among_a_keys_labels(tmp_path, pictures):
    members = ("a.input.png", pictures[0]), ("a.coarse.cls", b"1"), ("a.fine.cls", b"9")
    with pytest.raises(DataError, match=r"label_column=coarse\.cls"):
        images(pack(tmp_path / "a.tar", *members))
    assert labels(images(tmp_path / "a.tar", "task.label_column=fine.cls")) == [9]


def test_a_link_is_the_file_that_it_was_made_to(tmp_path, pictures):
    path = pack(
        tmp_path / "a.tar",
        ("d.png", (tarfile.SYMTYPE, "c.png")),
        ("c.png", (tarfile.SYMTYPE, "b.png")),
        ("a.png", pictures[0]),
        ("a.png", (tarfile.LNKTYPE, "a.png")),
        ("b.png", (tarfile.LNKTYPE, "a.png")),
        ("a.png", pictures[1]),
    )
    found = images(path)
    assert found.files.read(range(len(found))) == [pictures[n] for n in (0, 1, 0, 0, 0)]


def test_what_systems_add_holds_no_samples(tmp_path, pictures):
    added = (
        "@eaDir",
        "a/@eaDir",
        "#recycle",
        "$Recycle.Bin",
        "lost+found",
        "System Volume Information",
    )
    files = {f"{folder}/0.png": pictures[0] for folder in ("a", "recycle", *added, "__pycache__")}
    for name, data in files.items():
        (tmp_path / "loose" / name).parent.mkdir(parents=True)
        (tmp_path / "loose" / name).write_bytes(data)
    for found in map(images, [tmp_path / "loose", write_tar(tmp_path / "a.tar", files)]):
        assert (found.classes, labels(found)) == (["a", "recycle"], [0, 1])


def test_thumbnails_are_no_class(test_data):
    assert labels(images(test_data / "cases/class_names/thumbnails")) == [0, 1, 2]


KEYS = {
    "below_the_root": lambda n, name: f"data//train/{name}",
    "below_the_split": lambda n, name: f"data/train///{name}",
    "before_the_name": lambda n, name: f"data/train/{name.replace('/', '//')}",
    "here_and_there": lambda n, name: f"data/train/{name}".replace("/", "//", n % 4),
    "first": lambda n, name: f"/data/train/{name}",
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KEYS)
def test_s3_keys_with_doubled_slashes_are_read(corpus, batches_of, expected, kind):
    files = files_below(corpus / "image/train")
    objects = {KEYS[kind](n, name): data for n, (name, data) in enumerate(files.items())}
    with buckets.serving(objects) as endpoint:
        assert batches_of("image", "s3://bucket/data", s3_keys(endpoint)) == expected("image")
        fresh = open_storage("s3://bucket", {"options": {"s3": {"endpoint_url": endpoint}}})
        assert fresh.read("s3://bucket/data/train/a/00.png") == files["a/00.png"]


@pytest.mark.parametrize("end", ["", "/", "//", "_$folder$"])
def test_s3_keys_behind_a_folders_marker_are_read(corpus, batches_of, expected, end):
    objects = {f"data/{name}": data for name, data in files_below(corpus / "image").items()}
    objects |= {f"{name}{end}": b"" for name in ("data", "data/train", "data/train/a")}
    with buckets.serving(objects) as endpoint:
        assert batches_of("image", "s3://bucket/data", s3_keys(endpoint)) == expected("image")


def test_two_s3_keys_for_one_path_are_refused(pictures):
    objects = {"data/a.png": pictures[0], "data//a.png": pictures[1]}
    with buckets.serving(objects) as endpoint, pytest.raises(DataError, match="are one path"):
        images("s3://bucket/data", s3_keys(endpoint))


@pytest.mark.parametrize(
    ("failures", "code"), [(1, errno.EIO), (1, errno.ESTALE), (999, errno.EIO)]
)
def test_an_error_while_listing_loses_no_folder(corpus, monkeypatch, failures, code):
    scandir, left = os.scandir, [failures]

    class Flaky:
        def __init__(self, item):
            self.name, self._item = item.name, item

        def stat(self):
            if self.name == "b" and left[0]:
                left[0] -= 1
                raise OSError(code, os.strerror(code))
            return self._item.stat()

    @contextmanager
    def flaky(path):
        with scandir(path) as found:
            yield map(Flaky, found) if str(path).startswith(str(corpus)) else found

    whole = len(files_below(corpus / "image/train"))
    monkeypatch.setattr(os, "scandir", flaky)
    if failures == 1:
        assert (len(images(corpus / "image/train")), left) == (whole, [0])
    else:
        with pytest.raises(OutageError, match="Input/output error"):
            images(corpus / "image/train")


def test_a_file_is_not_missing_because_its_disk_fails(corpus, monkeypatch):
    def fail(path):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    store = open_storage(corpus)
    monkeypatch.setattr(store.backend, "stat", fail)
    with pytest.raises(OutageError):
        store.look_up(f"{corpus}/image/train/a/00.png")
