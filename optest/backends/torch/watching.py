"""Follows values through a function's torch calls, to see where its work is done."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from optest.backends.torch import devices
from optest.backends.torch.custom import list_tensors
from optest.errors import Fallback, Misplaced

# The calls that only move, convert or allocate values.
NO_ARITHMETIC = {
    *("to", "cpu", "cuda", "type", "type_as", "float", "double", "half", "bfloat16"),
    *("clone", "detach", "contiguous", "reshape", "flatten", "copy_", "__get__"),
    *("tensor", "as_tensor", "new_tensor", "empty", "empty_like", "new_empty", "zeros_like"),
}
Form = tuple[int, bool]  # a tensor's size, and whether it holds floats


class PlaceWatcher(TorchFunctionMode):
    def __init__(self, place: str) -> None:
        super().__init__()
        self.place = place
        self.others: set[str] = set()  # the other places on which a float has turned up
        self.has_computed = False  # on the place itself
        self.has_left = False  # whether floats have gone from the place, even into NumPy or a list
        self.remote_tensors: dict[
            int, tuple[Any, bool]
        ] = {}  # what came of them, and if by arithmetic
        self.arrivals: set[Form] = set()  # of what has come to the place since
        self.returns: set[Form] = (
            set()
        )  # those of them that are known to be computed on another place

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        sources = _list_real_tensors([args, kwargs])
        takes_floats = any(self._is_on_place(x) and _is_float(x) and x.numel() > 1 for x in sources)
        origins = [self.remote_tensors[id(x)][1] for x in sources if id(x) in self.remote_tensors]
        is_copy = getattr(func, "__name__", "") in NO_ARITHMETIC
        self.has_left |= takes_floats and isinstance(result, (np.ndarray, list))
        for tensor in _list_real_tensors(result):
            computes = not is_copy and not tensor._is_view()
            if self._is_on_place(tensor):
                self._record_local_result(tensor, computes, any(origins), is_copy)
            else:
                self.others |= {devices.get_place(tensor.device)} if _is_float(tensor) else set()
                self.has_left |= takes_floats
                if (takes_floats and _is_float(tensor)) or origins:
                    self.remote_tensors[id(tensor)] = (
                        tensor,
                        any(origins) or (computes and bool(origins)),
                    )
        return result

    def _is_on_place(self, tensor: torch.Tensor) -> bool:
        return devices.get_place(tensor.device) == self.place

    def _record_local_result(
        self, tensor: torch.Tensor, computes: bool, is_from_remote: bool, is_copy: bool
    ) -> None:
        self.has_computed |= computes
        if is_copy and self.has_left:
            self.arrivals.add(_get_form(tensor))
        if is_from_remote and tensor.numel() > 1:
            self.returns.add(_get_form(tensor))

    def require_work_on_place(self, outputs: Sequence[torch.Tensor]) -> None:
        if self.place == "cpu" and self.others:
            raise Misplaced(f"it did its work on {min(self.others)}")
        forms = {_get_form(y) for y in outputs}
        stayed = any(self.remote_tensors.get(id(y), (y, False))[1] for y in outputs)
        if forms & self.returns or (not self.has_computed and (stayed or forms & self.arrivals)):
            raise Fallback("it copied its inputs to the CPU, and did its work there")


def _list_real_tensors(values: Any) -> list[torch.Tensor]:
    return [tensor for tensor in list_tensors(values) if not tensor.is_meta]


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _get_form(tensor: torch.Tensor) -> Form:
    return tensor.numel(), _is_float(tensor)
