"""`check_grad`."""

from __future__ import annotations

from optest.checks.gradient.first_order import GradientCheck
from optest.checks.gradient.function import KernelFunction
from optest.checks.gradient.options import GradientOptions
from optest.checks.gradient.saved_state import retry_with_fresh_forwards
from optest.checks.gradient.second_order import check_second_order
from optest.declaration.validation import require_finite
from optest.errors import DeclarationError
from optest.execution.context import Context


def check_grad(context: Context, options: GradientOptions) -> None:
    """Compare the backward of each route with finite differences, or `user_defined_grads`."""
    require_finite(max_relative_error=options.max_relative_error)
    require_finite(numeric_grad_delta=options.numeric_grad_delta, allow_zero=False)
    require_order(context, options.order)

    def run_attempt(context: Context, functions: list[KernelFunction]) -> None:
        first_order = GradientCheck(context, options, functions)
        first_order.check_routes()
        if options.order == 2:
            check_second_order(first_order)

    retry_with_fresh_forwards(context, run_attempt)


def require_order(context: Context, order: object) -> None:
    if order not in (1, 2):
        raise DeclarationError(f"order must be 1 or 2, not {order!r}")
    if order == 2 and not (context.backend.has_autodiff and context.case.function):
        raise DeclarationError("order=2 needs a python_api with autodiff")
