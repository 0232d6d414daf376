"""Builds the records that a sweep makes itself, outside any check."""

from __future__ import annotations

import optest.reporting.messages.sweep  # noqa: F401  (registers the text of each failure)
from optest.execution.failures.sweep import UnexpectedError
from optest.execution.records import Record
from optest.execution.results import Status
from optest.outcomes import Failure
from optest.reporting.lines import NO_CHECK


def make_line_record(text: str, status: Status, failure: Failure) -> Record:
    """Return the record of the line `text`, on which no check could run."""
    return set_failure(Record(text, NO_CHECK), status, failure)


def set_failure(record: Record, status: Status, failure: Failure) -> Record:
    record.status, record.failure, record.message = status, failure, str(failure)
    return record


def describe_error(error: BaseException) -> UnexpectedError:
    return UnexpectedError(type(error).__name__, str(error))
