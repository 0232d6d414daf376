"""Legacy-IR programs for an `op_type`, built directly as `ProgramDesc` objects.

Paddle's Python layer costs milliseconds an operator, and needs global modes switched.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from paddle.base import core

from optest.backends.paddle import registry, tensors
from optest.backends.paddle.resolve import find_shared_variables
from optest.backends.protocol import Inferred
from optest.case.case import Case
from optest.case.tensor import group_by_slot
from optest.errors import DeclarationError, get_first_line

GRAD = "@GRAD"
EMPTY = "@EMPTY@"
_SETTERS = {
    "BOOL": "bool", "INT": "int32", "LONG": "int64", "FLOAT": "float32", "FLOAT64": "float64",
    "STRING": "str", "BOOLS": "bools", "INTS": "int32s", "LONGS": "int64s", "FLOATS": "float32s",
    "FLOAT64S": "float64s", "STRINGS": "strs", "SCALAR": "scalar", "SCALARS": "scalars",
}  # fmt: skip
SETTERS = {int(getattr(core.AttrType, k)): f"_set_{v}_attr" for k, v in _SETTERS.items()}


def get_legacy_attributes(case: Case) -> dict[str, Any]:
    """Return the operator's own attributes, in the types that the legacy routes take."""
    schema = registry.get_schema(case.op_type)
    values = {}
    for name, value in case.attributes.items():
        if value is not None and (
            name in schema.attribute_types or name in schema.extra_attributes
        ):
            values[name] = _convert_attribute(
                value, SETTERS.get(schema.attribute_types.get(name, -1))
            )
    return values


def _convert_attribute(value: Any, setter: str | None) -> Any:
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, core.DataType):
        return int(tensors.get_var_type(tensors.get_numpy_dtype(value)))
    if isinstance(value, tensors.VarType):
        return int(value)
    if setter == "_set_scalar_attr" and not isinstance(value, core.Scalar):
        return core.Scalar(value)
    if setter == "_set_scalars_attr":
        return [core.Scalar(each) for each in np.ravel(value).tolist()]
    if isinstance(value, (tuple, list)):
        return [each.item() if isinstance(each, np.generic) else each for each in value]
    return value


class Program:
    """One block whose variables all persist in the scope."""

    def __init__(self) -> None:
        self.desc = core.ProgramDesc()
        self.block = self.desc.block(0)
        self.ops: list[Any] = []

    def get_variable(self, name: str) -> Any:
        variable = self.block.find_var(name.encode())
        if variable is None:
            variable = self.block.var(name.encode())
            variable.set_type(tensors.DENSE)
            variable.set_dtype(tensors.VarType.FP32)
            variable.set_persistable(True)
        return variable

    def copy_variable(self, name: str, like: Any) -> None:
        variable = self.get_variable(name)
        if like.type() == tensors.DENSE:
            variable.set_dtype(like.dtype())
            variable.set_shape(like.shape())

    def append_op(self, template: Any) -> Any:
        op = self.block.append_op()
        op.copy_from(template)
        for name in {*op.input_arg_names(), *op.output_arg_names()} - {EMPTY}:
            self.get_variable(name)
        op.infer_var_type(self.block)
        self.ops.append(op)
        return op

    def get_inferred(self, name: str) -> Inferred:
        variable = self.get_variable(name)
        shape = tuple(None if dim < 0 else dim for dim in variable.shape())
        return Inferred(shape, tensors.get_numpy_dtype(variable.dtype()))


def make_op_desc(
    op_type: str, inputs: Mapping[str, list[str]], outputs: Mapping[str, list[str]]
) -> Any:
    op = core.OpDesc()
    op.set_type(op_type)
    for slot, names in inputs.items():
        op.set_input(slot, names)
    for slot, names in outputs.items():
        op.set_output(slot, names)
    return op


