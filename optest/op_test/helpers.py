"""The functions and decorators that Paddle's test files import."""

from __future__ import annotations

import unittest
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from optest.api.runner import raise_error
from optest.arrays.dtypes import Array
from optest.backends.paddle import tensors, utilities
from optest.case.names import as_tuple
from optest.checks.gradient.elementwise import compute_elementwise_gradient
from optest.declaration.parse import Declaration, parse_declaration
from optest.errors import Refusal
from optest.execution.context import Context
from optest.execution.records import Record
from optest.execution.results import CheckResult
from optest.op_test.translate import read_input_tensors

paddle_static_guard = utilities.enter_static_mode


def convert_float_to_uint16(float_list: Any, data_format: str = "NCHW") -> Array:
    """Truncate to bfloat16 bits. The result has the same layout in any `data_format`."""
    bits = np.asarray(float_list, np.float32).view(np.uint32)
    return np.asarray(bits >> 16, np.uint16)


def convert_uint16_to_float(in_list: Any) -> Array:
    return np.asarray(np.asarray(in_list).astype(np.uint32) << 16).view(np.float32)


def copy_bits_from_float_to_uint16(f: float) -> int:
    return int(convert_float_to_uint16(f))


def randomize_probability(batch_size: int, class_num: int, dtype: Any = "float32") -> Array:
    """Draw rows that each sum to 1."""
    values = np.random.uniform(0.1, 1.0, (batch_size, class_num)).astype(dtype)
    rows: Array = values / values.sum(1, keepdims=True)
    return rows


def _make_opt_out_decorator[T](attribute: str, reason: Any) -> Callable[[T], T]:
    if not isinstance(reason, str):
        raise AssertionError("an opt-out needs a reason")

    def mark_suite(suite: T) -> T:
        setattr(suite, attribute, True)
        return suite

    return mark_suite


def skip_check_grad_ci[T](reason: str | None = None) -> Callable[[T], T]:
    """Document why a class checks no gradient. This skips nothing."""
    return _make_opt_out_decorator("no_need_check_grad", reason)


def skip_check_inplace_ci[T](reason: str | None = None) -> Callable[[T], T]:
    return _make_opt_out_decorator("no_need_check_inplace", reason)


def _set_use_system_allocator(value: bool | None = None) -> bool:
    return bool(utilities.swap_flag("FLAGS_use_system_allocator", value))


@contextmanager
def pir_executor_guard() -> Iterator[None]:
    previous_value = utilities.swap_flag("FLAGS_enable_pir_in_executor", True)
    try:
        yield
    finally:
        utilities.swap_flag("FLAGS_enable_pir_in_executor", previous_value)


class OpTestTool:
    @classmethod
    def skip_if(cls, condition: object, reason: str) -> Callable[[Any], Any]:
        return unittest.skipIf(condition, reason)

    @classmethod
    def skip_if_not_cpu(cls) -> Callable[[Any], Any]:
        return unittest.skipUnless(utilities.is_default_place_cpu(), "the place is not the CPU")

    @classmethod
    def skip_if_not_cpu_bf16(cls) -> Callable[[Any], Any]:
        is_supported = utilities.is_default_place_cpu() and utilities.has_cpu_bfloat16()
        return unittest.skipUnless(is_supported, "the place is not a CPU with bfloat16")


def check_out_dtype(
    api_fn: Callable[..., Any],
    in_specs: Sequence[Sequence[Any]],
    expect_dtypes: Sequence[str],
    target_index: int = 0,
    **configs: Any,
) -> None:
    """Check that `api_fn` preserves the dtype of one input. A spec is (shape[, dtype])."""
    if any(len(spec) not in (1, 2) for spec in in_specs):
        raise ValueError("each of in_specs is (shape,) or (shape, dtype)")
    for dtype in expect_dtypes:
        inputs = [
            (spec[0], spec[1] if len(spec) == 2 else dtype if i == target_index else "float32")
            for i, spec in enumerate(in_specs)
        ]
        actual_dtype = utilities.infer_result_dtype(api_fn, inputs, configs)
        if actual_dtype != dtype.replace("uint16", "bfloat16"):
            raise ValueError(f"{api_fn.__name__} gives {actual_dtype} for {dtype}")


def get_numeric_gradient(
    place: Any,
    scope: Any,
    op: Any,
    inputs: Mapping[str, Any],
    input_to_check: str,
    output_names: Any,
    delta: float = 0.005,
    in_place: bool = False,
) -> Array:
    """Differentiate the mean of the outputs' means, for an operator that the caller built."""
    declared = read_input_tensors(inputs)
    target = next(tensor for tensor in declared if tensor.name == input_to_check)
    values = tensors.from_paddle(target.data)

    def forward(perturbed: Array) -> list[Array]:
        # The operator's other inputs fix its dtype, so there is no float64 run.
        if perturbed.dtype != values.dtype:
            raise TypeError(perturbed.dtype)
        feed = [tensor.with_data(perturbed) if tensor is target else tensor for tensor in declared]
        return utilities.run_in_scope(op, scope, place, feed, as_tuple(output_names))

    case = parse_declaration(Declaration({"python_api": forward}, 1, "numpy", call=((values,), {})))
    context = Context(case, Record("", "get_numeric_gradient"))
    try:
        with context.configure():
            run = context.run(context.build_kernel("cpu", "eager"))
            gradient = compute_elementwise_gradient(context, run, delta=delta, of_mean=True)[
                "perturbed"
            ]
    except Refusal as refusal:
        raise_error(CheckResult.from_error(refusal))
    return gradient.astype(np.float32 if target.data.dtype == np.uint16 else values.dtype)
