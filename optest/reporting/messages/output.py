"""The text for a run, and for the comparison of its results."""

from __future__ import annotations

from optest.execution.failures.output import (
    CPU,
    DECLARED,
    EXPECTED,
    REFERENCE,
    REPEAT,
    AgainstReason,
    BackwardException,
    BufferMismatch,
    GradientVerdict,
    Implementation,
    ImplementationGradientMismatch,
    ImplementationMismatch,
    InferenceMismatch,
    LowPrecisionResult,
    MetadataMismatch,
    MissingOutput,
    MutatedGradOutput,
    MutatedInput,
    NondeterministicOutput,
    OutOfBoundsWrite,
    OutputReason,
    PerturbedParameterFailure,
    ResultCountMismatch,
    ShapeMismatch,
    StabilityReason,
    StructureMismatch,
    UninitializedOutput,
    ValueMismatch,
)
from optest.outcomes import format_message
from optest.reporting.messages.templates import register_templates

AGAINST_LABELS = {EXPECTED: "what is expected", REPEAT: "its own repeat"}
IMPLEMENTATION_LABELS = {Implementation.OPERATOR: "this one", Implementation.OTHER: "the other"}
ORACLE_LABELS: dict[str | Implementation, str] = {
    REFERENCE: "the reference",
    **{side: f"{label} run in float64" for side, label in IMPLEMENTATION_LABELS.items()},
}
SIDE_LABELS = {"before": "before the start of", "after": "past the end of"}
BUFFER_VIOLATIONS = {
    "assign": "depends on what the buffer held",
    "add": "is not added onto what the buffer held",
}


def _format_phase(is_backward: bool) -> str:
    return "backward" if is_backward else "operator"


@format_message.register
def _format_value_mismatch(failure: ValueMismatch) -> str:
    against = AGAINST_LABELS.get(failure.against, failure.against)
    details = format_message(failure.mismatch)
    return f"output {failure.name!r} on {failure.route} differs from {against}: {details}"


@format_message.register
def _format_shape_mismatch(failure: ShapeMismatch) -> str:
    against = AGAINST_LABELS.get(failure.against, failure.against)
    conjunction = "not" if failure.against == DECLARED else f"but {against} has"
    return (
        f"output {failure.name!r} on {failure.route} has shape {list(failure.actual)}, "
        f"{conjunction} {list(failure.expected)}"
    )


@format_message.register
def _format_metadata_mismatch(failure: MetadataMismatch) -> str:
    if failure.against == DECLARED:
        verb = {"dtype": "has dtype", "lod": "has LoD"}.get(failure.attribute, "is")
        subject = f"output {failure.name!r} on {failure.route}"
        return f"{subject} {verb} {failure.actual}, not {failure.expected}"
    against = "the CPU" if failure.against == CPU else failure.against
    return (
        f"output {failure.name!r} is {failure.actual} on {failure.route}, "
        f"but {against}'s is {failure.expected}"
    )


@format_message.register
def _format_low_precision_result(failure: LowPrecisionResult) -> str:
    return (
        f"output {failure.name!r} on {failure.route} is {failure.dtype}, although no float input "
        f"is less precise than {failure.input_dtype}. If that is intended, return {failure.dtype} "
        "from `reference`, or declare it in `outputs` or `compute_dtype`"
    )


@format_message.register
def _format_inference_mismatch(failure: InferenceMismatch) -> str:
    return (
        f"output {failure.name!r} on {failure.route} was inferred to be "
        f"{failure.inferred_dtype}{list(failure.inferred_shape)}, "
        f"but is {failure.dtype}{list(failure.shape)}"
    )


@format_message.register
def _format_missing_output(failure: MissingOutput) -> str:
    if failure.against == CPU:
        return f"{failure.route} gives no output {failure.name!r}, as the CPU does"
    return f"output {failure.name!r} on {failure.route} was never written"


@format_message.register
def _format_nondeterministic_output(failure: NondeterministicOutput) -> str:
    return f"output {failure.name!r} on {failure.route} repeats with other bits"


