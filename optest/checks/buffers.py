"""Checks that an operator assigns over, or adds onto, what an output's memory held."""

from __future__ import annotations

import numpy as np

from optest.arrays.blocks import compute_magnitudes
from optest.arrays.dtypes import Array, cast_array, get_precision, is_inexact, upcast
from optest.arrays.equality import is_bitwise_equal
from optest.errors import CheckFailure
from optest.execution.comparer import Comparer
from optest.execution.failures.output import BufferMismatch, UninitializedOutput
from optest.execution.run import Run


def check_buffers(run: Run, comparer: Comparer) -> None:
    _check_written(run)
    buffers = [tensor for tensor in run.inputs if tensor.buffer]
    if not buffers:
        return
    prefills = {t.name: _make_second_prefill(t.data, t.buffer == "assign") for t in buffers}
    rerun_results = run.again(prefills).arrays
    for tensor in buffers:
        expected, extra_atol = run.arrays[tensor.name], np.zeros(())
        if tensor.buffer == "add":
            expected = upcast(expected) + (upcast(prefills[tensor.name]) - upcast(tensor.data))
            if tensor.is_inexact:
                extra_atol = (
                    8 * get_precision(tensor.dtype).eps * (1 + compute_magnitudes(tensor.data))
                )
        if mismatch := comparer.find_mismatch(
            tensor.name, rerun_results[tensor.name], expected, extra_atol
        ):
            summary = mismatch.summarize()
            raise CheckFailure(
                BufferMismatch(run.kernel.route, tensor.name, str(tensor.buffer), summary)
            )


def _make_second_prefill(first: Array, prefers_nan: bool) -> Array:
    if first.dtype.kind == "b":
        return np.asarray(~first)
    if prefers_nan and is_inexact(first.dtype):
        return np.full_like(first, np.nan)  # survives even a multiplication by zero
    return cast_array(np.asarray(upcast(first) * 2 + 1), first.dtype)


def _check_written(run: Run) -> None:
    """Repeat a device's run on poisoned memory, which the CPU's first run already has.

    It is a run of its own because a framework may choose other kernels while it poisons.
    """
    if run.kernel.is_host:
        return
    poisoned_results = run.rerun_on_poisoned_memory().results
    for name, result in run.results.items():
        poisoned = poisoned_results.get(name, result)
        if name in run.case.intermediate or not is_inexact(result.dtype):
            continue
        if poisoned.shape == result.shape and not is_bitwise_equal(poisoned.values, result.values):
            if count := np.count_nonzero(np.isnan(poisoned.data) & ~np.isnan(result.data)):
                raise CheckFailure(UninitializedOutput(run.kernel.route, name, int(count)))
