"""Compares the gradients of two equivalent calls, which needs no finite differences."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from optest.arrays.dtypes import upcast
from optest.backends.layouts import fit_values_to_view, make_layout_view
from optest.case.tree import get_leaf_names
from optest.checks.gradient.function import KernelFunction
from optest.checks.gradient.linearity import require_layout_independence
from optest.checks.gradient.reference_gradient import compare_backward_runs
from optest.differentiation import draw_default_grad_outputs
from optest.execution.context import Context


def _make_function(
    context: Context, route: Sequence[str], wrt: Sequence[str], outputs: Sequence[str]
) -> KernelFunction:
    present = [tensor.name for tensor in context.case.inputs if tensor.name in wrt]
    return KernelFunction(context.run(context.build_kernel(*route), present), present, outputs, {})


def do_gradients_agree(
    varied: Context,
    plain: Context,
    route: Sequence[str],
    wrt: Sequence[str],
    outputs: Sequence[str],
) -> bool:
    """Compare the two calls. An input that is passed twice must get the sum of both gradients."""
    plain_function = _make_function(plain, route, wrt, outputs)
    if not plain_function.inputs.size or not plain_function.outputs.size:
        return True
    grad_outputs = draw_default_grad_outputs(plain_function, plain.rng)
    expected = dict(plain_function.compute_gradients(grad_outputs))
    varied_function = _make_function(varied, route, wrt, outputs)
    actual = varied_function.compute_gradients(grad_outputs, watch=True)
    for removed in expected.keys() - actual.keys():
        kept = _find_alias(varied, plain, removed)
        if kept not in expected:
            return True
        expected[kept] = np.asarray(upcast(expected[kept]) + upcast(expected[removed]))
    return not any(
        compare_backward_runs(varied_function, actual[name], expected[name]) for name in actual
    )


def _find_alias(varied: Context, plain: Context, removed: str) -> str:
    before, after = (
        [name for _, node in side.case.call.arguments for name in get_leaf_names(node)]
        for side in (plain, varied)
    )
    return after[before.index(removed)]


def check_grad_output_layout(
    context: Context, route: Sequence[str], wrt: Sequence[str], outputs: Sequence[str], layout: str
) -> bool:
    """Compare output gradients in `layout` with contiguous ones. False if none can have it."""
    function = _make_function(context, route, wrt, outputs)
    views = {part.name: make_layout_view(layout, part.shape) for part in function.outputs.parts}
    if not any(views.values()) or not function.inputs.size:
        return False
    drawn = draw_default_grad_outputs(function, context.rng)
    grad_outputs = {name: fit_values_to_view(dy, views[name]) for name, dy in drawn.items()}
    require_layout_independence(
        function, grad_outputs, function.compute_gradients(grad_outputs), layout
    )
    return True
