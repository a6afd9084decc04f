"""`task.mix`: shares of the updates, in place of ratios."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from taskdata.config.schema import setting
from taskdata.errors import ConfigError, suggest
from taskdata.planning.schedule import Stream
from taskdata.planning.shares import FINEST_WEIGHT, Phase


@dataclass
class SharesConfig:
    weights: dict[str, float] = setting(
        {}, "Each sub-task's share of the updates, as NAME: WEIGHT, with any sum.", at_least=0
    )
    temperature: float | None = setting(
        None, "Or shares in proportion to (batches in a pass) ** (1 / this).", above=0
    )

    def check(self) -> None:
        if self.weights and self.temperature is not None:
            raise ConfigError("weights and temperature are both given. Keep one.")
        if self.weights and not any(self.weights.values()):
            raise ConfigError("all weights are zero. Make one positive.")

    def weights_of(self, streams: Mapping[str, Stream]) -> dict[str, float]:
        if self.weights:
            return {name: self.weights[name] for name in streams}
        # An echo takes an update too, so at temperature 1 all sub-tasks make passes at one pace.
        sizes = {name: stream.passes.count(0) * stream.echo for name, stream in streams.items()}
        largest, power = max(sizes.values()), 1 / (self.temperature or 1)
        return {
            name: max((n / largest) ** power, float(FINEST_WEIGHT)) for name, n in sizes.items()
        }


@dataclass
class MixChangeConfig(SharesConfig):
    update: int = setting(0, "The first update with these shares.", at_least=0)

    def check(self) -> None:
        super().check()
        if not self.update or not (self.weights or self.temperature):
            raise ConfigError(
                "each entry needs an update, counted from 1, and weights or a temperature, as in "
                "{update: 9000, temperature: 2}."
            )


@dataclass
class MixConfig(SharesConfig):
    schedule: list[MixChangeConfig] = setting(
        [], "Later shares, as [{update: N, weights: {...}}, {update: M, temperature: T}]."
    )

    def check(self) -> None:
        super().check()
        updates = [change.update for change in self.schedule]
        if updates != sorted(set(updates)):
            raise ConfigError(f"the updates of schedule are {updates}. Make each above the last.")
        if updates[:1] == [1] and (self.weights or self.temperature):
            raise ConfigError(
                "schedule starts at update 1, so the shares beside it would never hold. Keep one."
            )

    @property
    def is_given(self) -> bool:
        return bool(self.weights or self.temperature or self.schedule)

    def check_names(self, names: Collection[str]) -> None:
        """`names` are those of all sub-tasks."""
        for after, shares in self._stages().items():
            key = "mix.weights" if shares is self else f"mix.schedule, at update {after + 1},"
            for name, weight in shares.weights.items():
                if weight and name not in names:
                    raise ConfigError(
                        f'{key} has "{name}", which is no sub-task. {suggest(name, names)}'
                    )
            for name in names if shares.weights else ():
                if name not in shares.weights:
                    raise ConfigError(f'{key} leaves out "{name}". Give it a weight, or 0.')

    def ever_has(self, name: str) -> bool:
        return any(shares.weights.get(name, 1) for shares in self._stages().values())

    def phases(self, streams: Mapping[str, Stream]) -> list[Phase]:
        phases: list[Phase] = []
        for after, shares in self._stages().items():
            if not any((weights := shares.weights_of(streams)).values()):
                raise ConfigError(
                    f"task.mix has no weight for any of {', '.join(streams)} at update "
                    f"{after + 1}, and no other sub-task has this split."
                )
            phase = Phase.of(after, weights)
            if not phases or phase.weights != phases[-1].weights:
                phases.append(phase)
        return phases

    def _stages(self) -> dict[int, SharesConfig]:
        """By the number of updates that come before each."""
        return {0: self, **{change.update - 1: change for change in self.schedule}}
