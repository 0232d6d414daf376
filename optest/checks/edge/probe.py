"""Checks the operator on one edge case."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

from optest.checks.allocations import check_allocations
from optest.checks.edge.baseline import Baseline, Routes, make_variant_context
from optest.checks.edge.derivatives import DerivativeChecker
from optest.checks.edge.exact import is_data_input
from optest.checks.edge.oracles import OutputChecker, drop_overflowing_reference
from optest.checks.edge.outcome import NOT_APPLICABLE, PASSED, Outcome, capture_outcome
from optest.errors import CheckFailure, DeclarationError, Refusal, Unavailable, get_first_line
from optest.execution.context import Context
from optest.execution.failures.edge import MissingResults, Stage
from optest.execution.monitor import reset_max_run_seconds
from optest.execution.pairing import ExtraResults
from optest.execution.records import FAILED
from optest.generators.variant import DECLARED, Inputs, Variant, count_elements, get_kind_traits
from optest.isolation.crash import Crashed
from optest.isolation.job import run_step


class Probe:
    """`context` has the inputs from which the variants are derived."""

    def __init__(
        self, context: Context, baseline: Baseline, structure: Mapping[str, Any], order: int
    ) -> None:
        self.context, self.baseline = context, baseline
        self.derivatives = DerivativeChecker(context, baseline, structure, order)
        self._is_data_input = cache(partial(is_data_input, context.case))

    def run_variant(self, variant: Variant, routes: Routes) -> Outcome:
        """Check `variant` as one step of the job, so that a crash is its outcome."""
        try:
            return run_step((variant.kind, variant.label), partial(self._run, variant, routes))
        except Crashed as crashed:
            crash = crashed.crash
            return Outcome(
                stage=Stage.CRASH if crash.is_conclusive else Stage.STALL,
                failure=crash,
                place=crash.run.route.place if crash.run else "",
            )

    def _run(self, variant: Variant, routes: Routes) -> Outcome:
        if get_kind_traits(variant.kind).changes_layout:
            routes = [route for route in routes if self.context.backend.keeps_strides(route.mode)]
        if not routes or not self._is_applicable(variant):
            return NOT_APPLICABLE
        context = make_variant_context(self.context, routes, variant.make_inputs())
        record = context.record
        reset_max_run_seconds()
        try:
            outcome = self._check(context, variant, routes)
            if variant.alternative_edit and outcome.stage is Stage.OUTPUT:
                alternative = variant._replace(edit_call=variant.alternative_edit)
                other = self._check(context, alternative, routes)
                outcome = outcome if other.failure else other
        except Refusal:  # by the reference, or by an oracle on a perturbed input
            outcome = NOT_APPLICABLE
        except (DeclarationError, Unavailable) as error:  # the input is optest's, not the user's
            if variant.kind == DECLARED:
                raise
            record.count_refusal(get_first_line(error))
            outcome = NOT_APPLICABLE
        failed = (place for place, phases in record.coverage.items() if FAILED in phases.values())
        return outcome._replace(
            refusals=list(record.details.get("refusals", {}).items()),
            place=next(failed, ""),
            element_count=self._estimate_element_count(context.case.inputs),
            max_run_seconds=reset_max_run_seconds(),
        )

    def _estimate_element_count(self, inputs: Inputs) -> int:
        """Count the elements of `inputs`, or if the operator has more of those, of its outputs."""
        output_count = sum(map(math.prod, self.baseline.shapes))
        ratio = output_count / max(count_elements(self.context.case.inputs), 1)
        return round(count_elements(inputs) * max(ratio, 1))

    def _is_applicable(self, variant: Variant) -> bool:
        needs_reference = variant.needs_reference or get_kind_traits(variant.kind).needs_reference
        if needs_reference and not self.context.case.reference:
            return False
        return all(map(self._is_data_input, variant.data_inputs))

    def _check(self, unedited: Context, variant: Variant, routes: Routes) -> Outcome:
        kind = get_kind_traits(variant.kind)
        if variant.kind == "alone":
            return self.derivatives.check_each_alone(unedited)
        if layout := variant.grad_output_layout:
            return self.derivatives.check_grad_output_layout(unedited, layout, routes)
        context, plain = unedited.derive(variant.edit_call(unedited.case)), None
        if kind.is_equivalent:
            inputs = unedited.case.inputs
            inputs = tuple(t.with_view(None) for t in inputs) if kind.changes_layout else inputs
            plain = unedited.derive(unedited.case.replace(inputs=inputs))
        if variant.kind != DECLARED and not kind.changes_layout:
            context = drop_overflowing_reference(context, kind)
        return self._check_call(context, plain, variant, routes)

    def _check_call(
        self, context: Context, plain: Context | None, variant: Variant, routes: Routes
    ) -> Outcome:
        kind = get_kind_traits(variant.kind)
        guarded = routes if kind.has_tails else []
        hosts = [route for route in guarded if context.backend.get_base_place(route.place) == "cpu"]
        # First on the host, where a write past an unguarded result corrupts the worker's heap.
        allocations = self._check_allocations(context, hosts, variant.has_gradients)
        if allocations.failure:
            return allocations
        checker = OutputChecker(context, variant.kind, self.baseline.scale, plain)
        try:
            is_compared = checker.check_routes(routes)
        except ExtraResults as error:
            if variant.kind == "attributes":  # a flag may ask for more results
                return NOT_APPLICABLE
            return Outcome(stage=Stage.OUTPUT, failure=MissingResults(str(error)))
        except CheckFailure as error:
            return Outcome(stage=Stage.OUTPUT, failure=error.failure)
        if is_compared is None:
            return NOT_APPLICABLE
        derivatives = self.derivatives.check_variant(context, plain, variant, routes)
        if not derivatives.failure and (devices := [r for r in guarded if r not in hosts]):
            allocations = self._check_allocations(context, devices, derivatives.has_passed)
            if allocations.failure:
                return allocations
        return derivatives if derivatives.failure or not is_compared else PASSED

    def _check_allocations(self, context: Context, routes: Routes, has_backward: bool) -> Outcome:
        wrt, outputs = (self.baseline.wrt, self.baseline.outputs) if has_backward else ((), ())

        def check() -> bool:
            for route in routes:
                check_allocations(context, context.build_kernel(*route), wrt, outputs)
            return True

        return capture_outcome(context, Stage.ALLOCATION, check)
