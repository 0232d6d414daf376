"""The failures and skips that any check can have."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import auto

import attrs

from optest.case.route import Route
from optest.outcomes import Failure, Reason


class GeneralReason(Reason):
    USER_NOTE = auto()
    NO_ROUTE = auto()
    REFUSED = auto()
    NO_ISOLATION = auto()
    UNUSABLE_GPU = auto()
    ABSENT_PLACE = auto()
    UNAVAILABLE_ROUTE = auto()
    UNAVAILABLE_NAMED_MODE = auto()
    UNAVAILABLE_NAMED_PLACE = auto()
    NOTHING_RAN = auto()
    FALLBACK_TO_CPU = auto()
    WORK_ON_DEVICE = auto()
    UNDECLARED_RESULT = auto()


class CheckAllReason(Reason):
    CHECK_NOT_RUN = auto()
    IN_SKIP = auto()
    KINDS_IN_SKIP = auto()
    NO_KIND_LEFT = auto()
    EXTREME_KINDS = auto()
    NOT_COMPILED = auto()
    NO_EXPECTED_VALUES = auto()
    NO_FLOAT_INPUT = auto()
    NO_FLOAT_OUTPUT = auto()
    NO_BACKWARD_DECLARED = auto()
    NO_TRANSFORM = auto()
    UPDATE_REFUSES_GRADIENT = auto()
    UPDATE_NOT_TRACKED = auto()
    NO_BACKWARD_KERNEL = auto()
    REFUSES_GRADIENT = auto()
    ONLY_REPEATABILITY = auto()


@attrs.frozen
class DeviceRefusal(Failure):
    """The operator raised on a device, for inputs that it accepted on the CPU."""

    route: Route
    error: str


@attrs.frozen
class CheckAllFailure(Failure):
    failures: Mapping[str, Failure]  # by the name of the check
    unverified_checks: Sequence[str]
