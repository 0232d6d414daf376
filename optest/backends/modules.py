"""Substitutes a run's tensors for a module's parameters and buffers, and restore them.

The module itself is used, not a copy, so its hooks, its bound methods and the functions that close
over it all see the same tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from optest.case.case import ModuleState, ParameterSlot


def restore(state: ModuleState) -> None:
    """Put the modules back as they were declared."""
    for container, contents in state.containers:
        if isinstance(container, list):
            container[:] = contents
        elif container or contents:
            container.clear()
            container.update(contents)
    for slot in state.parameter_slots:
        slot.store[slot.key] = slot.original


def with_tensors(
    call: Callable[[], Any], state: ModuleState, tensors: Mapping[str, Any]
) -> Callable[[], Any]:
    """Wrap `call` so that it starts from the declared modules, holding `tensors`."""
    restore(state)
    for slot in state.parameter_slots:
        _copy_attributes(slot.original, tensors[slot.name])
    entries = [(slot.store, slot.key, tensors[slot.name]) for slot in state.parameter_slots]

    def call_with_tensors() -> Any:
        for store, key, tensor in entries:  # each time, as two timed calls may share a module
            store[key] = tensor
        return call()

    return call_with_tensors


def get_current_tensors(state: ModuleState) -> dict[str, Any]:
    """Return what the modules hold now. A forward may replace a buffer, as well as write to it."""
    return {slot.name: slot.store[slot.key] for slot in state.parameter_slots if _is_named(slot)}


def _is_named(slot: ParameterSlot) -> bool:
    return not isinstance(slot.store, list) and slot.key in slot.store


def _copy_attributes(original: Any, tensor: Any) -> None:
    """Copy what the user has attached to a parameter, such as a flag or a gradient buffer."""
    for name, value in vars(original).items() if hasattr(tensor, "__dict__") else ():
        if not name.startswith("_") and not hasattr(type(tensor), name):
            setattr(tensor, name, value.clone() if hasattr(value, "clone") else value)
