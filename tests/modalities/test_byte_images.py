"""`dtype: uint8`: batches hold bytes, and all that takes them sees what it would as floats."""

import json
import sys

import pytest
import torch

import taskdata
from taskdata import TaskdataError
from taskdata.loading.byte_images import normalised_batch
from tests.support import commands, files, objectives
from tests.support.loading import frozen, iterator, make_task, one_epoch

IMAGES = "mae_image_pretraining", "task={input_size: 32, batch_size: 4, std: [0.2, 0.3, 0.7]}"
BYTES = "task.dtype=uint8"


def corner(image):
    return image.crop((0, 0, 32, 32))


def two_corners(image):
    return [corner(image), corner(image.rotate(180))]


def zeros(image):
    return torch.zeros(3, 32, 32)


@pytest.mark.parametrize(
    "keys",
    [
        "{data: ROOT}",
        "{data: ROOT, echo: 2, precompute_mask_config: {patch_size: 8}}",
        "{data: ROOT, sampler: {_name: image_size, multiple: 8}}",
        f"{{data: ROOT, transform: '{__name__}:corner'}}",
        f"{{data: ROOT, train_transform: '{__name__}:two_corners'}}",
        "{corpora: {a: {data: ROOT/train/a}, b: {data: ROOT/train/b}}}",
    ],
)
def test_bytes_are_normalised_to_the_very_floats(corpus, keys):
    keys = f"task={keys}".replace("ROOT", str(corpus / "image"))
    as_bytes = one_epoch(*IMAGES, keys, BYTES)
    for inputs in (batch["net_input"] for batch in as_bytes):
        assert (inputs["source"].dtype, inputs["source"].is_contiguous()) == (torch.uint8, True)
    assert frozen(list(map(normalised_batch, as_bytes))) == frozen(one_epoch(*IMAGES, keys))


def test_each_paired_field_has_its_own_dtype_and_statistics(table):
    def epoch(first, second):
        fields = (
            f"a: {{_name: image, column: image, input_size: 32, dtype: {first}}}, "
            f"b: {{_name: image, column: image, input_size: 16, mean: [0, 0, 1], dtype: {second}}}"
        )
        keys = f"task={{{objectives.source(table)}, fields: {{{fields}}}, batch_size: 4}}"
        return one_epoch("paired", keys)

    expected = frozen(epoch("float32", "float32"))
    for dtypes in ("uint8", "uint8"), ("float32", "uint8"), ("uint8", "float32"):
        batches = epoch(*dtypes)
        found = [str(field["source"].dtype) for field in batches[0]["fields"].values()]
        assert found == [f"torch.{dtype}" for dtype in dtypes]
        assert frozen(list(map(normalised_batch, batches))) == expected


def test_corpora_cannot_differ_in_dtype(corpus):
    keys = (
        f"task.corpora={{a: {{data: {corpus}/image, dtype: uint8}}, b: {{data: {corpus}/image}}}}"
    )
    with pytest.raises(TaskdataError, match="dtype"):
        one_epoch(*IMAGES, keys)


def test_a_transform_that_gives_tensors_is_refused(corpus):
    with pytest.raises(TaskdataError, match="Return a PIL image, or remove dtype"):
        one_epoch(*IMAGES, f"task={{data: {corpus}/image, transform: '{__name__}:zeros'}}", BYTES)


def test_a_saved_place_holds_under_the_other_dtype(corpus):
    keys = *IMAGES, f"task.data={corpus}/image"
    with iterator(make_task(*keys)) as floats, iterator(make_task(*keys, BYTES)) as as_bytes:
        next(stream := iter(floats))
        as_bytes.load_state_dict(floats.state_dict())
        assert frozen(list(map(normalised_batch, as_bytes))) == frozen(list(stream))


@pytest.fixture(scope="module")
def runs(table, tmp_path_factory):
    """Pretraining, classes and captions, with validation, under each dtype."""
    folders = {}
    for dtype in ("float32", "uint8"):
        folder = folders[dtype] = tmp_path_factory.mktemp(dtype)
        own = objectives.subtasks(table)
        arguments = [
            "--task=multimodal_pretraining",
            f"task.image={{{objectives.source(table)}, input_size: 32, batch_size: 3}}",
            *(f"task.extra.{name}={own[name]}" for name in ("captions", "kinds")),
            *(f"task.extra.{name}.fields.image.dtype={dtype}" for name in ("captions", "kinds")),
            f"task.image.dtype={dtype}",
            *objectives.TINY,
            "optimization={max_epoch: 1, update_freq: 2}",
            "dataset.num_workers=0",
            f"checkpoint.save_dir={folder}",
        ]
        commands.run_training(arguments).succeeded()
    return folders


@pytest.mark.slow
def test_runs_end_with_the_same_weights_and_predictions(runs, table, command):
    floats, as_bytes = (taskdata.load_model(folder).state_dict() for folder in runs.values())
    assert frozen(dict(floats)) == frozen(dict(as_bytes))
    picture = table / "media/valid-00.png"
    for subtask in ("image", "kinds"):
        first, second = (
            command("predict", r, picture, f"--subtask={subtask}") for r in runs.values()
        )
        assert json.loads(first) == json.loads(second)


@pytest.mark.slow
def test_in_an_own_loop_the_model_takes_all_of_net_input_and_refuses_bare_bytes(runs, corpus):
    model, keys = taskdata.load_model(runs["uint8"]), (*IMAGES, f"task.data={corpus}/image")
    floats, as_bytes = (one_epoch(*keys, *more)[0]["net_input"] for more in ((), (BYTES,)))
    assert torch.equal(*(model.extract_features(**given)["x"] for given in (floats, as_bytes)))
    totals = []
    for given in floats, as_bytes:
        torch.manual_seed(0)
        totals.append(model(**given).total)
    assert torch.equal(*totals)
    with pytest.raises(TaskdataError, match="pass all of the batch's net_input"):
        model.extract_features(as_bytes["source"], "image")


def test_preview_shows_the_same_pictures_and_check_finds_the_same(corpus, tmp_path, command):
    keys = "--task=mae_image_pretraining", IMAGES[1], f"task.data={corpus}/image"
    pictures, findings = [], []
    for dtype in ("task.dtype=float32", BYTES):
        command("preview", *keys, dtype, "--batches=1", "--out", page := tmp_path / "page.html")
        pictures.append([part for part in page.read_text().split('"') if part[:10] == "data:image"])
        findings.append(command("check", *keys, dtype, f"task.transform={__name__}:corner"))
    assert len(pictures[0]) >= 4
    assert pictures[0] == pictures[1]
    assert findings[0] == findings[1]


@pytest.mark.parametrize(("preload", "most"), [("false", 90), ("decoded", 40)])
def test_few_calls_are_made_for_each_photo(tmp_path, preload, most):
    """Each holds the GIL, which is what caps the threads."""

    def calls(batch_size):
        keys = f"task={{data: {tmp_path}, batch_size: {batch_size}, preload: {preload}}}"
        stream, events = iterator(make_task(*IMAGES, keys, BYTES), num_workers=0).endless(), []
        next(stream)
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            next(stream)
        finally:
            sys.setprofile(None)
        return events.count("call") + events.count("c_call")

    for n in range(40):
        files.write_image(tmp_path / f"{n}.jpg", (40, 40), seed=n)
    assert (calls(20) - calls(4)) / 16 <= most
