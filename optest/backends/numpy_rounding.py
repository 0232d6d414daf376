"""Simulates rounding in NumPy's functions, through a subclass of the arrays that they are given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from optest.backends.rounding import KINDS, Kind, Lineage, Simulator


class NumpySimulator(Simulator):
    xp = np

    def track(self, tensor: Any) -> Any:
        if type(tensor) is not np.ndarray:
            return tensor
        return self._wrap(tensor, Lineage(is_dependent=_is_float(tensor)))

    def run[T](self, call: Callable[[], T]) -> T:
        self.trace.has_derivative_rule = True
        with np.errstate(all="ignore"):
            return call()

    def _wrap(self, array: Any, lineage: Lineage) -> SimulatedArray:
        wrapped = np.asarray(array).view(SimulatedArray)
        wrapped.simulator, wrapped.lineage = self, lineage
        return wrapped

    def apply(self, function: Callable[..., Any], kind: Kind, args: Any, kwargs: Any) -> Any:
        operands: list[Any] = []
        lineages: list[Lineage] = []

        def unwrap(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(unwrap, value))
            if isinstance(value, SimulatedArray):
                lineages.append(value.lineage)
                value.lineage = value.lineage._replace(addition_count=0)
                value = value.view(np.ndarray)
            operands.extend([value] if isinstance(value, np.ndarray) and _is_float(value) else [])
            return value

        returned = function(*unwrap(args), **{key: unwrap(each) for key, each in kwargs.items()})
        lineage = self.derive_lineage(kind, lineages)

        def wrap(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(wrap, value))
            if type(value) is not np.ndarray and not isinstance(value, np.inexact):
                return value
            value = np.asarray(value)
            if not _is_float(value):
                return self._wrap(value, Lineage())
            self.round_result(
                kind if value.flags.writeable else Kind.EXACT, value, lineage, operands
            )
            return self._wrap(value, lineage)

        return wrap(returned)


class SimulatedArray(np.ndarray[Any, np.dtype[Any]]):
    simulator: NumpySimulator
    lineage = Lineage()

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, SimulatedArray):
            self.simulator, self.lineage = source.simulator, source.lineage

    def __array_ufunc__(self, ufunc: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = KINDS.get(ufunc.__name__, Kind.OPAQUE if ufunc.signature else Kind.FUNCTION)
        if method in ("reduce", "accumulate", "reduceat") and kind is not Kind.EXACT:
            kind = Kind.SUM
        return self.simulator.apply(getattr(ufunc, method), kind, args, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.simulator.apply(func, KINDS.get(func.__name__, Kind.OPAQUE), args, kwargs)


def _is_float(array: Any) -> bool:
    return bool(array.dtype.kind in "fc" and array.itemsize >= 4)
