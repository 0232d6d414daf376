"""Handles `user_defined_grads` and `user_defined_grad_outputs`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optest.arrays.dtypes import Array, cast_array
from optest.arrays.packing import VectorLayout
from optest.arrays.values import AnyArray
from optest.checks.gradient.function import Arrays, KernelFunction
from optest.checks.gradient.options import GradientOptions
from optest.comparison import Source, Tolerances
from optest.declaration.inputs import as_array
from optest.errors import DeclarationError, make_unknown_name_error
from optest.execution.comparer import Comparer
from optest.execution.context import Context
from optest.execution.failures.gradient import GradientReason


def check_user_gradients(
    context: Context, function: KernelFunction, grad_outputs: Arrays, options: GradientOptions
) -> None:
    """Compare the gradients with `user_defined_grads`, in place of finite differences."""
    run, parameter = function.run, "user_defined_grads"
    expected = _parse_arrays(options.user_defined_grads, function.wrt, function.inputs, parameter)

    def compute_gradients(values: Mapping[str, AnyArray]) -> Mapping[str, Array]:
        gradients = function.compute_gradients(grad_outputs, run.rerun_with_values(values, run.wrt))
        return {f"{name}@GRAD": gradient for name, gradient in gradients.items()}

    comparer = Comparer(
        context,
        run.inputs,
        lambda: Source(compute_gradients({}), compute_gradients, function.eps),
        Tolerances(options.grad_atol, options.max_relative_error),
        options.user_tolerance_multiplier,
    )
    for name, gradient in function.compute_gradients(grad_outputs, watch=True).items():
        comparer.require(function.kernel, f"{name}@GRAD", gradient, expected[name], parameter)
    context.record_skip(GradientReason.USER_DEFINED_GRADS)


def parse_user_grad_outputs(function: KernelFunction, values: Any) -> Arrays:
    """Parse `user_defined_grad_outputs`. None differentiates the mean of the outputs' means."""
    layout, parts = function.outputs, function.outputs.parts
    if values is None:
        values = {
            part.name: np.full(part.shape, 1 / len(parts) / max(math.prod(part.shape), 1))
            for part in parts
        }
    arrays = _parse_arrays(values, function.output_names, layout, "user_defined_grad_outputs")
    return {part.name: cast_array(arrays[part.name], part.dtype) for part in parts}


def _parse_arrays(
    values: Any, names: Sequence[str], layout: VectorLayout, parameter: str
) -> dict[str, Array]:
    """Parse a dict by name, a list in the order of `names`, or one array."""
    if not isinstance(values, Mapping):
        items = values if isinstance(values, (list, tuple)) else [values]
        if len(items) != len(names):
            raise DeclarationError(f"{parameter} has {len(items)} arrays for {list(names)}")
        values = dict(zip(names, items, strict=True))
    for name in values.keys() - set(names):
        raise make_unknown_name_error(f"{parameter} name", name, names)
    arrays = {}
    for part in layout.parts:
        if part.name not in values:
            raise DeclarationError(f"{parameter} has no array for {part.name!r}")
        arrays[part.name] = as_array(values[part.name])
        if (shape := arrays[part.name].shape) != part.shape:
            raise DeclarationError(
                f"{parameter} for {part.name!r} has shape {list(shape)}, not {list(part.shape)}"
            )
    return arrays
