"""The operators of a recorded program, ranked by their errors and by their fraction of the time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import attrs

from optest.execution.records import ULP_BINS
from optest.reporting.schema import Row

ULP_QUANTILE = 0.9  # of the elements; the others are near 0, where an error in ULP is meaningless


@attrs.define
class Operator:
    name: str
    calls: int = 0
    error_ratio: float = 0.0  # to what rounding explains; 0 within it, and inf if there is no ratio
    ulp: float = 0.0  # the ULP_QUANTILE of the errors, in the worst of its results
    is_checked: bool = False
    seconds: Counter[str] = attrs.Factory(Counter)  # on each place, over all its calls

    @property
    def verdict(self) -> str:
        if self.error_ratio == math.inf:
            return "wrong"
        if self.error_ratio:
            return f"{self.error_ratio:.3g} times rounding"
        return "within rounding" if self.is_checked else "not checked"

    @property
    def typical_error(self) -> str:
        return f"{self.ulp:g}" if self.ulp < math.inf else f"over {ULP_BINS[-1]}"


class FailedCall(NamedTuple):
    order: int
    operator: str
    is_forward: bool
    kernels: frozenset[str]
    module: str
    caller: str
    line: str

    def __str__(self) -> str:
        module = f" in {self.module}" if self.module else ""
        caller = f", from {self.caller}" if self.caller else ""
        return f"{self.operator}{module}{caller}: {self.line}"


class Ranking:
    def __init__(self) -> None:
        self.operators: dict[str, Operator] = {}
        self.failed_calls: list[FailedCall] = []

    def add_call(self, rows: Sequence[Row], metadata: Row) -> None:
        name = rows[-1]["operator"]
        operator = self.operators.setdefault(name, Operator(name))
        operator.calls += metadata["calls"]
        for row in rows:
            operator.is_checked |= row["status"] == "pass" and row["check"].startswith("check")
            operator.ulp = max([operator.ulp, *map(_compute_ulp_quantile, row["differences"])])
            for measurement in row["measurements"]:
                operator.seconds[measurement["place"]] += measurement["median"] * metadata["calls"]
            if row["status"] in ("fail", "crash"):
                ratios = [failure["error_ratio"] or math.inf for failure in row["failures"]]
                operator.error_ratio = max(operator.error_ratio, max(ratios, default=math.inf))
                self._add_failed_call(name, row, metadata)

    def _add_failed_call(self, operator: str, row: Row, metadata: Row) -> None:
        is_forward, kernels = not row["check"].endswith("_grad"), metadata.get("kernels", [])
        kernels = frozenset(
            kernels if is_forward else kernels + metadata.get("backward_kernels", [])
        )
        location = metadata["module"], metadata["caller"], row["test"]
        self.failed_calls.append(
            FailedCall(metadata["order"], operator, is_forward, kernels, *location)
        )

    def is_secondary(self, operator: str) -> bool:
        """Return whether `operator` fails only where it runs a kernel that fails by itself."""
        calls = [call for call in self.failed_calls if call.operator == operator]
        roots = [c.kernels for c in self.failed_calls if c.is_forward and len(c.kernels) == 1]
        return bool(calls) and all(any(root < call.kernels for root in roots) for call in calls)

    @property
    def first_fault(self) -> FailedCall | None:
        primary = (call for call in self.failed_calls if not self.is_secondary(call.operator))
        return min(primary, default=None)

    def rank_by_error(self) -> list[Operator]:
        primary = (each for each in self.operators.values() if not self.is_secondary(each.name))
        return sorted(primary, key=lambda operator: (-operator.error_ratio, -operator.ulp))

    def rank_by_time(self) -> list[tuple[str, Operator, float]]:
        """List each place, operator and fraction of the time: devices first, then largest first."""
        totals = sum((operator.seconds for operator in self.operators.values()), Counter[str]())
        fractions = [
            (place, operator, seconds / totals[place])
            for operator in self.operators.values()
            for place, seconds in operator.seconds.items()
        ]
        return sorted(fractions, key=lambda each: (each[0] == "cpu", each[0], -each[2]))


def _compute_ulp_quantile(difference: Row) -> float:
    counts = difference["histogram"]
    bins = zip(ULP_BINS, accumulate(counts), strict=False)
    return next((edge for edge, within in bins if within >= ULP_QUANTILE * sum(counts)), math.inf)
