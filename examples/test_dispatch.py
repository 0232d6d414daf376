"""Long chains of tiny operators, whose time is all dispatch, through each of Paddle's routes.

Each is checked at a short length with round numbers, and at full length with constants that keep
it finite.
"""

import numpy as np
import paddle
from paddle import _legacy_C_ops

import optest

MODES = ["eager", "traced", "static"]


def make_constant(value, shape=(2, 2)):
    return np.full(shape, value, "float32")


class ChainTests:
    def test_speed(self):
        self.check_output()
        self.timeit_output(iters=3)
        self.timeit_grad(iters=3)


@optest.cases(modes=MODES)
class TestScale(ChainTests, optest.BenchmarkSuite):
    op_type, python_api, repeat = "scale", paddle.scale, 4000
    inputs, attrs, outputs = (
        {"X": make_constant(5)},
        {"scale": 0.5, "bias": 3.0},
        {"Out": make_constant(6)},
    )

    def test_accuracy(self):
        self.repeat, self.attrs, self.outputs = (
            10,
            {"scale": 2.0, "bias": 3.0},
            {"Out": make_constant(8189)},
        )
        self.check_output()
        self.check_grad(
            user_defined_grads=make_constant(1024), user_defined_grad_outputs=make_constant(1)
        )


@optest.cases(modes=MODES)
class TestMatmul(ChainTests, optest.BenchmarkSuite):
    op_type, python_api, repeat = "matmul_v2", paddle.matmul, 500
    inputs, outputs = {"X": make_constant(1), "Y": make_constant(0.5)}, {"Out": make_constant(1)}

    def test_accuracy(self):
        self.repeat, self.inputs, self.outputs = (
            2,
            {"X": make_constant(1), "Y": make_constant(2)},
            {"Out": make_constant(16)},
        )
        self.check_output()
        self.check_grad(
            user_defined_grads=[make_constant(16), make_constant(16)],
            user_defined_grad_outputs=make_constant(1),
        )


def apply_layer(x, weight, bias):
    return paddle.matmul(x, weight) + bias


def apply_legacy_layer(x, weight, bias):
    return _legacy_C_ops.elementwise_add(_legacy_C_ops.matmul_v2(x, weight), bias)


@optest.cases(
    route={
        "eager": ("eager", apply_layer),
        "legacy": ("eager", apply_legacy_layer),
        "static": ("static", apply_layer),
    }
)
class TestMlp(ChainTests, optest.BenchmarkSuite):
    """300 layers that share their weights. Each halves its input and adds 1."""

    repeat = 300
    inputs = {
        "x": make_constant(1, (4, 16)),
        "weight": make_constant(1 / 32, (16, 16)),
        "bias": make_constant(1, 16),
    }
    outputs = {"y": make_constant(2, (4, 16))}

    def setUp(self):
        self.modes, self.python_api = self.route

    def test_accuracy(self):
        self.repeat, self.outputs = 3, {"y": make_constant(1.875, (4, 16))}
        self.check_output()
        self.check_grad()
