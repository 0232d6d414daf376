"""Small kernels, in common styles, on which a checker easily gives the wrong verdict."""

import textwrap

import numpy as np

import optest
from optest import Dense
from optest.execution.failures.gradient import (
    GradientReason,
    MissingGradient,
)
from tests.support import ROOT, framework, python

torch, paddle = framework("torch"), framework("paddle")
F = torch.nn.functional


class ProductWithoutUnbroadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        return (dy * b).view(a.shape), (dy * a).view(b.shape)


class EdgeBackwardRaises(optest.OpTest):
    backend, reference = "torch", np.multiply
    inputs = {"a": Dense((4, 6)), "b": Dense((4, 6))}

    def test_control_correct_product_passes(self):
        self.python_api = torch.mul
        self.check_edge_cases(only="broadcast")

    def test_backward_that_raises_on_broadcast_fails(self):
        self.python_api = lambda a, b: ProductWithoutUnbroadcast.apply(a, b)
        self.assertRaises(optest.CheckFailure, self.check_edge_cases, only="broadcast")


REFUSED = (optest.CheckFailure, optest.DeclarationError)


class MisspeltAttribute(optest.OpTest):
    backend, inputs = "numpy", {"x": Dense((4, 6))}

    def python_api(self, x, axis=-1):
        return x.cumsum(-1)  # wrong: it ignores axis

    def reference(self, x, axis=-1):
        return x.cumsum(axis)

    def test_control_attrs(self):
        self.attrs = {"axis": 0}
        self.assertRaises(REFUSED, self.check_output)

    def test_attr_is_refused(self):
        self.attr = {"axis": 0}
        self.assertRaises(REFUSED, self.check_output)

    def test_control_places(self):
        self.places = "gpu"
        self.assertRaises(REFUSED, self.check_output)

    def test_place_gpu_does_not_pass_on_the_cpu(self):
        self.place = "gpu"
        self.assertRaises(REFUSED, self.check_output)


def make_batch_norm(momentum):
    return lambda x, mean, var: F.batch_norm(x, mean, var, training=True, momentum=momentum)


class InPlaceState(optest.OpTest):
    backend, inplace = "torch", ["mean", "var"]
    inputs = {"x": Dense((16, 4)), "mean": Dense(4), "var": Dense(4)}

    def compare_with_default(self):
        self.check_against(make_batch_norm(0.1), gradients=False)

    def test_control_same_momentum_passes(self):
        self.python_api = make_batch_norm(0.1)
        self.compare_with_default()

    def test_running_statistics_with_inverted_momentum_fail(self):
        self.python_api = make_batch_norm(0.9)
        self.assertRaises(optest.CheckFailure, self.compare_with_default)


class ReferenceDict(optest.OpTest):
    backend, inputs, outputs = "numpy", {"x": Dense((4, 16))}, {"mean": None, "var": None}

    def reference(self, x):
        return {"var": x.var(-1), "mean": x.mean(-1)}

    def test_the_reference_as_its_own_kernel_passes(self):
        self.python_api = self.reference
        self.check_output()


class SavedState(optest.OpTest):
    backend, inputs = "numpy", {"x": Dense((4, 16))}

    def python_api(self, x):
        self.saved = np.tanh(x)
        return self.saved

    def test_control_recomputing_backward_passes(self):
        self.backward = lambda x, dy: dy * (1 - np.tanh(x) ** 2)
        self.check_grad()

    def test_backward_from_the_saved_output_passes(self):
        self.backward = lambda x, dy: (dy * (1 - self.saved**2)).astype(x.dtype)
        self.check_grad()


def make_random_op(draw, saves_draw):
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.factor = draw(x)
            return x * ctx.factor

        @staticmethod
        def backward(ctx, dy):
            return dy * (ctx.factor if saves_draw else draw(dy))

    return lambda x: Noisy.apply(x)


class FreshDraws(optest.OpTest):
    backend, inputs = "torch", {"x": Dense((16, 16))}

    def assert_requires_saved_draw(self, draw):
        self.python_api = make_random_op(draw, True)
        self.check_grad()
        self.python_api = make_random_op(draw, False)
        self.assertRaises(optest.CheckFailure, self.check_grad)

    def test_dropout_with_a_new_mask_in_the_backward_fails(self):
        self.assert_requires_saved_draw(lambda x: torch.rand(x.shape) > 0.5)


