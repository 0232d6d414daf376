import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from optest import Buffer, CheckFailure, Dense
from optest.arrays.equality import is_all_close
from optest.comparison.mismatch import find_mismatch
from optest.comparison.statistics import compute_max_errors
from optest.comparison.summary import PatternKind
from optest.execution.failures.output import (
    BufferMismatch,
    MetadataMismatch,
    MutatedInput,
    OutputReason,
    ShapeMismatch,
    ValueMismatch,
)
from tests.backends.matchers import match_pattern, match_value
from tests.support import Base, declare, match_failure, numpy_op, uniform


def make_constant_op(actual, expected):
    return declare(
        backend="numpy", python_api=lambda x: actual, inputs={"x": np.ones(1, actual.dtype)},
        outputs={"y": expected},
    )  # fmt: skip


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.8 * x + 0.036 * x**3))


def sum_sequentially(x):
    return np.cumsum(x)[-1]


class TestRightKernelsPass(Base):
    def test_with_default_tolerances(self):
        def normalise(x):
            return (x - x.mean()) / x.std()

        for name, function, x in [
            ("cancellation", gelu, uniform(5000, low=-12, high=12)),
            ("signed products", lambda x: x @ x.T, uniform(40, 2000)),
            ("a sequential sum", sum_sequentially, uniform(200_000, low=0)),
            ("a signed scan", np.cumsum, uniform(200_000)),
            ("an offset", normalise, uniform(500) + 1000),
            ("a wide range", np.exp, uniform(500, low=-80, high=80)),
            ("a mask", softmax, np.where(uniform(8, 64) > -1, -1e9, uniform(8, 64, seed=1))),
            ("no axes", np.sin, uniform()),
            ("no elements", np.sin, uniform(0, 3)),
        ]:
            with self.subTest(name):
                self.passes(numpy_op(function, reference=function, x=x.astype("f")).check_output)

    def test_in_every_dtype(self):
        for dtype in ("float16", "bfloat16", "float64", "complex64", "complex128", "int32"):
            with self.subTest(dtype):
                suite = numpy_op(lambda x: x * x + x, x=Dense((30, 30), dtype))
                suite.reference = suite.python_api
                self.passes(suite.check_output)
                suite.python_api = lambda x: x * x + x[::-1]
                self.assert_fails(match_value(), suite.check_output)


