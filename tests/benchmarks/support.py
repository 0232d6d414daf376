"""Timing for the benchmarks. The contenders take turns, so a busy machine slows them all."""

import contextlib
import io
import statistics
import time
import tracemalloc


def quiet():
    return contextlib.redirect_stdout(io.StringIO())


def race(contenders, rounds=7, calls=1):
    """The median seconds for one call of each."""
    times = {name: [] for name in contenders}
    with quiet():
        for call in contenders.values():
            call()
        for _ in range(rounds):
            for name, call in contenders.items():
                began = time.perf_counter()
                for _ in range(calls):
                    call()
                times[name].append((time.perf_counter() - began) / calls)
    return {name: statistics.median(each) for name, each in times.items()}


def peak_bytes(call):
    """Of Python's and NumPy's allocations."""
    tracemalloc.start()
    with quiet():
        call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
