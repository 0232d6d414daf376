"""The text of the failures and skips of a sweep."""

from __future__ import annotations

from optest.execution.failures.sweep import (
    ConventionReason,
    GeneratedIntegersFailure,
    NoValidInput,
    RefusedLine,
    SweepReason,
    UnexpectedError,
)
from optest.outcomes import format_message
from optest.reporting.messages.templates import register_templates


@format_message.register
def _format_refused_line(failure: RefusedLine) -> str:
    return f"{failure.source}: {failure.cause}"


@format_message.register
def _format_no_valid_input(failure: NoValidInput) -> str:
    return f"no valid input: {failure.refusal or 'its results are not finite'}"


@format_message.register
def _format_unexpected_error(failure: UnexpectedError) -> str:
    return f"{failure.error_type}: {failure.message}"


@format_message.register
def _format_generated_integers(failure: GeneratedIntegersFailure) -> str:
    return (
        f"{failure.failure}\n"
        "Its integer inputs were generated. If they are invalid, it should have raised an error."
    )


register_templates(
    {
        SweepReason.CONVENTION: "as the operator may leave it unspecified, {cause}",
        SweepReason.IN_PLACE_INPUTS: "whether it may change {names!j}, as it does",
        SweepReason.UNTRACKED_UPDATE: "gradients: it overwrites its inputs, untracked by autograd",
        SweepReason.NO_GRADIENT: "the gradient of {names!j}: there is none",
        SweepReason.NO_CHECK_APPLIES: "none of the checks applies",
        ConventionReason.FACTOR_SIGNS: "the signs of its vectors, except in their product",
        ConventionReason.UNWRITTEN_RESULTS: "{names!j}, which the CPU never writes",
        ConventionReason.WORKSPACE: "{names!j}, which is a workspace",
        ConventionReason.SYMMETRIC_INPUT: (
            "the gradient of {name!r}, except for symmetric perturbations"
        ),
        ConventionReason.TRIANGULAR_INPUT: "a {name!r} that is not triangular",
        ConventionReason.REPEATED_INDICES: "the gradient where indices repeat",
        ConventionReason.REPEATED_INDICES_IN_EDGE_CASES: (
            "gradients, as indices repeat in edge cases"
        ),
    }
)
