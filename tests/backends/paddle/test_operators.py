import mmap
import sys
import unittest
from pathlib import Path

import numpy as np

import optest
from optest import Dense, Sparse
from optest.comparison.summary import PatternKind
from optest.execution.failures.general import GeneralReason
from optest.execution.failures.gradient import (
    GradientMismatch,
)
from optest.execution.failures.output import (
    MetadataMismatch,
    ValueMismatch,
)
from tests.support import Base, declare, framework, match_failure, tampered, uniform

paddle = framework("paddle")
F = paddle.nn.functional
ALL_MODES = ["kernel", "traced", "static", "eager", "pir"]


def make_scale_suite(**changes):
    x = uniform(3, 5)
    valid = {
        "op_type": "scale",
        "inputs": {"X": x},
        "attrs": {"scale": 0.1},
        "outputs": {"Out": x * 0.1},
    }
    return declare(**valid | changes)


class TestModes(Base):
    def test_each_mode_passes_and_can_fail(self):
        for mode in ALL_MODES:
            with self.subTest(mode):
                suite = make_scale_suite(python_api=paddle.scale, modes=[mode])
                self.assertEqual(self.passes(suite.check_output).routes, [("cpu", mode)])
                self.passes(suite.check_grad)
                self.assertEqual([m.mode for m in suite.timeit_grad(iters=2)], [mode])
                suite.attrs = {"scale": 0.10001}
                self.assert_fails(
                    match_failure(ValueMismatch, route=("cpu", mode)), suite.check_output
                )

    def test_default_modes(self):
        self.assertEqual(
            [m for _, m in make_scale_suite().check_output().routes], ["traced", "static"]
        )
        self.assertEqual(make_scale_suite().timeit_output(iters=2)[0].mode, "kernel")
        self.assertIn("One pass of (scale_op) at Place(cpu) cost ", self.printed.getvalue())

    def test_python_api_that_disagrees_with_operator_fails(self):
        identity = tampered("paddle", lambda g: 2 * g)
        suite = make_scale_suite(
            python_api=lambda x, factor: identity(x) * factor, modes=["kernel", "eager"]
        )
        self.passes(suite.check_output)
        expected = match_failure(GradientMismatch, route=("cpu", "eager"))
        [pattern] = self.assert_fails(expected, suite.check_grad).mismatch.patterns
        self.assertEqual(pattern.kind, PatternKind.FACTOR)
        self.assertAlmostEqual(pattern.values[0], 2, 5)

    def test_a_function_that_needs_values_has_no_static_mode(self):
        suite = declare(
            python_api=lambda x: paddle.to_tensor(x.numpy()),
            inputs={"x": Dense(3)},
            reference=np.abs,
        )
        record = self.passes(suite.check_output)
        self.assert_skipped(GeneralReason.UNAVAILABLE_ROUTE, record, route=("cpu", "static"))
        suite.modes = ["static"]
        self.assert_unverified(GeneralReason.UNAVAILABLE_NAMED_MODE, suite.check_output)

    def test_function_that_creates_parameters_runs_statically(self):
        suite = declare(python_api=lambda x: paddle.nn.LayerNorm(8)(x), inputs={"x": Dense((3, 8))})
        self.assertIn(("cpu", "static"), self.passes(suite.check_output_stability).routes)

    def test_unknown_dimensions(self):
        suite = declare(
            python_api=lambda x: x * x.shape[0],
            inputs={"x": Dense((3, 8))},
            reference=lambda x: 3 * x,
        )
        self.passes(suite.check_output)
        suite.static_shapes = {"x": [None, 8]}
        self.assert_fails(match_failure(ValueMismatch, route=("cpu", "static")), suite.check_output)

    def test_repeat_sums_the_gradient_of_a_shared_input(self):
        inputs = {"X": uniform(2, 2), "Y": uniform(2, 2, seed=1)}
        suite = declare(
            op_type="matmul_v2", inputs=inputs, reference=np.matmul, repeat=3, modes=ALL_MODES[:3]
        )
        self.passes(suite.check_output)
        self.passes(suite.check_grad)

    def test_second_derivatives_by_op_type(self):
        suite = declare(op_type="tanh", inputs={"X": Dense(9)})
        self.refuses("needs a python_api", suite.check_grad, order=2)
        suite.python_api = paddle.tanh
        self.passes(suite.check_grad, order=2)


