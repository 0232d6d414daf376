"""Back ends by name. A framework is imported only when its back end is first asked for."""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module
from weakref import WeakKeyDictionary

from optest.backends.protocol import Backend
from optest.backends.warning_filter import suppress_warnings
from optest.errors import DeclarationError, make_unknown_name_error

ENTRY_POINT_GROUP = "optest.backends"
INSTALL_HINTS = {
    "paddle": "pip install paddlepaddle or, for CUDA, paddlepaddle-gpu (on Python 3.13 at most)",
    "torch": "pip install torch",
    "jax": "pip install jax",
    "numpy": "",
}
_loaded: dict[str, Backend] = {}
_owners: WeakKeyDictionary[type, str] = WeakKeyDictionary()


def load(name: str) -> Backend:
    if name not in _loaded:
        with suppress_warnings():
            _loaded[name] = (
                _load_built_in(name) if name in INSTALL_HINTS else _load_third_party(name)
            )
    return _loaded[name]


def list_backend_names() -> list[str]:
    return [*INSTALL_HINTS, *_get_entry_points()]


def list_imported_backends() -> list[Backend]:
    """List the back ends whose frameworks the process has already imported."""
    for name in INSTALL_HINTS:
        if sys.modules.get(name):
            load(name)
    return list(_loaded.values())


def find_owner(value: object) -> Backend | None:
    """Find the back end that `value` is a tensor or a module of."""
    kind = type(value)
    if kind not in _owners:
        owners = (
            b for b in list_imported_backends() if isinstance(value, (b.tensor_type, b.module_type))
        )
        _owners[kind] = getattr(next(owners, None), "name", "")
    return _loaded.get(_owners[kind])


def find_framework(function: object) -> str | None:
    """Name the back end that `function` is a module of, or is part of the library of."""
    if owner := find_owner(function):
        return owner.name
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return package if package in INSTALL_HINTS else None


def _load_built_in(name: str) -> Backend:
    try:
        backend: Backend = import_module(f"optest.backends.{name}").BACKEND
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise DeclarationError(f"{name} is not installed: {INSTALL_HINTS[name]}") from None
    return backend


def _load_third_party(name: str) -> Backend:
    if name not in _get_entry_points():
        raise make_unknown_name_error("backend", name, list_backend_names())
    module, _, attribute = _get_entry_points()[name].partition(":")
    backend: Backend = getattr(import_module(module), attribute)()
    return backend


@cache
def _get_entry_points() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}
