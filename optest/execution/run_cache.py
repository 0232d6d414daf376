"""A bounded cache of runs, keyed on the identity of a case's fields and of its input values."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from optest.case.case import Case
from optest.case.tensor import Tensor

MAX_ENTRIES = 16
MAX_ELEMENTS = 1 << 18  # in the inputs of all entries except the first and the newest
VALUE_TYPES = (type(None), bool, int, str, frozenset)  # compared by value, and others by identity
# The first two are keyed by their parts. The others select routes, and change no result.
UNKEYED_FIELDS = frozenset(
    {"inputs", "outputs", "places", "modes", "default_places", "default_modes", "static_shapes"}
)


class CacheEntry[T](NamedTuple):
    value: T
    case: Case  # this and `inputs` keep the ids in the key from being reused
    inputs: Sequence[Tensor]


def make_cache_key(case: Case, inputs: Sequence[Tensor], *extra: Hashable) -> Hashable:
    """Identify the call of `case` on `inputs`, whatever their layouts."""
    fields = [
        value if type(value) in VALUE_TYPES else (id(value),)
        for name, value in vars(case).items()
        if name not in UNKEYED_FIELDS
    ]
    outputs = [(output.name, output.slot, output.dtype) for output in case.outputs]
    tensors = [
        (t.name, id(t.values), t.lod, id(t.sparsity), t.buffer, t.stays_on_host) for t in inputs
    ]
    return *fields, *outputs, *tensors, *extra


class RunCache[T]:
    """Keeps the first entry, which is for the declared inputs, and the most recent others."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, CacheEntry[T]] = {}

    def get(self, key: Hashable) -> T | None:
        entry = self._entries.get(key)
        return entry.value if entry else None

    def add(self, key: Hashable, value: T, case: Case, inputs: Sequence[Tensor]) -> T:
        self._entries.pop(key, None)
        element_count = 0
        for age, old_key in enumerate(reversed(list(self._entries)[1:])):
            element_count += sum(tensor.size for tensor in self._entries[old_key].inputs)
            if element_count > MAX_ELEMENTS or age + 2 >= MAX_ENTRIES:
                del self._entries[old_key]
        self._entries[key] = CacheEntry(value, case, inputs)
        return value

    def clear(self) -> None:
        self._entries.clear()