class TestWrongKernelsFail(Base):
    def test_zeros_never_match_a_wide_softmax(self):
        for dtype in ("float32", "float16"):
            suite = numpy_op(np.zeros_like, reference=softmax, x=uniform(1, 393_216, dtype=dtype))
            self.assert_fails(match_pattern(PatternKind.ZERO), suite.check_output)

    def test_a_mask_does_not_hide_the_other_elements(self):
        mask = np.where(uniform(50, 50, seed=1) > -1, -1e9, 0).astype("f")
        suite = numpy_op(
            lambda x, m: x * 1.001 + m, reference=np.add, x=uniform(50, 50, dtype="f"), m=mask
        )
        self.assert_fails(match_value(), suite.check_output)

    def test_kernel_noise_does_not_widen_tolerance(self):
        x, rng = uniform(100, dtype="f"), np.random.default_rng(0)
        suite = numpy_op(lambda x: x + rng.normal(0, 1e-3, 100).astype("f"), x=x)
        suite.outputs = {"y": x}
        self.assert_fails(match_value(), suite.check_output)

    def test_float32_arithmetic_in_a_float64_kernel(self):
        suite = numpy_op(
            lambda x: np.exp(x.astype("f")).astype("d"), reference=np.exp, x=uniform(50)
        )
        self.assert_fails(match_value(), suite.check_output)

    def test_discontinuity_does_not_widen_tolerance(self):
        suite = numpy_op(lambda x: np.ceil(x) - 1, reference=np.floor, x=np.array([2, 2.5], "f"))
        self.assert_fails(match_value(mismatch__index=(0,)), suite.check_output)

    def test_shape_and_dtype(self):
        self.assert_fails(
            match_failure(ShapeMismatch, actual=(3,), expected=(1, 3)),
            make_constant_op(np.ones(3), np.ones((1, 3))).check_output,
        )
        self.assert_fails(
            match_failure(MetadataMismatch, actual="float64", expected="float32"),
            make_constant_op(np.ones(3), np.ones(3, "f")).check_output,
        )
        self.assert_fails(
            ShapeMismatch, numpy_op(np.sum, reference=np.sin, x=np.zeros(3)).check_output
        )

    def test_integers_are_exact(self):
        big = np.array([2**62, 2**62 + 1])
        self.assert_fails(
            match_value(mismatch__tolerance=0), make_constant_op(big, big[::-1]).check_output
        )
        self.passes(make_constant_op(big, big[::-1]).check_output, atol=1)
        self.assert_fails(
            match_value(mismatch__tolerance=1), make_constant_op(big, big + 2).check_output, atol=1
        )
        truncating = numpy_op(lambda x: x // 2, reference=lambda x: x / 2, x=np.arange(4))
        self.assert_fails(match_value(mismatch__mismatch_count=2), truncating.check_output)

    def test_a_changed_input(self):
        suite = numpy_op(lambda x: np.negative(x, out=x), reference=np.negative, x=uniform(5))
        self.assert_fails(match_failure(MutatedInput, name="x"), suite.check_output)
        suite.inplace = ["x"]
        self.passes(suite.check_output)


class TestNonFinite(Base):
    def test_nothing_finite_is_no_pass(self):
        suite = make_constant_op(np.full(3, np.inf), np.full(3, np.inf))
        self.assert_unverified(OutputReason.NO_FINITE_VALUE, suite.check_output)
        self.passes(suite.check_output, equal_nan=True)

    def test_nan_matches_only_on_request(self):
        suite = make_constant_op(np.array([1, np.nan, np.inf]), np.array([1, np.nan, np.inf]))
        self.assert_fails(match_value(mismatch__index=(1,)), suite.check_output)
        self.passes(suite.check_output, equal_nan=True)

    def test_infinity_matches_only_itself(self):
        for actual in (1e308, -np.inf, np.nan):
            suite = make_constant_op(np.array([1, actual]), np.array([1, np.inf]))
            self.assert_fails(
                match_value(mismatch__index=(1,)), suite.check_output, rtol=0.5, equal_nan=True
            )


class TestUserTolerances(Base):
    def test_are_used_as_given_and_the_other_keeps_its_default(self):
        expected = np.array([0, 100], "f")
        self.passes(
            make_constant_op(expected + np.float32(0.01), expected).check_output, atol=0.011
        )
        suite = make_constant_op(expected + np.float32(0.01), expected)
        failure = self.assert_fails(ValueMismatch, suite.check_output, atol=0.009)
        self.assertAlmostEqual(failure.mismatch.tolerance, 0.009, places=3)
        one_ulp = make_constant_op(np.nextafter(expected[1:], np.float32(200)), expected[1:])
        self.passes(one_ulp.check_output, atol=0)
        self.assert_fails(match_value(mismatch__tolerance=0), one_ulp.check_output, atol=0, rtol=0)


class TestMessages(Base):
    def test_message_has_counts_values_and_errors(self):
        expected = uniform(4, 5, low=1, dtype="f")
        actual = expected.copy()
        actual[2, 3] = 9
        with self.assertRaises(CheckFailure) as caught:
            make_constant_op(actual, expected).check_output()
        message = str(caught.exception)
        for part in (
            "output 'y' on cpu/eager",
            "1 of 20",
            "[2, 3]: got 9.0",
            "absolute",
            "relative",
            "ULP",
            "limit",
            "rerun: ",
        ):
            self.assertIn(part, message)

    def test_name_the_pattern(self):
        expected = uniform(16, 16, low=1)
        for where, change, pattern in [
            (np.s_[:], lambda y: y * 2, "a constant factor of 2"),
            (np.s_[:], np.negative, "the sign is flipped"),
            (np.s_[:], lambda y: y + 3, "a constant offset of 3"),
            (np.s_[5], np.sqrt, "all in row 5"),
            (np.s_[:, 7], np.sqrt, "all in column 7"),
            (np.s_[-1, -3:], np.sqrt, r"the tail \(the last 3\)"),
        ]:
            actual = expected.copy()
            actual[where] = change(actual[where])
            failure = self.assert_fails(
                ValueMismatch, make_constant_op(actual, expected).check_output
            )
            self.assertRegex(str(failure), pattern)

    def test_what_was_not_checked_is_printed(self):
        suite = numpy_op(lambda x: (x, x), reference=lambda x: x, x=uniform(3))
        self.assert_skipped(
            OutputReason.NO_EXPECTED_VALUE, self.passes(suite.check_output), name="out1"
        )
        self.assertIn("not checked: the values of 'out1'", self.printed.getvalue())


class TestBuffers(Base):
    def make_suite(self, mode, kernel):
        suite = numpy_op(kernel, reference=np.square, x=Dense(20))
        suite.outputs = {"out": Buffer(20, mode=mode)}
        return suite

    def test_each_kind_passes_its_own_kernel_and_fails_the_other(self):
        def assign(x, out):
            out[:] = x * x

        def add(x, out):
            out += x * x

        for check in ("check_output", "check_output_stability"):
            self.passes(getattr(self.make_suite("assign", assign), check))
            self.passes(getattr(self.make_suite("add", add), check))
            self.assert_fails(
                match_failure(BufferMismatch, mode="assign"),
                getattr(self.make_suite("assign", add), check),
            )
            self.assert_fails(
                match_failure(BufferMismatch, mode="add"),
                getattr(self.make_suite("add", assign), check),
            )

    def test_multiplying_the_prefill_by_zero_still_reads_it(self):
        def scaled(x, out):
            out[:] = x * x + 0 * out

        self.assert_fails(
            match_pattern(PatternKind.NAN), self.make_suite("assign", scaled).check_output
        )


class TestBlockedComparison(Base):
    @settings(
        max_examples=60,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(
        st.integers(1, 70_000),
        st.floats(0, 1, exclude_max=True),
        st.sampled_from([0.0, 5e-4, 2e-3, np.nan, np.inf]),
        st.booleans(),
    )
    def test_agrees_with_numpy(self, size, where, error, strided):
        expected = uniform(size, 2, low=1)[:, 0] if strided else uniform(size, low=1)
        actual, index = expected.copy(), int(where * size)
        actual[index] *= 1 + error
        close = np.allclose(actual, expected, 1e-3, 0)
        self.assertEqual(is_all_close(actual, expected, 1e-3), close)
        mismatch = find_mismatch(actual, expected, 1e-3, 0.0)
        self.assertEqual(mismatch and mismatch.worst_index, None if close else (index,))

    def test_the_limit_is_sharp_and_no_special_value_passes(self):
        for size in (3, 100_000):
            ones = np.ones(size, "float32")
            self.assertTrue(is_all_close(ones + 8 * 2.0**-23, ones, 8 * 2.0**-23))
            self.assertFalse(is_all_close(ones + 9 * 2.0**-23, ones, 8 * 2.0**-23))
            self.assertTrue(is_all_close(ones * 0, ones * 0, 1e-5))
            for value in (np.nan, np.inf):
                self.assertFalse(is_all_close(ones * value, ones * value, 1e-5))
                self.assertFalse(is_all_close(ones, ones * value, 2.0))

    def test_statistics(self):
        expected = uniform(100_000, low=1, high=1.9, dtype="f")
        actual = expected.copy()
        actual[77_777] += np.float32(5 * 2.0**-23)
        errors = compute_max_errors(actual, expected)
        self.assertEqual((errors.absolute, errors.ulp), (5 * 2.0**-23, 5))
        self.assertAlmostEqual(errors.relative * expected[77_777] / errors.absolute, 1, places=5)
