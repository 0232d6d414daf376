"""The subject of a timer: a bare call on device tensors, with all setup outside the clock."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from optest.arrays.blocks import get_max_abs
from optest.arrays.dtypes import Array, cast_array
from optest.arrays.equality import get_max_difference, is_all_close, is_bitwise_equal
from optest.arrays.memory import pause_garbage_collector
from optest.backends.protocol import Kernel, Step
from optest.case import tree
from optest.case.case import Case
from optest.comparison import Tolerances
from optest.errors import CheckFailure, Refusal
from optest.execution.comparer import Comparer
from optest.execution.context import Context
from optest.execution.failures.timing import BEFORE_TIMING, NoBackwardToTime
from optest.execution.selection import select_gradient_outputs
from optest.timing import statistics
from optest.timing.clocks import Clocks

WARM_UP_SECONDS = 0.004
REPEAT_RTOL = 1e-2  # of the largest gradient; above the error of atomic adds
DEVICE_SAMPLES = 7
MAX_QUEUED_CALLS = 100  # a device's queue holds about a thousand launches
DEVICE_BATCH_SECONDS = 2e-3  # a batch on a device must be this long to hide its first launch
MIN_FRESH_RUNS, MAX_FRESH_RUNS = 8, 100  # to estimate the variation between runs
FRESH_RUN_ELEMENTS = 1 << 26  # the input and result elements that those runs may process in total
DRIFT_MARGIN = 3  # the result after timing may differ by this many times that variation


class Subject:
    """A kernel's forward, or its backward for the inputs `wrt`, ready to be sampled."""

    def __init__(self, context: Context, kernel: Kernel, wrt: Sequence[str], cold: bool) -> None:
        self.context, self.kernel, self.wrt = context, kernel, wrt
        self.run = context.run(kernel, wrt)
        self.run.require_inputs_unchanged()
        self.grad_outputs = self._make_grad_outputs() if wrt else {}
        self.initial_results = self._compute_initial_results()
        self.is_single_use = not self._can_repeat()
        self.cold, self.clocks = cold, Clocks(kernel)
        self.samples: list[float] = []
        self.runs = 0
        with kernel.activate():  # a long static program takes seconds to bind, so this one is kept
            binding = self.run.binding
            self.step = binding.backward(self.grad_outputs) if wrt else binding.forward()

    def _can_repeat(self) -> bool:
        """Return whether a call leaves its inputs and state unchanged, so that it can be looped."""
        run, current_inputs = self.run, self.run.binding.inputs()
        if any(
            not is_bitwise_equal(current_inputs.get(t.name, t.data), t.data) for t in run.inputs
        ):
            return False
        if not run.binding.reusable or not all(map(run.is_state_unchanged, run.case.state)):
            return False
        if not self.wrt:
            return not _has_mutable_state(run.case) or self._is_forward_repeatable()
        if self.kernel.backward_includes_forward:
            return True
        return not run.case.consumes_output_grad and self._is_backward_repeatable()

    def _is_forward_repeatable(self) -> bool:
        """Return whether a second call has the same results, unlike one that grows a cache."""
        with self.kernel.activate():
            step = self._make_fresh_step()
            for _ in range(2):
                self.kernel.reseed()
                repeated = self.kernel.run_step(step)
        return all(
            is_bitwise_equal(repeated[name].data, first)
            for name, first in self.initial_results.items()
        )

    def _is_backward_repeatable(self) -> bool:
        """Return whether a second backward works, unlike one that overwrites its saved tensors."""
        try:
            with self.kernel.activate():
                repeated = self.kernel.run_step(self.run.binding.backward(self.grad_outputs))
        except Refusal:
            return False
        return all(
            is_bitwise_equal(repeated[name], first)
            or is_all_close(repeated[name], first, 0, REPEAT_RTOL * get_max_abs(first))
            for name, first in self.initial_results.items()
        )

    def _make_grad_outputs(self) -> dict[str, Array]:
        arrays = self.run.arrays
        names = [name for name in select_gradient_outputs(self.context, self.run) if name in arrays]
        rng = np.random.default_rng(self.kernel.case.seed)
        return {
            n: cast_array(np.asarray(rng.uniform(0.5, 1, arrays[n].shape)), arrays[n].dtype)
            for n in names
        }

    def _compute_initial_results(self) -> dict[str, Array]:
        if not self.wrt:
            names = self.context.list_checked_outputs(self.run)
            return {name: y for name, y in self.run.arrays.items() if name in names}
        gradients = {n: g for n, g in self.run.backward(self.grad_outputs).items() if g is not None}
        if not gradients:
            raise CheckFailure(NoBackwardToTime(self.kernel.route))
        return gradients

    @property
    def bytes_moved(self) -> int:
        read = [t.data for t in self.run.inputs if t.buffer != "assign"]
        arrays = [*read, *self.grad_outputs.values(), *self.initial_results.values()]
        return sum(array.nbytes for array in arrays) * self.kernel.case.repeat

    def rebind_tensors(self) -> None:
        """Switch to fresh tensors, at fresh addresses."""
        with self.kernel.activate():
            self.step = self._make_fresh_step()

    def _make_fresh_step(self) -> Step:
        binding = self.kernel.bind(self.run.inputs, self.wrt)
        if not self.wrt:
            return binding.forward()
        self.kernel.reseed()
        self.kernel.run_step(binding.forward())
        return binding.backward(self.grad_outputs)

    def warm_up(self) -> float:
        """Run for a few milliseconds, and return an estimate of the seconds for one call."""
        start_time, count = perf_counter(), 1
        while True:
            with self.kernel.activate():
                seconds = self._time_batch(count)
            if perf_counter() - start_time > WARM_UP_SECONDS:
                return seconds
            count *= 2

    def take_samples(self, batches: Sequence[int], with_priming_call: bool = False) -> None:
        """Take a sample for each batch of calls. A priming call refills the caches, untimed."""
        with self.kernel.activate(), pause_garbage_collector():
            if with_priming_call:
                self._time_batch(1)
            self.samples += map(self._time_batch, batches)
        self.runs += sum(batches)

    @property
    def is_batched(self) -> bool:
        """Whether calls follow each other with nothing between."""
        return not self.is_single_use and not self.cold

    def _time_batch(self, count: int) -> float:
        if self.is_batched:
            return self.clocks.time_on_host(self.step.call, count)
        return sum(self.clocks.time_on_host(self._prepare_call(), 1) for _ in range(count)) / count

    def _prepare_call(self) -> Callable[[], Any]:
        if self.is_single_use:
            self.step = self._make_fresh_step()
        if self.cold:
            self.clocks.flush_cache()
        return self.step.call

    def time_preparation(self) -> float:
        """Measure the work between two calls that are not batched."""
        start_time = perf_counter()
        with self.kernel.activate():
            self._prepare_call()
        return perf_counter() - start_time

    def measure_device_time(self) -> float | None:
        """Time one call by the device's own clock, if it has one."""
        seconds = statistics.compute_median(self.samples)
        count = (
            min(MAX_QUEUED_CALLS, math.ceil(DEVICE_BATCH_SECONDS / seconds))
            if self.is_batched
            else 1
        )
        with self.kernel.activate(), pause_garbage_collector():
            if not self.clocks.has_device_clock:
                return None
            samples = [
                self.clocks.time_on_device(self._prepare_call(), count, seconds, self.is_batched)
                for _ in range(min(DEVICE_SAMPLES, self.runs))
            ]
        return statistics.compute_median(samples)

    def require_same_results(self) -> None:
        """Fail if the results have changed during timing, which invalidates the measurement."""
        final_results = self._compute_results(None if self.is_single_use else self.step)
        comparer = Comparer(
            self.context, self.run.inputs, None, Tolerances(equal_nan=True), sides=2
        )
        for name, expected in self.initial_results.items():
            if not is_bitwise_equal(
                final_results[name], expected
            ) and not self._is_within_run_variation(name, final_results[name]):
                comparer.require(self.kernel, name, final_results[name], expected, BEFORE_TIMING)

    def _compute_results(self, step: Step | None) -> dict[str, Array]:
        with self.kernel.activate():
            step = step or self._make_fresh_step()
            self.kernel.reseed()
            results = self.kernel.run_step(step)
        return {
            name: results[name] if self.wrt else results[name].data for name in self.initial_results
        }

    def _is_within_run_variation(self, name: str, final: Array) -> bool:
        """Return whether nondeterminism, as of atomic adds, explains `final`, rather than drift."""
        initial = self.initial_results[name]
        if final.shape != initial.shape:
            return False
        if not math.isfinite(final_error := get_max_difference(final, initial)):
            return False
        element_count = initial.size + sum(tensor.size for tensor in self.run.inputs)
        run_count = min(max(FRESH_RUN_ELEMENTS // element_count, MIN_FRESH_RUNS), MAX_FRESH_RUNS)
        errors, first = [final_error], self._compute_results(None)[name]
        for _ in range(run_count - 1):
            fresh = self._compute_results(None)[name]
            if not fresh.shape == first.shape == initial.shape:
                return False
            # Under drift the error grows monotonically; under nondeterminism it does not.
            errors.append(get_max_difference(fresh, initial))
            is_drift = all(a <= b for a, b in itertools.pairwise(errors))
            if not is_drift and final_error <= DRIFT_MARGIN * get_max_difference(fresh, first):
                return True
        return False


def _has_mutable_state(case: Case) -> bool:
    """Return whether the call has a module, or a mutable constant."""
    nodes = (node for _, node in (*case.call.positional, *case.call.keywords))
    is_mutable = (tree.copy_mutable(c) is not c for node in nodes for c in tree.get_constants(node))
    return bool(case.callee and case.callee.modules.containers) or any(is_mutable)
