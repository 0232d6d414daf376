"""The structured result of a check."""

from __future__ import annotations

import enum
import itertools
import pickle
import traceback
from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import attrs

from optest.errors import CannotVerify, CheckFailure, Refusal
from optest.execution.failures.general import GeneralReason
from optest.isolation.crash import Crashed
from optest.outcomes import Failure, Unverified


class Status(enum.StrEnum):
    STARTED = "started"
    PASS = "pass"
    FAIL = "fail"
    UNVERIFIED = "unverified"
    ERROR = "error"
    SKIP = "skip"
    CRASH = "crash"  # only in a sweep, and for a stored check that never ended


ERROR_STATUSES = (
    (CannotVerify, Status.UNVERIFIED),
    (AssertionError, Status.FAIL),
    (SkipTest, Status.SKIP),
)


@attrs.frozen
class CheckResult:
    status: Status
    value: Any = None  # what the check returned
    error: BaseException | None = None  # what it raised

    @property
    def failure(self) -> Failure | None:
        return self.error.failure if isinstance(self.error, CheckFailure) else None

    @property
    def user_error(self) -> BaseException | None:
        """Return `error`, with the user's own exception in place of a `Refusal`."""
        return self.error.__cause__ if isinstance(self.error, Refusal) else self.error

    @classmethod
    def from_error(cls, error: BaseException) -> CheckResult:
        if isinstance(error, Crashed):
            error = (CheckFailure if error.crash.is_conclusive else CannotVerify)(error.crash)
        elif isinstance(error, Refusal) and error.__cause__ is None:
            error = CannotVerify(Unverified(GeneralReason.REFUSED, error=error))
        raised = error.__cause__ if isinstance(error, Refusal) else error
        statuses = (status for kind, status in ERROR_STATUSES if isinstance(raised, kind))
        return cls(next(statuses, Status.ERROR), error=error)

    def __reduce__(self) -> tuple[Any, ...]:
        """Keep the chain of causes and their tracebacks, which pickle drops."""
        chain, error = [], self.error
        while error is not None:
            chain.append(_make_picklable(error))
            error = error.__cause__
        return _rebuild_result, (self.status, self.value, chain)


def capture_result(function: Callable[[], Any]) -> CheckResult:
    __tracebackhide__ = True
    try:
        return CheckResult(Status.PASS, function())
    except Exception as error:
        return CheckResult.from_error(error)


def _make_picklable(error: BaseException) -> BaseException:
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:  # a class that is local, or whose constructor has other parameters
        base = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        copy = base(f"{type(error).__name__}: {error}")
    if error.__traceback__ and not isinstance(error, (CheckFailure, Refusal, SkipTest)):
        frames = "".join(traceback.format_tb(error.__traceback__))
        copy.add_note(f"Traceback in the worker process:\n{frames}")
    return copy


def _rebuild_result(status: Status, value: Any, chain: list[BaseException]) -> CheckResult:
    for error, cause in itertools.pairwise(chain):
        error.__cause__ = cause
    return CheckResult(status, value, chain[0] if chain else None)
