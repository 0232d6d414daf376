"""Puts guard bands around the arrays that a NumPy kernel allocates, such as its own output."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from optest.backends.bands import Bands, copy_with_bands

CONSTRUCTORS = (
    "empty",
    "empty_like",
    "zeros",
    "zeros_like",
    "ones",
    "ones_like",
    "full",
    "full_like",
)


class BandedAllocations:
    def __init__(self) -> None:
        self._allocations: list[tuple[str, Bands]] = []
        self._is_allocating = False  # the constructors call one another

    @contextmanager
    def trace_allocations(self) -> Iterator[None]:
        originals = {name: getattr(np, name) for name in CONSTRUCTORS}
        vars(np).update({name: partial(self._allocate, f) for name, f in originals.items()})
        try:
            yield
        finally:
            vars(np).update(originals)

    def _allocate(self, constructor: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        if self._is_allocating:
            return constructor(*args, **keywords)
        self._is_allocating = True
        try:
            array = constructor(*args, **keywords)
            is_plain = type(array) is np.ndarray and array.dtype.kind in "biufc"
            if is_plain and array.flags.c_contiguous:
                array, bands = copy_with_bands(array)
                self._allocations.append((f"{array.dtype}{list(array.shape)}", bands))
            return array
        finally:
            self._is_allocating = False

    def find_overrun(self) -> str:
        return next((name for name, bands in self._allocations if bands.find_overrun()), "")
