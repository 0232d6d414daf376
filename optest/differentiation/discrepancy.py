"""Decides whether the backward is incorrect along one direction.

Rounding, truncation and non-differentiable points give errors that depend on the step size. Only a
fault gives the same error at two step sizes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from optest.arrays.blocks import estimate_typical_abs, get_max_abs
from optest.arrays.dtypes import EPS32, EPS64, Array, get_precision
from optest.comparison import get_underflow_atol
from optest.differentiation.directional import (
    MAX_SATURATING_INPUT,
    TOLERANCE_SIGMAS,
    Linearization,
    compute_norm,
    multiply_nonzero,
)
from optest.differentiation.findings import DirectionalDerivative, DirectionKind
from optest.differentiation.perturbations import Perturbation
from optest.errors import Refusal

MAX_STEP_SIZE = 0.1  # it changes even a bfloat16 input, and twice this keeps the input's sign
# Between consecutive step sizes. They are irrational, or a step function could look linear.
STEP_RATIO_64, STEP_RATIO_32 = math.e**2, math.sqrt(6)
# A subgradient is within 2 errors of the estimate; the rest is a margin.
SUBGRADIENT_ERRORS = 2.1
# The minimum unit roundoff of a backward. An entry is allowed about ten times this. Empirical.
MIN_ROUNDOFF_64, MIN_ROUNDOFF_32 = 1.5e-7, 1e-5
MAX_BIAS = 1.3  # of a whole gradient, in unit roundoffs
CANCELLED_ULPS = 4  # the error of a difference, in eps of its terms
MAX_CONSTANT = 2  # in a kernel; SELU's scale * alpha is 1.76
NEIGHBOR_COUNT, NEIGHBOR_DISTANCE = 6, 1e-5  # points that show a backward's noise; in steps


class Measurement(NamedTuple):
    """A directional derivative, for a step size of 1."""

    analytic: float
    numeric: float
    error: float  # a bound, for `numeric`
    gap: float  # the part of `error` from outputs that are not smooth

    @property
    def residual(self) -> float:
        return self.analytic - self.numeric


class Discrepancy:
    """Compares `gradient`, the backward's result for `grad_outputs`, with finite differences.

    The direction is `perturbation` within `selection`. `rtol` is the user-specified tolerance.
    """

    def __init__(
        self,
        base: Linearization,
        perturbation: Perturbation,
        grad_outputs: Array,
        gradient: Array,
        rtol: float | None,
        selection: Array | None = None,
    ) -> None:
        self.base, self.grad_outputs, self.gradient, self.rtol = base, grad_outputs, gradient, rtol
        self.unrestricted_step = perturbation.step
        self.perturbation = perturbation if selection is None else perturbation.restrict(selection)
        used = np.flatnonzero(grad_outputs)
        self.outputs = slice(used[0], used[-1] + 1) if len(used) else slice(0)

    def measure(self, size: float) -> Measurement:
        base, grad_outputs = self.base, self.grad_outputs[self.outputs]
        perturbation = self.perturbation.resize(base.function, base.x, size)
        analytic = float(multiply_nonzero(perturbation.step, self.gradient).sum())
        estimate = base.estimate_derivatives(perturbation, self.outputs)
        if estimate is None or not perturbation.step.any():
            return Measurement(analytic / size, math.nan, math.inf, 0.0)
        numeric = float(multiply_nonzero(grad_outputs, estimate.value).sum())
        errors = np.abs(multiply_nonzero(grad_outputs, estimate.error))
        gap = SUBGRADIENT_ERRORS * float(errors[~estimate.is_smooth].sum())
        error = TOLERANCE_SIGMAS * compute_norm(errors[estimate.is_smooth]) + gap
        if not numeric:  # the step may have been lost in a cast to float32, or in a sum with 1
            quanta = EPS32 * np.abs(base.y[self.outputs]) + base.function.eps
            error += compute_norm(multiply_nonzero(grad_outputs, quanta))
        return Measurement(analytic / size, numeric / size, error / size, gap / size)

    def measure_all_sizes(self) -> list[Measurement]:
        """Measure from far below the perturbation's own step size up to the largest one."""
        ratio = STEP_RATIO_64 if self.base.function.eps <= EPS64 else STEP_RATIO_32
        max_size = max(MAX_STEP_SIZE, self.perturbation.size)
        count = int(math.log(max_size / self.perturbation.size, ratio)) + 3
        measurements, noise = [], 0.0
        for size in (max_size / ratio**power for power in reversed(range(count))):
            # A cast may give equal increments by chance, so a smaller step's noise counts too.
            measurement = self.measure(size)
            if math.isfinite(measurement.error):
                noise = max(noise, measurement.error * size)
                measurement = measurement._replace(error=noise / size)
            measurements.append(measurement)
        return measurements

    def confirm(self) -> Measurement | None:
        """Return a measurement that shows the backward to be incorrect, if there is one."""
        measurements = self.measure_all_sizes()
        found = _find_reproducible(measurements, self.rounding_tolerance)
        if found:
            tolerance = self.rounding_tolerance + self.measure_backward_noise(not found.gap)
            return _find_reproducible(measurements, tolerance)
        return None

    def describe(self, name: str, kind: DirectionKind, found: Measurement) -> DirectionalDerivative:
        """Express `found` for a direction and an output gradient whose largest elements are 1."""
        unit = get_max_abs(self.perturbation.step) / self.perturbation.size
        unit *= get_max_abs(self.grad_outputs)
        values = found.analytic, found.numeric, found.error + self.rounding_tolerance
        return DirectionalDerivative(name, kind, *(value / unit for value in values))

    @cached_property
    def rounding_tolerance(self) -> float:
        """A bound on the effect of the backward's rounding on the directional derivative."""
        function, indices = self.base.function, np.flatnonzero(self.perturbation.step)
        if not len(indices):
            return 0.0
        part = function.inputs.get_segment_at(int(indices[0]))
        step = self.perturbation.step[indices] / self.perturbation.size
        terms, magnitudes = self.gradient[indices] * step, np.abs(self.gradient[part.span])
        eps = max(get_precision(dtype).eps for dtype in (function.compute_dtype, part.dtype))
        eps = max(eps, min(function.gradient_eps, EPS32))
        roundoff = max(eps / 2, MIN_ROUNDOFF_64 if eps <= EPS64 else MIN_ROUNDOFF_32)
        constant_eps = EPS32  # a float64 kernel may have float32 constants too
        if self.rtol is not None and eps <= EPS64:
            roundoff = constant_eps = min(EPS32, self.rtol / 32)

        typical = estimate_typical_abs(magnitudes[magnitudes > 0])
        scatter = compute_norm(np.abs(terms) + typical * np.abs(step) * (terms != 0))
        relative = roundoff * (MAX_BIAS * abs(terms.sum()) + TOLERANCE_SIGMAS * scatter)
        relative += (self.rtol or 0.0) * np.abs(terms).sum()

        # A small element may be a difference of large terms: of other elements, or of a saturated
        # output and a constant.
        underflow = get_underflow_atol(part.dtype)
        cancelled = CANCELLED_ULPS * constant_eps * get_max_abs(magnitudes)
        saturated = constant_eps * min(get_max_abs(self.base.y[self.outputs]), MAX_CONSTANT)
        saturated += CANCELLED_ULPS**2 * min(eps, EPS32) * self.base.output_scale
        saturated *= self._estimate_typical_gradient(int(np.count_nonzero(magnitudes)))
        errors = saturated / np.maximum(np.abs(self.base.x[indices]) / MAX_SATURATING_INPUT, 1)
        absolute = compute_norm((errors + cancelled + TOLERANCE_SIGMAS * underflow) * step)

        # What is returned as 0 is below any other element, and below a few roundings.
        rounding = CANCELLED_ULPS * eps * self._estimate_typical_gradient(part.size)
        flushed = max(magnitudes.min(where=magnitudes > 0, initial=rounding), underflow)
        return float(relative + absolute + flushed * np.abs(step[terms == 0]).sum())

    def _estimate_typical_gradient(self, count: int) -> float:
        """Estimate one of `count` gradient elements, if the derivatives are about 1."""
        used = self.grad_outputs[self.grad_outputs != 0]
        return compute_norm(used) * math.sqrt(len(used)) / max(count, len(used), 1)

    def measure_backward_noise(self, perturbs_zeros: bool = True) -> float:
        """Bound how much the analytic derivative varies among points a few roundings away.

        It varies much if terms cancel in the backward, or if the gradient depends on the side from
        which the point is approached, as at equal eigenvalues.
        """
        offsets = NEIGHBOR_DISTANCE * self.unrestricted_step * ((self.base.x != 0) | perturbs_zeros)
        gradients = iterate_nearby_gradients(self.base, self.grad_outputs, offsets)
        step = self.perturbation.step / self.perturbation.size
        derivatives = np.array([multiply_nonzero(step, each).sum() for each in gradients])
        finite = derivatives[np.isfinite(derivatives)]
        return TOLERANCE_SIGMAS * float(finite.std(ddof=1)) if len(finite) > 1 else 0.0


