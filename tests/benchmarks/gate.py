"""False alarms and power of `optest compare`, across real processes.

Every process of a pool times five operators, and the first of them again with 10%, 25% and 100%
more work. A trial draws two disjoint sets of processes and gates the five timings. For a slowdown,
the new side's first timing is that of the slower kernel.

With --loaded, more processes than there are cores compute in bursts all the while.

python -m tests.benchmarks.gate [--loaded]
"""

import contextlib
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from optest.reporting import store
from optest.reporting.baseline import Gate
from tests.support import python

POOL_SECONDS, TRIALS, THRESHOLD = 40, 1000, 0.03
RUNS, SLOWDOWNS = (1, 3, 5), (10, 25, 100)
SUITE = """
import numpy as np, optest

def repeated(function, times):
    def kernel(x):
        for _ in range(times):
            y = function(x)
        return y
    return kernel

KERNELS = {f"tanh{more}": repeated(np.tanh, 20 + more // 5) for more in (0, 10, 25, 100)}
KERNELS |= {f.__name__: repeated(f, 20) for f in (np.exp, np.sort, np.cumsum)}
KERNELS["matmul"] = repeated(lambda x: x @ x, 20)

@optest.cases(kernel=KERNELS)
class Test(optest.BenchmarkSuite):
    backend, inputs = "numpy", {"x": optest.Dense((48, 48))}

    def test(self):
        self.python_api = self.kernel
        self.timeit_output(iters=200, threads=1)
"""


LOAD = """
import random, time
while True:
    end = time.time() + random.uniform(0, 2)
    while time.time() < end:
        bytearray(1 << 22)
    time.sleep(random.uniform(0, 1))
"""


@contextlib.contextmanager
def generate_load(processes):
    running = [subprocess.Popen([sys.executable, "-c", LOAD]) for _ in range(processes)]
    try:
        yield
    finally:
        for each in running:
            each.kill()


def collect_pool(directory):
    """Return each process's rows by kernel, in the order in which they ran."""
    (directory / "test_pool.py").write_text(SUITE)
    pool, start_time = [], time.perf_counter()
    while len(pool) < 2 * max(RUNS) or time.perf_counter() - start_time < POOL_SECONDS:
        results = directory / str(len(pool))
        python("-m", "unittest", cwd=directory, OPTEST_RESULTS=results).check_returncode()
        pool.append({row["test"].rpartition("_")[2]: row for row in store.read_rows([results])[0]})
    return pool


def select_rows(processes, slowdown=0):
    rows = []
    for process in processes:
        rows += [row for kernel, row in process.items() if not kernel.startswith("tanh")]
        rows.append({**process[f"tanh{slowdown}"], "test": "tanh"})
    return rows


def compute_failure_rate(draws, runs, slowdown):
    gates = [Gate(select_rows(d[:runs]), select_rows(d[runs:], slowdown), THRESHOLD) for d in draws]
    return statistics.fmean(gate.has_failed for gate in gates)


def print_rates(title, draw):
    print(f"\n{title}\nruns a side  false alarms", *(f"{f'+{s}% detected':>12}" for s in SLOWDOWNS))
    for runs in RUNS:
        draws = draw(2 * runs)
        print(
            f"{runs:11}",
            *(f"{compute_failure_rate(draws, runs, s):12.1%}" for s in (0, *SLOWDOWNS)),
        )


def print_pool(pool):
    print(f"{len(pool)} processes")
    for kernel in pool[0]:
        medians = [process[kernel]["measurements"][0]["median"] for process in pool]
        spread = statistics.stdev(map(math.log, medians))
        print(f"{kernel:8} {statistics.median(medians) * 1e6:6.1f} us, spread {spread:.1%}")


def main():
    load_process_count = (os.cpu_count() + 1) * ("--loaded" in sys.argv)
    with tempfile.TemporaryDirectory() as scratch, generate_load(load_process_count):
        pool = collect_pool(Path(scratch))
    print_pool(pool)
    rng = random.Random(0)
    print_rates(
        f"Sides drawn at random, {TRIALS} trials",
        lambda count: [rng.sample(pool, count) for _ in range(TRIALS)],
    )
    print_rates(
        "All old runs, then all new runs: every stretch of the pool",
        lambda count: [pool[i : i + count] for i in range(len(pool) - count + 1)],
    )


if __name__ == "__main__":
    main()
