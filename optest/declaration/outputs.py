"""Reads the dict of `outputs`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from optest import backends
from optest.case import specs, tree
from optest.case.case import Argument
from optest.case.tensor import Output
from optest.declaration import inputs
from optest.errors import DeclarationError


def read_outputs(declared: Any, reader: inputs.InputReader) -> tuple[list[Output], list[Argument]]:
    """Return the outputs, and an argument for each one that is a `Buffer`."""
    outputs: dict[str, Output] = {}
    buffers = []
    for slot, name, value in _iterate_entries(declared):
        if name in outputs:
            raise DeclarationError(f"outputs has two tensors named {name!r}; rename one")
        outputs[name] = _read_output(name, slot, value, reader)
        if isinstance(value, specs.Buffer):
            buffers.append(reader.add_prefill(name, slot, value))
    return list(outputs.values()), buffers


def _iterate_entries(declared: Any) -> Iterator[tuple[str, str, Any]]:
    """Yield the slot, the name and the value of each output."""
    for slot, value in inputs.list_slots(declared, "outputs"):
        for name, member in value if inputs.is_named_list(value) else _flatten_output(slot, value):
            yield slot, name, member


def _flatten_output(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield nested outputs under the names that a function's nested results have."""
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _flatten_output(f"{name}[{str(key)!r}]", each)
    elif isinstance(value, (list, tuple)) and not inputs.has_lod(value):
        if all(type(each) in inputs.PLAIN[1:] for _, each in tree.iterate_leaves(value)):
            raise DeclarationError(
                f"outputs[{name!r}] is a Python list; wrap it in np.array(...). Give {inputs.FORMS}"
            )
        for i, each in enumerate(value):
            yield from _flatten_output(f"{name}[{i}]", each)
    else:
        yield name, value


def _read_output(name: str, slot: str, value: Any, reader: inputs.InputReader) -> Output:
    owner = f"output {name!r}"
    if value is None:
        return Output(name, slot)
    if isinstance(value, specs.Dense):
        has_input_lod = isinstance(value, specs.Sequence) and value.owner in reader.lods
        sparse_format = value.format if isinstance(value, specs.Sparse) else None
        lod = reader.get_lod(name, value) if has_input_lod else ()
        return Output(name, slot, None, value.shape, value.dtype, lod, sparse_format)
    if inputs.has_lod(value):
        array, lod = inputs.parse_array_and_lod(value, owner)
    elif isinstance(value, (np.ndarray, np.generic)):
        array, lod = inputs.validate_array(value, owner), ()
    elif backends.find_owner(value):
        array, lod = inputs.validate_array(inputs.as_array(value), owner), ()
    elif isinstance(value, (int, float, complex)):  # a Python number says nothing about dtype
        return Output(name, slot, np.asarray(value), ())
    else:
        raise DeclarationError(f"{owner} is a {type(value).__name__}; give {inputs.FORMS}")
    return Output(name, slot, array, array.shape, array.dtype, lod)
