import os
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

import taskdata
from taskdata.testing import check_sampler, check_task
from taskdata_video.dataset import VideoConfig, VideoDataset

#: Seconds of each video. At 4 frames a second, the first two are short of a clip of 5.
LENGTHS = {"a/0.mp4": 0.5, "a/1.mkv": 0.75, "a/2.MP4": 2, "b/3.avi": 3, "b/4.mp4": 8, "b/5.mov": 2}


@pytest.fixture(scope="module")
def videos(tmp_path_factory, write_video):
    """Each frame is one grey, three times its number."""
    root = tmp_path_factory.mktemp("videos")
    for name, seconds in LENGTHS.items():
        greys = [np.full((32, 48, 3), 3 * n, np.uint8) for n in range(int(8 * seconds))]
        write_video(root / name, greys, rate=8, codec="libx264", options={"qp": "0"})
    return root


def video_task(data, *keys):
    own = f"task={{data: '{data}', clip_frames: 5, frame_rate: 4, input_size: 16, batch_size: 6}}"
    return ["task._name=video_pretraining", own, "task={mean: [0,0,0], std: [1,1,1]}", *keys]


def frame_numbers(batches):
    """The frames of each video's clip, by id."""
    (batch,) = batches
    inputs = batch["net_input"]
    numbers = (inputs["source"].mean(dim=(2, 3, 4)) * 255 / 3).round().long()
    rows = zip(batch["id"].tolist(), numbers, inputs["padding_mask"], strict=True)
    return {index: row[~padding].tolist() for index, row, padding in rows}


@pytest.mark.slow
def test_the_task_conforms_with_masks_and_padding(videos):
    keys = "task={batch_size: 2, valid_fraction: 0.3}", "task.precompute_mask_config.patch_size=4"
    check_task("video_pretraining", video_task(videos, *keys))


def test_a_batch_has_padded_clips_and_their_folders_labels(videos, load):
    (batch,) = load(*video_task(videos, "task.sampler=sequential"))
    inputs = batch["net_input"]
    assert (inputs["mode"], inputs["source"].shape) == ("video", (6, 5, 3, 16, 16))
    assert (~inputs["padding_mask"]).sum(dim=1).tolist() == [2, 3, 5, 5, 5, 5]
    assert not inputs["source"][inputs["padding_mask"]].any()
    assert (batch["ntokens"], batch["target"].tolist()) == (25, [0, 0, 0, 1, 1, 1])


def test_training_clips_are_evenly_spaced_and_start_anywhere(videos, load):
    clips = [frame_numbers(load(*video_task(videos, f"common.seed={n}"))) for n in range(12)]
    assert all(np.diff(clip[4]).tolist() == [2] * 4 for clip in clips)
    starts = [clip[4][0] for clip in clips]
    assert min(starts) < 18 < 36 < max(starts) <= 54
    assert all((clip[0], clip[1]) == ([0, 2], [0, 2, 4]) for clip in clips)


def test_validation_takes_the_middle_of_each_video(videos, load, tmp_path):
    for split in ("train", "valid"):
        os.symlink(videos, tmp_path / split)
    assert frame_numbers(load(*video_task(tmp_path), split="valid"))[4] == [27, 29, 31, 33, 35]


def test_all_frames_of_a_clip_share_their_crop_and_flip(tmp_path, write_video, load):
    ramp = np.broadcast_to(np.linspace(0, 255, 64, dtype=np.uint8)[:, None], (32, 64, 3)).copy()
    for n in range(12):
        write_video(tmp_path / f"{n}.mp4", [ramp] * 3, rate=4, options={"qp": "0"})
    clips = torch.cat([batch["net_input"]["source"] for batch in load(*video_task(tmp_path))])
    assert torch.equal(clips, clips[:, :1].expand_as(clips))
    assert set((clips[:, 0, 0, 0, 0] < clips[:, 0, 0, 0, -1]).tolist()) == {True, False}
    assert clips.mean(dim=(1, 2, 3, 4)).std() > 0.05


def test_masks_are_tubes_with_the_models_settings(videos, load):
    model = "model={clone_batch: 3, modalities: {video: {patch_size: 4, mask_prob: 0.75}}}"
    keys = "task.precompute_mask_config={}", "task.sampler=sequential"
    (batch,) = load(*video_task(videos, model, *keys))
    masks = batch["net_input"]["precomputed_mask"].view(6, 3, 3, 16)  # Video, clone, time, patch.
    assert masks[:, 0].sum(dim=2).tolist() == [[12, 0, 0], [12, 12, 0], *[[12, 12, 12]] * 4]
    assert torch.equal(masks[2:], masks[2:, :, :1].expand(-1, -1, 3, -1))
    assert len(masks[:, :, 0].flatten(0, 1).unique(dim=0)) > 15