class TestInvalidDeclarations(Base):
    def test_error_names_its_cause(self):
        x = uniform(3, 5)
        for change, pattern in [
            ({"op_type": "scael"}, "did you mean 'scale'"),
            ({"inputs": {"x": x}}, "input slot 'x' of scale; did you mean 'X'"),
            ({"inputs": {}}, "needs the input 'X'"),
            ({"inputs": {"X": [("a", x), ("b", x)]}}, "takes one tensor"),
            ({"outputs": {"Output": x}}, "did you mean 'Out'"),
            ({"attrs": {"scael": 2.0}}, "attribute 'scael' of scale; did you mean 'scale'"),
            ({"attrs": {"bias_after_scale": "yes"}}, "is of type bool"),
            ({"op_type": "transpose2", "attrs": {}}, r"attrs of transpose2.*\(axis\)"),
            ({"modes": ["eager"]}, "needs python_api"),
            (
                {"op_type": "split", "attrs": {"num": 3}, "outputs": {}},
                "whose length must be declared",
            ),
        ]:
            with self.subTest(change):
                self.refuses(pattern, make_scale_suite(**change).check_output)

    def test_a_dtype_with_no_kernel_is_never_a_pass(self):
        for operator in ({"op_type": "relu"}, {"python_api": F.relu}):
            suite = declare(
                **operator, inputs={"X": Dense(3, "float16")}, reference=np.abs, places=None
            )
            if len(optest.backends.load("paddle").get_default_places(None)) == 1:
                self.assertRaisesRegex(unittest.SkipTest, "no kernel", suite.check_output)
            suite.places = [paddle.CPUPlace()]
            failure = self.assert_unverified(
                GeneralReason.UNAVAILABLE_NAMED_PLACE, suite.check_output
            )
            self.assertRegex(str(failure), "places names 'cpu'.*no kernel")

    def test_absent_device_is_unverified_without_exit(self):
        for place in ("gpu:63", "xpu", "npu"):
            self.assert_unverified(
                GeneralReason.ABSENT_PLACE, make_scale_suite(places=[place]).check_output
            )


class TestSlots(Base):
    def test_lod_is_checked(self):
        x, lod = uniform(5, 2), [[2, 3]]
        suite = make_scale_suite(inputs={"X": (x, lod)}, outputs={"Out": (x * 0.1, lod)})
        self.passes(suite.check_output)
        self.passes(suite.check_grad)
        suite.outputs = {"Out": (x * 0.1, [[3, 2]])}
        self.assert_fails(
            match_failure(MetadataMismatch, attribute="lod", actual=((2, 3),)), suite.check_output
        )

    def test_list_outputs_and_fetch_list(self):
        x = uniform(4, 6)
        outputs = {"Out": [("a", x[:2]), ("b", -x[2:])]}
        suite = declare(op_type="split", inputs={"X": x}, attrs={"num": 2}, outputs=outputs)
        self.assert_fails(match_failure(ValueMismatch, name="b"), suite.check_output)
        self.passes(suite.check_grad, output_names="b")
        suite.fetch_list = ["a"]
        self.passes(suite.check_output)

    def test_some_members_of_a_list_require_a_gradient(self):
        for op_type in ("sum", "concat", "stack"):
            suite = declare(op_type=op_type, inputs={"X": [(name, Dense(4)) for name in "abc"]})
            self.passes(suite.check_grad)
            self.passes(suite.check_grad, ["b"])

    def test_an_optimizer_updates_its_input(self):
        inputs = {"Param": uniform(5), "Grad": uniform(5, seed=1), "LearningRate": np.array([0.5])}
        suite = declare(op_type="sgd", inputs=inputs, reference=lambda p, g, rate: p - rate * g)
        self.passes(suite.check_output)
        self.assertEqual(suite.timeit_output(iters=3)[0].runs, 3)

    def test_intermediate_outputs_are_supplied(self):
        inputs = {"X": Dense((4, 3, 2, 2))} | dict.fromkeys(
            ["Scale", "Bias", "Mean", "Variance"], Dense(3)
        )
        suite = declare(
            op_type="batch_norm", inputs=inputs, outputs={"Y": None}, modes=["kernel", "static"]
        )
        self.passes(suite.check_grad, ["X"])

    def test_a_dtype_attribute_and_a_tensor_attribute(self):
        x = uniform(3)
        attrs = {"in_dtype": paddle.float64, "out_dtype": paddle.int32}
        self.passes(
            declare(
                op_type="cast", inputs={"X": x}, attrs=attrs, outputs={"Out": x.astype("int32")}
            ).check_output
        )
        inputs = {"X": x, "ScaleTensor": np.array([3.0])}
        self.passes(make_scale_suite(inputs=inputs, attrs={}, outputs={"Out": 3 * x}).check_output)

    def test_bfloat16_and_uint16_are_equivalent(self):
        x = uniform(4, 4, dtype="bfloat16")
        for array in (x, x.view("uint16")):
            suite = declare(op_type="transpose2", inputs={"X": array}, attrs={"axis": [1, 0]})
            suite.outputs = {"Out": array.T}
            self.passes(suite.check_output)
            self.passes(suite.check_grad)
            suite.outputs = {"Out": array}
            self.assert_fails(ValueMismatch, suite.check_output)

    def test_sparse_inputs_are_checked(self):
        for format in ("coo", "csr"):
            inputs = {"x": Sparse((5, 6), nnz=9, format=format)}
            suite = declare(python_api=paddle.sparse.sin, inputs=inputs, reference=np.tan)
            self.assert_fails(ValueMismatch, suite.check_output)
            self.passes(suite.check_grad)
            self.assertEqual(suite.timeit_grad(iters=2)[0].runs, 2)


