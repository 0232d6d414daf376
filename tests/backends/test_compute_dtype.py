"""`compute_dtype`, as it is declared and as autocast selects it."""

from functools import partial

import numpy as np

from optest import Op, check
from optest.arrays.dtypes import TFLOAT32, as_dtype, get_precision
from optest.execution.oracles import get_reference_oracle, rerun_upcast
from tests.backends.matchers import match_gradient, match_value
from tests.support import Base, declare, framework, tampered, uniform

BFLOAT16 = get_precision(as_dtype("bfloat16"))


def list_runs(op):
    """Return the declared run, the float64 run and the reference run of the last route."""
    runs = []

    def collect_runs(context, kernel):
        run = context.run(kernel)
        runs[:] = run, rerun_upcast(run), get_reference_oracle(run).run

    op.run_check(lambda context: context.on_each_route(partial(collect_runs, context)))
    return runs


def list_precisions(op):
    return [run.compute_precision for run in list_runs(op)]


def multiply_in_half(x, y):
    return x.astype("float16").astype(x.dtype) @ y.astype("float16").astype(y.dtype)


class TestDeclaredComputeDtype(Base):
    def setUp(self):
        super().setUp()
        self.args = uniform(16, 64, dtype="float32"), uniform(64, 16, dtype="float32", seed=1)

    def test_it_sets_the_tolerance(self):
        op = Op(multiply_in_half, self.args, reference=np.matmul)
        self.assert_fails(match_value(), op.check_output)
        for compute_dtype in ("float16", np.float16, "tfloat32"):
            op.compute_dtype = compute_dtype
            self.passes(op.check_output)
        op.function = lambda x, y: multiply_in_half(x, y) * 1.01
        self.assert_fails(match_value(), op.check_output)

    def test_class_attribute(self):
        inputs = dict(zip("xy", self.args, strict=True))
        suite = declare(backend="numpy", python_api=multiply_in_half, inputs=inputs)
        suite.reference, suite.compute_dtype = np.matmul, "tfloat32"
        self.assertEqual(list_precisions(suite), [TFLOAT32, None, None])

    def test_invalid_value(self):
        for value in ("tf32", "int8", 16):
            op = Op(np.matmul, self.args, compute_dtype=value)
            self.refuses("compute_dtype", op.check_output_stability)

    def test_tfloat32_switches_tf32_on(self):
        torch, seen = framework("torch"), []

        def record_precision(x):
            seen.append(torch.backends.cuda.matmul.fp32_precision)
            return x * 2

        op = Op(record_precision, torch.ones(2), compute_dtype="tfloat32")
        op.run_check(lambda context: context.on_each_route(context.run))
        self.assertEqual(set(seen), {"tf32"})


