"""addcmul in Paddle against PyTorch's: values, gradients and time, by dtype and broadcast."""

import unittest

import optest

try:
    import torch
except ImportError:
    raise unittest.SkipTest("torch is not installed") from None


def addcmul(x, left, right, value):
    return x + left * right * value


@optest.cases(
    dtype=["float64", "float32", "int64", "int32"], broadcast=[None, "x", "left", "right"]
)
class TestAddcmul(optest.BenchmarkSuite):
    def setUp(self):
        value = 3 if "int" in self.dtype else 9.99
        shapes = dict.fromkeys(["x", "left", "right"], (100, 100, 100))
        shapes |= {self.broadcast: (100, 100)} if self.broadcast else {}
        self.python_api, self.attrs = addcmul, {"value": value}
        self.inputs = {k: optest.Dense(shape, self.dtype, -9, 9) for k, shape in shapes.items()}
        self.other = lambda *tensors: torch.addcmul(*tensors, value=value)

    def test_values(self):
        self.check_against(self.other, backend="torch")

    def test_time(self):
        self.timeit_against(self.other, backend="torch", iters=20)
