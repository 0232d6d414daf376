"""What the timers run and report. How well they measure is shown in tests/benchmarks."""

import itertools
import os
from unittest import mock

import numpy as np
from threadpoolctl import threadpool_info

from optest.execution.failures.output import MutatedInput, ValueMismatch
from optest.execution.failures.timing import (
    BEFORE_TIMING,
    MaxRatioExceeded,
    NoBackwardToTime,
    TimingReason,
)
from optest.execution.measurements import classify_ratio
from optest.reporting import hooks
from optest.timing import statistics
from tests.support import Base, SimulatedClock, match_failure, numpy_op, uniform


def record_calls(calls, function=np.sin):
    return lambda *arrays: calls.append(arrays[0].copy()) or function(*arrays)


class TestTimers(Base):
    def setUp(self):
        super().setUp()
        self.clock = self.patch_timer_clock(SimulatedClock(tick_seconds=1e-3))

    def test_iters_is_the_number_of_timed_runs(self):
        (measurement,) = numpy_op(np.sin, x=uniform(1000)).timeit_output(iters=17, flops=1000)
        self.assertEqual(
            (len(measurement.samples), measurement.runs, measurement.mode), (17, 17, "eager")
        )
        self.assertEqual(measurement.median, np.median(measurement.samples))
        self.assertAlmostEqual(measurement.bytes_per_second * measurement.median, 16000)
        self.assertAlmostEqual(measurement.flops_per_second * measurement.median, 1000)
        self.assertRegex(
            self.printed.getvalue(), r"^One pass of \(sin_op\) at Place\(cpu\) cost 0\.\d+ "
        )

    def test_only_the_backward_is_repeated(self):
        forwards, backwards = [], []
        suite = numpy_op(record_calls(forwards), record_calls(backwards, np.multiply), x=uniform(4))
        suite.timeit_grad(iters=50)
        self.assertEqual(len(forwards), 1)
        self.assertGreater(len(backwards), 50)
        self.assertIn("_grad_op) at Place(cpu)", self.printed.getvalue())

    def test_overwritten_inputs_are_restored_for_each_run(self):
        calls = []
        suite = numpy_op(record_calls(calls, lambda x: np.add(x, 1, out=x)), x=np.zeros(1))
        self.assert_fails(MutatedInput, suite.timeit_output, iters=5)
        suite.inplace = "x"
        suite.timeit_output(iters=5)
        self.assertEqual({x[0] for x in calls}, {0})

    def test_drifting_result_fails(self):
        calls = []
        suite = numpy_op(record_calls(calls, lambda x: x * len(calls)), x=uniform(4))
        self.assert_fails(
            match_failure(ValueMismatch, against=BEFORE_TIMING), suite.timeit_output, iters=5
        )

    def test_backward_without_gradient_fails(self):
        self.assert_fails(
            NoBackwardToTime, numpy_op(np.sin, lambda x, dy: None, x=uniform(4)).timeit_grad
        )

    def test_threads_are_limited_and_restored(self):
        def get_thread_counts():
            return {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}

        before, during = get_thread_counts(), []
        suite = numpy_op(lambda x: during.append(get_thread_counts()) or x, x=uniform(4))
        self.assertEqual(suite.timeit_output(iters=1, threads=1)[0].threads, 1)
        self.assertEqual((set(during[-1].values()), get_thread_counts()), ({1}, before))

    def test_cold_and_parallel_runs_are_labeled(self):
        self.enter(mock.patch.dict(os.environ, PYTEST_XDIST_WORKER_COUNT="2"))
        numpy_op(np.sin, x=uniform(4)).timeit_output(iters=2, cold=True)
        self.assertRegex(self.printed.getvalue(), "cold cache.*beside other workers")

    def test_timing_off_makes_one_timed_run(self):
        self.enter(mock.patch.dict(os.environ, OPTEST_TIMING="off"))
        calls = []
        suite = numpy_op(record_calls(calls), x=uniform(4))
        self.assertEqual((suite.timeit_output(iters=1000)[0].runs, len(calls)), (1, 2))
        records = []
        self.enter(mock.patch.object(hooks, "record_hooks", [records.append]))
        self.assertEqual(suite.timeit_against(np.sin, max_ratio=1)[0].verdict, "inconclusive")
        self.assert_skipped(TimingReason.TIMING_OFF, records[0])

    def test_invalid_arguments_are_rejected(self):
        suite = numpy_op(np.sin, x=uniform(4))
        for iters in (0, -1, 2.5, True):
            self.refuses("iters must be a positive integer", suite.timeit_output, iters=iters)
        self.refuses("max_ratio", suite.timeit_against, np.sin, max_ratio=0)
        self.refuses("need backward", suite.timeit_grad)

    def test_1000x_difference_is_detected_in_both_directions(self):
        self.clock.tick_seconds = 0
        slow_kernel, fast_kernel = self.clock.make_kernel(3e-3), self.clock.make_kernel(3e-6)
        slow = numpy_op(slow_kernel, x=uniform(4))
        self.assertEqual(slow.timeit_against(fast_kernel, iters=15)[0].verdict, "slower")
        self.assert_fails(
            match_failure(MaxRatioExceeded, max_ratio=2),
            slow.timeit_against,
            fast_kernel,
            max_ratio=2,
            iters=15,
        )
        (comparison,) = numpy_op(fast_kernel, x=uniform(4)).timeit_against(slow_kernel, max_ratio=1)
        self.assertEqual(comparison.verdict, "faster")
        self.assertTrue(comparison.interval[0] <= comparison.ratio <= comparison.interval[1])

    def test_interval_that_contains_max_ratio_is_unverified(self):
        self.clock.tick_seconds = 0
        durations = itertools.cycle([1e-3, 3e-3])
        suite = numpy_op(lambda x: self.clock.advance(next(durations)) or x, x=uniform(4))
        other = self.clock.make_kernel(1e-3)
        self.assert_unverified(
            TimingReason.UNCERTAIN_RATIO, suite.timeit_against, other, max_ratio=2, iters=16
        )


class TestStatistics(Base):
    def test_interval_covers_median_of_long_tailed_samples(self):
        rng = np.random.default_rng(0)
        intervals = [
            statistics.compute_median_interval(list(rng.lognormal(size=60))) for _ in range(400)
        ]
        self.assertTrue(0.93 < np.mean([low <= 1 <= high for low, high in intervals]) < 0.995)

    def test_verdicts_need_the_whole_interval(self):
        verdicts = [
            classify_ratio(*i) for i in ((1.05, 1.2), (0.8, 0.9), (0.99, 1.01), (1.01, 1.2))
        ]
        self.assertEqual(verdicts, ["slower", "faster", "same", "inconclusive"])

    def test_wide_quartiles_are_noisy(self):
        self.assertEqual([statistics.is_noisy(s * 20) for s in ([1, 1.01], [1, 2])], [False, True])
