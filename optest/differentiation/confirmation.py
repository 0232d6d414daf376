"""Confirms a framework's own gradients in two runs, on the device that holds them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from optest.arrays.blocks import sample_elements
from optest.arrays.dtypes import EPS64, FLOAT64, upcast
from optest.arrays.elementwise import MAX_HOST_SIZE, map_elements, reduce_chunks, view_as_real
from optest.arrays.perturbation import Perturbation, perturb_array
from optest.arrays.values import AnyArray, unwrap_arrays
from optest.differentiation.directional import TOLERANCE_SIGMAS
from optest.differentiation.estimator import estimate_jvp, get_step_size
from optest.differentiation.function import Arrays, Function, Values
from optest.differentiation.perturbations import estimate_spread
from optest.errors import Refusal

RTOL_64, RTOL_32 = 1e-5, 0.01  # for a forward in float64, and in float32


def is_derivative(
    function: Function, grad_outputs: Arrays, gradients: Arrays, rng: np.random.Generator
) -> bool:
    """Return whether `gradients`, the backward's for `grad_outputs`, differentiate `function`."""
    weights, slopes = unwrap_arrays(grad_outputs), unwrap_arrays(gradients)
    outputs, seed = function.output_values, int(rng.integers(1 << 32))
    points = {sign: _perturb_inputs(function, slopes, sign, seed) for sign in (1, -1)}

    def compute_loss(inputs: Arrays) -> Arrays:
        perturbed = function.compute_outputs(points[int(inputs["sign"])])
        if any(perturbed[name].size != y.size for name, y in outputs.items()):
            raise Refusal("the size of a result depends on the values of the inputs")
        operands = ([weights[name], perturbed[name], y] for name, y in outputs.items())
        return {"loss": np.asarray(_sum_chunks(_sum_loss_terms, operands)[0])}

    try:
        zero, one = np.zeros(()), np.ones(())
        estimate = estimate_jvp(
            compute_loss, {"sign": zero}, {"sign": one}, {"loss": zero}, None, True
        )
    except Refusal:
        return False
    analytic, squared_terms = _sum_chunks(
        _sum_gradient_terms,
        ([slopes[name], up, points[-1][name]] for name, up in points[1].items()),
    )
    [squared_loss] = _sum_chunks(_sum_squared_loss, ([weights[n], y] for n, y in outputs.items()))
    error = float(estimate.error["loss"]) + function.eps * math.sqrt(squared_loss)
    is_float64 = function.eps <= EPS64
    tolerance = RTOL_64 * math.sqrt(squared_terms) if is_float64 else RTOL_32 * abs(analytic)
    residual = abs(analytic - float(estimate.value["loss"]))
    return bool(residual <= tolerance + TOLERANCE_SIGMAS * error < math.inf)


def _perturb_inputs(function: Function, gradients: Values, sign: int, seed: int) -> Values:
    size = sign * get_step_size(function.eps)

    def perturb_input(index: int, name: str) -> AnyArray:
        x = function.input_values[name]
        spread = estimate_spread(upcast(sample_elements(view_as_real(x))))
        if function.eps <= EPS64:  # a smaller step crosses fewer non-differentiable points
            breaks_ties = x.size <= MAX_HOST_SIZE
            return perturb_array(x, Perturbation(size / 10, seed + index, breaks_ties, spread))

        def follow_gradient(xp: Any, x: Any, gradient: Any) -> Any:
            """Lower precision resolves only a sum of terms with one sign."""
            return x + size * xp.where(x == 0, spread, xp.abs(x)) * xp.sign(xp.nan_to_num(gradient))

        return map_elements(follow_gradient, [x, gradients[name]], FLOAT64, x.dtype)

    return {name: perturb_input(index, name) for index, name in enumerate(function.input_values)}


def _sum_chunks(formula: Any, operands: Iterable[list[AnyArray]]) -> list[float]:
    chunks = [
        chunk
        for arrays in operands
        for chunk in reduce_chunks(formula, list(map(view_as_real, arrays)), FLOAT64)
    ]
    return [sum(column) for column in zip(*chunks, strict=True)]


def _sum_loss_terms(xp: Any, weights: Any, perturbed: Any, outputs: Any) -> tuple[Any]:
    return (xp.where(weights == 0, 0, weights * (perturbed - outputs)).sum(),)


def _sum_squared_loss(xp: Any, weights: Any, outputs: Any) -> tuple[Any]:
    return ((xp.where(weights == 0, 0, weights * outputs) ** 2).sum(),)


def _sum_gradient_terms(xp: Any, gradient: Any, up: Any, down: Any) -> tuple[Any, Any]:
    terms = xp.nan_to_num(gradient * (up - down) * 0.5, nan=0.0, posinf=0.0, neginf=0.0)
    return terms.sum(), (terms * terms).sum()
