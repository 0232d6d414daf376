"""The device tests on a real GPU, and those of what only CUDA has: TF32, events and atomics."""

from unittest import mock

import numpy as np

from optest import Dense, Op
from optest.execution.failures.output import OutOfBoundsWrite, ValueMismatch
from optest.timing.clocks import Clocks
from tests.devices import suite
from tests.support import match_failure


def make_signed_spec(*shape):
    return Dense(shape, "float32", -1, 1)


class OnlyCuda:
    place = "gpu"

    def make_matmul_op(self, function=lambda x, y: x @ y, size=256, **more):
        return self.make_op(
            function, (make_signed_spec(size, size),) * 2, reference=np.matmul, **more
        )

    def test_gpu_is_a_default_place(self):
        record = self.passes(self.make_op(places=None).check_output_stability)
        self.assertIn("gpu", dict(record.routes))

    def test_long_sums_and_products_agree_with_the_cpu(self):
        for op in (
            self.make_matmul_op(),
            self.make_op(lambda x: x.sum(1), (make_signed_spec(16, 1 << 14),)),
        ):
            self.assert_passes_on_both(op.check_output_stability, gradients=True)

    def test_tf32_is_off_in_a_check_and_as_the_user_has_it_in_a_timer(self):
        if self.get_capability() < 8:
            self.skipTest("TF32 needs compute capability 8.0")
        self.enable_tf32()
        self.assert_passes_on_both(self.make_matmul_op().check_output_stability)
        self.assertTrue(self.is_tf32_enabled())
        allowed = self.make_matmul_op(allow_tf32=True)
        self.assert_fails(
            match_failure(ValueMismatch, route__place="gpu", against="cpu"),
            allowed.check_output_stability,
        )
        self.assert_passes_on_both(allowed.check_output_stability, atol=0.05)
        seen = set()
        self.make_matmul_op(lambda x, y: seen.add(self.is_tf32_enabled()) or x @ y).timeit_output(2)
        self.assertEqual(seen, {True})

    def measure_matmul(self, timer, size):
        [measurement] = getattr(self.make_matmul_op(size=size, places=["gpu"]), timer)(10)
        self.assertEqual(measurement.place, "gpu")
        return measurement

    def test_timers_wait_for_the_gpu(self):
        take_sample, completion_states = Clocks.time_on_host, []

        def trace_sample(clocks, call, count):
            results = []
            seconds = take_sample(clocks, lambda: results.append(call()) or results[-1], count)
            completion_states.append(self.is_complete(results[-1]))
            return seconds

        self.enter(mock.patch.object(Clocks, "time_on_host", trace_sample))
        for timer in ("timeit_output", "timeit_grad"):
            self.measure_matmul(timer, 6144)
        self.assertEqual(set(completion_states), {True})

    def test_timers_use_device_events(self):
        if reason := self.get_missing_events_reason():
            self.skipTest(reason)
        for timer in ("timeit_output", "timeit_grad"):
            # tests.benchmarks.device_timers compares the value with the profiler's.
            self.assertIsNotNone(self.measure_matmul(timer, 4096).device_median)

    def get_missing_events_reason(self):
        return None


class TestPaddle(OnlyCuda, suite.PaddleDevice):
    def is_complete(self, result):
        return self.fw.module.device.current_stream("gpu:0").query()

    def get_capability(self):
        return self.fw.module.device.cuda.get_device_capability(0)[0]

    def is_tf32_enabled(self):
        return self.fw.module.base.core.get_cublas_switch()

    def enable_tf32(self):
        switch = self.fw.module.base.core.set_cublas_switch
        self.addCleanup(switch, self.is_tf32_enabled())
        switch(True)

    def get_missing_events_reason(self):
        return self.fw.module.__version__.startswith("2.") and "Paddle 2's events measure no time"

    def test_by_op_type(self):
        inputs = {"X": make_signed_spec(64, 128), "Y": make_signed_spec(128, 32)}
        op = Op(None, op_type="matmul_v2", inputs=inputs, places=self.both)
        self.assert_passes_on_both(op.check_output_stability, gradients=True)
        self.assertEqual([each.place for each in op.timeit_grad(10)], self.both)


class TestTorch(OnlyCuda, suite.TorchDevice):
    def is_complete(self, result):
        return self.fw.module.cuda.current_stream().query()

    def get_capability(self):
        return self.fw.module.cuda.get_device_capability(0)[0]

    def is_tf32_enabled(self):
        return self.fw.module.backends.cuda.matmul.fp32_precision == "tf32"

    def enable_tf32(self):
        matmul = self.fw.module.backends.cuda.matmul
        self.addCleanup(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        matmul.fp32_precision = "tf32"

    def test_a_real_device_side_assert_is_a_finding_and_corrupts_no_later_check(self):
        bce = self.fw.module.nn.functional.binary_cross_entropy
        op = self.make_op(lambda p, y: bce(p, y, reduction="none"), places=["gpu"])
        self.assert_fails(suite.STICKY_ERROR, op.check_edge_cases, "signs")
        self.assert_passes_on_both(self.make_op().check_output_stability)

    def test_write_outside_an_input_is_detected(self):
        torch = self.fw.module

        def make_op(byte_offset):
            def write_outside(x):
                address = x.data_ptr() + byte_offset
                storage = torch._C._construct_storage_from_data_pointer(address, x.device, 4)
                x.new_empty(0).set_(storage).zero_()
                return x * 2

            return self.make_op(write_outside, (Dense(33),), places=["gpu"], reference=np.negative)

        for byte_offset, side in ((-4, "before"), (33 * 4, "after")):
            expected = match_failure(OutOfBoundsWrite, side=side)
            self.assert_fails(expected, make_op(byte_offset).check_output)

    def test_half_precision_atomics_can_be_timed(self):
        rows, values = np.arange(1 << 14) % 4, Dense((1 << 14, 8), "float16", -1, 1)
        op = self.make_op(lambda x, i: x.new_zeros(4, 8).index_add(0, i, x), (values, rows))
        op.places = ["gpu"]
        self.assertEqual(op.timeit_output(20)[0].runs, 20)


class TestJax(OnlyCuda, suite.JaxDevice):
    def is_complete(self, result):
        jax = self.fw.module
        return all(x.is_ready() for x in jax.tree.leaves(result) if isinstance(x, jax.Array))

    def get_capability(self):
        return float(getattr(self.fw.module.devices("gpu")[0], "compute_capability", 0))

    def is_tf32_enabled(self):
        return self.fw.module.config.jax_default_matmul_precision == "tensorfloat32"

    def enable_tf32(self):
        self.enter(self.fw.module.default_matmul_precision("tensorfloat32"))

    def get_missing_events_reason(self):
        return "JAX offers no device events"
