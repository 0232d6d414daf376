"""Times a batch of calls: on the host, and by a device's own clock."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import cached_property
from time import perf_counter
from typing import Any

import numpy as np

from optest.backends.protocol import Kernel

Call = Callable[[], Any]
HOST_FLUSH_BYTES = 128 << 20  # more than the last-level cache that one core can use
IDLE_WAIT_SAMPLES = 5
MAX_DELAY_SECONDS = 0.02  # launching a batch takes less, unless the kernel dwarfs its launch


class Clocks:
    """Times calls of `kernel`, which must be active."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    def time_on_host(self, call: Call, count: int) -> float:
        """Return the mean seconds of `count` calls, from the first launch to the last result."""
        kernel, result = self.kernel, None
        if not kernel.is_asynchronous:
            return _time_calls(call, count)
        if kernel.defers_work:
            return _time_calls(lambda: kernel.wait(call()), count)
        overhead = self._idle_wait_seconds
        kernel.wait(result)
        start_time = perf_counter()
        for _ in itertools.repeat(None, count):
            result = call()
        launch_end_time = perf_counter()
        kernel.wait(result)
        return (max(launch_end_time, perf_counter() - overhead) - start_time) / count

    @cached_property
    def _idle_wait_seconds(self) -> float:
        """The seconds that synchronizing takes when there is nothing to wait for."""
        return min(_time_calls(lambda: self.kernel.wait(None), 1) for _ in range(IDLE_WAIT_SAMPLES))

    @cached_property
    def has_device_clock(self) -> bool:
        stop = self.kernel.start_device_clock()
        return stop is not None and stop() >= 0

    def time_on_device(
        self, call: Call, count: int, launch_seconds: float, with_priming_call: bool
    ) -> float:
        """Return the mean device seconds of `count` calls. A priming call refills the cache.

        The device is kept busy until all calls are queued, so that it never waits for a launch.
        """
        if self.flush_function:
            delay_seconds = min(MAX_DELAY_SECONDS, 2 * (count + 1) * launch_seconds)
            for _ in range(math.ceil(delay_seconds / self._flush_seconds)):
                self.flush_function()
        if with_priming_call:
            call()
        stop = self.kernel.start_device_clock()
        assert stop
        for _ in itertools.repeat(None, count):
            call()
        return stop() / count

    @cached_property
    def flush_function(self) -> Call | None:
        """A function that overwrites the cache that the kernel uses."""
        if not self.kernel.is_host:
            return self.kernel.cache_flusher()
        memory = np.ones(HOST_FLUSH_BYTES // 8)
        return lambda: np.add(memory, 1, out=memory)

    def flush_cache(self) -> None:
        if self.flush_function:
            result = self.flush_function()
            if not self.kernel.is_host:
                self.kernel.wait(result)

    @cached_property
    def _flush_seconds(self) -> float:
        return min(_time_calls(self.flush_cache, 1) for _ in range(2))


def _time_calls(call: Call, count: int) -> float:
    loop = itertools.repeat(None, count)
    start_time = perf_counter()
    for _ in loop:
        call()
    return (perf_counter() - start_time) / count
