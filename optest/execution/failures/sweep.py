"""The failures and skips of a sweep."""

from __future__ import annotations

from enum import auto

import attrs

from optest.outcomes import Failure, Reason


class SweepReason(Reason):
    CONVENTION = auto()  # its `cause` is a skip for a `ConventionReason`
    IN_PLACE_INPUTS = auto()
    UNTRACKED_UPDATE = auto()
    NO_GRADIENT = auto()
    NO_CHECK_APPLIES = auto()


class ConventionReason(Reason):
    """What an operator leaves unspecified."""

    FACTOR_SIGNS = auto()
    UNWRITTEN_RESULTS = auto()
    WORKSPACE = auto()
    SYMMETRIC_INPUT = auto()
    TRIANGULAR_INPUT = auto()
    REPEATED_INDICES = auto()
    REPEATED_INDICES_IN_EDGE_CASES = auto()


@attrs.frozen
class RefusedLine(Failure):
    """The line cannot be parsed, or names a function that a line may not call."""

    source: str  # its file and line number
    cause: str


@attrs.frozen
class NoValidInput(Failure):
    refusal: str  # the operator's first error; empty if its results were only not finite


@attrs.frozen
class UnexpectedError(Failure):
    """A check raised an exception that is no verdict."""

    error_type: str
    message: str


@attrs.frozen
class GeneratedIntegersFailure(Failure):
    """`failure` occurred on generated integers, which may be invalid for the operator."""

    failure: Failure
