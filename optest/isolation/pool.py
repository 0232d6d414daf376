"""The pool of workers, for checks and for sweeps."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from typing import Any

from optest.isolation.crash import Crash, Crashed, ExitCause
from optest.isolation.job import Journal
from optest.isolation.worker import Worker, WorkerEnded


class WorkerPool:
    """Keeps one idle worker for each key. Threads may run jobs at once, each with its own key."""

    def __init__(self) -> None:
        self._idle: dict[Hashable, Worker] = {}

    def take_idle(self, key: Hashable) -> Worker | None:
        return self._idle.pop(key, None)

    def release(self, key: Hashable, worker: Worker) -> None:
        self.stop_idle(key)
        if worker.is_reusable:
            self._idle[key] = worker
        else:
            worker.stop()

    def stop_idle(self, key: Hashable) -> None:
        if worker := self.take_idle(key):
            worker.stop()

    def stop_all(self) -> None:
        for key in list(self._idle):
            self.stop_idle(key)

    def forget_workers(self) -> None:
        self._idle.clear()

    def run_job(
        self,
        key: Hashable,
        acquire_worker: Callable[[], Worker],
        call: Callable[[Worker, Journal], Any],
        journal: Journal,
        classify_crash: Callable[[Crash], Crash | None] = lambda crash: crash,
    ) -> Any:
        """Return `call(worker, journal)`, and resume it in a new worker after each crash in a step.

        Raise `Crashed` for a crash outside any step, and `WorkerEnded` for one that
        `classify_crash` maps to None.
        """
        while True:
            worker = acquire_worker()
            try:
                result = call(worker, journal)
            except WorkerEnded as ended:
                if not (crash := classify_crash(ended.crash)):
                    raise
                if worker.job_count and crash.exit.cause is not ExitCause.TIMEOUT:
                    continue  # an earlier job may be the cause
                if not ended.path or isinstance(journal.get(ended.path), Crash):
                    raise Crashed(crash) from None
                journal[ended.path] = crash
            else:
                worker.job_count += 1
                self.release(key, worker)
                return result


POOL = WorkerPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.forget_workers)
