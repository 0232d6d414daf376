"""Translates a declaration in the style of Paddle's test files to a `Case`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optest.api.origin import Origin
from optest.backends.paddle import registry
from optest.backends.paddle.resolve import list_unknown_attributes
from optest.case.case import Case
from optest.case.tensor import Output, Tensor
from optest.declaration.inputs import InputReader
from optest.declaration.outputs import read_outputs
from optest.declaration.parse import Declaration, parse_declaration


def translate_declaration(declared: Mapping[str, Any], origin: Origin) -> tuple[Case, list[str]]:
    """Return the case, and the slots and attributes that are ignored as the operator lacks them."""
    declared, ignored = dict(declared), list[str]()
    result_slots = declared.pop("python_out_sig", None)
    for side in ("inputs", "outputs"):
        slots = normalize_slots(declared.get(side, {}))
        if isinstance(declared.get("op_type"), str):
            schema_slots = getattr(registry.get_schema(declared["op_type"]), side)
            ignored += [f"{side}[{slot!r}]" for slot in slots if slot not in schema_slots]
            slots = {slot: value for slot, value in slots.items() if slot in schema_slots}
        declared[side] = slots
    case = parse_declaration(Declaration(declared, origin.seed, "paddle", origin.name))
    unknown_names = list_unknown_attributes(case) if case.op_type else []
    ignored += [f"attrs[{name!r}]" for name in unknown_names]
    case = case.replace(
        attributes={
            name: value for name, value in case.attributes.items() if name not in unknown_names
        },
        # These files give expected values in whichever dtype NumPy happened to compute them.
        outputs=tuple(output._replace(dtype=None) for output in case.outputs),
        result_slots=result_slots and tuple(result_slots),
        check_inferred=False,
    )
    return case, ignored


def read_input_tensors(slots: Mapping[str, Any]) -> list[Tensor]:
    reader = InputReader(seed=1)
    reader.read_slots(normalize_slots(slots))
    return list(reader.tensors.values())


def read_output_tensors(slots: Mapping[str, Any]) -> list[Output]:
    return read_outputs(normalize_slots(slots), InputReader(seed=1))[0]


def normalize_slots(slots: Mapping[str, Any]) -> dict[str, Any]:
    """Convert numbers, lists of numbers and framework tensors to contiguous arrays."""
    return {slot: _normalize_slot(value) for slot, value in slots.items()}


def _normalize_slot(value: Any) -> Any:
    if isinstance(value, list) and all(map(_is_named_tensor, value)):
        return [(pair[0], _normalize_tensor(pair[1])) for pair in value]
    return _normalize_tensor(value)


def _is_named_tensor(entry: Any) -> bool:
    return isinstance(entry, (tuple, list)) and len(entry) == 2 and isinstance(entry[0], str)


def _normalize_tensor(value: Any) -> Any:
    if value is None or type(value).__module__.startswith("optest"):
        return value
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Sequence):
        return np.asarray(value[0], order="C"), list(value[1])
    return np.asarray(value, order="C")
