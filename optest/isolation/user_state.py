"""Finds the state of the test's process that an operator may read, and gives it to a worker."""

from __future__ import annotations

import enum
import functools
import os
import pickle
import sys
import sysconfig
import unittest
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from types import CodeType, FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from optest import backends
from optest.case.case import Callee, Case
from optest.isolation.crash import UnusableCause, WorkerUnusable

PLAIN_TYPES = {type(None), bool, int, float, str}
MAX_PLAIN_ITEMS = 64  # a table of settings is sent; a larger one is data, which an import rebuilds
OWN_PACKAGES = ("optest", "functools", "contextlib")  # whose frames lie between a test and a check

type NamespacePath = tuple[str, ...]  # a module's name, and that of a class or an object in it
type Variables = Mapping[NamespacePath, Mapping[str, Any]]


class ProcessState(NamedTuple):
    """What a worker needs before it can unpickle a job."""

    environment: Mapping[str, str]
    directory: str
    import_path: Sequence[str]
    functions: Mapping[NamespacePath, Mapping[str, object]] = {}  # what identifies each, by name
    setup_steps: bytes = b""

    def apply(self) -> None:
        """Raise `WorkerUnusable` if a function has been replaced in only one of the processes."""
        if (current := dict(os.environ)) != self.environment:
            for name in current.keys() - self.environment.keys():
                del os.environ[name]
            os.environ.update(self.environment)
        os.chdir(self.directory)
        sys.path[:] = self.import_path
        for path, expected in self.functions.items():
            actual = _identify_functions(_find_owner(path))
            for name in expected.keys() & actual.keys():
                if actual[name] != expected[name]:
                    raise WorkerUnusable(UnusableCause.PATCHED_FUNCTION, ".".join([*path, name]))
        for step in (
            pickle.loads(self.setup_steps) if self.setup_steps else ()
        ):  # sent by the parent
            step()

    def apply_variables(self, variables: Variables) -> None:
        for path, values in variables.items():
            owner = _find_owner(path)
            for name, value in values.items() if owner is not None else ():
                with suppress(AttributeError, TypeError):  # it is read-only, so it has not changed
                    setattr(owner, name, value)


def capture_process_state(
    case: Case, modules: Sequence[ModuleType]
) -> tuple[ProcessState, Variables]:
    owners = dict(pair for module in modules for pair in _list_namespaces(module))
    used_names = _find_used_names(case, modules)
    variables = {
        path: {
            name: value
            for name, value in vars(owner).items()
            if not name.startswith("__")
            if _is_plain(value) or (name in used_names and _holds_tensors(value))
        }
        for path, owner in owners.items()
    }
    environment = dict(os.environ)
    environment.pop("OPTEST_RESULTS", None)  # importing a test's module might run a check
    functions = {path: _identify_functions(owner) for path, owner in owners.items()}
    return ProcessState(environment, os.getcwd(), list(sys.path), functions), variables


def _list_namespaces(module: ModuleType) -> Iterator[tuple[NamespacePath, object]]:
    """Yield a module, and the classes and configuration objects that it defines."""
    yield (module.__name__,), module
    for name, value in list(vars(module).items()):
        kind = value if isinstance(value, type) else type(value)
        is_own = kind.__module__ == module.__name__ or type(value) is SimpleNamespace
        if is_own and hasattr(value, "__dict__") and not _holds_tensors(value):
            if not issubclass(kind, (unittest.TestCase, enum.Enum)):
                yield (module.__name__, name), value


def _find_owner(path: NamespacePath) -> object:
    module = import_module(path[0])
    return vars(module).get(path[1]) if path[1:] else module


def _identify_functions(owner: object) -> dict[str, object]:
    identities: dict[str, object] = {}
    for name, value in getattr(owner, "__dict__", {}).items():
        function = value.__func__ if isinstance(value, (staticmethod, classmethod)) else value
        if type(function) is FunctionType:
            identities[name] = function.__code__.co_qualname, function.__code__.co_firstlineno
        elif callable(function):
            identities[name] = type(function).__name__
    return identities


