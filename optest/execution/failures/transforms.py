"""The failures and skips of the transforms checks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

import attrs

from optest.case.route import Route
from optest.comparison import MismatchSummary
from optest.errors import Unavailable
from optest.outcomes import Failure, Reason, Skip


class TransformPart(Enum):
    FORWARD_MODE = auto()
    VMAP = auto()
    BACKWARD_VMAP = auto()
    INFERRED_SHAPES = auto()


class TransformReason(Reason):
    # Each of these has a `cause`: a skip for one of the reasons below, or a framework's message.
    PART_UNAVAILABLE = auto()
    SINGLE_TANGENT_UNAVAILABLE = auto()
    VMAP_AXES_UNAVAILABLE = auto()
    ABSTRACT_RESULT_UNAVAILABLE = auto()

    UNSUPPORTED_BACKEND = auto()
    UNSUPPORTED_TENSORS = auto()
    NO_INPUT = auto()
    NO_FLOAT_OUTPUT = auto()
    GRADIENT_NOT_VERIFIED = auto()
    NO_TANGENT = auto()
    LOW_RESOLUTION = auto()
    RANDOM_OUTPUTS = auto()

    NONE_APPLIES = auto()


class TransformUnavailable(Unavailable):
    """A transform does not apply, for the reason in `skip`."""

    def __init__(self, skip: Skip) -> None:
        super().__init__(skip)
        self.skip = skip


def get_unavailable_cause(error: Exception) -> Any:
    """Return the skip that `error` carries, or else `error` itself."""
    return error.skip if isinstance(error, TransformUnavailable) else error


@attrs.frozen
class TransformFailures(Failure):
    failures: Sequence[Failure]


@attrs.frozen
class ForwardModeError(Failure):
    """The operator raised in forward mode."""

    route: Route
    error: str


@attrs.frozen
class WrongTangentShape(Failure):
    route: Route
    output: str
    shape: tuple[int, ...]
    expected_shape: tuple[int, ...]


@attrs.frozen
class WrongTangent(Failure):
    route: Route
    output: str
    wrt: tuple[str, ...]
    mismatch: MismatchSummary
    source: str  # the name of the oracle that finite differences were taken of


@attrs.frozen
class VmapFailure(Failure):
    """The base of the failures under vmap."""

    route: Route
    axes: Mapping[str, int]  # the batch axis of each mapped input; "y@SEED" is the gradient of y


@attrs.frozen
class VmapError(VmapFailure):
    error: str


@attrs.frozen
class WrongVmapMetadata(VmapFailure):
    output: str  # "x@GRAD" is the gradient of x
    shape: tuple[int, ...]
    dtype: str
    expected_shape: tuple[int, ...]  # with the batch axis first
    expected_dtype: str


@attrs.frozen
class VmapMismatch(VmapFailure):
    output: str
    batch_index: int
    mismatch: MismatchSummary


@attrs.frozen
class WrongAbstractResult(Failure):
    route: Route
    subject: str  # as the back end names it
    error: str
