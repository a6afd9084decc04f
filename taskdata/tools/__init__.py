"""The work of the commands that look at data."""

from __future__ import annotations

from typing import Any


def progress_bar(label: str, total: int, unit: str) -> Any:
    """It shows only on a terminal, and only for work that takes over a second."""
    from tqdm import tqdm

    return tqdm(None, label, total, unit=unit, delay=1, disable=None, leave=False)
