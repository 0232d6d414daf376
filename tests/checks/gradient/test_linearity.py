"""The linearity of a backward, on the declared inputs and in edge cases."""

import numpy as np

from optest import Op
from optest.execution.failures.gradient import NonLinearGradient
from tests.support import Base, uniform


def make_sine_op(edit_grad_output):
    return Op(np.sin, (uniform(4, 6),), backward=lambda x, dy: edit_grad_output(dy) * np.cos(x))


class TestLinearity(Base):
    def test_each_factor_detects_its_fault(self):
        for edit, sign in (
            (lambda dy: dy * (abs(dy) > 1e-7), -1),
            (lambda dy: dy.clip(-1e4, 1e4), 1),
            (lambda dy: np.where(dy == 0, 1.0, dy), 0),
        ):
            with self.subTest(sign):
                failure = self.assert_fails(NonLinearGradient, make_sine_op(edit).check_grad)
                self.assertEqual(np.sign(failure.factor), sign)

    def test_flushing_only_at_other_widths_fails(self):
        op = make_sine_op(lambda dy: dy if dy.shape == (4, 6) else dy * (abs(dy) > 1e-7))
        self.passes(op.check_grad)
        self.assert_fails(NonLinearGradient, op.check_edge_cases, only="widths")
