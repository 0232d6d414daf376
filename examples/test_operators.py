"""Built-in Paddle operators, declared by `op_type`."""

import numpy as np
import paddle

from optest import BenchmarkSuite, Dense


class AllChecks:
    """Every check and timer, for the suites below."""

    def test_output(self):
        self.check_output()

    def test_grad(self):
        self.check_grad()

    def test_stability(self):
        self.check_output_stability()

    def test_speed(self):
        self.timeit_output(iters=100)
        self.timeit_grad(iters=100)


class TestSum(AllChecks, BenchmarkSuite):
    """One slot that takes a list."""

    def setUp(self):
        terms = np.random.random((3, 300, 400)).astype("float32")
        self.op_type = "sum"
        self.inputs = {"X": [(f"x{i}", term) for i, term in enumerate(terms)]}
        self.outputs = {"Out": terms.sum(0)}


class TestMatmul(AllChecks, BenchmarkSuite):
    """Shapes and a reference, instead of arrays."""

    op_type = "matmul_v2"
    inputs = {"X": Dense((64, 128), low=-1), "Y": Dense((32, 128), low=-1)}
    attrs = {"trans_y": True}

    def reference(self, x, y, trans_y):
        return x @ y.T

    def test_speed(self):
        self.timeit_output(flops=2 * 64 * 128 * 32)


class TestSoftmax(AllChecks, BenchmarkSuite):
    """With `python_api` beside it, the public function is checked too."""

    op_type = "softmax"
    python_api = paddle.nn.functional.softmax
    inputs = {"X": Dense((16, 1000), low=-8, high=8)}
    attrs = {"axis": -1}

    def reference(self, x, axis):
        return np.exp(x - np.logaddexp.reduce(x, axis, keepdims=True))


class TestConv2d(AllChecks, BenchmarkSuite):
    op_type = "conv2d"
    inputs = {"Input": Dense((2, 3, 16, 16), low=-1), "Filter": Dense((8, 3, 3, 3), low=-1)}
    attrs = {"strides": [2, 2]}

    def reference(self, image, filters, strides):
        windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (2, 3))
        return np.einsum("nchwij,ocij->nohw", windows[:, :, :: strides[0], :: strides[1]], filters)


class TestLayerNorm(AllChecks, BenchmarkSuite):
    """Mean and Variance are intermediate outputs, and need not be declared."""

    op_type = "layer_norm"
    inputs = {"X": Dense((8, 64)), "Scale": Dense(64), "Bias": Dense(64)}
    attrs = {"epsilon": 1e-5, "begin_norm_axis": 1}

    def reference(self, x, scale, bias, epsilon, begin_norm_axis):
        centered = x - x.mean(1, keepdims=True)
        return centered / np.sqrt(x.var(1, keepdims=True) + epsilon) * scale + bias

    def test_grad(self):
        # Paddle's CPU kernel is wrong when X alone requires a gradient:
        # see docs/paddle-faults.md.
        self.check_grad(each_alone=False)


class TestTopK(AllChecks, BenchmarkSuite):
    """Two outputs, one of them integers."""

    def setUp(self):
        x = np.random.random((10, 50))
        order = np.argsort(-x, 1)[:, :3]
        self.op_type = "top_k_v2"
        self.inputs = {"X": x}
        self.attrs = {"k": 3}
        self.outputs = {"Out": np.take_along_axis(x, order, 1), "Indices": order}
