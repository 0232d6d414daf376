"""Verdicts on forwards that finite differences cannot measure at the default step."""

import numpy as np

from optest.arrays.dtypes import as_dtype
from optest.execution.failures.gradient import WrongDerivative, WrongDirectionalDerivative
from tests.support import Base, match_failure, numpy_op, uniform


def round_to(dtype, x):
    return x.astype(as_dtype(dtype)).astype(x.dtype)


class TestCastsInsideFloat64(Base):
    def make_residual_op(self, branch_gain, size, scale=1.0):
        return numpy_op(
            lambda x: x + scale * np.sin(round_to("float32", x)),
            lambda x, dy: dy * (1 + branch_gain * scale * np.cos(x)),
            x=uniform(size),
        )

    def test_cast_in_one_branch_passes(self):
        for size in (1, 3, 500):
            for scale in (1, 1e-2, 1e-4):
                with self.subTest(size=size, scale=scale):
                    self.passes(self.make_residual_op(1, size, scale).check_grad)

    def test_wrong_gradient_of_that_branch_fails(self):
        for size in (1, 3, 500):
            for gain in (0, 1.03):
                with self.subTest(size=size, gain=gain):
                    self.assert_fails(WrongDerivative, self.make_residual_op(gain, size).check_grad)

    def test_zero_gradient_through_a_cast_fails(self):
        suite = numpy_op(
            lambda x: np.sin(round_to("float32", x)), lambda x, dy: 0 * dy, x=uniform(500)
        )
        self.assert_fails(WrongDerivative, suite.check_grad)

    def test_step_that_does_not_change_the_output_is_no_evidence(self):
        for forward in (
            lambda x: round_to("bfloat16", x),
            lambda x: round_to("float16", x),
            lambda x: round_to("float32", x + 1e4),
        ):
            check = numpy_op(forward, lambda x, dy: dy, x=uniform(200)).check_grad
            try:
                check()
            except AssertionError as error:
                self.assertIsNone(error.failure.find(WrongDerivative), error)


class TestSteepFunctions(Base):
    def test_slope_within_the_smallest_step_passes(self):
        x = np.append(uniform(30), 0)
        suite = numpy_op(
            lambda x: x / (abs(x) + 1e-12) + x,
            lambda x, dy: dy * (1e-12 / (abs(x) + 1e-12) ** 2 + 1),
            x=x,
        )
        self.passes(suite.check_grad)


class TestTies(Base):
    def test_wrong_gradient_of_one_tied_maximum_fails(self):
        def backward(x, dy):
            is_max = x == x.max()
            return dy * is_max / is_max.sum() * np.array([1, -1, 1])

        check = numpy_op(np.max, backward, x=np.array([1.5, 1.5, 0])).check_grad
        self.assert_fails(WrongDerivative, check)


class TestHalfPrecisionBackward(Base):
    def make_op(self, edit):
        def forward(x):
            if x.dtype != np.float16:
                raise TypeError("float16 only")
            return np.sin(x)

        def backward(x, dy):
            return edit(dy * np.cos(x.astype("f"))).astype(x.dtype)

        return numpy_op(forward, backward, np.sin, x=uniform(32, 64, dtype="float16"))

    def test_correct_backward_passes(self):
        self.passes(self.make_op(lambda g: g).check_grad)

    def test_faults_show_along_aligned_directions(self):
        rows = np.arange(32)[:, None]
        for edit in (
            lambda g: 1.01 * g,
            lambda g: g * (rows != 31),
            lambda g: g * (1 + (rows == 5)),
            lambda g: g - g.mean(1, keepdims=True),
        ):
            expected = match_failure(WrongDirectionalDerivative, name="x")
            self.assert_fails(expected, self.make_op(edit).check_grad)
