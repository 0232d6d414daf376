"""Groups stored records by the swept line that they belong to, and classifies each line."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum

from optest.execution.failures.sweep import NoValidInput, RefusedLine
from optest.reporting.schema import Row, is_line_metadata

METADATA_KEY = "sweep"  # in `details`, on the last record of each line
NO_CHECK = "sweep"  # the check of a line on which none could run
FAULT_STATUSES = ("crash", "fail", "error")


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    REFUSED = "refused"
    NO_VALID_INPUT = "no valid input"
    NO_KERNEL = "no kernel"
    NO_VERDICT = "no verdict"


def iterate_lines(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Yield the records of each finished line, which are adjacent."""
    group: list[Row] = []
    for row in rows:
        group = [*group, row] if group and group[0]["test"] == row["test"] else [row]
        if has_line_metadata(row):
            yield group
            group = []


def has_line_metadata(row: Row) -> bool:
    return type(row.get("details")) is dict and is_line_metadata(row["details"].get(METADATA_KEY))


def get_line_metadata(rows: Sequence[Row]) -> Row:
    metadata: Row = rows[-1]["details"][METADATA_KEY]
    return metadata


def classify_line(rows: Sequence[Row]) -> Outcome:
    statuses, last = {row["status"] for row in rows}, rows[-1]
    types = {name for failure in last["failures"] for name in failure["types"]}
    if RefusedLine.__name__ in types:
        return Outcome.REFUSED
    if statuses.intersection(FAULT_STATUSES):
        return Outcome.FAILED
    if "pass" in statuses and "unverified" not in statuses:
        return Outcome.PASSED
    if NoValidInput.__name__ in types:
        return Outcome.NO_VALID_INPUT
    has_no_kernel = statuses == {"skip"} and last.get("coverage")
    return Outcome.NO_KERNEL if has_no_kernel else Outcome.NO_VERDICT
