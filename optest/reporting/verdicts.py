"""`optest compare`: which verdicts have changed between two sets of runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from optest.reporting.coverage import PROBLEM_STATUSES, get_status_rank
from optest.reporting.faults import is_same_fault
from optest.reporting.lines import (
    NO_CHECK,
    Outcome,
    classify_line,
    get_line_metadata,
    iterate_lines,
)
from optest.reporting.schema import Row


class Key(NamedTuple):
    test: str
    check: str
    operator: str
    backend: str
    dtype: str


Run = list[Row]  # the records that one process stored under one key, in order


class VerdictChanges:
    """Excludes timers, which `baseline.Gate` compares."""

    def __init__(self, old: Sequence[Row], new: Sequence[Row]) -> None:
        before, after = _group_runs(old), _group_runs(new)
        self.shared = len({key.test for key in before} & {key.test for key in after})
        self.new_faults: list[Row] = []
        self.known = 0
        for key, runs in after.items():
            new_faults = _find_new_faults(before.get(key, []), runs)
            self.new_faults += new_faults.values()
            self.known += len(
                {i for run in runs for i in _get_problem_indices(run)} - {*new_faults}
            )
        self.new_faults += _find_regressed_lines(old, new)
        self.fixed: list[Row] = []
        self.lost: list[Row] = []
        for key, runs in before.items():
            old_row = _get_worst_row(runs)
            new_status = _get_worst_row(after[key])["status"] if key in after else "skip"
            if old_row["status"] in PROBLEM_STATUSES and new_status == "pass":
                self.fixed.append(old_row)
            elif old_row["status"] == "pass" and new_status == "skip":
                self.lost.append(old_row)

    def count_changes(self) -> dict[str, int]:
        return {
            "new fault(s)": len(self.new_faults),
            "known fault(s)": self.known,
            "fixed": len(self.fixed),
            "no longer checked": len(self.lost),
        }


def _group_runs(rows: Sequence[Row]) -> dict[Key, list[Run]]:
    groups: dict[Key, dict[str, Run]] = {}
    for row in rows:
        is_unchecked = row["check"] == NO_CHECK and row["status"] == "skip"
        if not row["check"].startswith("timeit") and not is_unchecked:
            backend = str(row.get("backend", ""))
            key = Key(row["test"], row["check"], row["operator"], backend, row["dtype"])
            groups.setdefault(key, {}).setdefault(row["process"], []).append(row)
    return {key: list(runs.values()) for key, runs in groups.items()}


def _get_worst_row(runs: Sequence[Run]) -> Row:
    return min((row for run in runs for row in run), key=lambda row: get_status_rank(row["status"]))


def _get_problem_indices(run: Run) -> list[int]:
    return [index for index, row in enumerate(run) if row["status"] in PROBLEM_STATUSES]


def _find_new_faults(old_runs: Sequence[Run], new_runs: Sequence[Run]) -> dict[int, Row]:
    """Return the faults that no old run has, by their index in a new run.

    An "unverified" record counts only if an old run has a pass.
    """
    has_old_pass = any(row["status"] == "pass" for run in old_runs for row in run)
    new_faults: dict[int, Row] = {}
    for run in new_runs:
        known_indices = {i for old_run in old_runs for i in _find_known_indices(old_run, run)}
        for index in _get_problem_indices(run):
            if index not in known_indices and (
                has_old_pass or run[index]["status"] != "unverified"
            ):
                new_faults.setdefault(index, run[index])
    return new_faults


def _find_known_indices(old_run: Run, new_run: Run) -> Iterator[int]:
    """Yield the indices of the faults in `new_run` that `old_run` has too.

    Runs of equal length are paired by index. Otherwise each old fault matches one new fault.
    """
    unmatched = _get_problem_indices(old_run)
    for index in _get_problem_indices(new_run):
        candidates = [index] if len(old_run) == len(new_run) else unmatched
        match = next((i for i in candidates if _is_known(old_run[i], new_run[index])), None)
        if match is not None:
            yield index
            if candidates is unmatched:
                unmatched.remove(match)


def _is_known(old: Row, new: Row) -> bool:
    return old["status"] != "pass" if new["status"] == "unverified" else is_same_fault(old, new)


def _find_regressed_lines(old: Sequence[Row], new: Sequence[Row]) -> Iterator[Row]:
    """Find the lines of a sweep that passed, and now raise, return only NaN or lack a gradient.

    A single sweep cannot distinguish those from an invalid or non-differentiable call.
    """
    metadata = (
        get_line_metadata(rows)
        for rows in iterate_lines(old)
        if classify_line(rows) is Outcome.PASSED
    )
    passed = {each["key"]: each.get("gradients", ()) for each in metadata if "key" in each}
    for rows in iterate_lines(new):
        current, outcome = get_line_metadata(rows), classify_line(rows)
        if current.get("key") not in passed or any(
            row["status"] in PROBLEM_STATUSES for row in rows
        ):
            continue
        if outcome is not Outcome.PASSED:
            yield {**rows[-1], "status": "fail", "message": f"it passed, but {rows[-1]['message']}"}
        elif lost := [
            name for name in passed[current["key"]] if name not in current.get("gradients", ())
        ]:
            message = f"it no longer has a gradient for {', '.join(lost)}"
            yield {**rows[-1], "status": "fail", "message": message}
