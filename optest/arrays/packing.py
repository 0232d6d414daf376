"""Named tensors as one float64 vector, so that differentiation deals with R^n -> R^m alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from optest.arrays.dtypes import (
    EPS32,
    EPS64,
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    cast_array,
    get_precision,
    upcast,
)
from optest.arrays.values import AnyArray
from optest.errors import Refusal


class Segment(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: DType
    span: slice  # a complex element takes two places

    @property
    def size(self) -> int:
        return int(self.span.stop - self.span.start)


class VectorLayout:
    def __init__(self, arrays: Mapping[str, AnyArray]) -> None:
        self.parts: list[Segment] = []
        self.size = 0
        for name, array in arrays.items():
            start = self.size
            self.size += array.size * (2 if array.dtype.kind == "c" else 1)
            self.parts.append(Segment(name, array.shape, array.dtype, slice(start, self.size)))
        self.eps = max([EPS64, *(get_precision(part.dtype).eps for part in self.parts)])

    @property
    def min_real_dtype(self) -> DType:
        """The narrower of float32 and float64 in which a vector holds every part."""
        return FLOAT64 if any(get_precision(p.dtype).eps < EPS32 for p in self.parts) else FLOAT32

    def pack(self, arrays: Mapping[str, Array], real: DType = FLOAT64) -> Array:
        pieces = [upcast(arrays[part.name], real).ravel().view(real) for part in self.parts]
        vector = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        if len(vector) != self.size:
            raise Refusal("the size of a result depends on the values of the inputs")
        return vector

    def unpack(self, vector: Array) -> dict[str, Array]:
        arrays = {}
        for name, shape, dtype, span in self.parts:
            piece = upcast(vector[span]).view(np.complex128) if dtype.kind == "c" else vector[span]
            arrays[name] = cast_array(piece.reshape(shape), dtype)
        return arrays

    def round_to_representable(self, vector: Array) -> Array:
        """Round `vector` to what the tensors can hold."""
        if self.eps <= get_precision(vector.dtype).eps:
            return vector
        return cast_array(self.pack(self.unpack(vector)), vector.dtype)

    def get_segment_at(self, position: int) -> Segment:
        return next(part for part in self.parts if position < part.span.stop)

    def format_position(self, position: int) -> str:
        """Name the element at `position`, as in `X[3, 4]` or `Z[0].imag`."""
        part = self.get_segment_at(position)
        offset, suffix = position - part.span.start, ""
        if part.dtype.kind == "c":
            offset, suffix = offset // 2, (".real", ".imag")[offset % 2]
        return f"{part.name}{[int(i) for i in np.unravel_index(offset, part.shape)]}{suffix}"
