import wave

import numpy as np
import pytest
import torch
from PIL import Image

import taskdata

MODEL = "model={embed_dim: 16, depth: 2, num_heads: 2, encoder_dropout: 0.1, ema_decay: 0.99}"
PATCHES = "model.modalities.video.patch_size=4"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, write_video):
    """The videos are pans across blurred colours, and some are shorter than a clip."""
    root, random = tmp_path_factory.mktemp("four"), np.random.RandomState(0)
    for name in ("audio", "image"):
        (root / name).mkdir()
    for n in range(10):
        scene = Image.fromarray(random.randint(0, 256, (2, 3, 3), np.uint8)).resize((64, 32))
        frames = [np.array(scene.crop((x, 0, x + 32, 32))) for x in range(3 + 2 * n)]
        write_video(root / f"video/{n}.mp4", frames, rate=8)
        if n < 4:
            scene.save(root / f"image/{n}.png")
            with wave.open(str(root / f"audio/{n}.wav"), "w") as sound:
                sound.setparams((1, 2, 16_000, 0, "NONE", ""))
                sound.writeframes(random.bytes(8000))
    (root / "text.txt").write_text("".join(f"w{n} w{n % 3} w{n % 5}\n" for n in range(12)))
    return root


@pytest.fixture
def video(corpus):
    keys = "input_size: 16, clip_frames: 6, batch_size: 4, valid_fraction: 0.2"
    return f"{{_name: video_pretraining, data: {corpus}/video, {keys}}}"


@pytest.fixture
def four(corpus, video):
    return [
        "--task=multimodal_pretraining",
        f"task.audio={{data: {corpus}/audio, batch_size: 4}}",
        f"task.image={{data: {corpus}/image, input_size: 32}}",
        f"task.text={{data: {corpus}/text.txt, tokens_per_sample: 16}}",
        f"task.extra.video={video}",
        MODEL,
        PATCHES,
        "model.modalities.image={patch_size: 8, mask_prob: 0.6}",
        "lr_scheduler.max_update=8",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("masks", "workers"), [("null", "{num_workers: 0}"), ("{}", "{worker_type: process}")]
)
def test_video_trains_beside_the_other_three_and_resumes_exactly(four, train, masks, workers):
    keys = *four, f"task.extra.video.precompute_mask_config={masks}", "dataset.num_workers=1"
    keys += ("dataset.validate_interval=0", "checkpoint.save_interval=0")
    unbroken = train(*keys, "optimization.max_update=8", name="unbroken")
    assert {name for name, _ in unbroken.losses()} == {"audio", "image", "text", "video"}
    assert [name for name, _ in unbroken.losses("valid")] == ["video"]

    train(*keys, "optimization.max_update=3")
    resumed = train(*keys, "optimization.max_update=8", f"dataset={workers}")
    assert "Resuming" in resumed.output
    assert resumed.losses() == unbroken.losses()
    assert resumed.weights() == unbroken.weights()


@pytest.mark.slow
def test_the_loss_falls(video, train):
    keys = "optimization={max_update: 40, lr: [0.005]}", "checkpoint.save_interval=0"
    run = train(f"task={video}", MODEL, PATCHES, *keys, "dataset.disable_validation=true")
    losses = [loss for _, loss in run.losses()]
    assert np.mean(losses[-6:]) < 0.85 * np.mean(losses[:6])


def test_a_clips_features_and_loss_do_not_depend_on_its_padding(video, train):
    run = train(f"task={video}", MODEL, PATCHES, "optimization.max_update=1")
    model, clips = taskdata.load_model(run.folder), torch.randn(1, 6, 3, 16, 16)
    padding = torch.arange(6)[None] >= 3
    alone = model.extract_features(clips[:, :3])["x"]
    assert alone.shape == (1, 2 * 16, 16)
    padded = model.extract_features(clips, padding_mask=padding)["x"]
    torch.testing.assert_close(padded[:, :32], alone)
    losses = []
    for inputs in ({"source": clips[:, :3]}, {"source": clips, "padding_mask": padding}):
        torch.manual_seed(0)
        losses.append(model(**inputs))
    assert losses[0].count == losses[1].count == 2 * 2 * 13  # Clones, times and masked patches.
    torch.testing.assert_close(losses[0].total, losses[1].total)
    with pytest.raises(taskdata.DataError, match="Resize them"):
        model(clips[..., :8])


def test_patches_that_do_not_fit_are_refused(video, train):
    run = train(f"task={video}", "model.modalities.video.patch_size=5")
    assert "input_size (16) must be a multiple of patch_size (5)" in run.refusal()