def test_the_dataset_loads_through_the_generic_task(videos, load, bits):
    dataset = f"{{_name: video, data: {videos}, input_size: 16}}"
    batches = load("task._name=generic", f"task.dataset={dataset}")
    assert sorted(len(batch["id"]) for batch in batches) == [2, 4]
    with pytest.raises(taskdata.ConfigError, match=r"lacks clone_batch, .* no model"):
        load(
            "task._name=generic",
            f"task.dataset={dataset}",
            "task.dataset.precompute_mask_config={}",
        )


def test_a_zip_gives_the_folders_batches(videos, load, bits, tmp_path):
    archive = shutil.make_archive(tmp_path / "videos", "zip", videos)
    assert bits(load(*video_task(archive))) == bits(load(*video_task(videos)))


def test_a_truncated_video_is_a_broken_sample(videos, load, bits, tmp_path):
    shutil.copytree(videos, data := tmp_path / "videos")
    os.truncate(data / "b/3.avi", (data / "b/3.avi").stat().st_size - 1)
    with pytest.raises(taskdata.DataError, match=r"b/3\.avi: it is truncated"):
        load(*video_task(data))
    whole = frame_numbers(load(*video_task(videos)))
    del whole[3]
    assert frame_numbers(load(*video_task(data, "dataset.on_error=skip"))) == whole


def test_a_video_replaced_during_a_run_is_noticed(videos, tmp_path):
    shutil.copytree(videos, tmp_path / "videos")
    dataset = VideoDataset(VideoConfig(data=str(tmp_path / "videos")), "train")
    shutil.copy(videos / "a/0.mp4", tmp_path / "videos/b/4.mp4")
    with pytest.raises(taskdata.DataError, match=r"4\.mp4 has changed"):
        dataset.load(np.array([4]))


class Timed:
    lengths = np.tile([1, 5, 10, 100], 10)

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return {"source": np.full((1 + index % 2, 2, 2, 3), 255, np.uint8), "target": index}

    def seconds(self, ids):
        return self.lengths[ids]


def test_the_duration_sampler_conforms():
    check_sampler({"_name": "video_duration", "full_seconds": 10}, Timed(), repeats=True)


def test_the_duration_sampler_takes_videos_by_their_length_and_none_twice():
    sampler, counts = {"_name": "video_duration", "full_seconds": 10}, Counter()
    with taskdata.build_loader(Timed(), 40, sampler=sampler, num_workers=0) as batches:
        for _ in range(40):
            (ids,) = (batch["id"].tolist() for batch in batches)
            assert len(set(ids)) == len(ids) == 26
            counts.update(Timed.lengths[ids].tolist())
    assert (counts[10], counts[100]) == (400, 400)
    assert counts[5] == pytest.approx(200, abs=20)


def test_the_duration_sampler_takes_a_video_even_if_all_are_short(videos, load):
    (batch,) = load(*video_task(videos, "task.sampler=video_duration"))
    assert len(batch["id"]) == 1


def test_the_collator_joins_any_datasets_clips():
    collator = {"_name": "video", "mean": [0, 0.5, 1], "std": [1, 0.25, 1]}
    arguments = {"sampler": "sequential", "collator": collator, "num_workers": 0}
    with taskdata.build_loader(Timed(), 2, **arguments) as batches:
        batch = next(iter(batches))
    pixels = batch["net_input"]["source"][:, :, :, 0, 0]
    expected = torch.tensor([[[1.0, 2, 0], [0, 0, 0]], [[1, 2, 0], [1, 2, 0]]])
    torch.testing.assert_close(pixels, expected)
    assert batch["net_input"]["padding_mask"].tolist() == [[False, True], [False, False]]
    assert batch["target"].tolist() == [0, 1]


def test_the_collator_refuses_clips_that_are_not_bytes():
    samples = [{"source": np.zeros((2, 4, 4, 3), np.float32)}]
    with (
        taskdata.build_loader(samples, collator="video", num_workers=0) as batches,
        pytest.raises(taskdata.DataError, match="Give uint8"),
    ):
        list(batches)


def test_load_dataset_takes_the_node_of_another_config(videos):
    task = taskdata.setup_task(taskdata.load_config(None, video_task(videos)))
    other = taskdata.load_config(None, video_task(videos / "a"))
    task.load_dataset("train", task_cfg=other.task)
    assert len(task.dataset("train")) == 3
