"""Finds a worker that reproduces the declared call, and has it run and judge a whole check."""

from __future__ import annotations

import math
import pickle
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from importlib import import_module
from typing import Any, NamedTuple

from optest import backends
from optest.case.case import Case
from optest.errors import Refusal, get_first_line
from optest.execution.context import Context
from optest.execution.monitor import Monitor, WorkerMonitor
from optest.execution.records import Record
from optest.execution.reproduction import (
    GRADIENT_SUFFIX,
    DeclaredCall,
    Key,
    Observation,
    is_reproduced,
)
from optest.execution.results import CheckResult, Status
from optest.isolation.crash import Crash, ExitCause, UnusableCause, WorkerUnusable
from optest.isolation.job import Journal, get_running_job, retire_worker
from optest.isolation.pool import POOL
from optest.isolation.serialization import serialize
from optest.isolation.start_methods import StartMethod
from optest.isolation.user_state import (
    ProcessState,
    capture_process_state,
    find_user_modules,
    is_user_main_module,
)
from optest.isolation.watchdog import SETUP_TIMEOUT, WorkerLimits
from optest.isolation.worker import Worker, WorkerEnded
from optest.isolation.worker_process import remove_crash_handlers, worker_state

MAX_SENT_BYTES = 32 << 20  # of inputs; to send more takes longer than to fork
STALL_TIMEOUT = 1.0  # seconds without processor time, after which a fork is given up
SERVER_MODULES = ("optest.checks.all_checks", "optest.reporting.messages")  # imported only once
WORKER_REPEAT_COUNT = 3  # in which to show a variation that the test's process shows in one
FORK = "fork"  # the pool's key for it; a server's worker has the name of its back end


class CheckJob(NamedTuple):
    case: Case
    record: Record  # as it is before the check
    execute: Callable[[Context, Monitor], CheckResult]
    declared_call: DeclaredCall
    needs_all_state: bool


class Candidate(NamedTuple):
    is_fork: bool
    may_reuse: bool
    stall_timeout: float = math.inf


