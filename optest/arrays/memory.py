"""Keeping the cycle collector and the allocator out of the way."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

LARGEST_REUSED_BYTES = 31 << 20  # glibc's ceiling is 32 MiB


@contextmanager
def pause_garbage_collector() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@cache
def reuse_freed_arrays() -> None:
    """Make glibc keep freed arrays for reuse, from the first check on.

    glibc gives freed memory back to the system, up to a point set by the largest block freed.
    Faulting it in again is half of a large check, and would make a timing depend on the tests
    before it. This block is never touched, so it costs nothing.
    """
    np.empty(LARGEST_REUSED_BYTES, np.uint8)
