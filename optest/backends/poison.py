"""Fills freshly allocated memory with NaN, so that an element which is never written shows."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

from optest.backends.common import override_setting

M_PERTURB = -6  # glibc then fills each block that it hands out with the complement of a byte
ALL_ONES = 0x100  # the byte 0, spelt so that it does not mean "off". All ones is NaN in any float.


@cache
def _get_perturbation_setter() -> Callable[[int], Any] | None:
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    return mallopt and partial(mallopt, M_PERTURB)


def poison_malloc() -> AbstractContextManager[Any]:
    """Poison what malloc gives, whichever library asks. Without glibc it does nothing."""
    if not (set_perturbation := _get_perturbation_setter()) or "MALLOC_PERTURB_" in os.environ:
        return nullcontext()
    return override_setting(set_perturbation, ALL_ONES, 0)
