"""The public functions that stand outside a test class."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from optest import backends
from optest.api.runner import raise_error
from optest.arrays.dtypes import Array
from optest.backends.warning_filter import suppress_warnings
from optest.declaration.parse import Declaration, parse_declaration
from optest.declaration.validation import require_finite
from optest.errors import Refusal
from optest.execution.context import Context
from optest.execution.records import Record
from optest.execution.results import CheckResult


@suppress_warnings()
def numeric_gradient(
    function: Callable[..., Any],
    *inputs: Array,
    backend: str = "numpy",
    attrs: Mapping[str, Any] | None = None,
    output_grads: Any = None,
    delta: float | None = None,
) -> Any:
    """Compute the gradient of `sum(output_grads * function(*inputs))`, one element at a time.

    `output_grads` defaults to ones. Return an array for one input; for several, a list with
    None for those that are not floats. It takes four runs an element, so inputs must be small.
    """
    from optest.checks.gradient.elementwise import compute_elementwise_gradient

    require_finite(delta=delta, allow_zero=False)
    slots = {f"input {i}": array for i, array in enumerate(inputs)}
    declared = {"python_api": function, "backend": backend, "inputs": slots, "attrs": attrs or {}}
    case = parse_declaration(Declaration(declared, seed=1, default_backend=backend))
    context = Context.resolve(case, Record("", "numeric_gradient"))
    try:
        with context.configure():
            run = context.run(context.build_kernel("cpu", "eager"))
            gradients_by_name = compute_elementwise_gradient(
                context, run, output_grads=output_grads, delta=delta
            )
    except Refusal as refusal:
        raise_error(CheckResult.from_error(refusal))
    gradients = [gradients_by_name.get(name) for name in slots]
    return gradients[0] if len(gradients) == 1 else gradients


@suppress_warnings()
def load_custom_op(
    sources: Any,
    *,
    extra_cxx_cflags: Iterable[str] = (),
    extra_cuda_cflags: Iterable[str] = (),
    extra_ldflags: Iterable[str] = (),
    extra_include_paths: Iterable[Any] = (),
) -> Any:
    """Build Paddle C++ or CUDA operators, or find them in the cache, and register them.

    Return an object with a function for each operator. Each also works as an `op_type`.
    """
    backends.load("paddle")
    from optest.backends.paddle.custom import load_operators

    return load_operators(
        sources, extra_cxx_cflags, extra_cuda_cflags, extra_ldflags, extra_include_paths
    )
