"""One worker process, seen from its parent."""

from __future__ import annotations

import os
import pickle
import select
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from optest.isolation.crash import Crash, ExitCause, UnusableCause, WorkerExit, WorkerUnusable
from optest.isolation.job import JobEnded, Journal, WorkerCorrupted
from optest.isolation.run_state import RunState, StepPath
from optest.isolation.start_methods import StartMethod
from optest.isolation.watchdog import Watchdog, WorkerLimits
from optest.isolation.worker_process import find_open_channels, initialize_worker, serve_call

POLL_SECONDS = 0.05  # between inspections of a worker's events, clock and memory
EVENT_BUFFER_BYTES = 1 << 20  # more than a worker sends in POLL_SECONDS, so that it never blocks
STDERR_TAIL_LENGTH = 200  # bytes


class WorkerEnded(Exception):
    """The worker ended during a call, in the step `path`."""

    def __init__(self, crash: Crash, path: StepPath) -> None:
        super().__init__(crash, path)
        self.crash, self.path = crash, path


class Worker:
    """A process pool of one, so that ending a worker affects no other job."""

    def __init__(self, start_method: StartMethod, state: dict[str, Any] | None = None) -> None:
        """`state` becomes `worker_state` in the process. A fork inherits it with no pickling."""
        self.start_method, self.is_fork = start_method, start_method.is_fork
        self.imported_modules = set(sys.modules) if self.is_fork else set()
        self.job_count = 0  # of finished jobs, any of which may have corrupted its memory
        self.is_reusable = True
        channels = set(find_open_channels().values()) if self.is_fork else set()
        self._log = tempfile.TemporaryFile("a+b", buffering=0)
        self._events, sender = Pipe(duplex=False)
        _enlarge_pipe(sender)
        self._poller = select.poll()
        self._poller.register(self._events, select.POLLIN)
        with (
            sender,
            tempfile.TemporaryFile() as file,
            Connection(os.dup(file.fileno())) as run_file,
            Connection(os.dup(self._log.fileno())) as log,
            start_method.prepare_start(),
        ):
            self._run_state = RunState(file.fileno())
            arguments = sender, log, run_file, channels, state or {}
            try:
                self._executor = ProcessPoolExecutor(1, start_method, initialize_worker, arguments)
                self._executor.submit(bool)  # starts the process
            except (OSError, EOFError) as error:
                raise WorkerUnusable(UnusableCause.NOT_STARTED, str(error)) from None
        self._executor._initargs = ()  # they hold the first job's tensors
        # Otherwise the executor would wait forever for the rest of a dead worker's result.
        self._executor._result_queue._writer.close()  # type: ignore[attr-defined]
        _live_workers.add(self)

    def call(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        limits: WorkerLimits = WorkerLimits(),  # noqa: B008
        journal: Journal | None = None,
    ) -> Any:
        """Return `function(*arguments)`, or raise `WorkerEnded`. Steps are added to `journal`."""
        journal = {} if journal is None else journal
        self._initial_counter = self._run_state.counter
        try:
            future = self._executor.submit(serve_call, function, arguments, dict(journal))
            self._wait_for_job(future, limits, journal)
            return pickle.loads(future.result())  # from the worker, over a pipe that only it holds
        except BrokenProcessPool:
            raise self._describe_end(self._read_exit()) from None
        except WorkerCorrupted as error:
            self.stop()
            raise WorkerEnded(
                Crash(WorkerExit(ExitCause.CORRUPTION), error.run), error.path
            ) from None
        except BaseException:
            self.stop()
            raise

    def _wait_for_job(self, future: Future[bytes], limits: WorkerLimits, journal: Journal) -> None:
        pid = self.start_method.process.pid
        assert pid
        watchdog, counter = Watchdog(pid, limits), self._initial_counter
        while True:
            wait([future], POLL_SECONDS)
            is_done = future.done()  # before the events, so that none is left for the next call
            self._read_events(journal)
            if is_done:
                return
            if (current := self._run_state.counter) != counter:
                counter = current
                watchdog.record_event(self._run_state.read_run(counter) if counter % 2 else None)
            if violation := watchdog.find_violation():
                if violation.cause is ExitCause.MEMORY or self._run_state.counter == counter:
                    self.kill()
                    raise self._describe_end(violation)

    def _read_events(self, journal: Journal) -> None:
        with suppress(EOFError, OSError):  # the worker has ended, which the future reports
            while self._poller.poll(0):
                event = pickle.loads(self._events.recv_bytes())
                if isinstance(event, JobEnded):
                    self.is_reusable &= event.is_worker_reusable
                else:
                    journal[event.path] = event.result

    def _describe_end(self, worker_exit: WorkerExit) -> WorkerEnded:
        """Blame the last run, even if it has returned: corrupted memory fails in later code."""
        counter = self._run_state.counter
        last = self._run_state.read_run(counter) if counter != self._initial_counter else None
        return WorkerEnded(Crash(worker_exit, last and last.run), last.path if last else ())

    def _read_exit(self) -> WorkerExit:
        self._executor.shutdown()  # waits until the process is reaped
        code = self.start_method.process.exitcode or 0
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - STDERR_TAIL_LENGTH))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        self._close()
        cause = ExitCause.SIGNAL if code < 0 else ExitCause.EXIT
        return WorkerExit(cause, abs(code), lines[-1].strip() if lines else "")

    def stop(self) -> None:
        """End the process. Reaping a copy of a framework takes long, so a thread does that."""
        if not self._events.closed:
            self.kill()
            # The thread also keeps the executor alive. In Python 3.13.0 an executor deadlocks
            # if the garbage collector frees it in its own thread.
            threading.Thread(target=self._executor.shutdown, daemon=True).start()
            self._close()

    def kill(self) -> None:
        """End the process, from any thread. A call in progress raises `WorkerEnded`."""
        self.is_reusable = False
        if not self._events.closed and (pid := self.start_method.process.pid):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _close(self) -> None:
        self.is_reusable = False
        _live_workers.discard(self)
        self._events.close()
        self._log.close()


def _kill_live_workers() -> None:
    for worker in list(_live_workers):
        worker.kill()


_live_workers: set[Worker] = set()
# Runs before the executors' own exit handler, which waits for each worker however it is blocked.
threading._register_atexit(_kill_live_workers)  # type: ignore[attr-defined]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_live_workers.clear)


def _enlarge_pipe(pipe: Connection) -> None:
    import fcntl

    if sys.platform == "linux":
        with suppress(OSError):  # the user's quota of pipe memory is exhausted
            fcntl.fcntl(pipe.fileno(), fcntl.F_SETPIPE_SZ, EVENT_BUFFER_BYTES)
