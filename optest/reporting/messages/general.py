"""The text that any check can have, and that of `check_all`."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence

from optest.case.route import Route
from optest.declaration.caveats import Caveat
from optest.execution.failures.general import (
    CheckAllFailure,
    CheckAllReason,
    DeviceRefusal,
    GeneralReason,
)
from optest.execution.failures.gradient import MissingGradient
from optest.execution.records import Record
from optest.execution.results import Status
from optest.outcomes import UserFailure, format_message
from optest.reporting.messages.templates import register_templates
from optest.reporting.text import escape_unprintable

SKIP_GRAD_HINT = '\nIf the operator is meant to have no backward, pass skip="grad"'


def format_test_failure(record: Record, get_rerun_command: Callable[[], str]) -> str:
    verdict = "cannot verify: " if record.status is Status.UNVERIFIED else ""
    lines = [f"{record.operator}: {verdict}{record.failure}"]
    lines += [str(skip) for skip in record.skips if skip.reason is GeneralReason.UNUSABLE_GPU]
    if command := get_rerun_command():
        lines.append(f"rerun: {command}")
    return escape_unprintable("\n".join(lines))


def format_console_lines(record: Record) -> Iterator[str]:
    """Yield what is printed when a check ends."""
    if kinds := record.details.get("kinds"):
        passed, failed, inapplicable = (
            sum(counts.get(status, 0) for kind, counts in kinds.items() if kind != "declared")
            for status in ("passed", "failed", "not applicable")
        )
        counts = f"{passed} edge cases passed, {failed} failed, {inapplicable} were not applicable"
        yield escape_unprintable(f"{record.operator}: {counts}")
    for text in record.not_checked:
        yield escape_unprintable(f"{record.operator}: not checked: {text}")


@format_message.register
def _format_user_failure(failure: UserFailure) -> str:
    return failure.text


@format_message.register
def _format_device_refusal(failure: DeviceRefusal) -> str:
    return f"on {failure.route}, for inputs that the CPU accepted, {failure.error}"


@format_message.register
def _format_check_all_failure(failure: CheckAllFailure) -> str:
    sections = [f"{', '.join(failure.failures)} did not pass"]
    for name, part in failure.failures.items():
        heading = f"{name} cannot verify" if name in failure.unverified_checks else name
        hint = SKIP_GRAD_HINT if name == "check_grad" and part.find(MissingGradient) else ""
        sections.append(f"{heading}:\n{textwrap.indent(str(part).rstrip() + hint, '  ')}")
    return "\n\n".join(sections) + "\n"


def _format_absent_place(
    place: str, source: str, diagnosis: str, backend: str, present: Sequence[str]
) -> str:
    cause = diagnosis or f"{backend} has {', '.join(present)}"
    return f"place {place!r}, named in {source}, is not present; {cause}"


def _with_route_errors(template: str) -> Callable[[Mapping[Route, str], str], str]:
    def format_errors(errors: Mapping[Route, str], place: str) -> str:
        listed = "; ".join(f"on {route}, {error}" for route, error in errors.items())
        return template.format(errors=listed, place=place)

    return format_errors


def _format_unavailable_mode(errors: Mapping[Route, str], place: str) -> str:
    [(route, error)] = errors.items()
    return f"modes names {route.mode!r}, but on {route.place}, {error}"


LEAVE_OUT_PLACE = (
    " with itself; if {place} is not meant to run this operator, leave it out of places"
)

register_templates(
    {
        GeneralReason.USER_NOTE: "{text}",
        GeneralReason.NO_ROUTE: "the check ran on no route; it must call on_each_route",
        GeneralReason.REFUSED: "{error}",
        GeneralReason.UNUSABLE_GPU: "the GPU: {diagnosis}",
        GeneralReason.ABSENT_PLACE: _format_absent_place,
        GeneralReason.UNAVAILABLE_ROUTE: "{route}: {error}",
        GeneralReason.UNAVAILABLE_NAMED_MODE: _format_unavailable_mode,
        GeneralReason.UNAVAILABLE_NAMED_PLACE: _with_route_errors(
            "places names {place!r}, but {errors}"
        ),
        GeneralReason.NOTHING_RAN: _with_route_errors("nothing ran: {errors}"),
        GeneralReason.FALLBACK_TO_CPU: _with_route_errors(
            "{errors}. That fallback would compare the CPU" + LEAVE_OUT_PLACE
        ),
        GeneralReason.WORK_ON_DEVICE: _with_route_errors(
            "{errors}. That would compare the device" + LEAVE_OUT_PLACE
        ),
        GeneralReason.UNDECLARED_RESULT: "result {name!r}, which outputs does not declare",
        Caveat.SHARED_MEMORY: "that {first!r} and {second!r} share memory; each gets its own",
        Caveat.PYTHON_NUMBERS: "the final values of the Python numbers in {name!r}",
        CheckAllReason.CHECK_NOT_RUN: "{check}: {cause}",
        CheckAllReason.IN_SKIP: "it is in skip",
        CheckAllReason.KINDS_IN_SKIP: "these edge cases, which are in skip: {kinds!j}",
        CheckAllReason.NO_KIND_LEFT: "skip leaves no kind",
        CheckAllReason.EXTREME_KINDS: (
            "the extreme edge cases ({kinds!j}); check_edge_cases tries them"
        ),
        CheckAllReason.NOT_COMPILED: 'compiling; add "compiled" to modes for that',
        CheckAllReason.NO_EXPECTED_VALUES: "there is no reference, and outputs gives no values",
        CheckAllReason.NO_FLOAT_INPUT: "there is no float input to differentiate",
        CheckAllReason.NO_FLOAT_OUTPUT: "there is no float output",
        CheckAllReason.NO_BACKWARD_DECLARED: "no backward is declared",
        CheckAllReason.NO_TRANSFORM: "{obstacle}",
        CheckAllReason.UPDATE_REFUSES_GRADIENT: (
            "it only updates its inputs, and when they require a gradient, {error}"
        ),
        CheckAllReason.UPDATE_NOT_TRACKED: "it only updates its inputs, unseen by autograd",
        CheckAllReason.NO_BACKWARD_KERNEL: "{error}" + SKIP_GRAD_HINT,
        CheckAllReason.REFUSES_GRADIENT: "when the inputs require a gradient, {error}"
        + SKIP_GRAD_HINT,
        CheckAllReason.ONLY_REPEATABILITY: (
            "nothing but repeatability could be checked; give a reference"
        ),
    }
)
