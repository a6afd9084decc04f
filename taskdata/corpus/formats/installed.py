"""The formats that a corpus is tried with: all that are installed, or the one that is named."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import MISSING as NO_DEFAULT
from dataclasses import fields

from taskdata.config.schema import MISSING, ComponentConfig, build_component, config_class_for
from taskdata.corpus.formats.base import BaseFormat, Query
from taskdata.errors import ConfigError, PluginError
from taskdata.registry import FORMATS


def formats_for(
    chosen: ComponentConfig | str | None, query: Query, own: Sequence[BaseFormat]
) -> list[BaseFormat]:
    """In the order of their claims. One of `own` stands in for the class that it is of."""

    def built(cfg: ComponentConfig | str) -> BaseFormat:
        format_ = build_component(FORMATS, cfg)
        return next((given for given in own if isinstance(given, type(format_))), format_)

    if chosen is None:
        formats = [format_ for format_ in map(built, _usable_unasked()) if format_.serves(query)]
    elif (named := built(chosen)).serves(query):
        formats = [*(own for own in map(built, named.builds_on) if own.serves(query)), named]
    else:
        role = query.sample.role
        raise ConfigError(f'The format "{named.name}" holds no {role}. Remove the key format.')
    return sorted(formats, key=lambda format_: format_.turn)


def _usable_unasked() -> Iterator[ComponentConfig]:
    """Those that need no key. Without a broken one, its corpora would be read as something else."""
    for name in FORMATS.spellings():
        try:
            keys = fields(config_class := config_class_for(FORMATS, name))
        except PluginError as error:
            raise PluginError(
                f"{error} Or name your data's format, with the key format."
            ) from error
        if all(
            key.default not in (MISSING, NO_DEFAULT) or callable(key.default_factory)
            for key in keys
        ):
            yield config_class(_name=name)
