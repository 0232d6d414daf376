"""Finds the function that a line names, and refuses any that a line may not name."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from optest import backends
from optest.backends.library import PATH_PARAMETER, Library
from optest.case.call_lines import Line
from optest.errors import DeclarationError
from optest.sweep.jobs import FRAMEWORKS, Settings

FFI_PACKAGES = ("ctypes", "_ctypes", "cffi", "_cffi_backend")


class Target(NamedTuple):
    function: Callable[..., Any]
    backend: str
    library: Library | None  # None for NumPy
    module: str  # that a test must import
    is_method: bool = False


def resolve_target(api: str, settings: Settings) -> Target:
    module = max((name for name in settings.modules if api.startswith(f"{name}.")), default="")
    if module and module.partition(".")[0] not in FRAMEWORKS:
        backend = infer_backend(module, settings)
        return Target(
            _resolve_module_function(module, api), backend, backends.load(backend).library(), module
        )
    package, _, path = api.partition(".")
    if package not in FRAMEWORKS:
        raise DeclarationError(
            f"{api} is not an operator of {', '.join(FRAMEWORKS)}; name your own module in --module"
        )
    library = backends.load(package).library()
    assert library
    is_method = bool(library.methods) and path.startswith(f"{library.methods}.")
    return Target(library.resolve_operator(api), package, library, package, is_method)


def infer_backend(module: str, settings: Settings) -> str:
    """Infer the back end of a module's functions from the framework that it has imported."""
    values = vars(sys.modules[module]).values()
    module_names = (
        each.__name__ if isinstance(each, ModuleType) else _get_module_name(each) for each in values
    )
    used = sorted({module_name.partition(".")[0] for module_name in module_names} & set(FRAMEWORKS))
    if len(used) > 1 and not settings.backend:
        raise DeclarationError(f"{module} uses {' and '.join(used)}; name one in --backend")
    return settings.backend or next(iter(used), "numpy")


def _get_module_name(value: Any) -> str:
    return str(getattr(value, "__module__", ""))


def _resolve_module_function(module: str, api: str) -> Callable[..., Any]:
    """Find a public function of the module, excluding those imported from a library."""
    attribute: Any = sys.modules[module]
    for step in api.removeprefix(f"{module}.").split("."):
        attribute = _get_public_attribute(attribute, step)
        if attribute is None or _is_foreign(attribute, module):
            raise DeclarationError(f"{api} is not a public function of {module}")
    if not callable(attribute) or inspect.isclass(attribute):
        raise DeclarationError(f"{api} is not a function")
    return attribute  # type: ignore[no-any-return]


def _get_public_attribute(owner: Any, name: str) -> Any:
    """Return the attribute, or None if a line may not access it.

    A C library resolves any symbol of its dependencies, libc included. So a C function is
    accessible only under a name that the user's code has bound to it.
    """
    if name.startswith("_") or inspect.isroutine(owner) or _is_ffi_object(owner):
        return None
    is_bound = inspect.getattr_static(owner, name, None) is not None  # before `__getattr__` caches
    value = getattr(owner, name, None)
    return None if _is_ffi_object(value) and not is_bound else value


def _is_ffi_object(value: Any) -> bool:
    return any(
        _get_module_name(base).partition(".")[0] in FFI_PACKAGES for base in type(value).__mro__
    )


def _is_foreign(value: Any, module: str) -> bool:
    own_package = module.partition(".")[0]
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] != own_package
    if inspect.isroutine(value) and inspect.isclass(owner := getattr(value, "__self__", None)):
        return _is_foreign(owner, module)  # as the `apply` of a custom function is
    module_name = _get_module_name(value) if getattr(value, "__module__", None) else "builtins"
    package = module_name.partition(".")[0]
    if inspect.isroutine(value) or inspect.isclass(value):
        return package in (*sys.stdlib_module_names, *FRAMEWORKS, *FFI_PACKAGES, "numpy", "optest")
    if package not in sys.stdlib_module_names or module_name not in sys.modules:
        return False
    return any(
        value is each for each in vars(sys.modules[module_name]).values()
    )  # as `ctypes.memmove`


def validate_no_path_argument(line: Line, target: Target) -> None:
    """Raise `DeclarationError` if `line` passes a string to a parameter that takes a path.

    This covers a `--module`'s functions. `Library` refuses a framework's by their schemas.
    """
    arguments = [*line.keywords.items()]
    if any(map(_contains_string, line.args)):
        with suppress(TypeError, ValueError):  # no signature, or the call does not match it
            arguments += (
                inspect.signature(target.function).bind_partial(*line.args).arguments.items()
            )
    for name, value in arguments:
        if PATH_PARAMETER.fullmatch(name) and _contains_string(value):
            raise DeclarationError(f"a line may not pass a path, as in {name!r} of {line.api}")


def _contains_string(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_contains_string, value))
    return isinstance(value, str) and bool(value)
