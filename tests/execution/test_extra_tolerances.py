"""The `atol` and `rtol` of `check` reach every comparison."""

import numpy as np

from optest import Op, check
from optest.execution.failures.general import CheckAllFailure
from tests.backends.matchers import match_gradient, match_value
from tests.support import Base, framework, numpy_op, uniform


class TestCheckAllTolerances(Base):
    def test_they_admit_an_approximation_in_every_check(self):
        torch = framework("torch")

        class Sine(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                ctx.save_for_forward(x)
                return x.sin() * 1.001

            @staticmethod
            def backward(ctx, grad):
                return grad * ctx.saved_tensors[0].cos() * 0.999

            jvp = backward

        x = torch.from_numpy(uniform(4, 8, dtype="float32"))
        for reference, tolerances in [(torch.sin, {"rtol": 0.01}), (None, {"atol": 0.01})]:
            op = Op(lambda x: Sine.apply(x), x, reference=reference)
            self.assert_fails(match_gradient(), op.check_all, skip="edge_cases")
            with self.subTest(tolerances):
                record = self.passes(op.check_all, **tolerances)
                self.assertIn("forward_mode", record.details["check_transforms"]["transforms"])

    def test_larger_error_fails(self):
        x = uniform(4, 8, dtype="float32")
        op = numpy_op(lambda x: np.sin(x) * 1.05, lambda x, dy: dy * np.cos(x) * 0.9, np.sin, x=x)
        failure = self.assert_fails(CheckAllFailure, op.check_all, atol=1e-4, rtol=0.01)
        self.assertGreaterEqual(
            set(failure.failures), {"check_output", "check_grad", "check_edge_cases"}
        )

    def test_they_tighten_only_the_declared_outputs(self):
        x = uniform(4, 8, dtype="float32")
        options = {"reference": np.sin, "backward": lambda x, dy: dy * np.cos(x)}
        self.assert_fails(
            match_value(),
            check,
            lambda x: np.sin(x) * np.float32(1 + 2e-7),
            x,
            atol=1e-12,
            rtol=0,
            **options,
        )
        self.passes(check, lambda x: np.sin(x), x, atol=1e-6, rtol=0, **options)

    def test_invalid_value(self):
        self.refuses("atol", check, np.sin, uniform(4), atol=-1)
