"""`check_grad`, on NumPy kernels with injected faults."""

import numpy as np
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import optest
from optest.comparison import PatternKind
from optest.differentiation import InconclusiveCause
from optest.execution.failures.gradient import (
    GradientMismatch,
    GradientReason,
    MissingGradient,
    NonLinearGradient,
    NonRepeatableGradient,
    WrongDerivative,
    WrongGradientMetadata,
    WrongJacobianEntry,
)
from optest.execution.failures.output import (
    BackwardException,
    MutatedGradOutput,
    MutatedInput,
    ValueMismatch,
)
from tests.support import Base, match_failure, numpy_op, uniform

SEEDED = settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
SMOOTH = {
    "sin": (np.sin, np.cos),
    "tanh": (np.tanh, lambda x: 1 / np.cosh(x) ** 2),
    "asinh": (np.arcsinh, lambda x: 1 / np.hypot(x, 1)),
    "cubic": (lambda x: x + x**3 / 8, lambda x: 1 + 3 * x * x / 8),
}
PIECEWISE = {
    "leaky": (lambda x: np.maximum(x, x / 4), lambda x: np.where(x > 0, 1, 0.25).astype(x.dtype)),
    "vee": (lambda x: np.abs(x - 0.3), lambda x: np.sign(x - 0.3)),
    "saw": (lambda x: x - np.floor(x), np.ones_like),
}
STAGES = SMOOTH | PIECEWISE


def compose_stages(names, matrix=None):
    """Return the forward and backward of element-wise stages, and then an optional `matrix`."""

    def forward(x):
        for name in names:
            x = STAGES[name][0](x)
        return x if matrix is None else x @ matrix.astype(x.dtype)

    def backward(x, dy):
        gradient = dy if matrix is None else dy @ matrix.T.astype(dy.dtype)
        for name in names:
            gradient, x = gradient * STAGES[name][1](x), STAGES[name][0](x)
        return gradient

    return forward, backward


def edit_backward(backward, index, change):
    def edited_backward(*args):
        dx = np.array(backward(*args))
        dx[index] = change(dx[index])
        return dx

    return edited_backward


def sin_backward(x, dy):
    return dy * np.cos(x)


def make_sine_op(backward=sin_backward, x=None):
    return numpy_op(np.sin, backward, x=uniform(16, 24) if x is None else x)


def require_float32(function):
    def call_checked(*arrays):
        if arrays[0].dtype != np.float32:
            raise TypeError("float32 only")
        return function(*arrays)

    return call_checked


kernels = st.tuples(
    st.lists(st.sampled_from(sorted(STAGES)), min_size=1, max_size=3),
    st.booleans(),
    st.tuples(st.integers(1, 30), st.integers(1, 30)),
    st.sampled_from(["float64", "float32"]),
    st.integers(0, 10**6),
)


class TestRandomKernels(Base):
    def build_kernel(self, kernel):
        names, has_matrix, shape, dtype, seed = kernel
        matrix = uniform(shape[1], 5, dtype="f", seed=seed + 1) if has_matrix else None
        return *compose_stages(names, matrix), uniform(*shape, dtype=dtype, seed=seed)

    @SEEDED
    @given(kernels)
    def test_correct_kernels_pass(self, kernel):
        forward, backward, x = self.build_kernel(kernel)
        self.assertGreater(
            self.passes(numpy_op(forward, backward, x=x).check_grad).details["share_verified"], 0.99
        )

    @SEEDED
    @given(kernels, st.floats(0, 1, exclude_max=True), st.sampled_from([1.01, 0.0, -1.0, np.nan]))
    def test_injected_fault_is_localized(self, kernel, fraction, factor):
        forward, backward, x = self.build_kernel(kernel)
        index = tuple(map(int, np.unravel_index(int(fraction * x.size), x.shape)))
        assume(abs(compose_stages(kernel[0])[1](x, np.ones_like(x))[index]) > 1e-3)
        suite = numpy_op(forward, edit_backward(backward, index, lambda g: g * factor), x=x)
        self.assert_fails(
            match_failure(WrongJacobianEntry, input_element=f"x{list(index)}"), suite.check_grad
        )