class TestState(Base):
    def capture_global_state(self):
        names = [
            "FLAGS_enable_pir_api",
            "FLAGS_enable_pir_in_executor",
            "FLAGS_enable_api_kernel_fallback",
        ]
        blocks = paddle.static.default_main_program().global_block()
        return (
            paddle.in_dynamic_mode(),
            paddle.get_flags(names),
            paddle.get_device(),
            len(blocks.ops),
            paddle.is_grad_enabled(),
        )

    def test_checks_restore_global_state(self):
        self.addCleanup(paddle.disable_static)
        for switch in (paddle.disable_static, paddle.enable_static):
            switch()
            before = self.capture_global_state()
            suite = make_scale_suite(python_api=paddle.scale, modes=ALL_MODES)
            self.passes(suite.check_grad)
            suite.attrs = {"scale": 5.0}
            self.assert_fails(ValueMismatch, suite.check_output)
            self.assertEqual(self.capture_global_state(), before)

    @unittest.skipUnless(sys.platform == "linux", "reads /proc")
    def test_checks_leak_no_tensors(self):
        def get_rss_bytes():
            return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

        x = uniform(1 << 20)
        suite = make_scale_suite(inputs={"X": x}, outputs={"Out": x * 0.1}, python_api=paddle.scale)
        suite.modes, suite.places, rss_samples = ["kernel", "static", "pir"], "cpu", []
        for _ in range(25):
            suite.check_output()
            rss_samples.append(get_rss_bytes())
        self.assertLess(rss_samples[-1] - rss_samples[4], 15 * x.nbytes)

    def test_the_generator_is_reseeded_for_each_run_and_restored(self):
        paddle.seed(3)
        expected = paddle.rand([2]).tolist()
        paddle.seed(3)
        suite = declare(python_api=F.dropout, inputs={"x": Dense(50)})
        with paddle.no_grad():
            self.passes(suite.check_grad)
        self.passes(suite.check_output_stability)
        self.assertEqual(paddle.rand([2]).tolist(), expected)


class TestTracerLimits(Base):
    """Correct operators that Paddle's legacy tracer cannot run are checked in the other modes."""

    def test_float_attributes_and_omitted_optional_inputs(self):
        image = optest.Dense((2, 2, 4, 4))
        for op_type, attrs in {
            "leaky_relu": {"alpha": 0.1},
            "softplus": {"beta": 2.0},
            "logit": {"eps": 1e-4},
            "nearest_interp_v2": {"scale": [2.0, 2.0], "interp_method": "nearest"},
            "instance_norm": {"epsilon": 1e-3},
            "layer_norm": {"epsilon": 1e-3},
        }.items():
            with self.subTest(op_type):
                suite = declare(op_type=op_type, attrs=attrs, inputs={"X": image})
                self.passes(suite.check_output_stability)
                if "norm" not in op_type:
                    self.passes(suite.check_grad)

    def test_float_attribute_reaches_kernel(self):
        suite = declare(op_type="leaky_relu", attrs={"alpha": 0.1}, inputs={"X": -np.ones(3)})
        suite.outputs = {"Out": np.full(3, -0.02)}
        [pattern] = self.assert_fails(ValueMismatch, suite.check_output).mismatch.patterns
        self.assertEqual(pattern.kind, PatternKind.FACTOR)
        self.assertAlmostEqual(pattern.values[0], 5, 5)
