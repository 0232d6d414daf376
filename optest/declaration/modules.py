"""Find the modules that a function uses, and the parameters and buffers in them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from optest import backends
from optest.backends.protocol import Backend
from optest.case import tree
from optest.case.case import Call, ModuleState, ParameterSlot
from optest.case.tensor import Tensor

MAX_DEPTH = 4  # of helpers and attributes between a function and a module that it uses
NO_NAMES: frozenset[str] = frozenset()
TERMINAL_TYPES = (
    str,
    int,
    float,
    type(None),
    ModuleType,
    type,
    BuiltinFunctionType,
    np.ufunc,
)


class ModuleTensor(NamedTuple):
    """A parameter or buffer, with each slot in which a module stores it."""

    tensor: Tensor
    parameter_slots: list[ParameterSlot]
    is_trainable: bool


def find_modules(function: Callable[..., Any], call: Call) -> dict[str, Any]:
    """Find the modules that `function` is, is a method of, closes over, or is passed.

    Each comes with the prefix for the names of its tensors; the function's own module has none.
    """
    nodes = [each for each in call.positional + call.keywords if type(each[1]) is not tree.Leaf]
    if not nodes and _is_terminal(function):
        return {}
    modules_by_id: dict[int, tuple[str, Any]] = {}
    seen: set[int] = set()
    arguments = [(name, value) for name, node in nodes for value in tree.get_constants(node)]
    pending = [
        ("", function, NO_NAMES, 0),
        *((name, value, NO_NAMES, MAX_DEPTH) for name, value in arguments),
    ]
    for name, value, referenced_names, depth in pending:  # a breadth-first queue
        if _is_terminal(value) or id(value) in seen or depth > MAX_DEPTH:
            continue
        seen.add(id(value))
        owner = backends.find_owner(value)
        if owner and isinstance(value, owner.module_type):
            modules_by_id[id(value)] = (name, value)
            pending += [
                (n, each, NO_NAMES, 0) for n, each in _find_unregistered_modules(name, value, owner)
            ]
        elif not owner:
            referenced_names |= _get_referenced_names(value)
            pending += [
                (n, referent, referenced_names, depth + 1)
                for n, referent in _iterate_referents(name, value, referenced_names)
            ]
    modules: dict[str, Any] = {}
    for name, module in modules_by_id.values():
        modules[make_unique_name(name, modules)] = module
    return modules


def _is_terminal(value: Any) -> bool:
    """Return whether `value` cannot refer to a user's module, like a framework's function."""
    if type(value) is FunctionType:
        return not value.__closure__ and bool(backends.find_framework(value))
    return isinstance(value, TERMINAL_TYPES)


def _find_unregistered_modules(name: str, root: Any, backend: Backend) -> Iterator[tuple[str, Any]]:
    """Yield the modules that `root` stores in plain lists, which its framework does not search."""
    submodules = backend.list_submodules(root)
    registered = {id(module) for _, module in submodules}
    for path, module in submodules:
        for key, value in vars(module).items():
            for i, each in enumerate(value) if type(value) in (list, tuple) else ():
                if isinstance(each, backend.module_type) and id(each) not in registered:
                    yield ".".join(filter(None, [name, path, f"{key}[{i}]"])), each


def _get_referenced_names(function: Any) -> frozenset[str]:
    """Return the globals and attributes that the code of a function or a callable refers to."""
    if callable(function) and not inspect.isroutine(function):
        function = type(function).__call__
    code = getattr(function, "__code__", None) if inspect.isroutine(function) else None
    return _get_code_names(code) if code and not backends.find_framework(function) else NO_NAMES


@functools.lru_cache(1024)
def _get_code_names(code: CodeType) -> frozenset[str]:
    inner = [_get_code_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    return frozenset(code.co_names).union(*inner)


def _iterate_referents(
    name: str, value: Any, referenced_names: frozenset[str]
) -> Iterator[tuple[str, Any]]:
    """Yield the objects in `value` that code with these `referenced_names` can reach."""
    if isinstance(value, functools.partial):
        yield from [(name, value.func), *((name, each) for each in value.args)]
        yield from value.keywords.items()
    elif inspect.ismethod(value):
        yield from [(name, value.__self__), (name, value.__func__)]
    elif isinstance(value, FunctionType):
        yield from _iterate_variables(value)
    elif isinstance(value, (list, tuple, dict)):
        items = tree.get_children(value) or ()
        yield from ((name + step, each) for step, each in items if callable(each))
    else:
        for key in sorted(referenced_names):
            attribute = inspect.getattr_static(value, key, None)
            if callable(attribute) or isinstance(attribute, (list, tuple, dict)):
                yield key, attribute


def _iterate_variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # it has not been assigned yet
            continue
    defaults = function.__defaults__ or ()
    yield from zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
    for name in sorted(_get_referenced_names(function) & function.__globals__.keys()):
        yield name, function.__globals__[name]


def read_module_tensors(
    modules: Mapping[str, Any], backend: Backend
) -> tuple[list[ModuleTensor], ModuleState]:
    """Return the tensors of the back end's `modules`, and a snapshot to restore them from."""
    tensors_by_id: dict[int, ModuleTensor] = {}
    containers: list[tuple[Any, Any]] = []
    owners = []
    for prefix, root in modules.items():
        for path, module in (
            backend.list_submodules(root) if isinstance(root, backend.module_type) else ()
        ):
            owners.append(module)
            attributes = [vars(module), *vars(module).values()]
            containers += [(c, c.copy()) for c in attributes if isinstance(c, (dict, list, set))]
            for store in backend.list_tensor_stores(module):
                _read_store(store, prefix, path, backend, tensors_by_id)
    for tensor_list in (container for container, _ in containers if isinstance(container, list)):
        for i, value in enumerate(tensor_list):  # as a recurrent layer keeps its weights
            if id(value) in tensors_by_id:
                parameter_slots = tensors_by_id[id(value)].parameter_slots
                parameter_slots.append(parameter_slots[0]._replace(store=tensor_list, key=i))
    return list(tensors_by_id.values()), ModuleState((), tuple(containers), tuple(owners))


def _read_store(
    store: Any, prefix: str, owner: str, backend: Backend, tensors_by_id: dict[int, ModuleTensor]
) -> None:
    for key, value in store.items():
        if not isinstance(value, backend.tensor_type):
            continue
        path = f"{owner}.{key}" if owner else key
        name = f"{prefix}.{path}" if prefix else path
        if id(value) not in tensors_by_id and (tensor := backend.as_input(name, name, value)):
            tensors_by_id[id(value)] = ModuleTensor(tensor, [], backend.requires_gradient(value))
        if id(value) in tensors_by_id:  # tied weights are one tensor with several slots
            tensors_by_id[id(value)].parameter_slots.append(
                ParameterSlot(name, path, store, key, value)
            )


def make_unique_name(name: str, used_names: Any) -> str:
    """Prefix the name of a module's tensor until no other input has it."""
    while name in used_names:
        name = f"self.{name}".rstrip(".")
    return name