class TestDtypesAndShapes(Base):
    def test_each_dtype(self):
        for dtype in ("float64", "float32", "float16", "bfloat16", "complex64", "complex128"):
            with self.subTest(dtype):
                x = optest.Dense((9, 9), dtype, -1, 1)
                correct = lambda x, dy: dy * np.conj(np.cos(x))  # noqa: E731
                self.passes(make_sine_op(correct, x).check_grad)
                self.assert_fails(
                    WrongDerivative,
                    make_sine_op(edit_backward(correct, (3, 4), lambda g: g * 1.25), x).check_grad,
                )

    def test_missing_conjugate_fails(self):
        self.assert_fails(WrongDerivative, make_sine_op(x=optest.Dense(9, "complex128")).check_grad)

    def test_fault_only_in_low_precision_fails(self):
        for dtype, factor in (("float32", 1.001), ("float16", 1.03)):

            def backward(x, dy, factor=factor):
                return sin_backward(x, dy) * (1 if x.dtype == np.float64 else factor)

            self.assert_fails(
                GradientMismatch, make_sine_op(backward, uniform(50, dtype=dtype)).check_grad
            )

    def test_scalar_and_empty_inputs(self):
        self.passes(make_sine_op(x=uniform()).check_grad)
        self.passes(make_sine_op(x=uniform(0, 3)).check_grad)
        self.assert_fails(WrongDerivative, make_sine_op(lambda x, dy: dy, uniform()).check_grad)
        self.assert_fails(
            WrongGradientMetadata, make_sine_op(lambda x, dy: dy.T, uniform(0, 3)).check_grad
        )

    def test_multiple_inputs_and_outputs_with_integers(self):
        def forward(x, index, w):
            return x[index] * w, np.argsort(w), w**2

        def backward(x, index, w, d_product, d_square, accumulate=True):
            dx = np.zeros_like(x)
            np.add.at(dx, index, d_product * w) if accumulate else dx.put(index, d_product * w)
            return dx, None, d_product * x[index] + 2 * w * d_square

        inputs = {"x": uniform(5), "index": np.array([0, 3, 3, 1]), "w": uniform(4, seed=1)}
        self.passes(numpy_op(forward, backward, **inputs).check_grad)
        overwriting = numpy_op(forward, lambda *args: backward(*args, accumulate=False), **inputs)
        self.assert_fails(
            match_failure(WrongJacobianEntry, input_element="x[3]"), overwriting.check_grad
        )
        self.passes(overwriting.check_grad, ["w"])
        self.refuses("'index' is not a float", overwriting.check_grad, ["index"])

    def test_runs_do_not_grow_with_size(self):
        def count_forward_runs(size):
            calls = []
            numpy_op(
                lambda x: calls.append(0) or np.sin(x), sin_backward, x=uniform(size)
            ).check_grad()
            return len(calls)

        self.assertEqual({count_forward_runs(size) for size in (8, 1000, 200_000)}, {5})

    def test_fault_in_last_block_of_large_input_is_localized(self):
        backward = edit_backward(sin_backward, (2, 9000), lambda g: g * 1.01)
        check = make_sine_op(backward, uniform(3, 9001, dtype="float32")).check_grad
        self.assert_fails(match_failure(WrongJacobianEntry, input_element="x[2, 9000]"), check)

    def test_wrong_formula_fails_despite_special_values(self):
        a, b = uniform(20, 20), uniform(20, 20, seed=1)
        cases = {
            "a factor of 1": (a, np.ones(()), lambda x, w, dy: (dy, np.sum(dy * x))),
            "symmetric": (a, b + b.T, lambda x, w, dy: (dy * w.T, dy * x)),
            "equal inputs": (a, a.copy(), lambda x, w, dy: (dy * x, dy * w)),
            "equal rows": (a, np.tile(b[0], (20, 1)), lambda x, w, dy: (dy * w[0], dy * x)),
        }
        for name, (x, w, backward) in cases.items():
            with self.subTest(name):
                self.assert_fails(
                    WrongDerivative, numpy_op(np.multiply, backward, x=x, w=w).check_grad
                )

    def test_strong_input_does_not_mask_weak_input(self):
        def backward(x, w, dy):
            return dy * 50 * np.cos(50 * x), dy * 1.01e-4

        inputs = {"x": uniform(30), "w": uniform(30, seed=1)}
        suite = numpy_op(lambda x, w: np.sin(50 * x) + 1e-4 * w, backward, **inputs)
        self.assert_fails(match_failure(WrongDerivative, name="w"), suite.check_grad)