@format_message.register
def _format_uninitialized_output(failure: UninitializedOutput) -> str:
    return (
        f"{failure.element_count} element(s) of output {failure.name!r} on {failure.route} "
        "depend on what fresh memory holds"
    )


@format_message.register
def _format_buffer_mismatch(failure: BufferMismatch) -> str:
    return (
        f"the {failure.mode!r} Buffer {failure.name!r} on {failure.route} "
        f"{BUFFER_VIOLATIONS[failure.mode]}: {format_message(failure.mismatch)}"
    )


def _format_mutation(failure: MutatedInput | MutatedGradOutput) -> str:
    if failure.mismatch:
        return format_message(failure.mismatch)
    return f"now {failure.dtype}{list(failure.shape)}"


@format_message.register
def _format_mutated_input(failure: MutatedInput) -> str:
    return (
        f"on {failure.route}, the {_format_phase(failure.is_backward)} changed its input "
        f"{failure.name!r} (if it may, name the input in `inplace`): {_format_mutation(failure)}"
    )


@format_message.register
def _format_mutated_grad_output(failure: MutatedGradOutput) -> str:
    return (
        f"on {failure.route}, the backward changed the gradient of {failure.name!r} "
        f"(if it may, set `consumes_output_grad`): {_format_mutation(failure)}"
    )


@format_message.register
def _format_out_of_bounds_write(failure: OutOfBoundsWrite) -> str:
    target = repr(failure.name)
    if failure.is_allocation:
        target = f"a tensor that it allocated, {failure.name}"
    phase = _format_phase(failure.is_backward)
    return f"on {failure.route}, the {phase} wrote {SIDE_LABELS[failure.side]} {target}"


@format_message.register
def _format_backward_exception(failure: BackwardException) -> str:
    raised = f"raised {failure.error_type}".rstrip()
    return f"on {failure.route}, the backward {raised}: {failure.message}"


@format_message.register
def _format_perturbed_parameter_failure(failure: PerturbedParameterFailure) -> str:
    return f"with the module's constant parameters perturbed, {failure.failure}"


@format_message.register
def _format_structure_mismatch(failure: StructureMismatch) -> str:
    sides = f"{failure.route} and the {failure.against.removeprefix('the ')}"
    if isinstance(failure.actual[0], str):
        difference = f"order their fields differently: {failure.actual}"
    else:
        difference = f"group their results differently: {failure.actual} in each item"
    return f"{sides} {difference} against {failure.expected}"


@format_message.register
def _format_result_count_mismatch(failure: ResultCountMismatch) -> str:
    actual, expected = list(failure.actual), list(failure.expected)
    return (
        f"{failure.route} returns {len(actual)} tensor(s), the other {len(expected)}: "
        f"{actual} against {expected}"
    )


@format_message.register
def _format_implementation_mismatch(failure: ImplementationMismatch) -> str:
    lines = [str(failure.failure)]
    for oracle, errors in failure.max_errors.items():
        listed = (f"{IMPLEMENTATION_LABELS[side]} is off by {e:.3g}" for side, e in errors.items())
        lines.append(f"against {ORACLE_LABELS[oracle]}, {', '.join(listed)}")
    if failure.closer:
        lines.append(f"{IMPLEMENTATION_LABELS[failure.closer]} is nearer the exact result")
    elif failure.max_errors:
        lines.append("each agrees with itself in float64, so they compute different functions")
    return "\n  ".join(lines)


@format_message.register
def _format_implementation_gradient_mismatch(failure: ImplementationGradientMismatch) -> str:
    verdicts = failure.operator_verdict, failure.other_verdict
    are_both_right = set(verdicts) == {GradientVerdict.RIGHT}
    operator, other = (verdict.name.lower() for verdict in verdicts)
    return (
        f"the gradient of {failure.name!r} on {failure.route} differs from the other: "
        f"{format_message(failure.mismatch)}\n"
        f"  finite differences say that this one is {operator}, and the other {other}"
        f"{', so they compute different functions' if are_both_right else ''}"
    )


def _format_no_gpu(diagnosis: str, is_present: bool) -> str:
    cause = "it is not among the places" if is_present else "none is present"
    return f"the GPU: {diagnosis or cause}"


