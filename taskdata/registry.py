"""Components by name: registered by a decorator, and found through entry points on first use."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import importlib_metadata

from taskdata.errors import PluginError, suggest, summarise

_Class = TypeVar("_Class", bound=type)


@dataclass(frozen=True)
class Component:
    name: str
    cls: Any
    config_class: type | None


class Registry:
    """All components of one kind. Nothing is imported until its name is asked for."""

    def __init__(self, kind: str, group: str) -> None:
        self.kind = kind
        self.group = group
        # Keyed by where a class is defined, so that defining it again replaces it.
        self._decorated: dict[tuple[str, str], Component] = {}
        self._entry_points: importlib_metadata.EntryPoints | None = None

    def register(self, name: str, dataclass: type | None = None) -> Callable[[_Class], _Class]:
        """Decorate a class to register it as `name`. `dataclass` declares its config keys."""
        if not isinstance(name, str) or not name or "/" in name:
            raise PluginError(
                f"A {self.kind} needs a name without a slash, not {name!r}: "
                f'write @register_{self.kind}("my_{self.kind}").'
            )
        if dataclass is not None and not (
            isinstance(dataclass, type) and dataclasses.is_dataclass(dataclass)
        ):
            raise PluginError(
                f'The config of {self.kind} "{name}" must be a class with @dataclass on it, '
                f"not {dataclass!r}."
            )

        def decorate(cls: _Class) -> _Class:
            self._decorated[name, _path_of(cls)] = Component(name, cls, dataclass)
            return cls

        return decorate

    def names(self) -> list[str]:
        return sorted({*self._installed().names, *(name for name, _ in self._decorated)})

    def installed(self) -> list[importlib_metadata.EntryPoint]:
        return sorted(self._installed(), key=lambda entry_point: entry_point.name)

    def name_of(self, cls: type) -> str | None:
        """The name under which a class, or a config class, was registered."""
        known = self._decorated.values()
        return next((entry.name for entry in known if cls in (entry.cls, entry.config_class)), None)

    def get(self, name: str) -> Component:
        """The component called `name`, or `distribution/name` where two have one name."""
        providers = self._providers(name)
        if not providers:
            self._entry_points = None  # It may have been installed since we looked.
            providers = self._providers(name)
        if not providers:
            raise PluginError(f'There is no {self.kind} "{name}". {suggest(name, self.names())}')
        if len(providers) > 1:
            raise PluginError(
                f'{len(providers)} providers have a {self.kind} "{name}": '
                f"{', '.join(sorted(providers))}. Rename one, or pick one as DISTRIBUTION/{name}."
            )
        return next(iter(providers.values()))

    def _providers(self, wanted: str) -> dict[str, Component]:
        distribution, _, name = wanted.rpartition("/")
        providers = {}
        for entry_point in self._installed().select(name=name):
            owner = entry_point.dist.name if entry_point.dist else entry_point.module
            if distribution in ("", owner):
                providers[f"{owner}/{name}"] = self._load(entry_point, owner)
        if not distribution:
            installed = {_path_of(component.cls) for component in providers.values()}
            for (decorated_name, path), component in self._decorated.items():
                if decorated_name == name and path not in installed:
                    providers[path] = component
        return providers

    def _load(self, entry_point: importlib_metadata.EntryPoint, owner: str) -> Component:
        name = entry_point.name
        subject = f'The {self.kind} "{name}" from {owner} ({entry_point.value})'
        try:
            target = entry_point.load()
        except Exception as error:
            raise PluginError(
                f"{subject} cannot be imported: {summarise(error)}. Mend or reinstall {owner}."
            ) from error
        if not isinstance(target, type):
            raise PluginError(f'{subject} is not a class. Write its entry point as "module:Class".')
        decorated = (entry for entry in self._decorated.values() if entry.cls is target)
        return Component(name, target, next((entry.config_class for entry in decorated), None))

    def _installed(self) -> importlib_metadata.EntryPoints:
        if self._entry_points is None:
            self._entry_points = importlib_metadata.entry_points(group=self.group)
        return self._entry_points


def _path_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


TASKS = Registry("task", "taskdata.tasks")
DATASETS = Registry("dataset", "taskdata.datasets")
SAMPLERS = Registry("sampler", "taskdata.samplers")
COLLATORS = Registry("collator", "taskdata.collators")
STORAGE = Registry("storage", "taskdata.storage")
MODELS = Registry("model", "taskdata.models")
ENCODERS = Registry("encoder", "taskdata.encoders")
EVALUATORS = Registry("evaluator", "taskdata.evaluators")
REGISTRIES = (TASKS, DATASETS, SAMPLERS, COLLATORS, STORAGE, MODELS, ENCODERS, EVALUATORS)

register_task = TASKS.register
register_dataset = DATASETS.register
register_sampler = SAMPLERS.register
register_collator = COLLATORS.register
register_storage = STORAGE.register
register_model = MODELS.register
register_encoder = ENCODERS.register
register_evaluator = EVALUATORS.register
