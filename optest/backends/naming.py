"""Gives a name to each value that a function returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from optest.case.tensor import Output, group_by_slot

RETURNED = "returned "  # marks a result whose name is taken by an input that is updated in place


class Form(NamedTuple):
    """The outline of a returned sequence, which flattening loses."""

    counts: tuple[int, ...]  # of the values in each item; 0 for None
    fields: tuple[str, ...]  # if it is a named tuple


def get_form(returned: Any) -> Form | None:
    if not isinstance(returned, (tuple, list)):
        return None
    counts = tuple(len(flatten_results(item)) for item in returned)
    return Form(counts, tuple(getattr(returned, "_fields", ())))


def flatten_results(returned: Any) -> list[Any]:
    """List the values in nested results, in order, leaving out None."""
    return [value for _, value in _iterate_named("", returned)]


def name_results(
    returned: Any, outputs: Sequence[Output], taken: Collection[str] = ()
) -> dict[str, Any]:
    """Name results by key if they have keys, else after `outputs` in order.

    Those beyond `outputs` are "out", or "out0", "out1" and so on, avoiding the names in `taken`.
    """
    names = [output.name for output in outputs]
    fields = getattr(returned, "_fields", ()) if isinstance(returned, tuple) else ()
    if names and set(names) <= set(fields):
        returned = returned._asdict()
    if (keyed := _as_mapping(returned)) is not None:
        return _name_by_key(keyed, outputs)
    units = list(_iterate_positional(returned))
    if any(_as_mapping(unit) is not None for unit in units):  # a dict takes one position
        names = list(dict.fromkeys(name.partition("['")[0] for name in names))
    generic = ["out"] if len(units) == 1 else [f"out{i}" for i in range(len(units))]
    names += [
        f"{name}_" if name in names or name in taken else name for name in generic[len(names) :]
    ]
    return dict(
        pair for n, unit in zip(names, units, strict=False) for pair in _iterate_named(n, unit)
    )


def _name_by_key(keyed: Mapping[Any, Any], outputs: Sequence[Output]) -> dict[str, Any]:
    members = group_by_slot(outputs, [output.name for output in outputs])
    named = {}
    for key, value in keyed.items():
        named_values = dict(_iterate_named(str(key), value))
        declared = members.get(key, ())
        if isinstance(value, (tuple, list)) and len(declared) == len(named_values):
            named_values = dict(zip(declared, named_values.values(), strict=True))
        named.update(named_values)
    return named


def _as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if hasattr(type(value), "__dataclass_fields__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _iterate_positional(value: Any) -> Iterator[Any]:
    """Yield what goes by position: the contents of sequences, with each dict left whole."""
    if isinstance(value, (tuple, list)):
        for each in value:
            yield from _iterate_positional(each)
    elif value is not None:
        yield value


def _iterate_named(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (tuple, list)):
        for i, each in enumerate(value):
            yield from _iterate_named(f"{name}[{i}]", each)
    elif (keyed := _as_mapping(value)) is not None:
        for key, each in keyed.items():
            yield from _iterate_named(f"{name}[{str(key)!r}]", each)
    elif value is not None:
        yield name, value
