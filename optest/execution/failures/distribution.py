"""The failures and skips of the distribution checks."""

from __future__ import annotations

from enum import auto

import attrs

from optest.case.route import Route
from optest.outcomes import Failure, Reason


class DistributionReason(Reason):
    NO_DRAWS = auto()
    VARYING_SHAPE = auto()
    NO_CDF_FOR_OUTPUT = auto()
    TOO_FEW_DRAWS = auto()


@attrs.frozen
class DistributionMismatch(Failure):
    route: Route
    output: str
    against: str  # the label of the expected sampler; "" for a cdf
    finding: Failure  # a type of `comparison.distributions.findings`


@attrs.frozen
class MissingSamplerOutput(Failure):
    """The sampler `against` has no result to compare with `output`."""

    against: str
    output: str
    shape: tuple[int, ...]