class TestEdgeCases(Base):
    def assert_detects_one_percent(self, forward, backward, x):
        self.passes(numpy_op(forward, backward, x=x).check_grad)
        self.assert_fails(
            WrongDerivative, numpy_op(forward, lambda *a: backward(*a) * 1.01, x=x).check_grad
        )

    def test_any_magnitude(self):
        for scale in (1e-30, 1e-12, 1e12, 1e30):
            for dtype in ("float64", "float32"):
                with self.subTest(scale=scale, dtype=dtype):
                    x = (uniform(40, low=1) * scale).astype(dtype)
                    self.assert_detects_one_percent(np.log, lambda x, dy: dy / x, x)
                    self.assert_detects_one_percent(np.sqrt, lambda x, dy: dy / 2 / np.sqrt(x), x)
        self.assert_detects_one_percent(np.exp, lambda x, dy: dy * np.exp(x), uniform(40) * 1e-30)
        self.assert_detects_one_percent(
            np.log, lambda x, dy: dy / x, 10 ** uniform(200, low=-30, high=30)
        )
        self.assert_detects_one_percent(np.sin, sin_backward, uniform(40) * 1e6)

    def test_inputs_of_different_magnitude(self):
        inputs = {"x": uniform(9), "b": uniform(9, seed=1) * 1e-20}
        self.passes(numpy_op(np.add, lambda x, b, dy: (dy, dy), **inputs).check_grad)
        self.assert_fails(
            match_failure(WrongDerivative, name="b"),
            numpy_op(np.add, lambda x, b, dy: (dy, 0 * dy), **inputs).check_grad,
        )

    def test_domain_edges_and_non_finite_inputs(self):
        self.assert_detects_one_percent(
            np.sqrt, lambda x, dy: dy / 2 / np.sqrt(x), np.array([0, 1, 2, -1.0])
        )
        self.assert_detects_one_percent(
            np.arccos, lambda x, dy: -dy / np.sqrt(1 - x * x), np.array([1, -1, 0.3])
        )
        self.assert_detects_one_percent(
            np.exp, lambda x, dy: dy * np.exp(x), np.array([-np.inf, 0.5, np.nan, 1])
        )

    def test_any_subgradient_passes(self):
        def make_relu(at_zero):
            backward = lambda x, dy: dy * np.where(x == 0, at_zero, x > 0)  # noqa: E731
            return numpy_op(lambda x: np.maximum(x, 0), backward, x=np.array([-1, 0, 2.0]))

        for subgradient in (0, 0.5, 1):
            self.passes(make_relu(subgradient).check_grad)
        failure = self.assert_fails(WrongJacobianEntry, make_relu(2).check_grad)
        np.testing.assert_allclose(
            [failure.analytic, failure.numeric, failure.one_sided_gap], [2, 0.5, 1]
        )
        self.assertIn("one-sided derivatives", str(failure))

    def test_ties(self):
        def split_gradient(x, y, dy, each):
            return tuple(dy * np.where(x == y, each, a > b) for a, b in ((x, y), (y, x)))

        inputs = {"x": np.array([1, 2, 3.0]), "y": np.array([1, 5, 3.0])}
        self.passes(numpy_op(np.maximum, lambda *a: split_gradient(*a, 0.5), **inputs).check_grad)
        self.assert_fails(
            lambda failure: getattr(failure, "tie_count", 1) > 1,
            numpy_op(np.maximum, lambda *a: split_gradient(*a, 1), **inputs).check_grad,
        )

    def test_step_function_has_zero_gradient(self):
        for x in (uniform(50), uniform(50) * 300, uniform(50) + 1e4):
            self.passes(numpy_op(np.floor, lambda x, dy: 0 * dy, x=x).check_grad)
        self.assert_fails(
            WrongDerivative, numpy_op(np.floor, lambda x, dy: dy, x=uniform(50)).check_grad
        )

    def test_float32_inside_float64(self):
        third = float(np.float32(1 / 3))
        self.passes(numpy_op(lambda x: x / 3, lambda x, dy: dy * third, x=uniform(99)).check_grad)
        self.assert_detects_one_percent(
            lambda x: np.sin(x.astype("f")).astype("d"), sin_backward, uniform(99)
        )

    def test_no_float64_kernel(self):
        x, wrong = (
            uniform(20, 20, dtype="f"),
            edit_backward(sin_backward, (2, 2), lambda g: g * 1.05),
        )
        for reference, source in ((None, "the float32 kernel"), (np.sin, "the reference")):
            suite = numpy_op(require_float32(np.sin), sin_backward, reference, x=x)
            details = self.passes(suite.check_grad).details
            self.assertEqual(details["numeric"], source)
            self.assertLess(details["resolution"], 0.01)
            suite.backward = wrong
            self.assert_fails(
                match_failure(WrongJacobianEntry, input_element="x[2, 2]"), suite.check_grad
            )

    def test_inconclusive_check_is_unverified(self):
        rng, x = np.random.default_rng(0), uniform(30)
        check = numpy_op(lambda x: x * np.nan, lambda x, dy: dy, x=x).check_grad
        self.assert_unverified(GradientReason.NO_FINITE_OUTPUT, check)
        for forward, cause in (
            (lambda x: x + rng.random(30), InconclusiveCause.NOT_SMOOTH),
            (lambda x: x + 1e25, InconclusiveCause.LOW_DIRECTIONAL_RESOLUTION),
        ):
            check = numpy_op(forward, lambda x, dy: dy, x=x).check_grad
            failure = self.assert_unverified(GradientReason.INCONCLUSIVE, check)
            self.assertEqual((failure.values["cause"], failure.values["names"]), (cause, ("x",)))


