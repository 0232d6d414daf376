"""Observes every run of a check.

In the test's process, it stops the check before the first run that needs a worker. In a worker, it
reports each run to the parent, and detects a device that an error has left unusable.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from time import perf_counter
from typing import Any, NamedTuple

from optest import backends
from optest.backends.protocol import Kernel
from optest.case.case import Case
from optest.case.tensor import Tensor
from optest.isolation.crash import RunDescription
from optest.isolation.job import RunningJob, WorkerCorrupted
from optest.isolation.run_state import RunStarted, StepPath
from optest.isolation.watchdog import DEFAULT_TIMEOUT, SETUP_TIMEOUT

SLOWDOWN = 20  # a derived run may take this many times the slowest declared one
SMALL_INPUT_SIZE = 1 << 15  # elements, below which repeating a run costs nothing to speak of


class PlannedRun(NamedTuple):
    kernel: Kernel
    inputs: Sequence[Tensor]
    wrt: Sequence[str] = ()
    is_backward: bool = False
    grad_output_layout: str = ""
    is_probe: bool = False  # it catches the operator's errors, so its end shows nothing

    @property
    def is_perturbed(self) -> bool:
        return self.inputs is not self.kernel.case.inputs

    @property
    def input_size(self) -> int:
        return sum(tensor.size for tensor in self.inputs)


class IsolationRequired(BaseException):
    """Stops a check in the test's process, so that it starts again in a worker.

    The worker must first reproduce the results of `case`, its gradients for `wrt`, and with
    `has_repeats` also whether they repeat.
    """

    def __init__(
        self,
        monitor: Monitor,
        case: Case,
        wrt: Sequence[str],
        outputs: Sequence[str],
        needs_all_state: bool,
    ) -> None:
        super().__init__()
        self.case, self.wrt, self.outputs = case, tuple(wrt or monitor.planned_wrt), tuple(outputs)
        self.needs_all_state = needs_all_state
        self.has_repeats = needs_all_state or monitor.plans_repeats


class Monitor(AbstractContextManager[Any]):
    """Is the current monitor within its `with`. This base class protects nothing."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.timeout = DEFAULT_TIMEOUT
        self.first_wrt: Sequence[str] = ()
        self.planned_wrt: Sequence[str] = ()
        self.plans_repeats = False
        self.max_run_seconds = 0.0  # measured only in a worker

    def __enter__(self) -> None:
        self._token = _current_monitor.set(self)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _current_monitor.reset(self._token)

    def watch(self, run: PlannedRun) -> AbstractContextManager[Any]:
        return nullcontext()

    def is_declared(self, run: PlannedRun) -> bool:
        """Return whether `run` is the user's call, with no derived input or transform."""
        case = run.kernel.case
        return (
            run.inputs is self.case.inputs
            and case.callee is self.case.callee
            and case.attributes is self.case.attributes
            and not (case.transform or case.derivative or case.is_reference)
        )

    def _has_partial_wrt(self, run: PlannedRun) -> bool:
        if run.kernel.case.is_reference or not run.wrt:
            return False
        self.first_wrt = self.first_wrt or run.wrt
        return set(run.wrt) != set(self.first_wrt)


class TestProcessMonitor(Monitor):
    """The user answers for the declared call. Any other path through the kernel needs a worker."""

    def __init__(self, case: Case, places: Sequence[str]) -> None:
        super().__init__(case)
        backend = backends.load(case.backend)
        self.has_device = any(backend.get_base_place(place) != "cpu" for place in places)
        self.is_built_in = backend.is_built_in(case)
        self.completed_phases: set[bool] = set()  # each `is_backward` that a declared run has had

    def watch(self, run: PlannedRun) -> AbstractContextManager[Any]:
        if self._needs_isolation(run):
            raise IsolationRequired(self, self.case, self.first_wrt, (), needs_all_state=False)
        if self.is_declared(run) and not run.is_probe:
            self.completed_phases.add(run.is_backward)
        return nullcontext()

    def _needs_isolation(self, run: PlannedRun) -> bool:
        case = run.kernel.case
        if case.is_reference:
            return run.is_perturbed and not run.kernel.is_host
        # One value out of range can leave a device unusable for the rest of the process.
        if self._has_partial_wrt(run) or (self.has_device and run.inputs is not self.case.inputs):
            return True
        if self.is_built_in:  # which refuses a dtype, a layout or a transform by raising
            return False
        is_other_form = _get_form(run.inputs) != _get_form(self.case.inputs)
        return bool(run.grad_output_layout or case.transform or is_other_form)


def _get_form(inputs: Sequence[Tensor]) -> list[tuple[object, ...]]:
    return [(tensor.dtype, tensor.shape, tensor.view) for tensor in inputs]


