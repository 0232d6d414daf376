"""Verifies derivatives by finite differences, in a constant number of runs if they are correct.

The names below are the package's interface. Start reading at `verify_gradient` in verification.py;
docs/gradients.md describes each step.

All derivatives come from `estimate_jvp` (estimator.py). The directional-derivative test
(directional.py) passes a backward, and only `Discrepancy` (discrepancy.py) fails one.

A derivative here is the change of an output per whole step, not per unit of input. The *declared*
point is the user's inputs, and a *nearby* point is a random one close to it. Inputs are *tied* if
their magnitudes are equal.
"""

from optest.differentiation.confirmation import is_derivative
from optest.differentiation.estimator import Estimate, Rounding, estimate_jvp, get_step_size
from optest.differentiation.findings import (
    REQUIRED_RESOLUTION,
    DirectionalDerivative,
    DirectionKind,
    InconclusiveCause,
    InconclusiveError,
    IncorrectDerivativeError,
    JacobianEntry,
    Verification,
    VerificationOptions,
)
from optest.differentiation.function import Function, Pullback
from optest.differentiation.grad_outputs import (
    draw_default_grad_outputs,
    draw_signed_factors,
    get_linearity_factors,
    scale_grad_outputs,
    scale_into_range,
)
from optest.differentiation.perturbations import estimate_spread, get_clamped_scale
from optest.differentiation.random_directions import has_generic_inputs
from optest.differentiation.verification import (
    compute_numeric_gradient,
    differs_near_zeros,
    verify_gradient,
)

__all__ = [
    "REQUIRED_RESOLUTION",
    "DirectionKind",
    "DirectionalDerivative",
    "Estimate",
    "Function",
    "InconclusiveCause",
    "InconclusiveError",
    "IncorrectDerivativeError",
    "JacobianEntry",
    "Pullback",
    "Rounding",
    "Verification",
    "VerificationOptions",
    "compute_numeric_gradient",
    "differs_near_zeros",
    "draw_default_grad_outputs",
    "draw_signed_factors",
    "estimate_jvp",
    "estimate_spread",
    "get_clamped_scale",
    "get_linearity_factors",
    "get_step_size",
    "has_generic_inputs",
    "is_derivative",
    "scale_grad_outputs",
    "scale_into_range",
    "verify_gradient",
]
