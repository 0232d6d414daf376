"""What finite differences conclude about a backward, as data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from optest.arrays.dtypes import Array
from optest.comparison import Pattern

REQUIRED_RESOLUTION = 0.1  # a check that could not detect this relative error is inconclusive
# A verification that is below either of these is reported as partial.
MAX_FINE_RESOLUTION = 0.01
MIN_VERIFIED_FRACTION = 0.999


class VerificationOptions(NamedTuple):
    grad_outputs: Mapping[str, Array]
    rtol: float | None = None  # user-specified, for each Jacobian entry
    delta: float | None = None  # a user-specified absolute step
    is_edge_case: bool = False  # whether only the exact values of the inputs matter


class Verification(NamedTuple):
    """How thoroughly a gradient that passed was checked."""

    verified_fraction: float  # of the finite outputs
    resolution: float  # the smallest detectable relative error in one typical element
    global_resolution: float = math.inf  # the same, for an error in all elements of an input

    @property
    def covers_all_outputs(self) -> bool:
        return not self.verified_fraction < MIN_VERIFIED_FRACTION

    @property
    def resolves_single_elements(self) -> bool:
        return not self.resolution > MAX_FINE_RESOLUTION


class JacobianEntry(NamedTuple):
    """An incorrect entry: the derivative is `numeric` ± `error`, and the backward's `analytic`."""

    output_index: int  # in the vector of outputs
    input_index: int  # in the vector of inputs
    analytic: float
    numeric: float
    error: float
    one_sided_gap: float = 0.0  # between the one-sided derivatives; 0 where differentiable
    tie_count: int = 1  # how many equal inputs were perturbed together, including this one
    pattern: Pattern | None = None
    is_jittered: bool = False  # whether it was found near the declared point, and not at it


class DirectionKind(Enum):
    """How the direction of a directional derivative is chosen."""

    GRADIENT = auto()
    INPUT = auto()
    ROWS = auto()
    COLUMNS = auto()
    RANDOM = auto()
    ZERO_ELEMENTS = auto()


class DirectionalDerivative(NamedTuple):
    """A direction in the input `name`, along which `analytic` differs from `numeric`."""

    name: str
    direction: DirectionKind
    analytic: float
    numeric: float
    tolerance: float


class InconclusiveCause(Enum):
    NO_FINITE_OUTPUT = auto()
    NOT_SMOOTH = auto()
    LOW_RESOLUTION = auto()
    LOW_DIRECTIONAL_RESOLUTION = auto()


class IncorrectDerivativeError(Exception):
    def __init__(self, finding: JacobianEntry | DirectionalDerivative) -> None:
        super().__init__(finding)
        self.finding = finding


class InconclusiveError(Exception):
    """The gradient of the inputs `names` can be shown neither correct nor incorrect.

    `fraction` is that of the outputs for NOT_SMOOTH, and the required resolution for LOW_*.
    """

    def __init__(
        self, cause: InconclusiveCause, names: tuple[str, ...] = (), fraction: float = 0.0
    ) -> None:
        super().__init__(cause, names, fraction)
        self.cause, self.names, self.fraction = cause, names, fraction
