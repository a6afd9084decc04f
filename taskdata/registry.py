"""Components by name: registered by a decorator, and found through entry points on first use."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import importlib_metadata

from taskdata.errors import PluginError, suggest, summarise

_Class = TypeVar("_Class", bound=type)
_CLASS_PATH = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
# Set while names come from a saved file: the provider that it records for each (kind, name).
_stored: ContextVar[Mapping[tuple[str, str], str] | None] = ContextVar("stored", default=None)
OWN_COMPONENT = "If it is your own, install it or pass its file as --user-dir."
#: The top-level modules that `--user-dir` has imported.
user_modules: set[str] = set()


class Provider(NamedTuple):
    """An installed distribution, or with no version, a module that was only imported."""

    name: str
    version: str = ""


@dataclass(frozen=True)
class Component:
    name: str
    cls: Any
    config_class: type | None
    provider: Provider


class _Installed(NamedTuple):
    entry_point: importlib_metadata.EntryPoint
    provider: Provider


class Registry:
    """All components of one kind. Nothing is imported until its name is asked for."""

    def __init__(self, kind: str, group: str, base: str | None = None) -> None:
        self.kind = kind
        self.group = group
        self._base = base
        # Keyed by name and by where the class is defined, so that defining it again replaces it.
        self._decorated: dict[tuple[str, str], Component] = {}
        self._adopted: dict[str, type] = {}
        #: In a worker process: how to get the components that its parent had registered.
        self.inherited: dict[str, Callable[[], Component]] = {}
        self._found: list[_Installed] | None = None
        self._unreadable: dict[str, str] = {}

    def register(self, name: str, dataclass: type | None = None) -> Callable[[_Class], _Class]:
        """Makes a class available by name, in configs and on the command line.

        The decorator runs when its module is imported. An installed package should also declare the
        class as an entry point, so that it is found without an import.

        Args:
            name: What a config calls the component. It may not contain a slash or a colon.
            dataclass: Declares the component's config keys. The class gets an instance of it as
                `cfg`, and its `check()` method, if it has one, runs when the config is loaded. By
                default it is the class's `config_class`.

        Returns:
            A decorator that returns the class unchanged.

        Raises:
            ConfigError: The name is not allowed, or `dataclass` is not a dataclass.

        Example:
            >>> @dataclass
            ... class StrideConfig:
            ...     step: int = taskdata.setting(2, "Takes every step-th sample.", at_least=1)
            >>> @taskdata.register_sampler("stride", dataclass=StrideConfig)
            ... class Stride(taskdata.Sampler):
            ...     def order(self, random):
            ...         return self.samples.ids[:: self.cfg.step]
            >>> batches = taskdata.build_loader(range(9), 4, sampler={"_name": "stride", "step": 3})
            >>> [batch["id"].tolist() for batch in batches]
            [[0, 3, 6]]
        """
        if not isinstance(name, str) or not name or "/" in name or ":" in name:
            raise PluginError(
                f"A {self.kind} needs a name without a slash or colon, not {name!r}: "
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
            # A module that is run from its file need not be in sys.modules.
            namespace = sys._getframe(1).f_globals
            home = namespace if namespace.get("__name__") == cls.__module__ else None
            component = Component(name, cls, dataclass, Provider(cls.__module__))
            self._decorated[name, _origin(cls, home)] = component
            return cls

        return decorate

    def adopt(self, cls: type) -> str:
        """A name for a class that is at hand, even one defined inside a function."""
        self._adopted[_path_of(cls)] = cls
        return _path_of(cls)

    def names(self) -> list[str]:
        return sorted({name for name, _ in self.providers()} | self.inherited.keys())

    def spellings(self) -> list[str]:
        """What to `get` for each component, also where several providers have one name."""
        providers = self.providers()
        counts = Counter(name for name, _ in providers)
        paths = {(c.name, c.provider): _path_of(c.cls) for c in self._decorated.values()}
        return [
            name if counts[name] == 1 else paths.get((name, by), f"{by.name}/{name}")
            for name, by in providers
        ] + sorted(self.inherited.keys() - counts.keys())

    def providers(self) -> list[tuple[str, Provider]]:
        """Each name with each of its providers, found without importing any."""
        installed = self._installed()
        declared = {(point.name, point.module.partition(".")[0]) for point, _ in installed}
        imported = {
            (entry.name, entry.provider)
            for entry in self._decorated.values()
            if (entry.name, entry.provider.name.partition(".")[0]) not in declared
        }
        return sorted({(point.name, provider) for point, provider in installed} | imported)

    def name_of(self, cls: type) -> str | None:
        """The name under which a class, or a config class, was registered."""
        known = self._decorated.values()
        return next((entry.name for entry in known if cls in (entry.cls, entry.config_class)), None)

    def get(self, name: str) -> Component:
        """The component called `name`, `distribution/name` or `package.module:Class`."""
        if ":" in name:
            return self._by_path(name)
        if not self.has(name):
            if name in self.inherited:
                return self.inherited[name]()
            choices = self.names()
            if "/" in name:
                choices = [f"{by.name}/{point.name}" for point, by in self._installed()]
            unread = "".join(
                f" The entry points of {owner} cannot be read: {cause}."
                for owner, cause in self._unreadable.items()
            )
            raise PluginError(
                f'There is no {self.kind} "{name}". {suggest(name, choices)}'
                f"{unread or f' {OWN_COMPONENT}'}"
            )
        return self._by_name(name)

    def buildable(self, name: str) -> Any:
        """A component's class, or an error that says why there can be no instance of it."""
        cls = self.get(name).cls
        subject = f'The {self.kind} "{name}" ({getattr(cls, "__name__", cls)})'
        if self._base and not self._is_of_kind(cls):
            raise PluginError(f"{subject} must be a class derived from taskdata.{self._base}.")
        if inspect.isabstract(cls):
            missing = ", ".join(sorted(cls.__abstractmethods__))
            raise PluginError(f"{subject} lacks {missing}. Its base class says what each must do.")
        return cls

    def has(self, name: str) -> bool:
        """Whether anything provides `name` or `distribution/name`, without importing it."""
        if self._matching(name) or any(name == known for known, _ in self._decorated):
            return True
        self._found = None  # It may have been installed since we looked.
        importlib.invalidate_caches()
        return bool(self._matching(name))

    def _matching(self, wanted: str) -> list[_Installed]:
        distribution, _, name = wanted.rpartition("/")
        return [
            entry
            for entry in self._installed()
            if entry.entry_point.name == name
            and (not distribution or _canonical(distribution) == _canonical(entry.provider.name))
        ]

    def _by_name(self, wanted: str) -> Component:
        name, installed = short_name(wanted), self._matching(wanted)
        recorded = (_stored.get() or {}).get((self.kind, wanted))
        installed = [entry for entry in installed if entry.provider.name == recorded] or installed
        if len(installed) > 1:
            raise self._ambiguous(name, [f"{by.name}/{name}" for _, by in installed])
        found = {f"{entry.provider.name}/{name}": self._load(entry) for entry in installed}
        if name == wanted:
            origins = {_origin(component.cls) for component in found.values()}
            for (decorated_name, origin), component in self._decorated.items():
                if decorated_name == name and origin not in origins:
                    found[_path_of(component.cls)] = component
        if len(found) > 1:
            raise self._ambiguous(name, list(found))
        return next(iter(found.values()))

    def _ambiguous(self, name: str, spellings: list[str]) -> PluginError:
        return PluginError(
            f'{len(spellings)} providers have a {self.kind} "{name}": '
            f"{', '.join(sorted(spellings))}. Write one of those in place of the name."
        )

    def _load(self, installed: _Installed) -> Component:
        entry_point, provider = installed
        name, owner = entry_point.name, provider.name
        subject = f'The {self.kind} "{name}" from {owner} ({entry_point.value})'
        try:
            target = entry_point.load()
        except (Exception, SystemExit) as error:
            raise PluginError(
                f"{subject} cannot be imported: {summarise(error)}. Mend or reinstall {owner}."
            ) from error
        if not isinstance(target, type):
            raise PluginError(f'{subject} is not a class. Write its entry point as "module:Class".')
        return Component(name, target, self._config_class(target, name), provider)

    def _by_path(self, path: str) -> Component:
        subject = f'The {self.kind} "{path}"'
        module = path.partition(":")[0]
        # With no base class to tell by, a saved file could call any class that has a length.
        vouched_for = self._base or module.partition(".")[0] in user_modules
        if _stored.get() is not None and not (module in sys.modules and vouched_for):
            how = "import it first, or pass" if self._base else "pass"
            raise PluginError(
                f"{subject} is named by a saved file, which never imports anything. If you trust "
                f"{module}, {how} its file as --user-dir."
            )
        target = self._adopted.get(path) or _follow(path, subject)
        if not self._is_of_kind(target):
            wanted = f"derived from taskdata.{self._base}" if self._base else "with __len__"
            raise PluginError(f"{subject} must be a class {wanted}.")
        return Component(short_name(path), target, self._config_class(target), Provider(module))

    def _is_of_kind(self, target: Any) -> bool:
        if not isinstance(target, type):
            return False
        if self._base is None:
            return hasattr(target, "__len__")
        # By name, since the base classes are in the layers below this one.
        ours = (base for base in target.__mro__ if base.__module__.startswith("taskdata."))
        return any(base.__name__.removeprefix("Base") == self._base for base in ours)

    def _config_class(self, cls: type, name: str = "") -> type | None:
        """A class may be registered under several names, each with a config of its own."""
        by_name = {c.name: c.config_class for c in self._decorated.values() if c.cls is cls}
        return by_name.get(name, next(iter(by_name.values()), None))

    def _installed(self) -> list[_Installed]:
        """One distribution at a time, so that a malformed one takes no other with it."""
        if self._found is None:
            by_owner: dict[str, list[_Installed]] = {}
            unreadable = {}
            for distribution in importlib_metadata.distributions():
                try:
                    if self.group not in (distribution.read_text("entry_points.txt") or ""):
                        continue
                    provider = Provider(distribution.name, distribution.version)
                    points = distribution.entry_points.select(group=self.group)
                    entries = [_Installed(point, provider) for point in points if point.module]
                except Exception as error:
                    unreadable[_folder_name(distribution)] = summarise(error)
                else:  # Of two copies, the first on sys.path is the one that is imported.
                    by_owner.setdefault(_canonical(provider.name), entries)
            self._unreadable = unreadable
            self._found = [entry for entries in by_owner.values() for entry in entries]
        return self._found


