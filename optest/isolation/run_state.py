"""A worker's latest run, in memory that it shares with its parent and that outlives a crash.

The parent reads it only at intervals, so a run costs neither process a system call.
"""

from __future__ import annotations

import mmap
import os
import pickle
from contextlib import suppress
from typing import NamedTuple

from optest.isolation.crash import RunDescription

type StepPath = tuple[object, ...]  # the keys of a step and of those around it, outermost first

COUNTER_BYTES = 8
SLOT_BYTES = 1 << 20  # of which only the pages in use are allocated


class RunStarted(NamedTuple):
    run: RunDescription
    path: StepPath
    timeout: float  # as it is reported
    deadline: float  # seconds; at least `timeout`, and more for an operator that is slow


class RunState:
    """A counter that is odd during a run, and two slots, so that the published one is complete."""

    def __init__(self, descriptor: int) -> None:
        size = COUNTER_BYTES + 2 * SLOT_BYTES
        os.ftruncate(descriptor, size)
        self._memory = memoryview(mmap.mmap(descriptor, size))
        self._counter = self._memory[:COUNTER_BYTES].cast("Q")

    @property
    def counter(self) -> int:
        return self._counter[0]

    def start_run(self, run: RunStarted) -> None:
        counter, pickled = (self.counter + 1) | 1, pickle.dumps(run)
        self._get_slot(counter)[: len(pickled)] = pickled
        self._counter[0] = counter

    def end_run(self) -> None:
        self._counter[0] += self.counter % 2

    def read_run(self, counter: int) -> RunStarted | None:
        """Return the last run that had started at `counter`. None if it is being overwritten."""
        with suppress(Exception):  # as unpickling arbitrary bytes may raise anything
            run: RunStarted = pickle.loads(self._get_slot(counter))  # written by the worker
            return run if self.counter == counter else None
        return None

    def _get_slot(self, counter: int) -> memoryview:
        start = COUNTER_BYTES + (counter - 1) // 2 % 2 * SLOT_BYTES
        return self._memory[start : start + SLOT_BYTES]
