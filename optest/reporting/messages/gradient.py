"""The text of the gradient checks."""

from __future__ import annotations

import math
from collections.abc import Sequence

from optest.case.route import Route
from optest.differentiation import DirectionKind, InconclusiveCause
from optest.execution.failures.gradient import (
    GradientFailure,
    GradientMismatch,
    GradientReason,
    GradOutputLayoutFailure,
    LayoutDependentGradient,
    MissingGradient,
    NonAdditiveGradient,
    NonFloatOutput,
    NonLinearGradient,
    NonRepeatableGradient,
    NonZeroGradientOfEmptyOutput,
    NumericSource,
    RouteOutputSizeMismatch,
    SecondOrderFailure,
    SingleInputFailure,
    WrongDirectionalDerivative,
    WrongGradientMetadata,
    WrongJacobianEntry,
)
from optest.outcomes import format_message
from optest.reporting.messages.templates import register_templates

WHEN_ALONE = " when no other input requires one"
MIN_PRINTED_FRACTION = 1e-3  # a smaller one would be printed as 0.0%
DIRECTION_LABELS = {
    DirectionKind.GRADIENT: "the gradient itself",
    DirectionKind.INPUT: "the input itself",
    DirectionKind.ROWS: "whole rows",
    DirectionKind.COLUMNS: "whole columns",
    DirectionKind.RANDOM: "a random direction",
    DirectionKind.ZERO_ELEMENTS: "the elements where it is 0",
}
UNDETECTABLE = "finite differences of {source} would not show an error of {fraction:.0%}"
INCONCLUSIVE_TEMPLATES = {
    InconclusiveCause.NO_FINITE_OUTPUT: "every output is NaN or inf",
    InconclusiveCause.NOT_SMOOTH: (
        "{fraction:.0%} of the outputs are discontinuous, random or undefined "
        "at every step size tried for {names}"
    ),
    InconclusiveCause.LOW_RESOLUTION: UNDETECTABLE,
    InconclusiveCause.LOW_DIRECTIONAL_RESOLUTION: (
        "the effect of {names} is below the rounding error or at non-differentiable points, so "
        + UNDETECTABLE
    ),
}


def _format_subject(failure: GradientFailure) -> str:
    return f"the gradient of {failure.name!r} on {failure.route}"


@format_message.register
def _format_source(source: NumericSource) -> str:
    if source.is_autograd:
        return "the reference's autograd"
    return f"the {source.kernel_dtype} kernel" if source.kernel_dtype else "the reference"


@format_message.register
def _format_missing_gradient(failure: MissingGradient) -> str:
    summary = f"{failure.route} gives no gradient for {failure.name!r}"
    if failure.is_alone:
        return f"{summary}{WHEN_ALONE}. To check all else, pass each_alone=False"
    evidence = "the outputs depend on it"
    if failure.entry:
        evidence = "d {} / d {} is {:.6g}".format(*failure.entry)
    return (
        f"{summary}, but {evidence}. "
        f"If {failure.name!r} is meant to have none, pass no_grad_set={{{failure.name!r}}}"
    )


@format_message.register
def _format_jacobian_entry(failure: WrongJacobianEntry) -> str:
    numeric = f"{failure.numeric:.9g} (±{failure.error:.1g})"
    if failure.one_sided_gap:
        low, high = (failure.numeric + side * failure.one_sided_gap / 2 for side in (-1, 1))
        numeric = f"one-sided derivatives {low:.6g} and {high:.6g}"
    pattern = f" ({format_message(failure.pattern)})" if failure.pattern else ""
    others = failure.tie_count - 1
    tie = f", perturbed with the {others} equal to it" if others else ""
    jitter = ", with the inputs perturbed off their ties and zeros" if failure.is_jittered else ""
    return (
        f"{_format_subject(failure)} is wrong{pattern}\n"
        f"  worst at d {failure.output_element} / d {failure.input_element}{tie}:\n"
        f"  analytic {failure.analytic:.9g}, numeric {numeric}, "
        f"from {format_message(failure.source)}{jitter}"
    )


@format_message.register
def _format_directional_derivative(failure: WrongDirectionalDerivative) -> str:
    analytic, numeric = failure.analytic, failure.numeric
    text = (
        f"{_format_subject(failure)} is wrong along {DIRECTION_LABELS[failure.direction]}:\n"
        f"  analytic {analytic:.6g}, numeric {numeric:.6g}, from {format_message(failure.source)}"
    )
    ratio = abs(analytic - numeric) / failure.tolerance if failure.tolerance else math.nan
    if not math.isfinite(ratio):
        return text
    is_bias = failure.direction is DirectionKind.GRADIENT and numeric
    kind = f"a bias of {analytic / numeric - 1:+.2%}" if is_bias else "local or scattered"
    return f"{text}\n  {ratio:.3g} times what rounding explains, and {kind}"


@format_message.register
def _format_gradient_mismatch(failure: GradientMismatch) -> str:
    condition = WHEN_ALONE if failure.is_alone else ""
    return (
        f"{_format_subject(failure)} is wrong{condition}: {format_message(failure.mismatch)}\n"
        f"  expected values are those of {failure.reference_route or 'the reference'} in "
        f"{failure.reference_dtype}, which finite differences confirm"
    )


@format_message.register
def _format_gradient_metadata(failure: WrongGradientMetadata) -> str:
    attribute = "shape" if failure.shape != failure.input_shape else "dtype"
    return (
        f"{_format_subject(failure)} has the wrong {attribute}: it is "
        f"{failure.dtype}{list(failure.shape)}, "
        f"the input {failure.input_dtype}{list(failure.input_shape)}"
    )


