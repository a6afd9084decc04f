"""Fills the templates. They escape every value, and the page may neither run nor fetch anything."""

from __future__ import annotations

from typing import Any

import jinja2

from taskdata.errors import printable
from taskdata.tools.preview import drawing, mix_chart
from taskdata.tools.preview.lengths import round_step
from taskdata.urls import foreign

_COLOURS = 8  # As in page.css.


def render(report: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_fit_to_show,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = _number
    environment.globals.update(ticks=_ticks, trace_box=(drawing.TRACE_WIDTH, drawing.TRACE_HEIGHT))
    environment.filters["percent"] = "{:.1%}".format
    colours = {name: f"colour{n % _COLOURS}" for n, name in enumerate(report["subtasks"])}
    phases = mix_chart.phases_of(report["bins"], [mix["update"] for mix in report["mix"]])
    chart = {"bands": mix_chart.bands(phases), "labels": list(mix_chart.labels(phases))}
    return environment.get_template("page.html").render(report, colours=colours, **chart)


def _fit_to_show(value: Any) -> Any:
    """Every value passes through here, so that no template can forget to."""
    if not isinstance(value, str) or hasattr(value, "__html__"):
        return value
    return printable(foreign(value))


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _ticks(end: float, most: int, are_whole: bool = False) -> list[float]:
    step = max(round_step(end / most), are_whole)
    return [step * number for number in range(int(end / step + 1e-9) + 1)]
