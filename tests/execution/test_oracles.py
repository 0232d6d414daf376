"""Which oracle a check selects, and that each detects a wrong kernel."""

import numpy as np

from optest import Op
from optest.execution.failures.gradient import (
    GradientReason,
    NumericSource,
)
from optest.execution.failures.output import (
    ImplementationGradientMismatch,
)
from tests.backends.matchers import match_gradient, match_value
from tests.support import Base, framework, match_failure, needs, tampered, uniform

X32 = uniform(4, 8, dtype="float32")


def make_tanh_backward(gain):
    return lambda x, dy: (gain * dy / np.cosh(x.astype(float)) ** 2).astype(x.dtype)


def restrict_dtype(dtype, function):
    def kernel(x):
        if x.dtype != dtype:
            raise TypeError(f"this kernel takes {dtype} only")
        return function(x)

    return kernel


class Oracles(Base):
    def assert_oracle_detects_fault(self, oracle, make, gain=1.01):
        """`make(gain)` is an operator whose backward is `gain` times the right one."""
        self.assertEqual(self.passes(make(1.0).check_grad).details["numeric"], oracle)
        return self.assert_fails(match_gradient(), make(gain).check_grad)


class NumPyKernels(Oracles):
    def make_op_factory(self, forward, x=X32, **attributes):
        return lambda gain: Op(forward, (x,), backward=make_tanh_backward(gain), **attributes)

    def test_reference_is_differenced(self):
        make = self.make_op_factory(lambda x: np.tanh(x), reference=np.tanh)
        self.assertEqual(
            self.assert_oracle_detects_fault("the reference", make, 1.001).source, NumericSource()
        )

    def test_float64_run_replaces_a_missing_reference(self):
        failure = self.assert_oracle_detects_fault(
            "the float64 kernel", self.make_op_factory(lambda x: np.tanh(x)), 1.001
        )
        self.assertEqual(failure.source, NumericSource("float64"))

    def test_reference_of_another_function_is_not_used(self):
        self.assert_oracle_detects_fault(
            "the float64 kernel", self.make_op_factory(lambda x: np.tanh(x), reference=np.sin)
        )

    def test_kernel_with_no_float64_run_is_its_own_oracle(self):
        self.assert_oracle_detects_fault(
            "the float32 kernel", self.make_op_factory(restrict_dtype("float32", np.tanh)), 1.05
        )

    def test_error_that_could_not_be_seen_is_no_pass(self):
        for dtype, offset in (("float16", 500), ("float32", 1e4)):

            def add_offset(x, offset=offset):
                return np.tanh(x) + offset

            kernel, x = restrict_dtype(dtype, add_offset), X32.astype(dtype)
            for gain in (1.0, 1.1):
                with self.subTest(dtype, gain=gain):
                    self.assert_unverified(
                        GradientReason.INCONCLUSIVE,
                        self.make_op_factory(kernel, x)(gain).check_grad,
                    )
            with self.subTest(dtype, declared="a reference"):
                self.assert_oracle_detects_fault(
                    "the reference", self.make_op_factory(kernel, x, reference=add_offset), 1.1
                )

    def test_reference_resolves_gradient_under_a_large_offset(self):
        for offset in (1e5, 1e6):

            def add_offset(x, offset=offset):
                return np.tanh(x) + offset

            with self.subTest(offset):
                make = self.make_op_factory(
                    restrict_dtype("float32", add_offset), reference=add_offset
                )
                self.assert_oracle_detects_fault("the reference", make, 1.1)


def scale_backward(backend, forward, gain):
    identity = tampered(backend, lambda dx: gain * dx)
    return lambda x: forward(identity(x))


