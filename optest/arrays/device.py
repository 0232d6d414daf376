"""The primitives that read whole tensors where a framework keeps them.

Only scalars and small samples reach the host. A back end supplies the transfers and an array
namespace, over which each formula is written once.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from optest.arrays.dtypes import FLOAT32, FLOAT64, Array, DType, get_precision

type DeviceTensor = Any  # a dense tensor of a framework
type Formula = Callable[..., tuple[Any, ...]]  # from a namespace and vectors to scalars


class Device(ABC):
    """One place of one framework. The CPU is one too. No method writes to its arguments."""

    is_plugin = False  # a vendor's device is under test, so nothing is judged on it
    chunk_size = 1 << 24  # elements that a formula sees at once, which bounds its temporaries

    @abstractmethod
    def upload(self, array: Array) -> DeviceTensor:
        """Return `array` on the device. The two may share memory."""

    @abstractmethod
    def download(self, tensor: DeviceTensor) -> Array:
        """Return `tensor` on the host, in C order. The two may share memory."""

    @abstractmethod
    def cast(self, tensor: DeviceTensor, dtype: DType) -> DeviceTensor: ...

    @abstractmethod
    def gather(self, tensor: DeviceTensor, indices: Array) -> Array:
        """Download the elements at the flat `indices`."""

    @abstractmethod
    def is_bitwise_equal(self, first: DeviceTensor, second: DeviceTensor) -> bool:
        """Compare two tensors of one shape and dtype."""

    @abstractmethod
    def evaluate(
        self, formula: Formula, tensors: list[DeviceTensor], dtype: DType, span: slice, *args: float
    ) -> list[float]:
        """Call `formula(namespace, *vectors, *args)` on the flat `span` of `tensors` in `dtype`."""

    @abstractmethod
    def apply(
        self,
        formula: Callable[..., DeviceTensor],
        tensors: list[DeviceTensor],
        dtype: DType,
        span: slice = slice(None),
    ) -> DeviceTensor:
        """Return `formula(namespace, *vectors)` for the flat `span` of `tensors` in `dtype`."""

    @abstractmethod
    def concatenate(self, vectors: list[DeviceTensor]) -> DeviceTensor: ...

    def map_chunks(
        self,
        formula: Callable[..., DeviceTensor],
        tensors: list[DeviceTensor],
        compute_dtype: DType,
        dtype: DType,
    ) -> DeviceTensor:
        """Return the elementwise `formula` of non-empty `tensors`, as a vector in `dtype`."""
        chunks = [
            self.cast(self.apply(formula, tensors, compute_dtype, span), dtype)
            for span in self._list_spans(tensors[0])
        ]
        return chunks[0] if len(chunks) == 1 else self.concatenate(chunks)

    def find_indices(
        self, formula: Callable[..., DeviceTensor], tensors: list[DeviceTensor], dtype: DType
    ) -> Array:
        """Download the flat indices at which the elementwise `formula` is true."""

        def find_in_chunk(xp: Any, *vectors: Any) -> Any:
            return xp.where(formula(xp, *vectors))[0]

        chunks = [
            self.download(self.apply(find_in_chunk, tensors, dtype, span)) + span.start
            for span in self._list_spans(tensors[0])
        ]
        return np.concatenate([np.zeros(0, np.intp), *chunks])

    def _list_spans(self, tensor: DeviceTensor) -> list[slice]:
        starts = range(0, math.prod(tensor.shape), self.chunk_size)
        return [slice(start, start + self.chunk_size) for start in starts]

    def is_all_close(
        self, actual: DeviceTensor, expected: DeviceTensor, dtype: DType, rtol: float, atol: float
    ) -> bool:
        """Return whether all is finite and `|actual - expected| <= atol + rtol * |expected|`."""
        chunks = self.evaluate_chunks(_compute_max_excess, [actual, expected], dtype, rtol)
        return all(excess <= atol for [excess] in chunks)

    def get_max_abs(self, tensor: DeviceTensor, dtype: DType) -> float:
        """Return the largest finite absolute value, or 0."""
        chunks = self.evaluate_chunks(_compute_max_abs, [tensor], dtype)
        return max((value for [value] in chunks), default=0.0)

    def compute_max_errors(
        self, actual: DeviceTensor, expected: DeviceTensor, dtype: DType, ulp_dtype: DType
    ) -> list[float]:
        """Return the largest finite absolute error, relative error, and error in ULP."""
        eps, tiny = get_precision(ulp_dtype)[:2]
        chunks = self.evaluate_chunks(_compute_max_errors, [actual, expected], dtype, eps, tiny)
        return [max(column) for column in zip([0.0] * 3, *chunks, strict=True)]

    def evaluate_chunks(
        self, formula: Formula, tensors: list[DeviceTensor], dtype: DType, *args: float
    ) -> Iterator[list[float]]:
        """Yield the result of `evaluate` for each chunk."""
        for span in self._list_spans(tensors[0]):
            yield self.evaluate(formula, tensors, dtype, span, *args)

    @cached_property
    def is_trusted(self) -> bool:
        """Whether results may be judged on this device. If not, they are judged on the host."""
        try:
            return not self.is_plugin and all(self._run_known_answer_tests())
        except Exception:  # as on a device without float64
            return False

    def _run_known_answer_tests(self) -> Iterator[bool]:
        """Yield whether each primitive is right. An odd length leaves a tail after any vector."""
        array = np.linspace(-3, 2, 1031, dtype=FLOAT32)
        tensor = self.upload(array)
        upcast_tensor = self.cast(tensor, FLOAT64)
        yield self.download(upcast_tensor).tobytes() == array.astype(FLOAT64).tobytes()
        yield self.gather(tensor, np.array([1030, 0])).tolist() == [2, -3]
        yield self.is_bitwise_equal(tensor, self.upload(array.copy()))
        yield self.is_all_close(tensor, upcast_tensor, FLOAT32, 0.0, 0.0)
        yield self.find_indices(lambda xp, x: x == 2, [tensor], FLOAT64).tolist() == [1030]
        for last_value, error in ((2 + 2**-22, 2**-22), (math.nan, 0.0), (math.inf, 0.0)):
            changed = self.upload(np.append(array[:-1], FLOAT32.type(last_value)))
            yield not self.is_bitwise_equal(changed, tensor)
            yield not self.is_all_close(changed, upcast_tensor, FLOAT32, 2**-24, 2**-24)
            yield self.get_max_abs(changed, FLOAT32) == 3
            errors = self.compute_max_errors(changed, upcast_tensor, FLOAT64, FLOAT32)
            yield np.allclose(errors, [error, error / 2, error * 2**22], rtol=1e-6, atol=0)


def _compute_max_excess(xp: Any, actual: Any, expected: Any, rtol: float) -> tuple[Any, ...]:
    """Any NaN or inf gives NaN or inf."""
    return ((xp.abs(actual - expected) - rtol * xp.abs(expected)).max(),)


def _compute_finite_max(xp: Any, magnitudes: Any) -> Any:
    return xp.nan_to_num(magnitudes, nan=0.0, posinf=0.0).max()


def _compute_max_abs(xp: Any, vector: Any) -> tuple[Any, ...]:
    return (_compute_finite_max(xp, xp.abs(vector)),)


def _compute_max_errors(
    xp: Any, actual: Any, expected: Any, eps: float, tiny: float
) -> tuple[Any, ...]:
    error, magnitude = xp.abs(actual - expected), xp.abs(expected)
    normal = xp.clip(magnitude, min=tiny)
    in_ulp = error / normal * xp.frexp(normal)[0] * (2 / eps)
    return tuple(_compute_finite_max(xp, each) for each in (error, error / magnitude, in_ulp))
