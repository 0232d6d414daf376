"""Results with coarse quantization: float8, and integers that are computed from floats."""

import numpy as np

from optest import CheckFailure, Op
from optest.comparison import Criterion
from optest.execution.failures.gradient import (
    GradientFailure,
)
from optest.execution.failures.output import (
    ValueMismatch,
)
from tests.support import Base, framework, match_failure, needs, tampered, uniform

FLOAT8 = {"float8_e4m3fn": 3, "float8_e5m2": 2}  # the bits of each mantissa


def make_op(kernel, reference, *args):
    return Op(kernel, args, backend="numpy", reference=reference)


def truncate_mantissa(x, bits):
    mantissa, exponent = np.frexp(x)
    return np.ldexp(np.trunc(mantissa * 2 ** (bits + 1)), exponent - bits - 1)


@needs("ml_dtypes")
class TestFloat8(Base):
    def run_for_each_dtype(self, test):
        for name, bits in FLOAT8.items():
            with self.subTest(name):
                test(np.dtype(getattr(framework("ml_dtypes"), name)), bits)

    def check_cast(self, dtype, edit, x):
        return make_op(lambda x: edit(x).astype(dtype), lambda x: x, x).check_output()

    def test_output_may_be_rounded_but_not_scaled_or_truncated(self):
        def test(dtype, bits):
            x = uniform(32, 64, low=-8, high=8, dtype="float32")
            self.passes(self.check_cast, dtype, lambda x: x, x)
            self.assert_fails(ValueMismatch, self.check_cast, dtype, lambda x: 0.7 * x, x)
            self.assert_fails(
                ValueMismatch, self.check_cast, dtype, lambda x: truncate_mantissa(x, bits), x
            )

        self.run_for_each_dtype(test)

    def test_one_element_that_is_a_step_off_fails(self):
        def test(dtype, bits):
            x = np.append(uniform(255, dtype="float32"), np.float32(1))
            self.assert_fails(
                match_failure(ValueMismatch, mismatch__severity__criterion=Criterion.PEAK),
                self.check_cast,
                dtype,
                lambda x: x + (x == 1) * 2.0**-bits,
                x,
            )

        self.run_for_each_dtype(test)

    def test_subnormals_may_be_rounded_but_not_flushed(self):
        def test(dtype, _):
            tiny = float(framework("ml_dtypes").finfo(dtype).tiny)
            x = uniform(256, low=-tiny, high=tiny, dtype="float32")
            self.passes(self.check_cast, dtype, lambda x: x, x)
            self.assert_fails(ValueMismatch, self.check_cast, dtype, np.zeros_like, x)

        self.run_for_each_dtype(test)

    def test_values_out_of_range_may_saturate_or_overflow(self):
        def test(dtype, _):
            max_value = float(framework("ml_dtypes").finfo(dtype).max)
            x = uniform(256, low=-2 * max_value, high=2 * max_value, dtype="float32")
            self.passes(self.check_cast, dtype, lambda x: x, x)
            self.passes(self.check_cast, dtype, lambda x: x.clip(-max_value, max_value), x)
            self.assert_fails(
                ValueMismatch,
                self.check_cast,
                dtype,
                lambda x: x.clip(-max_value / 2, max_value / 2),
                x,
            )

        self.run_for_each_dtype(test)

    def check_matmul(self, dtype, finish):
        a, b = uniform(16, 64).astype(dtype), uniform(64, 16, seed=1).astype(dtype)
        kernel = make_op(lambda a, b: finish(a.astype("f4") @ b.astype("f4")), np.matmul, a, b)
        return kernel.check_output()

    def test_float8_inputs_do_not_raise_float32_tolerance(self):
        def test(dtype, _):
            self.passes(self.check_matmul, dtype, lambda y: y)
            expected = match_failure(ValueMismatch, mismatch__severity__criterion=Criterion.BIAS)
            failure = self.assert_fails(expected, self.check_matmul, dtype, lambda y: 0.7 * y)
            self.assertAlmostEqual(failure.mismatch.severity.value, -0.3, 3)
            self.assert_fails(
                ValueMismatch, self.check_matmul, dtype, lambda y: truncate_mantissa(y, 10)
            )

        self.run_for_each_dtype(test)

    def test_inputs_and_output_together(self):
        def test(dtype, bits):
            self.passes(self.check_matmul, dtype, lambda y: y.astype(dtype))
            self.assert_fails(
                ValueMismatch, self.check_matmul, dtype, lambda y: (0.7 * y).astype(dtype)
            )
            self.assert_fails(
                ValueMismatch,
                self.check_matmul,
                dtype,
                lambda y: truncate_mantissa(y, bits).astype(dtype),
            )

        self.run_for_each_dtype(test)

    @needs("torch")
    def test_torch_casts(self):
        def test(dtype, _):
            to, x = getattr(framework("torch"), dtype.name), uniform(16, 64, dtype="float32")
            correct, wrong = (
                Op(kernel, (x,), backend="torch", reference=lambda x: x)
                for kernel in (lambda x: x.to(to), lambda x: (0.7 * x).to(to))
            )
            self.passes(correct.check_output)
            self.assert_fails(ValueMismatch, wrong.check_output)

        self.run_for_each_dtype(test)


def make_quantizer(rounding, scale=1):
    return lambda x: rounding(x * scale).astype("int32")


def round_half_up(y):
    return np.floor(y + 0.5)