def _format_no_upcast(has_upcast_run: bool) -> str:
    if has_upcast_run:
        return "its float64 run computes in float32"
    return "there is no wider dtype to run in"


def _format_no_accuracy_oracle(has_upcast_run: bool, has_one_place: bool) -> str:
    ending = "; only repeatability was checked" if has_one_place else ""
    return f"accuracy: {_format_no_upcast(has_upcast_run)}, and there is no reference{ending}"


def _format_only_repeatability(has_upcast_run: bool) -> str:
    return (
        f"only repeatability could be checked: {_format_no_upcast(has_upcast_run)}, there is no "
        "reference, and places leaves out the CPU. Give a reference, or name the CPU if the "
        "operator runs there"
    )


register_templates(
    {
        OutputReason.NON_NUMERIC_RESULT: "result {name!r}, which is neither a tensor nor a number",
        OutputReason.NO_FINITE_VALUE: (
            "output {name!r} on {route} is all NaN or inf, so nothing finite was compared"
        ),
        OutputReason.ILL_CONDITIONED: (
            "rounding alone changes output {name!r} on {route} by over 10%; declare better "
            "conditioned inputs, or specify atol and rtol"
        ),
        OutputReason.REFERENCE_NOT_FLOAT64: "a float64 reference: it ran in {dtype}, since {error}",
        OutputReason.UPCAST_RUN_REFUSED: "a run in {dtype} on {place}, where {error}",
        OutputReason.DECLARED_VALUES_UNUSED: (
            "the values in outputs, because reference takes their place"
        ),
        OutputReason.NO_EXPECTED_VALUE: "the values of {name!r}, for which none are given",
        OutputReason.OUTPUT_NOT_RETURNED: "{name!r} on {route}, which does not return it",
        OutputReason.OUTPUT_NEVER_PRODUCED: "no mode produced the output {name!r}",
        OutputReason.NO_OUTPUT_PRODUCED: "{route} produced none of the outputs",
        OutputReason.NO_LOD_IN_MODE: (
            "the LoD of output {name!r} on {route}, since that mode carries none"
        ),
        OutputReason.ALLOCATION_RUN_REFUSED: (
            "writes past its own tensors: while its allocations were traced, {error}"
        ),
        OutputReason.ALLOCATIONS_OF_COMPILED: (
            "writes past its own tensors, since a compiled function's allocations cannot be traced"
        ),
        StabilityReason.NO_GPU: _format_no_gpu,
        StabilityReason.NO_ACCURACY_ORACLE: _format_no_accuracy_oracle,
        StabilityReason.ONLY_REPEATABILITY: _format_only_repeatability,
        StabilityReason.CPU_NOT_IN_PLACES: "agreement with the CPU, which places leaves out",
        StabilityReason.CPU_UNAVAILABLE: "agreement with the CPU: {error}",
        StabilityReason.NO_ORACLE_VALUE: "{name!r} against {against}, which gives no value for it",
        StabilityReason.ORACLE_NOT_RANDOM: "{name!r} against {against}, as only it is random",
        AgainstReason.NO_BACKWARD: "gradients, since one side has no backward",
        AgainstReason.OTHER_UNAVAILABLE: "the other implementation cannot run: {error}",
        AgainstReason.STATE_NOT_UPDATED: (
            "the final value of {name!r}, which the other does not update"
        ),
        AgainstReason.OUTPUT_NOT_DIFFERENTIABLE: (
            "the gradient through {name!r}, as the other gives it none"
        ),
        AgainstReason.NO_GRADIENT_ON_EITHER_SIDE: (
            "the gradient of {name!r}, which neither side gives"
        ),
        AgainstReason.NO_GRADIENT_IN_OTHER: (
            "the gradient of {name!r}, which the other does not have"
        ),
        AgainstReason.NO_FINITE_GRADIENT: "the other's gradient of {name!r} is all NaN or inf",
        AgainstReason.NON_FINITE_GRADIENT_ELEMENTS: (
            "the gradient of {name!r} where the other's is NaN or inf"
        ),
    }
)
