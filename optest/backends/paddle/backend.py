"""Picks the kernel class for each mode."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle.base import core

from optest.arrays.dtypes import EPS32, Array
from optest.backends.calling import Caller
from optest.backends.common import get_custom_forward, is_apply_of, override_setting
from optest.backends.library import Library
from optest.backends.paddle import places, registry, state, tensors
from optest.backends.paddle.callers import (
    SignatureCaller,
    has_empty_traced_slot,
    make_inplace_caller,
    make_traced_caller,
)
from optest.backends.paddle.eager import DygraphBinding, DygraphKernel, TracedKernel
from optest.backends.paddle.fallback import FallbackChecked
from optest.backends.paddle.operator import OperatorKernel
from optest.backends.paddle.resolve import resolve_case
from optest.backends.paddle.static import StaticKernel
from optest.backends.protocol import Backend, Binding, Kernel, Step
from optest.case.case import Case
from optest.case.tensor import Tensor
from optest.errors import DeclarationError, Unavailable

OPERATOR_MODES = ("kernel", "traced", "inplace")
CALLABLE_MODES = ("eager", "pir", "compiled")


class PaddleBackend(Backend):
    name = "paddle"
    modes = (*OPERATOR_MODES, "static", *CALLABLE_MODES)
    tensor_type, module_type = core.eager.Tensor, paddle.nn.Layer
    overrides_casts = True
    float64_rtol = 2 * EPS32  # float attributes, and constants inside many kernels, are float32
    # Evaluated on import, as a fork of a process that has started a device may no longer see it.
    import_starts_devices = not places.get_present_places().keys() <= set(places.HOST)

    def library(self) -> Library:
        from optest.backends.paddle.library import PaddleLibrary

        return PaddleLibrary()

    def version(self) -> str:
        return str(paddle.__version__)

    def resolve(self, case: Case) -> Case:
        for mode in case.modes or ():
            if mode in OPERATOR_MODES and not case.op_type:
                raise DeclarationError(f"mode {mode!r} needs op_type")
            if mode in CALLABLE_MODES and not case.function:
                raise DeclarationError(f"mode {mode!r} needs python_api; op_type has 'traced'")
        return resolve_case(case)

    def is_built_in(self, case: Case) -> bool:
        return not registry.is_custom(case.op_type) if case.op_type else super().is_built_in(case)

    def get_setup_steps(self) -> list[Callable[[], Any]]:
        custom = sys.modules.get("optest.backends.paddle.custom")
        return [*(custom.list_loading_steps() if custom else ()), state.capture_settings()]

    def reduce_for_pickle(self, value: Any) -> tuple[Any, ...] | None:
        return tensors.reduce_tensor(value) if isinstance(value, self.tensor_type) else None

    def as_input(self, name: str, slot: str, value: Any) -> Tensor | None:
        return tensors.from_eager(name, slot, value)

    def format_literal(self, values: str, dtype: str) -> str:
        return f"paddle.to_tensor({values}, {dtype!r})"

    def requires_gradient(self, value: Any) -> bool:
        return not value.stop_gradient

    def list_submodules(self, module: Any) -> Sequence[tuple[str, Any]]:
        return list(module.named_sublayers(include_self=True))

    def list_tensor_stores(self, module: Any) -> Iterable[MutableMapping[str, Any]]:
        return module._parameters, module._buffers, vars(module)

    def get_signature(self, function: Any) -> inspect.Signature | None:
        if isinstance(function, paddle.nn.Layer):
            function = function.forward
        elif is_apply_of(function, paddle.autograd.PyLayer):
            function = get_custom_forward(function)
        return super().get_signature(function)

    def get_base_place(self, place: str) -> str:
        return "cpu" if place in places.HOST else place

    def keeps_strides(self, mode: str) -> bool:
        return mode in ("eager", "traced", "compiled")  # programs and scopes copy their inputs

    def tracks_each_input(self, mode: str) -> bool:
        return mode != "traced"

    def places(self) -> dict[str, str]:
        return places.get_present_places()

    def is_trusted_place(self, place: str) -> bool:
        return place.partition(":")[0] == "gpu"

    def place_of(self, value: Any) -> str:
        return places.place_of(value) or "cpu"

    def diagnose_gpu(self, capability: float) -> str:
        return places.diagnose_gpu(capability)

    def normalize_place(self, place: Any) -> str:
        return places.get_place_name(place)

    def get_default_modes(self, case: Case, place: str, timing: bool) -> Sequence[str]:
        if timing:
            return ["kernel" if case.op_type else "eager"]
        scoped = place == "onednn" or any(tensor.lod or tensor.buffer for tensor in case.inputs)
        if case.op_type and scoped:  # the eager tape drops LoD and takes no prefilled outputs
            return ["kernel", "static"]
        if case.held or case.state:  # a program holds no Layer's tensors, and updates no input
            return ["eager"]
        if case.function:
            return ["eager", "static"]
        return ["kernel" if has_empty_traced_slot(case) else "traced", "static"]

    def kernel(self, case: Case, place: str, mode: str) -> Kernel:
        kernel = _build_kernel(case, place, mode)
        bare = "kernel" if mode in (*OPERATOR_MODES, "static") and case.op_type else "eager"
        if place == "cpu" or mode == bare:
            return kernel
        return FallbackChecked(kernel, _build_kernel(case, place, bare))

    def seeded(self, seed: int) -> AbstractContextManager[Any]:
        return state.seeded(seed)

    def configured(self, case: Case) -> AbstractContextManager[Any]:
        return state.configured(case.uses_tf32)

    def limit_threads(self, count: int) -> AbstractContextManager[Any]:
        # There is no getter; importing Paddle applies this variable.
        return override_setting(
            core.set_num_threads, count, int(os.environ.get("OMP_NUM_THREADS", "1"))
        )


def _build_kernel(case: Case, place: str, mode: str) -> Kernel:
    if case.op_type and mode in ("kernel", "static"):
        return OperatorKernel(case, place, mode)
    if place == "onednn":
        raise Unavailable("oneDNN is selected for an op_type, in the modes kernel and static")
    if mode == "traced":
        return TracedKernel(case, place, mode, make_traced_caller(case))
    if mode == "inplace":
        caller = make_inplace_caller(case)
        return TracedKernel(caller.case, place, mode, caller)
    assert case.function
    caller = SignatureCaller(case) if case.op_type else Caller(case, case.function)
    if mode in ("static", "pir"):
        return StaticKernel(case, place, mode, caller)
    if mode == "compiled":
        caller.function = _to_static(caller.function)
        return _CompiledKernel(case, place, mode, caller)
    return DygraphKernel(case, place, mode, caller)


class _CompiledKernel(DygraphKernel):
    def bind(self, inputs: Sequence[Tensor], wrt: Sequence[str] = ()) -> Binding:
        # In Paddle 2, freeing one run's graph clears the scope that a later run has taken over.
        if wrt and paddle.__version__.startswith("2."):
            raise Unavailable("Paddle 2 cannot be relied on to repeat a compiled backward")
        return _CompiledBinding(self, inputs, wrt)


class _CompiledBinding(DygraphBinding):
    def backward(self, output_grads: Mapping[str, Array], watch: bool = False) -> Step:
        self._rerun_forward()  # a compiled backward frees what the forward kept, retained or not
        return super().backward(output_grads, watch)


def _to_static(function: Any) -> Any:
    compiled = paddle.jit.to_static(_apply, full_graph=True)
    return lambda *args, **keywords: compiled(function, list(args), keywords)


def _apply(function: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
    """Call `function`, in a form that to_static can read: source, no *args and no closure."""
    return function(*args, **keywords)
