"""A backward gets the state that its own forward saved."""

import numpy as np

from optest import Op
from optest.comparison import PatternKind
from optest.execution.failures.gradient import (
    GradientFailure,
    GradientReason,
    WrongJacobianEntry,
)
from optest.execution.failures.output import (
    ImplementationGradientMismatch,
    MutatedGradOutput,
)
from tests.support import Base, framework, match_failure, needs, uniform


class Tanh:
    """Saves its output. With `overwrites_saved`, the backward overwrites it with the gradient."""

    def __init__(self, factor=1.0, overwrites_saved=False):
        self.factor, self.overwrites_saved = factor, overwrites_saved

    def forward(self, x):
        self.y = np.tanh(x)
        return self.y.copy()

    def backward(self, x, dy):
        gradient = self.factor * dy * (1 - self.y**2)
        if self.overwrites_saved:
            self.y[...] = gradient
        return gradient


class TestNumpy(Base):
    def make_op(self, dtype, **options):
        kernel = Tanh(**options)
        return Op(kernel.forward, (uniform(4, 6, dtype=dtype),), backward=kernel.backward)

    def test_state_and_reused_buffers_pass_and_hide_no_fault(self):
        for dtype in ("float32", "float64"):
            for overwrites_saved in (False, True):
                self.passes(self.make_op(dtype, overwrites_saved=overwrites_saved).check_grad)
                self.passes(
                    self.make_op(dtype, overwrites_saved=overwrites_saved).check_edge_cases,
                    ["zeros", "widths"],
                )
                self.make_op(dtype, overwrites_saved=overwrites_saved).timeit_grad(iters=3)
                wrong = self.make_op(dtype, overwrites_saved=overwrites_saved, factor=1.001)
                failure = self.assert_fails(WrongJacobianEntry, wrong.check_grad)
                self.assertIs(failure.pattern.kind, PatternKind.FACTOR)
                self.assertAlmostEqual(failure.pattern.values[0], 1.001, 5)

    def test_an_output_gradient_may_be_consumed_only_if_declared(self):
        def backward(x, dy):
            dy *= 2 * x
            return dy

        op = Op(np.square, (uniform(9),), backward=backward)
        self.assert_fails(MutatedGradOutput, op.check_grad)
        op.consumes_output_grad = True
        self.passes(op.check_grad)
        op.timeit_grad(iters=3)
        op.function = lambda x: x**3
        self.assert_fails(match_failure(GradientFailure, name="x"), op.check_grad)

    def test_backward_continues_random_stream(self):
        def forward(x):
            saved["mask"] = np.random.random(x.shape) > 0.5
            return x * saved["mask"]

        saved = {}
        op = Op(forward, (uniform(8, 8),), backward=lambda x, dy: dy * saved["mask"])
        self.passes(op.check_grad)
        op.backward = lambda x, dy: dy * (np.random.random(x.shape) > 0.5)
        self.assert_fails(match_failure(GradientFailure, name="x"), op.check_grad)

    def test_intermittent_fault_is_not_retried(self):
        calls = []

        def backward(x, dy):
            calls.append(x)
            return dy * 2 * x * (1.5 if len(calls) == 2 else 1)

        self.assert_fails(
            match_failure(GradientFailure, name="x"),
            Op(np.square, (uniform(9),), backward=backward).check_grad,
        )


class AutogradTests:
    def make_exp_op(self, factor):
        """Return an exp whose backward overwrites its saved output with the gradient."""
        library = framework(self.backend)
        base = library.autograd.Function if self.backend == "torch" else library.autograd.PyLayer

        class Exp(base):
            @staticmethod
            def forward(ctx, x):
                ctx.y = x.exp()
                return ctx.y.clone()

            @staticmethod
            def backward(ctx, dy):
                ctx.y[:] = ctx.y * dy * factor
                return ctx.y

        return Op(Exp.apply, (uniform(4, 6, dtype="f"),), backend=self.backend)

    def test_backward_may_overwrite_saved_tensor(self):
        self.passes(self.make_exp_op(1).check_grad)
        self.passes(self.make_exp_op(1).check_against, lambda x: x.exp())
        self.make_exp_op(1).timeit_grad(iters=3)
        self.assert_fails(
            match_failure(GradientFailure, name="x"), self.make_exp_op(1.01).check_grad
        )
        self.assert_fails(
            match_failure(ImplementationGradientMismatch, name="x"),
            self.make_exp_op(1.01).check_against,
            lambda x: x.exp(),
        )

    def test_non_differentiable_output_is_skipped(self):
        def make_op(function):
            return Op(function, (uniform(4, 6),), backend=self.backend)

        record = self.passes(make_op(lambda x: (x.sin(), x.cos().detach())).check_grad)
        self.assert_skipped(GradientReason.NON_DIFFERENTIABLE_OUTPUT, record, name="out1")
        self.passes(
            make_op(lambda x: (x.sin(), x.cos().detach())).check_against,
            lambda x: (x.sin(), x.cos()),
        )
        self.assert_fails(
            match_failure(GradientFailure, name="x"),
            make_op(lambda x: (x.sin(), x.cos().detach())).check_grad,
            None,
            "out1",
        )
        self.assert_fails(
            match_failure(GradientFailure, name="x"),
            make_op(lambda x: (x * x.detach(), x.cos().detach())).check_grad,
        )


@needs("torch")
class TestTorch(AutogradTests, Base):
    backend = "torch"


@needs("paddle")
class TestPaddle(AutogradTests, Base):
    backend = "paddle"
