"""A data2vec 2.0 checkpoint of fairseq's, as a model or as the start of a run."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from taskdata.config.parsing import component_config
from taskdata.config.sources import Tree, leaves, merge
from taskdata.corpus.formats.text import DICTIONARY_FILE
from taskdata.errors import StateError, TaskdataError
from taskdata.from_fairseq.model_keys import open_model, translate_model
from taskdata.from_fairseq.pickles import plain_config, read_torch_file
from taskdata.from_fairseq.section import Source
from taskdata.modalities import Modality
from taskdata.modalities.image.dataset import patch_grid
from taskdata.modalities.text.dictionary_choice import read_dictionary
from taskdata.models.data2vec import Data2VecMultiConfig, Data2VecMultiModel
from taskdata.models.encoders.image import GridPositions
from taskdata.registry import MODELS
from taskdata.storage.store import open_storage

logger = logging.getLogger(__name__)

_TOKENS = "encoders.text.frontend.tokens.weight"
_TOKEN_POSITIONS = "encoders.text.frontend.positions"
_PATCH_POSITIONS = "encoders.image.context.positions.table"
_FIRST_POSITION = 2  # fairseq counts positions from after the id of <pad>.
_DISAGREE = "Only whole pretraining checkpoints of fairseq's own data2vec_multi can be opened."

_RENAMES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"^(\d)", r"blocks.\1"),  # A teacher of the shared blocks alone.
    (r"^modality_encoders\.(\w+)", lambda found: f"encoders.{found[1].lower()}"),
    (r"\.(attn|mlp)\.", "."),
    (r"local_encoder\.conv_layers\.(\d+)\.0", r"frontend.convs.\1"),
    (r"local_encoder\.conv_layers\.(\d+)\.2\.1", r"frontend.norms.\1"),
    (r"project_features\.1|local_encoder\.layernorm_embedding", "frontend.norm"),
    (r"project_features\.2|local_encoder\.(0\.)?proj", "frontend.proj"),
    (r"local_encoder\.1", "frontend.resize"),
    (r"local_encoder\.embed_tokens", "frontend.tokens"),
    (r"local_encoder\.embed_positions\.weight", "frontend.positions"),
    (r"fixed_positional_encoder\.positions", "context.positions.table"),
    (
        r"relative_positional_encoder\.(\d{1,4})\.0",
        lambda found: f"context.positions.{int(found[1]) - 1}.conv",
    ),
    (r"context_encoder\.blocks", "context.prenet"),
    (r"context_encoder", "context"),
    (r"(alibi_scale|extra_tokens)", r"context.\1"),
    (r"decoder\.blocks\.(\d+)\.0", r"decoder.layers.\1.conv"),
    (r"decoder\.proj\.(weight|bias)", r"decoder.proj.0.\1"),
]
_LAYER_COUNTS = ("depth", "decoder_layers", "projection_layers")
_HALF_PRECISION_ERROR = 0.01


class FoundDictionary(NamedTuple):
    folder: Path
    symbols: list[str]

    @property
    def is_of_numbers(self) -> bool:
        """RoBERTa's `dict.txt` has no words, but the ids that a tokenizer gave."""
        return 2 * sum(map(str.isdigit, self.symbols)) > len(self.symbols)


