"""Checks and timers on the plug-in device "toy". test_device.py builds it and runs this file."""

import ctypes
import os
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import paddle

from optest import Dense
from optest.arrays.memory import pause_garbage_collector
from optest.execution.failures.general import GeneralReason
from optest.execution.failures.gradient import (
    GradientFailure,
)
from optest.execution.failures.output import (
    ValueMismatch,
)
from optest.reporting import store
from optest.reporting.summary import Summary
from tests.backends.matchers import match_gradient, match_value
from tests.devices import suite as any_device
from tests.support import Base, declare, match_failure

toy = ctypes.CDLL(str(Path(os.environ["CUSTOM_DEVICE_ROOT"], "toy.so")))
DELAY_MS = 10


class Cases:
    """Each is run once for each way to name an operator."""

    def setUp(self):
        super().setUp()
        self.addCleanup(self.plant, "")

    def plant(self, fault, delay_ms=0):
        toy.toy_configure(fault.encode(), delay_ms)

    def dot(self, dtype="float32", length=512, low=-1, **more):
        operand = Dense((32, length), dtype, low, 1)
        inputs = {"X": operand, "Y": operand}
        return self.suite("dot", inputs=inputs, reference=lambda x, y: (x * y).sum(-1), **more)

    def unary(self, name, **more):
        inputs = {"X": Dense((4, 8), "float32")}
        return self.suite(name, inputs=inputs, reference=getattr(np, name), **more)

    def routes(self, *places):
        return [(place, mode) for place in places for mode in self.modes]

    def assert_only_cpu(self, record, reason):
        self.assertEqual(record.routes, self.routes("cpu"))
        for mode in self.modes:
            skip = self.assert_skipped(GeneralReason.UNAVAILABLE_ROUTE, record, route=("toy", mode))
            self.assertRegex(skip.values["error"], reason)

    def assert_fallback(self, cause, check, **keywords):
        """Return the error of each route that fell back to the CPU."""
        failure = self.assert_unverified(GeneralReason.FALLBACK_TO_CPU, check, **keywords)
        self.assertEqual(failure.values["place"], "toy")
        self.assertIn(cause, " ".join(failure.values["errors"].values()))
        return failure.values["errors"]

    def test_another_summation_order_passes(self):
        record = self.passes(self.dot().check_output_stability, gradients=True)
        self.assertEqual(record.routes, self.routes("cpu", "toy"))
        for mode in self.modes:
            found = {d.against: d for d in record.differences if (d.place, d.mode) == ("toy", mode)}
            self.assertEqual(set(found), {"repeat", "cpu", "float64", "reference"})
            self.assertEqual(found["repeat"].absolute, 0)
            self.assertGreater(found["cpu"].absolute, 0)
            self.assertIn(str(found["cpu"]), self.printed.getvalue())

    def test_long_sums_in_another_order_pass(self):
        for low in (-1, 0):
            self.passes(self.dot(length=1 << 14, low=low).check_output_stability)

    def test_device_alone_is_still_compared_with_the_cpu(self):
        self.plant("drops_a_term")
        self.assert_fails(
            match_value("cpu", route__place="toy"), self.dot(places=["toy"]).check_output_stability
        )

    def test_place_objects_name_the_device(self):
        record = self.passes(self.dot(places=[paddle.CustomPlace("toy", 0)]).check_output)
        self.assertEqual(record.routes, self.routes("toy"))

    def test_wrong_kernel_fails_in_each_mode(self):
        self.plant("drops_a_term")
        self.assert_fails(match_value("cpu", route__place="toy"), self.dot().check_output_stability)
        for mode in self.modes:
            suite = self.dot(modes=[mode])
            self.assert_fails(match_value("cpu", route=("toy", mode)), suite.check_output_stability)
            self.assert_fails(match_value(route=("toy", mode)), suite.check_output)

    def test_one_wrong_element_is_located(self):
        self.plant("one_element")
        failure = self.assert_fails(
            match_value("cpu", route__place="toy"), self.dot(low=0).check_output_stability
        )
        self.assertEqual(failure.mismatch[:3], (1, 32, (16,)))

    def test_unrepeatable_kernel_fails(self):
        self.plant("unrepeatable")
        self.assert_fails(
            match_value("repeat", route__place="toy"), self.dot().check_output_stability
        )

    def test_last_bit_may_vary_unless_deterministic(self):
        self.plant("last_bit")
        self.passes(self.dot().check_output_stability)
        suite = self.dot(deterministic=True)
        self.assert_fails(match_value("repeat", route__place="toy"), suite.check_output_stability)

    def test_half_precision_accumulator_fails(self):
        self.plant("half")
        for low in (-1, 0):
            self.assert_fails(
                match_failure(ValueMismatch, route__place="toy"),
                self.dot(low=low).check_output_stability,
            )

    def test_tf32_products_fail(self):
        self.plant("tf32")
        for length, low in ((512, -1), (4096, -1), (64, 0), (512, 0)):
            suite = self.dot(length=length, low=low)
            self.assert_fails(
                match_failure(ValueMismatch, route__place="toy"), suite.check_output_stability
            )

    def test_user_tolerance_admits_tf32(self):
        self.plant("tf32")
        self.passes(self.dot().check_output_stability, atol=0.05)

    def test_forward_fallback_fails_stability(self):
        self.assert_fallback("no sin kernel", self.unary("sin").check_output_stability)
        suite = self.unary("sin", modes=["static"])
        self.assert_fallback("no sin kernel", suite.check_output_stability)

    def test_backward_fallback_fails_stability_with_gradients(self):
        record = self.passes(self.unary("tanh").check_output_stability)
        self.assertEqual(record.routes, self.routes("cpu", "toy"))
        for modes in (None, *([mode] for mode in self.modes)):
            check = self.unary("tanh", modes=modes).check_output_stability
            self.assert_fallback("no tanh_grad kernel", check, gradients=True)

    def test_black_listed_kernel_is_a_fallback(self):
        for modes in (None, ["static"]):
            check = self.unary("cos", modes=modes).check_output_stability
            self.assertIn(("toy", "static"), self.assert_fallback("its cos kernel", check))

    def test_fallback_is_no_device_result(self):
        self.assert_only_cpu(self.passes(self.unary("sin").check_output), "no sin kernel")
        self.assert_only_cpu(self.passes(self.unary("sin").check_grad), "no sin kernel")
        self.assert_only_cpu(self.passes(self.unary("tanh").check_grad), "no tanh_grad kernel")

    def test_the_grid_tells_forward_from_backward_and_why_neither_ran(self):
        results = self.scratch()
        self.enter(mock.patch.dict(os.environ, OPTEST_RESULTS=str(results)))
        for suite in (self.unary("tanh"), self.dot("float64", length=4)):
            suite.check_output()
            suite.check_grad()
        self.assert_unverified(
            GeneralReason.FALLBACK_TO_CPU, self.unary("sin").check_output_stability
        )
        self.plant("backward")
        self.passes(self.dot(length=4).check_output)
        self.assert_fails(GradientFailure, self.dot(length=4).check_grad)
        grid = Summary(store.read_rows([results])[0]).coverage
        on_toy = {
            (operator, dtype, phase): status
            for operator, cells in grid.items()
            for (dtype, place, phase), status in cells.items()
            if place == "toy"
        }
        self.assertEqual(
            on_toy,
            {
                ("tanh", "float32", "forward"): "pass",
                ("tanh", "float32", "backward"): "fallback",
                ("sin", "float32", "forward"): "fallback",
                ("dot", "float32", "forward"): "pass",
                ("dot", "float32", "backward"): "fail",
                ("dot", "float64", "forward"): "no kernel",
                ("dot", "float64", "backward"): "no kernel",
            },
        )
        self.assertEqual(grid["dot"]["float32", "cpu", "backward"], "pass")

    def test_fallback_is_not_timed(self):
        for modes in (None, *([mode] for mode in self.modes)):
            forward = self.unary("sin", modes=modes).timeit_output(2)
            backward = self.unary("tanh", modes=modes).timeit_grad(2)
            self.assertEqual([each.place for each in forward + backward], ["cpu", "cpu"])

    def test_fallback_fails_where_the_device_is_named(self):
        sin, tanh = (self.unary(name, places=["cpu", "toy"]) for name in ("sin", "tanh"))
        for check in (sin.check_output, tanh.check_grad):
            self.assert_unverified(GeneralReason.UNAVAILABLE_NAMED_PLACE, check)
        for timer in (sin.timeit_output, tanh.timeit_grad):
            self.assert_unverified(GeneralReason.UNAVAILABLE_NAMED_PLACE, timer, 2)

    def test_missing_dtype_is_reported(self):
        suite = self.dot("float64")
        for check in (suite.check_output, suite.check_grad, suite.check_output_stability):
            self.assert_only_cpu(self.passes(check), "no kernel for the dtype.*float64")

    def test_missing_integer_dtype_is_reported(self):
        self.assert_only_cpu(self.passes(self.dot("int64").check_output), "no kernel for the dtype")

    def test_missing_dtype_fails_where_the_device_is_named(self):
        suite = self.dot("float64", places=["cpu", "toy"])
        self.assert_unverified(GeneralReason.UNAVAILABLE_NAMED_PLACE, suite.check_output_stability)

    def test_right_backward_passes(self):
        record = self.passes(self.dot(length=16).check_grad)
        self.assertEqual(record.routes, self.routes("cpu", "toy"))

    def test_wrong_backward_fails(self):
        self.plant("backward")
        self.passes(self.dot().check_output_stability)
        expected = match_gradient("Y", route__place="toy")
        self.assert_fails(expected, self.dot().check_output_stability, gradients=True)
        for more in ({}, {"places": ["toy"]}, {"modes": ["static"]}):
            self.assert_fails(expected, self.dot(length=16, **more).check_grad)

    def test_timers_wait_for_queued_work(self):
        self.plant("", DELAY_MS)
        # On this clock a sample is the number of kernels that completed during it.
        self.enter(mock.patch("optest.timing.clocks.perf_counter", toy.toy_get_completed_count))
        for modes in (None, *([mode] for mode in self.modes)):
            suite = self.dot(places=["toy"], modes=modes)
            for timer in (suite.timeit_output, suite.timeit_grad):
                [measurement] = timer(3)
                self.assertGreaterEqual(min(measurement.samples), 1)
                self.assertIsNone(measurement.device_median)

    def test_default_device_is_left_as_found(self):
        self.addCleanup(paddle.set_device, paddle.get_device())
        for device in ("cpu", "toy:0"):
            paddle.set_device(device)
            self.plant("")
            self.passes(self.dot().check_output_stability, gradients=True)
            self.dot().timeit_output(1)
            self.assert_unverified(
                GeneralReason.FALLBACK_TO_CPU, self.unary("sin").check_output_stability
            )
            self.plant("drops_a_term")
            self.assert_fails(ValueMismatch, self.dot().check_output)
            self.assertEqual(paddle.get_device(), device)
            fresh = paddle.to_tensor([0.0])
            self.assertEqual(fresh.place.is_cpu_place(), device == "cpu")
            self.assertEqual(paddle.exp(fresh).item(), 1)  # Paddle's own fallback is back on

    def test_generator_is_left_as_found(self):
        generator = paddle.base.core.default_custom_device_generator(paddle.CustomPlace("toy", 0))
        generator.manual_seed(7)
        self.passes(self.dot().check_output)
        self.assertEqual(generator.initial_seed(), 7)

    def test_cpu_route_stays_off_the_default_device(self):
        self.assertEqual(paddle.get_device(), "toy:0")
        before = toy.toy_launches()
        self.passes(self.dot(places=["cpu"]).check_output_stability, gradients=True)
        self.assertEqual(toy.toy_launches(), before)