def _holds_tensors(value: object) -> bool:
    return type(value) is np.ndarray or backends.find_owner(value) is not None


def _find_used_names(case: Case, modules: Sequence[ModuleType]) -> set[str]:
    """Return the global and attribute names in the code that the case's functions can reach."""
    names: set[str] = set()
    pending: list[Any] = [_unwrap_callee(callee) for callee in _list_callees(case)]
    seen: set[int] = set()
    for value in pending:  # it grows
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, CodeType):
            new_names = set(value.co_names) - names
            names |= new_names
            pending += [each for each in value.co_consts if isinstance(each, CodeType)]
            pending += [vars(m)[n] for m in modules for n in new_names & vars(m).keys()]
        elif isinstance(value, (staticmethod, classmethod)):
            pending.append(value.__func__)
        elif type(value) is FunctionType:
            pending += [value.__code__, *_iterate_closure(value)]
        elif _is_user_module(
            (kind := value if isinstance(value, type) else type(value)).__module__
        ):
            pending += [] if issubclass(kind, unittest.TestCase) else vars(kind).values()
    return names


def find_user_modules(case: Case) -> list[ModuleType]:
    """List those that define the case's functions or called the check, and any they name."""
    callees = _list_callees(case)
    defining = [str(getattr(_unwrap_callee(callee), "__module__", "")) for callee in callees]
    calling = filter(_is_user_module, _iterate_calling_modules())
    roots = dict.fromkeys([*filter(_is_importable, defining), *calling])
    values = [value for root in roots for value in vars(sys.modules[root]).values()]
    values += [value for callee in callees for value in _iterate_closure(callee.function)]
    named = filter(_is_user_module, _iterate_module_names(values))
    return [sys.modules[name] for name in {**roots, **dict.fromkeys(named)} if _is_importable(name)]


def is_user_main_module() -> bool:
    """Return whether the main module is a script or an interactive session, not a test runner."""
    return not hasattr(sys.modules["__main__"], "__file__") or _is_user_module("__main__")


def _list_callees(case: Case) -> list[Callee]:
    return list(filter(None, (case.callee, case.reference, case.backward)))


def _unwrap_callee(callee: Callee) -> object:
    function = callee.function
    while isinstance(function, functools.partial):
        function = function.func
    function = backends.load(callee.backend).unwrap_function(function)
    return function if (owner := getattr(function, "__self__", None)) is None else owner


def _iterate_calling_modules() -> Iterator[str]:
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in OWN_PACKAGES:
        frame = frame.f_back
    if frame:
        yield str(frame.f_globals.get("__name__"))


def _iterate_closure(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # a variable that has no value yet
            yield cell.cell_contents


def _iterate_module_names(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if type(value) is ModuleType:
            yield value.__name__
        elif type(value) is FunctionType:
            yield str(value.__module__)


def _is_importable(name: str) -> bool:
    is_own = name == "__main__" or name.partition(".")[0] in ("optest", *backends.INSTALL_HINTS)
    return not is_own and bool(getattr(sys.modules.get(name), "__file__", None))


def _is_user_module(name: str) -> bool:
    path = getattr(sys.modules.get(name), "__file__", None)
    is_installed = not path or path.startswith(_get_library_paths()) or "site-packages" in path
    return not is_installed and name.partition(".")[0] != "optest"


@functools.cache
def _get_library_paths() -> tuple[str, ...]:
    return tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def _is_plain(value: Any) -> bool:
    if type(value) not in (dict, list, set, tuple):
        return type(value) in PLAIN_TYPES
    if len(value) > MAX_PLAIN_ITEMS:
        return False
    items = [*value, *value.values()] if type(value) is dict else value
    return PLAIN_TYPES.issuperset(map(type, items))
