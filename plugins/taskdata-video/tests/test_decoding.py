import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest

import taskdata
from taskdata_video.decoding import duration_of, read_frames

KINDS = {
    "b-frames.mp4": {"options": {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}},
    "open-gop.mp4": {"options": {"x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1"}},
    "fast-start.mp4": {"muxer": {"movflags": "faststart"}},
    "fragments.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "late-start.mp4": {"ticks": range(50, 110)},
    "longer-sound.mov": {"audio": 4},
    "longer-sound.mkv": {"audio": 4},
    "late-start.mkv": {"ticks": range(50, 110)},
    "open-gop.mkv": {"options": {"x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1"}},
    "ntsc.mkv": {"rate": Fraction(30_000, 1001)},
    "plain.webm": {},
    "live.webm": {"muxer": {"live": "1"}},
    "plain.avi": {},
    "b-frames.avi": {"options": {"bf": "2"}},
    "h264.avi": {"codec": "libx264", "options": {"x264-params": "bframes=3:b-adapt=0"}},
}


class Counted(io.BytesIO):
    bytes_read = 0

    def read(self, size=-1):
        self.bytes_read += len(data := super().read(size))
        return data


@pytest.mark.parametrize("name", KINDS)
def test_a_clip_has_exactly_the_frames_asked_for(tmp_path, write_video, numbers_in, name):
    path = str(write_video(tmp_path / name, 60, **KINDS[name]))
    rate = KINDS[name].get("rate", 25)
    assert duration_of(path) == pytest.approx(60e6 / rate, abs=1500)
    for first in [*range(26), 53]:
        wanted = [first, first + 3, first + 6]
        assert numbers_in(read_frames(path, [float(n / rate) for n in wanted], 32)) == wanted
    assert numbers_in(read_frames(path, [float(59 / rate)], 32)) == [59]


def test_a_frame_stays_on_show_until_the_next(tmp_path, write_video, numbers_in):
    path = write_video(tmp_path / "uneven.mp4", 5, rate=10, ticks=[0, 1, 10, 11, 30])
    times = [0.05, 0.1, 0.9, 1.0, 2.9, 3.0, 3.05]
    assert numbers_in(read_frames(str(path), times, 32)) == [0, 1, 1, 2, 3, 4, 4]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_little_of_a_long_video_is_read_for_a_clip_or_its_length(tmp_path, write_video, suffix):
    noise = list(np.random.RandomState(0).randint(0, 256, (10, 64, 64, 3), np.uint8))
    content = write_video(tmp_path / f"long{suffix}", noise * 200, codec="mpeg4").read_bytes()
    for work in (duration_of, lambda file: read_frames(file, [70.0, 70.5], 32)):
        work(file := Counted(content))
        assert 0 < file.bytes_read < len(content) / 5


@pytest.mark.parametrize(
    "name", ["b-frames.mp4", "fast-start.mp4", "fragments.mp4", "ntsc.mkv", "plain.avi"]
)
def test_a_truncated_file_is_refused_even_where_the_clip_is_there(tmp_path, write_video, name):
    content = write_video(tmp_path / name, 60, **KINDS[name]).read_bytes()
    for size in (len(content) - 1, len(content) * 9 // 10, len(content) // 2):
        for work in (duration_of, lambda file: read_frames(file, [0.0], 32)):
            with pytest.raises(taskdata.DataError, match=f"truncated, at {size:,} of"):
                work(io.BytesIO(content[:size]))


def test_damaged_frames_are_refused(tmp_path, write_video):
    content = bytearray(write_video(tmp_path / "a.mp4", 60).read_bytes())
    end = content.index(b"moov") - 4
    content[end - 400 : end] = bytes(400)
    with pytest.raises(taskdata.DataError, match=r"cannot be decoded|damaged"):
        read_frames(io.BytesIO(content), [n / 25 for n in range(60)], 32)


@pytest.mark.parametrize("content", [b"", b"#EXTM3U\nother.mp4\n", b"RIFF\4\0\0\0WAVE"])
def test_what_is_no_video_is_refused_before_ffmpeg_sees_it(content):
    with pytest.raises(taskdata.DataError, match="is not an MP4"):
        duration_of(io.BytesIO(content))


def test_a_tag_that_is_not_utf8_is_no_fault(tmp_path, write_video):
    content = write_video(tmp_path / "a.mp4", 25).read_bytes()
    assert b"Lavf" in content
    assert duration_of(io.BytesIO(content.replace(b"Lavf", b"\xe9\xff\xe9\xff"))) == 1_000_000


def test_a_file_of_sound_alone_is_refused(tmp_path):
    with av.open(str(tmp_path / "sound.mp4"), "w") as container:
        sound = container.add_stream("aac", 8000, layout="mono")
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 8000), "f4"), "fltp", "mono")
        samples.sample_rate = 8000
        container.mux([*sound.encode(samples), *sound.encode()])
    with pytest.raises(taskdata.DataError, match="no video stream"):
        duration_of(str(tmp_path / "sound.mp4"))


def test_a_phones_portrait_video_is_turned_upright(tmp_path, write_video):
    picture = np.zeros((32, 64, 3), np.uint8)
    picture[:16, :16] = 255
    content = bytearray(write_video(tmp_path / "a.mp4", [picture]).read_bytes())
    matrix = content.index(b"tkhd") + 44
    content[matrix : matrix + 20] = struct.pack(">5i", 0, 1 << 16, 0, -1 << 16, 0)  # Clockwise.
    (upright,) = read_frames(io.BytesIO(content), [0.0], 16)
    assert upright.shape == (32, 16, 3)
    assert (upright[2, -2, 0] > 200, upright[2, 2, 0] < 50) == (True, True)


def test_pixels_that_are_not_square_are_made_so(tmp_path, write_video):
    path = write_video(tmp_path / "wide.mp4", 1, options={"x264-params": "sar=2/1"})
    assert read_frames(str(path), [0.0], 16)[0].shape == (16, 64, 3)
