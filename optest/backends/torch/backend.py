"""What optest needs to know of torch, apart from running an operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch

from optest.backends.common import get_custom_forward, is_apply_of, override_setting
from optest.backends.library import Library
from optest.backends.protocol import Backend, Kernel
from optest.backends.torch import compilation, devices, precision, rebuilding, settings
from optest.backends.torch.custom import REGISTERED
from optest.backends.torch.kernel import TorchKernel
from optest.backends.torch.storage import get_device
from optest.backends.torch.tensors import detach_values, read_sparse_input, to_numpy
from optest.backends.views import make_view
from optest.case.case import Case
from optest.case.tensor import Tensor
from optest.errors import DeclarationError


@lru_cache(256)
def _get_built_in_signature(function: Any) -> inspect.Signature | None:
    """Look up a built-in's parameters among the overrides that torch keeps for its own tests."""
    override = torch.overrides.get_testing_overrides().get(function)
    return inspect.signature(override) if override else None


class TorchBackend(Backend):
    name = "torch"
    modes = ("eager", "compiled")
    has_transforms = overrides_casts = True
    tensor_type, module_type = torch.Tensor, torch.nn.Module

    backward_modules = (
        "torch.fx.experimental.symbolic_shapes",
        "torch.nested._internal.nested_tensor",
    )
    transform_modules = ("torch._decomp.decompositions_for_jvp", "optest.backends.torch.abstract")

    @property
    def survives_fork(self) -> bool:  # type: ignore[override]
        return not devices.has_autograd_threads()

    def kernel(self, case: Case, place: str, mode: str) -> Kernel:
        return TorchKernel(case, place, mode)

    def library(self) -> Library:
        from optest.backends.torch.library import TorchLibrary

        return TorchLibrary()

    def version(self) -> str:
        return str(torch.__version__)

    def as_input(self, name: str, slot: str, value: Any) -> Tensor:
        if torch.nn.parameter.is_lazy(value):
            raise DeclarationError(f"{name!r} has no values yet; call its lazy module once first")
        if value.is_meta or value.is_nested or value.is_quantized:
            raise DeclarationError(
                f"{name!r} is a meta, nested or quantized tensor, not plain data"
            )
        if value.layout == torch.strided:
            view = make_view(value.shape, value.stride(), int(value.storage_offset()))
            tensor = detach_values(value).contiguous()
            if type(tensor) is not torch.Tensor:  # a subclass may not take part in other operators
                return Tensor(name, slot, to_numpy(tensor), view=view)
            return Tensor(name, slot, get_device(tensor.device).wrap(tensor), view=view)
        return read_sparse_input(name, slot, value.detach())

    def format_literal(self, values: str, dtype: str) -> str:
        return f"torch.tensor({values}, dtype=torch.{dtype})"

    def requires_gradient(self, value: Any) -> bool:
        return bool(value.requires_grad)

    def list_submodules(self, module: Any) -> Sequence[tuple[str, Any]]:
        return list(module.named_modules())

    def list_tensor_stores(self, module: Any) -> Iterable[MutableMapping[str, Any]]:
        return module._parameters, module._buffers, vars(module)

    def get_signature(self, function: Any) -> inspect.Signature | None:
        if isinstance(function, torch.nn.Module):
            function = function.forward
        elif is_apply_of(function, torch.autograd.Function):
            base = torch.autograd.Function.setup_context
            function = get_custom_forward(function, function.__self__.setup_context is base)
        elif inspect.isbuiltin(function) or inspect.ismethoddescriptor(function):
            return _get_built_in_signature(function)
        return super().get_signature(self.unwrap_function(function))

    def unwrap_function(self, function: Any) -> Any:
        definition = rebuilding.find_definition(function)
        return definition._init_fn if definition else function

    def keeps_strides(self, mode: str) -> bool:
        return True

    def places(self) -> dict[str, str]:
        return devices.get_present_places()

    def has_place(self, place: str) -> bool:
        return devices.is_usable(place)

    def make_usable(self, place: str) -> bool:
        devices.enable(place)
        return devices.is_usable(place)

    def is_trusted_place(self, place: str) -> bool:
        return get_device(devices.get_torch_device(place)).is_trusted

    def place_of(self, value: Any) -> str:
        return devices.get_place(value.device)

    def diagnose_gpu(self, capability: float) -> str:
        return devices.diagnose_gpu(capability)

    def is_built_in(self, case: Case) -> bool:
        return super().is_built_in(case) and not (
            isinstance(case.function, REGISTERED) or self.is_compiled(case)
        )

    def is_compiled(self, case: Case) -> bool:
        return compilation.is_compiled(case.function)

    def get_setup_steps(self) -> list[Callable[[], Any]]:
        steps = [partial(devices.enable, place) for place in devices.named]
        return [*steps, partial(settings.apply_settings, settings.get_settings())]

    def release_cached_memory(self) -> None:
        devices.release_cached_memory()

    def reduce_for_pickle(self, value: Any) -> tuple[Any, ...] | None:
        return compilation.reduce_compiled(value) or rebuilding.reduce_value(value)

    def with_other_seed(self, value: Any, seed: int) -> Any:
        is_one = isinstance(value, torch.Generator)
        return torch.Generator(value.device).manual_seed(seed) if is_one else None

    def seeded(self, seed: int) -> AbstractContextManager[Any]:
        return devices.seeded(seed)

    @contextmanager
    def configured(self, case: Case) -> Iterator[None]:
        compilation.reset_after_recompile_limit()
        with ExitStack() as stack:
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
            if not torch.is_grad_enabled():
                stack.enter_context(torch.enable_grad())
            if case.uses_tf32 is not None:
                stack.enter_context(precision.override_tf32(case.uses_tf32))
            if not case.is_timed and "gpu" in devices.get_present_places():
                stack.enter_context(precision.use_float32_accumulators())
            yield

    def limit_threads(self, count: int) -> Any:
        return override_setting(torch.set_num_threads, count, torch.get_num_threads())
