"""`check_grad(order=2)`."""

from __future__ import annotations

from optest.case.case import Derivative
from optest.case.tensor import Tensor
from optest.checks.gradient.first_order import GradientCheck
from optest.errors import CheckFailure, DeclarationError
from optest.execution.failures.gradient import GradientReason, SecondOrderFailure


def check_second_order(first_order: GradientCheck) -> None:
    """Check the backward as an operator whose inputs include the output gradients."""
    context, wrt, function = first_order.context, first_order.wrt, first_order.first_function
    if function is None:
        raise DeclarationError("order=2 needs elements to differentiate, and no user_defined_grads")
    grad_outputs = first_order.grad_outputs
    seeds = [Tensor(f"{name}@SEED", f"{name}@SEED", x) for name, x in grad_outputs.items()]
    backward = context.case.replace(
        inputs=(*context.case.inputs, *seeds),
        derivative=Derivative(tuple(wrt), tuple(grad_outputs)),
        reference=None,
        modes=("eager",),
    )
    if skipped := {mode for _, mode in context.record.routes} - {"eager"}:
        context.record_skip(GradientReason.SECOND_ORDER_MODES, modes=sorted(skipped))
    output_names = [f"{name}@GRAD" for name in wrt if name not in function.missing_gradients]
    options = first_order.options._replace(
        inputs_to_check=[*wrt, *(seed.name for seed in seeds)],
        user_defined_grad_outputs=None,
    )
    check = GradientCheck(context.derive(backward), options, [], output_names)
    try:
        check.check_routes()
    except CheckFailure as error:
        raise type(error)(SecondOrderFailure(error.failure)) from None
