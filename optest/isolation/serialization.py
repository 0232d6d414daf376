"""Pickles a job for a worker, with the user's functions and all that they close over."""

from __future__ import annotations

import ctypes
import inspect
import io
import sys
import threading
import unittest
import weakref
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from optest import backends
from optest.case.case import ModuleState
from optest.errors import get_first_line
from optest.isolation.crash import UnusableCause, WorkerUnusable

LOCK, REENTRANT_LOCK = type(threading.Lock()), type(threading.RLock())
FOREIGN: Any = vars(ctypes)["_CFuncPtr"]  # the type of a function in a C library
# The standard library's pools, each with where it keeps its size.
POOLS = dict.fromkeys(("ThreadPoolExecutor", "ProcessPoolExecutor"), "_max_workers")
POOLS |= dict.fromkeys(("ThreadPool", "Pool"), "_processes")
RUNNER_STATE = vars(unittest.TestCase()).keys() - {"_testMethodName"}


def serialize(value: Any, modules: list[ModuleType], is_for_fork: bool) -> bytes:
    """Pickle `value`, or raise `WorkerUnusable`. The worker imports the user's `modules`."""
    stream = io.BytesIO()
    try:
        _Pickler(stream, modules, is_for_fork).dump(value)
    except Exception as error:  # from the user's objects
        raise WorkerUnusable(UnusableCause.NOT_PICKLABLE, get_first_line(error)) from None
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, modules: list[ModuleType], is_for_fork: bool) -> None:
        super().__init__(stream)
        self.modules, self.is_for_fork = modules, is_for_fork
        self._namespaces: dict[int, dict[str, Any]] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            return _reduce_ctypes_type(value) or super().reducer_override(value)
        if type(value) is ModuleState:
            return _reduce_module_state(value)
        if _is_imported(value):  # cloudpickle knows no subclass, such as that of `torch.backends`
            return import_module, (value.__name__,)
        if type(value).__module__.startswith(("optest.", "numpy")):
            return NotImplemented
        is_function = inspect.isfunction(value)
        if not is_function and (by_name := self._reduce_by_name(value)):
            return by_name
        for backend in backends.list_imported_backends():
            if reduced := backend.reduce_for_pickle(value):
                return reduced
        if not is_function:
            return _reduce_resource(value)
        is_unnamed = "<" in value.__qualname__ or value.__module__ == "__main__"
        function = (
            self._replace_modules_by_names(value) if self.is_for_fork and is_unnamed else value
        )
        return super().reducer_override(function)

    def _replace_modules_by_names(self, function: Any) -> Any:
        """Copy `function`, with names in place of the modules in its globals.

        cloudpickle searches all of `sys.modules` for their submodules, which takes as long as a
        small check. A fork has them already.
        """
        key = id(function.__globals__)
        if key not in self._namespaces:
            self._namespaces[key] = {
                name: _ModuleName(value.__name__) if _is_imported(value) else value
                for name, value in function.__globals__.items()
            }
        copy = FunctionType(
            function.__code__, self._namespaces[key], None, function.__defaults__,
            function.__closure__,
        )  # fmt: skip
        copy.__qualname__, copy.__name__ = function.__qualname__, function.__name__
        copy.__kwdefaults__ = function.__kwdefaults__
        vars(copy).update(vars(function))
        return copy

    def _reduce_by_name(self, value: Any) -> tuple[Any, ...] | None:
        """Refer by name to a global such as a compiled kernel, which an import builds again."""
        if not callable(value) or backends.find_owner(value) or isinstance(value, FOREIGN):
            return None
        for module in self.modules:
            for name, each in vars(module).items():
                if each is value:
                    return _load_global, (module.__name__, name)
        return None


class _ModuleName(str):
    """Is unpickled as the module of this name."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return import_module, (str(self),)


class _AttributeDict:
    """Is unpickled as `vars(owner)`, whose identity pickle does not keep."""

    def __init__(self, owner: object) -> None:
        self.owner = owner

    def __reduce__(self) -> tuple[Any, ...]:
        return vars, (self.owner,)


def _reduce_module_state(state: ModuleState) -> tuple[Any, ...]:
    proxies = {id(vars(owner)): _AttributeDict(owner) for owner in state.owners}
    slots = [s._replace(store=proxies.get(id(s.store), s.store)) for s in state.parameter_slots]
    containers = [(proxies.get(id(each), each), contents) for each, contents in state.containers]
    return ModuleState, (tuple(slots), tuple(containers), state.owners)


def _is_imported(value: Any) -> bool:
    return issubclass(type(value), ModuleType) and sys.modules.get(value.__name__) is value


def _reduce_resource(value: Any) -> Any:
    """Reduce a lock, weak reference, pool or C library, which pickle refuses, to a new one."""
    if type(value) in (LOCK, REENTRANT_LOCK):
        return _make_lock, (type(value) is REENTRANT_LOCK,)
    if type(value) is weakref.ref and (target := value()) is not None:
        return weakref.ref, (target,)
    if type(value).__name__ in POOLS:
        return type(value), (getattr(value, POOLS[type(value).__name__]),)
    if isinstance(value, ctypes.CDLL):
        functions = {n: f for n, f in vars(value).items() if isinstance(f, value._FuncPtr)}
        return _load_library, (type(value), value._name, functions)
    if isinstance(value, FOREIGN) and isinstance(library := _get_library(value), ctypes.CDLL):
        return _load_foreign_function, (
            type(library),
            library._name,
            value.__name__,
            value.argtypes,
            value.restype,
        )
    if isinstance(value, unittest.TestCase):
        own = {name: each for name, each in vars(value).items() if name not in RUNNER_STATE}
        return object.__new__, (type(value),), own
    return NotImplemented


def _reduce_ctypes_type(kind: Any) -> tuple[Any, ...] | None:
    """Reduce the argument types that ctypes builds on demand."""
    if issubclass(kind, ctypes._Pointer):
        return ctypes.POINTER, (kind._type_,)
    if issubclass(kind, ctypes.c_void_p) and hasattr(kind, "_ndim_"):
        return np.ctypeslib.ndpointer, (kind._dtype_, kind._ndim_, kind._shape_, kind._flags_)
    return None


def _get_library(function: Any) -> Any:
    return next(iter((function._objects or {}).values()), None)


def _load_global(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def _make_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def _load_library(kind: type, path: str, functions: dict[str, Any]) -> Any:
    library = kind(path)
    vars(library).update(functions)
    return library


def _load_foreign_function(kind: type, path: str, name: str, argtypes: Any, restype: Any) -> Any:
    function = kind(path)[name]
    function.argtypes, function.restype = argtypes, restype
    return function