@contextmanager
def stored_names(providers: Mapping[tuple[str, str], str] | None = None) -> Iterator[None]:
    """For names read from a checkpoint or a run's folder: a class's path then imports nothing."""
    token = _stored.set(providers or {})
    try:
        yield
    finally:
        _stored.reset(token)


def short_name(name: str) -> str:
    """A component's name without its distribution or module."""
    return re.split("[/:]", name)[-1]


def _path_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _follow(path: str, subject: str) -> Any:
    if not _CLASS_PATH.fullmatch(path):
        raise PluginError(f"{subject} is no name. Write a class as package.module:Class.")
    module, _, qualified = path.partition(":")
    is_stored = _stored.get() is not None
    try:
        target: Any = sys.modules[module] if is_stored else importlib.import_module(module)
        for part in qualified.split("."):
            # A module's __getattr__ may import.
            target = vars(target)[part] if is_stored else getattr(target, part)
    except (Exception, SystemExit) as error:
        raise PluginError(
            f"{subject} cannot be imported: {summarise(error)}. Check the spelling, and that "
            "its package is installed, on PYTHONPATH or given as --user-dir."
        ) from error
    return target


_real_path = functools.cache(os.path.realpath)


def _origin(cls: type, namespace: dict[str, Any] | None = None) -> str:
    """Where a class is defined: the same under whatever name its file was imported."""
    if namespace is None:
        namespace = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    if file := namespace.get("__file__"):
        return f"{_real_path(file)}:{cls.__qualname__}"
    return cls.__module__  # In a notebook, the cell that ran last wins, even with a new class.


