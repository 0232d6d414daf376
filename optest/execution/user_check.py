"""Protects the derived runs of a user's own check.

The check itself stays in the test's process, since it may have effects that the test relies on.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

from optest.arrays.dtypes import Array
from optest.backends.protocol import Binding, Gradients, Kernel, Results
from optest.case.case import Case
from optest.case.route import Route
from optest.case.tensor import Tensor
from optest.execution.context import Context
from optest.execution.monitor import IsolationRequired, Monitor, TestProcessMonitor
from optest.execution.run import Run
from optest.execution.runner import execute_in_worker, is_isolation_enabled


class UserCheckContext(Context):
    def run(self, kernel: Kernel, wrt: Sequence[str] = ()) -> Run:
        return _ProtectedRun(self, self.record, kernel, wrt=wrt, poisons=kernel.is_host)


class _ProtectedRun(Run):
    """Is made in a worker, and only there, if it needs isolation."""

    _request: IsolationRequired | None = None

    def __init__(self, context: Context, *arguments: Any, **keywords: Any) -> None:
        self._context = context
        super().__init__(*arguments, **keywords)

    def rerun_on_kernel(
        self, kernel: Kernel, inputs: Sequence[Tensor] | None, wrt: Sequence[str] = ()
    ) -> Run:
        return self._copy_names(_ProtectedRun(self._context, self.record, kernel, inputs, wrt))

    def _run_forward(self, expected_grads: Mapping[str, Array] | None = None) -> Results:
        try:
            return super()._run_forward(expected_grads)
        except IsolationRequired as request:
            self._request = request.with_traceback(None)
        self.binding = cast("Binding", SimpleNamespace(form=None, non_numeric_results=()))
        return cast("Results", self._run_in_worker(None))

    def backward(
        self, output_grads: Mapping[str, Array], watch: bool = False, layout: str = ""
    ) -> Gradients:
        if self._request is None:
            return super().backward(output_grads, watch, layout)
        return cast("Gradients", self._run_in_worker(output_grads))

    def _run_in_worker(self, grad_outputs: Mapping[str, Array] | None) -> Any:
        assert self._request
        case = self.case.replace(inputs=tuple(self.inputs))
        job = partial(_make_run, case, self.kernel.route, self.wrt, grad_outputs)
        record = self.record.make_part(self.record.check, self._context.get_places())
        result = execute_in_worker(job, self._context.with_record(record), self._request, {False})
        for skip in record.skips:
            self.record.record_skip(skip)
        if result.error:
            raise result.error
        return result.value


def _make_run(
    case: Case,
    route: Route,
    wrt: Sequence[str],
    grad_outputs: Mapping[str, Array] | None,
    context: Context,
) -> Results | Gradients:
    context.record.routes.append(route)
    run = Run(context.record, context.backend.kernel(case, *route), wrt=wrt)
    return run.results if grad_outputs is None else run.backward(grad_outputs)


def run_user_check[T](context: Context, check: Callable[[Context], T]) -> T:
    case = context.case
    monitor = (
        TestProcessMonitor(case, context.get_places()) if is_isolation_enabled() else Monitor(case)
    )
    with monitor:
        return check(UserCheckContext(case, context.record, is_declared=True))
