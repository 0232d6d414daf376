"""The text of the transforms checks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from optest.execution.failures.transforms import (
    ForwardModeError,
    TransformFailures,
    TransformPart,
    TransformReason,
    VmapError,
    VmapFailure,
    VmapMismatch,
    WrongAbstractResult,
    WrongTangent,
    WrongTangentShape,
    WrongVmapMetadata,
)
from optest.outcomes import Skip, format_message
from optest.reporting.messages.templates import register_templates

PART_LABELS = {
    TransformPart.FORWARD_MODE: "forward mode",
    TransformPart.VMAP: "vmap",
    TransformPart.BACKWARD_VMAP: "vmap of the backward",
    TransformPart.INFERRED_SHAPES: "inferred shapes",
}


def _format_axes(axes: Mapping[str, int]) -> str:
    listed = ", ".join(f"axis {axis} of {name}" for name, axis in axes.items())
    return listed.replace("@SEED", "'s gradient")


def _format_vmap_subject(failure: VmapFailure, output: str) -> str:
    name = output.removesuffix("@GRAD")
    label = f"output {name!r}" if name == output else f"{name}'s gradient"
    return f"under vmap over {_format_axes(failure.axes)} on {failure.route}, {label}"


@format_message.register
def _format_transform_failures(failure: TransformFailures) -> str:
    return "\n\n".join(map(str, failure.failures))


@format_message.register
def _format_forward_mode_error(failure: ForwardModeError) -> str:
    return f"in forward mode on {failure.route}, {failure.error}"


@format_message.register
def _format_tangent_shape(failure: WrongTangentShape) -> str:
    return (
        f"in forward mode on {failure.route}, the tangent of {failure.output!r} has shape "
        f"{list(failure.shape)}, not {list(failure.expected_shape)}"
    )


@format_message.register
def _format_wrong_tangent(failure: WrongTangent) -> str:
    return (
        f"in forward mode on {failure.route}, the tangent of {failure.output!r} for "
        f"{', '.join(map(repr, failure.wrt))} is wrong: {format_message(failure.mismatch)}\n"
        f"  expected values are finite differences of {failure.source}"
    )


@format_message.register
def _format_vmap_error(failure: VmapError) -> str:
    return f"under vmap over {_format_axes(failure.axes)}, {failure.error}"


@format_message.register
def _format_vmap_metadata(failure: WrongVmapMetadata) -> str:
    batch_size, *shape = failure.expected_shape
    return (
        f"{_format_vmap_subject(failure, failure.output)} is {failure.dtype}{list(failure.shape)}, "
        f"for {batch_size} of {failure.expected_dtype}{shape}"
    )


@format_message.register
def _format_vmap_mismatch(failure: VmapMismatch) -> str:
    return (
        f"{_format_vmap_subject(failure, failure.output)} differs from a loop's, "
        f"at batch index {failure.batch_index}: {format_message(failure.mismatch)}"
    )


@format_message.register
def _format_abstract_result(failure: WrongAbstractResult) -> str:
    return f"on {failure.route}, an abstract result is wrong: {failure.subject}: {failure.error}"


def _format_unavailable_part(part: TransformPart, cause: object) -> str:
    return f"{PART_LABELS[part]}: {cause}"


def _format_unavailable_axes(axes: Mapping[str, int], cause: object) -> str:
    return f"vmap over {_format_axes(axes)}: {cause}"


def _format_none_applies(skips: Sequence[Skip]) -> str:
    return f"no transform applies: {'; '.join(map(str, skips))}"


register_templates(
    {
        TransformReason.PART_UNAVAILABLE: _format_unavailable_part,
        TransformReason.SINGLE_TANGENT_UNAVAILABLE: "forward mode for {name!r} alone: {cause}",
        TransformReason.VMAP_AXES_UNAVAILABLE: _format_unavailable_axes,
        TransformReason.ABSTRACT_RESULT_UNAVAILABLE: "{subject}: {cause}",
        TransformReason.UNSUPPORTED_BACKEND: "{backend} has none",
        TransformReason.UNSUPPORTED_TENSORS: "it takes no Sparse, Sequence or Buffer tensors",
        TransformReason.NO_INPUT: "there is no input for it",
        TransformReason.NO_FLOAT_OUTPUT: "there is no float output",
        TransformReason.GRADIENT_NOT_VERIFIED: "no gradient has been checked and passed",
        TransformReason.NO_TANGENT: "its outputs get no tangent",
        TransformReason.LOW_RESOLUTION: (
            "finite differences are too coarse to judge it; give a reference"
        ),
        TransformReason.RANDOM_OUTPUTS: "its results are drawn at random",
        TransformReason.NONE_APPLIES: _format_none_applies,
    }
)
