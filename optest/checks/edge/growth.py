"""Predicts what a long axis costs, from counts on short ones. Nothing here reads a clock.

A fused kernel shows no intermediates, so quadratic work is recognized by what depends on what: in
attention one input element affects many rows of the results, and in a softmax only its own.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optest.arrays.dtypes import Array, cast_array, upcast
from optest.checks.allocations import check_allocations
from optest.checks.edge.baseline import Baseline, is_compiled_route, make_variant_context
from optest.checks.edge.steps import draw_grad_outputs
from optest.errors import CheckFailure, DeclarationError, Refusal, Unavailable
from optest.execution.context import Context
from optest.execution.failures.edge import SizeLimit
from optest.execution.oracles import run_reference
from optest.generators.constraints import find_index_inputs, remap_indices
from optest.generators.shapes import count_resized_elements, resize_inputs
from optest.generators.variant import Growth, Inputs, Resizing
from optest.isolation.crash import Crashed
from optest.isolation.job import run_step

SHORT_LENGTH, DEPENDENCY_LENGTH, MAX_PAIRWISE_LENGTH = 17, 129, 1025  # of the pilot runs
MAX_UNCUT_LENGTH = 4097  # above this, the other axes are as short as the operator accepts
MAX_OUTPUT_ELEMENTS = 1 << 22
MAX_PYTHON_LINES = 1 << 21  # in a forward, its backward and the reference together
MAX_GROWTH = 2  # outputs may always be this many times the baseline's
MAX_EXTRA_BYTES = 1 << 32  # under one byte for each pair of positions on the longest axis


class Cost(NamedTuple):
    length: int
    output_elements: int
    python_lines: int
    is_pairwise: bool  # measured only at DEPENDENCY_LENGTH


class GrowthBudget:
    def __init__(self, context: Context, baseline: Baseline) -> None:
        self.context, self.baseline = context, baseline
        # A pilot run on a compiled route would recompile, so the reference then runs alone.
        self.route = next((r for r in baseline.routes if not is_compiled_route(context, r)), None)
        baseline_elements = sum(map(math.prod, baseline.shapes))
        self.max_output_elements = max(MAX_OUTPUT_ELEMENTS, MAX_GROWTH * baseline_elements)
        self._costs: dict[tuple[object, ...], Cost | Crashed | None] = {}

    def select_resizing(self, growth: Growth) -> Resizing | SizeLimit | None:
        """Return how to reach the new length, or the limit that it exceeds. None if refused."""
        if not growth.resizings:
            return SizeLimit.INPUT_ELEMENTS
        resizing, new_length = growth.resizings[0], growth.new_length
        if new_length <= max(DEPENDENCY_LENGTH, resizing.length):
            return resizing
        if self.route or self.context.case.reference:
            with suppress(Crashed):  # the shorter variants report it
                return self._select_by_cost(growth)
        return resizing if new_length <= MAX_PAIRWISE_LENGTH else SizeLimit.PAIRWISE_WORK

    def _select_by_cost(self, growth: Growth) -> Resizing | SizeLimit | None:
        resizing, new_length = growth.resizings[0], growth.new_length
        accepted = (r for r in growth.pilot_resizings if self._get_cost(r, DEPENDENCY_LENGTH))
        if not (pilot := next(accepted, None)):
            # It may need a longer axis than a pilot has, or refuse to change this one at all.
            if new_length <= MAX_PAIRWISE_LENGTH:
                return resizing
            is_accepted = self._get_cost(growth.pilot_resizings[0], MAX_PAIRWISE_LENGTH)
            return SizeLimit.PAIRWISE_WORK if is_accepted else None
        costs = [self._get_cost(pilot, n) for n in (SHORT_LENGTH, DEPENDENCY_LENGTH)]
        is_pairwise = any(cost and cost.is_pairwise for cost in costs)
        if (is_pairwise or new_length > MAX_UNCUT_LENGTH) and pilot in growth.resizings:
            resizing = pilot
        if new_length > MAX_PAIRWISE_LENGTH:
            if limit := self._find_exceeded_limit(costs, MAX_PAIRWISE_LENGTH, 1):
                return limit
            if is_pairwise:
                return SizeLimit.PAIRWISE_WORK
            costs.append(self._get_cost(pilot, MAX_PAIRWISE_LENGTH))
        count = partial(count_resized_elements, self.context.case, new_length=new_length)
        if not self._find_exceeded_limit(costs, new_length, count(resizing) / max(count(pilot), 1)):
            return resizing
        if pilot not in growth.resizings:
            pilot = resizing
        return self._find_exceeded_limit(costs, new_length, 1) or pilot

    def _find_exceeded_limit(
        self, costs: list[Cost | None], new_length: int, factor: float
    ) -> SizeLimit | None:
        """Extrapolate by a power law. `factor` accounts for the lengths of the other axes."""
        *earlier, last = filter(None, costs)

        def predict(get_count: Callable[[Cost], int]) -> float:
            power = 2.0
            if earlier:
                ratio = (get_count(last) + 1) / (get_count(earlier[-1]) + 1)
                power = max(0.0, math.log(ratio, last.length / earlier[-1].length))
            return float(factor * get_count(last) * (new_length / last.length) ** power)

        if predict(lambda cost: cost.output_elements) > self.max_output_elements:
            return SizeLimit.OUTPUT_ELEMENTS
        if predict(lambda cost: cost.python_lines) > MAX_PYTHON_LINES:
            return SizeLimit.PYTHON_LINES
        return None

    def _get_cost(self, resizing: Resizing, length: int) -> Cost | None:
        key = (resizing.length, *resizing.cuts.items(), resizing.is_last_axis_only, length)
        if key not in self._costs:
            try:
                self._costs[key] = run_step(key, partial(self._measure_cost, resizing, length))
            except Crashed as crashed:
                self._costs[key] = crashed
        if isinstance(cost := self._costs[key], Crashed):
            raise cost
        return cost

    def _measure_cost(self, resizing: Resizing, length: int) -> Cost | None:
        case = self.context.case
        indices = find_index_inputs(case.inputs, resizing.length)
        inputs = tuple(
            remap_indices(tensor, length) if tensor.name in indices else tensor
            for tensor in resize_inputs(case, resizing, length)
        )
        if not all(inputs):
            return None
        valid = tuple(filter(None, inputs))
        try:
            results = self._run_pilot(valid, is_guarded=True)  # it may import or compile
            # Counting does not need equal values, so this run also tests for dependencies.
            with _count_python_lines() as line_count:
                perturbed = self._run_pilot(_perturb_one_element(valid, length, case.held))
        except (Refusal, Unavailable, CheckFailure, DeclarationError):
            return None
        is_pairwise = length == DEPENDENCY_LENGTH and any(
            _count_changed_rows(array, perturbed[key], length) > 1
            for key, array in results.items()
            if key in perturbed
        )
        element_count = max((array.size for array in results.values()), default=0)
        return Cost(length, element_count, line_count[0], is_pairwise)

    def _run_pilot(
        self, inputs: Inputs, is_guarded: bool = False
    ) -> Mapping[tuple[str, str], Array]:
        """Return the operator's outputs and gradients, and the reference's outputs."""
        context = make_variant_context(self.context, self.baseline.routes, inputs)
        arrays: dict[str, Mapping[str, Array | None]] = {}
        if self.route:
            kernel = context.build_kernel(*self.route)
            if is_guarded and kernel.is_host:  # the variants report an overrun
                check_allocations(context, kernel)
            run = context.run(kernel, self.baseline.wrt)
            arrays["output"] = run.arrays
            if grad_outputs := self.baseline.wrt and draw_grad_outputs(context, run):
                with suppress(CheckFailure, Unavailable):  # the variant reports it
                    arrays["gradient"] = run.backward(grad_outputs)
        if context.case.reference:
            arrays["reference"] = run_reference(context.case, inputs, context.record).arrays
        return {
            (source, name): array
            for source, by_name in arrays.items()
            for name, array in by_name.items()
            if array is not None
        }


def _perturb_one_element(inputs: Inputs, length: int, excluded: frozenset[str]) -> Inputs:
    """Change the middle element along the axis of `length`, in the inputs of the highest rank."""
    floats = [t for t in inputs if t.is_inexact and t.size and t.name not in excluded]
    floats = [tensor for tensor in floats if length in tensor.shape]
    rank = max((tensor.ndim for tensor in floats), default=0)
    perturbed = {}
    for tensor in (tensor for tensor in floats if tensor.ndim == rank):
        data = np.array(upcast(tensor.data))
        index = tuple(length // 2 if n == length else 0 for n in tensor.shape)
        # The farther extreme is a large change that stays within the operator's domain.
        extremes = (data.flat[data.real.argmin()], data.flat[data.real.argmax()])
        data[index] = max(extremes, key=lambda value: abs(value - data[index]))
        perturbed[tensor.name] = tensor.with_data(cast_array(data, tensor.dtype))
    return tuple(perturbed.get(tensor.name, tensor) for tensor in inputs)


def _count_changed_rows(before: Array, after: Array, length: int) -> int:
    """Count the rows along the axis of `length` in which over a quarter of the elements differ."""
    if before.shape != after.shape or length not in before.shape:
        return 0
    is_changed = (before != after) & (before == before)
    return int(np.count_nonzero(4 * is_changed.sum(before.shape.index(length)) > length))


@contextmanager
def _count_python_lines() -> Iterator[list[int]]:
    """Yield a counter of executed lines, which finds loops in a reference or an interpreter."""
    counter, previous = [0], sys.gettrace()

    def trace(*_: object) -> Any:
        counter[0] += 1
        return trace

    sys.settrace(trace)
    try:
        yield counter
    finally:
        sys.settrace(previous)


@contextmanager
def limit_host_memory() -> Iterator[None]:
    """Make an allocation that is quadratic in a long axis raise, before it fills the memory."""
    if sys.platform != "linux":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    data_pages = int(Path("/proc/self/statm").read_text().split()[5])
    limit = data_pages * resource.getpagesize() + MAX_EXTRA_BYTES
    if soft != resource.RLIM_INFINITY:
        limit = min(limit, soft)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
