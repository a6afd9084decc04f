"""The image dataset under the samplers that read its index."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from taskdata import TaskdataError
from taskdata.modalities.image import pictures
from tests.support.files import write_image
from tests.support.loading import frozen, one_epoch

SAMPLER = "task.sampler={_name: image_size, multiple: 8}"
PLAIN = "task={input_size: 32, mean: [0, 0, 0], std: [1, 1, 1], flip_prob: 0}"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Upright, each JPEG is redder to the right and greener to the bottom."""
    folder = tmp_path_factory.mktemp("photos")
    for name, (height, width) in {
        "tall": (400, 200),
        "wide": (200, 400),
        "turned": (200, 400),
    }.items():
        rows, columns = np.indices((height, width))
        colours = [columns * 255 // width, rows * 255 // height, 0 * rows]
        image, exif = Image.fromarray(np.dstack(colours).astype(np.uint8)), Image.Exif()
        if name == "turned":
            image, exif[ExifTags.Base.Orientation] = image.transpose(Image.Transpose.ROTATE_90), 6
        image.save(folder / f"{name}.jpg", exif=exif, quality=95)
    write_image(folder / "square.png", (50, 50))
    return folder


def batches_of(photos, *keys, **arguments):
    keys = f"task.data={photos}", PLAIN, SAMPLER, *keys
    return one_epoch("mae_image_pretraining", *keys, **arguments)


@pytest.mark.parametrize("evaluation", [False, True])
def test_each_batch_has_the_shape_of_its_upright_images(photos, evaluation):
    batches = batches_of(photos, evaluation=evaluation)
    shapes = {b["net_input"]["source"].shape[2:]: sorted(b["id"].tolist()) for b in batches}
    assert shapes == {(32, 32): [0], (48, 24): [1], (24, 48): [2, 3]}


def test_a_turned_photo_is_cropped_upright_and_not_squeezed(photos):
    turned, wide = batches_of(photos, evaluation=True)[-1]["net_input"]["source"]
    assert (turned - wide).abs().max() < 0.03
    # The middle 7/8 of each side, from the centre of the first pixel to that of the last.
    assert (wide[0, 12, -1] - wide[0, 12, 0]).item() == pytest.approx(7 / 8 * 47 / 48, abs=0.025)
    assert (wide[1, -1, 24] - wide[1, 0, 24]).item() == pytest.approx(7 / 8 * 23 / 24, abs=0.025)


@pytest.mark.parametrize("echo", [1, 3])
def test_training_crops_keep_the_aspect_and_are_never_decoded_too_small(photos, echo, monkeypatch):
    resized, resize = [], pictures.Resizer.__call__
    monkeypatch.setattr(
        pictures.Resizer,
        "__call__",
        lambda own, part, shape: (
            resized.append((part.shape[:2], shape)) or resize(own, part, shape)
        ),
    )
    batches_of(photos, f"task.echo={echo}", "task.ratio=10")
    scales = np.array([np.divide(*pair) for pair in resized if pair[1] != (32, 32)])
    assert len(scales) == 30 * echo
    assert 1 <= scales.min() < 2
    assert np.abs(np.log(scales[:, 0] / scales[:, 1])).max() < np.log(4 / 3) + 0.05


def test_masks_follow_each_batchs_shape(photos):
    masks = "task.precompute_mask_config={patch_size: 8, clone_batch: 1}"
    widths = [
        batch["net_input"]["precomputed_mask"].shape[1] for batch in batches_of(photos, masks)
    ]
    assert sorted(widths) == [16, 18, 18]
    with pytest.raises(TaskdataError, match=r"Set sampler\.multiple=8"):
        batches_of(photos, masks, "task.sampler.multiple=4")
    with pytest.raises(TaskdataError, match="both decide the size"):
        batches_of(photos, "task.transform=copy:copy")


@pytest.mark.slow
def test_a_worker_process_gives_the_same_shapes(photos):
    keys = "task.sampler.size=[16,32]", "task.ratio=2"
    crossed = batches_of(photos, *keys, "dataset={worker_type: process, num_workers: 1}")
    assert frozen(crossed) == frozen(batches_of(photos, *keys))


def test_class_folders_are_cameras_and_held_out_frames_keep_their_numbers(corpus):
    keys = f"task.data={corpus}/image/train", "task.valid_fraction=0.5", "task.input_size=16"
    sampler = "task.sampler={_name: frame, step: 2, cameras: [b]}"
    sides = [
        one_epoch("mae_image_pretraining", *keys, sampler, split=s) for s in ("train", "valid")
    ]
    ids = [index for side in sides for batch in side for index in batch["id"].tolist()]
    assert sorted(ids) == [9, 11, 13, 15, 17]
