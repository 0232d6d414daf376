"""Finds the operators of `torch.library` that a function calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from optest.case import tree

REGISTERED = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)  # by torch, or by anyone else
OWN_NAMESPACES = ("aten", "prim", "prims", "profiler")
Hook = Callable[[Any, Sequence[Any], Sequence[Any]], None]  # an operator, its inputs, outputs


class CustomCall(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class CustomCalls(TorchFunctionMode):
    """Keeps the first call of each such operator, and calls `hook` for every call."""

    def __init__(self, hook: Hook | None = None) -> None:
        super().__init__()
        self.hook = hook
        self.calls: dict[str, CustomCall] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(func, REGISTERED) and str(func).partition(".")[0] not in OWN_NAMESPACES:
            self.calls.setdefault(str(func), CustomCall(func, tuple(args), kwargs or {}))
            if self.hook:
                self.hook(func, list_tensors([args, kwargs]), list_tensors(result))
        return result


def list_tensors(values: Any) -> list[torch.Tensor]:
    return [value for _, value in tree.iterate_leaves(values) if torch.is_tensor(value)]
