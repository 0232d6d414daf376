"""Gives a backward the state that its own forward left, if a kernel needs that.

In training, each backward follows its own forward, once. A check shares one forward among several
backwards, with other forwards in between. A kernel that keeps state or overwrites its saved buffers
fails that way, and is then checked with a forward before each backward.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping

import numpy as np

from optest.arrays.dtypes import Array
from optest.arrays.equality import get_max_difference
from optest.checks.gradient.function import KernelFunction
from optest.differentiation import draw_signed_factors
from optest.errors import CheckFailure, Refusal, Unavailable
from optest.execution.context import Context
from optest.execution.run import Run

TRIAL_COUNT = 3  # all must agree, so that an intermittent fault is not retried
NOISE_MARGIN = 4  # a shared forward must change the gradient this many times more than a repeat
PERTURBATION_SIZE = 0.05  # relative: far above rounding, and seldom outside an operator's domain

type Attempt = Callable[[Context, list[KernelFunction]], None]  # lists what it differentiates


def retry_with_fresh_forwards(context: Context, attempt: Attempt) -> None:
    """Run `attempt` with shared forwards, and again without if sharing is why it failed."""
    record = context.record
    snapshot = copy.copy(record.skips), copy.copy(record.places), copy.copy(record.details)
    functions: list[KernelFunction] = []
    try:
        return attempt(context, functions)
    except CheckFailure:
        if context.case.forward_per_backward or not any(map(_needs_fresh_forward, functions)):
            raise
    record.skips, record.places, record.details = snapshot
    record.pending_differences.clear()
    return attempt(context.derive(context.case.replace(forward_per_backward=True)), [])


def _needs_fresh_forward(function: KernelFunction) -> bool:
    if function.kernel.backward_includes_forward:
        return False
    rng = np.random.default_rng(0)
    try:
        return all(_is_changed_by_sharing(function, rng) for _ in range(TRIAL_COUNT))
    except (CheckFailure, Refusal, Unavailable):  # it fails directly after its own forward too
        return False


def _is_changed_by_sharing(function: KernelFunction, rng: np.random.Generator) -> bool:
    """Return whether a second backward, or one after another forward, gives another gradient."""
    grad_outputs = function.outputs.unpack(draw_signed_factors(rng, function.outputs.size))
    expected = function.compute_gradients(grad_outputs, function.run.again(wrt=function.run.wrt))
    run = function.run.again(wrt=function.run.wrt)

    def measure_shared_backward(run: Run) -> float:
        try:
            return _get_max_distance(expected, function.compute_gradients(grad_outputs, run))
        except CheckFailure:
            return math.inf

    noise = _get_max_distance(expected, function.compute_gradients(grad_outputs, run))
    second_distance = measure_shared_backward(run)
    x = function.point
    perturbed = x * (1 - PERTURBATION_SIZE * rng.random(len(x))) + PERTURBATION_SIZE * (x == 0)
    function.try_evaluate(function.inputs.round_to_representable(perturbed))
    return max(second_distance, measure_shared_backward(run)) > NOISE_MARGIN * noise


def _get_max_distance(expected: Mapping[str, Array], actual: Mapping[str, Array]) -> float:
    return max((get_max_difference(expected[name], actual[name]) for name in expected), default=0.0)
