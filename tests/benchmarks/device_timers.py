"""optest's timer on a GPU beside two peers, each against the profiler's time for the kernel."""

import importlib.util
import sys
import time

import torch
from torch.utils.benchmark import Timer

import optest
from tests.benchmarks.support import quiet

SIZES = (1 << 20, 1 << 22, 1 << 24, 1 << 26)  # elements: about 5 us to 200 us on an H100
PROFILED_CALLS = 50


def by_profiler(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_CALLS):
            call()
        torch.accelerator.synchronize()
    return sum(e.self_device_time_total for e in profile.key_averages()) / PROFILED_CALLS / 1e6


def by_optest(x):
    with quiet():
        return optest.Op(torch.tanh, (x,), places=["gpu"]).timeit_output()[0].device_median


def by_do_bench(x):
    from triton.testing import do_bench

    return do_bench(x.tanh, return_mode="median") / 1e3


def by_torch(x):
    return Timer("x.tanh()", globals={"x": x}).blocked_autorange().median


def main():
    if not torch.cuda.is_available():
        return "there is no GPU"
    timers = {"optest": by_optest, "torch.utils.benchmark": by_torch}
    timers |= {"do_bench": by_do_bench} if importlib.util.find_spec("triton") else {}
    for timer in timers.values():
        timer(torch.randn(SIZES[0], device="cuda"))  # its imports and other first costs
    print("do_bench empties the cache before each call; the profiler and the others do not")
    for size in SIZES:
        x = torch.randn(size, device="cuda")
        kernel, cells = by_profiler(x.tanh), []
        for name, timer in timers.items():
            began = time.perf_counter()
            ratio = timer(x) / kernel
            cells.append(f"{name} {ratio:.3f}x in {time.perf_counter() - began:.3f} s")
        print(f"tanh of {size:.0e}, {kernel * 1e6:.1f} us by the profiler: {'; '.join(cells)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
