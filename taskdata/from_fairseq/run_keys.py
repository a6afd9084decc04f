"""fairseq's general groups: `common`, `dataset`, `checkpoint` and the like."""

from __future__ import annotations

import importlib.util
import os

from taskdata.config.sources import Tree
from taskdata.from_fairseq.section import Section

RUN_DEFAULTS: dict[str, Tree] = {
    "common": {"seed": 1, "log_interval": 100},
    "dataset": {
        "num_workers": 1,
        "max_tokens": None,
        "batch_size": None,
        "required_batch_size_multiple": 8,
        "data_buffer_size": 10,
    },
    "optimization": {"max_update": 0, "max_epoch": 0, "clip_norm": 0.0, "update_freq": [1]},
    "checkpoint": {
        "save_dir": "checkpoints",
        "save_interval_updates": 0,
        "keep_interval_updates": -1,
    },
}

# Keys with no effect here, by group and reason.
_NO_EFFECT = {
    "": {
        "torchrun does the launching, and checkpoint.save_dir is the run's folder": "hydra",
        "training does not read it": "common_eval generation eval_lm interactive scoring bmuf",
        "the text is tokenised already": "bpe tokenizer",
    },
    "common": {
        "data2vec is built in (for your own code, pass --user-dir)": "user_dir",
        "bfloat16 needs no loss scaling or flattened gradients": (
            "min_loss_scale threshold_loss_scale fp16_no_flatten_grads fp16_init_scale "
            "fp16_scale_window fp16_scale_tolerance amp_batch_retries amp_init_scale "
            "amp_scale_window on_cpu_convert_precision"
        ),
        "figures go to the terminal, metrics.jsonl, TensorBoard and Weights & Biases": (
            "log_format log_file aim_repo aim_run_hash azureml_logging reset_logging"
        ),
        "it tunes a part of fairseq that has no counterpart": (
            "empty_cache_freq all_gather_list_size profile suppress_crashes use_plasma_view "
            "plasma_path"
        ),
    },
    "dataset": {
        "samples over max_tokens are left out of every split, and counted": (
            "skip_invalid_size_inputs_valid_test"
        ),
        "validation reads all of each split, with training's batch limits and fixed masks": (
            "ignore_unused_valid_subsets combine_valid_subsets fixed_validation_seed "
            "max_tokens_valid batch_size_valid max_valid_steps"
        ),
        "validation keeps to its interval from the start": "validate_after_updates",
        "the data's format is found by looking": "dataset_impl",
        "every pass is planned anew, an update at a time": (
            "grouped_shuffling update_epoch_batch_itr update_ordered_indices_seed"
        ),
        "training does not read it": "gen_subset num_shards shard_id",
    },
    "optimization": {
        "it tunes a part of fairseq that has no counterpart": "debug_param_names",
    },
    "checkpoint": {
        "keep_interval_updates counts checkpoints of all kinds, and the best is kept too": (
            "no_epoch_checkpoints keep_last_epochs keep_best_checkpoints no_last_checkpoints "
            "keep_interval_updates_pattern"
        ),
        "checkpoints are always saved, whole and in taskdata's format": (
            "no_save no_save_optimizer_state checkpoint_suffix checkpoint_shard_count "
            "load_checkpoint_on_all_dp_ranks"
        ),
        "metrics.jsonl goes on across a resume": "reset_meters",
    },
    "distributed_training": {
        "torchrun starts and connects the ranks": (
            "distributed_num_procs distributed_rank distributed_backend distributed_init_method "
            "distributed_port device_id distributed_no_spawn nprocs_per_node"
        ),
        "the trainer sets DDP and FSDP up itself": (
            "bucket_cap_mb fix_batches_to_gpus find_unused_parameters gradient_as_bucket_view "
            "fast_stat_sync broadcast_buffers zero_sharding no_reshard_after_forward cpu_offload "
            "fp32_reduce_scatter use_sharded_state not_fsdp_flatten_parameters ddp_comm_hook "
            "fp16 memory_efficient_fp16 slowmo_momentum slowmo_base_algorithm localsgd_frequency"
        ),
        "a lost rank is noticed by its silence, not by a slow update": "heartbeat_timeout",
    },
    "criterion": {
        "metrics.jsonl has a fixed set of figures": "log_keys",
        "losses are always summed over the ranks": "can_sum",
    },
    "ema": {
        "the teacher is the only average that is kept": (
            "ema_decay ema_start_update ema_seed_model ema_update_freq ema_fp32"
        ),
    },
}
_SUPPORTS: dict[str, Tree] = {
    "common": {"tpu": False, "model_parallel_size": 1, "quantization_config_path": None},
    "dataset": {"required_seq_len_multiple": 1, "curriculum": 0},
    "optimization": {"stop_min_lr": -1.0, "use_bmuf": False},
    "checkpoint": {"reset_lr_scheduler": False, "optimizer_overrides": "{}", "patience": -1},
    "distributed_training": {"pipeline_model_parallel": False, "tpu": False},
    "ema": {"store_ema": False},
}
_HALF_PRECISION = "fp16", "memory_efficient_fp16", "memory_efficient_bf16", "amp"
_DDP_BACKENDS = "c10d", "legacy_ddp", "no_c10d"


