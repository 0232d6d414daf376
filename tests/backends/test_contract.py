"""One contract, for every back end and mode."""

import unittest

import numpy as np

from optest import Dense, Sparse
from optest.comparison.summary import PatternKind
from optest.execution.failures.output import (
    AgainstReason,
    GradientVerdict,
    Implementation,
    ImplementationGradientMismatch,
    ImplementationMismatch,
    MetadataMismatch,
    MutatedInput,
)
from tests.backends.matchers import match_gradient, match_pattern, match_value
from tests.support import Base, declare, framework, match_failure, needs, python, tampered, uniform


def polynomial(x, y):
    return x * x * y + x


def polynomial_backward(x, y, dy):
    return dy * np.conj(2 * x * y + 1), (dy * np.conj(x * x)).sum(0)


def edit_at(index, change):
    def edit(g):
        g = g.copy()
        g.flat[index] = change(g.flat[index])
        return g

    return edit


FAULTS = {
    "all 0.1% high": lambda g: g * 1.001,
    "one element 1% high": edit_at(7, lambda value: value * 1.01),
    "last element unwritten": edit_at(-1, lambda value: 0),
    "two elements swapped": lambda g: edit_at([5, 6], lambda pair: pair[::-1])(g),
    "one NaN": edit_at(3, lambda value: np.nan),
    "all zero": np.zeros_like,
    "read in reverse": lambda g: g[::-1, ::-1],
    "first element everywhere": lambda g: np.full_like(g, g.flat[0]),
}


class Contract:
    def make_suite(self, function=polynomial, dtype="float32", **changes):
        inputs = {"x": Dense((6, 8), dtype, -2, 2), "y": Dense(8, dtype, -2, 2)}
        sound = {"inputs": inputs, "reference": polynomial, "backward": polynomial_backward}
        return declare(backend=self.backend, python_api=function, **sound | changes)

    def with_gradient_fault(self, edit, dtype):
        identity = tampered(self.backend, edit)
        return self.make_suite(lambda x, y: polynomial(identity(x), y), dtype, modes=["eager"])

    def test_a_right_kernel_passes_every_check(self):
        for dtype in ("float64", "float32", "complex64"):
            suite = self.make_suite(dtype=dtype)
            for check in (suite.check_output, suite.check_grad, suite.check_output_stability):
                self.passes(check)
            self.passes(suite.check_against, polynomial, backend="numpy")

    def test_integers_keep_their_width(self):
        big = {"x": np.array([[2**20]]), "y": np.array([2**20])}
        self.passes(self.make_suite(inputs=big).check_output)

    def test_a_wrong_output_fails(self):
        suite = self.make_suite(lambda x, y: polynomial(x, y) * 1.001)
        self.assert_fails(match_pattern(PatternKind.FACTOR), suite.check_output)
        self.assert_fails(
            match_value("the other"), suite.check_against, polynomial, backend="numpy"
        )

    def test_wrong_gradients_fail(self):
        for dtype in ("float64", "float32"):
            self.passes(self.with_gradient_fault(np.copy, dtype).check_grad)
            for name, edit in FAULTS.items():
                with self.subTest(name, dtype=dtype):
                    self.assert_fails(
                        match_gradient(), self.with_gradient_fault(edit, dtype).check_grad
                    )

    def test_several_outputs_and_list_inputs(self):
        a, b = uniform(3), uniform(3, seed=1)
        suite = self.make_suite(
            lambda pair: (pair[0] + pair[1], pair[0] * pair[1]),
            inputs={"pair": [("a", a), ("b", b)]},
            outputs={"sum": a + b, "product": a * b},
            reference=None,
        )
        self.passes(suite.check_output)
        suite.outputs = {"sum": a + b, "product": a / b}
        self.assert_fails(match_value(name="product"), suite.check_output)

    def test_repeat(self):
        suite = self.make_suite(lambda x: 2 * x + 3, inputs={"x": np.full(2, 5.0)}, repeat=10)
        suite.reference, suite.backward, suite.outputs = None, None, {"y": np.full(2, 8189.0)}
        self.passes(suite.check_output)

    def test_timers(self):
        suite = self.make_suite()
        for measurements in (suite.timeit_output(iters=3), suite.timeit_grad(iters=3)):
            self.assertEqual([(m.place, len(m.samples)) for m in measurements[:1]], [("cpu", 3)])
        comparison = suite.timeit_against(polynomial, "numpy", iters=3)[0]
        self.assertEqual(len(comparison.other.samples), 3)


