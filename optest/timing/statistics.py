"""Medians and their intervals. Timings have long tails, so nothing here assumes a distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from optest.execution.measurements import NOISE_BAND, STALL_RATIO, classify_ratio

Z_95, Z_999 = 1.96, 3.29
MAX_RELATIVE_IQR = 0.2  # the interquartile range, relative to the median
MAX_INTERVAL_RTOL = 0.05
MAX_TOTAL_TO_MEDIAN_RATIO = 1.1  # within this factor, the ratio of totals agrees with the median
MIN_SECONDS = 1e-12  # replaces a time below the clock's resolution


def compute_median(values: Sequence[float]) -> float:
    ordered = sorted(values)
    return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2


def compute_median_interval(values: Sequence[float], z: float = Z_95) -> tuple[float, float]:
    """Bound the median by order statistics, or by the range if there are too few values."""
    ordered = sorted(values)
    rank = max(0, math.floor((len(ordered) - z * math.sqrt(len(ordered))) / 2))
    return ordered[rank], ordered[-1 - rank]


def is_median_precise(values: Sequence[float], rtol: float) -> bool:
    low, high = compute_median_interval(values)
    return high - low <= 2 * rtol * compute_median(values)


def is_noisy(values: Sequence[float]) -> bool:
    ordered = sorted(values)
    interquartile_range = ordered[len(ordered) * 3 // 4] - ordered[len(ordered) // 4]
    return interquartile_range > MAX_RELATIVE_IQR * compute_median(
        ordered
    ) or not is_median_precise(ordered, MAX_INTERVAL_RTOL)


class Ratio(NamedTuple):
    value: float
    low: float
    high: float
    by_total: bool = False


def compute_paired_ratio(this_times: Sequence[float], other_times: Sequence[float]) -> Ratio:
    """Return the median ratio of paired times, or the ratio of their totals where it disagrees."""
    ratios = [a / max(b, MIN_SECONDS) for a, b in zip(this_times, other_times, strict=True)]
    median_ratio = Ratio(compute_median(ratios), *compute_median_interval(ratios, Z_999))
    total = _compute_ratio_of_totals(this_times, other_times)
    is_consistent = (
        1 / MAX_TOTAL_TO_MEDIAN_RATIO < total.value / median_ratio.value < MAX_TOTAL_TO_MEDIAN_RATIO
    )
    if is_consistent and total.low <= median_ratio.high * (1 + NOISE_BAND):
        return median_ratio
    is_median_slower = classify_ratio(median_ratio.low, median_ratio.high) == "slower"
    if total.low > median_ratio.high or (total.high < median_ratio.low and not is_median_slower):
        return total
    if total.value < median_ratio.value and is_median_slower:
        return median_ratio
    # The disagreement may be due to machine load, so widen the interval until there are more pairs.
    return Ratio(
        median_ratio.value, min(median_ratio.low, total.value), max(median_ratio.high, total.value)
    )


def may_hide_stalls(
    this_times: Sequence[float], other_times: Sequence[float], limit: float
) -> bool:
    """Return whether the totals are still so uncertain that their ratio may be far over `limit`."""
    total = _compute_ratio_of_totals(this_times, other_times)
    return total.low <= limit and total.high > limit * STALL_RATIO


def _compute_ratio_of_totals(this_times: Sequence[float], other_times: Sequence[float]) -> Ratio:
    """Bound the ratio r by |Σd| ≤ z·√Σd², where d = this_time − r·other_time.

    That holds for noise of any size that affects both sides equally. It is a quadratic in r.
    """
    a, b, z2 = sum(this_times), max(sum(other_times), MIN_SECONDS), Z_999**2
    square = b * b - z2 * sum(y * y for y in other_times)
    cross = a * b - z2 * sum(x * y for x, y in zip(this_times, other_times, strict=True))
    constant = a * a - z2 * sum(x * x for x in this_times)
    root = math.sqrt(max(cross * cross - square * constant, 0))
    if square > 0:
        return Ratio(a / b, max((cross - root) / square, 0), (cross + root) / square, True)
    # A few outliers dominate `other_times`, so there is no upper bound.
    return Ratio(
        a / b, constant / (cross + root) if constant > 0 < cross + root else 0, math.inf, True
    )
