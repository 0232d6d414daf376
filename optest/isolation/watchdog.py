"""Decides when a worker has hung, stalled or outgrown its memory."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from optest.isolation.crash import ExitCause, WorkerExit
from optest.isolation.run_state import RunStarted

DEFAULT_TIMEOUT = 60.0  # seconds, for one run
SETUP_TIMEOUT = 300.0  # to import a framework, start a device and compile
STATE, CPU_TIMES, RESIDENT_PAGES = 0, slice(11, 15), 21  # in /proc/PID/stat, after the name


class WorkerLimits(NamedTuple):
    max_bytes: float = math.inf
    # A worker that uses no processor time for this long has stalled. Only a fork gets a short one.
    stall_timeout: float = math.inf
    silence_timeout: float = math.inf  # between runs, even if it is busy


class Watchdog:
    """Follows one call. Only the operator's runs have a deadline, so judging may take any time."""

    def __init__(self, pid: int, limits: WorkerLimits) -> None:
        self.pid, self.limits = pid, limits
        self.active_run: RunStarted | None = None
        self._cpu_times: list[str] = []
        self._event_time = self._busy_time = monotonic()

    def record_event(self, active_run: RunStarted | None) -> None:
        self.active_run = active_run
        self._event_time = self._busy_time = monotonic()

    def find_violation(self) -> WorkerExit | None:
        now, fields, run = monotonic(), self._read_status(), self.active_run
        if not fields or self._is_busy(fields):
            self._busy_time = now
        if (
            fields
            and int(fields[RESIDENT_PAGES]) * os.sysconf("SC_PAGE_SIZE") > self.limits.max_bytes
        ):
            return WorkerExit(ExitCause.MEMORY, self.limits.max_bytes)
        if run and now - self._event_time > run.deadline:
            return WorkerExit(ExitCause.TIMEOUT, run.timeout)
        if now - self._busy_time > self.limits.stall_timeout:
            return WorkerExit(ExitCause.STALL, self.limits.stall_timeout)
        if not run and now - self._event_time > self.limits.silence_timeout:
            return WorkerExit(ExitCause.TIMEOUT, self.limits.silence_timeout)
        if not run and now - self._busy_time > SETUP_TIMEOUT:
            return WorkerExit(ExitCause.TIMEOUT, SETUP_TIMEOUT)
        return None

    def _read_status(self) -> list[str]:
        with suppress(OSError):
            return Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return []

    def _is_busy(self, fields: list[str]) -> bool:
        """Return whether it computes, waits for a processor or a disk, or runs a compiler."""
        before, self._cpu_times = self._cpu_times, fields[CPU_TIMES]
        if fields[STATE] in "RD" or before != self._cpu_times:
            return True
        with suppress(OSError):
            return bool(Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text())
        return False
