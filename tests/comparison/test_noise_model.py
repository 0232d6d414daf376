"""Each tolerance of the noise model: a kernel that needs it, and a fault that it must detect."""

import itertools
import math

import numpy as np

from optest import Dense, Op
from optest.arrays.dtypes import EPS32, EPS64
from optest.comparison import Criterion
from optest.execution.failures.gradient import (
    GradientFailure,
)
from optest.execution.failures.output import (
    OutputReason,
    ValueMismatch,
)
from tests.support import Base, framework, match_failure, needs, uniform

U16 = 2.0**-11  # float16's unit roundoff
SIGMA16 = U16 / 2
PEAK_ERROR = match_failure(ValueMismatch, mismatch__severity__criterion=Criterion.PEAK)
SCATTER_ERROR = match_failure(ValueMismatch, mismatch__severity__criterion=Criterion.SCATTER)
BIAS_ERROR = match_failure(ValueMismatch, mismatch__severity__criterion=Criterion.BIAS)
ERROR_AT_5 = match_failure(ValueMismatch, mismatch__index=(5,))
WRONG_GRADIENT = match_failure(GradientFailure, name="x")


def check_output(kernel, reference, *args):
    return Op(kernel, args, backend="numpy", reference=reference).check_output()


def check_with_error(reference, *args, relative=0.0, absolute=0.0):
    """Check a kernel that computes `reference` exactly, adds these errors, and rounds once."""

    def kernel(*args):
        exact = reference(*(x.astype(float) for x in args))
        return (exact * (1 + relative) + absolute).astype(args[0].dtype)

    return check_output(kernel, reference, *args)


def make_one_hot(index, size):
    return np.arange(size) == index


def make_alternating(size):
    return (-1.0) ** np.arange(size)


def draw_near_one(size, dtype):
    return uniform(size, low=1, high=1.1, dtype=dtype)


def double(x):
    return 2 * x


def make_opaque(function):
    """Hide the operations of `function` from the simulation, as native code does."""
    return lambda *arrays: function(*map(np.asarray, arrays))


def tanh_derivative(x):
    return 1 - np.tanh(x) ** 2


class ThresholdBase(Base):
    def assert_threshold(self, passing, failing, check, expected=ValueMismatch):
        """Assert that `check(passing)` passes, and return the failure of `check(failing)`."""
        self.passes(check, passing)
        return self.assert_fails(expected, check, failing)


class TestPeakScatterBias(ThresholdBase):
    """σ is that of two roundings: the result's own, and the effect of one in the input."""

    def make_error_check(self, pattern, size=1024):
        x = draw_near_one(size, "float16")
        return lambda sigmas: check_with_error(double, x, relative=sigmas * 2 * SIGMA16 * pattern)

    def test_one_element_is_held_to_max_sigmas(self):
        failure = self.assert_threshold(
            7, 14, self.make_error_check(make_one_hot(5, 1024)), PEAK_ERROR
        )
        self.assertEqual((failure.mismatch.mismatch_count, failure.mismatch.index), (1, (5,)))
        self.assertRegex(str(failure), r"(?s)1 of 1024.*worst at \[5\].*limit.*peak")

    def test_scatter_fails_within_element_tolerances(self):
        check = self.make_error_check(uniform(1024, low=-1.7, high=1.7))
        failure = self.assert_threshold(0.8, 2.5, check, SCATTER_ERROR)
        self.assertNotIn(
            "absolute\n", str(failure)
        )  # the limit of one element, which is not exceeded

    def test_bias_of_a_rounded_constant_passes(self):
        x, factor = uniform(4096, dtype="float16"), 1 + 0.99 * U16
        self.assertEqual(np.float16(factor), 1)
        self.passes(check_output, lambda x: x * np.float16(factor), lambda x: x * factor, x)

    def test_bias_of_two_roundings_fails(self):
        x = uniform(4096, dtype="float16")
        for sign in (1, -1):
            failure = self.assert_fails(
                BIAS_ERROR, check_with_error, np.sin, x, relative=sign * 2.2 * U16
            )
            self.assertTrue(0.0009 <= sign * failure.mismatch.severity.value < 0.002)

    def test_cast_has_no_constant_to_round(self):
        def check_cast(gain):
            x = uniform(8192, dtype="float32")
            op = Op(lambda x: (x * gain).astype("float16"), x, backend="numpy")
            op.reference, op.outputs = lambda x: x, {"out": Dense(x.shape, "float16")}
            return op.check_output()

        self.assert_threshold(1, 1 + U16 / 2, check_cast)

    def test_large_fault_in_many_elements_is_a_peak(self):
        self.assert_fails(PEAK_ERROR, self.make_error_check(np.arange(1024) % 8 == 0), 100)


