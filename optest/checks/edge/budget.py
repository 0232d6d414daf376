"""Runs the variants that the budgets allow, and records the others as skips."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from optest.checks.edge.baseline import Routes, is_compiled_route
from optest.checks.edge.growth import (
    MAX_UNCUT_LENGTH,
    GrowthBudget,
    limit_host_memory,
)
from optest.checks.edge.outcome import NOT_APPLICABLE, Outcome
from optest.checks.edge.probe import Probe
from optest.execution.failures.edge import EdgeReason, SizeLimit
from optest.generators.shapes import resize_inputs
from optest.generators.variant import Growth, Variant
from optest.isolation.crash import Crash

MAX_TOTAL_ELEMENTS = 1 << 24  # of all applicable variants
MIN_VARIANT_COUNT = 6  # that run whatever their size
# If the budget cannot cover every kind, these come first.
PRIORITY_KINDS = ("zeros", "large", "views", "widths", "small", "offsets")
# A correct run may take this many times a shorter one's duration, times this power of their ratio.
SLOWDOWN_MARGIN, MAX_COMPLEXITY_EXPONENT = 4, 3


class VariantResult(NamedTuple):
    variant: Variant
    routes: Routes
    outcome: Outcome


class VariantScheduler:
    """`project` restores the structure of a variant's inputs, such as symmetry."""

    def __init__(
        self, probe: Probe, project: Callable[[Variant], Variant], limits_recompilation: bool
    ) -> None:
        self.probe, self.context, self.project = probe, probe.context, project
        self.limits_recompilation = limits_recompilation
        self.growth_budget = GrowthBudget(probe.context, probe.baseline)
        self.over_element_budget: Counter[str] = Counter()
        self.not_recompiled: Counter[str] = Counter()
        self.omitted_lengths: dict[tuple[int, SizeLimit], list[int]] = {}
        # For each declared length, the longest that it has passed at, and the slowest run there.
        self._longest_runs: dict[int, tuple[int, float]] = {}

    def run_variants(self, variants: Sequence[Variant]) -> list[VariantResult]:
        """Return the results in the order of `variants`."""
        results: dict[int, VariantResult] = {}
        element_count = variant_count = 0
        for index in _interleave_kinds(variants):
            variant = variants[index]
            if element_count >= MAX_TOTAL_ELEMENTS and variant_count >= MIN_VARIANT_COUNT:
                self.over_element_budget[variant.kind] += 1
            elif result := self._run_variant(variant):
                results[index] = result
                if result.outcome.is_applicable:
                    element_count += result.outcome.element_count
                    variant_count += 1
        self._record_skips()
        return [results[index] for index in sorted(results)]

    @property
    def omitted_kinds(self) -> set[str]:
        return {*self.over_element_budget, *self.not_recompiled}

    def _run_variant(self, variant: Variant) -> VariantResult | None:
        routes, growth = self.probe.baseline.routes, variant.growth
        if variant.is_optional_if_compiled and self.limits_recompilation:
            eager_routes = [r for r in routes if not is_compiled_route(self.context, r)]
            if len(eager_routes) < len(routes):
                self.not_recompiled[variant.kind] += 1
            if not (routes := eager_routes):
                return None
        if not growth:
            variant = self.project(variant)
            return VariantResult(variant, routes, self.probe.run_variant(variant, routes))
        return self._run_resized(variant, growth, routes)

    def _run_resized(self, variant: Variant, growth: Growth, routes: Routes) -> VariantResult:
        length, new_length = growth.pilot_resizings[0].length, growth.new_length
        has_timed_out = (length, SizeLimit.TIMEOUT) in self.omitted_lengths
        resizing = (
            SizeLimit.TIMEOUT if has_timed_out else self.growth_budget.select_resizing(growth)
        )
        if isinstance(resizing, SizeLimit):
            self.omitted_lengths.setdefault((length, resizing), []).append(new_length)
        if resizing is None or isinstance(resizing, SizeLimit):
            return VariantResult(variant, routes, NOT_APPLICABLE)
        make_inputs = partial(resize_inputs, self.context.case, resizing, new_length)
        variant = self.project(variant._replace(make_inputs=make_inputs))
        is_limited = new_length > max(MAX_UNCUT_LENGTH, length)
        with limit_host_memory() if is_limited else nullcontext():
            outcome = self.probe.run_variant(variant, routes)
        if outcome.has_passed and new_length > self._longest_runs.get(length, (0,))[0]:
            self._longest_runs[length] = new_length, outcome.max_run_seconds
        if outcome.is_timeout and self._is_timeout_predicted(outcome, length, new_length):
            self.omitted_lengths.setdefault((length, SizeLimit.TIMEOUT), []).append(new_length)
            outcome = NOT_APPLICABLE
        elif is_limited and not outcome.is_applicable and outcome.refusals:
            self.omitted_lengths.setdefault((length, SizeLimit.MEMORY), []).append(new_length)
        return VariantResult(variant, routes, outcome)

    def _is_timeout_predicted(self, outcome: Outcome, length: int, new_length: int) -> bool:
        """Return whether a kernel of high complexity explains the timeout. If not, it is a hang."""
        assert isinstance(outcome.failure, Crash)
        shorter_length, seconds = self._longest_runs.get(length, (new_length, 0.0))
        growth = (new_length / max(shorter_length, 1)) ** MAX_COMPLEXITY_EXPONENT
        return (
            new_length > length and SLOWDOWN_MARGIN * seconds * growth > outcome.failure.exit.value
        )

    def _record_skips(self) -> None:
        record_skip = self.context.record_skip
        for (length, limit), new_lengths in self.omitted_lengths.items():
            record_skip(EdgeReason.SIZE_BUDGET, length=length, new_lengths=new_lengths, limit=limit)
        if self.not_recompiled:
            record_skip(EdgeReason.RECOMPILATION_BUDGET, counts=dict(self.not_recompiled))
        if self.over_element_budget:
            record_skip(EdgeReason.ELEMENT_BUDGET, counts=dict(self.over_element_budget))


def _interleave_kinds(variants: Sequence[Variant]) -> list[int]:
    """Return indices that select the first variant of each kind, then the second, and so on."""
    counts: Counter[str] = Counter()
    keys = []
    for variant in variants:
        counts[variant.kind] += 1
        keys.append((counts[variant.kind], variant.kind not in PRIORITY_KINDS))
    return sorted(range(len(variants)), key=keys.__getitem__)
