"""Replaces eager casts to a float dtype by casts to a wider one, so that a run stays in float64."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import _C_ops
from paddle.base import core

from optest.backends.casts import CastTrace, get_replacements
from optest.backends.common import override_attribute
from optest.case.case import CastOverride

RAW_MEMORY_METHODS = ("data_ptr", "numpy", "get_tensor", "value", "view", "__dlpack__")


@contextmanager
def hook_casts(override: CastOverride, trace: CastTrace) -> Iterator[None]:
    """Record the casts that `override` replaces, and replace them if `trace.is_applied`."""
    replacements, cast = get_replacements(override), _C_ops.cast

    def cast_to_wide_dtype(tensor: Any, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        if replacement := replacements.get(_get_name(dtype)):
            trace.has_cast = True
            dtype = getattr(paddle, replacement) if trace.is_applied else dtype
        return cast(tensor, dtype, *args, **kwargs)

    def call_custom_operator(name: str, *args: Any) -> Any:
        trace.reject_reader(name)
        return run_custom_operator(name, *args)

    def is_wide(tensor: Any) -> bool:
        return _get_name(tensor.dtype) in replacements.values()

    run_custom_operator = getattr(_C_ops, "_run_custom_op", core.eager._run_custom_op)
    with (
        override_attribute(_C_ops, "cast", cast_to_wide_dtype),
        override_attribute(_C_ops, "_run_custom_op", call_custom_operator),
        override_attribute(core.eager, "_run_custom_op", call_custom_operator),  # in Paddle 2
        trace.guard_methods(core.eager.Tensor, RAW_MEMORY_METHODS, is_wide),
    ):
        yield


def _get_name(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2]
