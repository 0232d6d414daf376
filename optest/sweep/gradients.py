"""The gradient check for a call that declares no inputs or outputs to differentiate."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from optest.case.case import Case
from optest.checks.gradient.check import check_grad
from optest.checks.gradient.options import GradientOptions
from optest.errors import BackwardRaised, CheckFailure, Refusal, Unavailable
from optest.execution.context import Context
from optest.execution.failures.gradient import GradientReason
from optest.execution.failures.sweep import SweepReason
from optest.execution.records import Record
from optest.execution.run import Run
from optest.execution.selection import find_differentiable_tensors, list_float_inputs
from optest.outcomes import Skip
from optest.sweep.conventions import FOR_GRADIENTS, check_with_conventions
from optest.sweep.declaring import LineDeclaration
from optest.timing.timers import TimingOptions, measure_routes

NO_BACKWARD_REASONS = (
    GradientReason.BACKWARD_NOT_IMPLEMENTED,
    GradientReason.FORWARD_REFUSES_GRADIENTS,
)


class LineGradient:
    def __init__(self, declaration: LineDeclaration, case: Case) -> None:
        self.declaration, self.case = declaration, case
        self.wrt: list[str] = []
        self.outputs: list[str] | None = None  # None for all
        self.skips: list[Skip] = []
        self.structure: dict[str, str] = {}
        self.kernels: set[str] = set()  # that a recorded call's forward and backward run

    @property
    def no_grad_set(self) -> list[str]:
        return [name for name in list_float_inputs(self.case) if name not in self.wrt]

    def get_options(self, with_outputs: bool) -> dict[str, Any]:
        """Return the arguments with which a test's `check_grad` checks the same gradients."""
        excluded = self.no_grad_set if self.wrt else []
        frozen = [t.name for t in self.case.inputs if t.name in self.case.frozen and t.is_inexact]
        options: dict[str, Any] = {"no_grad_set": excluded + frozen, "structure": self.structure}
        options["output_names"] = with_outputs and self.outputs
        return {name: value for name, value in options.items() if value}

    def discover_inputs(self) -> bool:
        """Set `wrt` to the inputs that have a gradient, and return whether there is one."""
        if not (floats := list_float_inputs(self.case)):
            return False
        # A framework may refuse to track one of them, such as the class weights of a loss.
        for unmarked in ((), floats) if len(floats) > 1 else ((),):
            scratch = Context(self.case.replace(unmarked=frozenset(unmarked)), Record("", ""))
            self.wrt = self._list_differentiable_inputs(scratch, floats)
            self.skips = [s for s in scratch.record.skips if s.reason in NO_BACKWARD_REASONS]
            if self.wrt or not self.skips:
                break
        if self.wrt and len(floats) > 1 and {*self.wrt} <= {*self.case.state}:
            self.wrt, self.skips = [], [Skip(SweepReason.UNTRACKED_UPDATE)]
        if self.no_grad_set and not self.skips:
            self.skips = [Skip(SweepReason.NO_GRADIENT, names=self.no_grad_set)]
        return bool(self.wrt)

    def _list_differentiable_inputs(self, scratch: Context, floats: list[str]) -> list[str]:
        if not scratch.backend.can_differentiate(self.case):
            return []
        library = self.declaration.target.library if self.declaration.job.recording else None
        trace = library.trace_kernels() if library else nullcontext(self.kernels)
        with scratch.configure(), np.errstate(all="ignore"), trace as self.kernels:
            for place in scratch.get_places():
                try:
                    run = scratch.run(scratch.build_kernel(place, "eager"))
                    wrt, outputs = (
                        find_differentiable_tensors(scratch, run, floats)
                        if run.results
                        else ([], [])
                    )
                    if wrt and len(outputs) > 1 and self.declaration.job.recording:
                        self.outputs = _list_outputs_with_gradient(run.again(wrt=wrt), outputs)
                    return wrt
                except (Unavailable, Refusal):
                    continue
                except CheckFailure:  # of the forward, which the stability check reports
                    break
        return []

    def check_gradients(self, context: Context) -> None:
        check_with_conventions(FOR_GRADIENTS, context, self._check_structure)

    def _check_structure(self, context: Context, structure: dict[str, str]) -> None:
        # A recorded call is replayed only as the program made it.
        self.structure, each_alone = structure, not self.declaration.job.recording
        check_grad(
            context,
            GradientOptions(self.wrt, self.outputs, structure=structure, each_alone=each_alone),
        )

    def time_backward(self, options: TimingOptions, context: Context) -> None:
        frozen = context.case.frozen.union(self.no_grad_set)
        measure_routes(
            context.derive(context.case.replace(frozen=frozen)), options._replace(backward=True)
        )


def _list_outputs_with_gradient(run: Run, outputs: Sequence[str]) -> list[str]:
    """Exclude the outputs that a kernel returns only for its backward, such as a norm's mean."""
    zeros = {name: np.zeros_like(run.arrays[name]) for name in outputs}

    def has_gradient(name: str) -> bool:
        gradients = run.again(wrt=run.wrt).backward({**zeros, name: np.ones_like(zeros[name])})
        return any(gradient is not None and gradient.any() for gradient in gradients.values())

    try:
        return list(filter(has_gradient, outputs)) or list(outputs)
    except BackwardRaised:  # which the check will report
        return list(outputs)