class WorkerMonitor(Monitor):
    def __init__(self, case: Case, job: RunningJob, timeout: float | None = None) -> None:
        """With no `timeout`, the declared call is known to return, and may take long to set up."""
        super().__init__(case)
        self.job, self.dtype = job, case.dtype
        self.timeout, self.is_declared_call_trusted = timeout or DEFAULT_TIMEOUT, timeout is None
        self.max_declared_seconds = 0.0
        self._controls: dict[str, PlannedRun] = {}  # for each place, a run that has returned
        self._errors: dict[str, tuple[RunDescription, StepPath]] = {}  # the first on each place
        self._last_run: tuple[RunDescription, StepPath] | None = None

    def __enter__(self) -> None:
        super().__enter__()
        self._outer_verify, self.job.verify_health = self.job.verify_health, self.verify_health

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        super().__exit__(kind)
        self.job.verify_health = self._outer_verify
        if kind is not WorkerCorrupted:
            self.verify_health(kind is not None)

    @contextmanager
    def watch(self, run: PlannedRun) -> Iterator[None]:
        description, is_declared = self._describe(run), self.is_declared(run)
        self._last_run = description, self.job.path
        deadline = max(self.timeout, SLOWDOWN * self.max_declared_seconds)
        if is_declared and self.is_declared_call_trusted and not run.grad_output_layout:
            deadline = deadline if description.only_gradient else max(deadline, SETUP_TIMEOUT)
        self.job.run_state.start_run(RunStarted(description, self.job.path, self.timeout, deadline))
        start_time = perf_counter()
        try:
            yield
        except Exception:
            self._errors.setdefault(run.kernel.place, self._last_run)
            raise
        finally:
            self.job.run_state.end_run()
        seconds = perf_counter() - start_time
        self.max_run_seconds = max(self.max_run_seconds, seconds)
        if is_declared and self.is_declared_call_trusted:
            self.max_declared_seconds = max(self.max_declared_seconds, seconds)
        self._update_control(run)

    def _describe(self, run: PlannedRun) -> RunDescription:
        case = run.kernel.case
        arguments = [name for name in run.wrt if name not in case.held]
        is_alone = self._has_partial_wrt(run) and len(arguments) == 1
        return RunDescription(
            run.kernel.route,
            run.is_backward,
            reference_label=case.label if case.is_reference else "",
            dtype="" if (dtype := case.dtype) == self.dtype else dtype,
            is_perturbed=run.is_perturbed,
            only_gradient=arguments[0] if is_alone else "",
            grad_output_layout=run.grad_output_layout,
        )

    def _update_control(self, run: PlannedRun) -> None:
        """Keep the first run on each place, until a small one can replace a large one."""
        case, control = run.kernel.case, self._controls.get(run.kernel.place)
        if (
            case.is_reference
            or case.transform
            or case.derivative
            or run.is_backward
            or run.is_probe
        ):
            return
        if control is None or control.input_size > SMALL_INPUT_SIZE >= run.input_size > 0:
            self._controls[run.kernel.place] = run

    def verify_health(self, has_error: bool) -> None:
        """After an error, raise `WorkerCorrupted` if a run that has returned before now raises."""
        errors, self._errors = self._errors, {}
        if has_error and self._last_run:
            errors.setdefault(self._last_run[0].route.place, self._last_run)
        for place, (description, path) in errors.items():
            if control := self._controls.get(place):
                self.job.run_state.start_run(
                    RunStarted(description, path, self.timeout, SETUP_TIMEOUT)
                )
                if not can_run(control.kernel, control.inputs):
                    raise WorkerCorrupted(description, path)
                self.job.run_state.end_run()


def can_run(kernel: Kernel, inputs: Sequence[Tensor]) -> bool:
    try:
        with kernel.activate():
            kernel.reseed()
            kernel.run_step(kernel.bind(inputs).forward())
    except Exception:  # after a sticky error, even the copy of the inputs raises
        return False
    return True


_current_monitor: ContextVar[Monitor | None] = ContextVar("monitor", default=None)


def get_monitor() -> Monitor | None:
    return _current_monitor.get()


def watch_run(run: PlannedRun) -> AbstractContextManager[Any]:
    """Surround each call of the user's code."""
    monitor = get_monitor()
    return monitor.watch(run) if monitor else nullcontext()


def require_isolation(
    case: Case,
    wrt: Sequence[str] = (),
    outputs: Sequence[str] = (),
    needs_all_state: bool = False,
) -> None:
    """Move the check to a worker now, before it makes derived runs that it would then repeat.

    `needs_all_state` is for a check whose verdict depends on inputs far from the declared ones:
    state that was not sent could change those results and not the declared ones.
    """
    if isinstance(monitor := get_monitor(), TestProcessMonitor):
        raise IsolationRequired(monitor, case, wrt, outputs, needs_all_state)


def plan_repeats(wrt: Sequence[str]) -> None:
    """Announce that the check will repeat the declared call, and take its gradients for `wrt`."""
    if monitor := get_monitor():
        monitor.plans_repeats, monitor.planned_wrt = True, wrt


def reset_max_run_seconds() -> float:
    """Return the duration of the slowest run since the last call."""
    if not (monitor := get_monitor()):
        return 0.0
    seconds, monitor.max_run_seconds = monitor.max_run_seconds, 0.0
    return seconds


def set_timeout(timeout: float) -> None:
    """Set the seconds after which one run of the current check has hung."""
    if monitor := get_monitor():
        monitor.timeout = timeout
