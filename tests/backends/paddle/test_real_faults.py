"""Faults in Paddle's own kernels, each found from an ordinary declaration."""

import math
import unittest

import numpy as np

from optest import Dense, Index, Op
from optest.execution.failures.edge import KindFailure
from optest.execution.failures.gradient import GradientFailure, SingleInputFailure, WrongDerivative
from optest.execution.failures.output import ValueMismatch
from optest.isolation.crash import Crash
from tests.support import Base, declare, framework, match_failure

paddle = framework("paddle")
F = paddle.nn.functional
X, MATRIX = Dense((3, 4), low=-2, high=2), Dense((3, 3), init=lambda a: a + 2 * np.eye(3))


def make_suite(function, *inputs, reference=None, **attributes):
    return declare(
        python_api=function,
        inputs=dict(zip("xy", inputs, strict=False)),
        reference=reference,
        **attributes,
    )


class TestByCheckGrad(Base):
    def test_overlapping_windows(self):
        self.assert_fails(
            match_failure(GradientFailure, name="x"),
            make_suite(lambda x: x.unfold(0, 2, 1), Dense(4)).check_grad,
        )

    def test_entries_that_the_operator_ignores(self):
        def solve(a, b):
            return paddle.linalg.triangular_solve(a, b, upper=False, unitriangular=True)

        self.assert_fails(
            match_failure(GradientFailure, name="x"),
            make_suite(solve, MATRIX, Dense((3, 1))).check_grad,
        )

    def test_only_one_input_requires_a_gradient(self):
        solve = make_suite(paddle.linalg.triangular_solve, MATRIX, Dense((3, 2)))
        self.assert_fails(
            lambda failure: (
                isinstance(failure, SingleInputFailure) or getattr(failure, "is_alone", False)
            ),
            solve.check_grad,
            structure={"x": "upper"},
        )
        self.passes(solve.check_grad, structure={"x": "upper"}, each_alone=False)

    def test_a_crash_in_that_run_does_not_end_the_process(self):
        self.assert_fails(Crash, make_suite(paddle.cross, Dense((2, 3)), Dense((2, 3))).check_grad)

    def test_right_kernels_that_other_checkers_fail(self):
        self.passes(make_suite(paddle.sin, X).check_grad)
        self.passes(make_suite(F.relu, np.array([-1, 0, 1], "f")).check_grad)
        self.passes(make_suite(F.selu, Dense(200, "float64", -30, 5)).check_grad)
        self.passes(
            make_suite(lambda x: F.avg_pool2d(x, 3), Dense((1, 2, 9, 9), "float64")).check_grad
        )


class TestByStability(Base):
    def test_long_accumulation(self):
        mean = make_suite(
            lambda x: paddle.mean(x, 0), np.full((1 << 21, 2), 0.1, "f"), places="cpu"
        )
        self.assert_fails(
            match_failure(ValueMismatch, against="float64"), mean.check_output_stability
        )


class TestByEdgeCases(Base):
    def assert_finds(self, kind, *declaration, **attributes):
        check = make_suite(*declaration, places="cpu", **attributes).check_edge_cases
        return self.assert_fails(
            lambda failure: isinstance(failure, KindFailure) and failure.kind == kind,
            check,
            only="alone" if kind == "declared" else kind,
        )

    def test_only_the_matrix_needs_a_gradient(self):
        self.assert_finds("alone", paddle.linalg.triangular_solve, Dense((1, 1)), Dense((1, 1)))

    def test_exact_zero_in_a_product(self):
        failure = self.assert_finds("zeros", paddle.prod, Dense(3))
        self.assertTrue(math.isnan(failure.find(WrongDerivative).analytic))

    @unittest.skipIf(paddle.__version__.startswith("2."), "it came in with 3.x")
    def test_exact_zero_in_logits(self):
        self.assert_finds("zeros", F.binary_cross_entropy_with_logits, X, Dense((3, 4)))

    def test_singular_matrix(self):
        self.assert_finds("singular", paddle.linalg.det, MATRIX)

    def test_large_logits(self):
        def reference(x, label):
            return np.mean(np.logaddexp.reduce(x, 1) - x[np.arange(len(x)), label])

        self.assert_finds("large", F.cross_entropy, X, Index(4, 3), reference=reference)

    def test_overflow_inside(self):
        self.assert_finds("huge", paddle.hypot, X, X, reference=np.hypot)

    def test_large_offset(self):
        def group_norm(x):
            return paddle.nn.GroupNorm(1, 2)(x.astype("float32"))

        def reference(x):
            return (x - x.mean()) / np.sqrt(x.var() + 1e-5)

        self.assert_finds(
            "offsets", group_norm, Dense((1, 2, 3, 3)), reference=reference, modes="eager"
        )

    def test_crash(self):
        failure = self.assert_finds("declared", lambda x: paddle.linalg.qr(x)[0], Dense((2, 3)))
        self.assertIsInstance(failure.failure, Crash)

    def test_an_overwritten_input_gets_a_gradient_and_the_cast_is_not_blamed(self):
        args = (np.ones(2), np.full(2, 0.5, "float32"))
        op = Op(lambda x, out: paddle.assign(x.numpy(), out), args, backend="paddle", inplace="out")
        self.assert_fails(
            match_failure(WrongDerivative, name="out", route=("cpu", "eager")), op.check_grad, "out"
        )
