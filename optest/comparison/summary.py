"""A mismatch as a few numbers, which can cross processes and be stored."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple


class PatternKind(Enum):
    """What the wrong elements have in common. The comments name the `values` of a `Pattern`."""

    TAIL = auto()  # its length
    ROW = auto()  # its index
    COLUMN = auto()  # its index
    SLICE = auto()  # the axis, and the index along it
    NAN = auto()
    ZERO = auto()
    FACTOR = auto()  # the factor
    OFFSET = auto()  # the offset
    # Only finite differences find these.
    ELEMENT = auto()
    WITHIN_TAIL = auto()  # an upper bound on its length
    EXACT_INPUTS = auto()
    ZERO_GRADIENT = auto()


class Pattern(NamedTuple):
    kind: PatternKind
    values: tuple[float, ...] = ()


class Criterion(Enum):
    """The test that failed. The comments name the `value` of a `Severity`."""

    PEAK = auto()  # the largest error divided by its tolerance
    SCATTER = auto()  # the RMS of error ÷ σ
    BIAS = auto()  # the common factor on all elements, less 1


class Severity(NamedTuple):
    criterion: Criterion
    value: float
    limit: float  # of the magnitude of `value`
    is_user_tolerance: bool = False

    @property
    def ratio(self) -> float:
        return abs(self.value) / self.limit


class MismatchSummary(NamedTuple):
    mismatch_count: int
    element_count: int
    # Of the element furthest over its tolerance, which the next four fields describe.
    index: tuple[int, ...]  # type: ignore[assignment]
    actual: complex  # a NumPy scalar, which prints with the digits of its dtype
    expected: complex
    tolerance: float | None  # absolute; None if the element is within it
    ulp: float | None  # of the expected value in the actual dtype; None for integers
    patterns: tuple[Pattern, ...] = ()
    severity: Severity | None = None
