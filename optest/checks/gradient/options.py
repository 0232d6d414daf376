"""The arguments of `check_grad`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class GradientOptions(NamedTuple):
    inputs_to_check: Any = None
    output_names: Any = None
    no_grad_set: Any = None
    numeric_grad_delta: float | None = None
    max_relative_error: float | None = None
    user_defined_grads: Any = None
    user_defined_grad_outputs: Any = None
    structure: Mapping[str, Any] | None = None
    each_alone: bool = True
    order: int = 1
    also_required: tuple[str, ...] = ()  # inputs that require a gradient which is not checked
    is_edge_case: bool = False  # whether the inputs are an edge case, and not the declared ones
    forbid_fallback: bool = False
    has_large_terms: bool = False  # whether a gradient may be a small difference of large products
    min_rtol: float = 0.0  # the minimum rtol of a gradient below float64
    user_tolerance_multiplier: float = 1  # the tolerance multiplier for user_defined_grads
    grad_atol: float | None = None  # for user_defined_grads
