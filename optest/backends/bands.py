"""Guard bands: poisoned memory on both sides of a tensor, which shows a read or a write past it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from optest.arrays.dtypes import Array, DType, is_inexact

BAND_BYTES_BEFORE, BAND_BYTES_AFTER = (
    256,
    4096,
)  # bytes; a block of 1,024 threads that overruns ends within the second
ALIGNMENT = 64  # as the frameworks' own allocators give
POISON_COUNT = 31  # different ones, so that copying one tensor's band into another's is seen
# By bytes: the bits of a signalling NaN, short of its payload. Arithmetic on it changes those bits,
# so even `x[n] *= 2` shows. The two kinds of half precision have different ones.
SIGNALLING_NAN_BITS = {8: 0x7FF << 52, 4: 0xFF << 23, "float16": 0x1F << 10, "bfloat16": 0xFF << 7}
_serials = itertools.count()


class Bands(Protocol):
    def find_overrun(self) -> str:
        """Return the side of the tensor, "before" or "after", that was written to, or ""."""


class AllocationGuard(Protocol):
    """Puts bands around the tensors that the user's code allocates."""

    def trace_allocations(self) -> AbstractContextManager[None]: ...

    def find_overrun(self) -> str:
        """Return the dtype and shape of a tensor whose band was written to, or ""."""


class HostBands(NamedTuple):
    """The memory around one tensor, and what it should hold."""

    before: Array
    after: Array
    poison: bytes

    def find_overrun(self) -> str:
        if self.after.tobytes() != self.poison:
            return "after"
        return "before" if self.before.tobytes() != self.poison[: len(self.before)] else ""


@lru_cache(256)
def make_poison(dtype: DType, serial: int) -> Array:
    """Return a band's bytes. Integers get a small number, as a wild one would crash as an index."""
    size = dtype.itemsize // (2 if dtype.kind == "c" else 1)
    nan = SIGNALLING_NAN_BITS.get(size) or SIGNALLING_NAN_BITS.get(dtype.name, 0)
    if is_inexact(dtype):
        bits = nan + 1 + serial if nan else 0x7F  # which is NaN in float8
    else:
        bits = 1 + serial % 3 * (dtype.kind != "b")
    return (
        np.full(BAND_BYTES_AFTER // size, bits, f"u{min(size, 8)}")
        .view(np.uint8)
        .repeat(max(size // 8, 1))
    )


def get_next_poison(dtype: DType) -> Array:
    return make_poison(dtype, next(_serials) % POISON_COUNT)


def copy_with_bands(array: Array) -> tuple[Array, Bands]:
    """Make an aligned, contiguous copy that has bands around it."""
    size, poison = array.nbytes, get_next_poison(array.dtype)
    memory = np.empty(BAND_BYTES_BEFORE + ALIGNMENT + size + BAND_BYTES_AFTER, np.uint8)
    start = BAND_BYTES_BEFORE + -memory.__array_interface__["data"][0] % ALIGNMENT
    before, after = (
        memory[start - BAND_BYTES_BEFORE : start],
        memory[start + size : start + size + BAND_BYTES_AFTER],
    )
    before[:], after[:] = poison[:BAND_BYTES_BEFORE], poison
    copy: Array = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    return copy, HostBands(before, after, poison.tobytes())


def find_band_overruns(bands: Mapping[str, Bands]) -> dict[str, str]:
    return {name: side for name, each in bands.items() if (side := each.find_overrun())}
