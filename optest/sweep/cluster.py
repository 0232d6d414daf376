"""Distributes a sweep over the hosts of a Dask cluster. Each host runs its own pool."""

from __future__ import annotations

import itertools
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from optest.errors import DeclarationError, get_first_line
from optest.sweep.fingerprint import Fingerprint, compute_fingerprint
from optest.sweep.jobs import Job, Settings
from optest.sweep.pool import LineResult, Pool

BATCH_SIZE = 200  # lines in one task: seconds of work, and all that an interruption can lose
SCHEDULER_TIMEOUT = 30  # seconds, to connect and for each request
WORKER_RESTART_TIMEOUT = 15  # seconds without any worker, in which a nanny can restart one
CLOSE_TIMEOUT = 2  # seconds
POLL_INTERVAL = 0.1  # seconds
RESUME_HINT = "stored results are kept, and the same command resumes the sweep"


def describe_host(settings: Settings) -> tuple[dict[str, Any], Fingerprint]:
    with Pool(settings) as pool:
        return pool.description, compute_fingerprint(settings, pool.description)


def run_batch(settings: Settings, jobs: Sequence[Job]) -> list[LineResult]:
    with Pool(settings) as pool:
        return list(pool.run(jobs))


@contextmanager
def connect_cluster(settings: Settings, address: str) -> Iterator[Cluster]:
    try:
        from distributed import Client
    except ImportError:
        raise DeclarationError("--dask needs Dask: pip install distributed") from None
    with ExitStack() as stack:
        # Dask logs a traceback for each lost connection, which `Cluster` reports in one line.
        for logger in map(logging.getLogger, ("distributed", "distributed.client")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
        try:
            client = Client(address, timeout=SCHEDULER_TIMEOUT)  # type: ignore[no-untyped-call]
        except (OSError, ValueError) as error:
            message = f"cannot connect to the Dask scheduler at {address}: {get_first_line(error)}"
            raise DeclarationError(message) from None
        stack.callback(_close_client, client)
        yield Cluster(settings, address, client)


def _close_client(client: Any) -> None:
    with suppress(OSError, CancelledError):  # the scheduler is unreachable
        client.close(timeout=CLOSE_TIMEOUT)


class Cluster:
    """Has the `description` and `run` of a `Pool`. Cluster failures raise `DeclarationError`."""

    def __init__(self, settings: Settings, address: str, client: Any) -> None:
        self.settings, self.address, self.client = settings, address, client
        self._tasks: dict[str, Any] = {}  # each future in progress, by the host it was sent to
        with self._translate_errors():
            self._hosts = self._list_hosts()
            if not self._hosts:
                raise DeclarationError("the Dask cluster has no workers")
            for host in self._hosts:
                self._submit_task(host, describe_host)
            descriptions = [self._wait_for_result() for _ in range(len(self._tasks))]
        self.description: dict[str, Any] = descriptions[0][0]
        self.fingerprints: list[Fingerprint] = [fingerprint for _, fingerprint in descriptions]

    def run(self, jobs: Iterable[Job]) -> Iterator[LineResult]:
        """Keep one batch on each Dask worker. Dask reschedules the batch of a lost worker."""
        batches = itertools.batched(jobs, BATCH_SIZE)
        while True:
            idle_hosts = [host for host in self._hosts if host not in self._tasks]
            free_count = max(0, len(self._hosts) - len(self._tasks))
            for host, batch in zip(idle_hosts[:free_count], batches, strict=False):
                with self._translate_errors():
                    self._submit_task(host, run_batch, batch)
            if not self._tasks:
                return
            with self._translate_errors():
                results = self._wait_for_result()
            yield from results

    def _submit_task(self, host: str, function: Callable[..., Any], *arguments: Any) -> None:
        self._tasks[host] = self.client.submit(
            function, self.settings, *arguments,
            workers=[host], allow_other_workers=True, pure=False,
        )  # fmt: skip

    def _wait_for_result(self) -> Any:
        """Return the result of the first task to finish."""
        while True:
            for host, future in self._tasks.items():
                if future.done():
                    with suppress(TimeoutError):  # its worker was lost before the transfer
                        result = future.result(timeout=SCHEDULER_TIMEOUT)
                        del self._tasks[host]
                        return result
                    if future.status == "error":  # the task itself raised the TimeoutError
                        raise future.exception()
            self._hosts = self._list_hosts() or self._wait_for_hosts()
            time.sleep(POLL_INTERVAL)

    def _list_hosts(self) -> list[str]:
        if self.client.status != "running":
            raise ConnectionError
        return list(self.client.nthreads(callback_timeout=SCHEDULER_TIMEOUT))

    def _wait_for_hosts(self) -> list[str]:
        notice = f"no Dask worker is left; waiting up to {WORKER_RESTART_TIMEOUT} s for one"
        print(f"optest: {notice}", file=sys.stderr)
        deadline = time.monotonic() + WORKER_RESTART_TIMEOUT
        while not (hosts := self._list_hosts()):
            if time.monotonic() > deadline:
                message = f"the Dask cluster at {self.address} lost its last worker"
                raise DeclarationError(f"{message}; {RESUME_HINT}")
            time.sleep(POLL_INTERVAL)
        return hosts

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except DeclarationError:
            raise
        except Exception as error:  # Dask re-raises whatever a task has raised
            has_failed_task = any(future.status == "error" for future in self._tasks.values())
            is_disconnected = isinstance(error, (OSError, CancelledError)) and not has_failed_task
            if is_disconnected or self.client.status != "running":
                cause = f"lost the connection to the Dask scheduler at {self.address}"
            else:
                cause = f"a Dask worker failed ({type(error).__name__}: {get_first_line(error)})"
            raise DeclarationError(f"{cause}; {RESUME_HINT}") from None
