"""Traces a function's copies between places, which its outputs may not show."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from paddle.base import core

from optest.backends.common import override_setting
from optest.backends.paddle.places import place_of
from optest.errors import Fallback, Misplaced

TENSOR = core.eager.Tensor
COPYING_METHODS = ("to", "cpu", "cuda", "_copy_to")


class Copy(NamedTuple):
    source: str
    result: Any


@contextmanager
def trace_copies() -> Iterator[list[Copy]]:
    copies: list[Copy] = []
    with ExitStack() as stack:
        for name in COPYING_METHODS:
            method = getattr(TENSOR, name)
            set_method = partial(setattr, TENSOR, name)
            stack.enter_context(
                override_setting(set_method, _wrap_copy_method(method, copies), method)
            )
        yield copies


def _wrap_copy_method(method: Callable[..., Any], copies: list[Copy]) -> Callable[..., Any]:
    def copy_and_record(tensor: Any, *args: Any, **keywords: Any) -> Any:
        source = place_of(tensor)
        result = method(tensor, *args, **keywords)
        if result.is_floating_point() and place_of(result) != source:
            copies.append(Copy(source, result))
        return result

    return copy_and_record


def require_work_on_place(place: str, copies: list[Copy], outputs: Iterable[Any]) -> None:
    returned = set(map(id, outputs))
    for source, result in copies:
        is_fetched = id(result) in returned and source != place
        if place == "cpu" and (is_fetched or source == "cpu"):
            raise Misplaced(f"it did its work on {source if is_fetched else place_of(result)}")
        if is_fetched and any(copy.source == place for copy in copies):
            raise Fallback(f"it copied its inputs to {source}, and the results back")
