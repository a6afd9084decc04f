import json
import os
import shutil
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from taskdata import TaskdataError
from taskdata.corpus.listing import split_at_colons
from taskdata.modalities.text import raw
from taskdata.modalities.text.binarised import TokenFile, write_idx
from tests.support import files
from tests.support.damage import damaged
from tests.support.loading import iterator, make_task, one_epoch, sources_by_id
from tests.support.text import UNMASKED, words


def overwrite(path, place, data):
    with open(path, "r+b") as file:
        file.seek(place, os.SEEK_END if place < 0 else os.SEEK_SET)
        file.write(data)


@pytest.fixture
def binarised(corpus, tmp_path):
    """A fairseq folder with the corpus's train split."""
    task = make_task("masked_lm", f"task.data={corpus}/text")
    prefix = task.dataset("train")._parts[0].file.prefix
    for extension in ("bin", "idx"):
        shutil.copy(f"{prefix}.{extension}", tmp_path / f"train.{extension}")
    (tmp_path / "dict.txt").write_text(
        "".join(f"{w} 1\n" for w in task.source_dictionary.symbols[4:-1])
    )
    return tmp_path


@pytest.mark.parametrize("folder", ["text", "text/bin"], ids=["raw", "binarised"])
@pytest.mark.parametrize("mode", ["none", "complete", "complete_doc", "eos"])
def test_ids_and_blocks_are_fairseqs(test_data, folder, mode):
    expected = json.loads((test_data / "reference/text/expected.json").read_text())
    task = make_task(
        "masked_lm",
        f"task.data={test_data / 'reference' / folder}",
        f"task.tokens_per_sample={expected['tokens_per_sample']}",
        f"task.sample_break_mode={mode}",
        UNMASKED,
        splits=["valid"],
    )
    assert len(task.source_dictionary) == expected["dictionary_size"]
    assert task.source_dictionary.mask() == expected["mask_index"]
    blocks = sources_by_id(iterator(task, "valid")).values()
    # fairseq makes a sample of a blank line, which only text that it has binarised still gives.
    blank = [0, 2] if (mode, folder) == ("eos", "text") else None
    assert [block.tolist() for block in blocks] == [
        b for b in expected["blocks"][mode] if b != blank
    ]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("{sample_break_mode: none}", ["a </s> </s> b </s>", "c d e f g", "</s>"]),
        ("{sample_break_mode: complete}", ["a </s> </s> b </s>", "c d e f g </s>"]),
        ("{sample_break_mode: complete_doc}", ["a </s>", "b </s>", "c d e f g </s>"]),
        ("{sample_break_mode: eos}", ["a </s>", "b </s>", "c d e f g </s>"]),
        (
            "{sample_break_mode: complete, shorten_method: truncate}",
            ["a </s> </s> b </s>", "c d e f g"],
        ),
        (
            "{sample_break_mode: complete_doc, max_words: 2}",
            ["a </s>", "b </s>", "<unk> " * 5 + "</s>"],
        ),
    ],
)
def test_break_modes(tmp_path, keys, expected):
    (tmp_path / "a.txt").write_text("a\n\nb\nc d e f g\n")
    blocks = words(tmp_path / "a.txt", "task.tokens_per_sample=6", f"task={keys}")
    assert blocks == [f"<s> {block}" for block in expected]


def test_random_crop_reaches_every_part_of_a_long_line(tmp_path):
    (tmp_path / "a.txt").write_text("a b c d\n")
    keys = "task={sample_break_mode: eos, shorten_method: random_crop, tokens_per_sample: 4}"
    crops = {words(tmp_path / "a.txt", keys, epoch=epoch)[0] for epoch in range(1, 15)}
    assert crops == {"<s> a b c", "<s> b c d", "<s> c d </s>"}


def test_a_folder_of_text_files_is_read_in_order_and_changes_are_noticed(tmp_path):
    (tmp_path / "b.txt").write_text("two\r\n", encoding="utf-16")
    (tmp_path / "a.TXT").write_text("one")
    assert words(tmp_path) == ["<s> one </s> two </s>"]
    (tmp_path / "a.TXT").write_text("zero one")
    assert words(tmp_path) == ["<s> zero one </s> two </s>"]


def test_bert_masks_have_their_shares_and_targets_restore_the_text(tmp_path):
    data = f"task.data={files.write_text(tmp_path / 'a.txt', 20_000)}"
    keys = data, "task.sample_break_mode=complete", "task.tokens_per_sample=64"
    masked, plain = one_epoch("masked_lm", *keys), one_epoch("masked_lm", *keys, UNMASKED)
    source, original = (
        torch.cat([batch["net_input"]["source"].ravel() for batch in batches])
        for batches in (masked, plain)
    )
    target = torch.cat([batch["target"].ravel() for batch in masked])
    chosen, mask = target != 1, make_task("masked_lm", data).source_dictionary.mask()
    assert torch.equal(torch.where(chosen, target, source), original)
    assert not chosen[original <= 1].any()
    assert chosen.sum() / (original > 1).sum() == pytest.approx(0.15, abs=0.002)
    assert (source[chosen] == mask).float().mean() == pytest.approx(0.8, abs=0.01)
    assert (source[chosen] == target[chosen]).float().mean() == pytest.approx(0.1, abs=0.01)
    assert source[source != original].min() == 4


def test_masking_is_left_to_the_model_in_a_subtask_or_for_data2vec(corpus):
    def has_target(name, *keys):
        return "target" in one_epoch(name, *keys)[0]

    lone, nested = f"task.data={corpus}/text", f"task.text.data={corpus}/text"
    assert has_target("masked_lm", lone)
    assert not has_target("masked_lm", lone, "model._name=data2vec_multi")
    assert not has_target("multimodal_pretraining", nested)
    assert has_target("multimodal_pretraining", nested, "task.text.skip_masking=false")


