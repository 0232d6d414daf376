"""Verifies a gradient along directions that are aligned with likely faults.

A half-precision backward rounds too coarsely for one Jacobian entry to be tested, and a float32
forward may be too noisy to measure one. An aligned step sums a fault, while the noise averages.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from optest.arrays.blocks import estimate_typical_abs
from optest.arrays.dtypes import EPS64, Array, get_precision
from optest.arrays.packing import Segment
from optest.differentiation.directional import Linearization
from optest.differentiation.discrepancy import MAX_STEP_SIZE, Discrepancy, iterate_nearby_gradients
from optest.differentiation.estimator import get_step_size
from optest.differentiation.findings import (
    REQUIRED_RESOLUTION,
    DirectionKind,
    IncorrectDerivativeError,
    VerificationOptions,
)
from optest.differentiation.function import Function
from optest.differentiation.non_finite import require_singular_points
from optest.differentiation.perturbations import draw_perturbation

RANDOM_DIRECTION_COUNT = 3  # each misses an error of ten times its noise with probability 0.5
# On an error that assumes independent outputs. Those of one norm share the rounding of its mean.
CORRELATED_NOISE_FACTOR = 16


class AlignedDirections:
    def __init__(
        self, function: Function, options: VerificationOptions, rng: np.random.Generator
    ) -> None:
        self.function, self.rtol, self.rng = function, options.rtol, rng
        self.base = Linearization(function, function.point)
        self.grad_outputs = function.outputs.pack(options.grad_outputs)
        self.gradient = self.base.pullback(self.grad_outputs)
        require_singular_points(self.base, self.gradient, np.isnan(self.gradient))
        # Along its own signs, a gradient that is only rounding error would sum to a large value.
        gradients = iterate_nearby_gradients(self.base, self.grad_outputs)
        self.signs = np.sign(np.nan_to_num(next(gradients, self.gradient)))

    def verify_input(self, part: Segment) -> float:
        """Return the smallest detectable error in all elements of `part`, or raise."""
        function, x, size = self.function, self.base.x, get_step_size(self.function.eps)
        gradient = self.gradient[part.span]
        is_usable = np.abs(gradient) < get_precision(part.dtype).max_value  # float8 may saturate
        resolution = 0.0 if is_usable.any() else math.inf
        positive = draw_perturbation(function, x, [part], size, None)
        for kind, factors in self._iterate_directions(part, np.where(is_usable, gradient, np.nan)):
            step = positive.step.copy()
            step[part.span] *= np.where(is_usable, factors, 0)
            perturbation = positive._replace(step=step)
            if kind is DirectionKind.ZERO_ELEMENTS and function.eps > EPS64:
                perturbation = perturbation.resize(function, x, MAX_STEP_SIZE)  # the slope is tiny
            discrepancy = Discrepancy(
                self.base, perturbation, self.grad_outputs, self.gradient, self.rtol
            )
            result = _test_direction(discrepancy, part.name, kind)
            resolution = result if kind is DirectionKind.GRADIENT else resolution
            if resolution == math.inf:
                break
        return resolution

    def _iterate_directions(
        self, part: Segment, gradient: Array
    ) -> Iterator[tuple[DirectionKind, Array]]:
        """Yield each direction, as factors on the elements' own steps."""
        if typical_abs := estimate_typical_abs(gradient[gradient != 0]):
            yield DirectionKind.GRADIENT, self.signs[part.span]
            yield DirectionKind.INPUT, np.sign(self.base.x[part.span])
            row_count = math.prod(part.shape[:-1])
            if 1 < row_count < part.size:
                column_count = part.size // row_count
                yield DirectionKind.ROWS, np.repeat(self._draw_signs(row_count), column_count)
                yield DirectionKind.COLUMNS, np.tile(self._draw_signs(column_count), row_count)
            factors = typical_abs / (np.abs(gradient) + typical_abs)  # large elements are noisier
            for _ in range(RANDOM_DIRECTION_COUNT):
                yield DirectionKind.RANDOM, self._draw_signs(part.size) * factors
        if (is_zero := gradient == 0).any():
            yield DirectionKind.ZERO_ELEMENTS, is_zero
            yield DirectionKind.ZERO_ELEMENTS, is_zero * self._draw_signs(part.size)

    def _draw_signs(self, count: int) -> Array:
        return self.rng.choice([-1.0, 1.0], count)


def _test_direction(discrepancy: Discrepancy, name: str, kind: DirectionKind) -> float:
    """Return the uncertainty as a fraction of the derivative, or raise if that is incorrect."""
    first, tolerance = (
        discrepancy.measure(discrepancy.perturbation.size),
        discrepancy.rounding_tolerance,
    )
    if abs(first.residual) > first.error + tolerance:
        if found := discrepancy.confirm():
            raise IncorrectDerivativeError(discrepancy.describe(name, kind, found))
    uncertainty = max(first.error + tolerance, abs(first.residual))
    if kind is DirectionKind.GRADIENT and not uncertainty <= REQUIRED_RESOLUTION * abs(
        first.analytic
    ):
        tolerance += discrepancy.measure_backward_noise()
        max_noise = CORRELATED_NOISE_FACTOR * first.error + tolerance / 100
        if abs(first.analytic) <= tolerance and abs(first.numeric) <= max_noise:
            return 0.0  # the gradient is 0, and the backward returns its own rounding error
        if abs(first.residual) > first.error + tolerance:
            return math.inf  # it depends on the step size, so other directions would mislead
    return uncertainty / abs(first.analytic) if first.analytic else math.inf
