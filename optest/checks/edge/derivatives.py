"""Checks gradients and forward mode on one edge case."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from optest.arrays.dtypes import EPS32, get_precision
from optest.checks.edge.baseline import Baseline, Routes, restrict_routes
from optest.checks.edge.equivalence import check_grad_output_layout, do_gradients_agree
from optest.checks.edge.oracles import get_coordinate_rtol
from optest.checks.edge.outcome import NOT_APPLICABLE, PASSED, Outcome, capture_outcome
from optest.checks.edge.steps import find_step_inputs, find_zero_gradient_inputs
from optest.checks.gradient.check import check_grad
from optest.checks.gradient.function import parse_structure
from optest.checks.gradient.options import GradientOptions
from optest.checks.transforms.forward_mode import ForwardMode
from optest.execution.context import Context
from optest.execution.failures.edge import SingleGradOutputFailure, Stage
from optest.generators.variant import DECLARED, Variant, get_kind_traits

MAX_CHECKED = 6  # inputs whose gradient is checked on one edge case, and outputs checked alone
# Terms. A longer sum in half precision would test an accumulator that the kernel may never need.
MAX_LOW_PRECISION_TERMS = 129


class DerivativeChecker:
    """`context` has the unedited inputs. Each method takes the context of a variant."""

    def __init__(
        self, context: Context, baseline: Baseline, structure: Mapping[str, Any], order: int
    ) -> None:
        self.context, self.baseline = context, baseline
        self.structure, self.order = structure, order

    @cached_property
    def _step_inputs(self) -> set[str]:
        return find_step_inputs(self.context, self.baseline.routes[0], self.baseline.wrt)

    def check_variant(
        self, context: Context, plain: Context | None, variant: Variant, routes: Routes
    ) -> Outcome:
        """`plain` is the call to which an equivalent variant is compared."""
        kind, baseline = get_kind_traits(variant.kind), self.baseline
        if not (baseline.wrt and kind.has_gradients and variant.has_gradients):
            return NOT_APPLICABLE
        if not kind.checks_every_mode and len({route.mode for route in routes}) > 1:
            routes = [route for route in routes if route.mode == routes[0].mode]
            context = context.derive(restrict_routes(context.case, routes))
        if plain:
            agree = partial(
                do_gradients_agree, context, plain, wrt=baseline.wrt, outputs=baseline.outputs
            )
            if capture_outcome(context, Stage.GRADIENT, lambda: all(map(agree, routes))).has_passed:
                return PASSED
        is_declared, is_size = variant.kind == DECLARED, variant.kind == "sizes"
        is_low_precision = baseline.compute_precision is not None or any(
            t.is_inexact and get_precision(t.dtype).eps > EPS32 for t in context.case.inputs
        )
        check_gradients = partial(
            self._check_gradients,
            context,
            checks_all=is_declared,
            long_axis=variant.growth.new_length if variant.growth and is_low_precision else 0,
            has_large_terms=kind.has_large_terms,
            min_rtol=get_coordinate_rtol(context.case) if is_size else 0.0,
            order=self.order if kind.changes_values else 1,
        )
        outcome = check_gradients()
        if outcome.failure and not is_declared and self._step_inputs:
            zeros = [find_zero_gradient_inputs(context, route, baseline.wrt) for route in routes]
            return check_gradients(excluded=self._step_inputs.intersection(*zeros))
        # Forward-mode rules are plain formulas, which half precision cannot take to extremes.
        has_tangents = baseline.has_forward_mode and (is_declared or not is_low_precision)
        if outcome.has_passed and kind.changes_values and has_tangents:
            check = partial(self._check_forward_mode, context, routes, kind.has_large_terms)
            tangents = capture_outcome(context, Stage.FORWARD_MODE, check)
            return tangents if tangents.failure else outcome
        return outcome

    def check_grad_output_layout(self, context: Context, layout: str, routes: Routes) -> Outcome:
        wrt, outputs = self.baseline.wrt, self.baseline.outputs
        routes = [r for r in routes if wrt and context.build_kernel(*r).lays_out_output_grads]
        context = context.derive(context.case.replace(forward_per_backward=True))
        check = partial(check_grad_output_layout, context, wrt=wrt, outputs=outputs, layout=layout)
        return capture_outcome(context, Stage.GRADIENT, lambda: any(list(map(check, routes))))

    def check_each_alone(self, context: Context) -> Outcome:
        outcome = self._check_gradients(context, checks_all=True, each_alone=True)
        outputs = self.baseline.outputs
        for name in outputs[:MAX_CHECKED] if len(outputs) > 1 and not outcome.failure else ():
            single = self._check_gradients(context, output_names=[name])
            if single.failure:
                return single._replace(failure=SingleGradOutputFailure(name, single.failure))
        return outcome

    def _check_gradients(
        self,
        context: Context,
        checks_all: bool = False,
        long_axis: int = 0,
        excluded: Collection[str] = (),
        **options: Any,
    ) -> Outcome:
        """Check a sample of the gradients, except those that are sums over `long_axis` terms."""
        shapes = {tensor.name: tensor.shape for tensor in context.case.inputs}
        wrt = [name for name in self.baseline.wrt if name in shapes]
        candidates = [
            name
            for name in wrt
            if long_axis <= MAX_LOW_PRECISION_TERMS or long_axis in shapes[name]
            if name not in excluded
        ]
        if not (checked := candidates if checks_all else self._sample_inputs(context, candidates)):
            return NOT_APPLICABLE
        gradient_options = GradientOptions(
            checked,
            structure=self.structure,
            each_alone=False,
            is_edge_case=not checks_all,
            also_required=tuple(name for name in wrt if name not in checked),
        )._replace(**options)

        def check() -> bool:
            check_grad(context, gradient_options)
            return True

        return capture_outcome(context, Stage.GRADIENT, check)

    def _sample_inputs(self, context: Context, wrt: Sequence[str]) -> list[str]:
        """Select the inputs that the variant has changed, and then others at random."""
        if len(wrt) <= MAX_CHECKED:
            return list(wrt)
        unchanged = {t.name for t in context.case.inputs if t in self.context.case.inputs}
        shuffled = [wrt[i] for i in self.context.rng.permutation(len(wrt)).tolist()]
        selected = sorted(shuffled, key=unchanged.__contains__)[:MAX_CHECKED]
        return [name for name in wrt if name in selected]

    def _check_forward_mode(self, context: Context, routes: Routes, has_large_terms: bool) -> bool:
        """Compare with the backward, which has passed; if they differ, with finite differences."""
        structure = parse_structure(self.structure, context.case.inputs)
        wrt = [name for name in self.baseline.wrt if name not in context.case.state]
        for route in routes:
            run = context.run(context.build_kernel(*route))
            mode = ForwardMode(context, run, wrt, self.baseline.outputs, structure, has_large_terms)
            if not mode.agrees_with_backward():
                mode.verify_tangents(is_backward_correct=lambda: True)
        return True
