"""Stops a function from reaching eager code while it is built into a static program.

Paddle has no tracer then, and computing with an eager tensor crashes the process. Such a tensor
can be in any object reachable from the function, so the class itself is guarded during the build.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn

import paddle
from paddle.base import core

from optest.case import tree
from optest.case.case import Case
from optest.errors import Unavailable

TENSOR = core.eager.Tensor
UNGUARDED_METHODS = ("__new__", "__init__", "__hash__")
# Paddle's C++ calls these, and would crash on an exception, so they return a placeholder.
CONVERSION_RESULTS = {"__float__": 1.0, "__int__": 1, "__index__": 1, "__bool__": True}
# Python finds special methods on the class. Every other use passes through __getattribute__.
SPECIAL_METHODS = [
    name
    for name, method in vars(TENSOR).items()
    if name.startswith("__") and callable(method) and name not in UNGUARDED_METHODS
]
EAGER_TENSOR_ERROR = "a static program cannot use the eager tensor that the function holds"


def forbid_eager_tensors(case: Case) -> AbstractContextManager[Any]:
    """Make eager tensors and PyLayers raise `Unavailable`, unless the case cannot reach any."""
    function = case.function
    is_paddle_function = inspect.isfunction(function) and str(function.__module__).startswith(
        "paddle."
    )
    values = (value for _, value in tree.iterate_leaves(dict(case.attributes)))
    if is_paddle_function and not any(isinstance(value, TENSOR) for value in values):
        return nullcontext()
    return _guard_tensor_class()


@contextmanager
def _guard_tensor_class() -> Iterator[None]:
    uses: list[str] = []
    original_methods = {
        name: vars(TENSOR).get(name) for name in (*SPECIAL_METHODS, "__getattribute__")
    }
    for name in original_methods:
        setattr(TENSOR, name, _make_guard_method(name, uses))
    paddle.autograd.PyLayer.apply = _reject_py_layer
    try:
        yield
    finally:
        del paddle.autograd.PyLayer.apply
        for name, method in original_methods.items():
            setattr(TENSOR, name, method) if method else delattr(TENSOR, name)
        if uses:  # even if the function caught the exception
            raise Unavailable(EAGER_TENSOR_ERROR)


def _make_guard_method(name: str, uses: list[str]) -> Callable[..., Any]:
    def record_use(*_: Any, **__: Any) -> Any:
        uses.append(name)
        if name in CONVERSION_RESULTS:
            return CONVERSION_RESULTS[name]
        raise Unavailable(EAGER_TENSOR_ERROR)

    return record_use


def _reject_py_layer(*_: Any, **__: Any) -> NoReturn:
    raise Unavailable("a static program cannot use a PyLayer")