def iterate_nearby_gradients(
    base: Linearization, grad_outputs: Array, offsets: Array | float = 0.0
) -> Iterator[Array]:
    """Yield gradients for operands that differ by a few roundings, and inputs also by `offsets`."""
    function, rng = base.function, np.random.default_rng(0)
    distance = function.gradient_eps * (1 if function.gradient_eps > EPS32 else 8)
    for _ in range(NEIGHBOR_COUNT):
        offset = (distance * np.abs(base.x) + np.abs(offsets)) * rng.uniform(-1, 1, len(base.x))
        offset[~np.isfinite(offset)] = 0
        x = function.inputs.round_to_representable(base.x + offset)
        factors = 1 + distance * rng.uniform(-1, 1, len(grad_outputs))
        with suppress(Refusal):
            yield function.linearize(x)[1](grad_outputs * factors)


def _find_reproducible(measurements: list[Measurement], tolerance: float) -> Measurement | None:
    """Find a residual that two consecutive step sizes show, and no other one contradicts."""
    for index, (fine, coarse) in enumerate(pairwise(measurements)):
        residual = coarse.residual
        if not all(abs(each.residual) > each.error + tolerance for each in (fine, coarse)):
            continue
        # A gap that grows as the step shrinks is a discontinuity, or a slope too steep to measure.
        is_converging = fine.gap <= 1.25 * coarse.gap + abs(fine.numeric) / 10
        if not is_converging or abs(fine.residual - residual) > abs(residual) / 4:
            continue
        # A larger step sees through a cast to a lower precision. It counts only if it measures a
        # slope, since it also makes any bounded function look constant.
        larger = [each for each in measurements[index + 2 :] if abs(each.numeric) > each.error]
        is_contradicted = any(
            abs(each.residual) < abs(residual) / 2 and abs(each.residual - residual) > each.error
            for each in (*measurements[:index], *larger)
        )
        return None if is_contradicted else coarse
    return None
