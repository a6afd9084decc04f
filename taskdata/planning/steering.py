from typing import Any

from taskdata.planning.mix import describe_mix
from taskdata.planning.schedule import Schedule

__all__ = ["describe_mix", "mixes_from"]


def mixes_from(schedule: Schedule, updates: int) -> list[dict[str, Any]]:
    return schedule.mixes_from(updates)
