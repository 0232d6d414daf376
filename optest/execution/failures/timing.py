"""The failures and skips of the timers."""

from __future__ import annotations

from enum import auto

import attrs

from optest.case.route import Route
from optest.execution.measurements import Comparison
from optest.outcomes import Failure, Reason

BEFORE_TIMING = "what it was before timing"  # the `against` of a result that has drifted


class TimingReason(Reason):
    TIMING_OFF = auto()
    TOO_FEW_PAIRS = auto()
    UNCERTAIN_RATIO = auto()


@attrs.frozen
class NoBackwardToTime(Failure):
    route: Route


@attrs.frozen
class MaxRatioExceeded(Failure):
    comparison: Comparison
    max_ratio: float
