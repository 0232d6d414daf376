"""Suppresses the warnings that optest provokes, and leaves the others to the user's filters.

`warnings.catch_warnings` is unsuitable: on exit it discards the filters that a framework adds as it
is imported. This module prepends one "ignore" filter instead, whose category matches conditionally.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

ALL_PACKAGES, NO_PACKAGE = "*", ""
LIBRARY_PACKAGES = frozenset({"optest", "paddle", "torch", "jax", "jaxlib", "numpy"})

# Global, not a ContextVar: a framework may run the user's code on a thread of its own.
_reported_package = ALL_PACKAGES


class _ConditionalCategory(type):
    def __subclasscheck__(cls, category: type) -> bool:
        if _reported_package in (ALL_PACKAGES, NO_PACKAGE):
            return _reported_package == NO_PACKAGE
        issuing_module: str = sys._getframe(1).f_globals.get("__name__") or ""
        return issuing_module.partition(".")[0] != _reported_package


class SuppressedWarning(Warning, metaclass=_ConditionalCategory):
    """Matches every warning that is not issued by code in the reported package."""


_FILTER = ("ignore", None, SuppressedWarning, None, 0)


def _get_filters() -> list[Any]:
    """Return the active filters. With -X context_aware_warnings they are not `warnings.filters`."""
    return cast("list[Any]", getattr(warnings, "_get_filters", lambda: warnings.filters)())


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Ignore all warnings, except within a nested `ReportedWarnings`."""
    # filterwarnings() would also reset the record of the warnings that were shown once already.
    _get_filters().insert(0, _FILTER)
    try:
        with ReportedWarnings(NO_PACKAGE):
            yield
    finally:
        with suppress(ValueError):  # the filters were reset or replaced in the meantime
            _get_filters().remove(_FILTER)


class ReportedWarnings:
    """Leaves the warnings that code in `package` issues to the user's filters."""

    def __init__(self, package: str) -> None:
        self.package = package

    def __enter__(self) -> None:
        global _reported_package
        self._outer_package, _reported_package = _reported_package, self.package

    def __exit__(self, *_: object) -> None:
        global _reported_package
        _reported_package = self._outer_package

    def call[T](self, function: Callable[[], T]) -> T:
        __tracebackhide__ = True
        with self:
            return function()


def get_user_package(function: object) -> str:
    """Return the top-level package of `function`, or NO_PACKAGE if it is in LIBRARY_PACKAGES."""
    function = getattr(function, "func", function)  # functools.partial
    package = str(getattr(function, "__module__", None) or "").partition(".")[0]
    return NO_PACKAGE if package in LIBRARY_PACKAGES else package
