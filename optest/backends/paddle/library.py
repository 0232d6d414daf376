"""Paddle's operators by name, its registry of kernels, and a running program's calls."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import paddle
from paddle.base import core, framework
from paddle.base.proto import framework_pb2

from optest.arrays.dtypes import get_dtype_name
from optest.backends.library import CallHook, Library
from optest.backends.paddle import registry, tensors, tracing
from optest.backends.views import make_view
from optest.case.call_lines import NamedConstant, TensorMetadata

GENERATED = ("_C_ops", "_legacy_C_ops")  # a function for each kernel
CUSTOM = "custom"  # the namespace, in a line, of the operators that have been loaded from C++
STRING_TYPES = (framework_pb2.STRING, framework_pb2.STRINGS)
# The modules that define Paddle's operators, whichever namespaces export them.
OPERATOR_MODULES = re.compile(
    r"paddle\.(tensor|fft|signal|sparse|geometric|nn\.(functional|quant|utils\.transform)"
    r"|vision\.ops|audio\.functional|incubate\.(nn\.functional|operators|tensor)"
    r"|base\.dygraph\.generated|base\.libpaddle)"
)


class PaddleLibrary(Library):
    name, methods = "paddle", "Tensor"
    namespaces = (
        *("", "Tensor", "linalg", "fft", "signal", "geometric", "vision.ops", "audio.functional"),
        *("nn.functional", "nn.quant", "nn.utils", "sparse", "sparse.nn.functional"),
        *("incubate", "incubate.nn.functional", *GENERATED),
    )

    def find_operator(self, namespace: str, name: str) -> Any:
        if namespace != CUSTOM:
            return super().find_operator(namespace, name)
        is_loaded = registry.is_registered(name) and registry.is_custom(name)
        return partial(core.eager._run_custom_op, name) if is_loaded else None

    def get_string_parameters(self, namespace: str, name: str, function: Any) -> Iterable[str]:
        yield from super().get_string_parameters(namespace, name, function)
        protos = framework.OpProtoHolder.instance().op_proto_map
        if proto := protos.get(name) or protos.get(name.removesuffix("_")):
            yield from (each.name for each in proto.attrs if each.type in STRING_TYPES)

    def is_operator(self, namespace: str, name: str, function: Any) -> bool:
        if namespace in GENERATED:
            return inspect.isbuiltin(function)
        if name.startswith("_") and not name.endswith("__"):
            return False
        is_operator_module = OPERATOR_MODULES.match(str(getattr(function, "__module__", "")))
        return namespace == self.methods or inspect.isbuiltin(function) or bool(is_operator_module)

    def get_constant(self, constant: NamedConstant) -> Any:
        if constant.kind == "Place":
            return framework._current_expected_place()
        value = getattr(paddle, constant.name, None) if constant.name else core.DataType.UNDEFINED
        return value if isinstance(value, (core.DataType, core.VarDesc.VarType)) else None

    def format_constant(self, constant: NamedConstant) -> str:
        return (
            "paddle.CPUPlace()" if constant.kind == "Place" else super().format_constant(constant)
        )

    def list_registered_kernels(self, place: str) -> set[str]:
        return registry.list_place_kernels(place)

    @contextmanager
    def trace_kernels(self) -> Iterator[set[str]]:
        names: set[str] = set()
        with tracing.count_kernels():
            yield names
            names.update(tracing.pop_kernel_counts())

    def trace_calls(self, hook: CallHook) -> AbstractContextManager[Any]:
        return tracing.trace_calls(hook)

    def describe_value(self, value: Any) -> TensorMetadata | NamedConstant | None:
        if isinstance(value, core.eager.Tensor):
            return _describe_tensor(value)
        if isinstance(value, (core.DataType, core.VarDesc.VarType)):
            is_undefined = value.name == "UNDEFINED"
            return NamedConstant(
                "Dtype", "" if is_undefined else get_dtype_name(tensors.get_numpy_dtype(value))
            )
        return NamedConstant("Place") if type(value).__name__.endswith("Place") else None


def _describe_tensor(tensor: Any) -> TensorMetadata | None:
    shape = tuple(tensor.shape)
    if not tensor.is_dense() or not (tensor._is_initialized() or 0 in shape):
        return None
    dtype = tensors.get_numpy_dtype(tensor.dtype)
    view = 0 not in shape and make_view(shape, tensor.strides, tensor.offset // dtype.itemsize)
    strides, offset = (view.strides, view.offset) if view else (None, 0)
    requires_grad = not tensor.stop_gradient and paddle.is_grad_enabled()
    return TensorMetadata(shape, get_dtype_name(dtype), strides, offset, requires_grad)
