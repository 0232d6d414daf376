"""The directional-derivative test, which can pass a backward but cannot fail one.

If the backward maps the output gradient `v` to `g`, then `g . step` must equal `v . derivatives`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from optest.arrays.blocks import get_max_abs
from optest.arrays.dtypes import EPS32, Array
from optest.differentiation.estimator import Estimate, Rounding, estimate_jvp
from optest.differentiation.function import Function
from optest.differentiation.grad_outputs import draw_grad_outputs, estimate_output_scale
from optest.differentiation.perturbations import Perturbation
from optest.errors import Refusal

TOLERANCE_SIGMAS = 6  # normal noise exceeds this with probability 2e-9
BACKWARD_ULPS = 2  # the assumed standard deviation of a backward's error; empirical
MAX_SATURATING_INPUT = 64  # functions are assumed to saturate at inputs below this; empirical


class DirectionalTest(NamedTuple):
    perturbation: Perturbation
    estimate: Estimate[Array]
    grad_outputs: Array
    gradient: Array
    terms: Array  # gradient * step
    residual: float  # analytic minus numeric
    tolerance: float

    @property
    def has_passed(self) -> bool:
        return abs(self.residual) <= self.tolerance < math.inf


class Linearization:
    """The outputs `y` and the backward of `function` at `x`."""

    def __init__(self, function: Function, x: Array) -> None:
        self.function, self.x = function, x
        self.y, self.pullback = function.linearize(x)
        self.is_finite, self.output_scale = (
            np.isfinite(self.y),
            estimate_output_scale([self.y], [x]),
        )

    def estimate_derivatives(
        self, perturbation: Perturbation, outputs: slice = slice(None), is_coarse: bool = False
    ) -> Estimate[Array] | None:
        """Estimate the change of `outputs` per step, or return None if the operator raises."""
        try:
            value, error, is_smooth = estimate_jvp(
                lambda inputs: {"y": self.function(inputs["x"])[outputs]},
                {"x": self.x},
                {"x": perturbation.step},
                {"y": self.y[outputs]},
                Rounding(self.function.eps, perturbation.amplification, self.output_scale),
                is_coarse,
            )
        except Refusal:
            return None
        return Estimate(value["y"], error["y"], is_smooth["y"])

    def run_test(
        self, perturbation: Perturbation, rng: np.random.Generator, rtol: float = 0.0
    ) -> DirectionalTest | None:
        """Test all smooth outputs in one backward, or return None if the operator raises.

        Each output's gradient is inversely proportional to its error, so small outputs count as
        much as large ones. `rtol` is the relative error of the backward's constants.
        """
        if (estimate := self.estimate_derivatives(perturbation)) is None:
            return None
        function, (value, error, is_smooth) = self.function, estimate
        if rtol:  # a saturated output's derivative is a difference of such constants
            step = min(
                get_max_abs(perturbation.step), MAX_SATURATING_INPUT / perturbation.amplification
            )
            error = error + self.output_scale * (function.eps + min(rtol, EPS32) * step)
        if rtol or function.gradient_eps > function.eps:
            rtol = max(rtol, BACKWARD_ULPS * function.gradient_eps)
            error = error + rtol * np.abs(value)
        if not is_smooth.all():
            value, error = np.where(is_smooth, value, 0), np.where(is_smooth, error, np.inf)
        grad_outputs = draw_grad_outputs(
            error * (1 / function.eps), self.output_scale, function.outputs, rng
        )
        gradient = self.pullback(grad_outputs)
        terms = multiply_nonzero(perturbation.step, gradient)
        residual = float(terms.sum()) - compute_dot(grad_outputs, value)
        noise = compute_norm(multiply_nonzero(grad_outputs, error))
        tolerance = TOLERANCE_SIGMAS * math.hypot(noise, rtol and rtol * compute_norm(terms))
        return DirectionalTest(
            perturbation, estimate, grad_outputs, gradient, terms, residual, tolerance
        )


def multiply_nonzero(factors: Array, values: Array) -> Array:
    """Return `factors * values`, with 0 where a factor is 0 even if the value there is NaN."""
    products: Array = factors * values
    if not np.isfinite(products.sum()):
        products[factors == 0] = 0
    return products


def compute_dot(left: Array, right: Array) -> float:
    return float(np.einsum("i,i", left, right))  # BLAS would start its threads


def compute_norm(vector: Array) -> float:
    return math.sqrt(compute_dot(vector, vector))
