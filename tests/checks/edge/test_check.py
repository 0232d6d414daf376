import signal
import textwrap
import threading
import xml.etree.ElementTree as ElementTree
from unittest import mock

import numpy as np

from optest import Dense, Index, Op
from optest.execution.failures.edge import EdgeReason, KindFailure, SingleGradOutputFailure, Stage
from optest.execution.failures.output import OutOfBoundsWrite, ValueMismatch
from optest.isolation.crash import Crash, ExitCause
from tests.checks.edge.support import EdgeTestCase
from tests.support import framework, needs, numpy_op, python, segfault

X = Dense((4, 6), low=-2, high=2)
WHOLE = Dense((4, 6), "int32")


def logsumexp(x):
    return np.logaddexp.reduce(x, -1)


def negate_pairs_only(x):
    y, whole = np.zeros_like(x), x.shape[-1] // 2 * 2
    y[..., :whole] = -x[..., :whole]
    return y


def copy_ignoring_strides(x):
    return np.lib.stride_tricks.as_strided(x, strides=np.empty_like(x, order="C").strides).copy()


def make_rms_norm(eps):
    return lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def gather_backward(x, index, dy):
    dx = np.zeros_like(x)
    dx[index] = dy
    return dx


# kind: (kernel, backward, reference, inputs). Each is right on the declared inputs.
WRONG = {
    "zeros": (np.prod, lambda x, dy: dy * x.prod() / x, None, [Dense(4, low=1, high=2)]),
    "ones": (lambda x: (x * x - 1) / (x - 1), None, lambda x: x + 1, [Dense(5, low=2, high=3)]),
    "ties": (np.greater, None, np.greater_equal, [X, X]),
    "signs": (np.trunc, None, np.floor, [Dense(9, high=5)]),
    "offsets": (lambda x: (x * x).mean() - x.mean() ** 2, None, np.var, [X]),
    "large": (lambda x: np.log(np.exp(x).sum(-1)), None, logsumexp, [X]),
    "huge": (lambda x, y: np.sqrt(x * x + y * y), None, None, [X, X]),
    "tiny": (lambda x, y: np.sqrt(x * x + y * y), None, np.hypot, [X, X]),
    "inf": (lambda x: x * (x > 0), None, lambda x: np.maximum(x, 0), [X]),
    "nan": (lambda x: np.where(x > 0, x, 0), None, lambda x: np.maximum(x, 0), [X]),
    "singular": (
        np.linalg.det,
        lambda a, dy: dy * np.linalg.det(a) * np.linalg.pinv(a).T,
        None,
        [Dense((3, 3))],
    ),
    "indices": (lambda x, i: x[i], gather_backward, None, [Dense(6), np.array([0, 2, 5, 3])]),
    "views": (copy_ignoring_strides, None, None, [X]),
    "halves": (lambda x: np.floor(x + 0.5), None, lambda x: x.round(), [X]),
    "whole": (lambda x: x[:-1].sum(), None, np.sum, [Dense(1_000_000)]),
    "small": (make_rms_norm(1e-12), None, make_rms_norm(1e-5), [Dense((4, 6), low=-40, high=40)]),
    "subnormal": (lambda x: np.where(abs(x) < 1.2e-38, -5.6e-16, np.cbrt(x)), None, np.cbrt, [X]),
    "limits": (lambda x, y: (x + y) // 2, None, lambda x, y: x + (y - x) // 2, [WHOLE, WHOLE]),
    "aliases": (lambda x, y: x if x is y else x + y, None, None, [X, X]),
    "scalars": (lambda x: np.atleast_1d(-x), None, np.negative, [X]),
    "sizes": (lambda x: x[..., :1024].sum(-1), None, lambda x: x.sum(-1), [X]),
    "broadcast": (lambda x, y: x + np.resize(y, x.shape), None, np.add, [X, X]),
    "size_one": (lambda x: x.sum(0, keepdims=True).squeeze(), None, lambda x: x.sum(0), [X]),
    "empty": (lambda x: x.prod(0) * bool(x.size), None, lambda x: x.prod(0), [X]),
    "widths": (negate_pairs_only, None, np.negative, [X]),
}


def make_suite(kernel, backward, reference, inputs):
    return numpy_op(kernel, backward, reference, **dict(zip("xy", inputs, strict=False)))


class TestFailures(EdgeTestCase):
    def test_each_kind_finds_its_fault(self):
        for kind, parts in WRONG.items():
            with self.subTest(kind):
                self.assert_kind_fails(make_suite(*parts), kind)

    def test_negative_indices_only_where_a_spec_allows_them(self):
        suite = make_suite(
            lambda x, i: x[np.maximum(i, 0)], None, lambda x, i: x[i], [Dense(6), Index(6, 9)]
        )
        self.passes(suite.check_edge_cases, only="indices")
        suite.inputs["y"] = Index(6, 9, negative=True)
        self.assert_kind_fails(suite, "indices", label="y is negative")

    def test_failing_kinds_are_reported_together_and_can_be_skipped(self):
        suite = make_suite(*WRONG["tiny"])
        self.assert_kinds_fail(["huge", "tiny"], suite.check_edge_cases)
        self.passes(suite.check_edge_cases, skip=["huge", "tiny"])
        self.refuses("did you mean 'zeros'", suite.check_edge_cases, only="zero")

    def test_the_shrunk_declaration_can_be_pasted(self):
        suite = make_suite(*WRONG["large"][:3], [Dense((40, 50))])
        message = str(self.assert_kind_fails(suite, "large", label="x is large"))
        source = message[message.index("    self.inputs") : message.index("    }") + 5]
        exec(textwrap.dedent(source), {"self": suite, "np": np})
        self.assertEqual(suite.inputs["x"].size, 1)
        self.assertEqual(
            self.assert_fails(ValueMismatch, suite.check_output).mismatch.actual, np.inf
        )

    def test_containers_and_keywords_are_printed(self):
        def add(pair, *, scale):
            return np.trunc(pair["a"][0] * scale)

        op = Op(add, ({"a": [Dense(4, high=5)], "b": None},), {"scale": 1.5})
        op.reference = lambda pair, scale: np.floor(pair["a"][0] * scale)
        message = str(self.assert_kind_fails(op, "signs"))
        self.assertRegex(message, r"\{'a': \[np.array\(\[-[.\d]+\], 'float32'\)\], 'b': None\}")
        self.assertIn("'scale': 1.5,", message)

    def test_fault_with_one_output_gradient_names_that_output(self):
        torch = framework("torch")

        class Pair(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.set_materialize_grads(False)
                return 2 * x, 3 * x

            @staticmethod
            def backward(ctx, first, second):
                return 2 * first + 3 * second

        op = Op(lambda x: Pair.apply(x), (X,), backend="torch")
        self.assert_kind_fails(op, "alone", SingleGradOutputFailure)


class TestNoFalseAlarms(EdgeTestCase):
    def test_domains_non_differentiable_points_and_refusals_pass(self):
        def negate_finite_only(x):
            if not x.size or not np.isfinite(x).all():
                raise ValueError("refused")
            return -x

        for name, parts in {
            "log": (np.log, lambda x, dy: dy / x, np.log, [Dense((4, 6))]),
            "abs": (np.abs, lambda x, dy: dy * np.sign(x), np.abs, [X]),
            "a reference that overflows": (
                logsumexp,
                None,
                lambda x: np.log(np.exp(x).sum(-1)),
                [Dense((4, 6), "float64")],
            ),
            "argmax": (
                lambda x: x.shape[1] - 1 - x[:, ::-1].argmax(1),
                None,
                lambda x: x.argmax(1),
                [X],
            ),
            "matmul": (np.matmul, lambda x, y, dy: (dy @ y.T, x.T @ dy), None, [X, Dense((6, 3))]),
            "inverse": (np.linalg.inv, None, np.linalg.inv, [Dense((3, 3))]),
            "negate_finite_only": (negate_finite_only, None, np.negative, [X]),
        }.items():
            with self.subTest(name):
                record = self.passes(
                    make_suite(*parts).check_edge_cases, skip="inf" if "flows" in name else None
                )
        self.assertEqual(record.details["kinds"]["nan"], {"not applicable": 1})

    def test_no_oracle_is_unverified(self):
        self.assert_unverified(
            EdgeReason.NO_ORACLE,
            numpy_op(np.sin, x=Dense(4, "float64")).check_edge_cases,
            skip="views",
        )


class TestDerivedInputErrors(EdgeTestCase):
    def test_paddle_gather_ends_in_a_verdict(self):
        op = Op(
            framework("paddle").gather,
            (Dense((4, 5, 6)), Index(5, (3,))),
            {"axis": 1},
            backend="paddle",
            reference=lambda x, index, axis: x.take(index, axis),
        )
        self.assert_fails(KindFailure, op.check_edge_cases, "empty")  # Paddle 3.3.1 has a fault

    def test_result_shape_may_depend_on_values(self):
        for function in (np.unique, np.nonzero, lambda x: x[np.isfinite(x)], lambda x: x[x > 0]):
            self.passes(Op(function, (X,), reference=function).check_edge_cases, skip="sizes")

    def test_declared_input_may_be_empty(self):
        op = Op(np.negative, (np.zeros((0, 3), "f"),), reference=np.negative)
        self.passes(op.check_edge_cases)

    def test_invalid_reference_result_is_not_applicable(self):
        op = Op(np.negative, (X,), reference=lambda x: -x if x.all() else None)
        record = self.passes(op.check_edge_cases, ["zeros", "ones"])
        self.assertEqual(record.details["kinds"]["zeros"], {"not applicable": 3})


class TestIsolation(EdgeTestCase):
    def test_timeout_is_reported(self):
        suite = numpy_op(lambda x: x if x.size else threading.Event().wait(), x=X)
        failure = self.assert_kind_fails(suite, "empty", Crash, timeout=0.5)
        self.assertEqual(failure.failure.exit[:2], (ExitCause.TIMEOUT, 0.5))

    def test_only_an_out_of_bounds_write_retires_the_worker(self):
        self.enter(mock.patch.dict("os.environ", OPTEST_ISOLATION="off"))
        retire_worker = self.enter(mock.patch("optest.execution.run.retire_worker"))

        def negate_and_overrun(x):
            if not x.all():  # into the guard band
                np.lib.stride_tricks.as_strided(x.ravel(), (x.size + 1,))[-1] = 0
            return -x

        op = Op(lambda x: -x if x.all() else x + 1, (X,), reference=np.negative)
        self.assert_kind_fails(op, "zeros", ValueMismatch)
        retire_worker.assert_not_called()
        op.function = negate_and_overrun
        self.assert_kind_fails(op, "zeros", OutOfBoundsWrite)
        retire_worker.assert_called()

    def test_crash_is_reported_and_later_kinds_run(self):
        suite = numpy_op(
            lambda x: segfault() if (x == 0).any() else negate_pairs_only(x),
            None,
            np.negative,
            x=X,
        )
        kinds = ["zeros", "widths"]
        zeros, widths = self.assert_kinds_fail(kinds, suite.check_edge_cases, kinds)
        self.assertEqual(zeros.failure.exit[:2], (ExitCause.SIGNAL, signal.SIGSEGV))
        self.assertEqual((zeros.stage, widths.stage), (Stage.CRASH, Stage.OUTPUT))

    @needs("xmlrunner")
    def test_later_tests_run_and_xml_is_complete(self):
        directory = self.project(
            test_it="""
                import ctypes, optest
                class T(optest.OpTest):
                    backend, inputs = "numpy", {"x": optest.Dense(4)}
                    def python_api(self, x): return x if x.size else ctypes.string_at(0)
                    def test_a(self): self.check_edge_cases()
                    def test_b(self): self.check_output_stability()
            """
        )
        python("-m", "xmlrunner", "test_it", "--output-file", "out.xml", cwd=directory)
        tests = ElementTree.parse(directory / "out.xml").iter("testcase")
        failed = {test.get("name"): test.find("failure") is not None for test in tests}
        self.assertEqual(failed, {"test_a": True, "test_b": False})
