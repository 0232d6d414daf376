"""Float32 operators that amplify rounding, and faults that are as small as that rounding."""

import numpy as np

from optest import Dense, Op
from optest.execution.failures.output import (
    ValueMismatch,
)
from tests.support import Base, framework, needs, uniform


def resize(x, align_corners=False):
    interpolate = framework("torch").nn.functional.interpolate
    return interpolate(x, (299, 299), mode="bilinear", align_corners=align_corners)


@needs("torch")
class TestCoordinates(Base):
    def setUp(self):
        super().setUp()
        self.op = Op(resize, (Dense((1, 1, 224, 224)),), backend="torch")

    def test_bilinear_resize_is_stable(self):
        self.passes(self.op.check_output_stability)

    def test_bilinear_resize_gradient_passes(self):
        self.passes(self.op.check_grad)

    def test_other_corners_fail(self):
        self.assert_fails(ValueMismatch, self.op.check_against, lambda x: resize(x, True))


@needs("torch")
class TestDiscreteOutputs(Base):
    def make_quantizer_op(self, rounding):
        def quantize(x):
            return rounding(x * (127 / x.abs().amax(-1, True))).char()

        return Op(quantize, (Dense((1024, 2048), low=-1),), backend="torch")

    def test_int8_quantiser_is_stable(self):
        self.passes(self.make_quantizer_op(lambda y: y.round()).check_output_stability)

    def test_quantiser_that_truncates_in_float32_fails(self):
        op = self.make_quantizer_op(lambda y: y.round() if y.itemsize == 8 else y.trunc())
        self.assert_fails(ValueMismatch, op.check_output_stability)


def winograd(x, w):
    """Compute a 3x3 convolution on tiles of 4x4, by interpolation at 0, ±1, ±2 and infinity."""
    points = np.array([0.0, 1, -1, 2, -2])

    def make_vandermonde(count):
        return np.vstack([np.vander(points, count, True), np.eye(count)[-1]])

    scale = np.array([[4], [-6], [-6], [24], [24], [1]])  # makes the input's transform integral
    matrices = (
        (scale * np.linalg.inv(make_vandermonde(6)).T).round(),
        make_vandermonde(3) / scale,
        make_vandermonde(4).T,
    )
    b, g, a = map(x.new_tensor, matrices)
    tiles = b @ x.unfold(2, 6, 4).unfold(3, 6, 4) @ b.T
    y = a @ framework("torch").einsum("nchwij,kcij->nkhwij", tiles, g @ w @ g.T) @ a.T
    return y.transpose(3, 4).flatten(4).flatten(2, 3)


@needs("torch")
class TestConvolution(Base):
    args = Dense((2, 64, 18, 18), low=-1), Dense((32, 64, 3, 3), low=-1)

    def test_winograd_is_a_convolution(self):
        x, w = uniform(1, 2, 10, 10), uniform(3, 2, 3, 3, seed=1)
        conv2d = framework("torch").nn.functional.conv2d
        self.passes(Op(winograd, (x, w), backend="torch", reference=conv2d).check_output)

    def test_winograd_is_stable(self):
        self.passes(Op(winograd, self.args, backend="torch").check_output_stability)

    def test_operands_rounded_to_ten_bits_fail(self):
        def convolve_rounded(x, w):
            rounded = (t.half().float() if t.itemsize == 4 else t for t in (x, w))
            return framework("torch").nn.functional.conv2d(*rounded)

        self.assert_fails(
            ValueMismatch, Op(convolve_rounded, self.args, backend="torch").check_output_stability
        )


@needs("torch")
class TestAttention(Base):
    def test_offsets_and_large_values_pass(self):
        fused = framework("torch").nn.functional.scaled_dot_product_attention
        qkv = tuple(Dense((1, 2, 6, 8), low=-2, high=2) for _ in "qkv")
        op = Op(lambda q, k, v: fused(q, k, v, is_causal=True), qkv, backend="torch")
        self.passes(op.check_edge_cases, only=["offsets", "large"])


class TestOnePassVariance(Base):
    def make_op(self, variance):
        return Op(variance, (Dense((8, 768)),), reference=lambda x: x.var(-1))

    def test_two_passes_pass(self):
        self.passes(self.make_op(lambda x: x.var(-1)).check_edge_cases, only="offsets")

    def test_one_pass_fails(self):
        op = self.make_op(lambda x: (x * x).mean(-1) - x.mean(-1) ** 2)
        self.assert_fails(ValueMismatch, op.check_edge_cases, only="offsets")


def make_adamw(decay):
    return lambda p, m, v: p * (1 - 1e-3 * decay) - 1e-3 * m / (np.sqrt(v) + 1e-8)


class TestSmallTerms(Base):
    def test_adamw_without_its_weight_decay_fails(self):
        args = tuple(Dense((64, 64)) for _ in "pmv")
        self.passes(Op(make_adamw(0.01), args).check_against, make_adamw(0.01))
        self.assert_fails(ValueMismatch, Op(make_adamw(0), args).check_against, make_adamw(0.01))