class TestBoundaries(Base):
    def test_float32_may_cross_a_boundary_that_it_is_next_to(self):
        x, kernel = ((np.arange(200) + 0.5) / 12.7).astype("float32"), make_quantizer(np.rint, 12.7)
        self.assertGreater(np.mean(kernel(x) != kernel(x.astype(float))), 0.1)
        self.passes(make_op(kernel, kernel, x).check_output)

    def test_boundary_allows_only_one_step(self):
        x, correct = (
            ((np.arange(200) + 0.5) / 12.7).astype("float32"),
            make_quantizer(np.rint, 12.7),
        )
        self.assert_fails(
            ValueMismatch, make_op(lambda x: correct(x) + 2 * (x == x[7]), correct, x).check_output
        )

    def test_boundary_beyond_rounding_may_not_be_crossed(self):
        x = np.append(uniform(255, dtype="float32"), np.float32(1.4999))
        self.assert_fails(
            ValueMismatch,
            make_op(make_quantizer(np.rint, 1.0001), make_quantizer(np.rint), x).check_output,
        )

    def test_truncation_fails(self):
        x = uniform(256, dtype="float32")
        self.assert_fails(
            ValueMismatch,
            make_op(make_quantizer(np.trunc, 50), make_quantizer(np.rint, 50), x).check_output,
        )

    def make_op_with_halves(self, count):
        x = uniform(1000, low=0, high=100, dtype="float32")
        x[:count] = 2 * np.arange(count) + 0.5
        return make_op(make_quantizer(round_half_up), make_quantizer(np.rint), x)

    def test_rare_boundary_values_may_round_either_way(self):
        self.passes(self.make_op_with_halves(10).check_output)

    def test_different_tie_breaking_rule_fails(self):
        self.assert_fails(ValueMismatch, self.make_op_with_halves(11).check_output)


class TestTies(Base):
    def make_argmax_op(self, kernel, gap=0.0):
        x = uniform(16, 8, dtype="float32")
        x[:, 2], x[:, 5] = 3, 3 - gap
        return make_op(kernel, lambda x: x.argmax(-1), x)

    def test_either_index_of_equal_maxima_passes(self):
        self.passes(self.make_argmax_op(lambda x: 7 - x[:, ::-1].argmax(-1)).check_output)

    def test_any_index_of_an_eightfold_tie_passes(self):
        x = uniform(8, 1, dtype="float32").repeat(8, 1)
        self.passes(make_op(lambda x: np.arange(8), lambda x: x.argmax(-1), x).check_output)

    def test_index_between_tied_maxima_fails(self):
        self.assert_fails(
            ValueMismatch, self.make_argmax_op(lambda x: x.argmax(-1) + 1).check_output
        )

    def test_index_of_a_close_second_fails(self):
        self.assert_fails(
            ValueMismatch, self.make_argmax_op(lambda x: x.argmax(-1) + 3, 1e-4).check_output
        )

    def test_comparison_of_equal_values_has_one_answer(self):
        x, y = uniform(256, dtype="float32"), uniform(256, dtype="float32", seed=1)
        y[3] = x[3]
        self.passes(make_op(lambda x, y: ~(x <= y), np.greater, x, y).check_output)
        self.assert_fails(
            ValueMismatch, make_op(lambda x, y: x >= y, np.greater, x, y).check_output
        )


class TestUserTolerance(Base):
    def test_atol_is_honoured(self):
        correct, x = make_quantizer(np.rint, 50), uniform(256, dtype="float32")
        off_by_two = make_op(lambda x: correct(x) + 2, correct, x)
        self.passes(off_by_two.check_output, atol=2)
        self.assert_fails(ValueMismatch, off_by_two.check_output, atol=1)

    def test_zero_atol_requires_equality(self):
        x, kernel = ((np.arange(200) + 0.5) / 12.7).astype("float32"), make_quantizer(np.rint, 12.7)
        self.assert_fails(ValueMismatch, make_op(kernel, kernel, x).check_output, atol=0)

    def test_integer_inputs_require_equality_without_atol(self):
        halving = make_op(lambda x: (x + 1) // 2, lambda x: x // 2, np.arange(10**6, 10**6 + 64))
        self.assert_fails(ValueMismatch, halving.check_output)
        self.passes(halving.check_output, atol=1)


@needs("torch")
class TestFloat8Gradients(Base):
    def make_product_op(self, scale, backward=lambda y: y):
        torch = framework("torch")
        a = torch.linspace(1, 8, 24).view(4, 6).to(torch.float8_e4m3fn)

        def scaled(a, scale):
            return backward(a.float() * scale.float()).half()

        scales = torch.linspace(scale, 2 * scale, 4).half()[:, None]
        return Op(scaled, (a, scales), reference=lambda a, scale: a * scale)

    def test_saturating_gradient_is_linear(self):
        self.passes(self.make_product_op(1.0).check_edge_cases, ["offsets", "large"])

    def test_clipped_gradient_fails(self):
        clipped = tampered("torch", lambda dy: dy.clip(-0.25, 0.25))
        self.assert_fails(GradientFailure, self.make_product_op(1.0, clipped).check_grad)

    def test_fully_saturated_gradient_does_not_pass(self):
        torch = framework("torch")

        def only_float8(a):
            assert a.element_size() == 1
            return tampered("torch", lambda dy: dy * 1e4)(a.float()).half()

        op = Op(only_float8, (torch.linspace(1, 8, 24).to(torch.float8_e4m3fn),))
        op.reference = lambda a: a * 1
        with self.assertRaises(CheckFailure):
            op.check_grad()
