"""What Paddle has registered: operators with their slots and attributes, and kernels."""

from __future__ import annotations

import re
from functools import cache
from typing import Any, NamedTuple

from paddle.base import core, framework
from paddle.base.proto import framework_pb2

from optest.backends.paddle import places
from optest.errors import Fallback, NoKernel, get_first_line, make_unknown_name_error

NO_KERNEL = re.compile(
    r"kernel with key .* is not registered|no kernels which are registered|Check data type error"
    r"|kernel output args (\(0\) )?defs|float16 can only be used on"
    r"|does not have kernel for|is not implemented for data type"
    r"|The data type of '.*' in .* must be|The kernel `?\w+`? is not registered",
    re.DOTALL,
)


class Schema(NamedTuple):
    inputs: dict[str, Any]  # slot -> its proto, with duplicable, dispensable and intermediate
    outputs: dict[str, Any]
    attribute_types: dict[str, Any]
    extra_attributes: dict[str, Any]  # such as use_mkldnn, with their defaults


def _get_protos() -> dict[str, Any]:
    protos: dict[str, Any] = framework.OpProtoHolder.instance().op_proto_map
    return protos


def is_registered(op_type: str) -> bool:
    if op_type not in _get_protos():  # a custom operator may have been loaded since
        for text in core.get_all_op_protos():
            proto = framework_pb2.OpProto.FromString(bytes(text))
            _get_protos().setdefault(proto.type, proto)
    return op_type in _get_protos()


@cache
def get_schema(op_type: str) -> Schema:
    if not is_registered(op_type):
        raise make_unknown_name_error("op_type", op_type, _get_protos())
    proto = _get_protos()[op_type]
    return Schema(
        {slot.name: slot for slot in proto.inputs},
        {slot.name: slot for slot in proto.outputs},
        {attribute.name: attribute.type for attribute in proto.attrs},
        dict(core.get_op_extra_attrs(op_type)),
    )


def is_custom(op_type: str) -> bool:
    return "Custom Operator." in _get_protos()[op_type].comment


@cache
def get_default_attributes(op_type: str) -> dict[str, Any]:
    return dict(core.get_op_attrs_default_value(op_type.encode()))


@cache
def _get_kernel_keys() -> dict[str, list[str]]:
    return dict(core._get_registered_phi_kernels("all"))


def get_kernel_names(name: str) -> set[str]:
    """Return the names that an operator's kernel may have; it often differs from the operator's."""
    return {name, core._get_phi_kernel_name(name)}


def get_kernel_dtypes(kernel: str, place: str) -> set[str]:
    """List the dtypes for which `place` has this kernel, or this operator's."""
    kind = place.partition(":")[0].lower()
    backend_names = {kind, f"{kind}dnn"}
    if kind not in places.BUILT_IN:
        backend_names.add("custom")  # the kernels that Paddle supplies to every plug-in
    names = get_kernel_names(kernel)
    keys = [key.strip("()").split(", ") for n in names for key in _get_kernel_keys().get(n, ())]
    return {key[-1] for key in keys if key[0].lower() in backend_names}


def has_kernel(kernel: str, place: str) -> bool:
    return bool(get_kernel_dtypes(kernel, place))


def list_place_kernels(place: str) -> set[str]:
    """List the kernels that `place` itself has registered."""
    kind = place.partition(":")[0].lower()
    backend_names = (f"({kind},", f"({kind}dnn,")
    keys = _get_kernel_keys().items()
    return {
        name for name, each in keys if any(key.lower().startswith(backend_names) for key in each)
    }


def convert_missing_kernel_error(error: Exception, place: str) -> NoKernel | None:
    """Return `error` as a `NoKernel`, if it reports a missing kernel."""
    is_paddle_error = isinstance(error, (RuntimeError, TypeError, ValueError, OSError))
    if not is_paddle_error or not NO_KERNEL.search(str(error)):
        return None
    match = re.search(r"of kernel `(\w+)`", str(error))
    if place != "cpu" and match and not has_kernel(match[1], place):
        return Fallback(f"it has no {match[1]} kernel, and Paddle would run the CPU's")
    # The rest of Paddle's message recommends the fallback that checks disable.
    cause = get_first_line(error).partition(" The current value of FLAGS_")[0]
    return NoKernel(f"no kernel for the dtype: {cause}")
