import os

import numpy as np
import pytest
import torch
from PIL import Image

from taskdata import Draw, TaskdataError
from taskdata.modalities.image.decoding import decode
from taskdata.modalities.image.pictures import random_boxes
from tests.support import files
from tests.support.loading import make_task, one_epoch, sources_by_id

RAW = "task.mean=[0,0,0]", "task.std=[1,1,1]"


def epoch(data, *overrides, **arguments):
    return one_epoch("mae_image_pretraining", f"task.data={data}", *overrides, **arguments)


def boxes_for(width, height, count=4000):
    draw = Draw(np.arange(count), 1, training=True)
    return random_boxes(np.tile([width, height], (count, 1)), 0.2, draw, 1.0).T


def test_validation_takes_a_normalised_centre_crop(tmp_path):
    path = files.write_image(tmp_path / "a.png", (400, 256))
    (batch,) = epoch(tmp_path, "task.input_size=112", evaluation=True)
    crop = Image.open(path).crop((88, 16, 312, 240)).resize((112, 112), Image.Resampling.BICUBIC)
    expected = (np.asarray(crop) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    actual = batch["net_input"]["source"][0].permute(1, 2, 0).numpy()
    levels = np.abs(actual - expected) * [0.229, 0.224, 0.225] * 255
    assert levels.max() < 2.01  # torch and Pillow round their filters differently.
    assert np.median(levels) < 1e-3


def test_validation_crops_no_closer_than_training(tmp_path):
    files.write_image(tmp_path / "a.png", (32, 32))
    keys = "task={input_size: 32, min_crop_scale: 1, flip_prob: 0}"
    trained, validated, closer = (
        epoch(tmp_path, keys, *own, evaluation=evaluation)[0]["net_input"]["source"]
        for own, evaluation in (((), False), ((), True), (["task.crop_pct=0.875"], True))
    )
    assert validated.equal(trained)
    assert not closer.equal(trained)


def test_random_crops_span_the_scales_and_aspects_and_stay_inside():
    left, top, width, height = boxes_for(500, 400)
    assert min(left.min(), top.min()) == 0
    assert ((left + width).max(), (top + height).max()) == (500, 400)
    scales, aspects = width * height / 200_000, width / height
    assert (scales.min(), scales.max()) == pytest.approx((0.2, 1), abs=0.02)
    assert (aspects.min(), aspects.max()) == pytest.approx((3 / 4, 4 / 3), abs=0.02)


def test_an_image_too_thin_for_any_crop_gives_its_middle():
    assert np.unique(boxes_for(1, 301, 10), axis=1).ravel().tolist() == [0, 150, 1, 1]


def test_about_half_of_the_training_crops_are_flipped(tmp_path):
    Image.linear_gradient("L").rotate(90).save(tmp_path / "brighter-to-the-right.png")
    batches = epoch(tmp_path, "task.input_size=8", "task.ratio=200")
    rows = torch.cat([batch["net_input"]["source"][:, 0, 4] for batch in batches])
    assert 75 < (rows[:, 0] > rows[:, -1]).sum() < 125
    assert len(rows.unique(dim=0)) > 180


def test_labels_are_class_folders_numbered_as_in_train(tmp_path):
    for name in ("train/a/1", "train/a-b/1", "train/a/sub/2", "train/c/1", "valid/c/1"):
        files.write_image(tmp_path / f"{name}.jpg")
    (train,), (valid,) = epoch(tmp_path), epoch(tmp_path, split="valid")
    assert train["target"][train["id"].argsort()].tolist() == [1, 0, 0, 2]  # "a-b/" sorts first.
    assert valid["target"].tolist() == [2]
    task = make_task("mae_image_pretraining", f"task.data={tmp_path}")
    assert task.dataset("train").classes == ["a", "a-b", "c"]


def test_a_folder_without_classes_has_no_target(corpus):
    assert "target" not in epoch(corpus / "image/train/a")[0]


def test_empty_mask_settings_are_the_models(corpus):
    keys = "model.preset=base", "model.modalities.image.patch_size=32", "task.batch_size=3"
    mask = epoch(corpus / "image", "task.precompute_mask_config={}", *keys)[0]["net_input"]
    assert mask["precomputed_mask"].sum(dim=1).tolist() == [40] * (3 * 16)
    assert mask["precomputed_mask"].shape[1] == 49


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (Image.new("L", (9, 9), 51), [0.2] * 3),
        (Image.new("I;16", (9, 9), 13_107), [0.2] * 3),
        (Image.new("RGBA", (9, 9), (0, 0, 255, 204)), [0.2, 0.2, 1]),
        (Image.new("RGB", (1, 90), (255, 0, 51)).quantize(), [1, 0, 0.2]),
    ],
    ids=["grey", "16-bit", "alpha", "thin palette"],
)
def test_other_colour_modes_keep_their_colour(tmp_path, image, expected):
    image.save(tmp_path / "misnamed.JPEG", "PNG")
    (source,) = sources_by_id(epoch(tmp_path, "task.input_size=4", *RAW)).values()
    assert source[:, 2, 2].tolist() == pytest.approx(expected, abs=0.003)


def test_exif_rotation_is_applied(test_data):
    images = [decode(str(path)) for path in sorted(test_data.glob("formats/exif-orientation/*"))]
    assert len(images) == 9
    # Each shows its own number and has its own JPEG noise, so none is exactly the upright one.
    upright = images[1].astype(int)
    mirrored = np.abs(upright[:, ::-1] - upright).mean()
    assert max(np.abs(image - upright).mean() for image in images) < mirrored / 10


@pytest.mark.parametrize("folder", ["pngsuite", "jpeg", "webp", "tiff", "gif"])
def test_public_test_files_all_load(test_data, folder):
    root = test_data / "formats" / folder
    sources = sources_by_id(epoch(root, "task.input_size=8", *RAW))
    assert len(sources) == len(list(root.iterdir()))
    assert all(0 <= source.min() <= source.max() < 1.001 for source in sources.values())


def test_a_cut_off_image_is_named(tmp_path):
    path = files.write_image(tmp_path / "cut.jpg", (300, 300))
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(TaskdataError, match=r"cut\.jpg: .*truncated.*Mend the file"):
        epoch(tmp_path)
