"""The result of one edge case."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple
from unittest import SkipTest

from optest.errors import (
    CannotVerify,
    CheckFailure,
    DeclarationError,
    Refusal,
    Unavailable,
    get_first_line,
)
from optest.execution.context import Context
from optest.execution.failures.edge import Stage
from optest.isolation.crash import Crash, ExitCause
from optest.outcomes import Failure


class Outcome(NamedTuple):
    is_applicable: bool = True
    stage: Stage | None = None  # that of `failure`
    failure: Failure | None = None
    refusals: Sequence[tuple[str, int]] = ()  # each cause, and its count
    place: str = ""  # of the failure, if it is known
    element_count: int = 0  # of the inputs or the outputs, whichever have more
    max_run_seconds: float = 0.0  # only to tell a later timeout from a hang

    @property
    def has_passed(self) -> bool:
        return self.is_applicable and not self.failure

    @property
    def is_timeout(self) -> bool:
        return isinstance(self.failure, Crash) and self.failure.exit.cause is ExitCause.TIMEOUT


PASSED, NOT_APPLICABLE = Outcome(), Outcome(is_applicable=False)


def capture_outcome(context: Context, stage: Stage, check: Callable[[], bool]) -> Outcome:
    """Run `check`, which returns whether it has compared anything."""
    try:
        return PASSED if check() else NOT_APPLICABLE
    except (Refusal, Unavailable):
        return NOT_APPLICABLE
    except (CannotVerify, SkipTest, DeclarationError) as error:  # such as `structure` on a vector
        context.record.count_refusal(get_first_line(error))
        return NOT_APPLICABLE
    except CheckFailure as error:
        return Outcome(stage=stage, failure=error.failure)
