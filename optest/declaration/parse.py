"""Parses a declaration into a `Case`, and rejects an invalid one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from optest import backends
from optest.backends.protocol import Backend
from optest.case import tree
from optest.case.case import Call, Callee, Case
from optest.case.names import as_tuple, select_tensors
from optest.case.tensor import Tensor, is_shape_compatible
from optest.declaration import callees, signatures
from optest.declaration.inputs import FORMS, InputReader
from optest.declaration.modules import find_modules, read_module_tensors
from optest.declaration.outputs import read_outputs
from optest.declaration.validation import parse_compute_dtype, parse_positive_integer
from optest.errors import DeclarationError

CALLABLE_ATTRIBUTES = ("python_api", "reference", "backward")


class Declaration(NamedTuple):
    """The user's declaration, as a front end has read it."""

    attributes: Mapping[str, Any]
    seed: int
    default_backend: str  # if neither the tensors nor a module determine one
    name: str = ""  # for an operator whose function has no descriptive name
    call: tuple[Sequence[Any], Mapping[str, Any]] | None = None  # instead of `inputs`


def parse_declaration(declaration: Declaration) -> Case:
    declared = declaration.attributes
    _require_operator(declared)
    reader = InputReader(declaration.seed)
    call = _read_call(declaration, reader)
    outputs, buffers = read_outputs(declared.get("outputs", {}), reader)
    backend = backends.load(declared.get("backend") or _infer_backend(declaration, reader))
    case = Case(
        operator=declared.get("op_type")
        or callees.get_operator_name(declared["python_api"], backend, declaration.name),
        backend=backend.name,
        op_type=declared.get("op_type"),
        declared_in=next(iter(reader.frameworks.values()), "numpy"),
        call=call._replace(positional=(*call.positional, *buffers)),
        inputs=tuple(_list_inputs(reader, declared)),
        outputs=tuple(outputs),
        attributes=dict(declared.get("attrs", {})),
        fetch=_parse_nonempty_tuple(declared, "fetch_list"),
        places=_parse_nonempty_tuple(declared, "places"),
        modes=_parse_nonempty_tuple(declared, "modes"),
        repeat=_parse_repeat(declared.get("repeat", 1), reader),
        unmarked=frozenset(reader.frameworks.keys() - reader.marked if reader.marked else ()),
        consumes_output_grad=bool(declared.get("consumes_output_grad")),
        deterministic=bool(declared.get("deterministic")),
        allow_tf32=bool(declared["allow_tf32"]) if "allow_tf32" in declared else None,
        compute_precision=parse_compute_dtype(declared.get("compute_dtype")),
        static_shapes=_parse_static_shapes(declared.get("static_shapes", {}), reader),
        seed=declaration.seed,
    )
    case = _add_function(case, declaration, backend)
    return _add_reference_and_backward(case, declared)


def _require_operator(declared: Mapping[str, Any]) -> None:
    if "op_type" not in declared and "python_api" not in declared:
        raise DeclarationError("no operator: set op_type or python_api")
    for name in CALLABLE_ATTRIBUTES:
        if name in declared and not callable(declared[name]):
            raise DeclarationError(f"{name} must be callable, not {type(declared[name]).__name__}")
    types = {"op_type": str, "backend": str, "reference_backend": str, "attrs": Mapping}
    for name, kind in types.items():
        if name in declared and not isinstance(declared[name], kind):
            raise DeclarationError(f"{name} must be a {kind.__name__}, not {declared[name]!r}")


def _read_call(declaration: Declaration, reader: InputReader) -> Call:
    declared = declaration.attributes
    if declaration.call is None:
        call = reader.read_slots(declared.get("inputs", {}))
        if "op_type" in declared or not reader.tensors:
            _reject_constants(call)
        return call
    (args, kwargs), function = declaration.call, declared["python_api"]
    # Only the back end can list the parameters of its own kinds of callable.
    owners = (backends.find_owner(value) for _, value in tree.iterate_leaves([args, kwargs]))
    inferred = next((owner.name for owner in owners if owner), None) or backends.find_framework(
        function
    )
    backend = backends.load(declared.get("backend") or inferred or declaration.default_backend)
    names = signatures.get_argument_names(backend.get_signature(function), len(args))
    return reader.read_arguments(dict(zip(names, args, strict=True)), kwargs)


def _reject_constants(call: Call) -> None:
    """Raise for a Python value in a slot that only takes tensors."""
    for slot, node in call.positional:
        if any(value is not None for value in tree.get_constants(node)):
            value = node.value if isinstance(node, tree.Constant) else []
            problem = (
                f"inputs[{slot!r}] is a Python list; wrap it in np.array(...)"
                if isinstance(value, list)
                else f"input {slot!r} is a {type(value).__name__}"
            )
            raise DeclarationError(f"{problem}. Give {FORMS}; or move it to attrs")


def _infer_backend(declaration: Declaration, reader: InputReader) -> str:
    frameworks = sorted(set(reader.frameworks.values()))
    if len(frameworks) > 1:
        raise DeclarationError(f"the inputs mix tensors of {' and '.join(frameworks)}; set backend")
    function = declaration.attributes.get("python_api")
    owner = backends.find_owner(getattr(function, "__self__", function))
    if "op_type" in declaration.attributes:
        return declaration.default_backend
    return next(iter(frameworks), owner.name if owner else declaration.default_backend)