class TestTorchAutocast(Base):
    def setUp(self):
        super().setUp()
        torch = self.torch = framework("torch")
        self.autocast = partial(torch.autocast, "cpu", torch.bfloat16)
        self.enter(torch.random.fork_rng([]))
        torch.manual_seed(0)
        self.args = torch.randn(16, 64), torch.randn(64, 64) / 8

    @staticmethod
    def apply_residual_linear(x, weight):
        return x + x @ weight.T

    def test_region_inside_the_kernel(self):
        reference = self.apply_residual_linear
        self.passes(check, self.autocast()(reference), self.args, reference=reference)

    def test_module_that_returns_bfloat16(self):
        torch = self.torch
        layer = torch.nn.Linear(64, 128)

        def apply_with_autocast(x):
            with torch.autocast("cpu", torch.bfloat16):
                return layer(x)

        self.passes(check, apply_with_autocast, self.args[:1], reference=layer)

    def test_region_around_the_check(self):
        with self.autocast():
            self.passes(check, self.apply_residual_linear, self.args, skip="edge_cases")
            self.assertTrue(self.torch.is_autocast_enabled("cpu"))

    def test_wrong_kernel_fails(self):
        function = self.autocast()(self.apply_residual_linear)
        op = Op(lambda x, w: function(x, w) * 1.03, self.args, reference=function)
        self.assert_fails(match_value(), op.check_output)
        identity = tampered("torch", lambda grad: grad * 1.03)
        op = Op(lambda x, w: function(identity(x), w), self.args)
        self.assert_fails(match_gradient(), op.check_grad)

    def test_reference_and_float64_run_disable_it(self):
        torch, enter_region = self.torch, self.torch.autocast.__enter__

        def get_autocast_state(x):
            return torch.full_like(x, torch.is_autocast_enabled("cpu"))

        def assert_only_kernel_has_autocast(function):
            runs = list_runs(Op(function, torch.ones(1), reference=function))
            self.assertEqual([run.arrays["out"].item() for run in runs], [1, 0, 0])
            self.assertEqual([run.compute_precision for run in runs], [BFLOAT16, None, None])

        assert_only_kernel_has_autocast(self.autocast()(get_autocast_state))
        with self.autocast():
            assert_only_kernel_has_autocast(get_autocast_state)
        self.assertIs(torch.autocast.__enter__, enter_region)

    def test_region_without_effect_keeps_the_tolerance(self):
        for region, x in [
            (self.autocast(enabled=False), self.args[0]),
            (self.autocast(), self.args[0].double()),
        ]:
            op = Op(region(lambda x: x * 1.001), x, reference=lambda x: x)
            self.assert_fails(match_value(), op.check_output)

    def test_function_that_was_compiled_before_the_check(self):
        torch = self.torch

        def apply_with_autocast(x, weight):
            with torch.autocast("cpu", torch.bfloat16):
                return x + x @ weight.T

        self.addCleanup(torch.compiler.reset)
        compiled = torch.compile(apply_with_autocast, backend="aot_eager")
        compiled(*self.args)
        op = Op(compiled, self.args, reference=self.apply_residual_linear)
        self.assertEqual(list_precisions(op), [BFLOAT16, None, None])


class TestPaddleAutoCast(Base):
    def setUp(self):
        super().setUp()
        self.paddle = framework("paddle")
        self.x = self.paddle.to_tensor(uniform(4, 4, dtype="float32"))

    def test_region_in_a_program(self):
        """On the CPU, `auto_cast` has an effect only there."""
        paddle = self.paddle
        if paddle.__version__.startswith("2."):
            self.skipTest("Paddle 2 has no auto_cast in a program")

        def compute_sine(x):
            with paddle.amp.auto_cast(dtype="bfloat16"):
                return x.sin()

        for mode, expected in [("eager", None), ("static", BFLOAT16)]:
            op = Op(compute_sine, self.x, reference=paddle.sin, modes=mode)
            self.assertEqual(list_precisions(op), [expected, None, None])

    def test_eager_region(self):
        paddle, levels = self.paddle, self.paddle.base.core.AmpLevel
        tracer = paddle.base.framework._dygraph_tracer()

        def set_region(level, dtype):  # as `auto_cast` does on a device
            tracer._amp_level, tracer._amp_dtype = level, dtype

        def get_autocast_state(x):
            return paddle.full_like(x, float(tracer._amp_level != levels.O0))

        def enter_region(x):
            set_region(levels.O1, "bfloat16")
            state = get_autocast_state(x)
            set_region(levels.O0, "float32")
            return state

        def assert_only_kernel_has_autocast(function):
            runs = list_runs(Op(function, self.x, reference=function, modes="eager"))
            self.assertEqual([run.arrays["out"].max() for run in runs], [1, 0, 0])
            self.assertEqual([run.compute_precision for run in runs], [BFLOAT16, None, None])

        self.addCleanup(set_region, levels.O0, "float32")
        assert_only_kernel_has_autocast(enter_region)
        set_region(levels.O1, "bfloat16")
        assert_only_kernel_has_autocast(get_autocast_state)
        self.assertEqual(tracer._amp_level, levels.O1)
