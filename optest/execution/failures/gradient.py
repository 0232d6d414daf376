"""The failures and skips of the gradient checks."""

from __future__ import annotations

from enum import auto
from typing import NamedTuple

import attrs

from optest.case.route import Route
from optest.comparison import MismatchSummary, Pattern
from optest.differentiation import DirectionKind
from optest.outcomes import Failure, Reason


class GradientReason(Reason):
    # Unverified
    NO_FINITE_OUTPUT = auto()
    INCONCLUSIVE = auto()
    # Skipped by the selection of inputs and outputs
    FROZEN_INPUTS = auto()
    INPUT_REFUSES_GRADIENT = auto()
    INPUT_REQUIRES_NO_GRADIENT = auto()
    NON_DIFFERENTIABLE_OUTPUT = auto()
    BACKWARD_NOT_IMPLEMENTED = auto()
    FORWARD_REFUSES_GRADIENTS = auto()
    # Skipped by the check
    UNDECLARED_PARAMETERS = auto()
    NON_FINITE_OUTPUTS = auto()
    ABSORBED_OUTPUTS = auto()
    NON_DIFFERENTIABLE_POINTS = auto()
    LOW_RESOLUTION = auto()
    EACH_ALONE_DISABLED = auto()
    EACH_ALONE_LIMIT = auto()
    ROUTE_OUTPUTS_DIFFER = auto()
    USER_DEFINED_GRADS = auto()
    NO_UPCAST_BACKWARD = auto()
    NO_REFERENCE_BACKWARD = auto()
    SECOND_ORDER_MODES = auto()


class NumericSource(NamedTuple):
    """The forward that finite differences are taken of."""

    kernel_dtype: str | None = None  # None for the reference
    is_autograd: bool = False  # whether they only confirm the reference's own backward


@attrs.frozen
class GradientFailure(Failure):
    """The base of the failures in the gradient of one input."""

    route: Route
    name: str  # of the input


@attrs.frozen
class MissingGradient(GradientFailure):
    """The backward returns no gradient for an input on which the outputs depend."""

    is_alone: bool = False  # only if no other input requires a gradient
    entry: tuple[str, str, float] | None = None  # output element, input element, derivative


@attrs.frozen
class WrongDerivative(GradientFailure):
    """The base of the failures that finite differences find."""

    analytic: float
    numeric: float
    source: NumericSource


@attrs.frozen
class WrongJacobianEntry(WrongDerivative):
    output_element: str  # such as "out[3, 4]"
    input_element: str
    error: float  # the uncertainty of `numeric`
    one_sided_gap: float  # between the one-sided derivatives; 0 where differentiable
    tie_count: int  # how many equal inputs were perturbed together
    pattern: Pattern | None
    is_jittered: bool  # whether it was found near the declared inputs, and not at them


@attrs.frozen
class WrongDirectionalDerivative(WrongDerivative):
    direction: DirectionKind
    tolerance: float


@attrs.frozen
class GradientMismatch(GradientFailure):
    """The gradient differs from a reference gradient that finite differences have verified."""

    mismatch: MismatchSummary
    reference_route: Route | None  # None for the user's reference
    reference_dtype: str
    is_alone: bool = False  # only if no other input requires a gradient


@attrs.frozen
class WrongGradientMetadata(GradientFailure):
    shape: tuple[int, ...]
    dtype: str
    input_shape: tuple[int, ...]
    input_dtype: str


@attrs.frozen
class NonZeroGradientOfEmptyOutput(GradientFailure):
    value: complex


@attrs.frozen
class NonRepeatableGradient(GradientFailure):
    mismatch: MismatchSummary | None  # None if `deterministic` required bitwise equality


@attrs.frozen
class NonLinearGradient(GradientFailure):
    factor: float  # applied to the output gradient
    mismatch: MismatchSummary


@attrs.frozen
class NonAdditiveGradient(GradientFailure):
    """The gradient is wrong for `user_defined_grad_outputs`."""

    mismatch: MismatchSummary


@attrs.frozen
class LayoutDependentGradient(GradientFailure):
    layout: str  # of the output gradient
    mismatch: MismatchSummary


@attrs.frozen
class SingleInputFailure(GradientFailure):
    """`failure` occurs if no other input requires a gradient."""

    failure: Failure


@attrs.frozen
class GradOutputLayoutFailure(Failure):
    """`failure` occurs only for an output gradient in `layout`."""

    layout: str
    failure: Failure


@attrs.frozen
class SecondOrderFailure(Failure):
    failure: Failure


@attrs.frozen
class RouteOutputSizeMismatch(Failure):
    route: Route
    first_route: Route


@attrs.frozen
class NonFloatOutput(Failure):
    route: Route
    output: str
