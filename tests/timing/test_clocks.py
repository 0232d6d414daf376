"""The timers on a device queue. Its time is simulated, so that no test depends on load."""

from unittest import mock

import numpy as np

from optest import Dense, Op, backends
from optest.backends.numpy import NumpyBackend, NumpyKernel
from tests.support import Base, SimulatedClock

KERNEL_SECONDS, LAUNCH_SECONDS, SYNC_SECONDS, FLUSH_SECONDS, MISS_SECONDS = (
    5e-6,
    8e-6,
    3e-4,
    1e-4,
    2e-5,
)


class Queue:
    """A host that launches work, and a device that does it in order."""

    def __init__(self):
        self.now = self.idle_time = 0.0
        self.is_cold = True

    def launch(self, seconds):
        self.now += LAUNCH_SECONDS
        self.idle_time = max(self.idle_time, self.now) + seconds

    def run(self, x):
        self.launch(KERNEL_SECONDS + MISS_SECONDS * self.is_cold)
        self.is_cold = False
        return x

    def flush(self):
        self.launch(FLUSH_SECONDS)
        self.is_cold = True

    def synchronize(self):
        self.now = max(self.now, self.idle_time) + SYNC_SECONDS

    def start_clock(self):
        start_time = max(self.now, self.idle_time)

        def stop():
            end_time = max(self.now, self.idle_time)
            self.synchronize()
            return end_time - start_time

        return stop


class TestQueuedDevice(Base):
    def setUp(self):
        super().setUp()
        queue = self.queue = Queue()

        class QueuedKernel(NumpyKernel):
            def wait(self, result):
                queue.synchronize()

            def start_device_clock(self):
                return queue.start_clock()

            def cache_flusher(self):
                return queue.flush

        class QueuedBackend(NumpyBackend):
            name = "queued"

            def kernel(self, case, place, mode):
                return QueuedKernel(case, place, mode)

            def places(self):
                return {"card": ""}

        self.enter(mock.patch.dict(backends._loaded, queued=QueuedBackend()))
        self.patch_timer_clock(lambda: queue.now)
        self.op = Op(queue.run, (Dense(4),), backend="queued")

    def test_median_excludes_sync_and_device_median_excludes_launch(self):
        for iters in (10, 1000, None):
            [measurement] = self.op.timeit_output(iters)
            self.assertLess(measurement.median, 1.1 * LAUNCH_SECONDS)
            self.assertGreaterEqual(measurement.median, KERNEL_SECONDS)
            self.assertAlmostEqual(measurement.device_median / KERNEL_SECONDS, 1)

    def test_cold_flushes_before_each_call_untimed(self):
        [measurement] = self.op.timeit_output(5, cold=True)
        self.assertAlmostEqual(measurement.device_median / (KERNEL_SECONDS + MISS_SECONDS), 1)
        self.assertAlmostEqual(
            measurement.median / (LAUNCH_SECONDS + KERNEL_SECONDS + MISS_SECONDS), 1
        )

    def test_comparison_uses_batches(self):
        [comparison] = self.op.timeit_against(lambda x: self.queue.run(self.queue.run(x)), iters=12)
        self.assertAlmostEqual(comparison.ratio, 0.5, 1)


class TestNondeterministicResults(Base):
    def setUp(self):
        super().setUp()
        self.patch_timer_clock(SimulatedClock(tick_seconds=1e-3))

    def test_low_entropy_sampler_can_be_timed(self):
        rng = np.random.default_rng(0)
        for _ in range(30):
            op = Op(lambda x: x * 0 + rng.choice(3, p=[0.8, 0.1, 0.1]), (Dense(1),))
            self.assertEqual(op.timeit_output(2)[0].runs, 2)

    def test_slow_nondeterministic_kernel_gets_the_same_verdict(self):
        self.patch_timer_clock(SimulatedClock(tick_seconds=10.0))
        self.test_low_entropy_sampler_can_be_timed()

    def test_unordered_float16_sum_can_be_timed(self):
        rng = np.random.default_rng(0)

        def sum_in_random_order(x):
            return np.add.accumulate(rng.permutation(x), 0)[-1]

        op = Op(sum_in_random_order, (Dense((4096, 8), "float16", -1, 1),))
        self.assertEqual(op.timeit_output(5)[0].runs, 5)