class TestBackwardContract(Base):
    def test_each_violation_fails(self):
        rng = np.random.default_rng(0)

        def make_overwriting(which):
            def backward(*arrays):
                dx = sin_backward(*arrays)
                arrays[which].fill(0)
                return dx

            return backward

        for index, (backward, expected) in enumerate(
            [
                (lambda x, dy: None, match_failure(MissingGradient, name="x")),
                (
                    lambda x, dy: sin_backward(x, dy).ravel(),
                    match_failure(WrongGradientMetadata, shape=(384,)),
                ),
                (
                    lambda x, dy: sin_backward(x, dy).astype("f"),
                    match_failure(WrongGradientMetadata, dtype="float32"),
                ),
                (make_overwriting(0), match_failure(MutatedInput, name="x", is_backward=True)),
                (make_overwriting(1), match_failure(MutatedGradOutput, name="out")),
                (
                    lambda x, dy: sin_backward(x, dy) + rng.normal(0, 0.01, x.shape),
                    NonRepeatableGradient,
                ),
                (lambda x, dy: sin_backward(x, dy.clip(-1e4, 1e4)), NonLinearGradient),
                (lambda x, dy: sin_backward(x, dy * (abs(dy) > 1e-7)), NonLinearGradient),
                (lambda x, dy: sin_backward(x, abs(dy)), NonLinearGradient),
                (
                    lambda x, dy: 1 / 0,
                    match_failure(BackwardException, error_type="ZeroDivisionError"),
                ),
            ]
        ):
            with self.subTest(index):
                self.assert_fails(expected, make_sine_op(backward).check_grad)

    def test_patterns(self):
        for index, change, kind, values in [
            (np.s_[:], lambda g: g * 2, PatternKind.FACTOR, [2]),
            (np.s_[:], np.negative, PatternKind.FACTOR, [-1]),
            (np.s_[:], np.zeros_like, PatternKind.ZERO_GRADIENT, []),
            (np.s_[3, 3], np.negative, PatternKind.ELEMENT, []),
            (np.s_[5], np.negative, PatternKind.ROW, [5]),
            (np.s_[-1, -3:], np.zeros_like, PatternKind.WITHIN_TAIL, [12]),
        ]:
            check = make_sine_op(edit_backward(sin_backward, index, change)).check_grad
            failure = self.assert_fails(
                match_failure(WrongJacobianEntry, pattern__kind=kind), check
            )
            np.testing.assert_allclose(failure.pattern.values, values, 1e-6)

    def test_messages_name_the_entry_the_pattern_and_the_option(self):
        flipped = self.assert_fails(
            WrongJacobianEntry, make_sine_op(lambda *a: -sin_backward(*a)).check_grad
        )
        self.assertRegex(
            str(flipped),
            r"the gradient of 'x' on cpu/eager is wrong \(the sign is flipped\)\n"
            r"  worst at d out\[.*\] / d x\[.*\]:\n  analytic .*, from the float64 kernel",
        )
        missing = self.assert_fails(MissingGradient, make_sine_op(lambda x, dy: None).check_grad)
        self.assertIn("pass no_grad_set={'x'}", str(missing))


