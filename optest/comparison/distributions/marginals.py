"""Compares the frequency of draws between thresholds with that of a cdf or of another sampler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, SupportsIndex

import numpy as np

from optest.arrays.blocks import estimate_typical_abs, get_max_abs
from optest.arrays.dtypes import Array
from optest.comparison.distributions.bounds import (
    SignificanceLevel,
    compute_surprisal,
    normalize_sum,
)
from optest.comparison.distributions.findings import (
    CountKind,
    CountMismatch,
    Interval,
    OutlierDraw,
    Position,
    PositionBias,
    Statistic,
)
from optest.outcomes import Failure

TAIL_QUANTILES = (0.0, 1e-4, 1e-3, 1e-2, 0.05)
QUANTILES = (*TAIL_QUANTILES, *np.linspace(0.1, 0.9, 9), *(1 - q for q in reversed(TAIL_QUANTILES)))
MAX_TAIL_PROBABILITY = 0.02
HALF = np.array(0.5)

type Cdf = Callable[[Any], Any]


class Thresholds:
    """Points across the range of a `pilot` sample, which must not be among the draws tested.

    Each lies between two values, so that no value of a discrete distribution is near it. Its
    margin is the rounding error of a draw near it, in a dtype of this `eps`.
    """

    def __init__(self, pilot: Array, eps: float) -> None:
        ordered = np.sort(pilot[np.isfinite(pilot)], None)
        values = np.unique(ordered) if len(ordered) else np.zeros(1)
        gaps = np.diff(values) if len(values) > 1 else np.ones(1)
        midpoints = np.concatenate(
            [
                values[:1] - gaps[0] / 2,
                values[:-1] + gaps[: len(values) - 1] / 2,
                values[-1:] + gaps[-1] / 2,
            ]
        )
        ranks = (np.array(QUANTILES) * (len(ordered) - 1)).astype(int)
        quantiles = ordered[ranks] if len(ordered) else values
        self.points = midpoints[np.unique([0, *(values.searchsorted(quantiles) + 1)])]
        self.margins = eps * np.maximum(np.abs(self.points), estimate_typical_abs(ordered))
        middle_index = np.abs(ordered.searchsorted(self.points) - len(ordered) / 2).argmin()
        self.middle = float(self.points[middle_index])
        self.middle_margin = float(self.margins[self.points.searchsorted(self.middle)])
        self.eps, self.center = eps, float(np.median(ordered)) if len(ordered) else 0.0

    def get_interval(self, first: SupportsIndex, last: SupportsIndex) -> Interval:
        """Return the interval between two indices into `(-inf, *points, inf)`."""
        edges = [-np.inf, *self.points, np.inf]
        return Interval(float(edges[first]), float(edges[last]))


def compare_with_cdf(
    draws: Array, cdf: Cdf, thresholds: Thresholds, level: SignificanceLevel
) -> Failure | None:
    """Return how `draws`, which must be independent, depart from `cdf`."""
    ordered = np.sort(draws, None)
    return (
        _find_outliers(ordered, cdf, thresholds.center, level)
        or _compare_intervals_with_cdf(ordered, cdf, thresholds, level)
        or _compare_positions_with_cdf(draws, cdf, thresholds, level)
    )


def _find_outliers(
    ordered: Array, cdf: Cdf, center: float, level: SignificanceLevel
) -> Failure | None:
    """Find draws so improbable that a single one is significant."""
    for kind, predicate in ((CountKind.NAN_DRAWS, np.isnan), (CountKind.INFINITE_DRAWS, np.isinf)):
        if count := int(predicate(ordered).sum()):
            return CountMismatch(kind, count, 0, len(ordered))
    # At half the distance, so that neither rounding nor a cdf that saturates early rejects a tail.
    low, high = _evaluate_cdf(cdf, ordered[[0, -1]].astype(float) / 2 + center / 2)
    for draw, probability in ((ordered[0], low), (ordered[-1], 1 - high)):
        if draw != center and probability * len(ordered) < level.alpha / 2:
            return OutlierDraw(float(draw))
    return None


def _evaluate_cdf(cdf: Cdf, points: Array) -> list[float]:
    return [float(cdf(float(point))) for point in points]


def _compare_intervals_with_cdf(
    ordered: Array, cdf: Cdf, thresholds: Thresholds, level: SignificanceLevel
) -> CountMismatch | None:
    points, total = thresholds.points, len(ordered)
    cumulative_counts = np.array([0, *ordered.searchsorted(points, "right"), total])
    min_cdf, max_cdf = (
        np.array([0, *_evaluate_cdf(cdf, points + sign * thresholds.margins), 1])
        for sign in (-1, 1)
    )
    first, last = np.triu_indices(len(cumulative_counts), 1)  # every interval, unbounded ones too
    counts = cumulative_counts[last] - cumulative_counts[first]
    min_probabilities = np.maximum(min_cdf[last] - max_cdf[first], 0)
    max_probabilities = np.minimum(max_cdf[last] - min_cdf[first], 1)
    surprisals = compute_surprisal(counts, total, min_probabilities, max_probabilities)
    if surprisals.max() <= level.get_max_surprisal(len(counts)):
        return None
    worst = int(surprisals.argmax())
    interval, count = thresholds.get_interval(first[worst], last[worst]), int(counts[worst])
    probability = float(min_probabilities[worst] + max_probabilities[worst]) / 2
    if probability > 0.5 and np.isfinite([interval.low, interval.high]).all():
        interval = interval._replace(is_complement=True)
        count, probability = total - count, 1 - probability
    is_tail = min(probability, 1 - probability) < MAX_TAIL_PROBABILITY
    kind = CountKind.DRAWS_IN_TAIL if is_tail else CountKind.DRAWS_IN_BODY
    return CountMismatch(kind, count, probability * total, total, interval)


def _compare_positions_with_cdf(
    draws: Array, cdf: Cdf, thresholds: Thresholds, level: SignificanceLevel
) -> CountMismatch | None:
    """Test each element separately, and each slice along each axis."""
    middle, margin = thresholds.middle, thresholds.middle_margin
    min_cdf, max_cdf = _evaluate_cdf(cdf, np.array([middle - margin, middle + margin]))
    groups = _sum_by_position(np.asarray(np.count_nonzero(draws <= middle, 0)))
    test_count = sum(counts.size for counts in groups.values())
    for axis, counts in groups.items():
        total = draws.size // counts.size
        surprisals = compute_surprisal(counts, total, np.asarray(min_cdf), np.asarray(max_cdf))
        if surprisals.max() > level.get_max_surprisal(test_count):
            position = _locate_maximum(surprisals, axis)
            return CountMismatch(
                CountKind.DRAWS_AT_POSITION,
                actual=int(counts[position.indices]),
                expected=total * max_cdf,
                total=total,
                interval=Interval(-np.inf, middle),
                position=position,
            )
    return None


def _sum_by_position(values: Array, batch_ndim: int = 0) -> dict[int | None, Array]:
    """Return `values` under None, and under each axis its sums for the indices of that axis.

    The first `batch_ndim` axes are kept, and are not numbered.
    """
    axes = set(range(batch_ndim, values.ndim))
    groups: dict[int | None, Array] = {None: values}
    if len(axes) > 1:
        groups |= {axis - batch_ndim: values.sum(tuple(axes - {axis})) for axis in axes}
    return groups


def _locate_maximum(scores: Array, axis: int | None) -> Position:
    return Position(tuple(map(int, np.unravel_index(scores.argmax(), scores.shape))), axis)


def compare_with_draws(
    actual: Array, expected: Array, thresholds: Thresholds, level: SignificanceLevel
) -> Failure | None:
    """Return how two samplers differ. Only their calls need be independent."""
    return (
        _compare_whole_calls(actual, expected, thresholds.eps, level)
        or _compare_intervals_with_draws(actual, expected, thresholds, level)
        or _compare_positions_with_draws(actual, expected, thresholds.eps, level)
    )


def _compare_whole_calls(
    actual: Array, expected: Array, eps: float, level: SignificanceLevel
) -> CountMismatch | None:
    """Compare the number of calls with NaN or inf, and the number of distinct values in a call."""
    sides = [draws.reshape(len(draws), -1) for draws in (actual, expected)]
    actual_count, expected_count = (int(np.sum(~np.isfinite(rows).all(1))) for rows in sides)
    total = max(actual_count + expected_count, 1)
    if compute_surprisal(np.array(actual_count), total, HALF, HALF) > level.get_max_surprisal(2):
        return CountMismatch(CountKind.NONFINITE_CALLS, actual_count, expected_count, len(actual))
    # Rounding makes duplicates too. It has no effect on small integers, or on one set of values.
    are_integers = all(
        (rows == rows.round()).all() and get_max_abs(rows) * eps < 1 for rows in sides
    )
    if not (are_integers or np.array_equal(np.unique(actual), np.unique(expected))):
        return None
    distinct_counts = [np.count_nonzero(np.diff(np.sort(rows)), axis=1) + 1 for rows in sides]
    signs = np.sign(distinct_counts[0] - distinct_counts[1])
    if abs(normalize_sum(signs.sum(), np.abs(signs).sum())) > level.get_max_score(2):
        actual_mean, expected_mean = (float(counts.mean()) for counts in distinct_counts)
        return CountMismatch(CountKind.DISTINCT_VALUES, actual_mean, expected_mean, actual[0].size)
    return None


def _compare_intervals_with_draws(
    actual: Array, expected: Array, thresholds: Thresholds, level: SignificanceLevel
) -> CountMismatch | None:
    points, margins = thresholds.points, thresholds.margins
    outer_counts, inner_counts = (
        [
            _count_in_intervals(draws, points - sign * margins, points + sign * margins)
            for draws in (actual, expected)
        ]
        for sign in (1, -1)
    )
    first, last = np.triu_indices(len(points) + 2, 1)
    max_score = level.get_max_score(len(first))
    # One side has an excess if its count without the margins exceeds the other's with them.
    for excess in (inner_counts[0] - outer_counts[1], inner_counts[1] - outer_counts[0]):
        scores = _compute_scores(excess)
        if scores.max() > max_score:
            worst = int(np.where(scores > max_score, excess.sum(0), 0).argmax())
            interval = thresholds.get_interval(first[worst], last[worst])
            means = [float(counts[:, worst].mean()) for counts in inner_counts]
            size = actual[0].size
            return CountMismatch(CountKind.DRAWS_PER_CALL, means[0], means[1], size, interval)
    return None


def _compute_scores(differences: Array) -> Array:
    """Return the normalized sum over the calls, which are the first axis."""
    return normalize_sum(differences.sum(0), np.square(differences, dtype=float).sum(0))


def _count_in_intervals(draws: Array, lows: Array, highs: Array) -> Array:
    """Count each call's draws in every interval from one of `lows` to a later one of `highs`."""
    rows = draws.reshape(len(draws), -1)
    starts, ends = (_count_below_points(rows, points) for points in (lows, highs))
    first, last = np.triu_indices(starts.shape[1], 1)
    return np.asarray(np.maximum(ends[:, last] - starts[:, first], 0))


