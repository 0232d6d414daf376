"""`optest.numeric_gradient`: the whole numeric gradient, for inspection. No check uses it."""

from __future__ import annotations

from typing import Any

import numpy as np

from optest.arrays.dtypes import Array, upcast
from optest.arrays.packing import VectorLayout
from optest.checks.gradient.function import KernelFunction
from optest.checks.gradient.given import parse_user_grad_outputs
from optest.differentiation import compute_numeric_gradient
from optest.errors import DeclarationError
from optest.execution.context import Context
from optest.execution.oracles import rerun_upcast
from optest.execution.run import Run
from optest.execution.selection import list_requested_inputs, select_gradient_outputs

MAX_ELEMENT_COUNT = 100_000


def compute_elementwise_gradient(
    context: Context,
    run: Run,
    input_names: Any = None,
    output_names: Any = None,
    output_grads: Any = None,
    delta: float | None = None,
    of_mean: bool = False,
) -> dict[str, Array]:
    """Return the gradients for `output_grads`; by default, of the outputs' sum or mean."""
    wrt = list_requested_inputs(context.case, input_names)
    function = KernelFunction(run, wrt, select_gradient_outputs(context, run, output_names), {})
    if (size := function.inputs.size) > MAX_ELEMENT_COUNT:
        raise DeclarationError(
            f"{size} elements are past the limit of {MAX_ELEMENT_COUNT}; use check_grad"
        )
    if upcast_run := rerun_upcast(run):
        upcast_function = function.with_run(upcast_run)
        function = (
            upcast_function if function.matches_outputs(upcast_function.output_values) else function
        )
    if output_grads is None and not of_mean:
        grad_outputs = np.ones(function.outputs.size)
    else:
        grad_outputs = function.outputs.pack(parse_user_grad_outputs(function, output_grads))
    layout = VectorLayout({name: upcast(x) for name, x in function.primals.items()})
    return layout.unpack(compute_numeric_gradient(function, grad_outputs, delta))