class TestOptions(Base):
    def test_max_relative_error_replaces_default_tolerance(self):
        suite = make_sine_op(lambda x, dy: sin_backward(x, dy) * 1.003)
        self.passes(suite.check_grad, max_relative_error=0.005)
        self.assert_fails(WrongDerivative, suite.check_grad, max_relative_error=0.002)
        slightly_wrong = make_sine_op(lambda x, dy: sin_backward(x, dy) * (1 + 1e-7))
        self.passes(slightly_wrong.check_grad)
        self.assert_fails(WrongDerivative, slightly_wrong.check_grad, max_relative_error=1e-8)

    def test_numeric_grad_delta_sets_the_step(self):
        inputs_seen = []
        suite = numpy_op(
            lambda x: inputs_seen.append(x[0]) or 2 * x, lambda x, dy: 2 * dy, x=np.ones(1)
        )
        self.passes(suite.check_grad, numeric_grad_delta=0.25)
        self.assertGreater(np.ptp(inputs_seen), 0.49)

    def test_user_defined_gradients(self):
        x, dy = uniform(4, 3), uniform(4, 3, seed=1)
        check = make_sine_op(x=x).check_grad
        self.passes(check, user_defined_grads=[np.cos(x) / 12])
        self.passes(check, user_defined_grads={"x": dy * np.cos(x)}, user_defined_grad_outputs=dy)
        self.passes(check, user_defined_grad_outputs=[dy])
        self.assert_fails(
            match_failure(ValueMismatch, against="user_defined_grads"),
            check,
            user_defined_grads=[np.cos(x)],
        )
        self.refuses("has shape", check, user_defined_grads=[x.T])

    def test_no_grad_set(self):
        suite = numpy_op(np.multiply, lambda x, y, dy: (dy * y, None), x=uniform(4), y=uniform(4))
        self.assert_fails(match_failure(MissingGradient, name="y"), suite.check_grad)
        self.passes(suite.check_grad, no_grad_set={"y"})
        self.refuses("no float input", suite.check_grad, no_grad_set={"x", "y"})

    def test_structure(self):
        def backward(a, dy):
            vectors = np.linalg.eigh(a)[1]
            return vectors * dy @ vectors.T

        x, symmetric = uniform(5, 5) + uniform(5, 5).T, {"x": "symmetric"}
        suite = numpy_op(np.linalg.eigvalsh, backward, x=x)
        self.assert_fails(WrongDerivative, suite.check_grad)
        self.passes(suite.check_grad, structure=symmetric)
        suite.backward = lambda a, dy: backward(a, dy[::-1])
        self.assert_fails(WrongDerivative, suite.check_grad, structure=symmetric)

    def test_numeric_gradient(self):
        x, w = uniform(3, 4, dtype="f"), uniform(4, seed=1)
        np.testing.assert_allclose(optest.numeric_gradient(np.sin, x), np.cos(x.astype("d")), 1e-7)
        gradients = optest.numeric_gradient(np.multiply, np.arange(4), w, output_grads=w)
        self.assertIsNone(gradients[0])
        np.testing.assert_allclose(gradients[1], np.arange(4) * w, 1e-7, 1e-9)
        self.refuses("past the limit", optest.numeric_gradient, np.sin, np.zeros(10**6))