@format_message.register
def _format_non_zero_gradient(failure: NonZeroGradientOfEmptyOutput) -> str:
    return f"{_format_subject(failure)} is not zero for an empty output; it holds {failure.value}"


@format_message.register
def _format_non_repeatable_gradient(failure: NonRepeatableGradient) -> str:
    subject = _format_subject(failure)
    if failure.mismatch is None:
        return f"{subject} is not bitwise equal to its own repeat"
    return f"{subject} differs from its own repeat: {format_message(failure.mismatch)}"


@format_message.register
def _format_non_linear_gradient(failure: NonLinearGradient) -> str:
    return (
        f"{_format_subject(failure)} is not linear in the output gradient: "
        f"scaled by {failure.factor:.3g}, {format_message(failure.mismatch)}"
    )


@format_message.register
def _format_non_additive_gradient(failure: NonAdditiveGradient) -> str:
    return (
        f"{_format_subject(failure)} is wrong for user_defined_grad_outputs: "
        f"{format_message(failure.mismatch)}"
    )


@format_message.register
def _format_layout_dependence(failure: LayoutDependentGradient) -> str:
    return (
        f"{_format_subject(failure)} is wrong when the output gradient is {failure.layout}: "
        f"{format_message(failure.mismatch)}"
    )


@format_message.register
def _format_single_input_failure(failure: SingleInputFailure) -> str:
    return f"for the gradient of {failure.name!r}{WHEN_ALONE}, {failure.failure}"


@format_message.register
def _format_layout_failure(failure: GradOutputLayoutFailure) -> str:
    return f"for an output gradient that is {failure.layout}, {failure.failure}"


@format_message.register
def _format_second_order_failure(failure: SecondOrderFailure) -> str:
    return f"in the second derivative, {failure.failure}"


@format_message.register
def _format_output_size_mismatch(failure: RouteOutputSizeMismatch) -> str:
    return f"{failure.route} and {failure.first_route} give outputs of different sizes"


@format_message.register
def _format_non_float_output(failure: NonFloatOutput) -> str:
    return f"output {failure.output!r} is not a float on {failure.route}"


def _format_inconclusive(
    route: Route,
    cause: InconclusiveCause,
    names: Sequence[str],
    fraction: float,
    source: NumericSource,
    has_reference: bool,
) -> str:
    explanation = INCONCLUSIVE_TEMPLATES[cause].format(
        names=", ".join(names), fraction=fraction, source=format_message(source)
    )
    advice = "Other inputs may help; else give user_defined_grads or no_grad_set"
    if not has_reference:
        advice = f"Declare a reference, or let the operator run in a wider dtype. {advice}"
    return f"the gradient on {route}: {explanation}. {advice}"


def _format_low_resolution(
    resolution: float, global_resolution: float, source: NumericSource
) -> str:
    errors = f"errors under {resolution:.0%}" if resolution < 1 else "an error"
    return (
        f"{errors} in a single gradient element, which finite differences of "
        f"{format_message(source)} cannot resolve; a general one of "
        f"{max(global_resolution, MIN_PRINTED_FRACTION):.1%} would have shown"
    )


register_templates(
    {
        GradientReason.NO_FINITE_OUTPUT: "the gradient on {route}: every output is NaN or inf",
        GradientReason.INCONCLUSIVE: _format_inconclusive,
        GradientReason.FROZEN_INPUTS: "the gradient of {names!j}, which the module does not train",
        GradientReason.INPUT_REFUSES_GRADIENT: (
            "the gradient of {name!r}: when it requires one, {error}"
        ),
        GradientReason.INPUT_REQUIRES_NO_GRADIENT: (
            "the gradient of {name!r}: it was declared as requiring none, "
            "and the backward gives none"
        ),
        GradientReason.NON_DIFFERENTIABLE_OUTPUT: (
            "the gradient through {name!r}, which is marked as having none"
        ),
        GradientReason.BACKWARD_NOT_IMPLEMENTED: "gradients: {error}",
        GradientReason.FORWARD_REFUSES_GRADIENTS: "gradients: when the inputs require one, {error}",
        GradientReason.UNDECLARED_PARAMETERS: (
            "the gradient of the tensors that the function holds by itself; "
            "pass them as arguments, or keep them in a module"
        ),
        GradientReason.NON_FINITE_OUTPUTS: "the gradient through the outputs that are NaN or inf",
        GradientReason.ABSORBED_OUTPUTS: (
            "finite differences of the outputs that rounding decides, as in a fully masked row"
        ),
        GradientReason.NON_DIFFERENTIABLE_POINTS: (
            "{fraction:.1%} of the outputs, which are at non-differentiable points"
        ),
        GradientReason.LOW_RESOLUTION: _format_low_resolution,
        GradientReason.EACH_ALONE_DISABLED: (
            "the gradient of each input alone, as each_alone is off"
        ),
        GradientReason.EACH_ALONE_LIMIT: "the gradient of each input alone, beyond {limit} of them",
        GradientReason.ROUTE_OUTPUTS_DIFFER: (
            "why {route} gives other outputs; it had its own numeric pass"
        ),
        GradientReason.USER_DEFINED_GRADS: (
            "finite differences, because user_defined_grads replace them"
        ),
        GradientReason.NO_UPCAST_BACKWARD: "a backward in {dtype}: {error}",
        GradientReason.NO_REFERENCE_BACKWARD: "the reference's backward: {error}",
        GradientReason.SECOND_ORDER_MODES: "second derivatives in the modes {modes!j}",
    }
)
