"""Finds the inputs in which an operator is a step function, as `round` and floor division are.

An edge case can make its steps so small that finite differences measure a nonzero derivative.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from optest.arrays.dtypes import Array, is_inexact
from optest.arrays.equality import is_bitwise_equal
from optest.errors import CheckFailure, Refusal, Unavailable
from optest.execution.context import Context
from optest.execution.run import Run

SCALE_FACTOR = (
    0.75  # keeps each value's sign, so that a function which is constant on one side stays so
)


def find_step_inputs(context: Context, route: Sequence[str], wrt: Sequence[str]) -> set[str]:
    """Name the inputs whose gradient is all zeros, although the results change with them."""
    names = set()
    with suppress(Refusal, Unavailable):
        run = context.run(context.build_kernel(*route))
        for name in find_zero_gradient_inputs(context, route, wrt):
            scaled = run.rerun_with_values(
                {name: np.asarray(run.input(name) * SCALE_FACTOR)}
            ).arrays
            if not all(is_bitwise_equal(scaled.get(n, y), y) for n, y in run.arrays.items()):
                names.add(name)
    return names


def find_zero_gradient_inputs(
    context: Context, route: Sequence[str], wrt: Sequence[str]
) -> set[str]:
    """Name the inputs whose gradient is all zeros."""
    try:
        run = context.run(context.build_kernel(*route), wrt)
        gradients = run.backward(draw_grad_outputs(context, run))
    except (Refusal, Unavailable, CheckFailure):
        return set()
    return {name for name, grad in gradients.items() if grad is not None and not grad.any()}


def draw_grad_outputs(context: Context, run: Run) -> dict[str, Array]:
    """Draw random values, because equal ones give a softmax a gradient of zeros."""
    return {
        name: np.asarray(context.rng.uniform(0.5, 1, result.data.shape)).astype(result.data.dtype)
        for name, result in run.results.items()
        if result.differentiable and is_inexact(result.data.dtype)
    }
