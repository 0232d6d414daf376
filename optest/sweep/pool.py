"""Dispatches a sweep's lines to the worker pool, with one thread for each worker."""

from __future__ import annotations

import os
import queue
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from optest.errors import DeclarationError
from optest.execution.results import Status
from optest.isolation.crash import Crashed, WorkerUnusable
from optest.isolation.pool import WorkerPool
from optest.isolation.start_methods import StartMethod
from optest.isolation.watchdog import SETUP_TIMEOUT, WorkerLimits
from optest.isolation.worker import Worker, WorkerEnded
from optest.reporting.messages.isolation import format_worker_exit
from optest.reporting.schema import Row
from optest.reporting.store import make_row
from optest.sweep.jobs import FRAMEWORKS, Job, Settings
from optest.sweep.line_records import make_line_record

WORKER_MODULE = "optest.sweep.worker"  # by name, as only a worker needs the checks imported
QUEUED_JOBS = 2  # for each worker, so that it never waits for the next
SILENCE_TIMEOUTS = 10  # the work between two runs, such as a timer's loop, gets this many timeouts
MEMORY_FRACTION = 0.75  # of the machine's, for all the workers together


class LineResult(NamedTuple):
    """A line's records, and its metadata."""

    job: Job
    rows: list[Row]
    metadata: dict[str, Any]


class Pool:
    """A context manager. The first worker's device count sets the default size."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self._pool = settings, WorkerPool()
        self._workers: dict[int, Worker] = {}  # the newest of each index
        self._is_closed = False
        if settings.workers != 1:  # each core has a worker, so threads would only compete
            os.environ.setdefault("OMP_NUM_THREADS", "1")
        self._preload = [f"optest.backends.{n}" for n in FRAMEWORKS if n in settings.packages]
        self.description = self._describe_first_worker()
        self.size = settings.workers or self.description["devices"] or _count_cores()
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._limits = WorkerLimits(
            max_bytes=settings.memory_gb * 2**30 or MEMORY_FRACTION * memory / self.size,
            silence_timeout=max(SETUP_TIMEOUT, SILENCE_TIMEOUTS * settings.timeout),
        )
        self._threads = ThreadPoolExecutor(self.size)
        self._free_indices: queue.LifoQueue[int] = queue.LifoQueue()
        for index in reversed(range(self.size)):
            self._free_indices.put(index)

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        for worker in list(self._workers.values()):
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        self._pool.stop_all()

    def _describe_first_worker(self) -> dict[str, Any]:
        if self._preload:
            probe = self._start_process(0)
            if self._call_during_setup(probe, "has_started_devices"):
                self._preload = []  # a fork could not use them
            probe.stop()
        worker = self._acquire_worker(0)
        self._pool.release(0, worker)
        description: dict[str, Any] = self._call_during_setup(worker, "describe_worker")
        return description

    def _start_process(self, index: int) -> Worker:
        try:
            self._workers[index] = Worker(StartMethod([WORKER_MODULE, *self._preload]))
        except WorkerUnusable as error:
            raise DeclarationError(f"no worker process could be started: {error.detail}") from None
        if self._is_closed:
            self._workers[index].stop()
            raise DeclarationError("the sweep was stopped")
        return self._workers[index]

    def _acquire_worker(self, index: int) -> Worker:
        if worker := self._pool.take_idle(index):
            return worker
        worker = self._start_process(index)
        process = dict(os.environ), os.getcwd(), list(sys.path)
        self._call_during_setup(worker, "set_up_worker", self.settings, index, *process)
        return worker

    def _call_during_setup(self, worker: Worker, name: str, *arguments: Any) -> Any:
        limits = WorkerLimits(silence_timeout=SETUP_TIMEOUT)
        try:
            return worker.call(_call_in_worker, name, *arguments, limits=limits)
        except WorkerEnded as ended:
            cause = format_worker_exit(ended.crash.exit)
            raise DeclarationError(
                f"as it imported the frameworks and modules, a worker {cause}"
            ) from None

    def run(self, jobs: Iterable[Job]) -> Iterator[LineResult]:
        """Yield each job's results as it finishes."""
        running: list[Future[LineResult]] = []
        for job in jobs:
            running.append(self._threads.submit(self._run_job, job))
            if len(running) >= QUEUED_JOBS * self.size:
                yield from _pop_finished(running)
        while running:
            yield from _pop_finished(running)

    def _run_job(self, job: Job) -> LineResult:
        def call(worker: Worker, journal: Any) -> Any:
            return worker.call(
                _call_in_worker, "check_line", job, limits=self._limits, journal=journal
            )

        index = self._free_indices.get()
        try:
            rows, metadata = self._pool.run_job(
                index, partial(self._acquire_worker, index), call, {}
            )
        except Crashed as crashed:  # outside every step, as when its inputs are generated
            record = make_line_record(job.text, Status.CRASH, crashed.crash)
            rows, metadata = [make_row(record)], {}
        finally:
            self._free_indices.put(index)
        for row in rows:
            row["environment"] = self.description["environments"].get(row["backend"], {})
        return LineResult(job, rows, metadata)


def _pop_finished(running: list[Future[LineResult]]) -> Iterator[LineResult]:
    finished = wait(running, return_when=FIRST_COMPLETED).done
    for future in [each for each in running if each in finished]:
        running.remove(future)
        yield future.result()


def _call_in_worker(name: str, *arguments: Any) -> Any:
    return getattr(import_module(WORKER_MODULE), name)(*arguments)


def _count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
