"""A sweep's results, by operator and failure. It keeps one line of each, so memory is constant."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import attrs

from optest.execution.failures.sweep import SweepReason
from optest.reporting.kernels import Registry
from optest.reporting.lines import (
    FAULT_STATUSES,
    Outcome,
    classify_line,
    get_line_metadata,
    iterate_lines,
)
from optest.reporting.ranking import Ranking
from optest.reporting.schema import Row
from optest.reporting.text import format_count, get_headline

MAX_EXAMPLES = 3  # lines of each outcome without a verdict, whose causes are printed


@attrs.define
class Finding:
    """The lines on which one operator fails in one way."""

    operator: str
    smallest_row: Row
    source: str
    element_count: int
    line_count: int = 0

    @property
    def cause(self) -> str:
        return get_headline(self.smallest_row["message"])

    @property
    def paste(self) -> str:
        return str(self.smallest_row.get("details", {}).get("paste", ""))


class KernelCoverage(NamedTuple):
    backend: str
    place: str
    registered_count: int
    unchecked: list[str]


class SweepSummary:
    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.outcomes = Counter[Outcome]()
        self.groups: dict[Hashable, Finding] = {}
        self.checked_kernels: dict[tuple[str, str], set[str]] = {}  # by back end and device type
        self.ranking = Ranking()
        self.no_verdict_examples: list[str] = []
        self.conventions = Counter[str]()  # the checks that passed only under a convention
        for line in iterate_lines(rows):
            self.add_line(line)

    @property
    def line_count(self) -> int:
        return self.outcomes.total()

    @property
    def has_failed(self) -> bool:
        return bool(self.outcomes[Outcome.FAILED] or self.outcomes[Outcome.REFUSED])

    @property
    def findings(self) -> list[Finding]:
        """Those that no other finding causes, crashes first."""
        primary = (f for f in self.groups.values() if not self.ranking.is_secondary(f.operator))
        return sorted(
            primary,
            key=lambda f: (FAULT_STATUSES.index(f.smallest_row["status"]), f.operator, f.cause),
        )

    def add_line(self, rows: Sequence[Row]) -> None:
        metadata, outcome = get_line_metadata(rows), classify_line(rows)
        self.outcomes[outcome] += 1
        has_no_verdict = outcome in (Outcome.NO_VALID_INPUT, Outcome.NO_VERDICT)
        if has_no_verdict and self.outcomes[outcome] <= MAX_EXAMPLES:
            cause = next((row["message"] for row in rows if row["message"]), outcome)
            example = f"{metadata['source']}: {rows[0]['operator']}: {cause}"
            self.no_verdict_examples.append(example.partition("\n")[0])
        if "order" in metadata:
            self.ranking.add_call(rows, metadata)
        for row in rows if outcome is not Outcome.REFUSED else ():
            self._add_kernels(row, metadata.get("kernels", ()))
            if row["status"] == "pass":
                self._add_conventions(row)
            elif row["status"] in FAULT_STATUSES:
                self._add_fault(row, metadata)

    def _add_conventions(self, row: Row) -> None:
        for text, reason in zip(row["not_checked"], row["skip_reasons"], strict=False):
            if reason == str(SweepReason.CONVENTION):
                self.conventions[f"{row['operator']}: not checked: {text}"] += 1

    def _add_fault(self, row: Row, metadata: Row) -> None:
        failures = frozenset(map(_get_group_key, row["failures"]))
        key = (row["operator"], row["check"], row["status"], failures)
        source = metadata.get("caller") or metadata["source"]
        new = Finding(row["operator"], row, source, metadata["elements"])
        known = self.groups.setdefault(key, new)
        if (new.element_count, row["test"]) < (known.element_count, known.smallest_row["test"]):
            new.line_count, self.groups[key] = known.line_count, new
        self.groups[key].line_count += 1

    def _add_kernels(self, row: Row, names: Sequence[str]) -> None:
        for place, phases in (row.get("coverage") or {}).items():
            for phase, outcome in phases.items():
                if outcome in ("pass", "fail") and not row["check"].startswith("timeit"):
                    suffixes = ("_grad", "_backward") if phase == "backward" else ("",)
                    key = row["backend"], _get_device_type(place)
                    checked = self.checked_kernels.setdefault(key, set())
                    checked.update(name + suffix for name in names for suffix in suffixes)

    def compute_kernel_coverage(self, registry: Registry) -> list[KernelCoverage]:
        registered = {
            (backend, _get_device_type(place)): names
            for backend, by_place in registry.items()
            for place, names in by_place.items()
        }
        return [
            KernelCoverage(
                *key, len(names), sorted({*names} - self.checked_kernels.get(key, set()))
            )
            for key, names in registered.items()
            if names
        ]

    def format_headline(self) -> str:
        total = format_count(self.line_count, "line")
        counts = [f"{self.outcomes[each]} {each}" for each in Outcome if self.outcomes[each]]
        return f"{total}: {', '.join(counts)}" if counts else total


def _get_group_key(failure: Row) -> Hashable:
    """Identify an edge case by its kind alone, and ignore a tensor's index in a list."""
    names = frozenset(re.sub(r"\d+", "", name) for name in failure["names"])
    return failure["edge_case"] or (*failure["types"], names, *failure["route"], failure["detail"])


def _get_device_type(place: str) -> str:
    return place.partition(":")[0]