def _count_below_points(rows: Array, points: Array) -> Array:
    """Count each row's values below -inf, each of `points`, and inf. NaN is below none."""
    counts = [np.count_nonzero(rows <= point, 1) for point in (*points, np.inf)]
    return np.stack([np.zeros(len(rows), int), *counts], 1)


def _compare_positions_with_draws(
    actual: Array, expected: Array, eps: float, level: SignificanceLevel
) -> PositionBias | None:
    """Run a sign test on the value and on the magnitude of each element and each slice."""
    margin = 2 * eps * (np.abs(actual) + np.abs(expected))
    centers = (actual.mean(0) + expected.mean(0)) / 2  # symmetric in the two sides of each call
    differences = {
        Statistic.VALUE: actual - expected,
        Statistic.MAGNITUDE: np.abs(actual - centers) - np.abs(expected - centers),
    }
    for statistic, difference in differences.items():
        signs = (difference > margin).astype(np.int8) - (difference < -margin)
        groups = _sum_by_position(signs, batch_ndim=1)
        for axis, values in groups.items():
            scores = np.atleast_1d(_compute_scores(values))
            if np.abs(scores).max() > level.get_max_score(2 * len(groups) * actual[0].size):
                position = _locate_maximum(np.abs(scores), axis)
                return PositionBias(position, statistic, bool(scores[position.indices] > 0))
    return None
