"""transformers' `Trainer` on one of taskdata's iterators, with an exact resume."""

from __future__ import annotations

import copy
import functools
import json
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint, unwrap_peft_model

import taskdata
from taskdata_hf.inputs import IGNORED_LABEL, LABEL_KEYS, inputs_for

Batches = taskdata.GroupedEpochBatchIterator
# Among the callbacks' states, so that one file has the update count and the place in the data.
_STATE_KEY = "taskdata"


class Trainer(transformers.Trainer):
    """Takes an iterator as its `train_dataset`. All else is as in `transformers.Trainer`.

    Example:
        batches = taskdata.build_loader(dataset, batch_size=8, update_freq=4)
        arguments = TrainingArguments("run", gradient_accumulation_steps=4)
        Trainer(model, arguments, train_dataset=batches).train(resume_from_checkpoint=True)
    """

    args: transformers.TrainingArguments

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if not isinstance(self.train_dataset, Batches):
            raise taskdata.ConfigError(
                f"train_dataset is a {type(self.train_dataset).__name__}. Pass an iterator from "
                "taskdata.build_loader or a task's get_batch_iterator."
            )
        valid = self.eval_dataset
        for dataset in valid.values() if isinstance(valid, dict) else [valid]:
            _refuse_iterator(dataset)
        self._batches: Batches = self.train_dataset
        self._first_state: dict[str, Any] | None = None
        self._resumed_state: dict[str, Any] = {}
        self._updates_made = 0
        self._weights: deque[float] = deque()
        self._weight = 1.0
        self._caller_places_data = self.args.ignore_data_skip
        self.args = copy.copy(self.args)
        self.args.ignore_data_skip = True
        self.callback_handler.callbacks.insert(0, _Bookkeeping(self._batches))
        # Not by overriding it: a subclass's own loss must be weighted too.
        self.compute_loss: Callable[..., Any] = self._weighted(self.compute_loss)

    def model_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """What `compute_loss` gets of a batch, and so by default the model's arguments."""
        model = unwrap_peft_model(self.accelerator.unwrap_model(self.model))
        return inputs_for(model, batch, self.label_names, self.args.remove_unused_columns)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = get_last_checkpoint(self.args.output_dir) or True
        if self._first_state is None:
            self._first_state = self._batches.state_dict()
        elif not resume_from_checkpoint:
            self._batches.load_state_dict(self._first_state)  # Each call is a run of its own.
        self._updates_made = 0
        if resume_from_checkpoint and resume_from_checkpoint is not True:
            self._resume_data(Path(resume_from_checkpoint, "trainer_state.json"))
        self._resumed_state = self._batches.state_dict()
        with self._batches:
            return super().train(resume_from_checkpoint, *arguments, **keywords)

    def get_train_dataloader(self) -> Any:
        # auto_find_batch_size begins again after a failure, with this call.
        if self.is_in_train and self._batches.state_dict() != self._resumed_state:
            self._batches.load_state_dict(self._resumed_state)
        return _Epochs(self._batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        _refuse_iterator(eval_dataset)
        return super().get_eval_dataloader(eval_dataset)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        args = copy.copy(args)
        if args.max_steps <= 0:
            left = _updates_until(self._batches, args.num_train_epochs)
            args.max_steps = self._updates_made + left
        is_done = self._updates_made >= args.max_steps
        args.max_steps = max(args.max_steps, 1)
        epochs, *others = super().set_initial_training_values(args, dataloader)
        return (0 if is_done else epochs, *others)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        steps = self._batches.update_freq
        if steps != self.args.gradient_accumulation_steps:
            raise taskdata.ConfigError(
                f"gradient_accumulation_steps is {self.args.gradient_accumulation_steps}, and the "
                f"iterator's update_freq is {steps}. Make them equal, in every epoch."
            )
        batches = list(islice(epoch_iterator, steps))
        inputs = list(map(self.model_inputs, batches))
        samples = [0 if batch["filler"] else batch["nsentences"] for batch in batches]
        counted = (own if n else _unlabelled(own) for own, n in zip(inputs, samples, strict=True))
        _, labels = super().get_batch_samples(counted, steps, device)
        self._weights = deque(self._loss_weights(samples, labels is not None, device))
        return inputs, labels

    def training_step(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        self._weight = self._weights.popleft()
        try:
            return super().training_step(*arguments, **keywords)
        finally:
            self._weight = 1.0

    def _loss_weights(self, samples: list[int], by_label: bool, device: Any) -> list[float]:
        """A filler weighs nothing. Batches' means are weighted into the mean of the update."""
        is_summed = getattr(self, "loss_is_scaled_for_ga", None)
        if is_summed is None:
            is_summed = by_label or self.compute_loss_func is not None
        if is_summed:
            return [float(count > 0) for count in samples]
        total = self.accelerator.reduce(torch.tensor(sum(samples), device=device), "sum")
        batches = len(samples) * self.accelerator.num_processes
        return [count * batches / max(int(total), 1) for count in samples]

    def _weighted(self, compute_loss: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compute_loss)
        def weighted(*arguments: Any, **keywords: Any) -> Any:
            loss = compute_loss(*arguments, **keywords)
            return loss if self._weight == 1 else loss * self._weight

        return weighted

    def _resume_data(self, path: Path) -> None:
        try:
            saved = json.loads(path.read_bytes())
            self._updates_made = saved["global_step"]
            state = (saved.get("stateful_callbacks") or {}).get(_STATE_KEY)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise taskdata.DataError(
                f"{path}: {error!r}. Resume from another checkpoint."
            ) from None
        if state is not None:
            self._batches.load_state_dict(state, self._updates_made)
        elif not self._caller_places_data:
            raise taskdata.ConfigError(
                f"{path} has no place in the data, as another trainer wrote it. Place the "
                f"iterator with load_state_dict or seek({self._updates_made}), and set "
                "ignore_data_skip=True."
            )


class _Epochs:
    """It has no length: transformers would hold every epoch to that of the first."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[dict[str, Any]]:
        while not len(self._batches):  # transformers takes an empty epoch for the data's end.
            next(iter(self._batches), None)
        return iter(self._batches)


class _Bookkeeping(transformers.TrainerCallback):
    """Gives transformers the iterator's place and epoch after each update."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._record(state)

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._record(state)
        control.should_epoch_stop |= self._batches.end_of_epoch()

    def _record(self, state: Any) -> None:
        place = state.stateful_callbacks[_STATE_KEY] = self._batches.state_dict()
        done = place["updates_in_epoch"]
        state.epoch = place["epoch"] - 1.0 + (done and done / _updates_in_epoch(self._batches))


def _updates_in_epoch(batches: Batches) -> int:
    return len(batches) // batches.update_freq


def _updates_until(batches: Batches, epochs: float) -> int:
    """From here to the end of this many epochs, which may differ in length. No sample is read."""
    place, lengths = batches.state_dict(), {batches.next_epoch_idx: _updates_in_epoch(batches)}
    batches.seek(update := 0)
    while (epoch := batches.next_epoch_idx) < epochs + 1:
        lengths.setdefault(epoch, length := _updates_in_epoch(batches))
        if length:
            batches.seek(update := update + length)
        else:
            next(iter(batches), None)
    batches.load_state_dict(place)
    later = (number for number in lengths if place["epoch"] <= number < epochs + 1)
    total = sum(math.ceil(lengths[number] * min(epochs + 1 - number, 1)) for number in later)
    return max(total - place["updates_in_epoch"], 0)


def _unlabelled(inputs: Mapping[str, Any]) -> dict[str, Any]:
    keys = (key for key in LABEL_KEYS if torch.is_tensor(inputs.get(key)))
    return {**inputs, **{key: torch.full(inputs[key].shape, IGNORED_LABEL) for key in keys}}


def _refuse_iterator(dataset: Any) -> None:
    if isinstance(dataset, Batches):
        raise taskdata.ConfigError(
            "transformers' evaluation would count an iterator's fillers, and needs batches of one "
            "size. Pass the dataset itself as eval_dataset."
        )
