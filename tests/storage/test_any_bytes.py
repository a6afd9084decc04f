"""What is parsed on the way to a list of files gives a result or our own error."""

import io
from contextlib import suppress

import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from taskdata import FileConfig, FileDataset, TaskdataError, open_storage
from taskdata.corpus.listing import matches
from taskdata.storage.web import LinkPage
from tests.support.damage import damaged


def small_table():
    table = pyarrow.table({"image": [{"bytes": b"abc", "path": "a"}] * 3, "label": [1, 2, 1]})
    pyarrow.parquet.write_table(table, file := io.BytesIO(), 2, store_schema=False)
    return file.getvalue()


class Blobs(FileDataset):
    extensions = (".png",)

    def probe(self, source):
        return (0,)

    def decode(self, index, source):
        return index

    def transform(self, loaded, draw):
        return {}


@pytest.mark.slow
@given(damaged(small_table()))
@example(small_table())
def test_any_bytes_give_parquet_rows_or_our_error(tmp_path_factory, data):
    (path := tmp_path_factory.mktemp("table") / "a.parquet").write_bytes(data)
    try:
        dataset = Blobs(FileConfig(data=str(path)), "train")
    except TaskdataError:
        assert data != small_table()
    else:
        labels = dataset.labels(np.arange(len(dataset)))
        assert labels is None or len(labels) == len(dataset)


@given(
    st.lists(st.sampled_from([*"{},*?[]/a01", "..", "{0..1}", "a" * 300]), max_size=8).map("".join)
)
def test_any_pattern_gives_shards_or_our_error(tmp_path, pattern):
    (tmp_path / "0.tar").touch()
    with suppress(TaskdataError):
        shards = matches(open_storage("/"), f"{tmp_path}/{pattern.replace('/..', '')}.tar")
        assert all(shard.name.endswith("0.tar") for shard in shards)


@given(damaged(b'<a href="a%20b/">x</a><a href="http://[::1]/x"><![if x]><a href=//[>', b"<![a]>"))
def test_any_page_gives_names_in_its_folder(data):
    names = LinkPage(data.decode(errors="replace"), "http://127.0.0.1/data/").names
    assert all(name and "/" not in name[:-1] for name in names)
