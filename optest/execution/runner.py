"""Runs one check on a declared case, in this process or in a worker, and fills its record."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from time import perf_counter
from typing import Any

from optest import backends
from optest.arrays.memory import reuse_freed_arrays
from optest.case.case import Case
from optest.declaration.caveats import find_caveats
from optest.errors import CannotVerify, Refusal
from optest.execution.context import Context
from optest.execution.failures.general import GeneralReason
from optest.execution.gpus import diagnose_unusable_gpu
from optest.execution.host_inputs import find_host_inputs
from optest.execution.monitor import (
    IsolationRequired,
    Monitor,
    TestProcessMonitor,
)
from optest.execution.oracles import get_reference_oracle
from optest.execution.records import BACKWARD, FAILED, FORWARD, Record
from optest.execution.results import CheckResult, Status, capture_result
from optest.isolation.crash import Crashed, UnusableCause, WorkerUnusable
from optest.isolation.job import get_running_job, run_step
from optest.outcomes import Skip, Unverified

type Check = Callable[[Context], Any]

__unittest = True  # keeps these frames out of tracebacks
__tracebackhide__ = True


def run_check(
    record: Record,
    declare: Callable[[], Case],
    check: Check,
    on_start: Callable[[Record], None] | None = None,
    make_monitor: Callable[[Case], Monitor] | None = None,
) -> CheckResult:
    """Run `check` on the case that `declare` returns.

    By default it moves to a worker at its first derived run. With `make_monitor` it stays here.
    """
    reuse_freed_arrays()
    start_time = perf_counter()
    try:
        context = _open_context(record, declare())
        if on_start:
            on_start(record)
        with make_monitor(context.case) if make_monitor else nullcontext():
            context = find_host_inputs(context)
        if make_monitor or not is_isolation_enabled():
            result = _execute(check, context, (make_monitor or Monitor)(context.case))
        else:
            result = _execute_with_isolation(check, context)
    except Exception as error:
        result = CheckResult.from_error(error)
    if result.status not in (Status.PASS, Status.SKIP) and record.backend:
        _record_unusable_gpu(record)
    record.finish(result, perf_counter() - start_time)
    return result


def is_isolation_enabled() -> bool:
    return not get_running_job() and os.environ.get("OPTEST_ISOLATION") != "off"


def run_part(context: Context, name: str, check: Check) -> CheckResult:
    """Run `check` as one step of the current check, with a record of its own in `record.parts`."""

    def run() -> tuple[Record, CheckResult]:
        part, start_time = context.record.make_part(name, context.get_places()), perf_counter()
        result = _execute(check, context.with_record(part), None)
        part.finish(result, perf_counter() - start_time)
        return part, result

    try:
        part, result = run_step(name, run)
    except Crashed as crashed:
        part = context.record.make_part(name, context.get_places())
        part.finish(result := record_crash(part, crashed), 0.0)
    context.record.parts.append(part)
    return result


def record_crash(record: Record, crashed: Crashed) -> CheckResult:
    if run := crashed.crash.run:
        record.places = [run.route.place]
        record.record_coverage(run.route.place, BACKWARD if run.is_backward else FORWARD, FAILED)
    return CheckResult.from_error(crashed)


def _open_context(record: Record, case: Case) -> Context:
    record.operator, record.dtype = case.operator, case.dtype
    context = Context.resolve(case, record)
    record.backend, record.dtype = context.backend.name, context.case.dtype
    record.places = context.get_places()
    for caveat in find_caveats(case):
        record.record_skip(caveat)
    return context


def _execute(check: Check, context: Context, monitor: Monitor | None) -> CheckResult:
    """Run `check` in this process. With no `monitor`, it is part of a check that is running."""

    def run() -> Any:
        value = check(context)
        if not context.record.routes:
            raise CannotVerify(Unverified(GeneralReason.NO_ROUTE))
        return value

    def run_configured() -> Any:
        assert monitor
        with context.configure(), monitor:
            return run()

    return capture_result(run_configured if monitor else run)


def _execute_with_isolation(check: Check, context: Context) -> CheckResult:
    record, initial_record = context.record, context.record.copy()
    monitor = TestProcessMonitor(context.case, record.places)
    try:
        return _execute(check, context, monitor)
    except IsolationRequired as error:
        request = error.with_traceback(None)  # the frames hold the tensors of the runs so far
    record.replace_with(initial_record)
    return execute_in_worker(check, context.with_record(record), request, monitor.completed_phases)


def execute_in_worker(
    check: Check, context: Context, request: IsolationRequired, completed_phases: set[bool]
) -> CheckResult:
    """Run `check` in a worker. If none reproduces the declared call, run it here and say so."""
    try:
        return _submit_check(check, context, request, completed_phases)
    except Crashed as crashed:
        return record_crash(context.record, crashed)
    except WorkerUnusable as error:
        context.record_skip(GeneralReason.NO_ISOLATION, cause=error.cause, detail=error.detail)
    return _execute(check, context, Monitor(context.case))


def _submit_check(
    check: Check, context: Context, request: IsolationRequired, completed_phases: set[bool]
) -> CheckResult:
    if not hasattr(os, "fork"):
        raise WorkerUnusable(UnusableCause.NO_FORK)
    from optest.execution.isolated_check import CheckJob, IsolatedCheck
    from optest.execution.reproduction import DeclaredCall

    call = DeclaredCall(request.case, request.wrt, request.outputs, has_repeats=request.has_repeats)
    execute = partial(_execute, check)
    job = CheckJob(context.case, context.record, execute, call, request.needs_all_state)
    record, result = IsolatedCheck(job, completed_phases).run(partial(_verify_refusal, context))
    context.record.replace_with(record)
    return result


def _verify_refusal(context: Context, refusal: Refusal) -> bool:
    """Repeat the declared call and its reference here, where an error has its own traceback.

    Return False if only the worker's reference raises: no worker has been shown to reproduce it.
    """
    scratch = context.with_record(context.record.copy())
    with scratch.configure(), Monitor(context.case):
        get_reference_oracle(scratch.on_each_route(scratch.run)[0])
    return refusal.function_label != "reference"


def _record_unusable_gpu(record: Record) -> None:
    if any(place.startswith("gpu") for place in record.places):
        if diagnosis := diagnose_unusable_gpu(backends.load(record.backend)):
            record.record_skip(Skip(GeneralReason.UNUSABLE_GPU, diagnosis=diagnosis))
