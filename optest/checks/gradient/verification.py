"""Runs finite differences on candidate functions, and converts their findings to results."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from optest.checks.gradient.function import KernelFunction
from optest.differentiation import (
    DirectionalDerivative,
    InconclusiveError,
    IncorrectDerivativeError,
    JacobianEntry,
    Verification,
    VerificationOptions,
    verify_gradient,
)
from optest.errors import CannotVerify, CheckFailure
from optest.execution.context import Context
from optest.execution.failures.gradient import (
    GradientFailure,
    GradientReason,
    MissingGradient,
    NumericSource,
    WrongDirectionalDerivative,
    WrongJacobianEntry,
)
from optest.outcomes import Unverified, format_message


class Candidate(NamedTuple):
    source: NumericSource
    function: KernelFunction


def verify_candidates(
    context: Context, candidates: Iterable[Candidate], options: VerificationOptions
) -> tuple[Candidate, Verification]:
    """Return the first candidate whose verification is conclusive, or raise if that one fails."""
    inconclusive = []
    for candidate in candidates:
        source, function = candidate
        try:
            if verification := _verify_function(context, function, options):
                return candidate, verification
        except IncorrectDerivativeError as error:
            raise CheckFailure(_build_failure(error.finding, candidate)) from None
        except InconclusiveError as error:
            inconclusive.append(
                Unverified(
                    GradientReason.INCONCLUSIVE,
                    route=function.kernel.route,
                    cause=error.cause,
                    names=error.names,
                    fraction=error.fraction,
                    source=source,
                    has_reference=bool(context.case.reference),
                )
            )
    raise CannotVerify(inconclusive[0])


def _verify_function(
    context: Context, function: KernelFunction, options: VerificationOptions
) -> Verification | None:
    is_upcast = function.is_upcast_of(context.case)
    try:
        return verify_gradient(function, options, context.rng, is_upcast)
    except IncorrectDerivativeError:
        if not function.ignore_absorbed_outputs():
            raise
    context.record_skip(GradientReason.ABSORBED_OUTPUTS)
    return verify_gradient(function, options, context.rng, is_upcast)


def record_verification(
    context: Context, source: NumericSource, verification: Verification
) -> None:
    details, fraction = context.record.details, verification.verified_fraction
    resolution = min(verification.resolution, 1.0)
    details["numeric"] = format_message(source)
    details["share_verified"] = min(fraction, details.get("share_verified", 1.0))
    details["resolution"] = max(resolution, details.get("resolution", 0.0))
    if not verification.covers_all_outputs:
        context.record_skip(GradientReason.NON_DIFFERENTIABLE_POINTS, fraction=1 - fraction)
    if not verification.resolves_single_elements:
        context.record_skip(
            GradientReason.LOW_RESOLUTION,
            resolution=resolution,
            global_resolution=verification.global_resolution,
            source=source,
        )


def _build_failure(
    finding: JacobianEntry | DirectionalDerivative, candidate: Candidate
) -> GradientFailure:
    source, function = candidate
    route, values = function.kernel.route, (finding.analytic, finding.numeric, source)
    if isinstance(finding, DirectionalDerivative):
        if finding.name in function.missing_gradients:
            return MissingGradient(route, finding.name)
        return WrongDirectionalDerivative(
            route, finding.name, *values, finding.direction, finding.tolerance
        )
    name = function.inputs.get_segment_at(finding.input_index).name
    output_element = function.outputs.format_position(finding.output_index)
    input_element = function.inputs.format_position(finding.input_index)
    if name in function.missing_gradients:
        return MissingGradient(route, name, entry=(output_element, input_element, finding.numeric))
    return WrongJacobianEntry(
        route, name, *values, output_element, input_element, finding.error, finding.one_sided_gap,
        finding.tie_count, finding.pattern, finding.is_jittered,
    )  # fmt: skip