class TestArithmeticBound(ThresholdBase):
    """An element is allowed its own rtol, the typical one's, and two for its sensitivity."""

    def make_error_check(self, dtype, eps):
        x = draw_near_one(256, dtype)
        return lambda ulps: check_with_error(double, x, relative=ulps * eps * make_one_hot(5, 256))

    def test_float32_ulps(self):
        self.assert_threshold(100, 200, self.make_error_check("float32", EPS32), PEAK_ERROR)

    def test_float64_ulps(self):
        self.assert_threshold(12_000, 25_000, self.make_error_check("float64", EPS64), PEAK_ERROR)

    def test_float32_inside_float64_fails(self):
        self.assert_fails(
            ValueMismatch,
            check_output,
            lambda x: np.exp(x.astype("f4")).astype("f8"),
            np.exp,
            uniform(64),
        )

    def test_long_sum_may_lose_more_but_not_a_term(self):
        x = uniform(4, 50_000, low=0.5, high=1, dtype="float32")

        def check_sum(count):
            return check_output(lambda x: x[:, :count].cumsum(-1)[:, -1], lambda x: x.sum(-1), x)

        self.assert_threshold(50_000, 49_990, check_sum)


class TestCancellation(ThresholdBase):
    def make_error_check(self, max_value):
        """One large value among small ones shows the size of the terms that may be subtracted."""
        x = np.append(uniform(255, low=1e-5, high=2e-5), max_value).astype("float32")
        return lambda ulps: check_with_error(
            make_opaque(np.abs), x, absolute=ulps * EPS32 * make_one_hot(5, 256)
        )

    def test_small_result_may_lose_a_few_ulps_of_the_terms(self):
        self.assert_threshold(3.5, 5, self.make_error_check(1))

    def test_huge_value_does_not_set_the_size_of_the_terms(self):
        self.assert_threshold(3.5 * 16, 5 * 16, self.make_error_check(1e9))

    def test_tail_of_gelu_passes(self):
        def gelu(x):
            return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

        self.passes(check_output, gelu, gelu, uniform(512, low=-8, high=1, dtype="float32"))

    def test_zeros_do_not_match_a_result_that_is_small_all_over(self):
        x = uniform(64, dtype="float32")
        self.assert_fails(ValueMismatch, check_output, lambda x: 0 * x, lambda x: 1e-9 * x, x)

    def test_half_precision_may_cancel_where_the_formula_does(self):
        for size in (64, 512, 8192):
            with self.subTest(size):
                self.passes(
                    check_output,
                    tanh_derivative,
                    tanh_derivative,
                    uniform(size, low=-6, high=6, dtype="float16"),
                )

    def test_cancellation_tolerance_is_bounded(self):
        x = uniform(64, low=-6, high=6, dtype="float16")
        self.assert_fails(
            ValueMismatch,
            check_output,
            lambda x: tanh_derivative(x) + 16 * U16 * (x > 5),
            tanh_derivative,
            x,
        )

    def test_stable_formula_gets_no_cancellation_tolerance(self):
        x = uniform(512, low=-6, high=6, dtype="float16")
        self.assert_fails(
            ValueMismatch, check_output, tanh_derivative, lambda x: np.cosh(x) ** -2, x
        )

    def test_long_sum_is_no_cancellation(self):
        def check_sum(accumulator):
            def kernel(x):
                return x.astype(accumulator).cumsum(-1)[:, -1].astype(x.dtype)

            x = uniform(256, 128, low=0, high=1 / 128, dtype="float16")
            return check_output(kernel, lambda x: x.cumsum(-1)[:, -1], x)

        self.assert_threshold("float32", "float16", check_sum)


