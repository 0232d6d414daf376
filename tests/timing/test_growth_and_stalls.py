"""Verdicts on timings that a median, or one size, would hide."""

import itertools
import math

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from optest import Dense, Op
from optest.execution.failures.timing import MaxRatioExceeded, TimingReason
from optest.reporting.baseline import Gate
from optest.reporting.curves import build_charts
from optest.timing.statistics import compute_paired_ratio, may_hide_stalls
from tests.support import Base, SimulatedClock, match_failure, python

TIMES = st.lists(st.floats(1, 3), min_size=1, max_size=7)
CURVES = """
import numpy as np
import pytest
import optest

def linear(x):
    return np.sqrt(x)

@optest.cases(length=[100, 400], function=[linear, np.cbrt])
class TestCases(optest.BenchmarkSuite):
    def test(self):
        self.backend, self.python_api = "numpy", self.function
        self.inputs = {"x": optest.Dense(self.length)}
        self.timeit_output(iters=5)

@pytest.mark.parametrize("shape", [(2, 50), (2, 200)])
def test_parametrized(shape):
    optest.Op(linear, (optest.Dense(shape),)).timeit_against(np.sqrt, iters=3)
"""


def make_row(process, samples, test="t", matrix=None, size=1):
    median = float(np.median(samples))
    measurement = {
        "operator": "f", "phase": "forward", "place": "cpu", "mode": "eager", "notes": [],
        "median": median, "samples": samples, "bytes_per_second": size / median,
        "flops_per_second": None,
    }  # fmt: skip
    return {
        "process": str(process), "test": test, "check": "timeit_output", "status": "pass",
        "measurements": [measurement], "comparisons": [], "environment": {},
        "details": {"matrix": matrix},
    }  # fmt: skip


def make_gate(old, new):
    sides = ([make_row(i, np.atleast_1d(t).tolist()) for i, t in enumerate(s)] for s in (old, new))
    return Gate(*sides, 0.03)


class TestGate(Base):
    def test_one_outlier_does_not_change_verdict(self):
        self.assertTrue(make_gate([1] * 5, [1.5] * 4 + [6]).has_failed)
        self.assertTrue(make_gate([1] * 4 + [6], [1.5] * 5).has_failed)
        self.assertFalse(make_gate([1] * 5, [1] * 4 + [6]).has_failed)

    @settings(
        derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
    )
    @given(TIMES, TIMES, st.floats(1, 100))
    def test_verdict_is_monotonic_in_time(self, old, new, factor):
        slower = [new[0] * factor, *new[1:]]
        self.assertGreaterEqual(make_gate(old, slower).has_failed, make_gate(old, new).has_failed)

    def test_stalls_fail_by_total_time(self):
        gate = make_gate([[1, 1, 1, 1]] * 3, [[1, 1, 1, 20]] * 3)
        self.assertTrue(gate.has_failed)
        self.assertIn("by total time", str(gate.changes[0].key))


class TestStalls(Base):
    def test_stall_on_every_fourth_call_exceeds_max_ratio(self):
        calls = itertools.count()
        clock = self.patch_timer_clock(SimulatedClock())

        def run_steadily(x, seconds=3e-4):
            clock.advance(seconds)
            return x

        op = Op(lambda x: run_steadily(x, 3e-4 if next(calls) % 4 else 2e-2), (Dense(3),))
        expected = match_failure(MaxRatioExceeded, max_ratio=1.5, comparison__by_total=True)
        failure = self.assert_fails(
            expected, op.timeit_against, run_steadily, max_ratio=1.5, iters=80
        )
        self.assertRegex(str(failure), "on average.*over max_ratio=1.5")

    def test_one_outlier_only_widens_interval(self):
        ratio = compute_paired_ratio([1.0] * 63 + [100.0], [1.0] * 64)
        self.assertEqual((ratio.value, ratio.low), (1, 1))
        self.assertGreater(ratio.high, 2)

    def test_rare_stalls_are_not_noise(self):
        stalling, steady = [1.0] * 9 + [3.0], [1.0] * 10
        self.assertGreater(compute_paired_ratio(stalling * 6, steady * 6).high, 1.15)
        self.assertTrue(may_hide_stalls(stalling * 6, steady * 6, 1.1))
        self.assertGreater(compute_paired_ratio(stalling * 100, steady * 100).low, 1.1)

    def test_too_few_pairs_is_unverified(self):
        op = Op(np.tanh, (Dense(9),))
        for limit in (0.01, 100):
            self.assert_unverified(
                TimingReason.TOO_FEW_PAIRS, op.timeit_against, np.tanh, max_ratio=limit, iters=1
            )


class TestCurves(Base):
    def make_curve(self, get_seconds, get_bytes=lambda n: 8 * n):
        rows = [
            make_row(0, [get_seconds(n)], f"t{n}", {"test": "t", "axes": {"n": n}}, get_bytes(n))
            for n in (1000, 10_000, 30_000)
        ]
        return next((chart.curves[0] for chart in build_charts(rows)), None)

    def test_only_time_superlinear_in_work_is_flagged(self):
        quadratic = self.make_curve(lambda n: 1e-9 * n * n)
        self.assertTrue(quadratic.flag and math.isclose(quadratic.exponent, 2))
        self.assertFalse(self.make_curve(lambda n: 1e-5 + 1e-7 * n).flag)
        self.assertFalse(self.make_curve(lambda n: 1e-10 * n**3, lambda n: 8 * n * n).flag)
        self.assertIsNone(self.make_curve(lambda n: 1e-9 * n * n, lambda n: 8))  # so n is no size

    def test_cases_and_parametrize_give_one_curve_per_implementation(self):
        directory = self.project(test_curves=CURVES)
        python("-m", "pytest", cwd=directory, OPTEST_RESULTS="results")
        printed = python("-m", "optest", "report", "results", "--html", "page.html", cwd=directory)
        self.assertEqual(printed.stdout.count("length^"), 2, printed.stdout + printed.stderr)
        self.assertEqual(printed.stdout.count("shape^"), 2)
        self.assertEqual((directory / "page.html").read_text("utf-8").count("<polyline"), 4)
