"""The two ways in which an `op_type` is called eagerly."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from operator import itemgetter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import paddle
from paddle import _legacy_C_ops
from paddle.base import core, framework

from optest.arrays.dtypes import FLOAT32
from optest.backends.calling import Caller
from optest.backends.naming import flatten_results
from optest.backends.paddle import registry
from optest.backends.paddle.program import get_legacy_attributes, make_validated_op_desc
from optest.backends.paddle.resolve import find_shared_variables, get_parameters
from optest.backends.paddle.tensors import get_numpy_dtype, get_placeholder, get_var_type
from optest.case.case import Case
from optest.case.tensor import group_by_slot
from optest.case.tree import copy_mutable
from optest.errors import Unavailable

# Parameters of Paddle's public functions that do not map to the kernel argument at their index.
BY_NAME_ONLY = ("name", "dtype", "out", "output")
ArgumentGetter = Callable[[Sequence[Any]], Any]  # from a case's tensors


class SlotCaller(Caller):
    """Calls a registered operator, whose results come one for each output slot."""

    result_slots: Sequence[str]

    @cached_property
    def output_names(self) -> dict[str, list[str]]:
        """The outputs' names by slot, and each by its own name."""
        outputs = self.case.outputs
        return {o.name: [o.name] for o in outputs} | group_by_slot(
            outputs, [o.name for o in outputs]
        )

    def name_returned_values(self, returned: Any, tensors: Sequence[Any]) -> dict[str, Any]:
        names = self.output_names
        values = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        slots = self.result_slots
        if len(slots) == 1 or len(names.get(slots[0], ())) == len(values) != len(slots):
            values = [values]
        elif len(values) < len(slots):  # public functions leave out what only the backward needs
            schema = registry.get_schema(self.case.op_type).outputs
            slots = [s for s in slots if s not in schema or not schema[s].intermediate] or slots
        return {
            name: tensor
            for slot, value in zip(slots, values, strict=False)
            for name, tensor in zip(names.get(slot, ()), flatten_results(value), strict=False)
        }

    def group_tensors(self, tensors: Sequence[Any]) -> dict[str, list[Any]]:
        return group_by_slot(self.case.inputs[: len(tensors)], tensors)


class TracedSignature(NamedTuple):
    """The signature of the function that Paddle generates for a legacy operator."""

    slots: Sequence[str]
    kinds: Sequence[str]  # of each slot: "tensor", "list", or "int" for the length of an output
    result_slots: Sequence[str]


@cache
def _get_traced_signature(op_type: str, suffix: str) -> TracedSignature | None:
    ops = _legacy_C_ops
    slots = ops.get_core_ops_args_info().get(op_type)
    if slots is None or not hasattr(ops, op_type + suffix):
        return None
    return TracedSignature(
        slots, ops.get_core_ops_args_type_info()[op_type], ops.get_core_ops_returns_info()[op_type]
    )