class Mutable(Contract):
    """For back ends whose tensors an operator can write to."""

    def test_a_changed_input_of_any_size(self):
        def mutate_input(x):
            y = x + 1
            x[-1] = 7
            return y

        for size in (5, 300_001):
            inputs = {"x": Dense(size)}
            suite = self.make_suite(
                mutate_input, inputs=inputs, reference=lambda x: x + 1, modes="eager"
            )
            self.assert_fails(
                match_failure(MutatedInput, name="x", mismatch__index=(size - 1,)),
                suite.check_output,
            )

    def test_a_kernel_that_adds_onto_its_last_output(self):
        kept = []

        def accumulate_into_output(x):
            kept[:] = kept or [x * 0]
            kept[0][:] = kept[0] + x
            return kept[0]

        suite = self.make_suite(
            accumulate_into_output, inputs={"x": Dense(300_000, "float64")}, modes="eager"
        )
        suite.reference = None
        self.assert_fails(match_value("repeat"), suite.check_output_stability)


class Autodiff(Contract):
    def test_second_derivatives(self):
        self.passes(self.make_suite(dtype="float64").check_grad, order=2)
        # Its backward goes through NumPy, so it is right once and cannot be differentiated again.
        identity = tampered(self.backend, np.copy)
        suite = self.make_suite(
            lambda x, y: identity(x * x) * y, "float64", modes=["eager"], reference=None
        )
        self.passes(suite.check_grad)
        with self.assertRaises(AssertionError if self.backend != "jax" else Exception):
            suite.check_grad(order=2)

    def test_edge_cases(self):
        self.passes(self.make_suite().check_edge_cases, only=["zeros", "views", "nan"])

    def test_a_wrong_gradient_is_distinguished_from_a_right_one(self):
        suite = self.with_gradient_fault(FAULTS["all 0.1% high"], "float32")
        self.assert_fails(
            match_failure(
                ImplementationGradientMismatch,
                operator_verdict=GradientVerdict.WRONG,
                other_verdict=GradientVerdict.RIGHT,
            ),
            suite.check_against,
            polynomial,
        )

    def test_the_other_cannot_excuse_its_own_gradient(self):
        rng = np.random.default_rng(0)
        for edit in (FAULTS["one NaN"], edit_at(3, lambda _: rng.uniform(-9, 9))):
            identity = tampered(self.backend, edit)
            failure = self.assert_fails(
                match_failure(
                    ImplementationGradientMismatch, operator_verdict=GradientVerdict.RIGHT
                ),
                self.make_suite(modes=["eager"]).check_against,
                lambda x, y, identity=identity: polynomial(identity(x), y),
            )
            self.assertIsNot(failure.other_verdict, GradientVerdict.RIGHT)

    def test_gradients_that_are_all_nan_agree_on_nothing(self):
        identity = tampered(self.backend, lambda g: g * np.nan)
        suite = self.make_suite(identity, inputs={"x": Dense(4)}, modes=["eager"])
        self.assert_unverified(AgainstReason.NO_FINITE_GRADIENT, suite.check_against, identity)

    def test_no_two_blocks_of_a_large_output_gradient_are_alike(self):
        inputs = {"x": Dense((16, 1 << 14), low=1, high=1.001), "y": Dense(1 << 14, low=1, high=2)}
        identity = tampered(self.backend, lambda g: np.roll(g, 4, axis=0))
        suite = self.make_suite(lambda x, y: identity(x) * y, inputs=inputs, modes=["eager"])
        self.assert_fails(
            match_failure(ImplementationGradientMismatch, name="x"),
            suite.check_against,
            lambda x, y: x * y,
        )


class TestNumpy(Mutable, Base):
    backend = "numpy"

    def with_gradient_fault(self, edit, dtype):
        def backward(*arrays):
            dx, dy = polynomial_backward(*arrays)
            return edit(dx), dy

        return self.make_suite(dtype=dtype, backward=backward)


@needs("paddle")
class TestPaddle(Autodiff, Mutable, Base):
    backend = "paddle"


@needs("torch")
class TestTorch(Autodiff, Mutable, Base):
    backend = "torch"

    def test_half_precision(self):
        nn = framework("torch").nn.functional
        for dtype in ("float16", "bfloat16"):
            for function in (nn.gelu, nn.softplus, lambda x: x.softmax(1), lambda x: x @ x.T):
                inputs = {"x": Dense((16, 32), dtype, -4, 4)}
                suite = declare(backend="torch", python_api=function, inputs=inputs)
                self.passes(suite.check_output_stability, gradients=True)

    def test_sparse_inputs_outputs_and_gradients(self):
        for format in ("coo", "csr", "csc"):
            inputs = {"x": Sparse((6, 7), nnz=12, format=format)}
            suite = self.make_suite(lambda x: x.to_dense().sin(), inputs=inputs, reference=np.sin)
            self.passes(suite.check_output)
            if format != "csc":  # torch cannot differentiate those
                self.passes(suite.check_grad)
            suite.python_api, suite.outputs = (
                lambda x: x.sin(),
                {"y": Sparse((6, 7), format=format)},
            )
            self.passes(suite.check_output)
            suite.python_api = lambda x: x.sin().to_dense()
            self.assert_fails(
                match_failure(MetadataMismatch, actual="dense", expected=format), suite.check_output
            )

    def test_tf32_is_off_during_a_check_and_restored(self):
        torch, seen = framework("torch"), set()

        def record_precision(x, y):
            seen.add((torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32))
            return polynomial(x, y)

        self.addCleanup(torch.set_float32_matmul_precision, "highest")
        torch.set_float32_matmul_precision("high")
        self.passes(self.make_suite(record_precision).check_output)
        self.assertEqual(seen, {("highest", False)})
        self.passes(self.make_suite(record_precision, allow_tf32=True).check_output)
        self.assertIn(("high", True), seen)
        self.assertEqual(torch.get_float32_matmul_precision(), "high")

    def test_a_dtype_with_no_kernel_skips(self):
        suite = self.make_suite(lambda x, y: x.softmax(1), "int32")
        self.assertRaisesRegex(unittest.SkipTest, "not implemented", suite.check_output)

    def test_random_operators_are_reseeded_and_the_generator_restored(self):
        torch = framework("torch")
        before = torch.get_rng_state()
        suite = self.make_suite(lambda x, y: torch.nn.functional.dropout(x) * y, reference=None)
        self.passes(suite.check_grad)
        self.passes(suite.check_output_stability)
        self.assertTrue(torch.equal(before, torch.get_rng_state()))


