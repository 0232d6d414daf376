"""Copies, guard bands, layouts and comparisons on a torch device. The CPU takes the same code."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from optest.arrays.device import Device, Formula
from optest.arrays.dtypes import FLOAT32, Array, DType, is_inexact
from optest.arrays.values import TensorValues
from optest.backends.bands import BAND_BYTES_AFTER, BAND_BYTES_BEFORE, get_next_poison
from optest.backends.torch import devices
from optest.backends.torch.tensors import (
    get_numpy_dtype,
    get_torch_dtype,
    share_array,
    to_numpy,
    view_bits,
)
from optest.backends.views import get_storage_length, may_overlap
from optest.case.tensor import View

# Their data pointers are addresses, so a storage can start inside another one.
ADDRESSABLE_TYPES = ("cpu", "cuda", "xpu")
IN_TREE_TYPES = (*ADDRESSABLE_TYPES, "mps", "lazy")
CPU_CHUNK_SIZE = 1 << 16  # elements; the temporaries of a formula then stay in the cache


class DeviceBands(NamedTuple):
    """The bytes of an allocation whose tensor is `memory[start:end]`."""

    memory: torch.Tensor
    start: int
    end: int
    poison: torch.Tensor

    def fill(self) -> None:
        self.memory[: self.start].copy_(self.poison[: self.start])
        self.memory[self.end :].copy_(self.poison)

    def find_overrun(self) -> str:
        if not torch.equal(self.memory[self.end :], self.poison):
            return "after"
        return "" if torch.equal(self.memory[: self.start], self.poison[: self.start]) else "before"


class TorchDevice(Device):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_plugin = device.type not in IN_TREE_TYPES
        self.is_addressable = device.type in ADDRESSABLE_TYPES
        if device.type == "cpu":
            self.chunk_size = CPU_CHUNK_SIZE

    def upload(self, array: Array) -> torch.Tensor:
        return share_array(np.require(array, requirements=["C", "A", "W", "E"])).to(self.device)

    def download(self, tensor: torch.Tensor) -> Array:
        return np.asarray(to_numpy(tensor), order="C")

    def cast(self, tensor: torch.Tensor, dtype: DType) -> torch.Tensor:
        return tensor.to(get_torch_dtype(dtype))

    def gather(self, tensor: torch.Tensor, indices: Array) -> Array:
        return to_numpy(tensor.reshape(-1)[torch.from_numpy(indices).to(self.device)])

    def is_bitwise_equal(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        return torch.equal(view_bits(first), view_bits(second))

    def evaluate(
        self, formula: Formula, tensors: list[torch.Tensor], dtype: DType, span: slice, *args: float
    ) -> list[float]:
        scalars = self.apply(lambda *operands: formula(*operands, *args), tensors, dtype, span)
        return [float(scalar) for scalar in scalars]

    def apply(
        self,
        formula: Callable[..., Any],
        tensors: list[torch.Tensor],
        dtype: DType,
        span: slice = slice(None),
    ) -> Any:
        return formula(torch, *(self.cast(tensor.reshape(-1)[span], dtype) for tensor in tensors))

    def concatenate(self, vectors: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(vectors)

    def wrap(self, tensor: torch.Tensor) -> TensorValues:
        return TensorValues.from_device(self, tensor, get_numpy_dtype(tensor.dtype))

    def get_poison(self, dtype: DType) -> torch.Tensor:
        """Return the bytes of a band, which differ from those of the previous call."""
        return _make_poison(self.device, get_next_poison(dtype).view(np.int64).item(0))

    def allocate(
        self, shape: tuple[int, ...], dtype: DType
    ) -> tuple[torch.Tensor, DeviceBands | None]:
        """Return an uninitialized tensor at storage offset 0, between guard bands if possible."""
        torch_dtype = get_torch_dtype(dtype)
        if self.device.type != "cpu" and not devices.is_accelerator(self.device):
            return torch.empty(shape, dtype=torch_dtype, device=self.device), None
        start = BAND_BYTES_BEFORE if self.is_addressable else 0
        end = start + math.prod(shape) * dtype.itemsize
        memory = torch.empty(end + BAND_BYTES_AFTER, dtype=torch.uint8, device=self.device)
        bands = DeviceBands(memory, start, end, self.get_poison(dtype))
        bands.fill()
        storage = memory.untyped_storage()
        tensor = torch.empty(0, dtype=torch_dtype, device=self.device)
        strides = _get_contiguous_strides(shape)
        return tensor.set_(storage[start:end] if start else storage, 0, shape, strides), bands

    def fill_view(self, storage: torch.Tensor, view: View, source: torch.Tensor) -> bool:
        """Write `source` through `view`, and NaN or other values into the rest of `storage`.

        Return False if elements that share memory differ.
        """
        if is_inexact(get_numpy_dtype(storage.dtype)):
            storage.fill_(math.nan)
        else:
            reversed_bits = view_bits(source).reshape(-1).flip(0)
            repeated = reversed_bits.repeat(math.ceil(len(storage) / len(reversed_bits)))
            storage.copy_(repeated[: len(storage)].view(storage.dtype))
        distinct = tuple(slice(None) if stride else slice(1) for stride in view.strides)
        shape = source[distinct].shape
        storage.as_strided(shape, view.strides, view.offset).copy_(source[distinct])
        if not may_overlap(view):
            return True
        return self.is_bitwise_equal(storage.as_strided(*view), source.to(storage.dtype))

    def _run_known_answer_tests(self) -> Iterator[bool]:
        yield from super()._run_known_answer_tests()
        array, view = np.array([[1, 2], [3, 4]], FLOAT32), View((2, 2), (1, 3), 1)
        storage, bands = self.allocate((get_storage_length(view),), FLOAT32)
        yield self.fill_view(storage, view, self.upload(array))
        expected = [math.nan, 1, 3, math.nan, 2, 4]
        yield np.array_equal(self.download(storage), expected, equal_nan=True)
        yield not (bands and bands.find_overrun())


@cache
def get_device(device: torch.device) -> TorchDevice:
    """A device that names no index is the first of its type."""
    canonical = devices.get_torch_device(devices.get_place(device))
    return TorchDevice(device) if device == canonical else get_device(canonical)


@lru_cache(512)
def _get_contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


@lru_cache(512)
def _make_poison(device: torch.device, pattern: int) -> torch.Tensor:
    words = torch.full((BAND_BYTES_AFTER // 8,), pattern, dtype=torch.int64, device=device)
    return words.view(torch.uint8)
