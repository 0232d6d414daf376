"""Half-precision kernels, whose rounding can mask a fault or cause a false alarm."""

import numpy as np

from optest import Dense, Op
from optest.execution.failures.gradient import (
    GradientFailure,
)
from optest.execution.failures.output import (
    ValueMismatch,
)
from tests.support import Base, framework, match_failure, needs, uniform


def make_torch_op(function, *args, **attributes):
    return Op(function, args, backend="torch", **attributes)


@needs("torch", "ml_dtypes")
class TestInternalUpcast(Base):
    def test_mean_squared_error_in_float32_passes(self):
        def loss(x, y):
            return (x.float() - y.float()).square().mean().to(x.dtype)

        for seed in range(0, 10, 2):
            x, y = (uniform(32, 128, dtype="float32", seed=seed + k) for k in (0, 1))
            op = make_torch_op(loss, x, y, reference=lambda x, y: ((x - y) ** 2).mean())
            self.passes(op.check_grad)

    def test_bfloat16_mean_in_float32_passes(self):
        for seed in range(5):
            x = uniform(8, 4096, dtype="bfloat16", seed=seed)
            self.passes(make_torch_op(lambda x: x.float().mean(-1).to(x.dtype), x).check_grad)

    def test_halved_gradient_fails(self):
        def mean(x):
            return ((x + x.detach()) / 2).float().mean(-1).to(x.dtype)

        self.assert_fails(
            match_failure(GradientFailure, name="x"),
            make_torch_op(mean, Dense((8, 4096), low=-2, high=2)).check_grad,
        )


def attention(q, k, v):
    scores = np.exp(q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]))
    return scores @ v / scores.sum(-1, keepdims=True)


def matmul_rounding_each_sum(a, b):
    total = a.new_zeros(len(a), b.shape[1])
    for column, row in zip(a.float().T, b.float(), strict=True):
        total = (total.float() + column.outer(row)).to(a.dtype)
    return total


@needs("torch", "ml_dtypes")
class TestHalfOutputs(Base):
    def assert_distinguishes(self, correct, wrong, reference, *args):
        self.passes(make_torch_op(correct, *args, reference=reference).check_output)
        self.assert_fails(
            ValueMismatch, make_torch_op(wrong, *args, reference=reference).check_output
        )

    def test_attention_that_ignores_its_queries_fails(self):
        fused = framework("torch").nn.functional.scaled_dot_product_attention
        qkv = [Dense((2, 64, 64), "bfloat16") for _ in "qkv"]
        self.assert_distinguishes(
            lambda q, k, v: fused(q, k, v), lambda q, k, v: fused(0 * q, k, v), attention, *qkv
        )

    def test_low_precision_accumulator_fails(self):
        for dtype in ("float16", "bfloat16"):
            with self.subTest(dtype):
                args = Dense((32, 256), dtype), Dense((256, 32), dtype)
                self.assert_distinguishes(
                    lambda a, b: a @ b, matmul_rounding_each_sum, np.matmul, *args
                )

    def test_scale_that_is_5_percent_off_fails(self):
        self.assert_distinguishes(
            lambda x: 2 * x, lambda x: 2.1 * x, lambda x: 2 * x, Dense((16, 64), "bfloat16")
        )

    def test_cast_that_truncates_fails(self):
        torch = framework("torch")

        def truncate_to_bfloat16(x):
            return (x.view(torch.int32) >> 16).short().view(torch.bfloat16)

        op = make_torch_op(
            lambda x: x.bfloat16(), Dense(4096, low=-4, high=4), reference=lambda x: x
        )
        op.outputs = {"out": Dense(4096, "bfloat16")}
        self.passes(op.check_output)
        op.function = truncate_to_bfloat16
        self.assert_fails(ValueMismatch, op.check_output)


def make_softmax(half_gain):
    """Return a softmax whose backward is scaled by `half_gain`, in half precision only."""
    torch = framework("torch")

    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.y = (x.float() if x.itemsize == 2 else x).softmax(-1)
            return ctx.y.to(x.dtype, copy=True)

        @staticmethod
        def backward(ctx, dy):
            dx = ctx.y * (dy - (ctx.y * dy).sum(-1, keepdim=True))
            return (dx * (half_gain if dy.itemsize == 2 else 1)).to(dy.dtype)

    return lambda x: Softmax.apply(x)


@needs("torch", "ml_dtypes")
class TestHalfBackward(Base):
    def test_halved_softmax_gradient_fails(self):
        x = Dense((8, 1024), "bfloat16")
        self.passes(make_torch_op(make_softmax(1), x).check_grad)
        self.assert_fails(
            match_failure(GradientFailure, name="x"), make_torch_op(make_softmax(0.5), x).check_grad
        )

    def test_saturated_tanh_passes(self):
        for dtype in ("float16", "bfloat16"):
            with self.subTest(dtype):
                x = uniform(8192, low=-6, high=6, dtype=dtype)
                self.passes(make_torch_op(lambda x: x.tanh(), x).check_grad)

    def test_small_residual_branch_without_gradient_fails(self):
        def detached(x, y):
            return x + 0.01 * (y.detach() if y.itemsize == 2 else y)

        args = [Dense((8, 256), "bfloat16") for _ in "xy"]
        self.passes(make_torch_op(lambda x, y: x + 0.01 * y, *args).check_grad)
        self.assert_fails(
            match_failure(GradientFailure, name="y"), make_torch_op(detached, *args).check_grad
        )


@needs("paddle")
class TestPaddleStyleHalf(Base):
    def declare_case(self, api, **attributes):
        from optest import op_test

        members = {"test": None, "python_api": staticmethod(api), **attributes}
        return type("Case", (op_test.OpTest,), members)("test")

    def declare_scale_case(self, dtype, factor):
        x = uniform(11, 17, low=-1, high=1, dtype=dtype)
        return self.declare_case(
            lambda x, *_, **__: x * factor,
            op_type="scale",
            attrs={"scale": 2.0},
            inputs={"X": x},
            outputs={"Out": 2 * x},
        )

    def test_correct_api_passes(self):
        self.passes(self.declare_scale_case("float16", 2).check_output)

    def test_wrong_api_fails(self):
        for dtype in ("float16", "float32"):
            self.assert_fails(ValueMismatch, self.declare_scale_case(dtype, -5).check_output)

    def test_zeros_are_not_a_bfloat16_softmax(self):
        from optest.op_test import convert_float_to_uint16 as bits

        paddle, x = framework("paddle"), uniform(4, 1000, low=0, high=1, dtype="float32")
        y = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
        case = self.declare_case(
            lambda x: paddle.zeros_like(x), inputs={"X": bits(x)}, outputs={"Out": bits(y)}
        )
        self.assert_fails(ValueMismatch, case.check_output)
