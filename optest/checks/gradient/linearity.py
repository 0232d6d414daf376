"""Checks that a backward is linear in the output gradient: no clipping, flushing or offset."""

from __future__ import annotations

import math
from contextlib import suppress

import numpy as np

from optest.arrays.blocks import get_max_abs
from optest.arrays.dtypes import upcast
from optest.arrays.equality import is_bitwise_equal
from optest.arrays.values import unwrap_arrays
from optest.checks.gradient.function import Arrays, KernelFunction
from optest.checks.gradient.reference_gradient import ReferenceGradient, compare_backward_runs
from optest.differentiation import get_linearity_factors, scale_grad_outputs
from optest.errors import BackwardRaised, CheckFailure, Unavailable
from optest.execution.failures.gradient import (
    GradOutputLayoutFailure,
    LayoutDependentGradient,
    NonAdditiveGradient,
    NonLinearGradient,
    NonRepeatableGradient,
)
from optest.execution.oracles import rerun_upcast


def check_linearity(
    function: KernelFunction,
    grad_outputs: Arrays,
    gradients: Arrays,
    layout: str = "",
    uses_all_factors: bool = True,
) -> None:
    """Scale `grad_outputs` by powers of two, which is exact and so also tests repeatability.

    The first factor is tiny and negative, which detects the most faults. Its run gets the output
    gradients in `layout`, which saves a run for that.
    """
    route, base = function.kernel.route, unwrap_arrays(gradients)
    if function.kernel.case.deterministic:
        for name, repeated in unwrap_arrays(function.compute_gradients(grad_outputs)).items():
            if not is_bitwise_equal(repeated, base[name]):
                raise CheckFailure(NonRepeatableGradient(route, name, None))
    factors = get_linearity_factors(function, grad_outputs, gradients)
    for factor in factors if uses_all_factors else factors[:1]:
        actual = _compute_in_layout(function, scale_grad_outputs(grad_outputs, factor), layout)
        for name, scaled in unwrap_arrays(actual).items():
            if not (mismatch := compare_backward_runs(function, scaled, base[name], factor)):
                continue
            if layout:
                check_linearity(function, grad_outputs, gradients, "", uses_all_factors)
                return require_layout_independence(function, grad_outputs, gradients, layout)
            repeated = function.compute_gradients(grad_outputs)[name]
            if difference := compare_backward_runs(function, repeated, gradients[name]):
                raise CheckFailure(NonRepeatableGradient(route, name, difference.summarize()))
            raise CheckFailure(NonLinearGradient(route, name, factor, mismatch.summarize()))
        layout = ""
    return None


def require_layout_independence(
    function: KernelFunction, grad_outputs: Arrays, gradients: Arrays, layout: str
) -> None:
    """Fail unless `grad_outputs` in `layout` give the `gradients` of contiguous ones."""
    actual = _compute_in_layout(function, grad_outputs, layout)
    reference = None
    for name in actual:
        # Another layout may be summed in another order, so a gradient that cancels may differ.
        if not compare_backward_runs(function, actual[name], gradients[name]):
            continue
        reference = reference or _find_most_precise_gradient(function, grad_outputs, gradients)
        if mismatch := reference.find_mismatch(name, actual, function):
            raise CheckFailure(
                LayoutDependentGradient(function.kernel.route, name, layout, mismatch.summarize())
            )


def _find_most_precise_gradient(
    function: KernelFunction, grad_outputs: Arrays, gradients: Arrays
) -> ReferenceGradient:
    """Prefer the float64 run, in which rounding can be simulated, if it explains `gradients`."""
    with suppress(CheckFailure, Unavailable):
        if run := rerun_upcast(function.run, wrt=function.run.wrt):
            reference = ReferenceGradient(function.with_run(run), grad_outputs, is_edge_case=True)
            if not any(reference.find_mismatch(name, gradients, function) for name in gradients):
                return reference
    return ReferenceGradient(function, grad_outputs, gradients)


def _compute_in_layout(function: KernelFunction, grad_outputs: Arrays, layout: str) -> Arrays:
    try:
        return function.compute_gradients(grad_outputs, layout=layout)
    except BackwardRaised as error:
        if not layout:
            raise
        function.compute_gradients(grad_outputs)  # which raises too, if the layout is not the cause
        raise CheckFailure(GradOutputLayoutFailure(layout, error.failure)) from error.__cause__


def check_additivity(
    function: KernelFunction, grad_outputs: Arrays, gradients: Arrays, user_grad_outputs: Arrays
) -> None:
    """Extend the verification of `gradients` to `user_grad_outputs`, by testing their sum."""
    user_vector, vector = map(function.outputs.pack, (user_grad_outputs, grad_outputs))
    factor = 2.0 ** round(math.log2((get_max_abs(user_vector) or 1) / (get_max_abs(vector) or 1)))
    user_gradients = function.compute_gradients(user_grad_outputs)
    total = function.outputs.unpack(user_vector + factor * vector)
    for name, actual in function.compute_gradients(total).items():
        expected = upcast(user_gradients[name]) + factor * upcast(gradients[name])
        if mismatch := compare_backward_runs(function, actual, np.asarray(expected)):
            raise CheckFailure(
                NonAdditiveGradient(function.kernel.route, name, mismatch.summarize())
            )