class TestUpdates(ThresholdBase):
    def make_update_check(self, rate):
        p, g = draw_near_one(256, "float32"), uniform(256, low=1, high=1.1, dtype="float32", seed=1)
        return lambda ulps: check_with_error(
            lambda p, g: p - rate * g, p, g, relative=ulps * EPS32 * make_alternating(256)
        )

    def test_update_tolerance_is_relative_to_update(self):
        self.assert_threshold(0.5, 4, self.make_update_check(1e-3))

    def test_change_above_one_eighth_is_not_an_update(self):
        self.assert_threshold(0.15, 0.08, lambda rate: self.make_update_check(rate)(50))


class TestUnderflow(ThresholdBase):
    def make_flush_check(self, dtype):
        tiny = np.finfo(dtype).tiny
        x = (uniform(256, low=0, high=4) * tiny).astype(dtype)
        return lambda fraction: check_output(lambda x: x * (x >= fraction * tiny), np.abs, x)

    def test_float32_may_flush_subnormals_only(self):
        self.assert_threshold(1, 1.5, self.make_flush_check("float32"))

    def test_float16_may_not_flush_subnormals(self):
        self.assert_threshold(0, 1, self.make_flush_check("float16"))

    def test_float16_subnormals_may_be_two_steps_off(self):
        x = (np.arange(1, 65) * 2.0**-24).astype("float16")
        self.assert_threshold(
            2, 4, lambda steps: check_with_error(np.abs, x, absolute=steps * 2.0**-24)
        )


class TestSensitivity(ThresholdBase):
    def test_mildly_sensitive_formula_needs_few_runs(self):
        calls, x = [], uniform(256, low=4, high=6, dtype="float16")

        def reference(x):
            calls.append(x)
            return np.exp(1.25 * x)

        self.passes(check_output, lambda x: np.exp(1.25 * x), reference, x)
        self.assertIn(len(calls), range(2, 6))

    def test_tolerance_is_proportional_to_sensitivity(self):
        x = uniform(256, low=100, high=110, dtype="float16")

        def check_wave(gain):
            return check_output(lambda x: np.sin(x * 1.25 * gain), lambda x: np.sin(x * 1.25), x)

        self.assert_threshold(1, 1 + 8 * U16, check_wave)

    def test_sensitivity_is_per_element(self):
        x = np.append(uniform(255, low=100, high=110), 0.5).astype("float16")
        self.assert_fails(
            PEAK_ERROR,
            check_with_error,
            lambda x: np.sin(1.25 * x),
            x,
            absolute=0.02 * make_one_hot(255, 256),
        )

    def test_source_of_equal_precision_measures_sensitivity(self):
        op = Op(lambda x: np.sin(x + 0.1 * x), (uniform(48, low=1e3, high=2e3, dtype="float32"),))
        self.passes(op.check_against, lambda x: np.sin(1.1 * x))

    def test_source_noise_does_not_raise_tolerance(self):
        def check_noisy(ulps):
            def noisy(x):
                return x * (1 + ulps * EPS32 * np.sin(1e9 * x))

            return Op(np.abs, (draw_near_one(48, "float32"),)).check_against(noisy)

        self.assert_threshold(100, 600, check_noisy)


