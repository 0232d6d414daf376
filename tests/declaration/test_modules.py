"""Modules and Layers, as functions of their parameters and buffers."""

import copy
import functools

import numpy as np

from optest import Dense, Op
from optest.case.route import Route
from optest.execution.failures.general import GeneralReason
from optest.execution.failures.gradient import (
    GradientFailure,
    GradientReason,
)
from optest.execution.failures.output import (
    OTHER,
    AgainstReason,
    ImplementationGradientMismatch,
    PerturbedParameterFailure,
    ValueMismatch,
)
from tests.support import Base, declare, framework, match_failure, needs, uniform


class LayerWrapper:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x):
        return self.layer(x)


class ModuleTests:
    """Tests for torch and for Paddle."""

    def setUp(self):
        super().setUp()
        self.library = framework(self.backend)
        self.x = self.make_tensor(uniform(6, 4, dtype="f"))

    def make_gain(self, factor=1.0, momentum=0.1):
        """Return a module with a running mean, whose weight gradient is scaled by `factor`."""
        test = self

        class Gain(self.base):
            def __init__(self):
                super().__init__()
                self.w, self.calls, self.log = test.make_parameter(uniform(4, dtype="f")), 0, []
                self.register_buffer("mean", test.make_tensor(np.zeros(4, "f")))

            def forward(self, x):
                self.calls += 1
                self.log.append(1)
                self.mean = self.mean + momentum * (x.detach().mean(0) - self.mean)
                w = self.w.detach() + factor * (self.w - self.w.detach())
                return x * w * self.calls

        return Gain()

    def test_wrong_parameter_gradient_fails_for_each_access_path(self):
        def iterate_ops(module):
            self.layer = module
            yield "w", Op(module, (self.x,))
            yield "w", Op(module.forward, (self.x,))
            yield "w", Op(functools.partial(module), (self.x,))
            yield "w", declare(python_api=module, inputs={"x": Dense((6, 4))})
            yield "module.w", Op(lambda x: module(x), (self.x,))
            yield "layer.w", Op(lambda x: self.layer(x), (self.x,))
            yield "layer.w", Op(LayerWrapper(module), (self.x,))
            yield "m.w", Op(lambda m, x: m(x), (module, self.x))

        for _, op in iterate_ops(self.make_gain()):
            self.passes(op.check_grad)
        for name, op in iterate_ops(self.make_gain(1.01)):
            self.assert_fails(match_failure(GradientFailure, name=name), op.check_grad)
            self.passes(op.check_grad, no_grad_set=name)

    def test_module_is_restored(self):
        module = self.make_gain()
        w, mean = module.w, module.mean
        op = Op(module, (self.x,))
        self.assertEqual(self.passes(op.check_all).operator, "Gain")
        op.timeit_grad(iters=2)
        op.timeit_against(module, iters=2)
        self.assert_fails(
            match_failure(ValueMismatch, against=OTHER), op.check_against, lambda x: x
        )
        self.assertTrue(module.w is w and module.mean is mean and w.grad is None)
        self.assertEqual((module.calls, module.log, np.array(mean).any()), (0, [], False))

    def test_parameters_are_upcast(self):
        record = self.passes(Op(self.library.nn.Linear(4, 3), (self.x,)).check_output_stability)
        self.assertIn("float64", {difference.against for difference in record.differences})

    def test_another_module_shares_gradients_and_buffers(self):
        op = Op(self.make_gain(), (self.x,))
        self.passes(op.check_against, self.make_gain())
        self.assert_fails(
            match_failure(ImplementationGradientMismatch, name="w"),
            op.check_against,
            self.make_gain(2),
        )
        self.assert_fails(
            match_failure(ValueMismatch, name="mean"),
            op.check_against,
            self.make_gain(momentum=0.9),
        )
        self.assert_fails(
            match_failure(ValueMismatch, name="mean"), op.check_against, self.make_gain(momentum=0)
        )
        op.reference = self.make_gain(momentum=0.9)
        self.assert_fails(match_failure(ValueMismatch, name="mean"), op.check_output)

    def test_function_receives_parameters_by_closure_or_name(self):
        correct, wrong = self.make_gain(), self.make_gain(2)
        self.passes(Op(correct, (self.x,)).check_against, lambda x: x * correct.w)
        self.passes(Op(correct, (self.x,), reference=lambda x, w: x * w).check_output)
        for other in (lambda x: x * wrong.w, lambda x, w: x * w):
            self.assert_fails(
                match_failure(ImplementationGradientMismatch, name="w"),
                Op(wrong, (self.x,)).check_against,
                other,
            )
        w = correct.w.detach()
        record = self.passes(Op(correct, (self.x,)).check_against, lambda x: x * w)
        self.assert_skipped(AgainstReason.NO_GRADIENT_IN_OTHER, record, name="w")

    def test_parameter_outside_any_module_is_skipped(self):
        w = self.make_parameter(uniform(4, dtype="f"))
        record = self.passes(Op(lambda x: x * w, (self.x,)).check_grad)
        self.assert_skipped(GradientReason.UNDECLARED_PARAMETERS, record)
        self.assertEqual(self.passes(Op(lambda x, w: x * w, (self.x, w)).check_grad).skips, [])

    def test_constant_parameters_are_perturbed(self):
        class BiasBeforeGain(self.library.nn.LayerNorm):
            def forward(self, x):
                return super().forward(x) + self.bias * (self.weight - 1)

        op = Op(self.library.nn.LayerNorm(4), (self.x,), reference=self.library.nn.LayerNorm(4))
        self.passes(op.check_output)
        op.function = BiasBeforeGain(4)
        self.assert_fails(PerturbedParameterFailure, op.check_output)
        self.assert_fails(
            PerturbedParameterFailure, op.check_against, op.reference, gradients=False
        )

    def test_recurrent_and_checkpointed_layers_pass(self):
        linear = self.library.nn.Linear(4, 4)
        x = self.x.reshape([2, 3, 4])
        for function in (self.library.nn.LSTM(4, 3), lambda x: self.run_checkpointed(linear, x)):
            self.assertEqual(self.passes(Op(function, (x,), modes="eager").check_grad).skips, [])

    def test_a_module_that_grows_a_cache_can_be_timed(self):
        concatenate = self.library.concat

        class Cached(self.base):
            def forward(self, x):
                self.seen.append(x)
                return concatenate(self.seen)

        module = Cached()
        module.seen = []
        self.assertEqual(Op(module, (self.x,)).timeit_output(iters=3)[0].runs, 3)
        self.assertEqual(module.seen, [])

    def test_framework_modules_pass(self):
        nn = self.library.nn
        norm = nn.BatchNorm1d(4) if self.backend == "torch" else nn.BatchNorm1D(4)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), norm, nn.Tanh())
        op = Op(model, (self.x,), reference=copy.deepcopy(model))
        for check in (op.check_output, op.check_output_stability):
            self.passes(check)
        self.passes(op.check_against, op.reference)
        self.passes(op.check_grad)