class TestByOpType(Cases, Base):
    modes = ("traced", "static")

    def suite(self, name, **attributes):
        return declare(op_type=name, **attributes)

    def test_shape_may_come_back_on_the_cpu(self):
        inputs, outputs = {"Input": Dense((4, 8), "float32")}, {"Out": np.int32([4, 8])}
        record = self.passes(self.suite("shape", inputs=inputs, outputs=outputs).check_output)
        self.assertEqual(record.routes, self.routes("cpu", "toy"))


class TestByPythonApi(Cases, Base):
    modes = ("eager", "static")

    def suite(self, name, **attributes):
        return declare(python_api=getattr(paddle, name), **attributes)

    def test_fallback_inside_a_function_is_found(self):
        inputs = {"x": Dense((4, 8), "float32")}
        suite = declare(python_api=lambda x: paddle.tanh(paddle.sin(x)), inputs=inputs)
        self.assert_fallback("no sin kernel", suite.check_output_stability)


class TestByBoth(Cases, Base):
    modes = ("eager", "static")

    def suite(self, name, **attributes):
        return declare(op_type=name, python_api=getattr(paddle, name), **attributes)


class TestTheDevice(unittest.TestCase):
    def test_launch_returns_before_the_work_is_done(self):
        """Otherwise a timer that never waited would pass."""
        x = paddle.to_tensor(np.ones(4, "float32"))
        paddle.dot(x, x)
        paddle.device.synchronize()
        initial_count = toy.toy_get_completed_count()
        self.enterContext(pause_garbage_collector())  # freeing a tensor waits for the device
        toy.toy_set_blocked(True)
        self.addCleanup(toy.toy_set_blocked, False)
        results = [paddle.dot(x, x)]
        self.assertEqual(toy.toy_get_completed_count(), initial_count)
        toy.toy_set_blocked(False)
        paddle.device.synchronize()
        self.assertEqual(toy.toy_get_completed_count(), initial_count + 1)
        self.assertEqual(results[0].item(), 4)


class TestLikeAnyDevice(any_device.PaddleDevice):
    place = "toy"
