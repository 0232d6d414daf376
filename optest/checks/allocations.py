"""Checks that an operator stays within the tensors that it allocates for itself."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from optest.backends.bands import AllocationGuard
from optest.backends.protocol import Kernel
from optest.errors import BackwardRaised, CheckFailure, Refusal, Unavailable
from optest.execution.context import Context
from optest.execution.failures.output import OutOfBoundsWrite, OutputReason
from optest.execution.run import Run
from optest.isolation.job import retire_worker


def check_allocations(
    context: Context, kernel: Kernel, wrt: Sequence[str] = (), outputs: Sequence[str] = ()
) -> None:
    """Run the forward, and the backward from `outputs`, with a band after each allocation.

    The results are not looked at, since a framework may take other paths while it is watched.
    """
    if context.backend.is_built_in(kernel.case) or not (guard := kernel.make_allocation_guard()):
        return
    if context.backend.is_compiled(kernel.case):
        context.record_skip(OutputReason.ALLOCATIONS_OF_COMPILED)
        return
    kernel.allocation_guard = guard
    try:
        run = Run(context.record, kernel, wrt=wrt)
        _require_intact(guard, kernel, is_backward=False)
        results = {
            n: y for n, y in run.results.items() if wrt and n in outputs and y.differentiable
        }
        if ones := {name: np.ones(y.shape, y.dtype) for name, y in results.items()}:
            run.backward(ones)
            _require_intact(guard, kernel, is_backward=True)
    except (Refusal, Unavailable, BackwardRaised) as error:
        context.record_skip(OutputReason.ALLOCATION_RUN_REFUSED, error=error)
    finally:
        kernel.allocation_guard = None


def _require_intact(guard: AllocationGuard, kernel: Kernel, is_backward: bool) -> None:
    if allocation := guard.find_overrun():
        retire_worker()
        raise CheckFailure(OutOfBoundsWrite(kernel.route, allocation, "after", is_backward, True))