def open_group(root: Section, name: str) -> Section:
    """A group, less the keys that have no effect here or only one value."""
    group = root.group(name) if name else root
    for reason, names in _NO_EFFECT[name].items():
        group.drop(reason, *names.split())
    group.require(_SUPPORTS.get(name, {}))
    return group


def translate_common(common: Section, save_dir: str) -> Tree:
    ours = common.carry({**RUN_DEFAULTS["common"], "bf16": False})
    for name in _HALF_PRECISION:
        if common.take(name, False):
            ours["bf16"] = True
            common.remark(name, "becomes bf16, which needs no loss scale. Weights stay float32.")
    if folder := common.take("tensorboard_logdir", ""):
        if importlib.util.find_spec("tensorboard") is None:
            common.remark("tensorboard_logdir", 'no effect until you "pip install tensorboard".')
        else:
            ours["tensorboard_logdir"] = os.path.join(save_dir, os.path.expanduser(folder))
            if not os.path.isabs(os.path.expanduser(folder)):
                remark = "put inside the run's folder, as Hydra would put it inside its own."
                common.remark("tensorboard_logdir", remark)
    if common.has("wandb_project") and importlib.util.find_spec("wandb") is None:
        del common.values["wandb_project"]
        common.remark("wandb_project", 'no effect until you "pip install wandb".')
    return {**ours, **common.rest()}


def translate_dataset(dataset: Section) -> Tree:
    # fairseq never stops training for a sample that is too long.
    ours = {"ignore_invalid_inputs": True, **dataset.carry(RUN_DEFAULTS["dataset"])}
    return {**ours, **dataset.rest()}


def translate_checkpoint(checkpoint: Section) -> Tree:
    ours = checkpoint.carry({**RUN_DEFAULTS["checkpoint"], "finetune_from_model": None})
    advice = (
        "fairseq's runs cannot be resumed. To start from the weights and the teacher, set "
        "checkpoint.finetune_from_model={}"
    )
    for name, default in (("restore_file", "checkpoint_last.pt"), ("continue_once", "")):
        if (file := checkpoint.take(name, default)) != default:
            raise checkpoint.refusal(name, f"{advice.format(file)} instead.")
    last = os.path.join(os.path.expanduser(ours["save_dir"]), "checkpoint_last.pt")
    if os.path.exists(last) and "finetune_from_model" not in ours:
        cause = f"it holds a run of fairseq's, and {advice.format(last)}, or name another folder."
        raise checkpoint.refusal("save_dir", cause)
    if checkpoint.take("reset_optimizer", False):
        ours["reset_optimizer"] = True
        checkpoint.remark("reset_optimizer", "here the update count and the schedule go on.")
    return {**ours, **checkpoint.rest()}


def translate_distributed(distributed: Section, update_freq: list[int]) -> Tree:
    ours = distributed.carry({"ddp_backend": "pytorch_ddp"})
    if ours["ddp_backend"] in _DDP_BACKENDS:
        ours["ddp_backend"] = "pytorch_ddp"
        distributed.remark("ddp_backend", "becomes pytorch_ddp, which gives the same gradients.")
    if wanted := distributed.take("distributed_world_size", 0):
        remark = "no effect, since torchrun says how many ranks there are."
        ranks = int(os.environ.get("WORLD_SIZE", "1"))
        if ranks != wanted:
            remark += (
                f" An update has {ranks} x {update_freq[-1]} batches in this launch, and would "
                f"have {wanted} x {update_freq[-1]} in fairseq. To match a recipe, keep ranks x "
                "update_freq as its file has it."
            )
        distributed.remark("distributed_world_size", remark)
    return {**ours, **distributed.rest()}
