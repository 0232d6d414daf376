"""Reference runs are shared within one job, and never between jobs."""

import os
from unittest import mock

import numpy as np

from optest import Op, Refusal
from optest.execution.oracles import get_reference_oracle, run_reference
from optest.execution.run_cache import MAX_ENTRIES
from tests.backends.matchers import match_gradient, match_value
from tests.support import Base, framework, tampered, uniform


class TestReferenceProvider(Base):
    def setUp(self):
        super().setUp()
        self.enter(mock.patch.dict(os.environ, OPTEST_ISOLATION="off"))
        self.x, self.calls = uniform(4, 8, dtype="float32"), []

    def trace_declared_calls(self, function):
        def call_traced(x):
            if np.array_equal(x.tolist(), self.x):
                self.calls.append(str(x.dtype))
            return function(x)

        return call_traced

    def test_check_all_runs_reference_once_on_declared_inputs(self):
        torch = framework("torch")
        reference = self.trace_declared_calls(torch.sin)
        op = Op(lambda x: x.sin(), (torch.from_numpy(self.x),), reference=reference)
        self.passes(op.check_all, skip="edge_cases")
        self.assertEqual(self.calls, ["torch.float64"])
        identity = tampered("torch", lambda grad: grad * 1.01)
        op.function = lambda x: identity(x).sin()
        self.assert_fails(match_gradient(), op.check_all, skip="edge_cases")

    def test_reference_that_refuses_tracking_is_used(self):
        torch = framework("torch")
        op = Op(lambda x: x.sin() * 1.001, (torch.from_numpy(self.x),))
        op.reference = lambda x: torch.from_numpy(np.sin(x.numpy()))
        self.assert_fails(match_value(), op.check_all, skip="edge_cases")

    def test_later_check_sees_changed_input_array(self):
        op = Op(lambda x: np.abs(x), (np.ones(4, "float32"),), reference=np.positive)
        self.passes(op.check_output)
        op.args[0][...] = -1
        self.assert_fails(match_value(), op.check_output)

    def test_cache_is_bounded_and_keeps_declared_inputs(self):
        derived_calls = []

        def check_route(context, kernel):
            first = context.run(kernel)
            get_reference_oracle(first)
            derived = [first.again({"x": self.x + k}) for k in range(1, MAX_ENTRIES + 2)]
            for run in (*derived, first, derived[-1], derived[0]):
                get_reference_oracle(run)

        reference = self.trace_declared_calls(lambda x: derived_calls.append(1) or x)
        op = Op(lambda x: x, (self.x,), reference=reference)
        op.run_check(lambda context: context.on_each_route(lambda k: check_route(context, k)))
        self.assertEqual((len(self.calls), len(derived_calls)), (1, MAX_ENTRIES + 3))

    def test_floating_point_trap_is_not_hidden_by_an_earlier_run(self):
        def check(context):
            [run] = context.on_each_route(context.run)
            get_reference_oracle(run)
            with np.errstate(over="raise"), self.assertRaises(Refusal):
                run_reference(context.case, run.inputs, context.record)
            self.assertIsNotNone(get_reference_oracle(run))

        Op(lambda x: x, (np.array([1e4]),), reference=np.exp).run_check(check)
