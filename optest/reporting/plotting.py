"""Lays out a chart of curves, on logarithmic axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from optest.execution.measurements import format_duration
from optest.reporting.curves import Chart

WIDTH, HEIGHT = 460, 250
LEFT, RIGHT, TOP, BOTTOM = 62, 436, 12, 212  # the plot's edges, with room for the labels
MAX_TICKS = 6
MIN_DECADES = 1.0  # of time, so that noise does not look like growth


class Plot(NamedTuple):
    lines: list[list[tuple[float, float, str]]]  # each point's position, and what it shows
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


class _Axis(NamedTuple):
    low: float  # the logarithms at its two ends
    high: float
    start: float
    end: float

    def get_coordinate(self, value: float) -> float:
        fraction = (math.log10(value) - self.low) / (self.high - self.low)
        return round(self.start + fraction * (self.end - self.start), 1)


def lay_out_chart(chart: Chart) -> Plot:
    points = [point for curve in chart.curves for point in curve.points]
    sizes = sorted({point.size for point in points})
    x = _Axis(math.log10(sizes[0]), math.log10(sizes[-1]), LEFT, RIGHT)
    low = math.floor(min(math.log10(point.seconds) for point in points))
    high = math.ceil(max(low + MIN_DECADES, *(math.log10(point.seconds) for point in points)))
    y = _Axis(low, high, BOTTOM, TOP)
    lines = [
        [
            (
                x.get_coordinate(p.size),
                y.get_coordinate(p.seconds),
                f"{p.size:g}: {format_duration(p.seconds)}",
            )
            for p in curve.points
        ]
        for curve in chart.curves
    ]
    times = _subsample_ticks([10.0**power for power in range(low, high + 1)])
    return Plot(
        lines,
        [(x.get_coordinate(size), f"{size:,.0f}") for size in _subsample_ticks(sizes)],
        [(y.get_coordinate(seconds), format_duration(seconds)) for seconds in times],
    )


def _subsample_ticks(values: Sequence[float]) -> Sequence[float]:
    return values[:: math.ceil(len(values) / MAX_TICKS)]
