"""Prepares each of the user's functions to be called on a case's tensors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from optest import backends
from optest.arrays.equality import is_bitwise_equal
from optest.backends.protocol import Backend
from optest.case import tree
from optest.case.case import Call, Callee, Case, ParameterSlot
from optest.case.tensor import Tensor
from optest.declaration import signatures
from optest.declaration.modules import (
    ModuleTensor,
    find_modules,
    make_unique_name,
    read_module_tensors,
)
from optest.errors import DeclarationError

GENERIC_NAMES = ("", "lambda", "apply", "forward", "call", "python_api")


def get_operator_name(function: Any, backend: Backend, default: str) -> str:
    """Return a name for messages: that of `function`, else of its class, else `default`."""
    while isinstance(function, functools.partial):
        function = function.func
    function = backend.unwrap_function(function)
    name = str(getattr(function, "__name__", type(function).__name__)).strip("<_>")
    if name not in GENERIC_NAMES:
        return name
    owner = getattr(function, "__self__", None)
    if owner is not None and name != "python_api":
        return (owner if isinstance(owner, type) else type(owner)).__name__
    return default or name


def deduplicate_names(
    module_tensors: Iterable[ModuleTensor], used_names: Iterable[str]
) -> list[ModuleTensor]:
    """Rename the tensors of modules so that none has the name of another input."""
    names, renamed = set(used_names), []
    for each in module_tensors:
        name = make_unique_name(each.tensor.name, names)
        names.add(name)
        tensor = attrs.evolve(each.tensor, name=name, slot=name)
        renamed.append(
            ModuleTensor(
                tensor,
                [slot._replace(name=name) for slot in each.parameter_slots],
                each.is_trainable,
            )
        )
    return renamed


def list_parameter_slots(module_tensors: Iterable[ModuleTensor]) -> tuple[ParameterSlot, ...]:
    return tuple(slot for each in module_tensors for slot in each.parameter_slots)


def remove_buffer_arguments(case: Case) -> Call:
    """Return the declared call without the outputs' buffers, which only an operator is passed."""
    buffers = {tensor.name for tensor in case.inputs if tensor.buffer}
    arguments = tuple(each for each in case.call.positional if each[0] not in buffers)
    return case.call._replace(positional=arguments)


def prepare_reference(
    case: Case, function: Callable[..., Any], label: str, backend_name: str, call: Call
) -> Callee:
    """Prepare a reference, or another implementation, to run on the inputs of `case`."""
    if not callable(function):
        raise DeclarationError(f"{label} must be callable, not {type(function).__name__}")
    backend = backends.load(backend_name)
    signature = backend.get_signature(function)
    call = _add_module_keywords(signatures.bind_call(call, signature, label), case, signature)
    module_tensors, state = read_module_tensors(find_modules(function, call), backend)
    shared, own = _match_operator_tensors(module_tensors, case)
    own = deduplicate_names(own, (tensor.name for tensor in case.inputs))
    operator_state = case.callee.modules if case.callee else state._replace(containers=())
    # It may close over the operator's module, and must then see the same tensors there.
    inherited_slots = operator_state.parameter_slots if backend_name == case.backend else ()
    state = state._replace(
        parameter_slots=(*inherited_slots, *shared, *list_parameter_slots(own)),
        containers=operator_state.containers + state.containers,
        owners=operator_state.owners + state.owners,
    )
    stores = {id(slot.store) for slot in operator_state.parameter_slots}
    return Callee(
        function, label, backend_name, call, state,
        own_inputs=tuple(each.tensor for each in own),
        sees=case.held & {*(slot.name for slot in shared), *_list_keyword_tensors(call)},
        shared=frozenset(slot.name for slot in shared if id(slot.store) not in stores),
    )  # fmt: skip


def _list_keyword_tensors(call: Call) -> list[str]:
    return [name for _, node in call.keywords for name in tree.get_leaf_names(node)]


def _add_module_keywords(call: Call, case: Case, signature: Any) -> Call:
    """Pass each module tensor that a parameter in `signature` names, with `_` for each dot."""
    parameters = list(signatures.get_named_parameters(signature))[len(call.positional) :]
    unbound_parameters = (
        set(parameters) - {name for name, _ in call.keywords} - case.attributes.keys()
    )
    names_by_keyword = {
        t.name.replace(".", "_"): t.name for t in case.inputs if t.name in case.held
    }
    extra = [
        (key, tree.Leaf(name))
        for key, name in names_by_keyword.items()
        if key in unbound_parameters
    ]
    return call._replace(keywords=(*call.keywords, *extra)) if extra else call


def _match_operator_tensors(
    module_tensors: Sequence[ModuleTensor], case: Case
) -> tuple[list[ParameterSlot], list[ModuleTensor]]:
    """Split a reference's tensors into those that match one of the operator's, and the rest."""
    parameter_slots = case.callee.modules.parameter_slots if case.callee else ()
    operator_tensors = {tensor.name: tensor for tensor in case.inputs if tensor.name in case.held}
    names = [
        _find_matching_tensor(each, parameter_slots, operator_tensors) for each in module_tensors
    ]
    available = [tensor for tensor in operator_tensors.values() if tensor.name not in names]
    unmatched = [each for each, name in zip(module_tensors, names, strict=True) if not name]
    shared, own = [], []
    for each, name in zip(module_tensors, names, strict=True):
        if name := name or _find_unique_equal_tensor(each, unmatched, available, case):
            shared += [slot._replace(name=name) for slot in each.parameter_slots]
        else:
            own.append(each)
    return shared, own


def _find_matching_tensor(
    module_tensor: ModuleTensor,
    parameter_slots: Sequence[ParameterSlot],
    operator_tensors: Mapping[str, Tensor],
) -> str | None:
    """Find the operator's tensor that is the same object, or has the same path and values."""
    first = module_tensor.parameter_slots[0]
    identical_slots = (slot for slot in parameter_slots if slot.original is first.original)
    equal_slots = (
        slot
        for slot in parameter_slots
        if slot.path == first.path
        and is_bitwise_equal(operator_tensors[slot.name].data, module_tensor.tensor.data)
    )
    return next((slot.name for slot in itertools.chain(identical_slots, equal_slots)), None)


def _find_unique_equal_tensor(
    module_tensor: ModuleTensor,
    unmatched: Sequence[ModuleTensor],
    available: Sequence[Tensor],
    case: Case,
) -> str | None:
    """Find the operator's tensor with the same values, if no other on either side has them."""
    duplicates = [
        each
        for each in unmatched
        if _is_equal_tensor(each, module_tensor.tensor, module_tensor.is_trainable)
    ]
    matches = [
        t for t in available if _is_equal_tensor(module_tensor, t, t.name not in case.frozen)
    ]
    return matches[0].name if len(matches) == len(duplicates) == 1 else None


def _is_equal_tensor(module_tensor: ModuleTensor, tensor: Tensor, is_trainable: bool) -> bool:
    return module_tensor.is_trainable == is_trainable and is_bitwise_equal(
        module_tensor.tensor.data, tensor.data
    )