class Gain(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.w, self.factor = torch.nn.Parameter(torch.linspace(1, 2, 8)), factor

    def forward(self, x):
        return x * (self.w.detach() + self.factor * (self.w - self.w.detach()))


def run_script(source):
    return python("-c", textwrap.dedent(source), cwd=ROOT).returncode


class Modules(optest.OpTest):
    backend, inputs = "torch", {"x": Dense((4, 8))}

    def test_control_correct_module_passes(self):
        self.python_api = Gain(1)
        self.check_grad()

    def test_wrong_weight_gradient_fails(self):
        self.python_api = Gain(-7)
        self.assertRaises(optest.CheckFailure, self.check_grad)

    def test_correct_paddle_layer_passes(self):
        status = run_script("""
            import optest, paddle, unittest
            class Scale(paddle.nn.Layer):
                def __init__(self):
                    super().__init__()
                    self.w = self.create_parameter([8])
                def forward(self, x):
                    return x * (1 + self.w)
            class Test(optest.OpTest):
                python_api, inputs = Scale(), {"x": optest.Dense((4, 8))}
                def test(self):
                    self.check_output_stability()
                    self.check_grad()
            unittest.main()""")
        self.assertEqual(status, 0)


class PaddleDeclarations(optest.OpTest):
    def test_max_input_is_not_passed_as_min(self):
        self.python_api, self.inputs = (
            paddle.clip,
            {"x": Dense((4, 3)), "max": np.array(0.5, "float32")},
        )
        self.reference, self.modes = lambda x, max: np.minimum(x, max), ["eager"]
        self.check_output()

    def test_correct_py_layer_passes(self):
        class Twice(paddle.autograd.PyLayer):
            forward = staticmethod(lambda ctx, x: 2 * x)
            backward = staticmethod(lambda ctx, dy: 2 * dy)

        self.python_api, self.inputs, self.reference = Twice.apply, {"x": Dense(5)}, lambda x: 2 * x
        self.check_output()
        self.check_grad()

    def test_leaky_relu_with_its_attribute_passes(self):
        self.op_type, self.attrs, self.inputs = (
            "leaky_relu",
            {"alpha": 0.1},
            {"X": Dense((4, 5), low=-1)},
        )
        self.reference = lambda x, alpha: np.where(x > 0, x, alpha * x)
        self.check_output()


class TorchConventions(optest.OpTest):
    backend, inputs = "torch", {"x": Dense((4, 8), low=-1)}

    def test_a_second_output_without_gradient_passes(self):
        self.python_api = lambda x: (x.softmax(-1), x.logsumexp(-1).detach())
        reasons = [skip.reason for skip in self.check_grad().skips]
        self.assertIn(GradientReason.NON_DIFFERENTIABLE_OUTPUT, reasons)

    def test_control_no_gradient_at_all_fails(self):
        self.python_api = lambda x: x.softmax(-1).detach()
        with self.assertRaises(optest.CheckFailure) as caught:
            self.check_grad()
        self.assertIsInstance(caught.exception.failure, MissingGradient)

    def test_inference_mode_passes(self):
        self.python_api = torch.tanh
        with torch.inference_mode():
            self.check_grad()

    def test_frozen_backend_flags_pass(self):  # torch's own TestCase freezes them on import
        status = run_script("""
            import optest, torch, unittest
            torch.backends.disable_global_flags()
            class Test(optest.OpTest):
                backend, python_api, inputs = "torch", torch.tanh, {"x": optest.Dense(3)}
                def test(self):
                    self.check_grad()
            unittest.main()""")
        self.assertEqual(status, 0)

    def test_backward_that_writes_over_its_saved_input_passes(self):
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.x = x.detach()
                return x * x

            @staticmethod
            def backward(ctx, dy):
                return ctx.x.data.copy_(2 * ctx.x * dy)

        self.python_api, self.inplace = lambda x: Square.apply(x), ["x"]
        self.check_grad()


class UpcastRunRaises(optest.OpTest):
    backend, inputs = "numpy", {"x": Dense(4000)}

    def python_api(self, x):
        if x.dtype == np.float64:
            raise IndexError("a fault of the float64 kernel")
        return np.cumsum(x, dtype=np.float16)[-1:].astype(x.dtype)

    def test_float64_error_is_reported(self):
        try:
            message = " ".join(self.check_output_stability().not_checked)
        except optest.CheckFailure as failure:
            message = str(failure)
        self.assertIn("a fault of the float64 kernel", message)
