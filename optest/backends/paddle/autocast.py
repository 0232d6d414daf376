"""Detects the `auto_cast` regions that a function runs in, or disables them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle
from paddle.base import core

from optest.arrays.dtypes import Precision, as_dtype, get_precision
from optest.backends.common import override_attribute

DISABLED = core.AmpLevel.O0
# A region sets `_amp_level` and then `_amp_dtype`: on the tracer, or in a program on `AmpAttrs`.
OWNERS = [paddle.base.dygraph.tracer.Tracer, *filter(None, [getattr(core, "AmpAttrs", None)])]


@contextmanager
def hook_autocast(tracer: Any, report: Callable[[Precision], None] | None) -> Iterator[None]:
    """Pass the precision of each region to `report`, or else disable it, the open one included."""

    def handle_region(settings: Any) -> None:
        if settings._amp_level == DISABLED:
            return
        if report:
            report(get_precision(as_dtype(settings._amp_dtype)))
        else:
            settings._amp_level = DISABLED

    def hook_property(original: Any) -> property:
        def set_dtype(settings: Any, dtype: str) -> None:
            original.__set__(settings, dtype)
            handle_region(settings)

        return property(original.__get__, set_dtype)

    with ExitStack() as stack:
        stack.callback(setattr, tracer, "_amp_level", tracer._amp_level)
        for owner in OWNERS:
            hook = hook_property(owner._amp_dtype)
            stack.enter_context(override_attribute(owner, "_amp_dtype", hook))
        handle_region(tracer)
        yield


def get_settings(tracer: Any) -> tuple[Any, ...]:
    """Return those of the open region, for a worker to take over."""
    return int(tracer._amp_level), tracer._amp_dtype, *tracer._get_amp_op_list()


def apply_settings(tracer: Any, settings: tuple[Any, ...]) -> None:
    level, dtype, white_list, black_list = settings
    tracer._amp_level, tracer._amp_dtype = core.AmpLevel(level), dtype
    tracer._set_amp_op_list(white_list, black_list)