def _canonical(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution).lower()


def _folder_name(distribution: object) -> str:
    """Names a distribution whose metadata may be what is broken."""
    return os.path.basename(str(getattr(distribution, "_path", "a distribution")))


TASKS = Registry("task", "taskdata.tasks", "Task")
DATASETS = Registry("dataset", "taskdata.datasets")
SAMPLERS = Registry("sampler", "taskdata.samplers", "Sampler")
COLLATORS = Registry("collator", "taskdata.collators", "Collator")
STORAGE = Registry("storage", "taskdata.storage", "Storage")
FORMATS = Registry("format", "taskdata.formats", "Format")
FIELDS = Registry("field", "taskdata.fields", "Field")
MODELS = Registry("model", "taskdata.models", "Model")
ENCODERS = Registry("encoder", "taskdata.encoders", "Encoder")
CRITERIA = Registry("criterion", "taskdata.criteria", "Criterion")
EVALUATORS = Registry("evaluator", "taskdata.evaluators", "Evaluator")
OPTIMIZERS = Registry("optimizer", "taskdata.optimizers", "Optimizer")
LR_SCHEDULERS = Registry("lr_scheduler", "taskdata.lr_schedulers", "LRScheduler")
REGISTRIES = (
    TASKS,
    DATASETS,
    SAMPLERS,
    COLLATORS,
    STORAGE,
    FORMATS,
    FIELDS,
    MODELS,
    ENCODERS,
    CRITERIA,
    EVALUATORS,
    OPTIMIZERS,
    LR_SCHEDULERS,
)

register_task = TASKS.register
register_dataset = DATASETS.register
register_sampler = SAMPLERS.register
register_collator = COLLATORS.register
register_storage = STORAGE.register
register_format = FORMATS.register
register_field = FIELDS.register
register_model = MODELS.register
register_encoder = ENCODERS.register
register_criterion = CRITERIA.register
register_evaluator = EVALUATORS.register
register_optimizer = OPTIMIZERS.register
register_lr_scheduler = LR_SCHEDULERS.register
