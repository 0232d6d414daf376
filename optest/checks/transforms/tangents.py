"""Compares the tangents of forward mode with finite differences, and with the backward."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from optest.arrays.blocks import estimate_typical_abs, get_max_abs, sample_elements
from optest.arrays.dtypes import EPS32, Array, get_precision, upcast
from optest.comparison import Mismatch, Tolerances
from optest.differentiation import (
    REQUIRED_RESOLUTION,
    Estimate,
    Rounding,
    draw_signed_factors,
    estimate_jvp,
    estimate_spread,
    get_clamped_scale,
    get_step_size,
)
from optest.errors import Refusal
from optest.execution.comparer import Comparer
from optest.execution.context import Context
from optest.execution.oracles import Oracle, find_sensitivity_oracle
from optest.execution.run import Run

type Arrays = Mapping[str, Array]

MAX_SIGMAS = 8  # of the rounding error of a tangent, or of its estimate
MIN_RTOL = 1e-4
RULE_MULTIPLIER = 2  # of the tolerance of one operation: a forward-mode rule chains several


def _compute_step_scales(x: Array) -> Array:
    magnitudes = np.abs(upcast(x))
    spread = estimate_spread(upcast(x).real.ravel())
    return np.nan_to_num(get_clamped_scale(np.asarray(magnitudes), spread), posinf=0)


def draw_tangent(x: Array, rng: np.random.Generator) -> Array:
    """Draw a tangent proportional to the step sizes of `x`, whose typical element is about 1."""
    scales, factors = _compute_step_scales(x), draw_signed_factors(rng, x.shape or 1)
    if x.dtype.kind == "c":
        factors = factors + 1j * draw_signed_factors(rng, x.shape or 1)
    return np.asarray(factors.reshape(x.shape) * scales / (estimate_typical_abs(scales) or 1.0))


def compute_inner_product_terms(left: Arrays, right: Arrays) -> Array:
    """Return the terms of the real inner product, without those where `left` is 0."""
    terms = ((upcast(x).conj() * upcast(right[name])).real[x != 0] for name, x in left.items())
    return np.concatenate([np.ravel(each) for each in terms])


def are_adjoint(
    input_tangents: Arrays, output_tangents: Arrays, grad_outputs: Arrays, gradients: Arrays
) -> bool:
    """Return whether `grad_outputs . output_tangents` equals `input_tangents . gradients`."""
    forward = compute_inner_product_terms(grad_outputs, output_tangents)
    backward = compute_inner_product_terms(input_tangents, gradients)
    eps = max([EPS32, *(get_precision(each.dtype).eps for each in input_tangents.values())])
    scatter = 2 * MAX_SIGMAS * (np.linalg.norm(forward) + np.linalg.norm(backward))
    tolerance = eps * (scatter + abs(forward.sum()))
    return bool(abs(forward.sum() - backward.sum()) <= tolerance < np.inf)


class TangentComparison:
    """Finite differences of the outputs `names` of `oracle`, whose machine epsilon is `eps`.

    `tangent_run` is the run of forward mode along `input_tangents`, and `term_scale` the magnitude
    of terms that may cancel in it. Raises `Refusal` if the oracle refuses a step.
    """

    def __init__(
        self,
        context: Context,
        tangent_run: Run,
        oracle: Oracle,
        eps: float,
        input_tangents: Arrays,
        names: Sequence[str],
        term_scale: float,
    ) -> None:
        self.oracle, self.eps = oracle, eps
        self.input_tangents, self.term_scale = input_tangents, term_scale
        self.primals = {name: upcast(tangent_run.input(name)) for name in input_tangents}
        self.outputs = {name: upcast(oracle.arrays[name]) for name in names}
        self.comparer = Comparer(
            context.derive(tangent_run.case),
            tangent_run.inputs,
            partial(find_sensitivity_oracle, tangent_run),
            Tolerances(equal_nan=True),
            RULE_MULTIPLIER,
        )
        self.estimate = self._estimate_tangents()

    def _evaluate_oracle(self, inputs: Arrays) -> Arrays:
        outputs = self.oracle.evaluate(inputs)
        if any(outputs[name].shape != y.shape for name, y in self.outputs.items()):
            raise Refusal("the size of a result depends on the values of the inputs")
        return {name: upcast(outputs[name]) for name in self.outputs}

    def _estimate_tangents(self) -> Estimate[dict[str, Array]]:
        """Estimate the output tangents. Errors may be inf."""
        scales = (estimate_typical_abs(_compute_step_scales(x)) for x in self.primals.values())
        step = get_step_size(self.eps) * min(filter(None, scales), default=1.0)
        steps = {name: step * upcast(tangent) for name, tangent in self.input_tangents.items()}
        # An element that absorbs its step, as a mask's does, adds no rounding error.
        perturbed = (x[x + steps[name] != x] for name, x in self.primals.items())
        rounding = Rounding(self.eps, max(map(get_max_abs, perturbed)) / step)
        estimate = estimate_jvp(self._evaluate_oracle, self.primals, steps, self.outputs, rounding)
        for name, y in self.outputs.items():
            error = estimate.error[name] + self.eps * estimate_typical_abs(y)
            estimate.error[name] = np.where(estimate.is_smooth[name], error / step, np.inf)
            estimate.value[name] = np.asarray(estimate.value[name] / step)
        return estimate

    def is_resolved(self, name: str) -> bool:
        """Return whether any element of the output `name` is measured accurately enough."""
        typical_abs = estimate_typical_abs(self.estimate.value[name]) or 1.0
        errors = MAX_SIGMAS * self.estimate.error[name]
        return bool((errors < REQUIRED_RESOLUTION * typical_abs).any())

    def find_mismatch(self, name: str, actual: Array, output: Array) -> Mismatch | None:
        """Compare `actual`, the tangent of the kernel's `output` of this `name`."""
        expected, tangents = self.estimate.value[name], self.input_tangents.values()
        term_count = max(sum(tangent.size for tangent in tangents) / actual.size, 1.0)
        # A tangent is a sum of terms like the input tangents, however small the sum is.
        scale = max(1.0, self.term_scale, get_max_abs(sample_elements(expected))) * term_count**0.5
        sigma = self.estimate.error[name] + EPS32 * scale
        atol = MAX_SIGMAS * sigma + MIN_RTOL * np.abs(expected)
        is_defined = np.abs(expected) < get_precision(actual.dtype).max_value / 4
        atol = np.where(is_defined & np.isfinite(upcast(output)), atol, np.inf)
        return self.comparer.find_mismatch(name, actual, expected, atol)
