"""The checks behind `OpTest`'s methods, which translate Paddle's keywords to the core's options.

They are module-level functions of plain values, so a worker receives them without the test case.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from optest.arrays.dtypes import Array
from optest.backends.paddle.tensors import from_paddle, to_paddle
from optest.backends.protocol import Kernel
from optest.case.case import Case
from optest.case.names import as_tuple
from optest.checks.gradient.check import check_grad
from optest.checks.gradient.function import KernelFunction
from optest.checks.gradient.given import parse_user_grad_outputs
from optest.checks.gradient.options import GradientOptions
from optest.errors import DeclarationError
from optest.execution.context import Context
from optest.execution.failures.op_test import OpTestReason
from optest.execution.records import BACKWARD
from optest.execution.selection import list_requested_inputs, select_gradient_outputs
from optest.op_test import conventions
from optest.op_test.keywords import UNSUPPORTED_FEATURES
from optest.op_test.onednn import is_onednn_requested, run_on_onednn

type Keywords = Mapping[str, Any]
type OutputChecker = Callable[[list[Array]], Any]


def run_with_conventions[T](
    context: Context,
    check: Callable[[Context, Keywords], T],
    keywords: Keywords,
    ignored_names: Sequence[str],
) -> T:
    """Record what is left out, and run `check` on the outputs and place that the test asks for."""
    if ignored_names:
        operator = context.case.operator
        context.record_skip(OpTestReason.NOT_IN_SCHEMA, names=ignored_names, operator=operator)
    for keyword, feature in UNSUPPORTED_FEATURES.items():
        if keywords.get(keyword):
            context.record_skip(OpTestReason.UNSUPPORTED_FEATURE, feature=feature)
    if conventions.is_half_precision(context.case):
        context = context.derive(conventions.assume_half_rounding(context.case))
    if excluded_names := as_tuple(keywords.get("no_check_set") or ()):
        context = _exclude_outputs(context, excluded_names)
    if is_onednn_requested(context):
        return run_on_onednn(context, lambda derived: check(derived, keywords))
    return check(context, keywords)


def _exclude_outputs(context: Context, names: Sequence[str]) -> Context:
    case = context.case
    outputs = {output.name: output for output in case.outputs}
    fetch = [n for n in case.fetch or outputs if n not in names and outputs[n].slot not in names]
    context.record_skip(OpTestReason.IN_NO_CHECK_SET, names=names)
    if not fetch:
        raise DeclarationError("nothing to compare: no_check_set holds every output")
    return context.derive(case.replace(fetch=tuple(fetch)))


def check_outputs(context: Context, keywords: Keywords) -> None:
    atol, rtol, equal_nan = map(keywords.get, ("atol", "rtol", "equal_nan"))
    tolerances = conventions.translate_output_tolerances(context.case, atol, rtol, bool(equal_nan))
    conventions.PaddleOutputCheck(context, tolerances)()


def check_gradients(context: Context, keywords: Keywords, each_alone: bool) -> None:
    options = _translate_gradient_options(context.case, keywords)
    check_grad(context, options._replace(each_alone=each_alone))


def compute_outputs(
    context: Context, keywords: Keywords, checker: OutputChecker | None = None
) -> dict[str, Array]:
    """Pass the outputs of each route to `checker`, and return those of the last route."""

    def run_route(kernel: Kernel) -> dict[str, Array]:
        run = context.run(kernel)
        names = [name for name in context.list_checked_outputs(run) if name in run.results]
        outputs = {name: to_paddle(run.arrays[name]) for name in names}
        if checker and (kernel.mode != "pir" or len(names) == len(context.case.fetch or names)):
            checker(sorted(outputs.values(), key=lambda array: array.shape[:1]))
        return outputs

    return context.on_each_route(run_route)[-1]


def compute_gradients(context: Context, keywords: Keywords) -> list[Array]:
    """Return the gradients of the last route."""
    options = _translate_gradient_options(context.case, keywords)
    return context.on_each_route(partial(_run_backward, context, options), phase=BACKWARD)[-1]


def _run_backward(context: Context, options: GradientOptions, kernel: Kernel) -> list[Array]:
    wrt = options.inputs_to_check
    run = context.run(kernel, [*wrt, *options.also_required])
    outputs = select_gradient_outputs(context, run, options.output_names)
    function = KernelFunction(run, wrt, outputs, {})
    gradients = function.compute_gradients(
        parse_user_grad_outputs(function, options.user_defined_grad_outputs)
    )
    return [to_paddle(gradients[name]) for name in wrt]


def _translate_gradient_options(case: Case, keywords: Keywords) -> GradientOptions:
    """Translate the keywords of `check_grad`.

    The step and tolerance in these files compensate for Paddle's numeric gradient, not for the
    kernel. So the core's defaults are used, except in comparing with `user_defined_grads`.
    """
    expected = _convert_arrays(keywords.get("user_defined_grads"))
    tolerances = conventions.translate_gradient_tolerances(
        case, keywords.get("max_relative_error"), keywords.get("atol")
    )
    # In Paddle's harness every input outside no_grad_set requires a gradient, checked or not.
    no_grad_names = set(as_tuple(keywords.get("no_grad_set") or ()))
    checked = list_requested_inputs(case, keywords.get("inputs_to_check"))
    required = [
        t.name for t in case.inputs if t.is_inexact and not {t.name, t.slot} & no_grad_names
    ]
    return GradientOptions(
        inputs_to_check=checked if keywords.get("inputs_to_check") else required,
        also_required=tuple(name for name in required if name not in [*checked, *case.inplace]),
        output_names=keywords.get("output_names"),
        max_relative_error=tolerances.rtol if expected else None,
        user_defined_grads=expected,
        user_defined_grad_outputs=_convert_arrays(keywords.get("user_defined_grad_outputs")),
        structure=keywords.get("structure"),
        user_tolerance_multiplier=conventions.HALF_ROUNDING_COUNT
        if conventions.is_half_precision(case)
        else 1,
        grad_atol=tolerances.atol,
    )


def _convert_arrays(arrays: Any) -> list[Array] | None:
    if arrays is None:
        return None
    return [from_paddle(np.asarray(array)) for array in as_tuple(arrays)] or None
