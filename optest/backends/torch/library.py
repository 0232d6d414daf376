"""torch's operators by name, its registry of kernels, and a running program's calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from optest.backends.library import ALLOCATES, CallHook, Library, is_side_effect_free
from optest.backends.protocol import Kernel
from optest.backends.torch import devices
from optest.backends.views import make_view
from optest.case.call_lines import NamedConstant, TensorMetadata

CONSTANTS = {"Dtype": (torch.dtype,), "Layout": (torch.layout, torch.memory_format)}
# The namespaces of `torch.ops` that are internal to torch. Its operators are in "aten".
INTERNAL_NAMESPACES = (
    "prim",
    "profiler",
    "c10d",
    "_c10d",
    "_dtensor",
    "debug",
    "inductor",
    "symm_mem",
    "fsdp",
)


class TracingMode(TorchDispatchMode):
    """Reports each call that reaches a kernel, below autograd and autocast."""

    def __init__(self, on_call: Callable[[Any, Any, dict[str, Any]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.on_call = on_call

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first call imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not func.is_view and not func.namespace.startswith(INTERNAL_NAMESPACES):
            self.on_call(func, args, kwargs)
        return func(*args, **kwargs)


@cache
def _list_dispatched_operators() -> set[str]:
    """List the operators that have kernels, unlike TorchScript functions such as `save`."""
    return {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}


class TorchLibrary(Library):
    name, methods, traces_backward = "torch", "Tensor", True
    namespaces = ("", "Tensor", "linalg", "fft", "special", "sparse", "nn.functional")

    def find_operator(self, namespace: str, name: str) -> Any:
        if not namespace.startswith("ops."):
            return super().find_operator(namespace, name)
        _, library, packet, *overload = f"{namespace}.{name}".split(".")
        if (
            library.startswith(INTERNAL_NAMESPACES)
            or len(overload) > 1
            or not is_side_effect_free(packet)
        ):
            return None
        if f"{library}::{packet}" not in _list_dispatched_operators():
            return None
        resolved = getattr(getattr(torch.ops, library), packet)
        if not overload:
            return resolved
        return getattr(resolved, name) if name in resolved.overloads() else None

    def get_string_parameters(self, namespace: str, name: str, function: Any) -> Iterable[str]:
        yield from super().get_string_parameters(namespace, name, function)
        library, packet = "aten", name
        if namespace.startswith("ops."):
            library, packet = f"{namespace}.{name}".split(".")[1:3]
        for schema in torch._C._jit_get_schemas_for_operator(f"{library}::{packet}"):
            yield from (each.name for each in schema.arguments if "str" in str(each.type))

    def is_operator(self, namespace: str, name: str, function: Any) -> bool:
        takes_tensors = callable(function) and function in torch.overrides.get_testing_overrides()
        return takes_tensors or f"aten::{name}" in _list_dispatched_operators()

    def get_constant(self, constant: NamedConstant) -> Any:
        resolved = getattr(torch, constant.name, None)
        return resolved if isinstance(resolved, CONSTANTS.get(constant.kind, ())) else None

    def list_registered_kernels(self, place: str) -> set[str]:
        key = torch._C._dispatch_key_for_device(devices.get_torch_device(place).type)
        names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
        return {_get_kernel_name(name) for name in names if name.startswith("aten::")}

    @contextmanager
    def trace_kernels(self) -> Iterator[set[str]]:
        names: set[str] = set()

        def on_call(operator: Any, *_: object) -> None:
            if Kernel.user_call_depth:
                names.add(_get_kernel_name(operator.name()))

        with TracingMode(on_call):
            yield names

    def trace_calls(self, hook: CallHook) -> AbstractContextManager[Any]:
        nodes: WeakSet[Any] = WeakSet()

        def on_call(operator: Any, args: Any, keywords: dict[str, Any]) -> None:
            node = torch._C._current_autograd_node()
            if _is_custom_function_node(node) and node not in nodes:
                nodes.add(node)
                hook.missed[f"{type(node).__name__} as a whole; optest.Op can check it"] += 1
            if ALLOCATES.fullmatch(operator.overloadpacket.__name__):
                return
            # A replay runs on the place of its inputs, and with the generator that it seeds.
            replay_keywords = {
                k: v for k, v in keywords.items() if k not in ("device", "generator")
            }
            with torch.set_grad_enabled(
                torch.is_grad_enabled() or _is_inside_autograd_wrapper(operator)
            ):
                # The gradient check of the forward replays the backward on real values.
                hook(f"torch.ops.{operator}", args, replay_keywords, with_floats=node is None)

        return TracingMode(on_call)

    def describe_value(self, value: Any) -> TensorMetadata | NamedConstant | None:
        if isinstance(value, torch.Tensor):
            return _describe_tensor(value)
        kinds = (kind for kind, types in CONSTANTS.items() if isinstance(value, types))
        return next((NamedConstant(kind, _get_constant_name(value)) for kind in kinds), None)


def _is_custom_function_node(node: Any) -> bool:
    """Return whether `node` is the backward of an `autograd.Function`, and not of an operator."""
    is_in_python = isinstance(node, torch.autograd.function.BackwardCFunction)
    return is_in_python and not type(node).__name__.startswith("GeneratedBackwardFor")


def _is_inside_autograd_wrapper(operator: Any) -> bool:
    """Return whether a custom operator runs within the `autograd.Function` of its backward.

    Such a function disables forward and reverse mode, whereas `no_grad` disables only the latter.
    """
    is_in_a_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if not is_in_a_function or operator.namespace == "aten":
        return False
    if definition := torch._library.custom_ops.OPDEFS.get(operator.name()):
        return definition._backward_fn is not None  # without one, its kernel for autograd raises
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "Autograd")


def _get_kernel_name(qualified: str) -> str:
    """Strip the overload and the in-place suffix, as those variants share a kernel."""
    return qualified.removeprefix("aten::").partition(".")[0].removesuffix("_")


def _get_constant_name(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def _describe_tensor(tensor: torch.Tensor) -> TensorMetadata | None:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return None
    shape = tuple(tensor.shape)
    view = make_view(shape, tensor.stride(), int(tensor.storage_offset()))
    strides, offset = (view.strides, view.offset) if view else (None, 0)
    requires_grad = tensor.requires_grad and torch.is_grad_enabled()
    return TensorMetadata(shape, _get_constant_name(tensor.dtype), strides, offset, requires_grad)
