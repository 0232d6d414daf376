"""A function that the user has compiled runs compiled in every check."""

import pickle
from functools import partial

import optest
from optest import Dense, Op, backends
from optest.checks.allocations import check_allocations
from optest.execution.failures.general import GeneralReason
from optest.execution.failures.output import OutputReason, ValueMismatch
from optest.isolation.serialization import serialize
from tests.support import Base, framework, needs

MAX_CORRECT_WIDTH = 1024


def is_compiled_after_run(op):
    verdicts = []

    def check(context):
        context.on_each_route(context.run)
        verdicts.append(context.backend.is_compiled(context.case))

    op.run_check(check)
    return verdicts[0]


@needs("torch")
class TestTorchCompile(Base):
    def setUp(self):
        super().setUp()
        self.torch = framework("torch")
        self.torch.compiler.reset()

    def compile_scaled_silu(self, wide_factor=1.5):
        """Simulate a miscompilation for a last dimension above MAX_CORRECT_WIDTH."""
        torch = self.torch

        def apply_scaled_silu(x, weight):
            output = torch.nn.functional.silu(x * weight)
            if torch.compiler.is_compiling() and x.ndim and x.shape[-1] > MAX_CORRECT_WIDTH:
                return output * wide_factor
            return output

        return torch.compile(apply_scaled_silu, backend="eager")

    def make_op(self, function, width=256):
        torch = self.torch
        return Op(
            function,
            (torch.randn(16, width), torch.randn(width)),
            reference=lambda x, weight: torch.nn.functional.silu(x * weight),
        )

    def test_check_detects_fault_in_compiled_graph(self):
        with self.assertRaises(optest.CheckFailure) as caught:
            self.make_op(self.compile_scaled_silu()).check_all()
        self.assertNotIsInstance(caught.exception, optest.CannotVerify)
        self.assertEqual(list(caught.exception.failure.failures), ["check_edge_cases"])

    def test_correct_function_passes_in_worker(self):
        op = self.make_op(self.compile_scaled_silu(1.0))
        record = self.passes(op.check_edge_cases, "size_one")
        self.assert_not_skipped(GeneralReason.NO_ISOLATION, record)

    def test_allocation_check_is_skipped(self):
        def check(context):
            context.on_each_route(context.run)
            context.on_each_route(partial(check_allocations, context))

        record = self.make_op(self.compile_scaled_silu()).run_check(check)
        self.assert_skipped(OutputReason.ALLOCATIONS_OF_COMPILED, record)

    def test_inner_function_is_compiled_after_earlier_recompile_limit(self):
        torch, compiled = self.torch, self.compile_scaled_silu()
        with torch._dynamo.config.patch(recompile_limit=1):
            for dtype in (torch.float16, torch.float64):
                compiled(torch.ones(2, dtype=dtype), torch.ones(2, dtype=dtype))
        op = self.make_op(lambda x, weight: compiled(x, weight), MAX_CORRECT_WIDTH + 1)
        self.assert_fails(ValueMismatch, op.check_output)

    def test_is_compiled(self):
        compiled = self.compile_scaled_silu()
        self.assertTrue(is_compiled_after_run(self.make_op(compiled)))
        self.assertTrue(is_compiled_after_run(self.make_op(lambda x, w: compiled(x, w) + 0)))
        self.assertFalse(is_compiled_after_run(self.make_op(lambda x, w: x * w)))

    def test_local_function_and_module_are_picklable(self):
        torch, width = self.torch, MAX_CORRECT_WIDTH + 1
        backends.load("torch")
        inputs = torch.ones(2, width), torch.ones(width)
        function = self.compile_scaled_silu()
        restored = pickle.loads(serialize(function, [], False))
        self.assertTrue(torch.equal(restored(*inputs), function(*inputs)))
        for compile_function in (torch.compile, partial(torch.compile, backend="aot_eager")):
            module = compile_function(torch.nn.Linear(width, 2))
            self.assertIs(type(pickle.loads(serialize(module, [], False))), type(module))
        restored = pickle.loads(serialize(module, [], False))
        self.assertTrue(torch.equal(restored(inputs[0]), module(inputs[0])))

    def test_module_passes_after_earlier_backward(self):
        torch = self.torch
        layers = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))
        module = torch.compile(layers, backend="aot_eager")
        module(torch.randn(3, 8, requires_grad=True)).sum().backward()
        self.passes(Op(module, (torch.randn(3, 8),)).check_all, skip="edge_cases")


@needs("jax")
class TestJaxJit(Base):
    def test_is_compiled(self):
        jax = framework("jax")
        jitted, tanh = jax.jit(lambda x: x * 2), jax.numpy.tanh
        for function, expected in [
            (jitted, True),
            (lambda x: jitted(x), True),
            (lambda x: tanh(x), False),
        ]:
            op = Op(function, (Dense(3),), backend="jax")
            self.assertIs(is_compiled_after_run(op), expected)

    def test_local_function_runs_in_worker(self):
        op = Op(framework("jax").jit(lambda x: x * 2), (Dense(3),), backend="jax")
        record = self.passes(op.check_edge_cases, "size_one")
        self.assert_not_skipped(GeneralReason.NO_ISOLATION, record)
