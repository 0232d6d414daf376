"""A kernel on NumPy arrays with its own backward, as one behind ctypes or CuPy would be."""

import numpy as np

import optest


def swish(x):
    return x / (1 + np.exp(-x))


def swish_backward(x, dy):
    gate = 1 / (1 + np.exp(-x))
    return dy * gate * (1 + x * (1 - gate))


@optest.cases(dtype=["float64", "float32"], shape=[(), (3, 5), (200, 300)])
class TestSwish(optest.BenchmarkSuite):
    backend, python_api, backward = "numpy", swish, swish_backward

    def setUp(self):
        self.inputs = {"x": optest.Dense(self.shape, self.dtype, low=-6, high=6)}

    def test(self):
        self.check_grad()
        self.check_output_stability()
        self.timeit_against(np.tanh, iters=30)