class TestDiscontinuities(ThresholdBase):
    def check_floor(self, x, kernel=None, scale=12.7):
        def reference(x):
            return np.floor(x * scale)

        return check_output(kernel or reference, reference, x.astype("float32"))

    def test_rounding_may_cross_a_jump(self):
        x = (np.arange(1, 201) / 12.7).astype("float32")
        self.assertGreater(np.mean(np.floor(x * 12.7) != np.floor(x.astype(float) * 12.7)), 0.1)
        self.passes(self.check_floor, x)

    def test_discontinuity_allows_only_one_jump(self):
        x = np.arange(1, 201) / 12.7
        self.assert_fails(
            ValueMismatch,
            self.check_floor,
            x,
            lambda x: np.floor(x * 12.7) + 2 * make_one_hot(7, 200).astype("f4"),
        )

    def test_discontinuity_is_separated_from_derivative(self):
        def sawtooth(x):
            return x * 12.7 % 1

        x = (np.arange(1, 49) / 2 / 12.7).astype("float32")
        self.passes(check_output, sawtooth, sawtooth, x)

    def test_jump_beyond_rounding_may_not_be_crossed(self):
        x = np.append(uniform(63), 0.9999)
        self.assert_fails(PEAK_ERROR, self.check_floor, x, lambda x: np.floor(x * 1.0002), 1)

    def test_output_exactly_at_discontinuity_must_match(self):
        x = np.append(uniform(63), 1)
        self.passes(self.check_floor, x, None, 1)
        self.assert_fails(PEAK_ERROR, self.check_floor, x, lambda x: np.ceil(x) - 1, 1)

    def test_either_one_sided_derivative_passes(self):
        x = np.append(uniform(63), 0).astype("float32")

        def check_relu(float32_subgradient):
            def backward(x, dy):
                at_zero = float32_subgradient if x.dtype == "float32" else 0
                return dy * np.where(x == 0, at_zero, x > 0).astype(x.dtype)

            return Op(lambda x: np.maximum(x, 0), (x,), backward=backward).check_grad()

        self.assert_threshold(1, 3, check_relu, WRONG_GRADIENT)


class TestIndexError(ThresholdBase):
    def make_error_check(self, pattern):
        x = draw_near_one(len(pattern), "float32")
        return lambda ulps: check_with_error(double, x, relative=ulps * EPS32 * pattern)

    def test_error_may_grow_with_the_index(self):
        self.assert_threshold(
            3.5, 5, self.make_error_check(np.arange(2000) * make_alternating(2000))
        )

    def test_same_error_at_the_low_indices_fails(self):
        self.assert_fails(
            ValueMismatch, self.make_error_check(np.arange(2000)[::-1] * make_alternating(2000)), 1
        )

    def test_growth_is_capped(self):
        self.assert_threshold(
            0.9, 1.2, self.make_error_check(np.arange(8192) * make_alternating(8192))
        )

    def test_index_tolerance_requires_many_elements(self):
        self.assert_threshold(
            30, 10, lambda count: self.make_error_check(np.arange(2000) >= 2000 - count)(1000)
        )


class TestReferenceError(ThresholdBase):
    """The angle is a large constant plus the input, so no perturbation shows its rounding."""

    def make_wave(self, phase):
        return lambda x: 2 + np.sin(x + phase)

    def test_kernel_may_lose_what_the_reference_loses_in_float32(self):
        x, wave = uniform(48, dtype="float32"), self.make_wave(4000)
        self.assert_threshold(
            0, 2e-3, lambda shift: check_output(lambda x: wave(x) + shift, wave, x)
        )

    def test_result_that_rounding_changes_by_a_tenth_is_not_verified(self):
        x, wave = uniform(48, dtype="float32"), lambda x: (x + 1e7) - 1e7
        self.assert_unverified(OutputReason.ILL_CONDITIONED, check_output, wave, wave, x)

    def test_kernel_float32_error_does_not_raise_tolerance(self):
        op = Op(self.make_wave(4000), (uniform(48, dtype="float32"),))
        self.assert_fails(ValueMismatch, op.check_output_stability)


class TestZeroGradients(ThresholdBase):
    def test_half_precision_may_leave_a_rounding_where_the_gradient_cancels(self):
        x = uniform(64, 1, dtype="float16")

        def check_softmax_of_one(units):
            def backward(x, dy):
                return dy - dy * np.exp(x - x) + dy * (units * U16 * (x.dtype == "float16"))

            return Op(lambda x: np.exp(x - x), (x,), backward=backward).check_grad()

        self.assert_threshold(1, 256, check_softmax_of_one, WRONG_GRADIENT)