@needs("torch")
class TestTorch(ModuleTests, Base):
    backend = "torch"
    base = property(lambda self: self.library.nn.Module)

    def make_tensor(self, array):
        return self.library.tensor(array)

    def make_parameter(self, array):
        return self.library.nn.Parameter(self.make_tensor(array))

    def run_checkpointed(self, module, x):
        from torch.utils.checkpoint import checkpoint

        return checkpoint(module, x, use_reentrant=True)

    def test_tied_weights_are_one_input(self):
        nn = self.library.nn
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        model[2].weight = model[0].weight
        self.passes(Op(model, (self.x,)).check_grad)
        self.refuses("unknown", Op(model, (self.x,)).check_grad, "2.weight")

    def test_traced_and_checkpointed_modules(self):
        from torch.utils.checkpoint import checkpoint

        nn = self.library.nn
        linear = nn.Linear(4, 4)
        for function in (
            self.library.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 3))),
            lambda x: checkpoint(linear, x, use_reentrant=False),
        ):
            self.assertEqual(self.passes(Op(function, (self.x,)).check_grad).skips, [])

    def test_reference_with_copied_parameter_is_not_its_oracle(self):
        class Float32Only(self.base):
            def forward(self, x):
                assert x.itemsize == 4
                return x * self.w

        module = Float32Only()
        module.w = self.make_parameter(uniform(4, dtype="f"))
        w = module.w.detach().double()
        self.passes(Op(module, (self.x,), reference=lambda x: x * w).check_grad)

    def test_a_lazy_module_is_refused(self):
        self.refuses("no values yet", Op(self.library.nn.LazyLinear(3), (self.x,)).check_grad)


@needs("paddle")
class TestPaddle(ModuleTests, Base):
    backend = "paddle"
    base = property(lambda self: self.library.nn.Layer)

    def make_tensor(self, array):
        return self.library.to_tensor(array)

    def make_parameter(self, array):
        initializer = self.library.nn.initializer.Assign(array)
        return self.library.create_parameter(
            array.shape, "float32", default_initializer=initializer
        )

    def run_checkpointed(self, module, x):
        from paddle.distributed.fleet.utils import recompute

        return recompute(module, x, preserve_rng_state=False)

    def test_eager_code_skips_static_route(self):
        paddle, w = self.library, self.make_tensor(uniform(6, 4, dtype="f", seed=1))
        half = self.make_tensor(np.float32(0.5))

        class Twice(paddle.autograd.PyLayer):
            forward = staticmethod(lambda ctx, x: 2 * x)
            backward = staticmethod(lambda ctx, dy: 2 * dy)

        apply = Twice.apply
        for function in (
            apply,
            lambda x: Twice.apply(x),
            lambda x: x * (1 + w),
            lambda x: x - (-w),
            lambda x: x * w[0],
            lambda x: paddle.matmul(x, w, transpose_y=True),
            lambda x: paddle.scale(x, half),
        ):
            op = Op(function, (self.x,))
            record = self.passes(op.check_grad)
            self.assertEqual(record.routes, [("cpu", "eager")])
            static = Route("cpu", "static")
            self.assert_skipped(GeneralReason.UNAVAILABLE_ROUTE, record, route=static)
        self.assertEqual(float((w + 1 - w).mean()), 1)
        self.assertEqual(Op(apply, (self.x,)).check_grad().operator, "Twice")
