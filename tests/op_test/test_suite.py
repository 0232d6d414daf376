"""Declarations in the style of Paddle's own test files."""

import unittest
from unittest import mock

import numpy as np

from optest.case.route import Route
from optest.execution.failures.general import GeneralReason
from optest.execution.failures.gradient import (
    WrongDerivative,
)
from optest.execution.failures.op_test import GradientsNotClose, OpTestReason
from optest.execution.failures.output import (
    ValueMismatch,
)
from tests.support import Base, framework, match_failure, python, tampered, uniform

paddle = framework("paddle")
op_test = framework("optest.op_test")
CPU = paddle.CPUPlace()


def make_suite(**attributes):
    suite = op_test.BenchmarkSuite()
    vars(suite).update(attributes)
    return suite


def make_multiply_suite(dtype="float64", **changes):
    x, y = uniform(10, 12, dtype=dtype), uniform(10, 12, dtype=dtype, seed=1)
    valid = {"op_type": "elementwise_mul", "python_api": paddle.multiply, "attrs": {"axis": -1}}
    return make_suite(**valid | {"inputs": {"X": x, "Y": y}, "outputs": {"Out": x * y}} | changes)


class TestOutputs(Base):
    def test_routes_follow_the_keywords(self):
        def list_modes(*args, **keywords):
            return [
                mode
                for _, mode in make_multiply_suite()
                .check_output_with_place(CPU, *args, **keywords)
                .routes
            ]

        self.assertEqual(list_modes(check_pir=True)[:3], ["eager", "static", "pir"])
        self.assertEqual(list_modes(1e-5, 1e-5, None, False, False)[:2], ["kernel", "static"])
        self.refuses("did you mean 'check_pir'", list_modes, chek_pir=True)

    def test_wrong_expected_value_fails(self):
        suite = make_multiply_suite()
        suite.outputs["Out"][-1, -1] += 1e-3
        self.assert_fails(ValueMismatch, suite.check_output)
        self.passes(suite.check_output, atol=2e-3)

    def test_unsupported_features_and_unknown_attributes_are_skipped(self):
        suite = make_multiply_suite(
            attrs={"axis": -1, "colour": 3}, places=["its own use"], repeat="so is this"
        )
        record = self.passes(suite.check_output, check_prim=True, check_cinn=True)
        for feature in ("prim decomposition", "CINN"):
            self.assert_skipped(OpTestReason.UNSUPPORTED_FEATURE, record, feature=feature)
        self.assert_skipped(OpTestReason.NOT_IN_SCHEMA, record, names=["attrs['colour']"])

    def test_no_check_set_and_python_out_sig(self):
        x = uniform(2, 1, 3)
        suite = make_suite(op_type="squeeze2", python_api=paddle.squeeze, python_out_sig=["Out"])
        suite.inputs, suite.attrs = {"X": x}, {"axes": (1,)}
        suite.outputs = {"Out": x[:, 0], "XShape": x}
        record = self.passes(suite.check_output, no_check_set=["XShape"])
        self.assert_skipped(OpTestReason.IN_NO_CHECK_SET, record, names=("XShape",))
        self.passes(suite.check_grad, ["X"], "Out")
        self.refuses("every output", suite.check_output, no_check_set=["XShape", "Out"])

    def test_the_in_place_variant_is_checked(self):
        x = uniform(4, 5)
        suite = make_suite(
            op_type="scale", inputs={"X": x}, attrs={"scale": 2.0}, outputs={"Out": 2 * x}
        )
        self.assertIn(("cpu", "inplace"), self.passes(suite.check_output).routes)

    def test_uint16_is_bfloat16(self):
        x = uniform(4, 5, dtype="f")
        to_bits = op_test.convert_float_to_uint16
        suite = make_suite(
            op_type="scale", python_api=paddle.scale, inputs={"X": to_bits(x)}, attrs={"scale": 2.0}
        )
        suite.outputs = {"Out": to_bits(2 * x)}
        self.passes(suite.check_output)
        suite.python_api = lambda x, scale: paddle.scale(
            x, scale if x.dtype == paddle.float32 else 3.0
        )
        self.assert_fails(ValueMismatch, suite.check_output)

    def test_dtype_without_kernel_skips_the_test(self):
        x = uniform(9, dtype="float16")
        suite = make_suite(op_type="softsign", inputs={"X": x}, outputs={"Out": x})
        if paddle.device.cuda.device_count():
            self.assert_fails(ValueMismatch, suite.check_output)
        else:
            self.assertRaisesRegex(unittest.SkipTest, "no kernel for the dtype", suite.check_output)

    def test_customized_checks_and_calc_output(self):
        suite, seen = make_multiply_suite(), []
        suite.check_output_customized(seen.append, check_pir=True)
        for outputs in [*seen, suite.calc_output(CPU)]:
            np.testing.assert_allclose(outputs[0], suite.outputs["Out"])
        self.assertRaises(AssertionError, suite.check_output_customized, self.assertFalse)