@needs("torch")
class TorchKernels(Oracles):
    def make_op_factory(self, forward, x=X32, **attributes):
        def make(gain):
            return Op(scale_backward("torch", forward, gain), (x,), backend="torch", **attributes)

        return make

    def test_reference_with_autograd_comes_first(self):
        make = self.make_op_factory(lambda x: x.tanh(), reference=framework("torch").tanh)
        self.assert_oracle_detects_fault("the reference's autograd", make, 1.001)

    @needs("ml_dtypes")
    def test_reference_with_autograd_judges_half_precision(self):
        for dtype, gain in (("float16", 1.005), ("bfloat16", 1.03)):
            with self.subTest(dtype):
                x = uniform(16, 64, dtype=dtype)
                make = self.make_op_factory(lambda x: x.sin(), x, reference=framework("torch").sin)
                self.assert_oracle_detects_fault("the reference's autograd", make, gain)

    def test_reference_with_the_same_wrong_backward_is_not_trusted(self):
        wrong = scale_backward("torch", lambda x: x.tanh(), 1.01)
        op = Op(wrong, (X32,), backend="torch", reference=wrong, reference_backend="torch")
        self.assert_fails(match_gradient(), op.check_grad)

    def test_numpy_reference_is_differenced_where_there_is_no_float64_run(self):
        forward = restrict_dtype(framework("torch").float32, lambda x: x.tanh())
        self.assert_oracle_detects_fault(
            "the reference", self.make_op_factory(forward, reference=np.tanh), 1.001
        )

    def test_float64_run_comes_before_a_numpy_reference(self):
        for reference in (None, np.tanh):
            make = self.make_op_factory(lambda x: x.tanh(), reference=reference)
            self.assert_oracle_detects_fault("the float64 kernel", make, 1.001)

    def test_float64_run_that_is_float32_inside_is_not_trusted(self):
        def forward(x):
            return x.float().tanh().to(x.dtype)

        self.assert_oracle_detects_fault("the float32 kernel", self.make_op_factory(forward), 1.05)
        self.assert_oracle_detects_fault(
            "the reference", self.make_op_factory(forward, reference=np.tanh), 1.001
        )

    def test_fault_in_the_narrow_backward_alone_is_compared_with_the_float64_run(self):
        def make(gain):
            narrow = scale_backward("torch", lambda x: x.tanh(), gain)
            return Op(lambda x: narrow(x) if x.itemsize == 4 else x.tanh(), (X32,), backend="torch")

        self.assert_oracle_detects_fault("the float64 kernel", make, 1.001)


@needs("paddle")
class PaddleKernels(Oracles):
    def test_float64_run(self):
        def make(gain):
            kernel = scale_backward("paddle", framework("paddle").tanh, gain)
            return Op(kernel, (X32,), backend="paddle", modes=["eager"])

        self.assert_oracle_detects_fault("the float64 kernel", make, 1.001)


def compute_float64_softmax(x):
    return x.double().softmax(-1)


@needs("torch", "ml_dtypes")
class AgainstWider(Base):
    """The other side computes in float64, and keeps its result in it."""

    def iterate_dtypes(self):
        for dtype, gain in (("float32", 1.001), ("float16", 1.005), ("bfloat16", 1.04)):
            yield uniform(16, 64, dtype=dtype), gain

    def check_against_float64(self, kernel, x):
        return Op(kernel, (x,), backend="torch").check_against(compute_float64_softmax)

    def test_right_kernel_passes(self):
        for x, _ in self.iterate_dtypes():
            with self.subTest(x.dtype.name):
                self.passes(self.check_against_float64, lambda x: x.softmax(-1), x)

    def test_scaled_output_fails(self):
        for x, gain in self.iterate_dtypes():
            with self.subTest(x.dtype.name):
                self.assert_fails(
                    match_value("the other", name="out"),
                    self.check_against_float64,
                    lambda x, g=gain: g * x.softmax(-1),
                    x,
                )

    def test_scaled_gradient_fails(self):
        for x, gain in self.iterate_dtypes():
            with self.subTest(x.dtype.name):
                kernel = scale_backward("torch", lambda x: x.softmax(-1), gain)
                self.assert_fails(
                    match_failure(ImplementationGradientMismatch, name="x"),
                    self.check_against_float64,
                    kernel,
                    x,
                )


@needs("torch")
class ConstantsThatFollowTheDtype(Base):
    def test_norm_with_its_dtypes_eps_is_compared_with_its_own_forward_at_zeros(self):
        def norm(x, factor=1):
            x = factor * x - (factor - 1) * x.detach()
            return framework("torch").nn.functional.rms_norm(x, x.shape[-1:])

        op = Op(norm, (np.zeros((4, 16), "float32"),), backend="torch")
        self.passes(op.check_grad)
        op.function = lambda x: norm(x, 1.5)
        self.assert_fails(match_gradient(), op.check_grad)


@needs("torch")
class TestZeros(Base):
    def test_a_float64_run_that_is_float32_inside_is_detected_at_all_zeros(self):
        torch = framework("torch")
        for dtype in (torch.float16, torch.float32):
            x = torch.zeros(1, 64, dtype=dtype)
            self.passes(Op(lambda x: x.float().softmax(-1).to(x.dtype), (x,)).check_grad)
            off = tampered("torch", lambda grad: grad * 1.05)
            wrong = Op(lambda x, off=off: off(x.float()).softmax(-1).to(x.dtype), (x,))
            self.assert_fails(match_gradient(), wrong.check_grad)
