"""The rows of the table in docs/performance.md."""

import math
import statistics
from typing import NamedTuple

HEADER = (
    "| Work | taskdata | Compared with | Ratio | Target | Met |\n"
    "| --- | ---: | --- | ---: | ---: | --- |"
)


class Figure(NamedTuple):
    median: float
    #: Half the interquartile range, as a share of the median. A single run has none.
    spread: float | None = None

    @classmethod
    def of(cls, values):
        median = statistics.median(values)
        if len(values) == 1:
            return cls(median)
        low, _, high = statistics.quantiles(values, method="inclusive")
        return cls(median, (high - low) / 2 / (median or 1))

    def __mul__(self, factor):
        return Figure(self.median * factor, self.spread)

    def __str__(self):
        spread = "" if self.spread is None else f" ±{self.spread:.0%}"
        return f"{float(f'{self.median:.3g}'):,.12g}{spread}"


class Row(NamedTuple):
    """A target is for the ratio of the two figures, or for ours if it stands alone."""

    work: str
    ours: Figure
    against: str = ""
    theirs: Figure | None = None
    at_least: float = 0
    at_most: float = math.inf

    def __str__(self):
        value, compared, ratio = self.ours.median, "", ""
        if self.theirs:
            value /= self.theirs.median
            compared, ratio = f"{self.against}: {self.theirs}", Figure(value)
        target = f"≤ {self.at_most:,}" if self.at_most < math.inf else ""
        target = f"≥ {self.at_least:,}" if self.at_least else target
        met = target and ("yes" if self.at_least <= value <= self.at_most else "**no**")
        return f"| {self.work} | {self.ours} | {compared} | {ratio} | {target} | {met} |"