@needs("jax")
class TestJax(Autodiff, Base):
    backend = "jax"


class Compiled:
    def test_compiled_mode_runs_compiled(self):
        inputs = {"x": Dense((4, 4), "float64"), "y": Dense(4, "float64")}
        suite = declare(
            backend=self.backend, modes=["compiled"], inputs=inputs, reference=polynomial
        )
        suite.python_api = polynomial
        self.assertEqual(self.passes(suite.check_output).routes[0], ("cpu", "compiled"))
        if self.backend == "paddle" and framework("paddle").__version__.startswith("2."):
            self.cannot_verify("compiled backward", suite.check_grad)
        else:
            self.passes(suite.check_grad, each_alone=False)
            self.assertEqual(suite.timeit_grad(iters=2)[0].mode, "compiled")
        suite.python_api = self.make_miscompiled_function()
        self.assert_fails(match_value(route__mode="compiled"), suite.check_output)
        suite.modes = ["eager"]
        self.passes(suite.check_output)


@needs("paddle")
class TestPaddleCompiled(Compiled, Base):
    backend = "paddle"

    def make_miscompiled_function(self):
        paddle = framework("paddle")

        def function(x, y):
            return polynomial(x, y) + float(not paddle.in_dynamic_mode())

        return function


@needs("torch")
class TestTorchCompiled(Compiled, Base):
    backend = "torch"

    def make_miscompiled_function(self):
        torch = framework("torch")
        return lambda x, y: polynomial(x, y) + torch.compiler.is_compiling()


@needs("jax")
class TestJaxCompiled(Compiled, Base):
    backend = "jax"

    def make_miscompiled_function(self):
        jax = framework("jax")
        return lambda x, y: polynomial(x, y) + isinstance(x, jax.core.Tracer)


class TestAcrossFrameworks(Base):
    @needs("torch", "jax", "paddle")
    def test_conventions_are_converted(self):
        for dtype in ("complex128", "float32", "int32"):
            inputs = {"x": Dense((3, 4), dtype), "y": Dense(4, dtype)}
            for this, other in (("paddle", "jax"), ("jax", "torch"), ("torch", "paddle")):
                suite = declare(
                    backend=this, python_api=lambda x, y: polynomial(x, y).sum(), inputs=inputs
                )
                self.passes(suite.check_against, suite.python_api, backend=other)

    def test_float64_says_which_is_nearer(self):
        def variance(x):
            return (x * x).mean() - x.mean() ** 2

        suite = declare(
            backend="numpy", python_api=variance, inputs={"x": uniform(99, dtype="f") + 3000}
        )
        self.assert_fails(
            match_failure(ImplementationMismatch, closer=Implementation.OTHER),
            suite.check_against,
            np.var,
        )
        self.assert_fails(
            match_failure(ImplementationMismatch, closer=None), suite.check_against, np.mean
        )

    def test_a_back_end_from_an_entry_point(self):
        directory = self.project(
            halved="""
                from optest.backends.numpy import NumpyBackend, NumpyKernel
                class Kernel(NumpyKernel):
                    def upload(self, tensor): return tensor.data / 2
                class Backend(NumpyBackend):
                    name = "halved"
                    def kernel(self, case, place, mode): return Kernel(case, place, mode)
            """,
            test_it="""
                import numpy as np, optest
                class T(optest.OpTest):
                    backend, python_api, inplace = "halved", np.abs, "x"
                    inputs, outputs = {"x": np.ones(2)}, {"y": np.full(2, 0.5)}
                    def test(self): self.check_output()
            """,
        )
        metadata = directory / "halved-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: halved\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text("[optest.backends]\nhalved = halved:Backend\n")
        self.assertRegex(python("-m", "unittest", cwd=directory).stderr, r"Ran 1 test.*\s+OK")
