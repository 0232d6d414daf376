"""Adds the structured fields to a record of optest 0.1 or 0.2, which has only their text.

No other module reads a stored message. The patterns are those of these releases, and never change.
"""

from __future__ import annotations

import re

from optest.execution.failures.sweep import NoValidInput, RefusedLine, SweepReason
from optest.isolation.crash import Crash
from optest.reporting.lines import METADATA_KEY, NO_CHECK, has_line_metadata
from optest.reporting.schema import FailureSignature, Row

CONVENTION_PREFIX = "as the operator may leave it open, "
TIMING_OFF_NOTE = "OPTEST_TIMING=off"
NO_VALID_INPUT_PREFIX = "no valid input"
# A crash in a child process has status "fail".
CRASH = re.compile(
    r"\b(crashed \(|ended the process with status |hung for |could then no longer run )"
)
EDGE_CASE_SECTION = re.compile(r"^\[([^\]\n]+)\] .*\n(.*)", re.MULTILINE)  # kind, and first line
QUOTED_NAME = re.compile(r"(?<!\w)'([^'\s]+)'")
ERROR_RATIO = re.compile(r"(\d+(?:\.\d+)?(?:e\+\d+)?) times what rounding explains")
# What varies between the lines of one finding: all that follows the cause, and numbers.
VARIABLE_TEXT = re.compile(r" \(.*|[:;.] .*|(?<!float)(?<!\d)\d+")


def migrate_row(row: Row) -> None:
    """Set `failures`, `skip_reasons` and each measurement's `is_timed`, where they are absent."""
    for measurement in (*row["measurements"], *_list_compared_measurements(row)):
        measurement.setdefault("is_timed", TIMING_OFF_NOTE not in measurement["notes"])
    if "failures" not in row:
        row["failures"] = [signature._asdict() for signature in _parse_failures(row)]
    if "skip_reasons" not in row:
        row["skip_reasons"] = [
            str(SweepReason.CONVENTION) if text.startswith(CONVENTION_PREFIX) else ""
            for text in row["not_checked"]
        ]


def _list_compared_measurements(row: Row) -> list[Row]:
    return [comparison[side] for comparison in row["comparisons"] for side in ("this", "other")]


def _parse_failures(row: Row) -> list[FailureSignature]:
    message = row["message"]
    if row["check"] == NO_CHECK and has_line_metadata(row):
        if message.startswith(row["details"][METADATA_KEY]["source"]):
            return [FailureSignature([RefusedLine.__name__])]
        if message.startswith(NO_VALID_INPUT_PREFIX):
            return [FailureSignature([NoValidInput.__name__])]
    if row["status"] in ("pass", "skip", "started"):
        return []
    if row["status"] == "fail" and (kinds := _list_failed_kinds(row)):
        first_lines = dict(EDGE_CASE_SECTION.findall(message))
        return [_parse_failure(first_lines.get(k, ""))._replace(edge_case=k) for k in kinds]
    signature = _parse_failure(message)
    # An error's text is the user's, so it names neither a crash nor a tensor.
    return [signature._replace(types=[], names=[]) if row["status"] == "error" else signature]


def _parse_failure(message: str) -> FailureSignature:
    first_line, ratio = message.partition("\n")[0], ERROR_RATIO.search(message)
    return FailureSignature(
        types=[Crash.__name__] if CRASH.search(first_line) else [],
        names=QUOTED_NAME.findall(first_line),
        detail=VARIABLE_TEXT.sub("", first_line),
        error_ratio=float(ratio[1]) if ratio else None,
    )


def _list_failed_kinds(row: Row) -> list[str]:
    details = row.get("details")  # the schema does not constrain it
    kinds = details.get("kinds") if isinstance(details, dict) else None
    if not isinstance(kinds, dict):
        return []
    return [
        kind for kind, counts in kinds.items() if isinstance(counts, dict) and counts.get("failed")
    ]
