"""The record of one check."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from optest.execution.measurements import Comparison, Measurement
from optest.execution.results import CheckResult, Status
from optest.outcomes import Failure, Skip

if TYPE_CHECKING:  # the reports import no array library
    from optest.arrays.dtypes import Precision

ULP_BINS = (0, 1, 4, 16, 64, 256, 1024, 4096)  # upper edges; one more bin holds the rest
FORWARD, BACKWARD = "forward", "backward"
FAILED, FALLBACK, NO_KERNEL, PASSED = COVERAGE = (
    "fail",
    "fallback",
    "no kernel",
    "pass",
)  # worst first
MAX_REFUSALS = 20  # distinct causes kept; a message that quotes its input differs every time


class Difference(NamedTuple):
    """The largest errors of one output on one route."""

    place: str
    mode: str
    output: str
    against: str  # such as "expected", "float64", "reference", "cpu" or "repeat"
    absolute: float
    relative: float
    ulp: float
    histogram: list[int]  # counts for ULP_BINS

    def __str__(self) -> str:
        return (
            f"{self.output} on {self.place}/{self.mode} against {self.against}: "
            f"{self.absolute:.3g} absolute, {self.relative:.3g} relative, {self.ulp:.3g} ULP"
        )


@attrs.define(getstate_setstate=False)
class Record:
    """What a check did and left out. Each `check_*` returns one; OPTEST_RESULTS stores it."""

    test: str
    check: str
    operator: str = ""
    backend: str = ""
    dtype: str = ""
    status: Status = Status.STARTED
    message: str = ""  # the text of `failure`, or of an error
    seconds: float = 0.0
    places: list[str] = attrs.Factory(list)  # those it set out to check; if it failed, where
    routes: list[tuple[str, str]] = attrs.Factory(list)  # (place, mode) of all that was checked
    # By place, then "forward" or "backward": one of COVERAGE.
    coverage: dict[str, dict[str, str]] = attrs.Factory(dict)
    skips: list[Skip] = attrs.Factory(list)
    measurements: list[Measurement] = attrs.Factory(list)
    comparisons: list[Comparison] = attrs.Factory(list)
    details: dict[str, Any] = attrs.Factory(dict)
    failure: Failure | None = None
    parts: list[Record] = attrs.field(factory=list, repr=False)  # the checks of `check_all`
    # Measuring a difference takes several times as long as passing it, so it waits for a reader.
    pending_differences: list[Callable[[], Difference]] = attrs.field(
        factory=list, repr=False, eq=False
    )
    compute_precision: Precision | None = None  # the lowest of its runs so far
    _differences: list[Difference] = attrs.field(factory=list, init=False)

    @property
    def not_checked(self) -> list[str]:
        """The text of each skip."""
        return list(dict.fromkeys(map(str, self.skips)))

    @property
    def differences(self) -> list[Difference]:
        """The largest errors of each comparison that the check made."""
        while self.pending_differences:
            self._differences.append(self.pending_differences.pop(0)())
        return self._differences

    def add_differences_of(self, other: Record) -> None:
        self._differences += other._differences
        self.pending_differences += other.pending_differences

    def record_coverage(self, place: str, phase: str, outcome: str) -> None:
        """Notes what became of a forward or a backward on a place, unless worse is known."""
        known = self.coverage.setdefault(place, {})
        known[phase] = min(known.get(phase, outcome), outcome, key=COVERAGE.index)

    def record_skip(self, skip: Skip) -> None:
        if skip not in self.skips:
            self.skips.append(skip)

    def finish(self, result: CheckResult, seconds: float) -> None:
        self.status, self.failure, self.seconds = result.status, result.failure, seconds
        if (error := result.user_error) is not None:
            prefix = f"{type(error).__name__}: " if self.status is Status.ERROR else ""
            self.message = f"{prefix}{error}"

    def make_part(self, check: str, places: list[str]) -> Record:
        return Record(self.test, check, self.operator, self.backend, self.dtype, places=places)

    def copy(self) -> Record:
        """Return a record that later changes to this one leave as it is."""
        record = Record(self.test, self.check)
        for name in attrs.fields_dict(Record):
            setattr(record, name, copy.copy(getattr(self, name)))
        record.coverage = copy.deepcopy(self.coverage)
        record.details = copy.deepcopy(self.details)
        return record

    def replace_with(self, other: Record) -> None:
        for name in attrs.fields_dict(Record):
            setattr(self, name, getattr(other, name))

    def __getstate__(self) -> dict[str, Any]:
        """Measure the pending differences, so that their arrays stay in this process."""
        state = {"_differences": self.differences}
        return state | attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)

    def count_refusal(self, cause: str, times: int = 1) -> None:
        """Notes that the user's code raised on an input that optest derived."""
        causes = self.details.setdefault("refusals", {})
        if cause in causes or len(causes) < MAX_REFUSALS:
            causes[cause] = causes.get(cause, 0) + times

    def as_dict(self) -> dict[str, Any]:
        fields = attrs.asdict(self, recurse=False)
        for name in (
            "pending_differences",
            "_differences",
            "skips",
            "failure",
            "parts",
            "compute_precision",
        ):
            del fields[name]
        return {**fields, "not_checked": self.not_checked, "differences": self.differences}
