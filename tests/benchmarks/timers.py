"""Whether the timers tell the truth, and how soon.

python -m tests.benchmarks.timers
"""

import collections
import itertools
import statistics
import time

import numpy as np
import paddle
from torch.utils import benchmark

from optest import Dense
from tests.benchmarks.support import quiet, race
from tests.support import ROOT, declare, numpy_op, python, uniform

PYTEST_BENCHMARK = """
import numpy as np, pytest, time, tempfile, pathlib
source = '''
import numpy as np, time
def test(benchmark):
    x = np.linspace(-2, 2, SIZE); began = time.perf_counter(); benchmark(np.sin, x)
    print("SECONDS", time.perf_counter() - began)
'''
with tempfile.TemporaryDirectory() as directory:
    pathlib.Path(directory, "test_it.py").write_text(source)
    pytest.main(["-qs", directory])
"""


def bare_loop(call, count):
    began = time.perf_counter()
    for _ in itertools.repeat(None, count):
        call()
    return (time.perf_counter() - began) / count


def against_a_bare_loop(name, suite, call, count):
    ratios = collections.defaultdict(list)
    with quiet():
        for _, iters in itertools.product(range(15), (None, 100)):
            bare = statistics.median(bare_loop(call, count) for _ in range(9))
            ratios[iters].append(suite.timeit_output(iters)[0].median / bare)
    free, hundred = (statistics.median(ratios[iters]) for iters in (None, 100))
    print(f"{name}: reported ÷ bare loop {free:.2f}, and {hundred:.2f} with iters=100")


def overhead():
    terms = [uniform(300, 400, dtype="f", seed=i) for i in range(3)]
    tensors = [paddle.to_tensor(term) for term in terms]
    inputs = {"X": [(f"x{i}", term) for i, term in enumerate(terms)]}
    total = declare(op_type="sum", inputs=inputs)
    against_a_bare_loop("sum of three 300x400", total, lambda: paddle._C_ops.add_n(tensors), 20)
    x = paddle.ones([3, 5])
    small = declare(python_api=paddle.tanh, inputs={"x": Dense((3, 5))})
    against_a_bare_loop("tanh of 3x5", small, lambda: paddle.tanh(x), 200)


def sized_for(seconds):
    x = np.linspace(-2, 2, 5000)
    return np.linspace(-2, 2, int(5000 * seconds / race({"": lambda: np.sin(x)}, calls=50)[""]))


def verdicts(x, trials=100):
    def run(share):
        own = int(len(x) / 1.1 * share)
        suite = numpy_op(lambda x: np.sin(x[:own]), x=x)
        other = lambda x, count=int(len(x) / 1.1): np.sin(x[:count])  # noqa: E731
        with quiet():
            return collections.Counter(
                suite.timeit_against(other)[0].verdict for _ in range(trials)
            )

    print(f"against itself: {dict(run(1.0))}; with 10% more work: {dict(run(1.1))}")


def time_to_a_median(x):
    suite, widths = numpy_op(np.sin, x=x), []

    def run_optest():
        (found,) = suite.timeit_output()
        widths.append((found.interval[1] - found.interval[0]) / 2 / found.median)

    timer = benchmark.Timer("sin(x)", globals={"sin": np.sin, "x": x})
    times = race({"optest": run_optest, "torch": timer.blocked_autorange}, rounds=11)
    printed = python("-c", PYTEST_BENCHMARK.replace("SIZE", str(len(x))), cwd=ROOT).stdout
    print(
        f"a 50 us operator to ±{statistics.median(widths):.1%}: {times['optest']:.3f} s; "
        f"blocked_autorange {times['torch']:.3f} s; "
        f"pytest-benchmark {float(printed.split('SECONDS')[1].split()[0]):.2f} s"
    )


if __name__ == "__main__":
    overhead()
    operand = sized_for(50e-6)
    time_to_a_median(operand)
    verdicts(np.random.default_rng(0).permutation(operand))
