"""The vocabulary of Paddle's own operator tests, translated to optest's. See docs/migration.md."""

from optest.op_test.helpers import (
    OpTestTool,
    _set_use_system_allocator,
    check_out_dtype,
    convert_float_to_uint16,
    convert_uint16_to_float,
    copy_bits_from_float_to_uint16,
    get_numeric_gradient,
    paddle_static_guard,
    pir_executor_guard,
    randomize_probability,
    skip_check_grad_ci,
    skip_check_inplace_ci,
)
from optest.op_test.suite import BenchmarkSuite, OpTest

__all__ = [
    "BenchmarkSuite",
    "OpTest",
    "OpTestTool",
    "_set_use_system_allocator",
    "check_out_dtype",
    "convert_float_to_uint16",
    "convert_uint16_to_float",
    "copy_bits_from_float_to_uint16",
    "get_numeric_gradient",
    "paddle_static_guard",
    "pir_executor_guard",
    "randomize_probability",
    "skip_check_grad_ci",
    "skip_check_inplace_ci",
]
