"""oneDNN as a second place, on Paddle's own kernels."""

import numpy as np

from optest import Dense
from optest.isolation.crash import Crash, ExitCause
from optest.outcomes import Unverified
from tests.support import Base, declare, framework, match_failure

paddle = framework("paddle")
BOTH_PLACES = ["cpu", "onednn"]
CPU_ROUTES = [("cpu", "traced"), ("cpu", "static")]
ONEDNN_ROUTES = [("onednn", "kernel"), ("onednn", "static")]


def make_signed_spec(*shape, dtype="float32"):
    return Dense(shape, dtype, -1, 1)


def make_conv2d_suite(dtype="float32", **overrides):
    # With this many channels, oneDNN keeps its results in a blocked layout.
    inputs = {
        "Input": make_signed_spec(2, 16, 9, 9, dtype=dtype),
        "Filter": make_signed_spec(32, 16, 3, 3, dtype=dtype),
    }
    return declare(op_type="conv2d", inputs=inputs, attrs={"paddings": [1, 1]}, **overrides)


def make_matmul_suite(dtype="float32", **overrides):
    inputs = {
        "X": make_signed_spec(3, 24, 200, dtype=dtype),
        "Y": make_signed_spec(200, 40, dtype=dtype),
    }
    return declare(op_type="matmul_v2", inputs=inputs, reference=np.matmul, **overrides)


def make_softmax_suite(dtype="float32", **overrides):
    return declare(
        op_type="softmax", inputs={"X": make_signed_spec(12, 300, dtype=dtype)}, **overrides
    )


def make_sin_suite(**overrides):
    return declare(
        op_type="sin", inputs={"X": make_signed_spec(4, 8)}, reference=np.sin, **overrides
    )


class TestOneDnn(Base):
    def assert_places_agree(self, suite):
        record = self.passes(suite.check_output_stability, gradients=True)
        self.assertEqual(record.routes, CPU_ROUTES + ONEDNN_ROUTES)
        self.assertEqual(self.passes(suite.check_grad).routes, CPU_ROUTES + ONEDNN_ROUTES)
        return {d.mode: d.absolute for d in record.differences if d.against == "cpu"}

    def assert_onednn_unavailable(self, cause, check):
        failure = self.assert_unverified(Unverified, check)
        errors = [
            text for route, text in failure.values["errors"].items() if route.place == "onednn"
        ]
        self.assertIn(cause, errors[0])

    def test_conv2d_agrees_with_cpu(self):
        # A nonzero difference from the plain kernel shows that another kernel ran, in both modes.
        differences = self.assert_places_agree(make_conv2d_suite(places=BOTH_PLACES))
        self.assertGreater(min(differences["kernel"], differences["static"]), 0)

    def test_matmul_agrees_with_cpu(self):
        suite = make_matmul_suite(places=BOTH_PLACES)
        for record in (
            self.passes(suite.check_output_stability),
            self.passes(suite.check_grad, each_alone=False),  # see the next test
        ):
            self.assertEqual(record.routes, CPU_ROUTES + ONEDNN_ROUTES)

    def test_crash_in_paddles_matmul_backward_is_reported(self):
        """The oneDNN kernel writes the gradient of Y even when there is none to write."""
        expected = match_failure(
            Crash,
            exit__cause=ExitCause.SIGNAL,
            run__route=("onednn", "kernel"),
            run__is_backward=True,
            run__only_gradient="X",
        )
        self.assert_fails(expected, make_matmul_suite(places=BOTH_PLACES).check_grad)
        # Here the same mode has first passed on the CPU.
        self.assert_fails(
            expected, make_matmul_suite(places=BOTH_PLACES, modes=["kernel"]).check_grad
        )

    def test_softmax_agrees_with_cpu(self):
        self.assert_places_agree(make_softmax_suite(places=BOTH_PLACES))

    def test_onednn_is_used_only_when_named(self):
        routes = self.passes(make_matmul_suite().check_output).routes
        self.assertNotIn("onednn", dict(routes))

    def test_timers_measure_both_places(self):
        suite = make_conv2d_suite(places=BOTH_PLACES)
        for timer in (suite.timeit_output, suite.timeit_grad):
            self.assertEqual([each.place for each in timer(2)], BOTH_PLACES)

    def test_float64_is_never_a_onednn_result(self):
        for make_suite in (make_conv2d_suite, make_matmul_suite, make_softmax_suite):
            for modes in (None, ["static"]):
                suite = make_suite("float64", places=BOTH_PLACES, modes=modes)
                for check in (suite.check_output_stability, suite.check_grad, suite.timeit_output):
                    self.assert_onednn_unavailable("no kernel for the dtype", check)

    def test_operator_without_a_kernel_is_never_a_onednn_result(self):
        for modes in (None, ["static"]):
            suite = make_sin_suite(places=["onednn"], modes=modes)
            checks = (suite.check_output, suite.check_output_stability, suite.check_grad)
            for check in (*checks, suite.timeit_output, suite.timeit_grad):
                self.assert_onednn_unavailable("no sin kernel", check)

    def test_backward_without_a_kernel_is_never_a_onednn_result(self):
        for modes in (None, ["static"]):
            inputs = {"X": make_signed_spec(4, 8)}
            suite = declare(op_type="log_softmax", inputs=inputs, places=BOTH_PLACES, modes=modes)
            self.passes(suite.check_output_stability)
            for check in (suite.check_grad, suite.timeit_grad):
                self.assert_onednn_unavailable("no log_softmax_grad kernel", check)

    def test_integers_are_never_a_onednn_result(self):
        inputs = {"X": Dense((4, 8), "int64", 0, 9), "Y": Dense((4, 8), "int64", 0, 9)}
        suite = declare(
            op_type="elementwise_add", inputs=inputs, reference=np.add, places=BOTH_PLACES
        )
        self.assert_onednn_unavailable("no kernel for the dtype", suite.check_output)

    def test_python_api_alone_cannot_select_onednn(self):
        suite = declare(
            python_api=paddle.tanh, inputs={"x": make_signed_spec(4)}, places=BOTH_PLACES
        )
        self.assert_onednn_unavailable(
            "oneDNN is selected for an op_type", suite.check_output_stability
        )
