"""The text of `check_edge_cases`, and of the reduction of a large declaration."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence

from optest.execution.failures.edge import (
    EdgeCaseFailure,
    EdgeReason,
    KindFailure,
    MissingResults,
    SingleGradOutputFailure,
    SizeLimit,
)
from optest.outcomes import format_message
from optest.reporting.declaration import format_declaration
from optest.reporting.messages.templates import register_templates

MAX_LISTED = 8  # other failing variants of one kind, or reduced inputs
SIZE_LIMITS = {
    SizeLimit.INPUT_ELEMENTS: "the inputs would exceed the element budget",
    SizeLimit.OUTPUT_ELEMENTS: "the outputs would exceed the element budget",
    SizeLimit.PAIRWISE_WORK: "the work may be quadratic in that length",
    SizeLimit.PYTHON_LINES: "a run would execute too many lines of Python",
    SizeLimit.TIMEOUT: "a run exceeded the timeout, as its duration on a shorter axis predicts",
    SizeLimit.MEMORY: "a run raised under the memory limit for that length",
}


@format_message.register
def _format_edge_case_failure(failure: EdgeCaseFailure) -> str:
    sections = [f"edge cases fail: {', '.join(failure.kinds)}", *map(str, failure.failures)]
    return "\n\n".join(sections) + "\n"


@format_message.register
def _format_kind_failure(failure: KindFailure) -> str:
    lines = [str(failure.failure), format_declaration(failure.declaration)]
    if labels := failure.other_labels:
        lines.append(f"also when {'; '.join(labels[:MAX_LISTED])}")
        if len(labels) > MAX_LISTED:
            lines[-1] += f"; and in {len(labels) - MAX_LISTED} more"
    return f"[{failure.kind}] {failure.label}:\n" + textwrap.indent("\n".join(lines), "    ")


@format_message.register
def _format_single_grad_output_failure(failure: SingleGradOutputFailure) -> str:
    return f"with only {failure.name!r} given a gradient, {failure.failure}"


@format_message.register
def _format_missing_results(failure: MissingResults) -> str:
    return failure.error


def _format_reduced_inputs(shapes: Mapping[str, Sequence[int]]) -> str:
    listed = [f"{name} {list(shape)}" for name, shape in shapes.items()]
    if len(listed) > MAX_LISTED:
        listed[MAX_LISTED:] = [f"and {len(listed) - MAX_LISTED} more"]
    return f"derived inputs at the declared size; they are reduced to {', '.join(listed)}"


def _format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{kind} ({count})" for kind, count in counts.items())


def _format_element_budget(counts: Mapping[str, int]) -> str:
    return (
        f"these edge cases, which exceed the element budget: {_format_counts(counts)}; "
        "declare smaller inputs, or name fewer kinds in check_edge_cases(only=...)"
    )


def _format_recompilation_budget(counts: Mapping[str, int]) -> str:
    return (
        f"these edge cases on compiled code, which each would recompile: {_format_counts(counts)}; "
        "check_edge_cases(only=...) tries every case of the kinds that it names"
    )


def _format_size_budget(length: int, new_lengths: Sequence[int], limit: SizeLimit) -> str:
    listed = ", ".join(map(str, new_lengths))
    return f"lengths {listed} for the axes of length {length}: {SIZE_LIMITS[limit]}"


register_templates(
    {
        EdgeReason.NO_ORACLE: "no edge case applies and has an oracle; declare a reference",
        EdgeReason.KINDS_NOT_APPLICABLE: (
            "these kinds, which do not apply or have no oracle: {kinds!j}"
        ),
        EdgeReason.NO_GRADIENT: "the gradient of {names!j}: there is none, or it is excluded",
        EdgeReason.NO_FORWARD_MODE: "forward mode: {error}",
        EdgeReason.DECLARED_GRADIENT_FAILS: (
            "gradients on edge cases, since those of the declared inputs already fail"
        ),
        EdgeReason.DECLARED_FORWARD_MODE_FAILS: (
            "forward mode on edge cases, since it already fails on the declared inputs"
        ),
        EdgeReason.REDUCED_INPUTS: _format_reduced_inputs,
        EdgeReason.ELEMENT_BUDGET: _format_element_budget,
        EdgeReason.SIZE_BUDGET: _format_size_budget,
        EdgeReason.RECOMPILATION_BUDGET: _format_recompilation_budget,
    }
)