class TracedCaller(SlotCaller):
    """Calls the function that Paddle generates for each legacy operator."""

    def __init__(self, case: Case, suffix: str = "") -> None:
        name = f"{case.op_type}"
        if not (signature := _get_traced_signature(name, suffix)):
            raise Unavailable(f"Paddle cannot trace {name} eagerly")
        super().__init__(case, getattr(_legacy_C_ops, name + suffix))
        self.slots, self.kinds, self.result_slots = signature
        make_validated_op_desc(case, onednn=False)  # the tracer's own errors name no attribute
        if unsupported_slots := {tensor.slot for tensor in case.inputs} - set(self.slots):
            raise Unavailable(f"the traced {name} does not take {sorted(unsupported_slots)}")
        self.shared = find_shared_variables(case)
        if suffix:  # the in-place variant
            written_names = [
                output.name for output in case.outputs if output.slot == self.result_slots[0]
            ]
            read_names = [tensor.name for tensor in case.inputs if tensor.slot == self.slots[0]]
            self.shared |= dict(zip(written_names, read_names, strict=False))
        self.attributes = [each for pair in get_legacy_attributes(case).items() for each in pair]

    def build_call_arguments(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        tensors_by_slot = self.group_tensors(tensors)
        outputs = group_by_slot(self.case.outputs, self.case.outputs)
        args: list[Any] = []
        for slot, kind in zip(self.slots, self.kinds, strict=False):
            if kind == "int":
                args.append(len(outputs.get(slot.removesuffix("Num"), ())))
                continue
            group = tensors_by_slot.get(slot) or [
                self._get_output_tensor(o.name, tensors) for o in outputs.get(slot, ())
            ]
            args.append(None if not group else group if kind == "list" else group[0])
        return [*args, *self.attributes], {}

    def _get_output_tensor(self, output: str, tensors: Sequence[Any]) -> Any:
        """Return the tensor for an output that is passed in. Paddle 2.6 aborts on an empty one."""
        names = [tensor.name for tensor in self.case.inputs]
        return (
            tensors[names.index(self.shared[output])]
            if output in self.shared
            else paddle.empty([1])
        )


class CustomOpCaller(SlotCaller):
    def __init__(self, case: Case) -> None:
        super().__init__(case, partial(core.eager._run_custom_op, case.op_type))
        self.schema = registry.get_schema(case.op_type)
        self.result_slots = list(self.schema.outputs)

    def build_call_arguments(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        tensors_by_slot = self.group_tensors(tensors)
        inputs = [
            tensors_by_slot.get(name) if slot.duplicable else tensors_by_slot.get(name, [None])[0]
            for name, slot in self.schema.inputs.items()
        ]
        attributes = self.case.copy_attributes()
        return [
            *inputs,
            *(attributes[n] for n in self.schema.attribute_types if n in attributes),
        ], {}


def make_traced_caller(case: Case) -> Caller:
    assert case.op_type
    return CustomOpCaller(case) if registry.is_custom(case.op_type) else TracedCaller(case)


def has_empty_traced_slot(case: Case) -> bool:
    """Return whether the tracer would get None for an optional tensor, on which many crash."""
    signature = _get_traced_signature(case.op_type, "")
    declared_slots = {tensor.slot for tensor in case.inputs} | {
        output.slot for output in case.outputs
    }
    slots = zip(signature.slots, signature.kinds, strict=False) if signature else ()
    return any(kind != "int" and slot not in declared_slots for slot, kind in slots)


def _find_inplace_slot(case: Case) -> str | None:
    """Return the first input's slot, if the operator can write the first output over it."""
    if not (signature := _get_traced_signature(case.op_type, "_")):
        return None
    source = next((t.data for t in case.inputs if t.slot == signature.slots[0]), None)
    result = next((o.expected for o in case.outputs if o.slot == signature.result_slots[0]), None)
    if source is None or result is None:
        return None
    is_compatible = result.size == source.size and result.dtype.kind == source.dtype.kind
    return signature.slots[0] if is_compatible else None


def has_inplace_variant(case: Case) -> bool:
    return _find_inplace_slot(case) is not None


def make_inplace_caller(case: Case) -> Caller:
    if not (slot := _find_inplace_slot(case)):
        raise Unavailable(f"{case.op_type} has no in-place variant that fits the declared output")
    overwritten = {tensor.name for tensor in case.inputs if tensor.slot == slot}
    return TracedCaller(case.replace(inplace=case.inplace | overwritten), "_")


class Signature(NamedTuple):
    """How a case's tensors and attributes become the arguments of its `python_api`."""

    positional: list[ArgumentGetter]
    keywords: dict[str, ArgumentGetter]
    result_slots: Sequence[str]


_signatures: WeakKeyDictionary[Case, Signature] = WeakKeyDictionary()


class SignatureCaller(SlotCaller):
    """Calls a `python_api` beside `op_type`, with arguments in the order of the kernel's own."""

    def __init__(self, case: Case) -> None:
        assert case.function
        super().__init__(case, case.function)
        if case not in _signatures:
            _signatures[case] = _build_signature(case)
        self.positional, self.keywords, self.result_slots = _signatures[case]

    def build_call_arguments(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        keywords = {name: argument(tensors) for name, argument in self.keywords.items()}
        return [argument(tensors) for argument in self.positional], keywords


def _build_signature(case: Case) -> Signature:
    input_slots, attribute_names, result_slots = get_kernel_signature(case)
    getters = {k: _make_constant_getter(v) for k, v in case.attributes.items() if v is not None}
    for slot, indices in group_by_slot(case.inputs, range(len(case.inputs))).items():
        if slot in input_slots or slot not in getters:
            getters[slot] = _make_tensor_getter(indices)
    names, defaults = (
        [*input_slots, *attribute_names],
        registry.get_default_attributes(case.op_type),
    )
    declared = (get_parameters(case.function) or {}).values()
    positional = []
    for index, parameter in enumerate(p for p in declared if p.kind <= p.POSITIONAL_OR_KEYWORD):
        by_name = index >= len(names) or parameter.name in BY_NAME_ONLY
        name = parameter.name if by_name else names[index]
        default = defaults.get(name) if parameter.default is parameter.empty else parameter.default
        positional.append(getters.get(name) or _make_constant_getter(default))
    return Signature(
        # A built-in function, or one of *args, lists no parameters.
        positional
        or [getters.get(name) or _make_constant_getter(defaults.get(name)) for name in names],
        {
            p.name: getters[p.name]
            for p in declared
            if p.kind is p.KEYWORD_ONLY and p.name in getters
        },
        case.result_slots or result_slots,
    )


def _make_tensor_getter(indices: Sequence[int]) -> ArgumentGetter:
    if len(indices) == 1:
        return itemgetter(indices[0])
    return lambda tensors: [tensors[index] for index in indices]


def _make_constant_getter(value: Any) -> ArgumentGetter:
    if isinstance(value, (core.DataType, core.VarDesc.VarType)):
        return lambda _: _convert_dtype_for_ir(value)
    return lambda _: copy_mutable(value)


def _convert_dtype_for_ir(value: Any) -> Any:
    """Convert a dtype to the current IR's class, as the other's is read as another dtype."""
    if isinstance(value, core.DataType) and not framework.in_pir_mode():
        return get_var_type(get_numpy_dtype(value))
    if isinstance(value, core.VarDesc.VarType) and framework.in_pir_mode():
        return paddle.pir.core.vartype_to_datatype[value]
    return value


def get_kernel_signature(case: Case) -> tuple[list[str], list[str], list[str]]:
    """List the input slots, attributes and output slots of the kernel that this case selects."""
    inputs = group_by_slot(
        case.operands, [get_placeholder(tensor.data.dtype) for tensor in case.operands]
    )
    outputs = group_by_slot(case.outputs, [get_placeholder(FLOAT32) for _ in case.outputs])
    try:
        signature = framework._dygraph_tracer()._get_kernel_signature(
            case.op_type, inputs, outputs, get_legacy_attributes(case)
        )
    except RuntimeError:
        signature = None
    if signature and any(signature):
        return list(signature[0]), list(signature[1]), list(signature[2])
    schema = registry.get_schema(case.op_type)
    attributes = [name for name in schema.attribute_types if name in case.attributes]
    return list(schema.inputs), attributes, list(schema.outputs)
