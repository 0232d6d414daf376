"""Runs a sweep's checks on one line, inside a worker."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from optest.case.case import Case
from optest.checks.edge.check import EdgeOptions, check_edge_cases
from optest.checks.stability import check_stability
from optest.checks.transforms.check import TransformOptions, check_transforms
from optest.comparison import Tolerances
from optest.errors import CannotVerify, DeclarationError, NoKernel, Unavailable
from optest.execution.context import Context
from optest.execution.failures.sweep import GeneratedIntegersFailure, RefusedLine, SweepReason
from optest.execution.monitor import WorkerMonitor
from optest.execution.records import FORWARD, NO_KERNEL, Record
from optest.execution.results import Status
from optest.execution.runner import Check, record_crash, run_check
from optest.generators.variant import KINDS
from optest.isolation.crash import Crash, Crashed
from optest.isolation.job import get_running_job, run_step
from optest.outcomes import Skip
from optest.reporting.lines import NO_CHECK
from optest.sweep.conventions import FOR_EDGE_CASES, FOR_OUTPUTS, FOR_TIMERS, check_with_conventions
from optest.sweep.declaring import LineDeclaration, find_valid_case
from optest.sweep.gradients import LineGradient
from optest.sweep.jobs import EDGES, GRAD, STABILITY, TIMING, TRANSFORMS, Job, Settings
from optest.sweep.line_records import describe_error, set_failure
from optest.sweep.notation import parse_line
from optest.sweep.pasting import format_test
from optest.sweep.targets import resolve_target
from optest.timing.timers import TimingOptions, measure_routes

RANKING_ITERATIONS = 3  # timed calls of a recorded line, which are enough to rank it
FORWARD_TIMER, BACKWARD_TIMER = "timeit_output", "timeit_grad"
DEFAULT_KINDS = [name for name, kind in KINDS.items() if not kind.is_extreme]


class LineCheck:
    """Each check is a step of the worker's job. A crash ends the line."""

    def __init__(self, job: Job, settings: Settings, places: Mapping[str, Sequence[str]]) -> None:
        """`places` has those of each back end."""
        self.job, self.settings, self.places = job, settings, places
        # Both describe the whole line, and are stored in its last record.
        self.metadata: dict[str, Any] = {}
        self.skips: list[Skip] = []
        self._passed_checks: set[str] = set()
        self._current_check = STABILITY

    def run_checks(self) -> Iterator[Record]:
        """Yield the record of each check as it ends."""
        try:
            unchecked_record = self._declare_case()
        except Crashed as crashed:
            record = self._make_crash_record(crashed)
            if self.declaration.has_integers and not self.job.recording:
                set_failure(record, Status.CRASH, GeneratedIntegersFailure(crashed.crash))
            unchecked_record = record
        if unchecked_record:
            yield unchecked_record
            return
        try:
            for name, check in self._select_checks():
                yield self._run_check(name, check)
        except Crashed as crashed:
            yield self._make_crash_record(crashed)

    def _declare_case(self) -> Record | None:
        """Set `case`, or return the record that says why the line has none."""
        record = Record(self.job.text, NO_CHECK, status=Status.SKIP)
        try:
            line = parse_line(self.job.text)
            record.operator = line.api
            target = resolve_target(line.api, self.settings)
            self.declaration = LineDeclaration(self.job, line, target)
            record.backend = target.backend
            os.environ["OPTEST_PLACES"] = ",".join(self.places[target.backend])
            form, self.case = find_valid_case(self.declaration, self._run_preparation)
        except DeclarationError as error:
            return set_failure(record, Status.ERROR, RefusedLine(self.job.source, str(error)))
        except CannotVerify as error:
            return set_failure(record, Status.SKIP, error.failure)
        except Unavailable as error:
            record.message = str(error)
            if isinstance(error, NoKernel):
                record.record_coverage("cpu", FORWARD, NO_KERNEL)
                record.dtype = self.case.dtype
            return record
        self.metadata |= {"form": str(form), "kernels": sorted(self.declaration.kernels)}
        self.gradient = LineGradient(self.declaration, self.case)
        return None

    def _make_monitor(self, case: Case) -> WorkerMonitor:
        job = get_running_job()
        assert job
        return WorkerMonitor(case, job, self.settings.timeout)

    def _run_preparation[T](self, case: Case, function: Callable[[], T]) -> T:
        """Call `function`, which runs `case` outside any check."""

        def run_monitored() -> T:
            with self._make_monitor(case):
                return function()

        self.case = case
        return run_step("preparation", run_monitored, is_stored=False)

    def _make_crash_record(self, crashed: Crashed) -> Record:
        case, name = self.case, self._current_check
        record = Record(
            self.job.text, name, case.operator, case.backend, case.dtype, places=["cpu"]
        )
        record_crash(record, crashed)
        record.details["paste"] = self._format_test(name)
        return set_failure(record, Status.CRASH, crashed.crash)

    def _select_checks(self) -> Iterator[tuple[str, Check]]:
        """Yield each check that applies, given the results of the earlier ones."""
        selected, is_recorded = self.settings.checks, bool(self.job.recording)
        if STABILITY in selected:
            yield STABILITY, self._check_stability
        if GRAD in selected and self._discover_gradients():
            yield GRAD, self.gradient.check_gradients
        if STABILITY in selected and STABILITY not in self._passed_checks and not is_recorded:
            return  # the other checks would report the same fault
        if TRANSFORMS in selected:
            yield TRANSFORMS, self._check_transforms
        if EDGES in selected:
            yield EDGES, partial(check_with_conventions, FOR_EDGE_CASES, check=self._check_edges)
        if TIMING in selected or is_recorded:
            options = TimingOptions(iters=None if TIMING in selected else RANKING_ITERATIONS)
            yield FORWARD_TIMER, partial(self._time_forward, options)
            library = self.declaration.target.library
            has_backward_lines = is_recorded and library and library.traces_backward
            if GRAD in self._passed_checks and not has_backward_lines:
                yield BACKWARD_TIMER, partial(self.gradient.time_backward, options)

    def _discover_gradients(self) -> bool:
        self._current_check = GRAD
        has_gradient = self._run_preparation(self.case, self.gradient.discover_inputs)
        self.skips, self.metadata["gradients"] = self.gradient.skips, self.gradient.wrt
        if self.job.recording:
            self.metadata["backward_kernels"] = sorted(self.gradient.kernels)
        return has_gradient

    def _check_stability(self, context: Context) -> None:
        if self.case.state:
            context.record_skip(SweepReason.IN_PLACE_INPUTS, names=list(self.case.state))
        tolerances = Tolerances(equal_nan=self.declaration.may_be_infinite)
        check_with_conventions(
            FOR_OUTPUTS, context, lambda each, _: check_stability(each, tolerances, False)
        )

    def _time_forward(self, options: TimingOptions, context: Context) -> None:
        check_with_conventions(FOR_TIMERS, context, lambda each, _: measure_routes(each, options))

    def _check_transforms(self, context: Context) -> None:
        options = TransformOptions(
            no_grad_set=self.gradient.no_grad_set,
            structure=self.gradient.structure,
            gradients=GRAD in self._passed_checks,
            is_standalone=False,
        )
        check_transforms(context, options)

    def _check_edges(self, context: Context, structure: dict[str, str]) -> None:
        options = EdgeOptions(
            only=DEFAULT_KINDS,
            no_grad_set=self.gradient.no_grad_set,
            structure=self.gradient.structure | structure,
            timeout=self.settings.timeout,
            checks_gradients=GRAD in self._passed_checks,
            is_standalone=False,
        )
        check_edge_cases(context, options)

    def _run_check(self, name: str, check: Check) -> Record:
        self._current_check = name
        record, self.gradient.structure = run_step(name, partial(self._execute_check, name, check))
        if record.status is Status.PASS:
            self._passed_checks.add(name)
        return record

    def _execute_check(self, name: str, check: Check) -> tuple[Record, dict[str, str]]:
        """Return the record, and the input structure that later checks need from this step."""
        record = Record(self.job.text, name)
        case = self.case.replace(is_timed=True) if name.startswith(TIMING) else self.case
        result = run_check(record, lambda: case, check, make_monitor=self._make_monitor)
        if record.status is Status.ERROR and result.user_error:
            record.failure = describe_error(result.user_error)
        elif name != EDGES and result.failure and result.failure.find(Crash):
            record.status = Status.CRASH  # in a step of the check's own
        if record.status not in (Status.PASS, Status.SKIP):
            record.details["paste"] = self._format_test(name)
        return record, self.gradient.structure

    def _format_test(self, name: str) -> str:
        takes_options = name in (GRAD, EDGES, TRANSFORMS)
        options = self.gradient.get_options(with_outputs=name == GRAD) if takes_options else {}
        return format_test(self.declaration, self.case, name, options)
