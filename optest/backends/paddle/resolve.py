"""Validates a case against its operator's schema, before Paddle can abort on it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from optest.backends.paddle import places, registry, tensors
from optest.case.case import Case
from optest.case.tensor import Output, Tensor, group_by_slot
from optest.errors import DeclarationError, make_unknown_name_error


def resolve_case(case: Case) -> Case:
    if any(t.sparsity and t.sparsity.format == "csc" for t in case.inputs):
        raise DeclarationError("Paddle has no CSC tensors; use format='csr' or 'coo'")
    case = _convert_uint16_to_bfloat16(case)
    if case.places:  # Paddle's place objects cannot be pickled for a worker
        case = case.replace(places=tuple(map(places.get_place_name, case.places)))
    if not case.op_type:
        return case
    if any(tensor.sparsity for tensor in case.inputs):
        raise DeclarationError("Sparse inputs need python_api alone, without op_type")
    schema = registry.get_schema(case.op_type)
    _require_slots(case.operands, schema.inputs, "input", case.op_type)
    _require_slots(case.outputs, schema.outputs, "output", case.op_type)
    _require_inputs(case, schema)
    for name in list_unknown_attributes(case):
        valid = [*schema.attribute_types, *schema.extra_attributes]
        raise make_unknown_name_error(
            "attribute", name, [v for v in valid if v[:3] != "op_"], case.op_type
        )
    outputs = _add_implicit_outputs(case, schema)
    intermediate_names = [
        o.name
        for o in outputs
        if schema.outputs[o.slot].intermediate or schema.outputs[o.slot].extra
    ]
    declared = case.outputs or [o for o in outputs if o.name not in intermediate_names] or outputs
    return case.replace(
        outputs=outputs,
        fetch=case.fetch or tuple(o.name for o in declared),
        intermediate=frozenset(intermediate_names),
        inplace=case.inplace | set(find_shared_variables(case.replace(outputs=outputs)).values()),
    )


def list_unknown_attributes(case: Case) -> list[str]:
    """List the attributes that neither the operator nor the `python_api` beside it reads."""
    schema = registry.get_schema(case.op_type)
    schema_attributes = (schema.attribute_types, schema.extra_attributes)
    unknown = [
        name for name in case.attributes if not any(name in each for each in schema_attributes)
    ]
    if unknown and case.function:
        return [name for name in unknown if name not in (get_parameters(case.function) or ())]
    return unknown


def get_parameters(function: Any) -> Mapping[str, inspect.Parameter] | None:
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return None


def _convert_uint16_to_bfloat16(case: Case) -> Case:
    """Reinterpret uint16 as bfloat16, which Paddle represents that way in NumPy."""
    arrays = [t.data for t in case.inputs] + [o.expected for o in case.outputs]
    dtypes = [a.dtype for a in arrays if a is not None] + [o.dtype for o in case.outputs if o.dtype]
    if np.dtype("uint16") not in dtypes:
        return case
    return case.replace(
        inputs=tuple(t.with_data(tensors.from_paddle(t.data)) for t in case.inputs),
        outputs=tuple(
            o._replace(
                expected=None if o.expected is None else tensors.from_paddle(o.expected),
                dtype=o.dtype and tensors.from_paddle(np.empty(0, o.dtype)).dtype,
            )
            for o in case.outputs
        ),
    )


def _require_slots(
    declared: Sequence[Tensor | Output], slots: Mapping[str, Any], kind: str, op_type: str
) -> None:
    for slot, members in group_by_slot(declared, declared).items():
        if slot not in slots:
            raise make_unknown_name_error(f"{kind} slot", slot, slots, op_type)
        if len(members) > 1 and not slots[slot].duplicable:
            raise DeclarationError(f"{kind} {slot!r} of {op_type} takes one tensor, not a list")


def _require_inputs(case: Case, schema: registry.Schema) -> None:
    declared_slots = {tensor.slot for tensor in case.operands}
    for name, slot in schema.inputs.items():
        if name not in declared_slots and not slot.dispensable:
            raise DeclarationError(f"{case.op_type} needs the input {name!r}; add it to inputs")


def _add_implicit_outputs(case: Case, schema: registry.Schema) -> tuple[Output, ...]:
    """Add placeholders for the outputs that the operator always writes."""
    outputs = list(case.outputs)
    declared_slots = {output.slot for output in outputs}
    input_names = {tensor.name for tensor in case.inputs}
    for name, slot in schema.outputs.items():
        if name in declared_slots or (slot.dispensable and not slot.extra):
            continue
        if slot.duplicable and not slot.intermediate:
            raise DeclarationError(
                f"output {name!r} of {case.op_type} is a list, whose length must be declared: "
                f"outputs = {{{name!r}: [('a', None), ('b', None)]}}"
            )
        outputs.append(Output(f"{name}_out" if name in input_names else name, name))
    return tuple(outputs)


def find_shared_variables(case: Case) -> dict[str, str]:
    """Map each output that updates an input to it: by the same name, or as ParamOut to Param."""

    def normalize_slot(slot: str) -> str:
        return slot.lower().replace("_", "")

    inputs = {
        normalize_slot(s) + "out": group
        for s, group in group_by_slot(case.inputs, case.inputs).items()
    }
    shared = {}
    for slot, outputs in group_by_slot(case.outputs, case.outputs).items():
        for output, tensor in zip(outputs, inputs.get(normalize_slot(slot), ()), strict=False):
            shared[output.name] = tensor.name
    names = {tensor.name for tensor in case.inputs}
    return shared | {output.name: output.name for output in case.outputs if output.name in names}
