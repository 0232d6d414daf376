"""An input tensor and a declared output, in terms of no framework."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from optest.arrays.dtypes import FLOAT64, Array, DType, is_inexact
from optest.arrays.values import AnyArray, TensorValues, as_tensor_values, is_same_array

Lod = tuple[tuple[int, ...], ...]  # sequence lengths, outermost level first


class Sparsity(NamedTuple):
    """Where a sparse tensor's values sit; `indices` has a row for each axis, in storage order."""

    format: str
    shape: tuple[int, ...]
    indices: Array

    def get_compressed_indices(self) -> tuple[Array, Array]:
        """Return offsets along the major axis and indices along the minor one, for CSR and CSC."""
        major = int(self.format == "csc")
        offsets = np.searchsorted(self.indices[major], np.arange(self.shape[major] + 1))
        return offsets.astype(np.int64), self.indices[1 - major]


class SequenceArray(np.ndarray[Any, np.dtype[Any]]):
    """How NumPy functions get a tensor with LoD: an array whose `lod` holds the lengths."""

    lod: Lod = ()


class View(NamedTuple):
    """How a tensor of this shape lies in its storage, counted in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def __str__(self) -> str:
        return f"a view with strides {list(self.strides)} and offset {self.offset}"


@attrs.frozen(eq=False)
class Tensor:
    """An input. A sparse one keeps only its stored values."""

    name: str
    slot: str  # the argument that holds it
    values: TensorValues = attrs.field(alias="data", converter=as_tensor_values)
    lod: Lod = ()
    sparsity: Sparsity | None = None
    buffer: str | None = None  # "assign" or "add": the prefill of the output of this name
    view: View | None = None  # None if it is contiguous, from the start of its storage
    index_range: tuple[int, int] | None = None
    aliases: tuple[str, ...] = ()  # the other names under which the same tensor is passed
    stays_on_host: bool = False  # even beside inputs on a device, as lengths and shapes may

    @property
    def data(self) -> Array:
        """The values on the host, which may need a download. They must not be changed."""
        return self.values.to_numpy()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def size(self) -> int:
        return self.values.size

    @property
    def ndim(self) -> int:
        return self.values.ndim

    @property
    def is_inexact(self) -> bool:
        return is_inexact(self.values.dtype)

    def with_data(self, data: AnyArray) -> Tensor:
        """Return the same input with other values."""
        values = self.values if is_same_array(self.values, data) else data
        return Tensor(
            self.name, self.slot, values, self.lod, self.sparsity, self.buffer, self.view,
            self.index_range, self.aliases, self.stays_on_host,
        )  # fmt: skip

    def upcast(self, to: DType = FLOAT64) -> Tensor:
        """Return the same input in at least the precision `to`. Its place makes the cast."""
        return self.with_data(self.values.upcast(to))

    def with_view(self, view: View | None) -> Tensor:
        """Return the same input in another layout."""
        return self if view == self.view else attrs.evolve(self, view=view)

    def as_numpy(self) -> Array:
        """Make a dense copy, for a NumPy function."""
        if self.sparsity:
            dense = np.zeros(self.sparsity.shape, self.dtype)
            dense[tuple(self.sparsity.indices)] = self.data
            return dense
        if not self.lod:
            return self.data.copy()
        sequence = self.data.copy().view(SequenceArray)
        sequence.lod = self.lod
        return sequence


class Output(NamedTuple):
    """What is declared about an output. A placeholder leaves some or all of it open."""

    name: str
    slot: str
    expected: Array | None = None
    shape: tuple[int, ...] | None = None
    dtype: DType | None = None
    lod: Lod = ()
    format: str | None = None


def group_by_slot[T](tensors: Iterable[Tensor | Output], values: Iterable[T]) -> dict[str, list[T]]:
    """Group one value for each tensor by the tensors' slots."""
    slots: dict[str, list[T]] = {}
    for tensor, value in zip(tensors, values, strict=True):
        slots.setdefault(tensor.slot, []).append(value)
    return slots


def is_shape_compatible(partial: Sequence[int | None], shape: Sequence[int]) -> bool:
    """Return whether `shape` matches one in which None stands for any length."""
    return len(partial) == len(shape) and all(
        dim is None or dim == real for dim, real in zip(partial, shape, strict=True)
    )


def is_square(shape: tuple[int, ...]) -> bool:
    """Return whether the last two axes make a square matrix that is not empty."""
    return len(shape) > 1 and shape[-1] == shape[-2] > 0
