"""Keeps what a test registers from reaching the tests after it."""

from contextlib import contextmanager

from taskdata.registry import REGISTRIES


@contextmanager
def temporary_components():
    """Ours and our plugins' stay: one first imported in here would never register again."""
    before = {registry: dict(registry._decorated) for registry in REGISTRIES}
    try:
        yield
    finally:
        for registry, known in before.items():
            registry._decorated = known | {
                key: component
                for key, component in registry._decorated.items()
                if component.cls.__module__.startswith(("taskdata.", "taskdata_"))
            }
