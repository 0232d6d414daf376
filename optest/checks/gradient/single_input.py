"""Computes each input's gradient while no other input requires one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from optest.checks.gradient.function import Arrays, KernelFunction
from optest.errors import CheckFailure
from optest.execution.context import Context
from optest.execution.failures.gradient import GradientReason, SingleInputFailure

MAX_INPUT_COUNT = 16


def iterate_single_input_gradients(
    context: Context, function: KernelFunction, grad_outputs: Arrays
) -> Iterator[tuple[KernelFunction, Arrays]]:
    """Yield the function and the gradient of each argument. A module's parameters stay tracked."""
    parameters = [name for name in function.wrt if name in context.case.held]
    for name in _select_arguments(context, function.wrt):
        try:
            run = function.run.again(wrt=[name, *parameters])
            single = KernelFunction(run, [name], function.output_names, function.structure)
            gradients = single.compute_gradients(grad_outputs)
        except CheckFailure as error:
            failure = SingleInputFailure(function.kernel.route, name, error.failure)
            raise CheckFailure(failure) from error.__cause__
        yield single, gradients


def _select_arguments(context: Context, wrt: Sequence[str]) -> list[str]:
    names = [name for name in wrt if name not in context.case.held]
    if len(names) > MAX_INPUT_COUNT:
        context.record_skip(GradientReason.EACH_ALONE_LIMIT, limit=MAX_INPUT_COUNT)
        return names[: MAX_INPUT_COUNT // 2] + names[-MAX_INPUT_COUNT // 2 :]
    return names if len(names) > 1 else []
