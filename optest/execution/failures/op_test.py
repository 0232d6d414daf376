"""The failures and skips of the checks that Paddle's test files call."""

from __future__ import annotations

from enum import auto

import attrs

from optest.comparison import MismatchSummary
from optest.outcomes import Failure, Reason


class OpTestReason(Reason):
    NOT_IN_SCHEMA = auto()
    UNSUPPORTED_FEATURE = auto()
    IN_NO_CHECK_SET = auto()


@attrs.frozen
class GradientsNotClose(Failure):
    """Two gradients that a test file passed to `_assert_is_close` differ."""

    msg_prefix: str
    input_name: str
    actual_shape: tuple[int, ...]
    expected_shape: tuple[int, ...]
    mismatch: MismatchSummary | None  # None if the shapes differ
