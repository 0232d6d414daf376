"""The tests and the call list whose results optest 0.2 wrote to tests/data/release-0.2.

Those files stand for users' baselines, so neither they nor these sources may change. With
`REGRESSED=1`, each operator has another fault than the one that 0.2 stored.
"""

KERNELS = """
import ctypes, os
import numpy as np

REGRESSED = os.environ.get("REGRESSED") == "1"

def segfault(): ctypes.string_at(0)
def is_float32(x): return x.dtype == np.float32

def correct_then_wrong(x): return x * (3 if REGRESSED and is_float32(x) else 2)
def wrong_then_crash(x): return x * 2 if is_float32(x) else segfault() if REGRESSED else x * 3
def crash_then_wrong(x): return x * 2 if is_float32(x) else x * 3 if REGRESSED else segfault()

def other_output(x):
    y = x * (3 if is_float32(x) else 2)
    return (x * 2, y) if REGRESSED else (y, x * 2)

def correct_then_invalid(x):
    if REGRESSED:
        raise ValueError("unsupported")
    return x * 2

def other_edge_case(x):
    return x * (3 if x.size == 1 or REGRESSED and not x.flags.c_contiguous else 2)
def edge_case_then_crash(x): return x * 2 if x.size != 1 else segfault() if REGRESSED else x * 3
def invalid(x): raise ValueError("unsupported")

def flipped_qr(x):
    q, r = np.linalg.qr(x)
    return (-q, -r) if is_float32(x) else (q, r)
"""
SUITE = """
import unittest
import numpy as np
import kernels, optest

X = np.linspace(1, 2, 8, dtype="float32")

class Test(unittest.TestCase):
    def check_stability(self):
        optest.Op(getattr(kernels, self._testMethodName[5:]), (X,)).check_output_stability()

    test_correct_then_wrong = test_wrong_then_crash = check_stability
    test_crash_then_wrong = test_other_output = check_stability

    def check_edge_cases(self):
        op = optest.Op(getattr(kernels, self._testMethodName[5:]), (X,), reference=lambda x: 2 * x)
        op.check_edge_cases()

    test_other_edge_case = test_edge_case_then_crash = check_edge_cases

    def test_other_gradient(self):
        def backward(x, y, dz):
            return (dz * y, dz * x * 2) if kernels.REGRESSED else (dz * y * 2, dz * x)

        optest.Op(lambda x, y: x * y, (X, X + 1), backward=backward).check_grad()

    def test_check_all(self):
        optest.check(kernels.edge_case_then_crash, (X,), reference=lambda x: 2 * x, skip="sizes")

    def test_timer(self):
        optest.Op(np.sin, (X,)).timeit_output(iters=2)
"""
REGRESSED_OPERATORS = (
    "correct_then_wrong", "wrong_then_crash", "crash_then_wrong", "other_output",
    "correct_then_invalid",
)  # fmt: skip
LINES = [
    *(f'kernels.{name}(Tensor([4],"float32"))' for name in (*REGRESSED_OPERATORS, "invalid")),
    'kernels.other_output(Tensor([40],"float32"))',
    'kernels.flipped_qr(Tensor([4, 4],"float32"))',
    "kernels.absent(1)",
    "kernels.invalid(",
]


def write_results(directory, python, **environment):
    """Run the suite and the sweep in `directory`, with `python` as in `tests.support`."""
    (directory / "kernels.py").write_text(KERNELS)
    (directory / "test_ops.py").write_text(SUITE)
    (directory / "calls.txt").write_text("\n".join(LINES))
    options = {"cwd": directory, "OPTEST_TIMING": "off", **environment}
    python("-m", "unittest", OPTEST_RESULTS="results", **options)
    arguments = ("sweep", "calls.txt", "--results", "results", "--module", "kernels", "-n", 1)
    python("-m", "optest", *arguments, **options)
    return directory / "results"
