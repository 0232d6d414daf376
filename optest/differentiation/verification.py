"""Verifies a backward by finite differences, with the directions that suit its precision."""

from __future__ import annotations

import math

import numpy as np

from optest.arrays.blocks import get_max_abs
from optest.arrays.dtypes import EPS32, EPS64, Array
from optest.comparison import get_underflow_atol, has_float32_precision
from optest.differentiation.aligned_directions import AlignedDirections
from optest.differentiation.directional import multiply_nonzero
from optest.differentiation.estimator import estimate_jvp, get_step_size
from optest.differentiation.findings import (
    REQUIRED_RESOLUTION,
    InconclusiveCause,
    InconclusiveError,
    Verification,
    VerificationOptions,
)
from optest.differentiation.function import OUTPUT_ULPS, Arrays, Function
from optest.differentiation.perturbations import (
    draw_perturbation,
    get_absolute_scale,
)
from optest.differentiation.random_directions import RandomDirections

FLOAT32_RTOL = 1e-4  # a lower user-specified tolerance rejects float32 arithmetic inside float64
NEAR_ZERO = 1e-5  # its square is far below float32's eps, and far above float64's


def verify_gradient(
    function: Function, options: VerificationOptions, rng: np.random.Generator, is_upcast: bool
) -> Verification | None:
    """Verify the backward, or raise `IncorrectDerivativeError` or `InconclusiveError`.

    If a float64 forward proves to round to float32, this sets `function.eps`. It then returns None
    if the function `is_upcast` from the declared dtype, since another source may be better.
    """
    if function.eps > EPS64 or not (is_upcast or (options.rtol or 1.0) >= FLOAT32_RTOL):
        return _verify_at_current_eps(function, options, rng)
    if not has_float32_precision(function.value) or function.computes_in_float64():
        try:
            return _verify_at_current_eps(function, options, rng)
        except InconclusiveError as error:
            if error.cause is not InconclusiveCause.NOT_SMOOTH:
                raise
    function.eps = EPS32
    return None if is_upcast else _verify_at_current_eps(function, options, rng)


def _verify_at_current_eps(
    function: Function, options: VerificationOptions, rng: np.random.Generator
) -> Verification:
    parts = [part for part in function.inputs.parts if part.size]
    if function.backward_eps > EPS32 >= function.eps:  # no single entry can be tested
        results = {part: Verification(1.0, math.inf) for part in parts}
    else:
        results = RandomDirections(function, options, rng).verify_inputs()
    coarse = [part for part in parts if not results[part].resolves_single_elements]
    if function.eps > EPS32:
        if not all(results[part].resolution <= REQUIRED_RESOLUTION for part in coarse):
            raise InconclusiveError(InconclusiveCause.LOW_RESOLUTION, (), REQUIRED_RESOLUTION)
    elif coarse:
        directions, unresolved = AlignedDirections(function, options, rng), []
        for part in coarse:
            resolution = min(directions.verify_input(part), results[part].global_resolution)
            is_constant = not resolution and function.backward_eps <= EPS32
            results[part] = results[part]._replace(global_resolution=resolution)
            if is_constant:
                results[part] = results[part]._replace(resolution=0.0)
            if not resolution <= max(REQUIRED_RESOLUTION, 2 * (options.rtol or 0.0)):
                unresolved.append(part.name)
        if unresolved:  # only now, as a fault in another input is the more useful result
            cause = InconclusiveCause.LOW_DIRECTIONAL_RESOLUTION
            raise InconclusiveError(cause, tuple(unresolved), REQUIRED_RESOLUTION)
    fractions, *resolutions = zip(*results.values(), strict=True)
    return Verification(min(fractions), *map(max, resolutions))


def _differentiate_loss(function: Function, grad_outputs: Array, step: Array) -> float:
    """Return the derivative of `grad_outputs . outputs` along `step`."""

    def compute_loss(inputs: Arrays) -> Arrays:
        changes = function(inputs["x"]) - function.value
        return {"loss": multiply_nonzero(grad_outputs, changes).sum()}

    estimate = estimate_jvp(
        compute_loss, {"x": function.point}, {"x": step}, {"loss": np.zeros(())}
    )
    return float(estimate.value["loss"])


def compute_numeric_gradient(function: Function, grad_outputs: Array, delta: float | None) -> Array:
    """Return the whole gradient, in four runs for each element. `delta` replaces the steps."""
    x, parts = function.point, function.inputs.parts
    if delta:
        perturbation = draw_perturbation(function, x, parts, delta, None, get_absolute_scale)
    else:
        perturbation = draw_perturbation(function, x, parts, get_step_size(function.eps), None)
    steps = (perturbation.restrict(np.array([index])).step for index in range(len(x)))
    changes = [_differentiate_loss(function, grad_outputs, step) for step in steps]
    return np.array(changes) / perturbation.step


def differs_near_zeros(function: Function, upcast_run: Function, rng: np.random.Generator) -> bool:
    """Return whether the two agree only at exact zeros, as a norm with its dtype's eps does."""
    if function.point.all():
        return False
    near_zeros = rng.uniform(-1, 1, len(function.point)) * NEAR_ZERO
    x = function.round_inputs(np.where(function.point == 0, near_zeros, function.point))
    actual, expected = function.try_evaluate(x), upcast_run.try_evaluate(x)
    if actual is None or expected is None:
        return False
    rounding = OUTPUT_ULPS * function.eps * get_max_abs(function.value)
    rounding += get_underflow_atol(function.compute_dtype)
    return get_max_abs(actual - expected) > get_max_abs(expected - upcast_run.value) / 2 + rounding
