"""Compares one float result with the expected one, with as many reruns as the verdict needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from optest.arrays.blocks import SAMPLE_SIZE, gather_elements, sample_indices
from optest.arrays.dtypes import Array, cast_array, get_precision, upcast
from optest.arrays.equality import find_distant_indices
from optest.arrays.values import AnyArray, to_numpy
from optest.comparison.arithmetic import Arithmetic, Tolerances, has_float32_precision
from optest.comparison.criteria import Statistics, compute_statistics
from optest.comparison.floor import MAX_SIGMAS, Floor
from optest.comparison.mismatch import Mismatch
from optest.comparison.sigma import (
    LINEAR_RUN_COUNTS,
    MAX_BOUNDARY_FRACTION,
    PAIR_COUNTS,
    Estimate,
    SigmaEstimator,
)
from optest.comparison.summary import Criterion, Severity

STATISTICS_SAMPLE_SIZE = 8192  # elements; they determine the scatter and the bias to 1% of σ
FIRST_OUTLIER_COUNT = 1 << 16  # with more, a second pass may have to repeat the runs
CHUNK_SIZE = 1 << 20  # elements that are examined at once, which bounds the memory
GROSS_RATIO = 8  # to the limit of the bias, or of most peaks; no further run can explain that
MIN_GROSS_SIZE = 16  # elements; with fewer, the changes may all be small by chance
MIN_INDEX_ERROR_FRACTION = 0.001  # of the elements have such errors, unlike those of a local fault
# Rounding is uneven, so among many elements a few may exceed the absolute floor by this factor, as
# at the corners of Winograd's tiles. The scatter and the bias exclude it.
TAIL_FACTOR, MIN_TAIL_SIZE = 6, 1024
# An element that cancels to 0 is only rounding error, which differs more between two algorithms.
CANCELLED_SIGMA_FACTOR = 8
MAX_BIAS_RESIDUAL = 0.75  # an error is mostly a bias if removing that leaves less than this of it


class ComparisonOptions(NamedTuple):
    arithmetic: Arithmetic
    tolerances: Tolerances
    extra_atol: Array | float = 0.0  # added to the default tolerance
    ignores_ill_conditioned: bool = False  # an element that rounding changes by half is not judged


class Elements(NamedTuple):
    """Flat elements on the host, of which the first `sample_size` are a uniform sample."""

    indices: Array
    sample_size: int
    actual: Array
    expected: Array
    bound: Array
    is_exact: Array  # a matching NaN or inf, or an element that is not compared


class Verdict(NamedTuple):
    peaks: Array  # each error divided by its maximum
    max_errors: Array
    statistics: Statistics

    @property
    def statistics_ratio(self) -> float:
        return max(self.statistics.scatter_ratio, self.statistics.bias_ratio)

    @property
    def is_passing(self) -> bool:
        return max(self.statistics_ratio, self.peaks.max(initial=0.0)) <= 1


class FloatComparison:
    """The whole tensors are scanned where they are. Only samples and outliers reach the host."""

    def __init__(
        self,
        results: tuple[AnyArray, AnyArray],
        inputs: Mapping[str, AnyArray],
        options: ComparisonOptions,
        get_estimator: Callable[[], SigmaEstimator | None],
    ) -> None:
        self.actual, self.expected = results
        self.options, self.arithmetic, self.tolerances = options, *options[:2]
        self.floor = Floor(self.expected, self.actual.dtype, self.arithmetic, inputs)
        self.get_estimator = get_estimator
        self.outlier_count = 0
        self.resolution = 0.0  # if reruns were needed: the smallest bias that would have shown

    @cached_property
    def estimator(self) -> SigmaEstimator | None:
        return None if self.tolerances.atol is not None else self.get_estimator()

    def find_mismatch(self, has_formula: bool) -> Mismatch | None:
        """With `has_formula`, the source is a reference in which rounding may be simulated."""
        sample = sample_indices(self.actual.size, STATISTICS_SAMPLE_SIZE)
        if has_formula and self.estimator and self.estimator.is_simulated_reference:
            expected = upcast(gather_elements(self.expected, sample))
            changes = self.estimator.measure_linear_change(1, sample, is_simulated=True)
            self.floor.lower_to_measured(expected, changes)
        outliers = self._find_outliers()
        self.outlier_count = len(outliers)
        # First enough outliers to find most faults, and then all of them.
        first = outliers[sample_indices(len(outliers), FIRST_OUTLIER_COUNT)]
        first = first[: len(first) * (len(sample) < self.actual.size)]
        starts = range(0, len(outliers), CHUNK_SIZE) if len(outliers) > len(first) > 0 else ()
        chunks = [(outliers[start : start + CHUNK_SIZE], 0) for start in starts]
        for indices, sample_size in [(np.concatenate([sample, first]), len(sample)), *chunks]:
            elements = self._gather(indices, sample_size)
            verdict = self._run_stages(elements)
            if not verdict.is_passing:
                return self._build_mismatch(outliers, elements, verdict)
        return None

    def _find_outliers(self) -> Array:
        """Return the flat indices of the elements that the floor alone does not explain."""
        rtol, atol = self.floor.get_safe_tolerances()
        if self.tolerances.is_specified:
            rtol, atol = self.tolerances.rtol or 0.0, self.tolerances.atol or 0.0
        return find_distant_indices(self.actual, self.expected, rtol, atol)

    def _gather(self, indices: Array, sample_size: int) -> Elements:
        stored = gather_elements(self.actual, indices)
        actual, expected = upcast(stored), upcast(gather_elements(self.expected, indices))
        if stored.itemsize == 1:  # beyond its range, float8 may saturate or overflow
            limit = get_precision(stored.dtype).max_value
            actual = np.where(~np.isfinite(actual) & (np.abs(expected) > limit), expected, actual)
            actual, expected = np.clip(actual, -limit, limit), np.clip(expected, -limit, limit)
        bound = self.floor.compute_bound(expected, indices)
        is_exact = actual == expected
        if actual.dtype.kind == "c" or expected.dtype.kind != "c":  # it may overflow alike
            is_exact |= np.isinf(actual) & (actual == upcast(cast_array(expected, stored.dtype)))
        if self.tolerances.equal_nan:
            is_exact |= np.isnan(actual) & np.isnan(expected)
        if np.any(extra_atol := self.options.extra_atol):
            extra_atol = np.broadcast_to(extra_atol, self.actual.shape).flat[indices]
            bound, is_exact = bound + extra_atol, is_exact | (extra_atol == np.inf)
        return Elements(indices, sample_size, actual, expected, bound, is_exact)

    def _run_stages(self, elements: Elements) -> Verdict:
        verdict = self._judge(elements, Estimate(np.zeros(len(elements.indices))))
        is_finite = np.isfinite(elements.actual - elements.expected) | elements.is_exact
        if verdict.is_passing or not is_finite.all() or not self.estimator:
            return verdict
        verdict = self._run_linear_stages(elements, self.estimator)
        return verdict if verdict.is_passing else self._run_pair_stages(elements, self.estimator)

    def _run_linear_stages(self, elements: Elements, estimator: SigmaEstimator) -> Verdict:
        magnitudes = np.abs(elements.expected) + self.floor.typical_abs
        failure_counts: list[int] = []
        for estimate in estimator.iterate_linear_estimates(elements.indices, magnitudes):
            verdict = self._judge(elements, estimate)
            failure_counts.append(int(np.sum(verdict.peaks > 1)))
            has_progress = len(failure_counts) < len(LINEAR_RUN_COUNTS) or (
                2 * failure_counts[-1] < failure_counts[-len(LINEAR_RUN_COUNTS)]
            )
            if verdict.is_passing or not has_progress:
                break
        return verdict

    def _run_pair_stages(self, elements: Elements, estimator: SigmaEstimator) -> Verdict:
        failure_counts: list[int] = []
        elements, min_sigma = self._add_unsimulated_errors(elements)
        for estimate in estimator.iterate_pair_estimates(elements.indices):
            estimate = self._drop_exact_jumps(elements, estimate)
            is_cancelled = estimator.flag_cancelled(elements.expected, estimate.sigma)
            sigma = estimate.sigma * np.where(is_cancelled, CANCELLED_SIGMA_FACTOR, 1)
            estimate = estimate._replace(sigma=np.hypot(sigma, min_sigma))
            verdict = self._judge(elements, estimate)
            failure_counts.append(int(np.sum(verdict.peaks > 1)))
            if verdict.is_passing or self._is_decided(elements, verdict, estimate, failure_counts):
                break
        if elements.sample_size >= MIN_GROSS_SIZE and verdict.is_passing:
            self.resolution = 0.0 if is_cancelled.all() else verdict.statistics.max_bias
        return verdict

    def _is_decided(
        self, elements: Elements, verdict: Verdict, estimate: Estimate, failure_counts: list[int]
    ) -> bool:
        """Return whether further runs are unlikely to explain a failure."""
        size = elements.sample_size
        is_widespread = 2 * np.count_nonzero(verdict.peaks[:size] > GROSS_RATIO) > size
        if size >= MIN_GROSS_SIZE and (
            is_widespread or verdict.statistics.bias_ratio > GROSS_RATIO
        ):
            return True
        if len(failure_counts) < len(PAIR_COUNTS):
            return False
        has_progress = failure_counts[-1] < failure_counts[-len(PAIR_COUNTS)]
        is_local = failure_counts[-1] <= MAX_BOUNDARY_FRACTION * len(verdict.peaks)
        may_be_jumps = np.any(estimate.jump) and (has_progress or is_local)
        return verdict.statistics_ratio > 1 or not may_be_jumps

    def _add_unsimulated_errors(self, elements: Elements) -> tuple[Elements, Array | float]:
        """Return `elements` with a larger bound, and the σ of an opaque formula's intermediates."""
        estimator, floor, arithmetic = self.estimator, self.floor, self.arithmetic
        assert estimator
        min_count = max(MIN_INDEX_ERROR_FRACTION * self.actual.size, MIN_GROSS_SIZE)
        if self.outlier_count >= min_count and not arithmetic.is_low_precision:
            index_error = floor.compute_index_error(elements.expected, elements.indices)
            elements = elements._replace(bound=elements.bound + index_error)
        if estimator.is_simulated or not arithmetic.is_low_precision:
            return elements, 0.0
        # An unstable formula or a long sum gets no more than one rounding of the terms that a
        # stable formula subtracts.
        max_sigma = arithmetic.sigma * floor.cancellation_scale
        result = to_numpy(estimator.source.results.get(estimator.name, np.zeros(0)))
        if not estimator.source.evaluate_float32 or has_float32_precision(result):
            return elements, max_sigma / 2
        error = estimator.measure_float32_error(elements.indices)
        return elements, np.where(elements.expected == 0, max_sigma, np.minimum(error, max_sigma))

    def _drop_exact_jumps(self, elements: Elements, estimate: Estimate) -> Estimate:
        """Exactly at a discontinuity, the operator defines the value of an output."""
        assert self.estimator
        if self.estimator.is_gradient or not np.any(estimate.jump):
            return estimate
        is_exact = self.estimator.flag_exact_jumps(elements.indices, estimate.jump)
        is_wrong = np.abs(elements.actual - elements.expected) > estimate.jump / 2
        if np.count_nonzero(is_exact & is_wrong) <= MAX_BOUNDARY_FRACTION * len(is_exact):
            return estimate
        return estimate._replace(jump=estimate.jump * ~is_exact, sigma=estimate.sigma * ~is_exact)

    def _judge(self, elements: Elements, estimate: Estimate) -> Verdict:
        floor, (_, size, actual, expected, bound, is_exact) = self.floor, elements
        magnitudes, measured = np.abs(expected), estimate.sigma * floor.sigma_factor
        if self.options.ignores_ill_conditioned:
            max_errors = MAX_SIGMAS * measured + estimate.jump
            is_gradient = estimate.changes and self.estimator and self.estimator.is_gradient
            extra = CANCELLED_SIGMA_FACTOR * max_errors if is_gradient else np.inf
            bound = np.where(2 * max_errors > magnitudes, bound + extra, bound)
        min_sigma = floor.compute_sigma(expected)
        sigma, statistics = np.hypot(min_sigma, measured), Statistics()
        if size and not self.tolerances.is_specified:
            is_output = estimate.is_final and self.estimator and not self.estimator.is_gradient
            ignored = bound + estimate.jump if is_output else bound  # their jumps may be biased
            changes = [change * floor.sigma_factor for change in estimate.changes]
            statistics = compute_statistics(
                actual[:size], expected[:size], ignored[:size],
                estimate._replace(sigma=sigma, changes=changes), self.arithmetic, self.actual.dtype,
            )  # fmt: skip
        sigma *= np.where(sigma < magnitudes, statistics.sigma_fraction, 1)
        sigma = np.maximum(sigma, min_sigma)
        max_errors = bound + floor.last_rounding * magnitudes + MAX_SIGMAS * sigma + estimate.jump
        if estimate.is_final and floor.initial_values is None and self.actual.size >= MIN_TAIL_SIZE:
            max_errors += TAIL_FACTOR * floor.atol
        max_errors = self._apply_user_tolerances(max_errors, magnitudes)
        peaks = np.abs(actual - expected) / max_errors
        peaks = np.where(is_exact, 0.0, np.where(np.isnan(peaks), np.inf, peaks))
        return Verdict(peaks, max_errors, statistics)

    def _apply_user_tolerances(self, max_errors: Array, magnitudes: Array) -> Array:
        """The tolerance that the user has not specified keeps its default."""
        (atol, rtol, _), floor = self.tolerances, self.floor
        default_rtol = floor.rtol + floor.last_rounding + MAX_SIGMAS * self.arithmetic.sigma
        if atol is not None:
            return np.asarray(atol + default_rtol * magnitudes)
        if rtol is not None:
            default_atol = np.maximum(max_errors - default_rtol * magnitudes, floor.atol)
            return np.asarray(default_atol + rtol * magnitudes)
        return max_errors

    def _build_mismatch(self, outliers: Array, elements: Elements, verdict: Verdict) -> Mismatch:
        actual, expected = to_numpy(self.actual), to_numpy(self.expected)
        worst, statistics = int(verdict.peaks.argmax()), verdict.statistics
        peak = float(verdict.peaks[worst])
        if statistics.bias_ratio > 1 and (_is_mostly_bias(elements, statistics.bias) or peak <= 1):
            ignored = max(abs(statistics.whole_bias) - abs(statistics.bias), 0.0)
            bias = statistics.bias + math.copysign(ignored, statistics.bias)
            severity = Severity(Criterion.BIAS, bias, statistics.max_bias + ignored)
        elif peak <= 1:
            severity = Severity(Criterion.SCATTER, statistics.scatter, statistics.max_scatter)
        else:
            severity = Severity(Criterion.PEAK, peak, 1.0, self.tolerances.is_specified)
        if severity.criterion is Criterion.PEAK:
            mask = np.zeros(actual.size, bool)
            mask[outliers] = True
            mask[elements.indices] = verdict.peaks > 1
        else:  # few elements may exceed their maximum error, but most differ
            mask = np.asarray(actual != cast_array(expected, actual.dtype))
        index = tuple(int(i) for i in np.unravel_index(elements.indices[worst], actual.shape))
        tolerance = float(verdict.max_errors[worst]) if peak > 1 else None
        return Mismatch(
            actual, expected, mask.reshape(actual.shape), index, tolerance,
            severity if severity.value < np.inf else None,
        )  # fmt: skip


def _is_mostly_bias(elements: Elements, bias: float) -> bool:
    """Return whether one factor on all elements accounts for most of the error."""
    actual, expected = elements.actual[:SAMPLE_SIZE], elements.expected[:SAMPLE_SIZE]
    residual = np.abs(actual - (1 + bias) * expected)
    threshold = MAX_BIAS_RESIDUAL * np.abs(actual - expected)
    return bool(np.count_nonzero(residual < threshold) > np.count_nonzero(residual > threshold))
