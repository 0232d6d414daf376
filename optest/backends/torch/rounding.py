"""Simulates rounding in torch's operators, forward and backward."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from optest.arrays.dtypes import Array
from optest.backends.rounding import (
    KINDS,
    NOISE_PERIOD,
    Kind,
    Lineage,
    Simulator,
    draw_noise_pool,
)
from optest.backends.torch import compilation
from optest.backends.torch.custom import list_tensors
from optest.comparison import Rounding, Trace

SIMULATED_DTYPES = (torch.float64, torch.complex128, torch.float32)
_get_storage = torch._C.TensorBase.untyped_storage  # which a cast override does not guard


class TorchSimulator(Simulator):
    xp = torch

    def __init__(self, rounding: Rounding, trace: Trace) -> None:
        super().__init__(rounding, trace)
        self.lineages: Any = WeakIdKeyDictionary()  # by storage, which views share

    def track(self, tensor: Any) -> Any:
        if _is_float(tensor):
            self.lineages[_get_storage(tensor)] = Lineage(is_dependent=True)
        return tensor

    def run[T](self, call: Callable[[], T]) -> T:
        with compilation.force_eager(), sdpa_kernel(SDPBackend.MATH), _Interceptor(self):
            return call()

    def get_noise_pool(self, like: Any) -> Any:
        return _upload_noise_pool(like.device)

    def gather(self, tensor: Any, indices: Array) -> Array:
        return np.array(tensor.take(torch.tensor(indices, device=tensor.device)).tolist())

    def add_noise(self, result: Any, noise: Any, relative: float, absolute: float) -> Any:
        """Update a large dense tensor as rows of one period, which needs no copy of the noise."""
        if result.numel() <= NOISE_PERIOD:
            return super().add_noise(result, noise, relative, absolute)
        ordered = result.permute(*np.argsort(result.stride())[::-1].tolist())
        if not ordered.is_contiguous():
            return super().add_noise(result, noise, relative, absolute)
        vector, tail_length = ordered.view(-1), result.numel() % NOISE_PERIOD
        rows, tail = vector.split([len(vector) - tail_length, tail_length])
        super().add_noise(rows.view(-1, NOISE_PERIOD), noise, relative, absolute)
        super().add_noise(tail, noise[:tail_length], relative, absolute)
        return result

    def repeat_noise(self, noise: Any, like: Any) -> Any:
        return noise if like.shape[-1:] == noise.shape else super().repeat_noise(noise, like)

    def apply(self, operator: Any, kind: Kind, args: Any, kwargs: Any) -> Any:
        operands = [each for each in list_tensors([args, kwargs]) if _is_float(each)]
        storages = [_get_storage(each) for each in operands]
        lineages = [self.lineages.get(storage, Lineage()) for storage in storages]
        for storage, lineage in zip(storages, lineages, strict=True):
            if lineage.addition_count:
                self.lineages[storage] = lineage._replace(addition_count=0)
        lineage, returned = self.derive_lineage(kind, lineages), operator(*args, **kwargs)
        operands = [each for each in operands if each.dtype in SIMULATED_DTYPES]
        for result in filter(_is_float, list_tensors(returned)):
            self.lineages[_get_storage(result)] = lineage
            is_writable = result.dtype in SIMULATED_DTYPES and 0 not in result.stride()
            with torch._C._DisableTorchDispatch():  # hidden from other modes
                self.round_result(kind if is_writable else Kind.EXACT, result, lineage, operands)
        return returned


class _Interceptor(TorchDispatchMode):
    def __init__(self, simulator: TorchSimulator) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.simulator = simulator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first call imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, decomposition = _classify_operator(func)
        if kind is None:
            return func(*args, **(kwargs or {}))
        if isinstance(torch._C._current_autograd_node(), torch.autograd.function.BackwardCFunction):
            self.simulator.trace.has_derivative_rule = True
        if decomposition:
            with self, suppress(RuntimeError, AssertionError, TypeError):  # it is opaque instead
                if (result := decomposition(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        return self.simulator.apply(func, kind, args, kwargs or {})


@cache
def _classify_operator(operator: Any) -> tuple[Kind | None, Callable[..., Any] | None]:
    """Return the kind, or None for a view, and a decomposition into simpler operators.

    A fused operator is decomposed, so that the cancellation inside it is simulated too.
    """
    from torch._decomp import decomposition_table

    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return None, None
    name = operator.overloadpacket.__name__.removesuffix("_")
    if name in KINDS:
        return KINDS[name], None
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return Kind.EXACT, None
    kind = Kind.FUNCTION if torch.Tag.pointwise in operator.tags else Kind.OPAQUE
    is_primitive = hasattr(torch.ops.prims, name) or operator._schema.is_mutable
    return kind, None if is_primitive else decomposition_table.get(operator)


def _is_float(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    is_inexact = is_dense and (tensor.is_floating_point() or tensor.is_complex())
    return is_inexact and not tensor._is_zerotensor()  # forward mode's zeros have no memory


@cache
def _upload_noise_pool(device: torch.device) -> torch.Tensor:
    return torch.from_numpy(draw_noise_pool()).to(device)
