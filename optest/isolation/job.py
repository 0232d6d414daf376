"""A job, seen from inside its worker: the events that it sends, and its resumable steps.

When a worker ends, the job starts again in a new one with the journal of its steps. A finished step
then returns its stored result and the interrupted one raises `Crashed`, so neither runs twice.
"""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable, Hashable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from optest.isolation.crash import Crash, Crashed, RunDescription
from optest.isolation.run_state import RunState, StepPath

type Journal = dict[StepPath, bytes | Crash]


class StepEnded(NamedTuple):
    path: StepPath
    result: bytes


class JobEnded(NamedTuple):
    is_worker_reusable: bool


class WorkerCorrupted(BaseException):
    """Ends a job whose process can no longer run the operator. No check may catch it."""

    def __init__(self, run: RunDescription, path: StepPath) -> None:
        super().__init__(run, path)
        self.run, self.path = run, path


class RunningJob:
    def __init__(self, events: Connection, run_state: RunState, journal: Journal) -> None:
        self.events, self.run_state, self.journal = events, run_state, journal
        self.path: StepPath = ()
        self.is_worker_reusable = True
        # Raises `WorkerCorrupted`. Its argument tells whether an exception is propagating.
        self.verify_health: Callable[[bool], None] = lambda has_error: None
        self._key_counts: Counter[StepPath] = Counter()

    def send(self, event: StepEnded | JobEnded) -> None:
        self.events.send_bytes(pickle.dumps(event))

    def run_step[T](self, key: Hashable, function: Callable[[], T], is_stored: bool) -> T:
        outer_path = self.path
        self._key_counts[*outer_path, key] += 1
        path = (*outer_path, (key, self._key_counts[*outer_path, key]))
        if isinstance(entry := self.journal.get(path), Crash):
            raise Crashed(entry)
        if entry is not None:
            stored: T = pickle.loads(entry)  # written by an earlier worker of this job
            return stored
        self.verify_health(False)
        self.path = path
        try:
            result = function()
        except Exception:
            self.verify_health(True)
            raise
        finally:
            self.path = outer_path
        self.verify_health(False)
        if is_stored:
            self.send(StepEnded(path, pickle.dumps(result)))
        return result


_running_job: RunningJob | None = None


def get_running_job() -> RunningJob | None:
    """Return None outside a worker."""
    return _running_job


def run_as_job(
    events: Connection, run_state: RunState, journal: Journal, function: Callable[[], Any]
) -> Any:
    global _running_job
    job = _running_job = RunningJob(events, run_state, journal)
    try:
        return function()
    finally:
        job.send(JobEnded(job.is_worker_reusable))


def run_step[T](key: Hashable, function: Callable[[], T], is_stored: bool = True) -> T:
    """Call `function` as one step of the job, or raise `Crashed` if it has ended a worker.

    A stored result must be small and picklable. A step that is not stored runs again in the next
    worker. Outside a worker, this only calls `function`.
    """
    job = get_running_job()
    return job.run_step(key, function, is_stored) if job else function()


def retire_worker() -> None:
    """Have the worker replaced after this job, as its memory may be corrupted."""
    if job := get_running_job():
        job.is_worker_reusable = False