@dataclass(frozen=True)
class FairseqCheckpoint:
    path: Path
    #: The config of our model that computes the same.
    config: Tree
    student: dict[str, torch.Tensor]
    teacher: dict[str, torch.Tensor]
    update: int
    remarks: list[str]
    #: The folders of the text that it was trained on, on the machine that it was trained on.
    text_folders: list[str]

    @property
    def vocab_size(self) -> int | None:
        return self.config["modalities"].get("text", {}).get("vocab_size")

    def find_dictionary(self) -> FoundDictionary | None:
        """The file lacks it. Released models have it beside them, and runs in their data."""
        folders = [self.path.parent, *map(Path, self.text_folders)] if self.vocab_size else []
        for path in filter(os.path.isfile, (folder / DICTIONARY_FILE for folder in folders)):
            with suppress(OSError, TaskdataError):
                store = open_storage(str(path))
                if len(dictionary := read_dictionary(store, store.root)) == self.vocab_size:
                    return FoundDictionary(path.parent, dictionary.symbols)
        return None

    def model(self) -> Data2VecMultiModel:
        tensors = self.tensors()
        with torch.random.fork_rng(devices=[]):
            model = self._build()
        model.load_state_dict(tensors)
        model.num_updates = self.update
        # The table is ours but for rounding. In float16 that is enough to move the features.
        for name, table in model.named_buffers():
            if (saved := self.student.get(_student_name(name))) is not None:
                table.copy_(saved.reshape(table.shape))
        return model

    def tensors(self) -> dict[str, torch.Tensor]:
        """The state dict of the model, teacher included."""
        with _blaming(self.path):
            with torch.device("meta"):
                shapes = {name: w.shape for name, w in self._build().state_dict().items()}
            tensors = _arranged(self.student, self.teacher, shapes)
            self._check_patch_positions()
        for remark in self.remarks:
            logger.warning("%s: %s", self.path, remark)
        return tensors

    def _build(self) -> Data2VecMultiModel:
        shared = {key: self.config[key] for key in Data2VecMultiConfig.shared_keys}
        each = {"modalities": dict.fromkeys(self.config["modalities"], shared)}
        return Data2VecMultiModel(component_config(MODELS, merge(self.config, each), "model"))

    def _check_patch_positions(self) -> None:
        if (saved := self.student.get(_PATCH_POSITIONS)) is None:
            return
        image = self.config["modalities"]["image"]
        grid = patch_grid(image["input_size"], image["patch_size"])
        usual = GridPositions(grid, self.config["embed_dim"]).get_buffer("table")
        if saved.numel() != usual.numel():
            raise StateError("its table of image positions does not fit its input_size.")
        if (saved.reshape(usual.shape) - usual).abs().max() > _HALF_PRECISION_ERROR:
            self.remarks.append(
                "its table of image positions is not the usual one. load_model uses it, but a "
                "run that starts from this file computes the usual one."
            )


def is_fairseq_file(path: str | os.PathLike[str]) -> bool:
    """Our own checkpoints and exports are folders, whose files are not torch.save's."""
    path = Path(path).expanduser()
    return path.is_file() and path.suffix not in (".json", ".safetensors", ".txt", ".yaml")


def read_checkpoint(path: str | os.PathLike[str]) -> FairseqCheckpoint:
    path = Path(path).expanduser()
    with _blaming(path):
        saved = read_torch_file(path)
        if not isinstance(saved, Mapping) or not isinstance(saved.get("model"), Mapping):
            raise StateError('it is not a checkpoint of fairseq\'s, which has "cfg" and "model".')
        student, ema = _renamed(saved["model"]), saved["model"].get("_ema")
        folders = _text_folders(cfg := _saved_config(saved))
        source = Source(cfg, is_saved=True)
        config = _model_config(source, student)
        teacher = _renamed(ema) if isinstance(ema, Mapping) else {}
        remarks = source.report()
        if not teacher:
            remarks.append("it holds no teacher, so that starts as a copy of the student.")
        return FairseqCheckpoint(
            path, config, student, teacher, _last_update(saved), remarks, folders
        )


def _saved_config(saved: Mapping[str, Any]) -> Tree:
    if isinstance(cfg := plain_config(saved.get("cfg")), dict) and isinstance(
        cfg.get("model"), dict
    ):
        model = cfg["model"]
    elif isinstance(model := plain_config(saved.get("args")), dict):  # From before Hydra.
        cfg = {}
    else:
        raise StateError('it holds no config. A checkpoint of fairseq\'s has "cfg" or "args".')
    name = model.get("_name") or model.get("arch")
    return {**cfg, "model": {**model, "_name": name, "arch": None}}