class IsolatedCheck:
    """Tries the quickest kind of worker first. Steps that one has finished are not run again."""

    def __init__(self, job: CheckJob, completed_phases: set[bool]) -> None:
        """`completed_phases` has each `is_backward` of the declared runs made in this process."""
        self.job, self.case, self.completed_phases = job, job.case, completed_phases
        self.backend = backends.load(self.case.backend)
        input_bytes = sum(tensor.size * tensor.dtype.itemsize for tensor in self.case.inputs)
        self.is_large = input_bytes > MAX_SENT_BYTES
        # Corrupted memory may make optest's own code loop forever.
        self.judging_timeout = SETUP_TIMEOUT * (1 + input_bytes / MAX_SENT_BYTES)
        self.journal: Journal = {}
        self._has_stalled = False
        self._checksums: dict[tuple[bool, bool], dict[Key, object]] = {}
        self._payloads: dict[bool, tuple[ProcessState, bytes]] = {}

    def run(self, verify_refusal: Callable[[Refusal], bool]) -> tuple[Record, CheckResult]:
        """Raise `Crashed`, or `WorkerUnusable` if no worker reproduces the declared call.

        `verify_refusal` tells whether this process agrees with a refusal that ended the check.
        """
        errors: list[WorkerUnusable] = []
        for candidate in self._list_candidates():
            try:
                record, result = self._run_on(candidate)
            except WorkerUnusable as error:
                errors.append(error)
                self._has_stalled |= error.cause is UnusableCause.STALLED_IN_CHECK
                continue
            if not isinstance(result.error, Refusal) or verify_refusal(result.error):
                return record, result
            errors.append(WorkerUnusable(UnusableCause.REFERENCE_RAISED, str(result.error)))
        raise errors[-1]

    def _list_candidates(self) -> Iterator[Candidate]:
        if self._can_fork():
            yield Candidate(True, not (self.job.needs_all_state or self.is_large), STALL_TIMEOUT)
        yield Candidate(is_fork=False, may_reuse=True)
        if self._has_stalled:  # a hang is then still confined, though its cause is unknown
            yield Candidate(is_fork=True, may_reuse=False)

    def _can_fork(self) -> bool:
        callees = (self.case.callee, self.case.reference)
        names = {self.case.backend, *(callee.backend for callee in callees if callee)}
        is_on_host = all(self.backend.get_base_place(p) == "cpu" for p in self.job.record.places)
        return is_on_host and all(backends.load(name).survives_fork for name in names)

    def _run_on(self, candidate: Candidate) -> tuple[Record, CheckResult]:
        key: Hashable = FORK if candidate.is_fork else self.backend.name
        limits = WorkerLimits(
            stall_timeout=candidate.stall_timeout, silence_timeout=self.judging_timeout
        )
        try:
            outcome: tuple[Record, CheckResult] = POOL.run_job(
                key,
                partial(self._acquire_worker, key, candidate, limits),
                lambda worker, journal: worker.call(_run_check, limits=limits, journal=journal),
                self.journal,
                partial(_classify_crash, candidate),
            )
        except WorkerEnded as ended:
            raise WorkerUnusable(UnusableCause.STALLED_IN_CHECK, ended.crash) from None
        if candidate.is_fork and self.is_large:
            POOL.stop_idle(key)  # it would keep the inputs alive
        return outcome

    def _acquire_worker(self, key: Hashable, candidate: Candidate, limits: WorkerLimits) -> Worker:
        worker = POOL.take_idle(key) if candidate.may_reuse else None
        if worker and not (worker.is_fork and self._required_modules - worker.imported_modules):
            with suppress(WorkerUnusable):
                return self._prepare(worker, limits, is_sent=True)
        elif worker:
            worker.stop()
        POOL.stop_idle(key)
        if candidate.is_fork:
            return self._prepare(self._fork(), limits, is_sent=False)
        self._serialize(for_fork=False)  # which raises before a process is started for nothing
        framework = [type(self.backend).__module__, *self.backend.backward_modules]
        preload = [*SERVER_MODULES, *([] if self.backend.import_starts_devices else framework)]
        worker = Worker(StartMethod(preload))
        return self._prepare(worker, limits, is_sent=True)

    def _fork(self) -> Worker:
        """A fork has all of the state, so its repeats need no verification."""
        call = self.job.declared_call._replace(has_repeats=False)
        names = [*self.backend.backward_modules] if call.wrt else []
        names += self.backend.transform_modules if self.job.needs_all_state else ()
        for name in names:
            with suppress(ImportError):  # another version of the framework
                import_module(name)
        return Worker(StartMethod(), {"job": self.job._replace(declared_call=call)})

    @cached_property
    def _user_modules(self) -> list[Any]:
        return find_user_modules(self.case)

    @cached_property
    def _required_modules(self) -> set[str]:
        frameworks = (type(each).__module__ for each in backends.list_imported_backends())
        return {*frameworks, *(module.__name__ for module in self._user_modules)}

    def _serialize(self, for_fork: bool) -> tuple[ProcessState, bytes]:
        if for_fork not in self._payloads:
            # A fork has a main module, which may have changed since. A server's worker has none.
            main = [sys.modules["__main__"]] if for_fork and is_user_main_module() else []
            state, variables = capture_process_state(self.case, [*self._user_modules, *main])
            steps = serialize(self.backend.get_setup_steps(), self._user_modules, for_fork)
            job = serialize((self.job, variables), self._user_modules, for_fork)
            self._payloads[for_fork] = state._replace(setup_steps=steps), job
        return self._payloads[for_fork]

    def _prepare(self, worker: Worker, limits: WorkerLimits, is_sent: bool) -> Worker:
        """Return `worker` once it has the job and has reproduced the declared call."""
        try:
            payload = self._serialize(worker.is_fork) if is_sent else None
            self._verify_reproduction(worker, limits, payload)
        except WorkerEnded as ended:
            run = ended.crash.run
            is_new_to_this_process = run and run.is_backward not in self.completed_phases
            if is_sent or not is_new_to_this_process or not ended.crash.is_conclusive:
                raise WorkerUnusable(UnusableCause.DECLARED_CALL_CRASHED, ended.crash) from None
            return self._fork()  # the check will meet the same crash
        except BaseException:
            worker.stop()
            raise
        return worker

    def _verify_reproduction(
        self, worker: Worker, limits: WorkerLimits, payload: tuple[ProcessState, bytes] | None
    ) -> None:
        checksums, call = worker.call(_load_job, payload, limits=limits), self.job.declared_call
        call = call if payload else call._replace(has_repeats=False)
        if payload is None and not any(isinstance(each, str) for each in checksums.values()):
            # A new fork has all of the state, so a backward that returns there need not run here.
            call = call._replace(has_backward=False)
            checksums = {k: v for k, v in checksums.items() if not k[1].endswith(GRADIENT_SUFFIX)}
        if checksums == self._get_checksums(call):
            return
        actual = worker.call(_observe_declared_call, call.has_backward, limits=limits)
        with Monitor(call.case):
            if not is_reproduced(actual, call.observe(1)):
                raise WorkerUnusable(UnusableCause.OTHER_RESULTS)

    def _get_checksums(self, call: DeclaredCall) -> dict[Key, object]:
        key = call.has_backward, call.has_repeats
        if key not in self._checksums:
            with Monitor(call.case):
                self._checksums[key] = call.compute_checksums()
            self.completed_phases |= {False, bool(call.wrt) and call.has_backward}
        return self._checksums[key]


def _classify_crash(candidate: Candidate, crash: Crash) -> Crash | None:
    """Return the finding, or None if the fork may be the cause and a server is to be tried."""
    if not candidate.is_fork or crash.exit.cause not in (ExitCause.STALL, ExitCause.TIMEOUT):
        return crash
    if candidate.stall_timeout < math.inf:
        return None
    return Crash(crash.exit._replace(cause=ExitCause.STALL), crash.run)


def _load_job(payload: tuple[ProcessState, bytes] | None) -> dict[Key, object]:
    if payload:
        state, pickled_job = payload
        try:
            state.apply()
            worker_state["job"], variables = pickle.loads(pickled_job)  # sent by the parent
            state.apply_variables(variables)
        except WorkerUnusable:
            raise
        except Exception as error:  # from importing or rebuilding the user's objects
            cause = f"{type(error).__name__}: {get_first_line(error)}"
            raise WorkerUnusable(UnusableCause.NOT_REBUILT, cause) from None
        remove_crash_handlers()
    with _monitor_declared_call() as call:
        return call.compute_checksums()


def _observe_declared_call(has_backward: bool) -> Observation:
    with _monitor_declared_call() as call:
        return call._replace(has_backward=has_backward).observe(WORKER_REPEAT_COUNT)


@contextmanager
def _monitor_declared_call() -> Iterator[DeclaredCall]:
    call, running_job = worker_state["job"].declared_call, get_running_job()
    assert running_job
    with WorkerMonitor(call.case, running_job):
        yield call


def _run_check() -> tuple[Record, CheckResult]:
    job, running_job = worker_state.pop("job"), get_running_job()
    assert running_job
    context = Context(job.case, job.record, is_declared=True)
    result = job.execute(context, WorkerMonitor(job.case, running_job))
    if result.status is Status.ERROR:  # of which corrupted memory may be the cause
        retire_worker()
    backends.load(job.case.backend).release_cached_memory()
    return job.record, result
