"""What the statistical tests find. Each is nested in a failure that names the output and route."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

import attrs

from optest.outcomes import Failure


class Interval(NamedTuple):
    low: float
    high: float
    is_complement: bool = False  # whether it stands for the values outside `low` to `high`


class Position(NamedTuple):
    """One element, or with `axis` the slice at `indices[0]` of that axis."""

    indices: tuple[int, ...]
    axis: int | None = None


class CountKind(Enum):
    NAN_DRAWS = auto()
    INFINITE_DRAWS = auto()
    DRAWS_IN_BODY = auto()
    DRAWS_IN_TAIL = auto()
    DRAWS_AT_POSITION = auto()
    DRAWS_PER_CALL = auto()  # in an interval; the mean over the calls, against another sampler's
    NONFINITE_CALLS = auto()
    DISTINCT_VALUES = auto()  # the mean over the calls


class Statistic(Enum):
    VALUE = auto()
    MAGNITUDE = auto()  # the distance from the center of the distribution


class LagUnit(Enum):
    ELEMENTS = auto()
    ROWS = auto()
    SHIFT_BETWEEN_CALLS = auto()  # in elements


@attrs.frozen
class CountMismatch(Failure):
    count_kind: CountKind
    actual: float
    expected: float
    total: int
    interval: Interval | None = None
    position: Position | None = None


@attrs.frozen
class OutlierDraw(Failure):
    value: float


@attrs.frozen
class PositionBias(Failure):
    """At `position`, `statistic` tends to be larger for one of two samplers."""

    position: Position
    statistic: Statistic
    is_actual_larger: bool


@attrs.frozen
class Dependence(Failure):
    statistic: Statistic
    lag: int
    unit: LagUnit
    strength: float  # as a multiple of the critical value
    is_missing: bool = False  # whether only the expected sampler has this dependence


@attrs.frozen
class IdenticalCalls(Failure):
    """Every call returned the same draws."""
