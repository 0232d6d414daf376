import sys
import threading
import time
import unittest
from unittest import mock

import numpy as np

from optest import Dense, Op
from optest.execution.failures.edge import EdgeReason, SizeLimit
from optest.isolation.crash import Crash
from tests.checks.edge.support import EdgeTestCase
from tests.support import framework, needs, tampered


def zero_from(first_index, gradient):
    gradient[..., first_index:] = 0
    return gradient


class TestGradientsAtLargeSizes(EdgeTestCase):
    def test_detects_gradient_fault_past_each_threshold(self):
        for first_index, length in ((4096, 4097), (65535, 70001)):
            op = Op(lambda x: x * x, (Dense((4, 6), low=0.5, high=2),), reference=np.square)
            op.backward = lambda x, dy, index=first_index: zero_from(index, 2 * x * dy)
            self.assert_gradient_fails(op, "sizes", label=f"length {length}")

    @needs("torch")
    def test_softmax_reaches_the_largest_size(self):
        identity = tampered("torch", lambda gradient: zero_from(65535, gradient))
        op = Op(lambda x: identity(x).softmax(-1), (Dense((4, 6)),), backend="torch")
        self.assert_gradient_fails(op, "sizes", label="length 70001")


class TestLimits(EdgeTestCase):
    def assert_limited(self, op, **values):
        record = self.passes(op.check_edge_cases, "sizes")
        return self.assert_skipped(EdgeReason.SIZE_BUDGET, record, **values).values["new_lengths"]

    def test_fused_attention_is_limited_without_a_reference(self):
        attention = framework("torch").nn.functional.scaled_dot_product_attention
        op = Op(attention, [Dense((1, 1, 5, 4), low=-1, high=1)] * 3)
        self.assertEqual(self.assert_limited(op, length=5, limit=SizeLimit.PAIRWISE_WORK), [70001])

    def test_hang_on_a_long_axis_fails(self):
        def negate(x):
            return -x if len(x) < 2000 else threading.Event().wait()

        op = Op(negate, (Dense(6),), reference=np.negative)
        self.enter(mock.patch("optest.execution.monitor.perf_counter", return_value=0.0))
        self.assert_kind_fails(op, "sizes", Crash, label="length 4097", timeout=3)

    def test_predicted_timeout_is_a_skip(self):
        def negate(x):
            time.sleep(0.02 if len(x) == 1025 else 0)
            return -x if len(x) < 2000 else threading.Event().wait()

        op = Op(negate, (Dense(6),), reference=np.negative)
        record = self.passes(op.check_edge_cases, "sizes", timeout=3)
        self.assert_skipped(
            EdgeReason.SIZE_BUDGET, record, new_lengths=[4097, 70001], limit=SizeLimit.TIMEOUT
        )

    def test_quadratic_python_loop_is_limited(self):
        def sum_prefixes(x):
            return np.array([sum(float(value) for value in x[: i + 1]) for i in range(len(x))])

        op = Op(np.cumsum, (Dense(6),), reference=sum_prefixes)
        self.assertEqual(self.assert_limited(op, limit=SizeLimit.PYTHON_LINES), [4097, 70001])

    @unittest.skipUnless(sys.platform == "linux", "the memory limit needs Linux")
    def test_quadratic_intermediate_is_limited(self):
        def rank(x):
            return (x[:, None] > x).sum(1)

        op = Op(rank, (Dense(6),), reference=rank)
        self.assertEqual(self.assert_limited(op, limit=SizeLimit.MEMORY), [70001])
