import io

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import soundfile

from tests.support.loading import make_task


@pytest.mark.slow
def test_a_row_group_over_2_gib_is_read(tmp_path):
    """Arrow holds at most 2 GiB of files in one array. The rows repeat, so the file is small."""
    frames, count = 1 << 21, 513
    soundfile.write(sound := io.BytesIO(), np.zeros(frames, np.int16), 16_000, format="WAV")
    row = pyarrow.array([{"bytes": sound.getvalue(), "path": "a.wav"}])
    table = pyarrow.table({"audio": pyarrow.chunked_array([row] * count)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", dictionary_pagesize_limit=1 << 30)
    assert pyarrow.parquet.ParquetFile(tmp_path / "a.parquet").num_row_groups == 1
    assert count * len(sound.getvalue()) > 2**31

    dataset = make_task("audio_pretraining", f"task.data={tmp_path}").dataset("train")
    assert dataset.sizes.tolist() == [frames] * count
    assert dataset.files.read([count - 1]) == [sound.getvalue()]
