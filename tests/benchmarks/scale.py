"""2,000 tests in one process, and the same suite through each runner.

python -m tests.benchmarks.scale
"""

import resource
import statistics
import tempfile
import time
import unittest
from pathlib import Path

from tests.benchmarks.support import quiet
from tests.support import python

SOURCE = """
import numpy as np, optest, paddle

@optest.cases(n=range(COUNT))
class Suite(optest.BenchmarkSuite):
    op_type, python_api, reference = "elementwise_mul", paddle.multiply, np.multiply

    def test(self):
        self.inputs = dict.fromkeys("XY", optest.Dense((3 + self.n % 17, 50)))
        checks = self.check_output, self.check_grad, self.check_output_stability, self.time_output
        checks[self.n % 4]()

    def time_output(self):
        self.timeit_output(iters=20)
"""


def measure_growth():
    module = {}
    exec(SOURCE.replace("COUNT", "2000"), module)
    times, memory = [], []
    for n in range(2000):
        start_time = time.perf_counter()
        with quiet():
            assert module["Suite"](f"test_{n}").run(unittest.TestResult()).wasSuccessful()
        times.append(time.perf_counter() - start_time)
        memory.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    first, last = (statistics.fmean(part) * 1e3 for part in (times[200:600], times[-400:]))
    print(f"tests 200 to 600: {first:.1f} ms each; the last 400: {last:.1f} ms")
    print(f"peak memory after 600: {memory[600]:.0f} MB; after 2,000: {memory[-1]:.0f} MB")


def time_runners():
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "test_it.py").write_text(SOURCE.replace("COUNT", "400"))
        for runner in ("unittest", "xmlrunner", "pytest"):
            start_time = time.perf_counter()
            assert python("-m", runner, cwd=directory).returncode == 0
            print(f"400 tests under {runner}: {time.perf_counter() - start_time:.1f} s")


if __name__ == "__main__":
    measure_growth()
    time_runners()
