import numpy as np
import pytest
import torch
from PIL import Image

import taskdata
from taskdata_hf.inputs import inputs_for
from taskdata_hf.vit_mae import VitMaeConfig, VitMaeModel

SIZES = {
    "patch_size": 8,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "decoder_hidden_size": 32,
    "decoder_num_hidden_layers": 1,
    "decoder_intermediate_size": 64,
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Noisy copies of one random picture: only its position tells what a patch holds."""
    root, random = tmp_path_factory.mktemp("photos"), np.random.RandomState(0)
    picture = random.randint(0, 200, (32, 32, 3))
    for n in range(32):
        noisy = picture + random.randint(0, 56, picture.shape)
        Image.fromarray(noisy.astype(np.uint8)).save(root / f"{n}.png")
    return root


@pytest.fixture
def mae(photos):
    return [
        "--task=mae_image_pretraining",
        f"task={{data: {photos}, input_size: 32, batch_size: 8, valid_fraction: 0.2}}",
        f"model={ {'_name': 'vit_mae', **SIZES} }",
    ]


@pytest.fixture
def model():
    torch.manual_seed(0)
    return VitMaeModel(VitMaeConfig(image_size=32, **SIZES)).eval()


@pytest.mark.slow
def test_the_loss_falls_below_what_a_model_without_positions_can_reach(mae, train):
    keys = "optimization={max_update: 100, lr: [0.01]}", "task={min_crop_scale: 1, flip_prob: 0}"
    run = train(*mae, *keys, "checkpoint.save_interval=0", "dataset.validate_interval=0")
    losses = [loss for _, loss in run.losses()]
    # One guess for all 12 masked patches of an image would leave 11/12 of their variance.
    assert losses[0] > 0.95
    assert np.mean(losses[-10:]) < 0.6
    assert len(run.losses("valid")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("masks", ["null", "{}", "{mask_length: 2, clone_batch: 2}"])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(mae, train, masks):
    keys = [*mae, f"task.precompute_mask_config={masks}", "model.hidden_dropout_prob=0.1"]
    keys += ["lr_scheduler.max_update=4", "dataset.disable_validation=true"]
    unbroken = train(*keys, "optimization.max_update=4", name="unbroken")
    halfway = train(*keys, "optimization.max_update=2").weights()
    torch.manual_seed(99)
    resumed = train(*keys, "optimization.max_update=4")
    assert "Resuming" in resumed.output
    assert resumed.losses() == unbroken.losses()
    assert resumed.weights() == unbroken.weights() != halfway


def test_weights_and_masks_follow_the_runs_seed(mae, train):
    keys = *mae, "optimization.max_update=1", "dataset.disable_validation=true"
    runs = [train(*keys, f"common.seed={seed}", name=str(n)) for n, seed in enumerate((1, 1, 2))]
    assert runs[0].weights() == runs[1].weights() != runs[2].weights()


def test_a_trained_model_opens_and_goes_back_to_transformers(mae, train, tmp_path):
    from transformers import ViTMAEModel

    model = taskdata.load_model(train(*mae, "optimization.max_update=2").folder)
    model.mae.save_pretrained(tmp_path / "hf")
    theirs = ViTMAEModel.from_pretrained(tmp_path / "hf", mask_ratio=0.0)
    images = torch.randn(2, 3, 32, 32)
    expected = theirs(images, noise=torch.arange(16.0).repeat(2, 1)).last_hidden_state[:, 1:]
    torch.testing.assert_close(model.extract_features(images)["x"], expected)
    assert model(images).count == 2 * 12


def test_position_tables_are_those_that_transformers_means_to_have(model):
    decoder = model.mae.decoder
    ours = decoder.decoder_pos_embed.clone()
    decoder.decoder_pos_embed = torch.nn.Parameter(torch.zeros_like(ours), requires_grad=False)
    decoder.initialize_weights(16)
    torch.testing.assert_close(ours, decoder.decoder_pos_embed)
    assert torch.equal(model.mae.vit.embeddings.position_embeddings, ours)


def test_a_precomputed_mask_is_what_is_hidden_and_scored(model):
    images, masked = torch.randn(1, 3, 32, 32), np.zeros((2, 16), bool)
    masked[0, :5] = masked[1, -5:] = True
    outputs = []
    model.mae.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    assert model(images, precomputed_mask=masked).count == 10
    images[:, :, :8] += 1  # The first four patches.
    model(images, precomputed_mask=masked)
    assert np.array_equal(outputs[0].mask, masked)
    assert torch.equal(outputs[0].logits[0], outputs[1].logits[0])
    assert not torch.equal(outputs[0].logits[1], outputs[1].logits[1])


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.image_size=64", "images are 32 pixels"),
        ("model.patch_size=5", "patches of 5"),
        ("model.mask_ratio=0.99", "none of 16 patches visible"),
        ("model.decoder_hidden_size=30", "decoder_hidden_size (30) must be a multiple"),
        ("task.precompute_mask_config.patch_size=16", "Leave patch_size out"),
    ],
)
def test_keys_that_do_not_fit_are_refused(mae, train, key, message):
    assert message in train(*mae, key).refusal()


def test_another_modality_is_refused(train, tmp_path):
    (tmp_path / "text.txt").write_text("some words\n")
    run = train("--task=masked_lm", f"task.data={tmp_path}/text.txt", "model._name=vit_mae")
    assert "takes only images, but the task has text" in run.refusal()


def test_bytes_give_the_very_features_and_inputs_that_floats_give(photos, model):
    def first_batch(dtype):
        keys = "task._name=mae_image_pretraining", f"task={{data: {photos}, input_size: 32}}"
        task = taskdata.setup_task(taskdata.load_config(None, [*keys, f"task.dtype={dtype}"]))
        task.load_dataset("train")
        with task.get_batch_iterator(task.dataset("train")) as batches:
            return next(iter(batches))

    both = first_batch("float32"), first_batch("uint8")
    assert torch.equal(*(model.extract_features(**batch["net_input"])["x"] for batch in both))
    assert torch.equal(*(inputs_for(model.mae, batch, (), True)["pixel_values"] for batch in both))
    with pytest.raises(taskdata.DataError, match="pass all of the batch's net_input"):
        model(both[1]["net_input"]["source"])
