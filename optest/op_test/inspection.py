"""The methods with which Paddle's test files inspect themselves and generate sequence inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optest.arrays.dtypes import Array
from optest.op_test.translate import read_output_tensors

# A test's `dtype` is the first of these among its inputs.
DTYPE_PRECEDENCE = (
    "complex128", "complex64", "float64", "float32", "float16", "int64", "int32", "uint16", "int16",
    "int8", "uint8", "bool",
)  # fmt: skip


class Inspection:
    dtype: Any = None

    def _get_setting(self, name: str) -> Any:
        return getattr(self, name, None) or (getattr(self, "attrs", None) or {}).get(name)

    def _has_dtype(self, *spellings: Any) -> bool:
        declared = (
            self.dtype,
            getattr(self, "output_dtype", None),
            self._get_setting("mkldnn_data_type"),
        )
        return any(
            each is not None and each == spelling for each in declared for spelling in spellings
        )

    def is_float16_op(self) -> bool:
        return self._has_dtype(np.float16, "float16")

    def is_bfloat16_op(self) -> bool:
        return self._has_dtype(np.uint16, "bfloat16")

    def is_mkldnn_op(self) -> bool:
        return bool(self._get_setting("use_mkldnn") or self._get_setting("use_onednn"))

    def is_xpu_op(self) -> bool:
        return bool(self._get_setting("use_xpu"))

    is_fp16_compared_with_fp32 = is_float16_op
    is_bf16_compared_with_fp32 = is_bfloat16_op

    def is_compared_with_fp32(self) -> bool:
        return self.is_float16_op() or self.is_bfloat16_op()

    def infer_dtype_from_inputs_outputs(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]
    ) -> None:
        for attribute, slots in (("dtype", inputs), ("output_dtype", outputs)):
            tensors = read_output_tensors(slots)
            present = {str(tensor.dtype) for tensor in tensors}
            if name := next((name for name in DTYPE_PRECEDENCE if name in present), None):
                setattr(self, attribute, np.dtype(name))

    def _check_grad_helper(self) -> None:
        if not self.is_compared_with_fp32():
            slots = (getattr(self, side, {}) for side in ("inputs", "outputs"))
            self.infer_dtype_from_inputs_outputs(*slots)

    @staticmethod
    def np_dtype_to_base_dtype(input: Any) -> Any:
        """Return `input`: Paddle needs no conversion any more, but the files still call this."""
        return input

    np_value_to_base_value = base_dtype_to_np_dtype = np_dtype_to_base_dtype

    def get_sequence_batch_size_1_input(
        self, lod: Any = None, shape: Any = None
    ) -> tuple[Array, Any]:
        """Draw an input of one sequence."""
        return _draw_sequences(lod or [[13]], shape or [13, 23])

    def get_sequence_instance_size_0_input(
        self, lod: Any = None, shape: Any = None
    ) -> tuple[Array, Any]:
        """Draw an input with empty sequences at both ends, alone and in pairs."""
        return _draw_sequences(lod or [[0, 0, 4, 0, 3, 0, 0, 5, 0, 0]], shape or [12, 10])

    def lod_has_single_zero(self, lod: Sequence[int]) -> bool:
        return "101" in _encode_occupancy(lod)

    def lod_has_continuous_zero(self, lod: Sequence[int]) -> bool:
        return "1001" in _encode_occupancy(lod)


def _encode_occupancy(lengths: Sequence[int]) -> str:
    return "".join("1" if length else "0" for length in lengths)


def _draw_sequences(lod: Any, shape: Sequence[int]) -> tuple[Array, Any]:
    return np.random.uniform(0.1, 1, shape).astype("float32"), lod
