"""Puts a guard band after each tensor that the user's code makes, such as its own output.

torch rounds allocations up and packs them together, so a write past one faults nowhere.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optest.arrays.dtypes import FLOAT32
from optest.backends.torch import compilation
from optest.backends.torch.custom import OWN_NAMESPACES, list_tensors
from optest.backends.torch.storage import DeviceBands, get_device


class Allocation(NamedTuple):
    storage: torch.UntypedStorage
    bands: DeviceBands
    description: str

    @property
    def is_overrun(self) -> bool:
        is_resized = self.storage.nbytes() != len(self.bands.memory)
        return not is_resized and bool(self.bands.find_overrun())


class BandedAllocations(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device = device
        self.allocations: dict[int, Allocation] = {}  # by the address of each

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first call imports the compiler, which takes seconds

    @contextmanager
    def trace_allocations(self) -> Iterator[None]:
        with compilation.force_eager(), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if keys := self._get_custom_dispatch_keys(func):
            with self:  # so that what it allocates inside is seen too
                return func.redispatch(keys, *args, **kwargs)
        result = func(*args, **kwargs)
        given = {_get_address(x) for x in filter(self._is_plain, list_tensors([args, kwargs]))}
        for tensor in filter(self._is_plain, list_tensors(result)):
            if _get_address(tensor) in given or func._schema.is_mutable:
                self._forget_if_grown(tensor)
            else:
                self._add_band(tensor)
        return result

    def _get_custom_dispatch_keys(self, func: Any) -> Any:
        if func.namespace in OWN_NAMESPACES:
            return None
        key = getattr(torch.DispatchKey, torch._C._dispatch_key_for_device(self.device.type))
        return torch.DispatchKeySet(key)

    def _is_plain(self, tensor: torch.Tensor) -> bool:
        is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        return is_dense and tensor.device == self.device and tensor.numel() > 0

    def _add_band(self, tensor: torch.Tensor) -> None:
        storage, poison = tensor.untyped_storage(), get_device(self.device).get_poison(FLOAT32)
        if not storage.resizable() or storage.data_ptr() in self.allocations:
            return
        end = storage.nbytes()
        storage.resize_(end + len(poison))
        bands = DeviceBands(tensor.new_empty(0, dtype=torch.uint8).set_(storage), 0, end, poison)
        bands.fill()
        description = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        allocation = Allocation(storage, bands, description)
        self.allocations[storage.data_ptr()] = allocation

    def _forget_if_grown(self, tensor: torch.Tensor) -> None:
        """A tensor that is resized, as an `out` may be, may overwrite its band."""
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
        allocation = self.allocations.get(_get_address(tensor))
        if allocation and last * tensor.element_size() >= allocation.bands.end:
            del self.allocations[_get_address(tensor)]

    def find_overrun(self) -> str:
        allocation = next((each for each in self.allocations.values() if each.is_overrun), None)
        return allocation.description if allocation else ""


def _get_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