def test_text_subtasks_share_one_dictionary_with_the_words_of_all(corpus, tmp_path):
    (tmp_path / "more.txt").write_text("w7 new w3\n")
    more = f"task.extra.more={{_name: masked_lm, data: {tmp_path}/more.txt}}"
    task = make_task("multimodal_pretraining", f"task.text.data={corpus}/text", more)
    (block,) = sources_by_id(b for b in iterator(task) if b["subtask"] == "more").values()
    assert task.source_dictionary.string(block) == "<s> w7 new w3 </s>"


def test_numbered_shards_continue_a_split(binarised, corpus):
    for extension in ("bin", "idx"):
        shutil.copy(binarised / f"train.{extension}", binarised / f"train1.{extension}")
    assert words(binarised) == 2 * words(corpus / "text")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: os.truncate(root / "train.bin", 100), r"train\.bin has 100 bytes"),
        (lambda root: os.truncate(root / "train.idx", 100), r"train\.idx is too short"),
        (lambda root: (root / "train.idx").write_text("text"), "not an index in fairseq's"),
        (lambda root: overwrite(root / "train.idx", 0, b"TNTIDX"), "lazy or cached"),
        (lambda root: overwrite(root / "train.idx", -8, b"\1"), "offsets that disagree"),
        (lambda root: (root / "train.bin").unlink(), r"train\.bin: No such file"),
        (lambda root: (root / "dict.txt").unlink(), r"no dict\.txt"),
        (lambda root: (root / "dict.txt").write_text("a 1\n"), "the dictionary has 6 tokens"),
        (lambda root: (root / "dict.txt").write_text("a 1\nb\n"), r"dict\.txt:2: expected"),
        (lambda root: (root / "dict.txt").write_text("a 1\na 2\n"), '"a" already has an id'),
    ],
)
def test_damaged_binarised_text_is_named(binarised, damage, message):
    damage(binarised)
    with pytest.raises(TaskdataError, match=message):
        words(binarised)


def test_all_of_a_b_c_are_read_and_validation_comes_from_those_that_have_it(tmp_path):
    for name, text in {
        "a/train": "one",
        "b:2/train": "two",
        "b:2/valid": "two one",
        "c": "six",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.txt").write_text(text)
    data = f"{tmp_path}/a:{tmp_path}/b:2:{tmp_path}/c.txt"
    assert words(data) == ["<s> one </s>", "<s> two </s>", "<s> six </s>"]
    assert words(data, split="valid") == ["<s> two one </s>"]
    with pytest.raises(TaskdataError, match="/typo does not exist"):
        words(f"{data}:{tmp_path}/typo")


def test_binarised_shards_need_the_same_dictionary_or_none(binarised, tmp_path_factory):
    other = shutil.copytree(binarised, tmp_path_factory.mktemp("other") / "bin")
    (other / "dict.txt").unlink()
    assert words(f"{binarised}:{other}:{binarised}") == 3 * words(binarised)
    lines = (binarised / "dict.txt").read_text().splitlines()
    (other / "dict.txt").write_text("\n".join(reversed(lines)))
    with pytest.raises(TaskdataError, match="bin was binarised with its own dict"):
        words(f"{binarised}:{other}")


@pytest.mark.parametrize(
    "shards",
    [
        ["s3://host:9000/x"],
        ["https://me:secret@[::1]:80/2024-01-01T10:00/x"],
        ["s3://bucket", "gs://host:1/y", "/local", "relative", "s3://z"],
        ["simplecache::s3://bucket/x", "~/y", "./z"],
        ["run:1", "run", "run:1"],
    ],
)
def test_colons_that_belong_to_an_address_stay_in_it(shards):
    assert split_at_colons(":".join(shards), {"run:1", "run"}.__contains__) == shards


def test_urls_may_be_parted_by_bars_as_in_fairseq():
    assert split_at_colons("s3://a/x|s3://b/y|z", lambda path: False) == [
        "s3://a/x",
        "s3://b/y",
        "z",
    ]


def test_a_long_line_gives_the_same_tokens_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(raw, "_PART_CHARACTERS", 5)
    monkeypatch.setattr(raw, "_BATCH_CHARACTERS", 12)
    line = " ".join(f"w{n}" for n in range(40))
    (tmp_path / "a.txt").write_text(f"{line}\nx\n\n{line}")
    expected = [f"<s> {line} </s>", "<s> x </s>", f"<s> {line} </s>"]
    assert words(tmp_path, "task.sample_break_mode=eos") == expected


@pytest.mark.parametrize("dtype", ["u1", "<i2", "<i4", "<i8", "<u4", "<u8"])
def test_ids_of_any_of_fairseqs_types_are_read(binarised, dtype):
    expected, file = words(binarised), TokenFile(str(binarised / "train"))
    tokens, lengths = file.tokens.astype(dtype), file.line_lengths.copy()
    tokens.tofile(binarised / "train.bin")
    write_idx(binarised / "train.idx", lengths, tokens.dtype)
    assert words(binarised) == expected


@given(data=st.data())
def test_any_damage_to_an_index_gives_tokens_or_our_error(binarised, data):
    shutil.copy(binarised / "train.bin", binarised / "any.bin")
    (binarised / "any.idx").write_bytes(data.draw(damaged((binarised / "train.idx").read_bytes())))
    with suppress(TaskdataError):
        tokens = TokenFile(str(binarised / "any"))
        assert tokens.line_lengths.sum() == len(tokens.tokens)
