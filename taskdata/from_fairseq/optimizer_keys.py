"""fairseq's `adam` and `composite` optimizers, and their schedules."""

from __future__ import annotations

from taskdata.config.sources import Tree
from taskdata.from_fairseq.section import Section

_ADAM_DEFAULTS: Tree = {"adam_betas": [0.9, 0.999], "adam_eps": 1e-8, "weight_decay": 0.0}
_DEFAULT_LR = [0.25]


def translate_optimizer(root: Section, optimization: Section, model: Section, length: int) -> Tree:
    """Our `optimizer`, `lr_scheduler` and `optimization.lr`, for a run of `length` updates."""
    optimizer, scheduler = root.group("optimizer"), root.group("lr_scheduler")
    has_lr, lr = optimization.has("lr"), optimization.take("lr", _DEFAULT_LR)
    groups: dict[str, Tree] = {}
    if (name := optimizer.take("_name", "adam")) != "composite":
        adam, schedule, peak = _translate_pair(optimizer, name, scheduler, lr, length)
    else:
        if scheduler.take("_name", "pass_through") != "pass_through" or scheduler.values:
            raise root.refusal(
                "lr_scheduler",
                "a composite optimizer has a schedule for each group. Leave this one as "
                "pass_through, and set keys under optimizer.groups.default.lr_scheduler.",
            )
        optimizer.remark("_name", "composite becomes adam, with the settings of each group.")
        optimizer.drop("fairseq's extra groups get the same settings anyway", "dynamic_groups")
        given = optimizer.group("groups")
        adam, schedule, peak = _translate_group(given, "default", lr, length)
        if model.take("decoder_group", False):
            model.remark("decoder_group", "becomes a pattern of weights' names in that group.")
            own_adam, own_schedule, own_peak = _translate_group(given, "decoder", lr, length)
            groups["decoder"] = {"weights": ["*.decoder.*"], "lr": own_peak}
            if "max_update" in schedule:  # Or the group would inherit it.
                own_schedule.setdefault("max_update", length or None)
            groups["decoder"] |= {**own_adam, **own_schedule}
        given.drop("the model puts no weight in that group", *list(given.values))
        adam |= optimizer.rest()
    if has_lr and lr != [peak]:
        optimization.remark(
            "lr", f"becomes {peak:g}: the optimizer's own rate wins, as in fairseq."
        )
    return {
        # fairseq decays every weight, even those that its model marks as exempt.
        "optimizer": {"decay_vectors": True, "groups": groups, **adam},
        "lr_scheduler": schedule,
        "optimization": {"lr": [peak]},
    }


def _translate_group(
    groups: Section, name: str, lr: list[float], length: int
) -> tuple[Tree, Tree, float]:
    if not groups.has(name):
        raise groups.refusal(name, "the model has weights in this group. Give its settings.")
    group = groups.group(name)
    optimizer, scheduler = group.group("optimizer"), group.group("lr_scheduler")
    lr = group.take("lr", lr)
    if group.has("lr_float"):
        optimizer.drop("the group's lr_float wins", "lr")
        lr = [group.take("lr_float", 0.0)]
    for unknown in [key for key, value in group.values.items() if value is not None]:
        raise group.refusal(unknown, "a group has only lr, lr_float, optimizer and lr_scheduler.")
    kind = optimizer.take("_name", "adam")
    return _translate_pair(optimizer, kind, scheduler, lr, length)


def _translate_pair(
    optimizer: Section, name: str, scheduler: Section, lr: list[float], length: int
) -> tuple[Tree, Tree, float]:
    """Adam's keys, the schedule's, and the peak rate."""
    if name != "adam":
        raise optimizer.refusal("_name", f'"{name}" is not supported. Only adam and composite are.')
    optimizer.require({"fp16_adam_stats": False, "tpu": False})
    optimizer.drop("torch's AdamW does the work", "use_old_adam")
    lr = scheduler.take("lr", optimizer.take("lr", lr))
    if len(lr) != 1:
        raise scheduler.refusal("lr", "one rate is supported, not one for each epoch. Give one.")
    adam = {**optimizer.carry(_ADAM_DEFAULTS), **optimizer.rest()}
    return adam, _translate_schedule(scheduler, lr[0], length), lr[0]


def _translate_schedule(scheduler: Section, peak: float, length: int) -> Tree:
    name, warmup = scheduler.take("_name", "fixed"), scheduler.take("warmup_updates", 0)
    if name == "fixed":
        scheduler.require({"force_anneal": None})
        scheduler.remark("_name", "fixed becomes a cosine that ends at its peak, and so is flat.")
        ours = {"min_lr": peak, "warmup_init_lr": peak / max(warmup, 1)}
        # fairseq's flat schedule reaches its peak an update sooner than its cosine does.
        warmup = max(warmup - 1, 0)
    elif name == "cosine":
        floor = min(scheduler.take("min_lr", 0.0), peak)
        start = scheduler.take("warmup_init_lr", -1.0)
        ours = {"min_lr": floor, "warmup_init_lr": floor if start < 0 else start}
        end, period = scheduler.take("max_update", length), scheduler.take("lr_period_updates", 0.0)
        key, end = (
            ("lr_period_updates", warmup + int(period)) if period > 0 else ("max_update", end)
        )
        if end < length:
            raise scheduler.refusal(
                key, "the cosine would start again, which is not supported. Let it span the run."
            )
        if period > 0:
            scheduler.remark(key, "becomes the schedule's max_update, which counts the warm-up.")
        ours |= {"max_update": end} if end != length else {}
    else:
        raise scheduler.refusal("_name", f'"{name}" is not supported. Only cosine and fixed are.')
    scheduler.drop("the schedule never starts again", "t_mult", "lr_shrink")
    return {"warmup_updates": warmup, **ours, **scheduler.rest()}
