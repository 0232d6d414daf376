"""The values of a tensor, which stay where they are until they are needed elsewhere."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from optest.arrays.device import Device, DeviceTensor
from optest.arrays.dtypes import (
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    cast_array,
    get_dtype_name,
    upcast_dtype,
)

DEVICE_FLOATS = ("float16", "bfloat16", "float32", "float64")  # which `Device` formulas take

type AnyArray = Array | TensorValues


class TensorValues:
    """Immutable values. They are uploaded to each device, and downloaded, at most once."""

    __slots__ = ("_array", "_source", "_tensors", "dtype", "shape")

    def __init__(self, shape: tuple[int, ...], dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype
        self._array: Array | None = None
        self._tensors: dict[Device, DeviceTensor] = {}
        self._source: TensorValues | None = None  # the values that these are an upcast of

    @staticmethod
    def from_device(device: Device, tensor: DeviceTensor, dtype: DType) -> TensorValues:
        """Wrap `tensor` without a copy. Nothing may write to it while the result is in use."""
        values = TensorValues(tuple(tensor.shape), dtype)
        values._tensors[device] = tensor
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        return as_tensor_values, (self.to_numpy(),)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_on_host(self) -> bool:
        """Whether `to_numpy` needs no download."""
        return self._array is not None or bool(self._source and self._source.is_on_host)

    def upcast(self, to: DType = FLOAT64) -> TensorValues:
        """Return these values in at least the precision `to`. Each reader makes the cast."""
        if (dtype := upcast_dtype(self.dtype, to)) == self.dtype:
            return self
        values = TensorValues(self.shape, dtype)
        values._source = self._source or self
        values._tensors = values._source._tensors
        return values

    def to_numpy(self) -> Array:
        if self._array is None:
            if self._source:
                self._array = self._source.to_numpy().astype(self.dtype)
            else:
                device, tensor = next(iter(self._tensors.items()))
                self._array = device.download(tensor)
        return self._array

    def to_device(self, device: Device) -> DeviceTensor:
        """Return the copy on `device`, which is read-only and has the dtype before any `upcast`."""
        if device not in self._tensors:
            self._tensors[device] = device.upload((self._source or self).to_numpy())
        return self._tensors[device]


def as_tensor_values(array: AnyArray) -> TensorValues:
    if isinstance(array, TensorValues):
        return array
    values = TensorValues(array.shape, array.dtype)
    values._array = array
    return values


def to_numpy(array: AnyArray) -> Array:
    return array.to_numpy() if isinstance(array, TensorValues) else array


def cast_values(array: AnyArray, dtype: DType) -> AnyArray:
    """Convert `array` to `dtype`, on the host unless that is an exact upcast."""
    if isinstance(array, TensorValues) and dtype in (FLOAT32, FLOAT64):
        array = array.upcast(dtype)
    return array if array.dtype == dtype else cast_array(to_numpy(array), dtype)


def is_same_array(first: AnyArray, second: AnyArray) -> bool:
    """Return whether `second` is `first`, or the host copy of `first`."""
    return first is second or (isinstance(first, TensorValues) and first._array is second)


def find_device_tensors(*arrays: AnyArray) -> tuple[Device, list[DeviceTensor]] | None:
    """Return a trusted device that holds all `arrays`, unless the host holds them all too."""
    operands = [each for each in arrays if isinstance(each, TensorValues)]
    if len(operands) < len(arrays) or all(each.is_on_host for each in operands):
        return None
    for device in operands[0]._tensors:
        if all(device in each._tensors for each in operands) and device.is_trusted:
            return device, [each._tensors[device] for each in operands]
    return None


def find_device_floats(*arrays: AnyArray) -> tuple[Device, list[DeviceTensor]] | None:
    """Like `find_device_tensors`, but only for the dtypes that the formulas take."""
    located = find_device_tensors(*arrays)
    is_float = located and all(get_dtype_name(each.dtype) in DEVICE_FLOATS for each in arrays)
    return located if is_float else None


class HostArrays(Mapping[str, Any]):
    """Shows `arrays` as NumPy arrays, each of which is downloaded when it is first read."""

    def __init__(self, arrays: Mapping[str, AnyArray | None]) -> None:
        self.arrays = arrays

    def __getitem__(self, name: str) -> Any:
        array = self.arrays[name]
        return None if array is None else to_numpy(array)

    def __contains__(self, name: object) -> bool:
        return name in self.arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)


def unwrap_arrays(arrays: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the values behind `arrays`, which are read without a download."""
    return arrays.arrays if isinstance(arrays, HostArrays) else arrays
