"""The choice of the reference gradient, on inputs that span several blocks."""

from optest import Op
from optest.execution.failures.gradient import GradientMismatch, WrongJacobianEntry
from tests.support import Base, framework, match_failure, needs, uniform

SHAPE = (3, 9001)


def scale_last_gradient(x, factor):
    """Return `x`, with the gradient of its last element scaled by `factor`."""
    gain = framework("torch").ones_like(x)
    gain[-1, -1] = factor
    return x.detach() + gain * (x - x.detach())


def make_op(kernel_factor, reference_factor):
    arrays = (uniform(*SHAPE, low=0.5, high=1, dtype="float32", seed=seed) for seed in (0, 1))
    return Op(
        lambda x, y: x * scale_last_gradient(y, kernel_factor).sin(),
        tuple(map(framework("torch").from_numpy, arrays)),
        reference=lambda x, y: x * scale_last_gradient(y, reference_factor).sin(),
    )


@needs("torch")
class TestReferenceAutograd(Base):
    def test_correct_autograd_is_used(self):
        record = self.passes(make_op(1, 1).check_grad)
        self.assertEqual(record.details["numeric"], "the reference's autograd")

    def test_wrong_last_element_differs_from_autograd(self):
        expected = match_failure(
            GradientMismatch, name="y", reference_route=None, mismatch__index=(2, 9000)
        )
        self.assert_fails(expected, make_op(1.01, 1).check_grad)

    def test_autograd_that_shares_the_fault_is_rejected(self):
        expected = match_failure(WrongJacobianEntry, input_element="y[2, 9000]")
        self.assert_fails(expected, make_op(1.5, 1.5).check_grad)
