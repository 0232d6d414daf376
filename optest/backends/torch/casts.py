"""Replaces casts to a float dtype by casts to a wider one, so that a run stays in float64."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from optest.backends.casts import CastTrace, get_replacements
from optest.backends.torch import compilation
from optest.backends.torch.custom import OWN_NAMESPACES, list_tensors
from optest.case.case import CastOverride

ATEN: Any = torch.ops.aten
# Without a `dtype` they allocate in the default one, to which each write is a cast.
ALLOCATIONS = (ATEN.empty, ATEN.empty_strided, ATEN.zeros, ATEN.ones)
RAW_MEMORY_METHODS = ("data_ptr", "const_data_ptr", "numpy", "untyped_storage", "__dlpack__")
# These draw other numbers from the same seed in another dtype.
SAMPLERS = re.compile(r"rand|normal$|normal_|uniform|exponential|cauchy|geometric|gamma$")


class CastMode(TorchDispatchMode):
    """Records the casts that `override` replaces. It replaces them if `trace.is_applied`."""

    def __init__(self, override: CastOverride, trace: CastTrace) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace, self.replacements = trace, _get_replacements(override)
        self.wide_dtypes = set(self.replacements.values())

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first call imports the compiler, which takes seconds

    @contextmanager
    def activate(self) -> Iterator[None]:
        # Unlike a function mode, this guard is also active in the backward.
        guard = self.trace.guard_methods(torch.Tensor, RAW_MEMORY_METHODS, self._is_wide)
        with guard, compilation.force_eager(), self:
            yield

    def _is_wide(self, tensor: torch.Tensor) -> bool:
        return tensor.dtype in self.wide_dtypes

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace not in OWN_NAMESPACES or func is ATEN.view.dtype:
            self._reject_wide_tensors(func, list_tensors([args, kwargs]))
        elif _is_sampler(func):
            if kwargs.get("dtype") is None:
                self._reject_wide_tensors(func, list_tensors(args))
        else:
            return self._call_upcast(func, args, kwargs)
        return func(*args, **kwargs)

    def _reject_wide_tensors(self, reader: object, tensors: Sequence[torch.Tensor]) -> None:
        if any(map(self._is_wide, tensors)):
            self.trace.reject_reader(reader)

    def _call_upcast(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call `func` with a wider `dtype`, or with wider operands if theirs are mixed."""
        dtype = kwargs.get("dtype")
        if dtype is None and func.overloadpacket in ALLOCATIONS:
            dtype = torch.get_default_dtype()
        if dtype in self.replacements:
            self.trace.has_cast = True
            if self.trace.is_applied:
                kwargs = kwargs | {"dtype": self.replacements[dtype]}
        elif self._has_mixed_operands(args) and not func.is_view:
            if _promotes_operands(func, args, self.wide_dtypes):
                with suppress(RuntimeError):
                    return func(*args, **kwargs)
            self.trace.has_cast = True
            if self.trace.is_applied:
                args = self._upcast_operands(func, args)
        return func(*args, **kwargs)

    def _has_mixed_operands(self, args: Sequence[Any]) -> bool:
        dtypes = {tensor.dtype for tensor in _iterate_operands(args)}
        return not (dtypes.isdisjoint(self.replacements) or dtypes.isdisjoint(self.wide_dtypes))

    def _upcast_operands(self, func: Any, args: Sequence[Any]) -> list[Any]:
        """Upcast all but those that `func` writes to or returns a view of."""

        def upcast_tensor(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self.replacements.get(tensor.dtype, tensor.dtype))

        return [
            value if parameter.alias_info else tree_map_only(torch.Tensor, upcast_tensor, value)
            for value, parameter in zip(args, func._schema.arguments, strict=False)
        ]


@cache
def _get_replacements(override: CastOverride) -> dict[torch.dtype, torch.dtype]:
    names = get_replacements(override).items()
    return {getattr(torch, name): getattr(torch, replacement) for name, replacement in names}


@cache
def _is_sampler(func: Any) -> bool:
    is_seeded = torch.Tag.nondeterministic_seeded in func.tags
    return is_seeded and bool(SAMPLERS.search(func.overloadpacket.__name__))


def _iterate_operands(args: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in args:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _iterate_operands(value)


def _promotes_operands(func: Any, args: Sequence[Any], wide_dtypes: set[torch.dtype]) -> bool:
    """Return whether type promotion applies, in which a 0-d tensor would not count."""
    is_pointwise = torch.Tag.pointwise in func.tags
    return is_pointwise and any(x.ndim and x.dtype in wide_dtypes for x in _iterate_operands(args))
