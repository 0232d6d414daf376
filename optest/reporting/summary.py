"""Sorts stored records into the tables of a report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from optest.reporting import coverage
from optest.reporting.coverage import PROBLEM_STATUSES, get_status_rank
from optest.reporting.curves import build_charts
from optest.reporting.findings import SweepSummary
from optest.reporting.kernels import Registry
from optest.reporting.lines import FAULT_STATUSES, Outcome, classify_line, iterate_lines
from optest.reporting.schema import Row
from optest.reporting.store import is_timed
from optest.reporting.superseding import SUPERSEDED
from optest.reporting.text import get_headline

MAX_TEXT_LENGTH = 100  # characters of a skip
MAX_LISTED_OPERATORS = 3  # for each skip


class SkipGroup(NamedTuple):
    text: str
    operators: str
    checks: int


def format_problem_cells(row: Row) -> tuple[str, str, str, str]:
    return row["status"], row["test"], row["check"], get_headline(row["message"])


def _group_skips(rows: Sequence[Row]) -> list[SkipGroup]:
    """Group the skips by their text, most frequent first."""
    operators_by_text: dict[str, list[str]] = {}
    for row in rows:
        for text in row["not_checked"]:
            operators_by_text.setdefault(text, []).append(row["operator"])
    by_frequency = sorted(operators_by_text.items(), key=lambda item: -len(item[1]))
    return [
        SkipGroup(_truncate_text(text), _format_operators(names), len(names))
        for text, names in by_frequency
    ]


def _truncate_text(text: str) -> str:
    line = text.partition("\n")[0]
    return line if len(line) <= MAX_TEXT_LENGTH else line[: MAX_TEXT_LENGTH - 1] + "…"


def _format_operators(operators: Sequence[str]) -> str:
    names = list(dict.fromkeys(operators))
    listed, omitted_count = (
        ", ".join(names[:MAX_LISTED_OPERATORS]),
        len(names) - MAX_LISTED_OPERATORS,
    )
    return f"{listed} and {omitted_count} more" if omitted_count > 0 else listed


def _list_entries(rows: Sequence[Row], key: str) -> list[tuple[Row, Row]]:
    return [(row, entry) for row in rows for entry in row[key]]


def _format_environment(environment: Row) -> str:
    fields = [environment.get("framework"), environment.get("cpu"), *environment.get("devices", ())]
    fields += [f"{environment.get('cores')} cores", f"Python {environment.get('python')}"]
    return " · ".join(str(field) for field in fields if field)


class Summary:
    def __init__(self, rows: Sequence[Row], registry: Registry | None = None) -> None:
        rows = [row for row in rows if SUPERSEDED not in row]
        self.rows, self.registry, self.sweep = rows, registry or {}, SweepSummary(rows)
        self.findings, self.kernels = (
            self.sweep.findings,
            self.sweep.compute_kernel_coverage(self.registry),
        )
        failed_lines = (
            line for line in iterate_lines(rows) if classify_line(line) is Outcome.FAILED
        )
        grouped = {
            id(row) for line in failed_lines for row in line if row["status"] in FAULT_STATUSES
        }
        self.counts = dict(
            sorted(Counter(r["status"] for r in rows).items(), key=lambda c: get_status_rank(c[0]))
        )
        self.problems = sorted(
            (r for r in rows if r["status"] in PROBLEM_STATUSES and id(r) not in grouped),
            key=lambda r: get_status_rank(r["status"]),
        )
        self.timings = sorted(
            (pair for pair in _list_entries(rows, "measurements") if is_timed(pair[1])),
            key=lambda pair: -pair[1]["median"],
        )
        self.curves = build_charts(rows)
        self.comparisons = sorted(
            (pair for pair in _list_entries(rows, "comparisons") if is_timed(pair[1]["this"])),
            key=lambda pair: -pair[1]["ratio"],
        )
        self.differences = sorted(
            (
                pair
                for pair in _list_entries(rows, "differences")
                if pair[1]["against"] != "repeat" or pair[1]["ulp"]
            ),
            key=lambda pair: -(pair[1]["ulp"] or 0),
        )
        self.not_checked = _group_skips(rows)
        shared = {id(row["environment"]): row["environment"] for row in rows}.values()
        self.environments = list(
            dict.fromkeys(_format_environment(each) for each in shared if each)
        )
        self.coverage = coverage.build_grid(rows)
        self.columns = coverage.list_columns(self.coverage)
