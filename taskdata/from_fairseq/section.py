"""Reads a fairseq config group by group, so that each key is carried over, reported or refused."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from taskdata.config.parsing import convert
from taskdata.config.schema import join
from taskdata.config.sources import MAX_DEPTH, Scalar, Tree, place_of, text_of, value_at
from taskdata.errors import ConfigError, blame

_INTERPOLATION = re.compile(r"\$\{([^${}]*)\}")
_VARIABLE = re.compile(r"(?:oc\.)?env:\s*(\w+)\s*(?:,\s*(['\"]?)(.*?)\2\s*)?")
_MAX_TEXT = 1 << 16


@dataclass
class Source:
    """A whole config, and what there is to say about its keys."""

    tree: Tree
    #: What an interpolation finds where `tree` has nothing.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    #: A checkpoint's config is data: it never reads the environment, nor sets keys of ours.
    is_saved: bool = False
    #: The keys that each remark is about.
    remarks: dict[str, list[str]] = field(default_factory=dict)
    _referents: dict[str, Any] = field(default_factory=dict)

    def root(self) -> Section:
        return Section(self, "", dict(self.tree))

    def report(self) -> list[str]:
        return [f"{', '.join(keys)}: {remark}" for remark, keys in self.remarks.items()]

    def resolve(self, value: Any, depth: int = 0) -> Any:
        """`value` with its `${other.key}` and `${env:NAME,default}` filled in."""
        if depth > MAX_DEPTH:
            raise ConfigError("its interpolations go round in a circle. Give one of them a value.")
        if isinstance(value, Mapping):
            return {name: self.resolve(entry, depth + 1) for name, entry in value.items()}
        if isinstance(value, list):
            return [self.resolve(entry, depth + 1) for entry in value]
        text = text_of(value)
        if text == "???":
            raise ConfigError("it has no value. Give it one, as KEY=VALUE.")
        if whole := _INTERPOLATION.fullmatch(text):
            return self._referent(whole[1], depth)
        if "${" not in text:
            return value
        while part := _INTERPOLATION.search(text):
            filling = text_of(self._referent(part[1], depth))
            text = text[: part.start()] + filling + text[part.end() :]
            if len(text) > _MAX_TEXT:
                raise ConfigError(f"its interpolations make over {_MAX_TEXT:,} characters.")
        if "${" in text:
            raise ConfigError(f'"{text[:80]}" has an interpolation that is not closed.')
        return replace(value, text=text) if isinstance(value, Scalar) else text

    def _referent(self, name: str, depth: int) -> Any:
        if name not in self._referents:
            self._referents[name] = self._look_up(name.strip(), depth)
        return self._referents[name]

    def _look_up(self, name: str, depth: int) -> Any:
        if (variable := _VARIABLE.fullmatch(name)) and not self.is_saved:
            text = os.environ.get(variable[1], variable[3])
            if text is None or "${" in text:
                raise ConfigError(f"set the environment variable {variable[1]} to plain text.")
            return None if text == "null" else Scalar(text)
        for tree in (self.tree, self.defaults):
            try:
                value = value_at(tree, name.split("."))
            except LookupError:
                continue
            if not isinstance(value, Mapping):
                value = self.resolve(value, depth + 1)
                items = value if isinstance(value, list) else []
                # Lists of references to lists could double at each step.
                if not any(isinstance(item, list | dict) for item in items):
                    return value
        raise ConfigError(f"${{{name}}} names no plain value of this config. Write the value out.")


@dataclass
class Section:
    """A group of keys. Reading a key uses it up, and `rest` has those that nothing has read."""

    source: Source
    path: str
    values: Tree

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def group(self, name: str) -> Section:
        """A bare name stands for a group with that `_name`."""
        values = self.values.pop(name, None)
        if not isinstance(values, Mapping):
            values = {} if values is None else {"_name": values}
        return Section(self.source, join(self.path, name), dict(values))

    def take(self, name: str, default: Any) -> Any:
        """A key's value, of the type of `default`. If that is None, it stays as it was written."""
        with blame(self._where(name)):
            value = self.source.resolve(self.values.pop(name, None))
        if value is None or default is None:
            return default if value is None else value
        if isinstance(default, list) and (text := text_of(value)).startswith(("(", "[")):
            # fairseq's users write lists as text too, such as "(0.9, 0.98)".
            value = value if isinstance(value, list) else [*map(Scalar, text[1:-1].split(","))]
        kind: Any = type(default[0] if isinstance(default, list) else default)
        hint = list[kind] if isinstance(default, list) else kind
        return convert(hint, value, join(self.path, name))

    def carry(self, defaults: Mapping[str, Any]) -> Tree:
        """Keys that mean the same here, with fairseq's defaults for those left out."""
        values = {name: self.take(name, default) for name, default in defaults.items()}
        return {name: value for name, value in values.items() if value is not None}

    def require(self, supported: Mapping[str, Any], only_in_training: bool = False) -> None:
        """Keys of which we have one value alone. A saved model opens if only training differs."""
        for name, wanted in supported.items():
            where, is_given = self._where(name), name in self.values
            if (value := self.take(name, wanted)) == wanted:
                if is_given:
                    self.remark(name, "dropped, since that is how taskdata always works.")
            elif only_in_training and self.source.is_saved:
                self.warn(name, "not supported, so further training goes without.")
            else:
                raise ConfigError(
                    f"{where} is {_spell(value)}, which taskdata cannot reproduce. "
                    f"It supports only {_spell(wanted)}."
                )

    def drop(self, reason: str, *names: str) -> None:
        """Keys with no effect here. They are never resolved, so their variables need not be set."""
        for name in names:
            if self.values.pop(name, None) is not None:
                self.remark(name, f"no effect, since {reason}.")

    def remark(self, name: str, remark: str) -> None:
        """A saved config has every key, and none that its user has just chosen."""
        if not self.source.is_saved:
            self.warn(name, remark)

    def warn(self, name: str, remark: str) -> None:
        self.source.remarks.setdefault(remark, []).append(join(self.path, name))

    def refusal(self, name: str, cause: str) -> ConfigError:
        return ConfigError(f"{self._where(name)}: {cause}")

    def rest(self) -> Tree:
        """Keys that are ours, or mistakes. Our own config tells which."""
        if not self.source.is_saved:
            return {name: self.take(name, None) for name in list(self.values)}
        # The released models were saved by code with more keys than fairseq has ever had.
        for name in [name for name, value in self.values.items() if value]:
            self.warn(name, "unknown to fairseq's published model too, and ignored as it is there.")
        return {}

    def _where(self, name: str) -> str:
        return place_of(self.values.get(name)) + join(self.path, name)


def _spell(value: Any) -> str:
    if isinstance(value, (dict, list)):
        return "set"
    return {"None": "null", "True": "true", "False": "false"}.get(text := text_of(value), text)