class TestGradients(Base):
    def test_loose_max_relative_error_is_ignored(self):
        identity = tampered("paddle", lambda g: 1.01 * g)
        self.passes(make_multiply_suite().check_grad, ["X", "Y"], "Out", check_pir=True)
        wrong = make_multiply_suite(python_api=lambda x, y: identity(x) * y)
        failure = self.assert_fails(
            WrongDerivative, wrong.check_grad, ["X"], "Out", max_relative_error=0.05
        )
        self.assertAlmostEqual(failure.analytic / failure.numeric, 1.01, 4)
        self.passes(wrong.check_grad_with_place, CPU, ["Y"], "Out", {"X"})

    def test_user_defined_grads_are_those_of_the_mean(self):
        suite = make_multiply_suite("float32")
        y = suite.inputs["Y"]
        self.passes(suite.check_grad, ["X"], "Out", user_defined_grads=[y / y.size])
        self.assert_fails(
            match_failure(ValueMismatch, against="user_defined_grads"),
            suite.check_grad,
            ["X"],
            "Out",
            user_defined_grads=[y / 119],
        )

    def test_gradient_wrong_only_in_pir_fails(self):
        def multiply_with_wrong_static_gradient(x, y):
            frozen = paddle.scale(x)
            frozen.stop_gradient = not paddle.in_dynamic_mode()
            return paddle.add(paddle.multiply(x, y), paddle.subtract(x, frozen))

        suite = make_multiply_suite(python_api=multiply_with_wrong_static_gradient)
        y = suite.inputs["Y"]
        for user_grads in (None, [y / y.size]):
            self.passes(suite.check_grad, ["X"], "Out", user_defined_grads=user_grads)
            self.assert_fails(
                lambda failure: getattr(failure, "route", None) == ("cpu", "pir"),
                suite.check_grad,
                ["X"],
                "Out",
                user_defined_grads=user_grads,
                check_pir=True,
            )

    def test_checks_with_place_objects_reuse_one_worker(self):
        suite = make_multiply_suite()
        self.passes(suite.check_grad_with_place, CPU, ["X", "Y"], "Out")
        start_worker = self.enter(mock.patch("optest.execution.isolated_check.Worker"))
        record = self.passes(suite.check_grad_with_place, CPU, ["X", "Y"], "Out", numeric_place=CPU)
        self.assert_not_skipped(GeneralReason.NO_ISOLATION, record)
        start_worker.assert_not_called()

    def test_structure_declares_symmetric_input(self):
        outputs = {"Eigenvalues": None, "Eigenvectors": None}
        suite = make_suite(op_type="eigh", python_api=paddle.linalg.eigh, outputs=outputs)
        suite.inputs = {"X": uniform(4, 4)}
        self.assert_fails(WrongDerivative, suite.check_grad, ["X"], "Eigenvalues")
        self.passes(suite.check_grad, ["X"], "Eigenvalues", structure={"X": "symmetric"})


VENDOR_TEST_SOURCE = """
import numpy as np
import op_test
import tests.op_test
from tests.op_test import OpTest


class TestTanh(OpTest):
    def test(self):
        assert op_test.OpTest is tests.op_test.OpTest is OpTest
        self.op_type, self.inputs = "tanh", {"X": np.ones(3)}
        self.outputs = {"Out": np.tanh(np.ones(3))}
        assert self.check_output(check_eager=False, check_inplace=True).status == "pass"
"""


class TestVendorFiles(Base):
    def test_files_run_unedited_beside_original_harness(self):
        directory = self.project(test_tanh=VENDOR_TEST_SOURCE, op_test="raise ImportError")
        for command in (("optest.op_test", "test_tanh.py"), ("pytest", "--optest-harness", "-n1")):
            process = python("-m", *command, cwd=directory, PYTHONPATH="")
            self.assertEqual(process.returncode, 0, process.stdout + process.stderr)

    def test_places_that_are_set_on_the_base_class_are_checked(self):
        self.enter(mock.patch.object(op_test.OpTest, "_get_places", lambda self: ["absent"]))
        self.assert_unverified(GeneralReason.ABSENT_PLACE, make_multiply_suite().check_output)

    def test_onednn_routes_and_fallback_are_recorded(self):
        attrs = {"axis": -1, "use_mkldnn": True}
        record = self.passes(make_multiply_suite("float32", attrs=attrs).check_output)
        self.assertEqual(
            record.routes, [("onednn", "kernel"), ("onednn", "static"), ("cpu", "eager")]
        )
        plain = self.passes(make_multiply_suite("float64", attrs=attrs).check_output)
        self.assertEqual({place for place, _ in plain.routes}, {"cpu"})
        route = Route("onednn", "kernel")
        self.assert_skipped(GeneralReason.UNAVAILABLE_ROUTE, plain, route=route)
        self.assertEqual(plain.coverage["onednn"], {"forward": "no kernel"})

    def test_float32_result_of_half_inputs_has_half_tolerance(self):
        x = uniform(10, 12, dtype="float32")
        cast = make_suite(op_type="cast", attrs={"in_dtype": 22, "out_dtype": 5})  # from bfloat16
        cast.inputs, cast.outputs = {"X": op_test.convert_float_to_uint16(x)}, {"Out": x}
        self.passes(cast.check_output)
        cast.outputs = {"Out": 1.05 * x}
        self.assert_fails(ValueMismatch, cast.check_output)

    def test_assert_is_close_compares_computed_gradients(self):
        suite = make_multiply_suite()
        (gradient,) = suite._get_gradient(["X"], CPU, "Out", set())
        expected = suite.inputs["Y"] / gradient.size
        suite._assert_is_close([expected], [gradient], ["X"], 1e-9, "places")
        self.assert_fails(
            match_failure(GradientsNotClose, msg_prefix="places", input_name="X"),
            suite._assert_is_close,
            [expected],
            [1.01 * gradient],
            ["X"],
            5e-3,
            "places",
        )
