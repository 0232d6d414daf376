"""Comparing outputs, and importing optest, beside the peers.

python -m tests.benchmarks.comparing
"""

import statistics
from functools import partial

import numpy as np
import torch

from optest.api.origin import Origin
from optest.comparison import Tolerances
from optest.execution.comparer import Comparer
from optest.execution.context import Context
from optest.execution.oracles import get_reference_oracle
from optest.execution.records import Record
from tests.benchmarks.support import peak_bytes, race
from tests.support import ROOT, numpy_op, python


def make_arrays(size, is_float64=False):
    exact = np.random.default_rng(0).normal(size=size)
    actual = (exact * (1 + 1e-7)).astype("float32")
    return actual, exact if is_float64 else exact.astype("float32")


def make_comparison(actual, expected, has_statistics):
    """Return the comparison that a check makes, with default tolerances."""
    case = numpy_op(np.abs, x=actual)._declared_case(Origin("", "", 1))
    context = Context(case, Record("", ""))
    kernel, comparer = (
        context.build_kernel("cpu", "eager"),
        Comparer(context, case.inputs, None, Tolerances()),
    )

    def compare():
        comparer.require(kernel, "out", actual, expected)
        measure = context.record.pending_differences.pop()
        return has_statistics and measure()

    return compare


def time_passing(size):
    actual, expected = make_arrays(size)
    tensors = torch.from_numpy(actual), torch.from_numpy(expected)
    compare = make_comparison(actual, expected, has_statistics=False)
    times = race(
        {
            "optest": compare,
            "numpy": lambda: np.testing.assert_allclose(actual, expected, 1e-5),
            "torch": lambda: torch.testing.assert_close(*tensors),
        },
        calls=max(1, min(2000, 2_000_000 // size)),
    )
    print(
        f"{size:.0e} elements: {min(times['numpy'], times['torch']) / times['optest']:.1f}x the "
        f"faster peer ({times['optest'] * 1e6:.1f} us), {peak_bytes(compare) / 1e6:.2f} MB extra"
    )


def get_failure_message(compare):
    try:
        compare()
    except AssertionError as failure:
        return str(failure)
    raise SystemExit("a fault passed")


FAULTS = {
    "all elements 10% off": lambda y: y * 1.1,
    "all 0.01% off": lambda y: y * 1.0001,
    "one element off": lambda y: y + (np.arange(len(y)) == 7),
}


def time_failing(size, label):
    """Time a failure and its message, without and with the perturbed runs of a reference."""
    expected, _ = make_arrays(size)
    actual = FAULTS[label](expected).astype("float32")
    op = numpy_op(np.positive, x=expected)
    op.reference = np.positive
    context = Context(op._declared_case(Origin("", "", 1)), Record("", ""))
    run = context.run(context.build_kernel("cpu", "eager"))
    reference, tensors = get_reference_oracle(run), map(torch.from_numpy, (actual, expected))

    def compare_with_optest(source=reference):
        comparer = Comparer(context, run.inputs, source, Tolerances())
        comparer.require(run.kernel, "out", actual, expected)

    compare_with_torch = partial(torch.testing.assert_close, *tensors)
    sides = {
        "alone": partial(compare_with_optest, None),
        "optest": compare_with_optest,
        "torch": compare_with_torch,
    }
    times = race({name: partial(get_failure_message, side) for name, side in sides.items()})
    peak = peak_bytes(partial(get_failure_message, compare_with_optest))
    print(
        f"{size:.0e} elements, {label}: {times['alone'] / times['torch']:.2f} of the time of "
        f"assert_close; {times['optest'] / times['torch']:.2f} with the perturbed runs, which take "
        f"{peak / actual.nbytes:.0f} results of memory"
    )


def time_statistics(is_float64):
    actual, expected = make_arrays(10_000_000, is_float64)
    times = race(
        {
            "optest": make_comparison(actual, expected, has_statistics=True),
            "numpy": lambda: np.testing.assert_allclose(actual, expected, 1e-5),
        }
    )
    print(
        f"a stability comparison of 1e7 elements against {expected.dtype}: "
        f"{times['optest'] / times['numpy']:.2f} of one assert_allclose"
    )


def time_import():
    code = (
        "import numpy, time; start_time = time.perf_counter(); from optest import OpTest; "
        "print(time.perf_counter() - start_time)"
    )
    times = [float(python("-c", code, cwd=ROOT).stdout) for _ in range(9)]
    print(f"importing OpTest adds {statistics.median(times) * 1e3:.0f} ms to NumPy's import")


if __name__ == "__main__":
    for size in (100, 100_000, 20_000_000):
        time_passing(size)
    for size in (100_000, 10_000_000):
        for label in FAULTS:
            time_failing(size, label)
    time_statistics(is_float64=False)
    time_statistics(is_float64=True)
    time_import()
