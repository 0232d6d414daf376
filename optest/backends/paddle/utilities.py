"""Small direct uses of Paddle, for tests that drive it themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.base import core

from optest.arrays.dtypes import Array, get_dtype_name
from optest.backends.paddle import state, tensors
from optest.case.tensor import Tensor


@contextmanager
def enter_static_mode() -> Iterator[None]:
    """Switch to static mode, and to eager mode on exit, whichever mode was active before."""
    paddle.enable_static()
    try:
        yield
    finally:
        paddle.disable_static()


def swap_flag(name: str, value: Any = None) -> Any:
    previous_value = core.globals()[name]
    if value is not None:
        core.globals()[name] = value
    return previous_value


def is_default_place_cpu() -> bool:
    return str(paddle.device.get_device()) == "cpu"


def has_cpu_bfloat16() -> bool:
    return bool(core.supports_bfloat16())


def infer_result_dtype(
    api: Callable[..., Any], inputs: Sequence[tuple[Any, Any]], keywords: Mapping[str, Any]
) -> str:
    """Return the dtype of `api`'s result in a static program, for (shape, dtype) inputs."""
    with state.with_tracer(None), paddle.static.program_guard(paddle.static.Program()):
        data = [paddle.static.data(f"in{i}", *spec) for i, spec in enumerate(inputs)]
        return get_dtype_name(tensors.get_numpy_dtype(api(*data, **keywords).dtype))


def run_in_scope(
    operator: Any, scope: Any, place: Any, inputs: Sequence[Tensor], outputs: Sequence[str]
) -> list[Array]:
    """Run a `core.Operator` that the caller has built."""
    for tensor in inputs:
        tensors.fill(scope.var(tensor.name).get_tensor(), tensor, place)
    operator.run(scope, place)
    results = [tensors.read(scope.var(name).get_tensor()) for name in outputs]
    return [result.data for result in results if result]