def _text_folders(cfg: Tree) -> list[str]:
    """Only absolute paths: a relative one started from another working folder."""
    given = dict(leaves(cfg))
    data = given.get("task.text.data") or given.get("task.data") or given.get("model.data")
    return [folder for folder in str(data).split(":") if folder[:1] == "/" and folder[:2] != "//"]


def _model_config(source: Source, student: Mapping[str, torch.Tensor]) -> Tree:
    root = source.root()
    task, max_update = root.group("task"), root.group("optimization").take("max_update", 0)
    # cfg.model lists every modality, but only those in use have weights.
    modes = [str(m) for m in Modality if any(name.startswith(f"encoders.{m}.") for name in student)]
    precomputed = {
        mode: (task.group(mode) if task.has(mode) else task).has("precompute_mask_config")
        for mode in modes
    }
    config = translate_model(open_model(root), precomputed, max_update)
    if not modes:
        raise StateError("it has the weights of no modality's encoder.")
    encoders = config["modalities"]
    if "image" in modes:
        encoders["image"].setdefault("input_size", 224)
    for key, name in (
        ("vocab_size", _TOKENS),
        ("max_source_positions", _TOKEN_POSITIONS),
    ):
        if name in student and student[name].ndim:
            encoders["text"][key] = len(student[name])
    for key, value in leaves(config, "model."):
        if key.endswith(_LAYER_COUNTS) and value > len(student):  # Building it could take hours.
            raise StateError(f"{key} is {value}, but there are only {len(student)} weights.")
    return {**config, "supported_modalities": modes}


def _last_update(saved: Mapping[str, Any]) -> int:
    history = saved.get("optimizer_history")
    last = history[-1] if isinstance(history, list) and history else None
    update = last.get("num_updates") if isinstance(last, Mapping) else None
    return update if isinstance(update, int) else 0


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Whatever is wrong in a checkpoint is the file's fault, not that of the user's config."""
    try:
        yield
    except TaskdataError as error:
        raise StateError(f"{path}: {error}") from None


def _renamed(saved: Mapping[Any, Any]) -> dict[str, torch.Tensor]:
    """The tensors of a student or a teacher, both under the names of our student's."""
    tensors = {}
    for name, tensor in saved.items():
        if isinstance(name, str) and isinstance(tensor, torch.Tensor):
            for pattern, replacement in _RENAMES:
                name = re.sub(pattern, replacement, name)
            is_offset = name == _TOKEN_POSITIONS and tensor.ndim
            tensors[name] = (tensor[_FIRST_POSITION:] if is_offset else tensor).detach()
    return tensors


def _student_name(name: str) -> str:
    """The student's weight that a teacher's follows."""
    name = re.sub(r"^teacher\.(context|frontend)s\.(\w+)", r"encoders.\2.\1", name)
    return name.removeprefix("teacher.")


def _arranged(
    student: Mapping[str, torch.Tensor],
    teacher: Mapping[str, torch.Tensor],
    shapes: Mapping[str, torch.Size],
) -> dict[str, torch.Tensor]:
    """A tensor for each of our model's `shapes`. What the teacher lacks is the student's."""
    if extra := sorted({*student, *teacher} - {*shapes, _PATCH_POSITIONS}):
        raise StateError(f"its config has no place for the weight {extra[0]}. {_DISAGREE}")
    tensors = {}
    for name, shape in shapes.items():
        source = _student_name(name)
        tensor = teacher[source] if source != name and source in teacher else student.get(source)
        if tensor is None:
            raise StateError(f"it lacks the weight {name}, which its config needs. {_DISAGREE}")
        # Our convolutions over time are 2-D, with a height of 1.
        if [n for n in tensor.shape if n != 1] != [n for n in shape if n != 1]:
            raise StateError(
                f"its weight {name} is {tuple(tensor.shape)}, but its config makes that "
                f"{tuple(shape)}. {_DISAGREE}"
            )
        tensors[name] = tensor.reshape(shape)
    return tensors