def _list_inputs(reader: InputReader, declared: Mapping[str, Any]) -> list[Tensor]:
    """List the input tensors. For a registered operator, an array's strides are ignored.

    Integers that were declared on the CPU, beside tensors on a device, stay there.
    """
    ignores_strides = "op_type" in declared
    tensors = [
        tensor.with_view(None)
        if ignores_strides and tensor.name not in reader.frameworks
        else tensor
        for tensor in reader.tensors.values()
    ]
    if not reader.on_devices:
        return tensors
    on_host = reader.frameworks.keys() - reader.on_devices
    return [
        attrs.evolve(t, stays_on_host=True) if t.name in on_host and not t.is_inexact else t
        for t in tensors
    ]


def _add_function(case: Case, declaration: Declaration, backend: Backend) -> Case:
    """Add the function, the tensors of its modules, and the inputs that it may mutate."""
    declared, function = declaration.attributes, declaration.attributes.get("python_api")
    label = "python_api" if declaration.call is None else "function"
    buffers = [tensor.name for tensor in case.inputs if tensor.buffer]
    if function is None or case.op_type:
        callee = function and Callee(function, label, case.backend, case.call)
        return case.replace(
            callee=callee, inplace=frozenset([*_select_inplace_inputs(case, declared), *buffers])
        )
    call = case.call
    if call.by_name:
        call = signatures.bind_call(call, backend.get_signature(function), label)
    user_modules = find_modules(function, call)
    if not (user_modules or buffers or case.consumes_output_grad or "inplace" in declared):
        return case.replace(callee=Callee(function, label, case.backend, call))
    module_tensors, modules = read_module_tensors(user_modules, backend)
    if module_tensors:
        module_tensors = callees.deduplicate_names(
            module_tensors, [name for name, _ in call.positional + call.keywords]
        )
        case = case.replace(inputs=(*case.inputs, *(each.tensor for each in module_tensors)))
    frozen = [each.tensor.name for each in module_tensors if not each.is_trainable]
    mutable_names = {*_select_inplace_inputs(case, declared), *frozen}
    return case.replace(
        callee=Callee(
            function,
            label,
            case.backend,
            call,
            modules._replace(parameter_slots=callees.list_parameter_slots(module_tensors)),
        ),
        held=frozenset(each.tensor.name for each in module_tensors),
        frozen=frozenset(frozen),
        inplace=frozenset([*mutable_names, *buffers]),
        state=tuple(tensor.name for tensor in case.inputs if tensor.name in mutable_names),
        forward_per_backward=bool(mutable_names or modules.containers or case.consumes_output_grad),
    )


def _select_inplace_inputs(case: Case, declared: Mapping[str, Any]) -> list[str]:
    """List the inputs that `inplace` selects, by name or by the position of an argument."""
    if "inplace" not in declared:
        return []
    slots = dict(enumerate(name for name, _ in case.call.positional))
    selectors = as_tuple(declared["inplace"])
    names = [slots.get(each, each) if type(each) is int else each for each in selectors]
    return select_tensors(names, case.operands, "inplace input")


def _add_reference_and_backward(case: Case, declared: Mapping[str, Any]) -> Case:
    reference, backward = declared.get("reference"), declared.get("backward")
    if reference is None and backward is None:
        return case
    call, backend = callees.remove_buffer_arguments(case), backends.load(case.backend)
    if reference is not None:
        inferred = backends.find_framework(reference) or case.declared_in
        owner = declared.get("reference_backend") or inferred
        reference = callees.prepare_reference(case, reference, "reference", owner, call)
    if backward is not None and not backend.has_autodiff:
        backward_call = signatures.bind_backward_call(call, backend.get_signature(backward))
        return case.replace(
            reference=reference, backward=Callee(backward, "backward", case.backend, backward_call)
        )
    return case.replace(reference=reference)


def _parse_nonempty_tuple(declared: Mapping[str, Any], name: str) -> tuple[Any, ...] | None:
    if name not in declared:
        return None
    if not as_tuple(declared[name]):
        raise DeclarationError(f"{name} is empty, so nothing would be checked; leave it unset")
    return as_tuple(declared[name])


def _parse_repeat(value: Any, reader: InputReader) -> int:
    if parse_positive_integer(value, "repeat") > 1 and all(
        t.buffer for t in reader.tensors.values()
    ):
        raise DeclarationError(
            "repeat feeds the first output to the first input; there is no input"
        )
    return int(value)


def _parse_static_shapes(declared: Any, reader: InputReader) -> dict[str, tuple[int | None, ...]]:
    if not isinstance(declared, Mapping):
        raise DeclarationError(f"static_shapes must be like {{'X': [None, 8]}}, not {declared!r}")
    shapes = {}
    for key, dims in declared.items():
        shape = tuple(None if dim == -1 else dim for dim in as_tuple(dims))
        for name in select_tensors(key, list(reader.tensors.values()), "static_shapes input"):
            actual_shape = reader.tensors[name].data.shape
            if not is_shape_compatible(shape, actual_shape):
                raise DeclarationError(f"static shape {dims} does not fit {name!r}: {actual_shape}")
            shapes[name] = shape
    return shapes
