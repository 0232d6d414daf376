"""`check_all`: every check that applies, with all the failures reported together."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from optest.case.names import as_tuple, select_tensors
from optest.checks.edge.check import EdgeOptions, check_edge_cases
from optest.checks.gradient.check import check_grad
from optest.checks.gradient.options import GradientOptions
from optest.checks.output import check_output, get_declared_values
from optest.checks.stability import check_stability
from optest.checks.transforms.check import TransformOptions, check_transforms
from optest.checks.transforms.forward_mode import find_transform_obstacle
from optest.declaration.validation import parse_tolerances
from optest.errors import CannotVerify, CheckFailure, Refusal, Unavailable, make_unknown_name_error
from optest.execution.context import Context
from optest.execution.failures.general import CheckAllFailure, CheckAllReason
from optest.execution.monitor import require_isolation
from optest.execution.results import CheckResult, Status
from optest.execution.run import Run
from optest.execution.runner import Check, run_part
from optest.execution.selection import (
    list_differentiable_outputs,
    list_float_inputs,
    select_gradient_inputs,
)
from optest.generators.variant import KINDS
from optest.outcomes import Skip, Unverified

OUTPUT, GRAD, STABILITY, TRANSFORMS, EDGES = CHECKS = (
    "check_output", "check_grad", "check_output_stability", "check_transforms", "check_edge_cases",
)  # fmt: skip
SHORT_NAMES = {name.removeprefix("check_"): name for name in CHECKS} | {"stability": STABILITY}
EXTREME_KINDS = [name for name, kind in KINDS.items() if kind.is_extreme]


class AllOptions(NamedTuple):
    skip: Any = None
    no_grad_set: Any = None
    structure: Mapping[str, Any] | None = None
    atol: float | None = None
    rtol: float | None = None


def check_all(context: Context, options: AllOptions) -> None:
    """Run each check that applies. Their records are `context.record.parts`."""
    tolerances = parse_tolerances(options.atol, options.rtol, equal_nan=False)
    skipped, case = _parse_skip(options.skip), context.case
    excluded = select_tensors(options.no_grad_set or (), case.operands, "no_grad_set input")
    wrt = [name for name in list_float_inputs(case) if name not in excluded]
    has_backward = GRAD not in skipped and context.backend.can_differentiate(case)
    require_isolation(case, wrt if has_backward else (), needs_all_state=True)
    run = context.on_each_route(context.run)[0]
    run.require_inputs_unchanged()
    context.list_checked_outputs(run)
    no_values = (
        None
        if case.reference or get_declared_values(case)
        else Skip(CheckAllReason.NO_EXPECTED_VALUES)
    )
    no_gradient = None if GRAD in skipped else _find_gradient_obstacle(context, run, wrt, options)
    del run
    parts = Parts(context.with_tolerances(tolerances), skipped)
    parts.run(OUTPUT, partial(check_output, limits=tolerances), no_values)
    parts.run(GRAD, partial(_check_grad, options=options), no_gradient)
    is_compared = parts.run(STABILITY, partial(check_stability, limits=tolerances))
    transforms = TransformOptions(
        no_grad_set=options.no_grad_set, structure=options.structure,
        gradients=parts.has_passed(GRAD), is_standalone=False,
    )  # fmt: skip
    obstacle = find_transform_obstacle(context)
    no_transform = Skip(CheckAllReason.NO_TRANSFORM, obstacle=obstacle) if obstacle else None
    parts.run(TRANSFORMS, partial(check_transforms, options=transforms), no_transform)
    kinds = [name for name in KINDS if name not in (*skipped, *EXTREME_KINDS)]
    edges = EdgeOptions(
        only=kinds, no_grad_set=options.no_grad_set, structure=options.structure,
        checks_gradients=parts.has_passed(GRAD), is_standalone=False,
    )  # fmt: skip
    no_kind = None if kinds else Skip(CheckAllReason.NO_KIND_LEFT)
    parts.run(EDGES, partial(check_edge_cases, options=edges), no_kind)
    _record_skips(context, skipped)
    parts.require_no_failure()
    if not (is_compared or parts.has_passed(OUTPUT) or parts.has_passed(GRAD)):
        raise CannotVerify(Unverified(CheckAllReason.ONLY_REPEATABILITY))


class Parts:
    """Runs checks one after another, and keeps their failures for the end."""

    def __init__(self, context: Context, skipped: list[str]) -> None:
        self.context, self.skipped = context, skipped
        self.results: dict[str, CheckResult] = {}

    def run(self, name: str, check: Check, obstacle: Skip | None = None) -> Any:
        """Return the value of `check`, unless it is skipped or has an `obstacle`."""
        if cause := Skip(CheckAllReason.IN_SKIP) if name in self.skipped else obstacle:
            return self.context.record_skip(CheckAllReason.CHECK_NOT_RUN, check=name, cause=cause)
        result = run_part(self.context, name, check)
        if result.status is Status.SKIP:  # the forward has run, so the backward has no kernel
            failure = Unverified(CheckAllReason.NO_BACKWARD_KERNEL, error=result.error)
            result = CheckResult.from_error(CannotVerify(failure))
        if result.error and not result.failure:
            raise result.error
        self.results[name] = result
        return result.value

    def has_passed(self, name: str) -> bool:
        return name in self.results and self.results[name].status is Status.PASS

    def require_no_failure(self) -> None:
        failures = {name: each.failure for name, each in self.results.items() if each.failure}
        if not failures:
            return
        unverified = [name for name in failures if self.results[name].status is Status.UNVERIFIED]
        causes = (each.error.__cause__ for each in self.results.values() if each.error)
        kind = CannotVerify if len(unverified) == len(failures) else CheckFailure
        raise kind(CheckAllFailure(failures, unverified)) from next(filter(None, causes), None)


def _parse_skip(skip: Any) -> list[str]:
    names = [SHORT_NAMES.get(name, name) for name in as_tuple(skip or ())]
    for name in names:
        if name not in CHECKS and name not in KINDS:
            raise make_unknown_name_error("check or edge case kind", name, [*SHORT_NAMES, *KINDS])
    return names


def _find_gradient_obstacle(
    context: Context, run: Run, wrt: list[str], options: AllOptions
) -> Skip | None:
    """Return why there is no gradient to check, or None if there should be one."""
    case = context.case
    if not wrt:
        return Skip(CheckAllReason.NO_FLOAT_INPUT)
    if not context.backend.can_differentiate(case):
        return Skip(CheckAllReason.NO_BACKWARD_DECLARED)
    if not (outputs := list_differentiable_outputs(context, run)):
        return Skip(CheckAllReason.NO_FLOAT_OUTPUT)
    if set(outputs) - set(case.state):
        return None
    try:
        tracked = run.again(wrt=select_gradient_inputs(context, None, options.no_grad_set))
    except (Refusal, Unavailable) as error:
        return Skip(CheckAllReason.UPDATE_REFUSES_GRADIENT, error=error)
    is_tracked = any(tracked.results[name].differentiable for name in outputs)
    return None if is_tracked else Skip(CheckAllReason.UPDATE_NOT_TRACKED)


def _check_grad(context: Context, options: AllOptions) -> None:
    try:
        check_grad(
            context, GradientOptions(no_grad_set=options.no_grad_set, structure=options.structure)
        )
    except Refusal as error:  # the same inputs were accepted without gradients
        raise CannotVerify(
            Unverified(CheckAllReason.REFUSES_GRADIENT, error=error)
        ) from error.__cause__


def _record_skips(context: Context, skipped: list[str]) -> None:
    modes = {mode for _, mode in context.record.routes}
    if "compiled" in context.backend.modes and "compiled" not in modes:
        context.record_skip(CheckAllReason.NOT_COMPILED)
    if EDGES not in skipped:
        context.record_skip(CheckAllReason.EXTREME_KINDS, kinds=EXTREME_KINDS)
    if kinds := [name for name in skipped if name in KINDS]:
        context.record_skip(CheckAllReason.KINDS_IN_SKIP, kinds=kinds)
