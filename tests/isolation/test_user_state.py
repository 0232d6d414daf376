"""A worker that lacks state of the test's process must not turn a wrong kernel into a pass."""

import sys
import types
from unittest import mock

import numpy as np

import optest
from optest import Dense, Op
from optest.execution.failures.edge import KindFailure
from optest.execution.failures.general import GeneralReason
from optest.isolation.crash import Crash, UnusableCause
from tests.isolation.support import Isolated
from tests.support import framework, installed, needs, python, segfault

X = Dense((4, 6), low=-2, high=2)
THIS_MODULE = sys.modules[__name__]
SWITCHES = {"crashes": False}
CONFIG = types.SimpleNamespace(drops_tail=False)
TABLE = np.ones(1, np.float32)
LAYER = framework("torch").nn.Linear(6, 3) if installed("torch") else None


class Kernel:
    block_size = 1


def apply_switches(x):
    if SWITCHES["crashes"] and x.dtype == np.float64:
        segfault()
    y = scale(x) * TABLE[0].astype(x.dtype)
    width = x.shape[-1]
    y[..., width - width % (2 if CONFIG.drops_tail else Kernel.block_size) :] = 0
    return y


def scale(x):
    return x * 2


def scale_wrongly_at_odd_widths(x):
    return x * (3 if x.shape[-1] % 2 else 2)


def apply_layer(x):
    return LAYER(x)


class StateTests:
    def setUp(self):
        super().setUp()
        self.op = Op(apply_switches, (X,), reference=lambda x: 2 * x)
        self.passes(self.op.check_edge_cases, "widths")  # leaves an idle worker

    def assert_widths_fail(self):
        with self.assertRaises(optest.CheckFailure) as caught:
            self.op.check_edge_cases("widths")
        self.assertNotIsInstance(caught.exception, optest.CannotVerify)

    def test_dict_changed_since_the_last_check(self):
        self.enter(mock.patch.dict(SWITCHES, crashes=True))
        self.assert_fails(Crash, Op(apply_switches, (X,)).check_output_stability)

    def test_attribute_of_a_configuration_object(self):
        self.enter(mock.patch.object(CONFIG, "drops_tail", True))
        self.assert_widths_fail()

    def test_class_attribute(self):
        self.enter(mock.patch.object(Kernel, "block_size", 2))
        self.assert_widths_fail()

    def test_patched_function(self):
        with mock.patch.object(THIS_MODULE, "scale", scale_wrongly_at_odd_widths):
            self.assert_widths_fail()
        self.passes(self.op.check_edge_cases, "widths")

    def test_global_array(self):
        self.enter(mock.patch.object(THIS_MODULE, "TABLE", TABLE * 2))
        self.op.reference = lambda x: 4 * x
        self.passes(self.op.check_edge_cases, "widths")

    @needs("torch")
    def test_global_module_keeps_its_parameters(self):
        op = Op(apply_layer, (X,))
        for _ in range(2):  # the second is sent to an idle worker
            self.passes(op.check_grad)


SCRIPT = """
import torch, optest

CONFIG = {"is_wrong": False}

class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, dz):
        x, y = ctx.saved_tensors
        return dz * y, dz * x * (2 if CONFIG["is_wrong"] and not ctx.needs_input_grad[0] else 1)

torch.library.define("own::product", "(Tensor x, Tensor y) -> Tensor")
torch.library.impl("own::product", "CompositeImplicitAutograd", Product.apply)
op = optest.Op(torch.ops.own.product, (torch.randn(4), torch.randn(4)), places=["cpu"])
op.check_grad()
print("the first passed")
CONFIG["is_wrong"] = True
op.check_grad()
"""


@needs("torch")
class TestMainModule(Isolated):
    def test_variable_changed_since_the_last_check(self):
        result = python("script.py", cwd=self.project(script=SCRIPT))
        self.assertIn("the first passed", result.stdout)
        self.assertIn("CheckFailure", result.stderr)

    def test_closure_of_a_custom_operator_changed_since_the_last_check(self):
        self.forbid_fork("torch")
        torch, widths = framework("torch"), []
        operator = torch.library.custom_op(
            "own::closure", lambda x: x * (3 if x.shape[-1] in widths else 2),
            mutates_args=(), schema="(Tensor x) -> Tensor",
        )  # fmt: skip
        op = Op(operator, (X,), reference=lambda x: 2 * x, backend="torch")
        self.passes(op.check_edge_cases, "widths", no_grad_set="x")
        widths.append(33)
        self.assert_fails(KindFailure, op.check_edge_cases, "widths", no_grad_set="x")


class TestFork(StateTests, Isolated):
    @needs("torch")
    def test_patched_framework_function_is_noticed_by_its_gradient(self):
        torch = framework("torch")
        op = Op(lambda x: torch.sin(x), (X,), backend="torch")
        self.passes(op.check_grad)
        self.enter(mock.patch.object(torch, "sin", lambda x: x.sin() + 0.1 * (x - x.detach())))
        self.assertRaises(optest.CheckFailure, op.check_grad)


class TestForkServer(StateTests, Isolated):
    def setUp(self):
        for backend in ("numpy", *["torch"] * installed("torch")):
            self.forbid_fork(backend)
        super().setUp()

    def test_state_that_changes_the_declared_result_is_a_skip(self):
        self.enter(mock.patch.object(np, "cbrt", np.sin))
        record = Op(lambda x: np.cbrt(x), (X,), reference=np.sin).check_edge_cases("signs")
        self.assert_skipped(GeneralReason.NO_ISOLATION, record, cause=UnusableCause.OTHER_RESULTS)
