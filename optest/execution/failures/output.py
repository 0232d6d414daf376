"""The failures and skips of a run, and of the comparison of its results.

A field `against` names what a result is compared with: "expected", "declared", "reference",
"float64", "cpu", "repeat", "the other", or the label that a user's own check gives.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto

import attrs

from optest.case.route import Route
from optest.comparison import MismatchSummary
from optest.outcomes import Failure, Reason

EXPECTED, DECLARED, REPEAT = "expected", "declared", "repeat"
REFERENCE, CPU, OTHER = "reference", "cpu", "the other"


class OutputReason(Reason):
    NON_NUMERIC_RESULT = auto()
    NO_FINITE_VALUE = auto()
    ILL_CONDITIONED = auto()
    REFERENCE_NOT_FLOAT64 = auto()
    UPCAST_RUN_REFUSED = auto()
    DECLARED_VALUES_UNUSED = auto()
    NO_EXPECTED_VALUE = auto()
    OUTPUT_NOT_RETURNED = auto()
    OUTPUT_NEVER_PRODUCED = auto()
    NO_OUTPUT_PRODUCED = auto()
    NO_LOD_IN_MODE = auto()
    ALLOCATION_RUN_REFUSED = auto()
    ALLOCATIONS_OF_COMPILED = auto()


class StabilityReason(Reason):
    NO_GPU = auto()
    NO_ACCURACY_ORACLE = auto()
    ONLY_REPEATABILITY = auto()
    CPU_NOT_IN_PLACES = auto()
    CPU_UNAVAILABLE = auto()
    NO_ORACLE_VALUE = auto()
    ORACLE_NOT_RANDOM = auto()


class AgainstReason(Reason):
    NO_BACKWARD = auto()
    OTHER_UNAVAILABLE = auto()
    STATE_NOT_UPDATED = auto()
    OUTPUT_NOT_DIFFERENTIABLE = auto()
    NO_GRADIENT_ON_EITHER_SIDE = auto()
    NO_GRADIENT_IN_OTHER = auto()
    NO_FINITE_GRADIENT = auto()
    NON_FINITE_GRADIENT_ELEMENTS = auto()


@attrs.frozen
class ValueMismatch(Failure):
    route: Route
    name: str
    against: str
    mismatch: MismatchSummary


@attrs.frozen
class ShapeMismatch(Failure):
    route: Route
    name: str
    against: str
    actual: tuple[int, ...]
    expected: tuple[int, ...]


@attrs.frozen
class MetadataMismatch(Failure):
    """An output's `attribute` differs: its "dtype", "format" or "lod"."""

    route: Route
    name: str
    against: str
    attribute: str
    actual: object
    expected: object


@attrs.frozen
class LowPrecisionResult(Failure):
    """An output's `dtype` is less precise than `input_dtype`, that of the least precise input."""

    route: Route
    name: str
    dtype: str
    input_dtype: str


@attrs.frozen
class InferenceMismatch(Failure):
    """A static graph inferred another shape or dtype than the run gave."""

    route: Route
    name: str
    inferred_shape: tuple[int | None, ...]
    inferred_dtype: str
    shape: tuple[int, ...]
    dtype: str


@attrs.frozen
class MissingOutput(Failure):
    route: Route
    name: str
    against: str


@attrs.frozen
class NondeterministicOutput(Failure):
    """A repeat has equal values and different bits, although `deterministic` is declared."""

    route: Route
    name: str


@attrs.frozen
class UninitializedOutput(Failure):
    route: Route
    name: str
    element_count: int


@attrs.frozen
class BufferMismatch(Failure):
    """The result for a second prefill violates `mode`, which is "assign" or "add"."""

    route: Route
    name: str
    mode: str
    mismatch: MismatchSummary


@attrs.frozen
class MutatedInput(Failure):
    """`shape` and `dtype` are those after the run. If either changed, there is no `mismatch`."""

    route: Route
    name: str
    is_backward: bool
    mismatch: MismatchSummary | None
    shape: tuple[int, ...]
    dtype: str


@attrs.frozen
class MutatedGradOutput(Failure):
    """The backward changed the gradient that it was given for the output `name`."""

    route: Route
    name: str
    mismatch: MismatchSummary | None
    shape: tuple[int, ...]
    dtype: str


@attrs.frozen
class OutOfBoundsWrite(Failure):
    """A write "before" or "after" the input `name`, or after a tensor that the operator allocated.

    With `is_allocation`, `name` is that tensor's dtype and shape.
    """

    route: Route
    name: str
    side: str
    is_backward: bool
    is_allocation: bool = False


@attrs.frozen
class BackwardException(Failure):
    """The failure of a `BackwardRaised`. A missing backward kernel has no `error_type`."""

    route: Route
    error_type: str
    message: str


@attrs.frozen
class PerturbedParameterFailure(Failure):
    """`failure` occurred with a module's constant parameters perturbed."""

    failure: Failure


@attrs.frozen
class StructureMismatch(Failure):
    """Two returned sequences differ in their field names, or in each item's number of tensors."""

    route: Route
    against: str
    actual: tuple[str, ...] | tuple[int, ...]
    expected: tuple[str, ...] | tuple[int, ...]


@attrs.frozen
class ResultCountMismatch(Failure):
    route: Route
    actual: tuple[str, ...]
    expected: tuple[str, ...]


class Implementation(Enum):
    """A side of `check_against`."""

    OPERATOR = auto()
    OTHER = auto()


class GradientVerdict(Enum):
    RIGHT = auto()
    WRONG = auto()
    UNVERIFIABLE = auto()


@attrs.frozen
class ImplementationMismatch(Failure):
    """`failure` compares two implementations, and `max_errors` compares both with each oracle.

    A key is REFERENCE, or the implementation whose upcast run is the oracle. `closer` is None if
    the oracles disagree.
    """

    failure: Failure
    max_errors: Mapping[str | Implementation, Mapping[Implementation, float]]
    closer: Implementation | None


@attrs.frozen
class ImplementationGradientMismatch(Failure):
    """The verdicts are those of finite differences on each implementation."""

    route: Route
    name: str
    mismatch: MismatchSummary
    operator_verdict: GradientVerdict
    other_verdict: GradientVerdict
