"""Compares the outputs on an edge case with an oracle, except for the undefined elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from optest.arrays.blocks import compute_magnitudes, get_max_abs
from optest.arrays.dtypes import EPS32, Array, cast_array, get_precision, is_inexact, upcast
from optest.arrays.equality import get_max_difference, is_bitwise_equal
from optest.case.case import Case
from optest.case.route import Route
from optest.checks.edge.exact import compute_exact_sum_tolerance, flag_overflowed_integers
from optest.checks.edge.open_results import (
    evaluate_output,
    is_on_threshold,
    is_result_undefined,
)
from optest.comparison import (
    CANCELLED_ULPS,
    INDEX_ULPS,
    MAX_BOUNDARY_FRACTION,
    MIN_LONG_AXIS_LENGTH,
    Mismatch,
    Tolerances,
    compute_distance,
    find_mismatch,
)
from optest.errors import CheckFailure, Refusal, Unavailable
from optest.execution.comparer import Comparer
from optest.execution.context import Context
from optest.execution.failures.general import DeviceRefusal
from optest.execution.failures.output import ShapeMismatch, ValueMismatch
from optest.execution.oracles import (
    Oracle,
    find_sensitivity_oracle,
    iterate_oracles,
    make_self_oracle,
    rerun_in_float32,
    run_reference,
)
from optest.execution.records import FAILED, FORWARD
from optest.execution.run import Run
from optest.generators.variant import Kind, get_kind_traits

FILL_VALUES = (-3.7, 3.7)  # any two ordinary values, to replace a NaN
PLAIN_LABELS = {
    "views": "the contiguous run",
    "aliases": "the run on two equal tensors",
    "axes": "the run with the axis as declared",
}
LONG_SUM = 1 << 16  # terms, from which a plain loop in float32 loses up to one eps for each
UNCHANGED_RTOL = (
    1e-9  # a result that the two fill values change by less does not depend on that element
)
SUBNORMAL_RTOL = 0.25  # the smallest that are tried have only two or three bits in half precision


def drop_overflowing_reference(context: Context, kind: Kind) -> Context:
    """Drop the reference if it overflows here, as a plain formula may where a kernel does not.

    Raise `Refusal` if the input is outside the reference's domain.
    """
    case = context.case
    if not case.reference:
        return context
    underflow: Any = "raise" if kind.underflows else "ignore"
    try:
        with np.errstate(over="raise", under=underflow):
            run_reference(case, case.inputs, context.record)
    except Refusal as refused:
        if not isinstance(refused.__cause__, FloatingPointError):
            raise
        return context.derive(case.replace(reference=None))
    return context


def get_coordinate_rtol(case: Case) -> float:
    """Return the relative error that float32 may have in a coordinate along the longest axis."""
    return 2 * INDEX_ULPS * EPS32 * _get_max_length(case)


def _get_max_length(case: Case) -> int:
    return max(max(tensor.shape, default=1) for tensor in case.inputs)


class OutputChecker:
    """`plain` is the call to which an equivalent variant is compared."""

    def __init__(
        self, context: Context, kind: str, baseline_scale: float, plain: Context | None = None
    ) -> None:
        self.context, self.case, self.plain = context, context.case, plain
        self.name, self.kind = kind, get_kind_traits(kind)
        self.baseline_scale = baseline_scale  # of the outputs on the declared inputs

    def check_routes(self, routes: Sequence[Sequence[str]]) -> bool | None:
        """Return whether anything was compared; None if every route refuses the input."""
        # A route may return no tensor, as from a split along an empty axis.
        if not (runs := [run for run in self._run_routes(routes) if run.results]):
            return None
        first, oracles = runs[0], [] if self.plain else self._get_oracles(runs[0])
        is_compared = False
        for run in runs:
            with self.context.track_coverage(run.kernel.place, FORWARD):
                if self.name == "attributes" and _has_mutated_input(run):
                    return None  # as a flag may ask it to
                run.require_inputs_unchanged()
                peer = [] if run is first or oracles else [make_self_oracle(first)]
                for oracle in self._get_plain_oracles(run) if self.plain else oracles + peer:
                    is_compared |= self._compare_outputs(run, oracle)
        return is_compared

    def _run_routes(self, routes: Sequence[Sequence[str]]) -> list[Run]:
        """Run each route that accepts the input. A device must accept what the CPU accepts."""
        plain_place = self.context.backend.get_base_place
        devices = [route for route in routes if plain_place(route[0]) != "cpu"]
        hosts = [route for route in routes if route not in devices]
        fallback_routes = [] if hosts or self.case.device_only else [("cpu", routes[0][1])]
        on_host = [self._try_route(*route) for route in hosts or fallback_routes]
        runs = [each for each in on_host if isinstance(each, Run)]
        if not runs and any(isinstance(each, Refusal) for each in on_host):
            return []
        accepting = {run.kernel.mode for run in runs}
        runs = runs if hosts else []
        for place, mode in devices:
            result = self._try_route(place, mode)
            if isinstance(result, Refusal) and mode in accepting:
                self.context.record.record_coverage(place, FORWARD, FAILED)
                raise CheckFailure(DeviceRefusal(Route(place, mode), str(result)))
            runs += [result] if isinstance(result, Run) else []
        return runs

    def _try_route(self, place: str, mode: str) -> Run | Refusal | None:
        try:
            return self.context.run(self.context.build_kernel(place, mode))
        except Refusal as refused:
            return refused
        except Unavailable as error:
            self.context.record.count_refusal(f"on {place}/{mode}, {error}")
            return None

    def _get_plain_oracles(self, run: Run) -> list[Oracle]:
        assert self.plain
        plain = self.plain.run(self.plain.build_kernel(run.kernel.place, run.kernel.mode))
        return [make_self_oracle(plain, PLAIN_LABELS[self.name])]

    def _get_oracles(self, run: Run) -> list[Oracle]:
        if self.kind.needs_reference and not self.case.reference:
            raise Refusal("the reference overflows")
        # Underflow inside shows only against a float64 run that cancels where the kernel cancels.
        count = 1 + (self.kind.underflows and self.case.reference is not None)
        return list(itertools.islice(iterate_oracles(run), count))

    def _compare_outputs(self, run: Run, oracle: Oracle) -> bool:
        comparer = Comparer(
            self.context,
            oracle.run.inputs if self.plain else run.inputs,
            partial(find_sensitivity_oracle, oracle.run) if self.plain else oracle,
            Tolerances(equal_nan=True),
            2,
            ignores_ill_conditioned=self.name != "subnormal",
        )
        is_compared = False
        for name in self.context.list_checked_outputs(run):
            if name not in run.results or name not in oracle.arrays:
                continue
            actual, expected = run.arrays[name], oracle.arrays[name]
            if actual.shape != expected.shape:
                if self._has_scalar_index and actual.squeeze().shape == expected.squeeze().shape:
                    continue  # libraries differ on whether it keeps its axis
                raise CheckFailure(
                    ShapeMismatch(run.kernel.route, name, oracle.name, actual.shape, expected.shape)
                )
            mismatch, is_checked = self._find_mismatch(run, name, oracle, comparer)
            if mismatch and not is_result_undefined(self.name, run, name, oracle):
                raise CheckFailure(
                    ValueMismatch(run.kernel.route, name, oracle.name, mismatch.summarize())
                )
            is_compared |= is_checked and not run.is_state_unchanged(name)
        return is_compared

    @property
    def _has_scalar_index(self) -> bool:
        inputs = self.case.inputs
        return self.name == "scalars" and any(not t.is_inexact and not t.ndim for t in inputs)

    def _find_mismatch(
        self, run: Run, name: str, oracle: Oracle, comparer: Comparer
    ) -> tuple[Mismatch | None, bool]:
        """Return the mismatch, and whether any element was checked."""
        actual, expected = run.arrays[name], oracle.arrays[name]
        if self.name == "whole":
            atol = compute_exact_sum_tolerance(run, name, expected)
            if atol is None:
                return None, False
            return find_mismatch(actual, expected, 0, atol), True
        if self.name == "zeros" and actual.dtype.kind in "iu":  # the model takes zeros for ties
            is_common = np.count_nonzero(actual != expected) > MAX_BOUNDARY_FRACTION * actual.size
            if is_common and is_on_threshold(actual, name, oracle):
                return find_mismatch(actual, expected, 0, 0), True
        if self.name == "limits":
            expected = np.where(
                flag_overflowed_integers(run, name, oracle),
                actual,
                cast_array(expected, actual.dtype),
            )
        if self.name == "subnormal":  # flushing them to zero is no fault
            flushed = evaluate_output(
                oracle, name, {t.name: _flush_subnormals(t.data) for t in run.inputs}
            )
            expected = expected if flushed is None else _select_nearer(actual, expected, flushed)
        extra_atol = self._compute_extra_atol(name, actual, expected, oracle)
        mismatch = comparer.find_mismatch(name, actual, expected, extra_atol)
        if (
            mismatch
            and self.name == "small"
            and self._has_dtype_dependent_epsilon(run, name, oracle)
        ):
            mismatch = None
        return mismatch, not actual.size or bool((extra_atol < np.inf).any())

    def _has_dtype_dependent_epsilon(self, run: Run, name: str, oracle: Oracle) -> bool:
        """Return whether the reference is another function in float64, by a default epsilon."""
        try:
            in_float32 = rerun_in_float32(oracle.run, {}).arrays.get(name)
        except Refusal:
            return False
        if in_float32 is None or in_float32.shape != run.arrays[name].shape:
            return False
        oracle_difference = get_max_difference(oracle.arrays[name], in_float32)
        return get_max_difference(run.arrays[name], in_float32) < oracle_difference / 4

    def _compute_extra_atol(
        self, name: str, actual: Array, expected: Array, oracle: Oracle
    ) -> Array:
        """Return each element's extra tolerance: inf outside the domain or the dtype's range."""
        if not is_inexact(actual.dtype):
            return np.zeros(())
        magnitudes = compute_magnitudes(expected)
        overflows = (magnitudes > get_precision(actual.dtype).max_value / 4) & (magnitudes < np.inf)
        is_undefined = overflows | self._flag_undefined(name, magnitudes, oracle)
        # Overflow, and inf - inf, reach other elements by way of the sums that they share.
        if overflows.any() or (self.kind.has_inf and np.isnan(magnitudes).any()):
            is_undefined = is_undefined | ~np.isfinite(upcast(actual))
        scale = (
            0.0
            if self.kind.underflows and oracle.name != "reference"
            else min(self.baseline_scale, 1)
        )
        if self.kind.has_large_terms:
            scale = max(get_max_abs(t.data) for t in self.case.inputs if t.is_inexact)
        eps = get_precision(actual.dtype).eps
        error: Any = CANCELLED_ULPS * (eps if self.name == "small" else min(eps, EPS32)) * scale
        if self.name == "subnormal":
            # What cancels leaves 0 or a multiple of an ulp. And subnormals have few digits to lose.
            is_cancelled = (actual == 0) | (
                compute_magnitudes(actual) >= error / (4 * CANCELLED_ULPS)
            )
            error = error * is_cancelled + SUBNORMAL_RTOL * np.nan_to_num(magnitudes, posinf=0)
        if self.name == "sizes":
            error = error + self._get_length_rtol(actual) * get_max_abs(expected)
        return np.asarray(np.where(is_undefined, np.inf, error))

    def _get_length_rtol(self, actual: Array) -> float:
        """Return the relative error that float32 may have at a length that was not declared.

        `sizes` looks for lost blocks, and a coordinate along a long axis is less precise.
        """
        if max(actual.shape, default=1) >= MIN_LONG_AXIS_LENGTH:
            return get_coordinate_rtol(self.case)
        return EPS32 * _get_max_length(self.case) if _get_max_length(self.case) > LONG_SUM else 0.0

    def _flag_undefined(self, name: str, magnitudes: Array, oracle: Oracle) -> Array:
        if not self.kind.has_nan:
            return np.asarray(
                np.isnan(magnitudes) if self.kind.has_inf else ~np.isfinite(magnitudes)
            )
        # A NaN must reach the outputs that depend on it; an oracle may spread it further.
        low, high = (
            evaluate_output(
                oracle, name, {t.name: _fill_nans(t.data, value) for t in self.case.inputs}
            )
            for value in FILL_VALUES
        )
        if low is None or high is None:  # the elements cannot be paired
            return np.asarray(~np.isfinite(magnitudes))
        return np.asarray(
            np.isinf(magnitudes) | (np.isnan(magnitudes) & np.isclose(low, high, UNCHANGED_RTOL, 0))
        )


def _has_mutated_input(run: Run) -> bool:
    current = run.binding.inputs()
    kept = (tensor for tensor in run.inputs if tensor.name not in run.case.inplace)
    return any(
        not is_bitwise_equal(current.get(tensor.name, tensor.data), tensor.data) for tensor in kept
    )


def _flush_subnormals(x: Array) -> Array:
    return (
        x * (compute_magnitudes(x) >= get_precision(x.dtype).tiny).astype(x.dtype)
        if is_inexact(x.dtype)
        else x
    )


def _select_nearer(actual: Array, first: Array, second: Array) -> Array:
    """Select for each element the nearer of two answers, or `actual` if the second is undefined."""
    actual = upcast(actual)
    nearer = np.where(
        compute_distance(actual, second) < compute_distance(actual, first), second, first
    )
    return np.where(np.isfinite(second), nearer, actual)


def _fill_nans(x: Array, value: float) -> Array:
    return (
        np.where(np.isnan(x), cast_array(np.array(value), x.dtype), x) if is_inexact(x.dtype) else x
    )
