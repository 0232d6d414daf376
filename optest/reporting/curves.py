"""Timings over a size axis, as curves with their growth."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from optest.reporting.schema import Row
from optest.reporting.store import is_timed

MATRIX_KEY = "matrix"  # the key in `details` of a timer whose test is one of a matrix
# Time that grows with more than this power of the work is flagged. A product of matrices is at 1.5
# of its bytes, so it is not flagged even if no `flops` is given.
MAX_GROWTH_EXPONENT = 1.65
# Bytes per second. Outgrowing a cache has a similar exponent, but never a throughput below this.
MIN_MEMORY_BANDWIDTH = 5e8
MIN_WORK_RATIO = 1.01  # an axis along which the work grows by less is not a size
MIN_SIZE_RATIO = 1.9  # between closer sizes, noise would determine the exponent


class Point(NamedTuple):
    size: float
    seconds: float
    bytes_per_second: float
    flops_per_second: float

    @property
    def work(self) -> float:
        return self.seconds * (self.flops_per_second or self.bytes_per_second)


class Curve(NamedTuple):
    label: str
    points: Sequence[Point]  # smallest first

    @property
    def _endpoints(self) -> tuple[Point, Point]:
        """The largest size, and the nearest one `MIN_SIZE_RATIO` below it."""
        last = self.points[-1]
        below = [point for point in self.points if point.size * MIN_SIZE_RATIO <= last.size]
        return (below[-1] if below else self.points[0]), last

    @property
    def exponent(self) -> float:
        first, last = self._endpoints
        return math.log(last.seconds / first.seconds, last.size / first.size)

    @property
    def flag(self) -> str:
        first, last = self._endpoints
        is_steep = (
            last.seconds / first.seconds
            > max(last.work / first.work, MIN_SIZE_RATIO) ** MAX_GROWTH_EXPONENT
        )
        is_flagged = is_steep and last.bytes_per_second < MIN_MEMORY_BANDWIDTH
        return "grows faster than its work" if is_flagged else ""

    @property
    def throughput(self) -> str:
        last = self.points[-1]
        flops = f", {last.flops_per_second / 1e9:.3g} GFLOP/s" if last.flops_per_second else ""
        return f"{last.bytes_per_second / 1e9:.3g} GB/s{flops}"


class Chart(NamedTuple):
    test: str
    axis: str
    curves: Sequence[Curve]


def build_charts(rows: Sequence[Row]) -> list[Chart]:
    """Make a chart for each test and axis along which its tensors grow, flagged ones first."""
    groups: dict[tuple[str, str], dict[str, dict[float, list[Row]]]] = {}
    for row in rows:
        for test, axis, size, others in _iterate_size_axes(row):
            for m in _list_measurements(row):
                label = " ".join([m["operator"], *others, m["phase"], f"{m['place']}/{m['mode']}"])
                by_size = groups.setdefault((test, axis), {}).setdefault(label, {})
                by_size.setdefault(size, []).append(m)
    built = (Chart(*key, _build_curves(by_label)) for key, by_label in groups.items())
    return sorted((c for c in built if c.curves), key=lambda c: not any(k.flag for k in c.curves))


def _list_measurements(row: Row) -> list[Row]:
    measurements = [
        *row["measurements"],
        *(comparison["other"] for comparison in row["comparisons"]),
    ]
    return [m for m in measurements if is_timed(m) and (m["bytes_per_second"] or 0) > 0]


def _iterate_size_axes(row: Row) -> Iterator[tuple[str, str, float, list[str]]]:
    """Yield each axis that may be a size, with its value and with those of the other axes."""
    details = row.get("details") if row["measurements"] else None
    matrix = details.get(MATRIX_KEY) if type(details) is dict else None
    if type(matrix) is not dict or type(matrix.get("axes")) is not dict:
        return
    for axis, value in matrix["axes"].items():
        if 0 < (size := _parse_size(value)) < math.inf:
            others = [f"{name}={each}" for name, each in matrix["axes"].items() if name != axis]
            yield str(matrix.get("test")), axis, size, others


def _parse_size(value: Any) -> float:
    """Return the element count of an integer or a shape, and 0 for any other value."""
    lengths = value if type(value) is list else [value]
    is_size = lengths and all(type(length) is int and length > 0 for length in lengths)
    return math.prod(map(float, lengths)) if is_size else 0


def _build_curves(by_label: dict[str, dict[float, list[Row]]]) -> list[Curve]:
    curves = (
        Curve(label, [_build_point(size, runs) for size, runs in sorted(by_size.items())])
        for label, by_size in by_label.items()
    )
    return [c for c in curves if c.points[-1].work > MIN_WORK_RATIO * c.points[0].work]


def _build_point(size: float, runs: Sequence[Row]) -> Point:
    median = statistics.median_low(m["median"] for m in runs)
    m = next(m for m in runs if m["median"] == median)
    return Point(size, median, m["bytes_per_second"], m["flops_per_second"] or 0.0)
