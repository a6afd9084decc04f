"""The keys of fairseq's four pretraining tasks."""

from __future__ import annotations

from taskdata.config.sources import Tree, text_of
from taskdata.errors import suggest
from taskdata.from_fairseq.section import Section

MODES = {"audio_pretraining": "audio", "mae_image_pretraining": "image", "masked_lm": "text"}
_MULTIMODAL = "multimodal_pretraining"


def translate_task(task: Section) -> tuple[Tree, dict[str, Tree]]:
    """Our task's config, and the part of it for each modality."""
    name = task.take("_name", "")
    if name in MODES:
        ours = {"_name": name, **_translate_data(task, MODES[name])}
        # fairseq's masked_lm has no such key, and keeps its batches.
        ours.setdefault("rebuild_batches", name != "masked_lm")
        return ours, {MODES[name]: ours}
    if name != _MULTIMODAL:
        choices = suggest(name, [*MODES, _MULTIMODAL])
        cause = f'"{name}" is no task of data2vec 2.0\'s pretraining' if name else "it is not set"
        raise task.refusal("_name", f"{cause}. {choices}")
    modes = list(filter(task.has, MODES.values()))
    if not modes:
        raise task.refusal("_name", "it has no sub-task. Set task.audio, task.image or task.text.")
    parts = {mode: _translate_data(task.group(mode), mode) for mode in modes}
    return {"_name": name, **task.rest(), **parts}, parts


def _translate_data(task: Section, mode: str) -> Tree:
    task.drop("common.seed decides everything", "seed")
    task.require({"subsample": 1.0})
    ours = {"audio": _audio, "image": _image, "text": _text}[mode](task)
    if task.has("precompute_mask_config"):
        masks = task.group("precompute_mask_config")
        masks.require({"mask_dropout": 0.0, "expand_adjacent": False, "non_overlapping": False})
        ours["precompute_mask_config"] = masks.rest()
    return {**ours, **task.rest()}


def _audio(task: Section) -> Tree:
    task.require({"labels": None, "multi_corpus_keys": None, "binarized_dataset": False})
    task.require({"num_batch_buckets": 0, "tpu": False, "post_save_script": None})
    task.drop("there is one corpus", "multi_corpus_sampling_weights")
    task.drop("file names are kept in a mapped index", "text_compression_level")
    return task.carry({"normalize": False, "enable_padding": False, "min_sample_size": None})


def _image(task: Section) -> Tree:
    task.require({"beit_transforms": False, "target_transform": False, "no_transform": False})
    task.require({"multi_data": None, "dataset_type": "imagefolder"})
    task.drop("images are read where they are", "local_cache_path")
    task.drop('a batch\'s input is always "source"', "key")
    return {}


def _text(task: Section) -> Tree:
    ours = task.carry({"tokens_per_sample": 1024, "sample_break_mode": "none"})
    if not task.take("skip_masking", False):
        raise task.refusal(
            "skip_masking", "BERT's masks on top of data2vec's are not supported. Set it to true."
        )
    shares = "mask_prob", "leave_unmasked_prob", "random_token_prob", "freq_weighted_replacement"
    spans = "mask_whole_words", "mask_multiple_length", "mask_stdev"
    task.drop("BERT's masks are off", *shares, *spans)
    form = "include_target_tokens", "include_index", "d2v2_multi"
    task.drop("text batches always have the form that data2vec takes", *form)
    task.require({"shorten_data_split_list": ""})
    ours |= task.carry({"data": None, "shorten_method": "none"})
    if ours["shorten_method"] != "none":
        task.remark("shorten_method", "here it cuts blocks, and in fairseq the lines in them.")
    elif ours["sample_break_mode"] != "none":
        task.remark("sample_break_mode", "here over-long blocks are kept, and in fairseq left out.")
    if ":" in text_of(ours.get("data")).replace("://", ""):
        task.remark("data", "here each pass reads all of the folders, and in fairseq one of them.")
    return {**ours, "skip_masking": True}
