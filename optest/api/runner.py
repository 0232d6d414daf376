"""Surrounds each check that a user calls: publishes its record, and raises its failure."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NoReturn

from optest.api.origin import LAUNCH_DIRECTORY, Origin
from optest.backends.warning_filter import suppress_warnings
from optest.case.case import Case
from optest.errors import CheckFailure
from optest.execution.monitor import Monitor
from optest.execution.records import Record
from optest.execution.results import CheckResult
from optest.execution.runner import Check, run_check
from optest.reporting import hooks
from optest.reporting.messages import format_console_lines, format_test_failure

__unittest = True  # keeps these frames out of unittest's tracebacks
__tracebackhide__ = True  # and out of pytest's


def perform_check(
    record: Record,
    origin: Origin,
    declare: Callable[[], Case],
    check: Check,
    is_isolated: bool = True,
) -> Any:
    """Return the value of `check`. Its record is stored and printed, whatever happens."""
    store = _open_store_entry()
    try:
        with suppress_warnings():
            result = run_check(record, declare, check, store, None if is_isolated else Monitor)
    except BaseException as error:  # such as Ctrl-C
        record.finish(CheckResult.from_error(error), 0.0)
        raise
    finally:
        for part in record.parts:
            _publish_record(part, _open_store_entry())
        _publish_record(record, store)
    if result.error:
        raise_error(result, format_test_failure(record, origin.rerun) if result.failure else "")
    _merge_parts(record)
    return result.value


def raise_error(result: CheckResult, message: str = "") -> NoReturn:
    """Raise the user's own exception, or a failure of the same type with `message` as its text."""
    error = result.user_error
    assert error
    if not message or not isinstance(error, CheckFailure):
        raise error from error.__cause__
    described = type(error)(message)
    described.failure = error.failure
    raise described from error.__cause__


def _publish_record(record: Record, store: Callable[[Record], None] | None) -> None:
    with suppress_warnings():
        for hook in [*hooks.record_hooks, *filter(None, [store])]:
            hook(record)
    for line in format_console_lines(record):
        print(line)


def _merge_parts(record: Record) -> None:
    """Add what each part recorded to the record of `check_all`, for its caller to read."""
    for part in record.parts:
        for skip in part.skips:
            record.record_skip(skip)
        record.details[part.check] = part.details
        record.add_differences_of(part)


def _open_store_entry() -> Callable[[Record], None] | None:
    if not (directory := os.environ.get("OPTEST_RESULTS")):
        return None
    from optest.execution.environment import describe_environment
    from optest.reporting.store import Entry

    entry = Entry(os.path.join(LAUNCH_DIRECTORY, directory))
    return lambda record: entry.write(
        record, describe_environment(record.backend) if record.backend else {}
    )