class TestGrossErrors(Base):
    def count_runs_to_failure(self, error):
        calls = []

        def reference(x):
            calls.append(x)
            return 2 * x

        x, fault = draw_near_one(256, "float32"), (error * make_one_hot(5, 256)).astype("float32")
        self.assert_fails(ERROR_AT_5, check_output, lambda x: 2 * x + fault, reference, x)
        return len(calls)

    def test_error_in_a_smooth_formula_needs_a_bounded_number_of_runs(self):
        self.assertLess(self.count_runs_to_failure(0.01), 24)

    def test_nan_needs_one_extra_run(self):
        self.assertEqual(self.count_runs_to_failure(np.where(make_one_hot(5, 256), np.nan, 0)), 2)

    def test_large_error_within_sensitivity_passes(self):
        def wave(x):
            return np.sin(1.1 * x)

        x = uniform(256, low=3e4, high=4e4, dtype="float32")
        self.assertGreater(np.abs(wave(x) - wave(x.astype(float))).max(), 1e-3)
        self.passes(check_output, wave, wave, x)


class TestNondeterministicElements(Base):
    def make_op_with_unwritten_element(self, memory_values):
        def kernel(x):
            y = 2 * x
            y[5] += next(memory_values)
            return y

        return Op(kernel, (draw_near_one(256, "float32"),), deterministic=False)

    def test_nondeterministic_element_fails(self):
        for size in (1e-4, 1.0):
            with self.subTest(size):
                op = self.make_op_with_unwritten_element(iter(size * uniform(5000)))
                self.assert_fails(ERROR_AT_5, op.check_output_stability)

    def test_accumulating_element_fails(self):
        op = self.make_op_with_unwritten_element(itertools.count(0, 1e-3))
        self.assert_fails(ERROR_AT_5, op.check_output_stability)

    def test_variation_of_rounding_size_passes(self):
        op = self.make_op_with_unwritten_element(iter(EPS32 * uniform(5000)))
        self.passes(op.check_output_stability)


@needs("torch", "ml_dtypes")
class TestRoundedIntermediates(Base):
    """A probability taken from a rounded log-probability is off by several roundings."""

    def make_op(self, stores_logs, factor):
        torch = framework("torch")

        def exact(x):
            return x.log_softmax(-1).exp()

        def probabilities(x):
            logs = x.to(torch.promote_types(x.dtype, torch.float32)).log_softmax(-1)
            y = (logs.to(x.dtype) if stores_logs else logs).exp()
            y[3, y[3].argsort()[-100]] *= factor
            return y.to(x.dtype)

        x = torch.tensor(uniform(32, 512, low=-3, high=3)).bfloat16()
        return Op(probabilities, (x,), backend="torch", reference=exact)

    def test_rounded_intermediates_pass_and_local_fault_fails(self):
        self.passes(self.make_op(True, 1).check_output)
        self.assert_fails(PEAK_ERROR, self.make_op(True, 1.25).check_output)

    def test_float32_intermediates_get_tighter_tolerance(self):
        self.passes(self.make_op(False, 1).check_output)
        self.assert_fails(PEAK_ERROR, self.make_op(False, 1.07).check_output)

    def test_torchs_own_losses_pass(self):
        torch = framework("torch")
        torch.manual_seed(0)
        for dtype in (torch.bfloat16, torch.float16):
            args = 2 * torch.randn(32, 512).to(dtype), torch.randint(512, (32,))
            self.passes(Op(torch.nn.functional.cross_entropy, args).check_grad)

    def test_equal_values_share_their_roundings_but_not_a_wrong_factor(self):
        torch = framework("torch")

        def loss(x, labels, factor=1):
            x = factor * x - (factor - 1) * x.detach()
            return torch.nn.functional.cross_entropy(x, labels)

        op = Op(loss, (torch.zeros(8, 64).half(), torch.arange(8)))
        self.passes(op.check_grad)
        op.function = lambda x, labels: loss(x, labels, 1.01)
        self.assert_fails(WRONG_GRADIENT, op.check_grad)
