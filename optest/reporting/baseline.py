"""`optest compare`: whether timings have changed between two sets of runs.

A process's samples agree with each other far better than two processes do. So each process counts
as one observation, however many samples it took. Only the old runs say how far processes differ, so
a new run that is slower can only move the verdict toward "slower".
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist, fmean, median
from typing import NamedTuple

from optest.execution.measurements import STALL_RATIO, classify_ratio
from optest.reporting.coverage import PROBLEM_STATUSES
from optest.reporting.schema import Row
from optest.reporting.store import is_timed

FALSE_ALARM_RATE = 0.01  # for the whole gate, however many timings it holds
PRIOR_SIGMA, PRIOR_RUN_COUNT = 0.06, 2  # between processes, as if from this many more runs
MAD_TO_SIGMA = 1.48  # for normal noise
MACHINE_FIELDS = ("cpu", "cores", "system", "devices", "threads")


class Run(NamedTuple):
    """The logarithms of one process's times."""

    median: float
    mean: float


class Key(NamedTuple):
    test: str
    phase: str
    route: str
    nth: int  # among the timings of that test which agree in all the above
    by_total: bool = False  # whether the times are means, and not medians

    def __str__(self) -> str:
        suffix = f" #{self.nth}" if self.nth > 1 else ""
        name = f"{self.test} {self.phase} {self.route}{suffix}"
        return f"{name}, by total time" if self.by_total else name


class Change(NamedTuple):
    key: Key
    old: float
    new: float
    interval: tuple[float, float]
    runs: tuple[int, int]
    verdict: str


class Gate:
    def __init__(self, old: Sequence[Row], new: Sequence[Row], threshold: float) -> None:
        before, after = _group_runs(old), _group_runs(new)
        shared = [key for key in before if key in after]
        changes = [
            _compute_change(key, before[key], after[key], threshold, len(shared)) for key in shared
        ]
        self.changes = sorted(changes, key=lambda c: (c.verdict != "slower", c.old / c.new))
        self.missing = [key for key in before if key not in after]
        self.added = [key for key in after if key not in before]
        self.broken = [
            r for r in new if r["check"].startswith("timeit") and r["status"] in PROBLEM_STATUSES
        ]
        self.warnings = _list_machine_differences(old, new)
        if any(min(change.runs) < 3 for change in changes):
            self.warnings.append("with fewer than 3 runs a side, only large changes are detected")

    @property
    def has_failed(self) -> bool:
        return bool(self.broken) or any(change.verdict == "slower" for change in self.changes)


def _group_runs(rows: Sequence[Row]) -> dict[Key, list[Run]]:
    runs: dict[Key, list[Run]] = {}
    seen: Counter[tuple[str, ...]] = Counter()
    for row in rows:
        for measurement in filter(is_timed, row["measurements"]):
            name = (
                row["test"],
                measurement["phase"],
                f"{measurement['place']}/{measurement['mode']}",
            )
            seen[(row["process"], *name)] += 1
            mean = max(fmean(measurement["samples"] or [0]), measurement["median"])
            run = Run(math.log(measurement["median"]), math.log(mean))
            runs.setdefault(Key(*name, seen[(row["process"], *name)]), []).append(run)
    return runs


def _compute_change(
    key: Key, old: list[Run], new: list[Run], threshold: float, timing_count: int
) -> Change:
    """Compare the medians, unless only the means show a slowdown, as they do with stalls."""
    by_median = _compare_log_times(
        key, [r.median for r in old], [r.median for r in new], threshold, timing_count
    )
    total = _compare_log_times(
        key._replace(by_total=True), [r.mean for r in old], [r.mean for r in new],
        max(threshold, STALL_RATIO - 1), timing_count,
    )  # fmt: skip
    return total if by_median.verdict != "slower" == total.verdict else by_median


def _compare_log_times(
    key: Key, old: list[float], new: list[float], threshold: float, timing_count: int
) -> Change:
    centre, sample_dof = median(old), len(old) + len(new) - 2
    observed_sigma = (
        MAD_TO_SIGMA * median(abs(x - centre) for x in old) if len(old) > 1 else PRIOR_SIGMA
    )
    degrees_of_freedom = sample_dof + PRIOR_RUN_COUNT
    sigma = math.sqrt(
        (sample_dof * observed_sigma**2 + PRIOR_RUN_COUNT * PRIOR_SIGMA**2) / degrees_of_freedom
    )
    error = sigma * math.sqrt(1 / len(old) + 1 / len(new))
    margin = _compute_t_quantile(FALSE_ALARM_RATE / timing_count, degrees_of_freedom) * error
    # Load only slows a run, so a slowdown must show in the faster ones too.
    ordered, quarter = sorted(new), (len(new) - 1) // 4
    low = math.exp(ordered[quarter] - centre - margin)
    high = math.exp(ordered[-1 - quarter] - centre + margin)
    times = math.exp(centre), math.exp(median(new))
    return Change(
        key, *times, (low, high), (len(old), len(new)), classify_ratio(low, high, threshold)
    )


def _compute_t_quantile(tail: float, degrees_of_freedom: int) -> float:
    """Approximate Student's t to first order; exact tails would leave one run no power."""
    z = NormalDist().inv_cdf(1 - tail)
    return z + (z**3 + z) / (4 * degrees_of_freedom)


def _list_machine_differences(old: Sequence[Row], new: Sequence[Row]) -> list[str]:
    warnings = []
    for field in MACHINE_FIELDS:
        before, after = (
            {
                _format_environment_value(row["environment"].get(field))
                for row in side
                if row["measurements"]
            }
            for side in (old, new)
        )
        if before and after and before != after:
            listed = " against ".join(", ".join(sorted(side)) for side in (before, after))
            warnings.append(f"the machines differ in {field}: {listed}")
    return warnings


def _format_environment_value(field: object) -> str:
    """Format a field. For thread pools return the largest size, as the others vary by test."""
    return (
        str(max(filter(None, field.values()), default=1)) if isinstance(field, dict) else str(field)
    )
