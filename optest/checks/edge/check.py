"""`check_edge_cases`: runs the variants, and reports all failing kinds together."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from optest.arrays.dtypes import cast_array, upcast
from optest.case.case import Case
from optest.case.names import select_tensors
from optest.case.tensor import is_square
from optest.checks.edge.baseline import Baseline, is_compiled_route, measure_baseline
from optest.checks.edge.budget import VariantResult, VariantScheduler
from optest.checks.edge.declaration import make_declaration
from optest.checks.edge.outcome import Outcome
from optest.checks.edge.probe import Probe
from optest.checks.gradient.check import require_order
from optest.checks.gradient.function import parse_structure
from optest.checks.reduction import reduce_context
from optest.declaration.validation import require_finite
from optest.errors import CannotVerify, CheckFailure
from optest.execution.context import Context
from optest.execution.failures.edge import EdgeCaseFailure, EdgeReason, KindFailure, Stage
from optest.execution.monitor import require_isolation, set_timeout
from optest.execution.records import BACKWARD, FAILED, FORWARD
from optest.execution.selection import apply_only_and_skip, list_float_inputs
from optest.generators.attributes import generate_attribute_variants
from optest.generators.layouts import generate_layout_variants
from optest.generators.reduction import is_large
from optest.generators.shapes import generate_shape_variants
from optest.generators.shrinking import shrink_inputs
from optest.generators.values import generate_value_variants
from optest.generators.variant import DECLARED, KINDS, Inputs, Variant, count_elements
from optest.isolation.watchdog import DEFAULT_TIMEOUT
from optest.outcomes import Unverified

# `whole` finds one lost term in a long sum, so it keeps the declared size where that is cheap.
MIN_LONG_SUM_TERMS, MAX_LONG_SUM_ELEMENTS = 1 << 14, 1 << 21


class EdgeOptions(NamedTuple):
    only: Any = None
    skip: Any = None
    no_grad_set: Any = None
    structure: Mapping[str, Any] | None = None
    timeout: float = DEFAULT_TIMEOUT
    order: int = 1
    checks_gradients: bool = True
    # False if other checks have just run on the declared inputs. Large ones are then not checked
    # again, and the check does not fail for lack of an oracle.
    is_standalone: bool = True


def check_edge_cases(context: Context, options: EdgeOptions) -> None:
    """Check outputs and gradients on edge cases that are derived from the declared inputs."""
    require_finite(timeout=options.timeout, allow_zero=False)
    require_order(context, options.order)
    set_timeout(options.timeout)
    EdgeCheck(context, options).run()


class EdgeCheck:
    def __init__(self, context: Context, options: EdgeOptions) -> None:
        self.context, self.options, self.structure = context, options, options.structure or {}
        self.projections = parse_structure(self.structure, context.case.inputs)
        self.kinds = apply_only_and_skip(KINDS, options.only, options.skip, "edge case kind")
        self.is_standalone = options.is_standalone
        self.results: list[VariantResult] = []
        self.omitted_kinds: Collection[str] = ()
        self.derivative_overrides: dict[str, Any] = {}  # of the baseline's fields

    def run(self) -> None:
        context = self.context
        wrt = self._select_gradient_inputs()
        require_isolation(context.case, wrt, needs_all_state=True)
        if not self.is_standalone:
            context = self._reduce()
        baseline = self.baseline = measure_baseline(context, wrt)
        float_inputs = list_float_inputs(context.case) if self.options.checks_gradients else []
        if missing := [name for name in float_inputs if name not in baseline.wrt]:
            context.record_skip(EdgeReason.NO_GRADIENT, names=missing)
        is_checked = not self.is_standalone and context is self.context
        if (is_checked and is_large(context.case.inputs)) or self._check_unedited(context):
            self._check_variants(context)
        self._report()

    def _select_gradient_inputs(self) -> list[str]:
        case, options = self.context.case, self.options
        excluded = select_tensors(options.no_grad_set or (), case.operands, "no_grad_set input")
        if not options.checks_gradients or not self.context.backend.can_differentiate(case):
            return []
        return [name for name in list_float_inputs(case) if name not in excluded]

    def _reduce(self, keeps_blocks: bool = False) -> Context:
        return reduce_context(self.context, keeps_blocks, keeps_squares=bool(self.projections))

    def _make_probe(self, context: Context, baseline: Baseline) -> Probe:
        return Probe(context, baseline, self.structure, self.options.order)

    def _check_unedited(self, context: Context) -> bool:
        """Return whether the outputs are right. Disable a derivative that already fails."""
        label = "as declared" if context is self.context else "as declared, but reduced"
        variant, baseline = Variant(DECLARED, label, lambda: context.case.inputs), self.baseline
        outcome = self._make_probe(context, baseline).run_variant(variant, baseline.routes)
        self.results.append(VariantResult(variant, baseline.routes, outcome))
        if outcome.stage in (Stage.GRADIENT, Stage.CRASH):
            context.record_skip(EdgeReason.DECLARED_GRADIENT_FAILS)
            self.derivative_overrides = {"wrt": ()}
        elif outcome.stage is Stage.FORWARD_MODE:
            context.record_skip(EdgeReason.DECLARED_FORWARD_MODE_FAILS)
            self.derivative_overrides = {"has_forward_mode": False}
        return outcome.stage is not Stage.OUTPUT

    def _check_variants(self, context: Context) -> None:
        if context is self.context and (context := self._reduce()) is not self.context:
            self.baseline = measure_baseline(context, self.baseline.wrt)
        probe = self._make_probe(context, self.baseline._replace(**self.derivative_overrides))
        # A kind that the user names is tried in full, whatever it costs to compile.
        limits_recompilation = not (self.is_standalone and self.options.only)
        scheduler = VariantScheduler(probe, self._project_structure, limits_recompilation)
        variants = [each for each in self._generate_variants(context) if each.kind in self.kinds]
        self.results += scheduler.run_variants(variants)
        self.omitted_kinds = scheduler.omitted_kinds

    def _generate_variants(self, context: Context) -> Iterator[Variant]:
        case = context.case.replace(compute_precision=self.baseline.compute_precision)
        shapes = self.baseline.shapes
        yield Variant(
            "alone",
            "one input or output at a time",
            lambda: case.inputs,
            is_optional_if_compiled=True,
        )
        sources = {} if context is self.context else self._select_larger_sources()
        for variant in generate_value_variants(case, shapes):
            if variant.kind not in sources:
                yield variant
        for kind, source in sources.items():
            yield from (v for v in generate_value_variants(source, shapes) if v.kind == kind)
        yield from generate_layout_variants(case)
        yield from generate_attribute_variants(case, [len(shape) for shape in shapes])
        yield from generate_shape_variants(case)

    def _select_larger_sources(self) -> dict[str, Case]:
        """Return the case from which to derive each kind that the reduced copy is too small for."""
        sources = {}
        declared_count = count_elements(self.context.case.inputs)
        output_count = sum(map(math.prod, self.baseline.shapes))
        if output_count * MIN_LONG_SUM_TERMS <= declared_count <= MAX_LONG_SUM_ELEMENTS:
            sources["whole"] = self.context.case
        if "large" in self.kinds:  # an online softmax may overflow only between its blocks
            if (context := self._reduce(keeps_blocks=True)) is not self.context:
                sources["large"] = context.case
        return sources

    def _project_structure(self, variant: Variant) -> Variant:
        def make_inputs() -> Inputs:
            return tuple(
                t.with_data(cast_array(self.projections[t.name](upcast(t.data)), t.dtype))
                if t.name in self.projections and is_square(t.shape)
                else t
                for t in variant.make_inputs()
            )

        return variant._replace(make_inputs=make_inputs) if self.projections else variant

    def _report(self) -> None:
        record = self.context.record
        counts: dict[str, Counter[str]] = {}
        failing: dict[tuple[str, bool], list[VariantResult]] = {}
        for result in self.results:
            kind, outcome = result.variant.kind, result.outcome
            counts.setdefault(kind, Counter())[_get_stored_status(outcome)] += 1
            for cause, count in outcome.refusals:
                record.count_refusal(cause, count)
            if outcome.failure:
                # A wrong value must not hide a crash of the same kind.
                failing.setdefault((kind, outcome.stage is Stage.CRASH), []).append(result)
                for place in [outcome.place] if outcome.place else self.context.get_places():
                    phase = BACKWARD if outcome.stage is Stage.GRADIENT else FORWARD
                    record.record_coverage(place, phase, FAILED)
        record.details["kinds"] = {kind: dict(each) for kind, each in counts.items()}
        if failing:
            failure = EdgeCaseFailure(tuple(map(self._shrink_failure, failing.values())))
            stages = {result.outcome.stage for each in failing.values() for result in each}
            raise (CannotVerify if stages == {Stage.STALL} else CheckFailure)(failure)
        passed = {r.variant.kind for r in self.results if r.outcome.has_passed} - {DECLARED}
        if not passed and self.is_standalone:
            raise CannotVerify(Unverified(EdgeReason.NO_ORACLE))
        if kinds := [k for k in self.kinds if k not in passed and k not in self.omitted_kinds]:
            self.context.record_skip(EdgeReason.KINDS_NOT_APPLICABLE, kinds=kinds)

    def _shrink_failure(self, results: Sequence[VariantResult]) -> KindFailure:
        """Return the first of a kind's failures, on the smallest inputs that fail at its stage."""
        case, (variant, routes, outcome) = self.context.case, results[0]
        stage, failure = outcome.stage, outcome.failure
        assert stage and failure
        baseline = self.baseline._replace(wrt=()) if stage is Stage.OUTPUT else self.baseline
        probe, failures = self._make_probe(self.context, baseline), [failure]

        def is_failing(inputs: Inputs) -> bool:
            candidate = variant._replace(make_inputs=lambda: inputs, growth=None)
            outcome = probe.run_variant(candidate, routes)
            if outcome.stage is stage and outcome.failure:
                failures.append(outcome.failure)
            return outcome.stage is stage

        inputs = variant.make_inputs()
        if not outcome.is_timeout and stage is not Stage.STALL:
            eager_routes = [r for r in routes if not is_compiled_route(self.context, r)]
            if eager_routes and eager_routes != routes:
                all_routes, routes = routes, eager_routes
                routes = routes if is_failing(inputs) else all_routes
            # On a compiled route, each smaller shape would be a recompilation.
            inputs = shrink_inputs(case, inputs, is_failing, keeps_shapes=routes != eager_routes)
        declaration = make_declaration(variant.edit_call(case.replace(inputs=inputs)))
        other_labels = tuple(result.variant.label for result in results[1:])
        return KindFailure(
            variant.kind, variant.label, stage, failures[-1], declaration, other_labels
        )


def _get_stored_status(outcome: Outcome) -> str:
    """Return the key that counts `outcome` in `details["kinds"]`."""
    if outcome.failure:
        return "failed"
    return "passed" if outcome.is_applicable else "not applicable"
