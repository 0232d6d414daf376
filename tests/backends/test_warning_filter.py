"""Under `-W error`, only a warning of the kernel on its declared inputs fails a check."""

import warnings

import numpy as np

import optest
from optest import Dense, Op
from optest.execution.failures.edge import KindFailure
from optest.execution.failures.output import (
    BackwardException,
)
from optest.isolation.crash import Crash
from tests.support import Base, framework, installed, match_failure, needs, python, segfault

X = Dense((4, 6), low=-2, high=2)
BACKENDS = ("numpy", "torch", "paddle", "jax")


def warn_and_double(x):
    warnings.warn("issued by the kernel", UserWarning, stacklevel=1)
    return x * 2


class TestWarningsAsErrors(Base):
    """Each test starts a process, since many warnings are issued only on the first import."""

    def assert_succeeds(self, source):
        result = python("-c", source, cwd=self.scratch(), PYTHONWARNINGS="error")
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertNotIn("Warning", result.stderr)
        self.assertNotIn("not checked: crashes and hangs", result.stdout)

    def assert_backend_passes(self, backend, skipped_kinds):
        self.assert_succeeds(
            "import optest\n"
            f"op = optest.Op(lambda x: x.std(), (optest.Dense((4, 6)),), backend={backend!r})\n"
            "op.reference = lambda x: x.std(ddof=op.backend in ('torch', 'paddle'))\n"
            f"op.check_all({skipped_kinds!r})\n"
            "op.timeit_output(2)\n"
        )

    @needs("torch")
    def test_torch_sin_passes_with_future_warnings_as_errors(self):
        code = "import torch, optest; optest.check(torch.sin, (torch.randn(4, 6),), skip='sizes')"
        result = python("-W", "error::FutureWarning", "-c", code, cwd=self.scratch())
        self.assertEqual(result.returncode, 0, result.stderr)

    def test_numpy(self):
        self.assert_backend_passes("numpy", ["sizes"])

    @needs("torch")
    def test_torch(self):
        self.assert_backend_passes("torch", ["sizes", "zeros", "ones", "ties"])

    @needs("paddle")
    def test_paddle(self):
        self.assert_succeeds(
            "import optest.op_test\n"
            "import paddle\n"
            "optest.check(paddle.tanh, (optest.Dense((4, 6)),), skip=['sizes', 'empty'])\n"
            "op = optest.Op(paddle.tanh, (optest.Dense(4),), modes=['compiled'])\n"
            "op.check_output_stability()\n"
        )

    @needs("jax")
    def test_jax(self):
        self.assert_succeeds(
            "import optest\n"
            "op = optest.Op(lambda x: x * x, (optest.Dense(4),), backend='jax')\n"
            "op.check_grad(); op.check_transforms(); op.check_edge_cases(['empty', 'zeros'])\n"
        )

    @needs("jax")
    def test_crash_after_warning_in_new_process_is_found(self):
        self.assert_succeeds(
            "import ctypes, unittest, warnings, optest\n"
            "def double(x):\n"
            "    return x * 2 if x.size else warnings.warn('empty') or ctypes.string_at(0)\n"
            "op = optest.Op(double, (optest.Dense(2),), backend='jax')\n"
            "with unittest.TestCase().assertRaisesRegex(optest.CheckFailure, 'crashed'):\n"
            "    op.check_edge_cases('empty')\n"
        )


class TestWarningScope(Base):
    def setUp(self):
        super().setUp()
        self.backends = [name for name in BACKENDS if installed(name) and framework(name)]
        self.enter(warnings.catch_warnings())
        warnings.simplefilter("error")

    def test_warning_on_declared_inputs_is_raised(self):
        for backend in self.backends:
            op = Op(warn_and_double, (X,), backend=backend, reference=lambda x: 2 * x)
            for check in (op.check_output, op.check_all, op.check_edge_cases, op.timeit_output):
                with self.subTest(backend=backend, check=check.__name__):
                    self.assertRaisesRegex(UserWarning, "issued by the kernel", check)

    @needs("jax")
    def test_warning_on_declared_inputs_is_raised_while_tracing(self):
        op = Op(warn_and_double, (X,), backend="jax", modes=["compiled"])
        self.assertRaisesRegex(UserWarning, "issued by the kernel", op.check_output_stability)

    def test_library_warning_on_declared_inputs_is_raised(self):
        op = Op(np.mean, (np.ones(0),), reference=np.mean)
        self.assertRaisesRegex(RuntimeWarning, "Mean of empty slice", op.check_output)

    def test_warning_of_backward_is_reported(self):
        op = Op(lambda x: x * 2, (X,), backward=lambda x, dy: warn_and_double(dy))
        self.assert_fails(match_failure(BackwardException, error_type="UserWarning"), op.check_grad)

    def test_warning_on_derived_inputs_hides_no_fault(self):
        def double(x):
            if x.shape[0] > 1:
                return x * 2
            doubled = warn_and_double(x)
            return doubled + 1 if x.shape[0] else segfault()

        for backend in self.backends:
            with self.subTest(backend):
                op = Op(double, (Dense(2),), backend=backend, reference=lambda x: 2 * x)
                op.modes = ["eager"]
                self.assert_fails(
                    match_failure(KindFailure, kind="size_one"), op.check_edge_cases, "size_one"
                )
                self.assert_fails(Crash, op.check_edge_cases, "empty")

    def test_warning_of_custom_check_is_raised(self):
        with self.assertRaisesRegex(UserWarning, "issued by the kernel"):
            Op(np.sin, (X,)).run_check(lambda context: warn_and_double(1))

    def test_filters_are_restored(self):
        expected_filters = list(warnings.filters)
        optest.check(np.sin, (X,), reference=np.sin, skip="edge_cases")
        self.assertEqual(warnings.filters, expected_filters)
        self.assertRaises(UserWarning, warn_and_double, 1)
