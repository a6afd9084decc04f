"""Files and sentences to a model's input, as its run's validation made it, but sound is whole."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from taskdata.errors import ConfigError, DataError, suggest, summarise
from taskdata.loading.collators import padding_mask
from taskdata.modalities.audio import decoding as audio_decoding
from taskdata.modalities.audio.dataset import AudioConfig, as_waveform, write_normalized
from taskdata.modalities.image import decoding as image_decoding
from taskdata.modalities.image.crops import centre_boxes
from taskdata.modalities.image.dataset import ImageConfig, from_transform, normalised
from taskdata.modalities.image.pictures import Jpeg, Pixels
from taskdata.modalities.text.dataset import TextConfig
from taskdata.modalities.text.dictionary import Dictionary
from taskdata.runs.preprocessing_files import Subtask, parse_kept_dictionary, subtasks_in

_Transform = Callable[[Any], Any] | None


class Preprocessor:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files, self._subtasks = files, subtasks_in(files)
        self._dictionaries: dict[str, Dictionary] = {}

    def __call__(self, inputs: Any, mode: str, transform: _Transform = None) -> dict[str, Any]:
        """The arguments of `extract_features` for one input, or for a list of them.

        An input is a sentence, or a file's path or bytes. `mode` may be a sub-task's name.
        `transform` is the function that the run's key of that name stood for.
        """
        subtask = self._find(str(mode))
        cfg = subtask.config(str(mode))
        if (named := getattr(cfg, "transform", None)) and transform is None:
            raise ConfigError(
                f'The run had the transform "{named}", and a saved file never imports anything. '
                "Pass that function as transform=."
            )
        inputs = list(inputs) if isinstance(inputs, (list, tuple)) else [inputs]
        if not inputs:
            raise DataError("The list of inputs is empty. Give at least one.")
        if isinstance(cfg, TextConfig):
            if transform is not None:
                raise ConfigError("transform is for audio and images. Change the text itself.")
            dictionary = self._dictionary(str(subtask.dictionary))
            batch = _padded(_sentences(inputs, cfg, dictionary), dictionary.pad())
        elif isinstance(cfg, AudioConfig):
            batch = _padded([_of_file(_waveform, each, cfg, transform) for each in inputs], 0)
        else:
            batch = {"source": np.stack([_of_file(_image, e, cfg, transform) for e in inputs])}
        return {
            **{key: torch.from_numpy(rows) for key, rows in batch.items()},
            "mode": subtask.mode,
        }

    def _find(self, name: str) -> Subtask:
        if name in self._subtasks:
            return self._subtasks[name]
        found = {own: each for own, each in self._subtasks.items() if each.mode == name}
        if not found:
            choices = {*self._subtasks, *(each.mode for each in self._subtasks.values())}
            raise ConfigError(f'The model has no mode "{name}". {suggest(name, choices)}')
        first, *others = found.values()
        if any(other != first for other in others):
            raise ConfigError(
                f"The sub-tasks {', '.join(found)} each prepare {name} in their own way. "
                "Give one of those names as the mode."
            )
        return first

    def _dictionary(self, name: str) -> Dictionary:
        if name not in self._dictionaries:  # On use, since a tokenizer needs an extra.
            self._dictionaries[name] = parse_kept_dictionary(self._files, name)
        return self._dictionaries[name]


def _of_file(
    prepare: Callable[[bytes, Any, _Transform], np.ndarray],
    file: Any,
    cfg: Any,
    transform: _Transform,
) -> np.ndarray:
    if not isinstance(file, (str, os.PathLike, bytes)):
        raise DataError(f"Give a file's path or its bytes, not a {type(file).__name__}.")
    name = "The input" if isinstance(file, bytes) else os.fspath(file)
    try:
        data = file if isinstance(file, bytes) else Path(file).expanduser().read_bytes()
        return prepare(data, cfg, transform)
    except (OSError, DataError) as error:
        raise DataError(f"{name}: {summarise(error).rstrip('.')}. Check the file.") from error


def _waveform(data: bytes, cfg: AudioConfig, transform: _Transform) -> np.ndarray:
    waveform, rate, _ = audio_decoding.decode(io.BytesIO(data))
    waveform = audio_decoding.resample(waveform, rate, cfg.sample_rate)
    if not len(waveform):
        raise DataError("it holds no sound")
    if transform is not None:
        waveform = as_waveform(transform(np.array(waveform)))
    row = np.array(waveform)
    if cfg.normalize:
        write_normalized(row, row)
    return row


def _image(data: bytes, cfg: ImageConfig, transform: _Transform) -> np.ndarray:
    if transform is not None:
        image = Image.fromarray(image_decoding.decode(io.BytesIO(data)))
        return from_transform(transform(image), cfg)
    width, height, orientation = image_decoding.probe(io.BytesIO(data))
    picture = (
        Jpeg(data, (width, height), orientation)
        if orientation
        else Pixels(image_decoding.decode(io.BytesIO(data)))
    )
    (box,) = centre_boxes(np.array([picture.size])).tolist()
    crop = picture.crop(box, cfg.input_size).transpose(2, 0, 1)
    return normalised(np.ascontiguousarray(crop), cfg)


def _sentences(texts: list[Any], cfg: TextConfig, dictionary: Dictionary) -> list[np.ndarray]:
    """Each as a line is with sample_break_mode=eos."""
    for text in texts:
        if not isinstance(text, str):
            raise DataError(f"Give the text itself as a str, not a {type(text).__name__}.")
    ids, counts = dictionary.encode([text.strip() for text in texts])
    longest = None if cfg.shorten_method == "none" else cfg.tokens_per_sample
    return [
        np.concatenate([[dictionary.bos()], line, [dictionary.eos()]])[:longest]
        for line in np.split(ids, np.cumsum(counts)[:-1])
    ]


def _padded(rows: list[np.ndarray], filling: int) -> dict[str, np.ndarray]:
    padding = padding_mask(np.array([len(row) for row in rows]))
    source = np.full(padding.shape, filling, rows[0].dtype)
    source[~padding] = np.concatenate(rows)
    # A plugin's model that never saw padding need not take the argument.
    return {"source": source, **({"padding_mask": padding} if padding.any() else {})}
