"""Recording a program, and sweeping what it recorded."""

import re

import numpy as np

import optest
from optest.sweep import recording
from tests.support import ROOT, framework, needs
from tests.sweep.support import SweepTestCase

CUSTOM = """
import torch

@torch.library.custom_op("own::sine", mutates_args=())
def sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin()

sine.register_autograd(
    lambda ctx, dy: 1.01 * dy * ctx.saved_tensors[0].cos(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)

@torch.library.custom_op("own::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x

class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: doubled(x))
    backward = staticmethod(lambda ctx, dy: dy + dy * 1)

if __name__ == "__main__":
    x = torch.randn(6, 3, 16, requires_grad=True)
    torch.nn.LSTM(16, 8)(Doubled.apply(sine(x)))[0].sum().backward()
"""
TORCH_MODEL = """
import sys, torch
import kernel

layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
model = torch.nn.Sequential(torch.nn.Conv1d(5, 5, 3, padding=1), torch.nn.BatchNorm1d(5), layer)
model(torch.randn(int(sys.argv[1]), 5, 16)).square().mean().backward()
"""
# It replaces the CPU's kernel, which the backward of linear layers and of nothing else runs too.
WRONG_KERNEL = """
import torch

library = torch.library.Library("aten", "IMPL")
gain = lambda x: 1.01 if x.dtype == torch.float32 else 1
library.impl("mm", lambda a, b: (a[:, :, None] * b).sum(1) * gain(a), "CPU")
"""


class RecordingTests:
    """The tests of each framework that can be recorded."""

    def record_program(self, program, **options):
        with optest.record(self.directory / "calls", **options):
            program()
        return recording.read(self.directory / "calls")

    def test_distinct_call_is_stored_once_with_initial_values(self):
        x, w = (
            self.make_tensor(np.ones((2, 3), "f")),
            self.make_tensor(np.full((2, 3), 2, "f"), True),
        )
        actual = self.record_program(lambda: [x.add_(x), x.add_(x), x.T * w.T])
        first, *_, last = actual.calls
        self.assertEqual((first.calls, first.tensors[0]), (2, first.tensors[1]))
        (stored, _) = recording.read_tensor_bytes(self.directory / "calls", first.tensors)
        self.assertEqual(stored.view("f").tolist(), [1] * 6)
        self.assertIn(
            'strides=[1, 3], grad=False), Tensor([3, 2],"float32", strides=[1, 3])', last.line
        )
        self.assertRegex(last.caller, r"test_recording.py:\d+$")

    def test_tensors_over_budget_are_reported(self):
        x = self.make_tensor(np.ones(1000, "f"))
        actual = self.record_program(lambda: x * x, budget_mb=0.001)
        self.assertEqual(actual.calls[0].tensors, [None, None])
        self.assertIn("over the budget", str(actual.not_captured))

    def test_failed_program_saves_calls_and_removes_hooks(self):
        x = self.make_tensor(np.ones(3, "f"))
        with self.assertRaises(ZeroDivisionError):
            self.record_program(lambda: (x + x, 1 / 0))
        self.assertEqual(len(recording.read(self.directory / "calls").calls), 1)
        self.assertEqual(len(self.record_program(lambda: x * x).calls), 1)


@needs("torch")
class TestTorch(RecordingTests, SweepTestCase):
    def make_tensor(self, array, grad=False):
        return framework("torch").tensor(array, requires_grad=grad)

    def test_wrong_kernel_is_reported_without_its_callers(self):
        self.directory = self.project(model=TORCH_MODEL, kernel=WRONG_KERNEL)
        self.assertIn("distinct calls", self.run_command("record", "-o", "calls", "model.py", 3))
        output = self.run_command("sweep", "calls", "--results", "r", "--module", "kernel", code=1)
        self.assertEqual(
            {*re.findall(r"^(torch\S+): ", output, re.M)}, {"torch.ops.aten.mm.default"}
        )
        self.assertRegex(
            output, r"first to go wrong is torch.ops.aten.mm.default.* from .*model.py"
        )
        self.assertRegex(output, r"─\n +torch.ops.aten.mm.default +\d+ +[\d.e+]+ times rounding")
        self.assertRegex(output, r"by time[\s\S]*cpu +[\d.e+]+ [num]?s +[\d.]+%")

    def test_custom_operator_backward_is_checked_and_function_is_reported(self):
        self.directory = self.project(custom=CUSTOM)
        output = self.run_command("record", "-o", "calls", "custom.py")
        self.assertIn("1 time(s): DoubledBackward as a whole", output)
        output = self.run_command("sweep", "calls", "--results", "r", "--module", "custom", code=1)
        failing = re.findall(r"^(torch\S+): the gradient", output, re.M)
        self.assertEqual(failing, ["torch.ops.own.sine.default"])
        self.assertIn("1 failed; 1 finding(s)", output)


@needs("paddle")
class TestPaddle(RecordingTests, SweepTestCase):
    def make_tensor(self, array, grad=False):
        return framework("paddle").to_tensor(array, stop_gradient=not grad)

    def test_model_is_fully_captured_and_passes(self):
        paddle = framework("paddle")
        layer = paddle.nn.TransformerEncoderLayer(16, 2, 32)
        model = paddle.nn.Sequential(paddle.nn.BatchNorm1D(5), layer)
        loss, labels = paddle.nn.functional.cross_entropy, paddle.randint(16, shape=[2, 5])
        actual = self.record_program(
            lambda: loss(model(paddle.randn([2, 5, 16])), labels).backward()
        )
        self.assertEqual(actual.not_captured, {})
        self.assertEqual(sum(c.calls for c in actual.calls if ".matmul(" in c.line), 2)
        self.assertIn("1.self_attn.q_proj (Linear)", [call.module for call in actual.calls])
        self.run_command("sweep", "calls", "--results", "results", "-n", 1)
        self.assertEqual(set(self.read_outcomes().values()), {"passed"})

    def test_unrepresentable_call_is_reported(self):
        sparse = self.make_tensor(np.eye(3, dtype="f")).to_sparse_coo(2)
        actual = self.record_program(lambda: framework("paddle").sparse.abs(sparse))
        self.assertIn("sparse_abs, which was passed a Tensor", str(actual.not_captured))


class TestFormat(SweepTestCase):
    def test_other_file_is_not_overwritten(self):
        with self.assertRaisesRegex(optest.DeclarationError, "not a recording"):
            self.enter(optest.record(self.directory / "kernels.py"))

    def test_truncated_file_is_refused(self):
        content = (ROOT / "tests/data/recording-1").read_bytes()
        (self.directory / "cut").write_bytes(content[:-9])
        self.assertIn("not a complete", self.run_command("sweep", "cut", "--results", "r", code=2))

    @needs("paddle")
    def test_version_1_still_opens(self):
        output = self.run_command(
            "sweep", ROOT / "tests/data/recording-1", "--results", "r", "-n", 1
        )
        self.assertIn("2 lines: 2 passed", output)
