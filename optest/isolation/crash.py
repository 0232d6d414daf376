"""Describes how a worker ended, and which run it was making."""

from __future__ import annotations

import enum
from typing import NamedTuple

import attrs

from optest.case.route import Route
from optest.outcomes import Failure


class ExitCause(enum.Enum):
    SIGNAL = enum.auto()
    EXIT = enum.auto()
    TIMEOUT = enum.auto()
    STALL = enum.auto()  # a fork was blocked, as it is on a thread pool that it did not inherit
    MEMORY = enum.auto()
    CORRUPTION = enum.auto()  # a run raised, and a run that had returned before then raised too


class WorkerExit(NamedTuple):
    cause: ExitCause
    value: float = 0  # the signal, the exit status, the timeout in seconds, or the limit in bytes
    stderr_tail: str = ""


class RunDescription(NamedTuple):
    """One forward or backward, with the ways in which it differs from the declared call."""

    route: Route
    is_backward: bool = False
    reference_label: str = ""  # empty for the operator
    dtype: str = ""  # empty for the declared dtype
    is_perturbed: bool = False
    only_gradient: str = ""  # the one argument that requires a gradient, if others could
    grad_output_layout: str = ""


@attrs.frozen
class Crash(Failure):
    exit: WorkerExit
    run: RunDescription | None = None  # the last that started

    @property
    def is_conclusive(self) -> bool:
        """Return False for a stall, whose cause may be the fork and not the operator."""
        return self.exit.cause is not ExitCause.STALL


class Crashed(Exception):
    """Raised by a step that has ended an earlier worker.

    It is no `CheckFailure`, so that no check takes it for a numerical result.
    """

    def __init__(self, crash: Crash) -> None:
        super().__init__(crash)
        self.crash = crash


class UnusableCause(enum.Enum):
    NO_FORK = enum.auto()
    NOT_STARTED = enum.auto()
    NOT_PICKLABLE = enum.auto()
    NOT_REBUILT = enum.auto()
    PATCHED_FUNCTION = enum.auto()
    DECLARED_CALL_CRASHED = enum.auto()
    OTHER_RESULTS = enum.auto()
    REFERENCE_RAISED = enum.auto()
    STALLED_IN_CHECK = enum.auto()


class WorkerUnusable(Exception):
    """A worker cannot run the declared call, so its results would say nothing of the operator."""

    def __init__(self, cause: UnusableCause, detail: Crash | str = "") -> None:
        super().__init__(cause, detail)
        self.cause, self.detail = cause, detail
