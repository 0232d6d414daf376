"""Explicit casts are the identity in the float64 run of an eager Paddle function."""

import os
from unittest import mock

import numpy as np

from optest import Op
from optest.execution.oracles import rerun_upcast
from tests.backends.matchers import match_gradient
from tests.support import Base, framework, tampered, uniform

paddle = framework("paddle")


class TestCasts(Base):
    def setUp(self):
        super().setUp()
        self.enter(mock.patch.dict(os.environ, OPTEST_ISOLATION="off"))
        self.x = uniform(4, 8, dtype="float32")

    def run_in_float64(self, function):
        outputs = []

        def run_upcast(context):
            runs = context.on_each_route(context.run)
            outputs.append(rerun_upcast(runs[0]).arrays["out"])

        Op(function, self.x, backend="paddle", modes="eager").run_check(run_upcast)
        return outputs[0]

    def test_cast_is_the_identity(self):
        for cast in (lambda x: x.astype("float32"), lambda x: paddle.cast(x, paddle.float32)):
            output = self.run_in_float64(lambda x, cast=cast: cast(x).exp().astype(x.dtype))
            np.testing.assert_allclose(output, np.exp(self.x.astype("float64")), rtol=1e-14)

    def test_raw_memory_is_never_read_after_an_overridden_cast(self):
        for read_memory in (lambda y: y.numpy(), lambda y: y.data_ptr(), np.asarray):
            dtypes = set()

            def compute_exp(x, read_memory=read_memory, dtypes=dtypes):
                y = x.astype("float32")
                read_memory(y)
                dtypes.add(y.dtype)
                return y.exp().astype(x.dtype)

            self.run_in_float64(compute_exp)
            self.assertEqual(dtypes, {paddle.float32})

    def test_gradient_through_a_cast(self):
        def normalize_rows(x):
            y = x.astype("float32")
            return (y * (y.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).astype(x.dtype)

        op = Op(normalize_rows, self.x, backend="paddle")
        self.assertLess(self.passes(op.check_grad).details["resolution"], 1e-3)
        identity = tampered("paddle", lambda grad: grad * 1.001)
        op.function = lambda x: normalize_rows(identity(x))
        self.assert_fails(match_gradient(), op.check_grad)