def build_forward_program(case: Case, onednn: bool, infer_shapes: bool) -> Program:
    program = Program()
    for tensor in case.inputs:
        variable = program.get_variable(tensor.name)
        variable.set_dtype(tensors.get_var_type(tensor.data.dtype))
        variable.set_shape([-1 if dim is None else dim for dim in case.get_static_shape(tensor)])
        variable.set_lod_level(len(tensor.lod))
    for output in case.outputs:  # some operators leave their outputs' dtype to the caller
        if output.name not in case.inplace:
            hints = [output.expected, *(tensor.data for tensor in case.inputs), np.zeros(0, "f")]
            like = output.dtype or next(hint.dtype for hint in hints if hint is not None)
            program.get_variable(output.name).set_dtype(tensors.get_var_type(like))
    template = make_validated_op_desc(case, onednn)
    for output_name, input_name in find_shared_variables(case).items():
        template._rename_output(output_name, input_name)
    for chain_index in range(case.repeat):
        op = program.append_op(
            _make_chain_op(template, case, chain_index) if case.repeat > 1 else template
        )
        if infer_shapes:
            op.infer_shape(program.block)
    return program


def make_validated_op_desc(case: Case, onednn: bool) -> Any:
    assert case.op_type
    schema = registry.get_schema(case.op_type)
    inputs = group_by_slot(case.operands, [tensor.name for tensor in case.operands])
    outputs = group_by_slot(case.outputs, [output.name for output in case.outputs])
    op = make_op_desc(case.op_type, {slot: inputs.get(slot, []) for slot in schema.inputs}, outputs)
    onednn_attributes = {"use_mkldnn": True} if onednn else {}
    for name, value in {
        **schema.extra_attributes,
        **get_legacy_attributes(case),
        **onednn_attributes,
    }.items():
        try:
            getattr(op, SETTERS.get(schema.attribute_types.get(name, -1), "_set_attr"))(name, value)
        except (TypeError, ValueError):
            kind = core.AttrType(schema.attribute_types.get(name, 0)).name.lower()
            raise DeclarationError(
                f"attribute {name!r} of {case.op_type} is of type {kind}, and cannot be {value!r}"
            ) from None
    try:
        op.check_attrs()
    except (RuntimeError, ValueError) as error:
        raise DeclarationError(f"attrs of {case.op_type}: {get_first_line(error)}") from None
    return op


def _make_chain_op(template: Any, case: Case, chain_index: int) -> Any:
    """Make one operator of a chain. Only the last writes the declared names."""
    op = core.OpDesc()
    op.copy_from(template)
    if chain_index:
        op._rename_input(case.inputs[0].name, f"{case.outputs[0].name}.{chain_index - 1}")
    if chain_index < case.repeat - 1:
        for output in case.outputs:
            op._rename_output(output.name, f"{output.name}.{chain_index}")
    return op


class BackwardProgram(Program):
    """The gradient operators of `forward`. `zeros` are the gradients that nothing supplies."""

    def __init__(
        self, forward: Program, no_grad_names: Iterable[str], grad_output_names: Collection[str]
    ) -> None:
        super().__init__()
        self.forward = forward
        self.written = {name + GRAD for name in grad_output_names}
        self.zeros: list[str] = []
        for variable in forward.block.all_vars():
            self.copy_variable(variable.name(), variable)
        no_grad = {name + GRAD for name in no_grad_names}
        for op in reversed(forward.ops):
            if core.has_non_empty_grad_op_maker(op.type()):
                for grad_op in core.get_grad_op_desc(op, no_grad, [])[0]:
                    if list_output_names([grad_op]):  # some exist even for inputs with no gradient
                        self._append_gradient(grad_op)

    def _append_gradient(self, op: Any) -> None:
        for name in op.input_arg_names():
            if name.endswith(GRAD):
                self._declare_gradient(name, name)
                if name not in self.written:
                    self.written.add(name)
                    self.zeros.append(name)
        targets = list_output_names([op])
        accumulated = [n for n in targets if n in self.written and n not in op.input_arg_names()]
        for name in targets:
            self._declare_gradient(name, name)
        for name in accumulated:  # an input that several operators read gets the sum
            self._declare_gradient(name + ".more", name)
            op._rename_output(name, name + ".more")
        self.append_op(op).check_attrs()
        for name in accumulated:
            self.append_op(
                make_op_desc("sum", {"X": [name, name + ".more"]}, {"Out": [name]})
            ).check_attrs()
        self.written.update(targets)

    def _declare_gradient(self, name: str, gradient: str) -> None:
        if like := self.forward.block.find_var(gradient.removesuffix(GRAD).encode()):
            self.copy_variable(name, like)


def list_output_names(ops: Sequence[Any]) -> list[str]:
    return [name for op in ops for name in op.output_arg_names() if name != EMPTY]
