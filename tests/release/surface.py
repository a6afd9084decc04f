"""Lists what users' programs may rely on: names, signatures, components, flags and config keys.

At a release, `python -m tests.release.surface` freezes the list under its version.
"""

import argparse
import dataclasses
import enum
import inspect
import re
from pathlib import Path

import importlib_metadata

import taskdata
from docs.config_reference import public_keys
from taskdata import testing
from taskdata.cli import main, train
from taskdata.cli.console import add_debug_flag
from taskdata.evaluation.results import Results
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.models.data2vec import Data2VecMultiModel
from taskdata.models.masked_lm import MaskedLMModel
from taskdata.planning.samplers.base import Samples
from taskdata.tasks.config import TaskContext

FROZEN = Path(__file__).with_name("surfaces")
# A class's public members, less those that it inherits. All fields of a config are public.
MEMBERS = {
    "Collator": "__call__ __init__ cfg",
    "CorpusFile": "address beside lines open records",
    "Criterion": "__init__ build_heads cfg classes evaluator feature_size features forward "
    "input_fields pooled_features predict",
    "Dataset": "__len__ address default_limits describe describe_lengths encoder_settings "
    "field_class fingerprint inspect_samples load mode sizes too_long_advice transform",
    "Draw": "ids keys shape training uniform",
    "Encoder": "__init__ build_frontend cfg config_class count_positions draw_masks grid",
    "Entry": "__new__ is_folder name size version",
    "Evaluator": "__init__ cfg directions evaluate fit_split needs",
    "Field": "__init__ cfg colours each_input extensions fault_kinds load preprocess probe "
    "sample_rate saved_keys size transform",
    "FileDataset": "__init__ cfg changed class_folders classes decode each_file extensions headers "
    "labels probe targets",
    "Format": "companions extensions recognises rows version",
    "GroupedEpochBatchIterator": "__enter__ __iter__ __len__ addresses check_accumulation close "
    "end_of_epoch endless epoch load_state_dict next_epoch_idx next_epoch_itr seek skipped "
    "state_dict update_freq",
    "Inspection": "digest fault",
    "LRScheduler": "__init__ cfg length peak rate",
    "Lengths": "crop limit of sizes_per_second unit",
    "Limits": "batch_size max_tokens multiple",
    "Loss": "__init__ by_sample count stats total",
    "MaskSettings": "__init__",
    "Model": "__init__ architecture_keys cfg config_for encoder_per_mode finish_update host_inputs "
    "layer_depths mask_drawer num_updates sample_features shard_units teacher_names "
    "token_weight_names with_encoders",
    "Objective": "__init__ forward look_ahead model",
    "Optimizer": "__init__ build cfg",
    "Reference": "__new__ channels duration length path start start_time",
    "ResultDump": "__enter__ __init__ add",
    "Sampler": "__init__ cfg fingerprint keeps_order limits order samples",
    "Storage": "__init__ cfg is_remote list read stat",
    "Task": "__init__ cfg config_class context dataset datasets default_model encoder_settings "
    "get_batch_iterator load_dataset max_positions modality sample_results setup_task "
    "source_dictionary supported_modalities target_dictionary",
}
# Objects that users are handed, and whose classes they never name.
HANDED = {
    "Evaluator.evaluate(results)": (Results, "__iter__ __len__ classes features fit subtask"),
    "Sampler.samples": (Samples, "dataset ids only sizes"),
    "Task.context": (TaskContext, "model own_split storage"),
    "Task.source_dictionary": (Dictionary, "__len__ bos eos index mask pad string symbols unk"),
    "load_model(data2vec_multi)": (Data2VecMultiModel, "extract_features forward"),
    "load_model(masked_lm)": (MaskedLMModel, "extract_features forward"),
}


def _signature(function):
    """Without annotations, whose spelling binds nobody, and options that start with `_`."""
    signature = inspect.signature(function)
    public = (p for p in signature.parameters.values() if p.default is p.empty or p.name[0] != "_")
    bare = [p.replace(annotation=p.empty) for p in public]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def _members(cls, names):
    for name in names.split():
        member = inspect.getattr_static(cls, name, None)
        function = getattr(member, "__func__", member)
        if inspect.isfunction(function):
            yield name + _signature(function)
        elif hasattr(cls, name) or _is_set_on_instances(cls, name):
            yield name


def _is_set_on_instances(cls, name):
    assigned = re.search(rf"self\.{name}\b[^=\n(]* = ", inspect.getsource(cls))
    return assigned or name in inspect.get_annotations(cls)


def _bases(cls):
    """The nearest that a user can name."""
    for base in cls.__bases__:
        is_private = base.__module__.startswith("taskdata.") and base.__name__ not in dir(taskdata)
        yield from _bases(base) if is_private else [base.__name__]


def _names():
    for module in (taskdata, testing):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if isinstance(value, enum.EnumMeta):
                yield from (f"{path}.{member.name} = {member.value}" for member in value)
            elif inspect.isclass(value):
                yield f"{path}({', '.join(_bases(value))})"
                yield from (f"{path}.{own}" for own in _members(value, MEMBERS.get(name, "")))
                if name.endswith("Config"):
                    yield from (f"{path}.{field.name}" for field in dataclasses.fields(value))
            else:
                yield path + _signature(value)
    for path, (cls, names) in HANDED.items():
        yield from (f"taskdata.{path}: {own}" for own in _members(cls, names))


def _entry_points():
    points = importlib_metadata.distribution("taskdata").entry_points
    return sorted(f"[{point.group}] {point.name}" for point in points)


def _flags():
    parsers = {"taskdata-train": train._parser()}
    for name, command in main.COMMANDS.items():
        command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
        add_debug_flag(parser)
        parsers[f"taskdata {name}"] = parser
    while parsers:
        parser = parsers.pop(command := next(iter(parsers)))
        for action in parser._actions:
            if isinstance(action.choices, dict):
                parsers |= {f"{command} {name}": own for name, own in action.choices.items()}
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            yield f"{command} {' '.join(action.option_strings) or action.dest.upper()}{choices}"


def _keys():
    for heading, keys in public_keys():
        for key in keys:
            yield f"[{heading}] {key.key} = {key.default}"
            if choices := re.search(r"One of: (.*)\.$", key.help):
                yield f"[{heading}] {key.key} in {{{choices[1]}}}"


def surface():
    return [*_names(), *_entry_points(), *_flags(), *_keys()]


if __name__ == "__main__":
    with open(FROZEN / f"{taskdata.__version__}.txt", "x") as file:
        print(*surface(), sep="\n", file=file)
