"""Runs a function on torch's tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from optest.backends.bands import AllocationGuard
from optest.backends.calling import Caller
from optest.backends.common import FLUSHED_BYTES, override_setting, start_event_clock
from optest.backends.eager import Apply
from optest.backends.protocol import Binding, Finding, Result
from optest.backends.tape import TapeKernel
from optest.backends.torch import compilation, devices, transforms
from optest.backends.torch.allocations import BandedAllocations
from optest.backends.torch.autocast import AutocastHook, list_compiled_regions
from optest.backends.torch.casts import CastMode
from optest.backends.torch.rounding import TorchSimulator
from optest.backends.torch.settings import set_deterministic_algorithms
from optest.backends.torch.storage import TorchDevice, get_device
from optest.backends.torch.tensors import FORMATS, detach_values, make_sparse_tensor, to_numpy
from optest.backends.torch.watching import PlaceWatcher
from optest.backends.views import get_storage_length
from optest.case import tree
from optest.case.case import Case
from optest.case.tensor import Tensor, View
from optest.errors import NoKernel, Refusal, Unavailable, get_first_line

NO_KERNEL = re.compile(r"not implemented for '|Could not run '.*' with arguments from the")
INCOMPATIBLE_VIEW = "view size is not compatible with input tensor's size and stride"


class TorchKernel(TapeKernel):
    tensor_types = torch.Tensor
    least_stride = 0

    def __init__(self, case: Case, place: str, mode: str) -> None:
        assert case.function is not None
        function = case.function
        if mode == "compiled":
            function = torch.compile(function, dynamic=False)
        super().__init__(case, place, mode, Caller(case, function))
        self.device = devices.get_torch_device(place)
        self.storage = get_device(self.device)
        self.simulator_type = None if self.defers_work else TorchSimulator
        self.lays_out_output_grads = mode == "eager"

    @property
    def _is_compiled(self) -> bool:
        return self.mode == "compiled" or compilation.is_compiled(self.case.function)

    def bind(self, inputs: Sequence[Tensor], wrt: Sequence[str] = ()) -> Binding:
        if self._is_compiled and not self.case.disables_autocast:
            run = partial(self._run_and_reseed, inputs)
            for precision in list_compiled_regions(self.case.function, self.device.type, run):
                self.record_autocast(precision)
        return super().bind(inputs, wrt)

    def _run_and_reseed(self, inputs: Sequence[Tensor]) -> None:
        try:
            self.compute_values(inputs)
        finally:
            if self.case.reseeds:
                self.reseed()

    def upload(self, tensor: Tensor) -> torch.Tensor:
        if tensor.sparsity:
            return make_sparse_tensor(tensor, tensor.sparsity, self.device)
        return self._copy_to(self._get_storage(tensor), tensor)

    def _get_storage(self, tensor: Tensor) -> TorchDevice:
        return get_device(devices.CPU) if tensor.stays_on_host else self.storage

    def _copy_to(self, storage: TorchDevice, tensor: Tensor) -> torch.Tensor:
        copy, self.bands = storage.allocate(tensor.shape, tensor.dtype)
        if storage.is_trusted:
            return copy.copy_(tensor.values.to_device(storage))
        return copy.copy_(get_device(devices.CPU).upload(tensor.data))

    def upload_with_layout(self, tensor: Tensor) -> Any:
        view, storage = tensor.view, self._get_storage(tensor)
        if view is None or not storage.is_trusted:
            return super().upload_with_layout(tensor)
        if view.shape == tensor.shape and min(view.strides, default=0) >= self.least_stride:
            memory, self.bands = storage.allocate((get_storage_length(view),), tensor.dtype)
            if storage.fill_view(memory, view, tensor.values.to_device(storage)):
                return self.strided(memory, view)
        return self.upload(tensor)

    def upload_output_grad(self, grad: Tensor, output: Any) -> torch.Tensor:
        dense = self._copy_to(get_device(output.device), grad)
        if output.layout == torch.strided:
            return dense
        stored = output.detach().to_sparse_coo().coalesce()
        masked: torch.Tensor = dense.sparse_mask(stored).to_sparse(layout=output.layout)
        return masked

    def download(self, device_tensor: Any) -> Result:
        result = self.peek(device_tensor)
        return result._replace(values=np.array(result.data))

    def snapshot(self, device_tensor: Any) -> Result:
        if not _can_stay_on_device(device_tensor):
            return self.download(device_tensor)
        return self.peek(device_tensor.detach().clone(memory_format=torch.contiguous_format))

    def peek(self, device_tensor: Any) -> Result:
        if _can_stay_on_device(device_tensor):
            return Result(get_device(device_tensor.device).wrap(detach_values(device_tensor)))
        if (layout := device_tensor.layout) == torch.strided:
            return Result(np.asarray(to_numpy(device_tensor), order="C"))
        dense = np.asarray(to_numpy(device_tensor.detach().to_dense()), order="C")
        return Result(dense, format=FORMATS.get(layout, str(layout)))

    def strided(self, storage: Any, view: View) -> Any:
        return storage.as_strided(*view).detach()  # a leaf of its own, to autograd

    def make_writable_copy(self, leaf: Any, like: Tensor) -> Any:
        if leaf.layout != torch.strided or not like.view or 0 in like.view.strides:
            return leaf.clone()
        return self.upload_with_layout(like).copy_(leaf)  # clone() would close the gaps of a view

    def place_of(self, device_tensor: Any) -> str:
        return "cpu" if device_tensor.is_cpu else devices.get_place(device_tensor.device)

    def require_work_on_place(self, with_backward: bool = False) -> None:
        eager, inputs = TorchKernel(self.case, self.place, "eager"), self.case.inputs
        device_tensors = [eager.upload_with_layout(tensor) for tensor in inputs]
        with compilation.force_eager(), PlaceWatcher(self.place) as watcher:
            outputs = [y for y in eager.apply(device_tensors).values() if torch.is_tensor(y)]
        watcher.require_work_on_place(outputs)
        if with_backward and not any(tensor.sparsity for tensor in inputs):
            with compilation.force_eager(), suppress(Refusal):  # the check reports a refusal
                eager._require_backward_on_place()

    def _require_backward_on_place(self) -> None:
        case, edge = self.case, torch.autograd.graph.get_gradient_edge
        device_tensors = [self.upload_with_layout(tensor) for tensor in case.inputs]
        pairs = zip(case.inputs, device_tensors, strict=True)
        leaves = [self.track(x) for t, x in pairs if t.is_inexact and t.name not in case.inplace]
        outputs = [y for y in self.apply(device_tensors).values() if getattr(y, "grad_fn", None)]
        ones = [torch.ones_like(y) for y in outputs]
        # Given edges in place of tensors, torch leaves the watcher on for the backward.
        ends = [*map(edge, outputs)], [*map(edge, leaves)]
        with PlaceWatcher(self.place) as watcher:
            gradients = self.call_user(partial(torch.autograd.grad, *ends, ones, allow_unused=True))
        watcher.require_work_on_place([grad for grad in gradients if grad is not None])

    def track(self, device_tensor: Any) -> Any:
        return device_tensor.requires_grad_()

    def is_tracked(self, device_tensor: Any) -> bool:
        return bool(device_tensor.requires_grad)

    def get_graph_node(self, device_tensor: Any) -> Any:
        if device_tensor.grad_fn is None and device_tensor.layout != torch.strided:
            return device_tensor.clone().grad_fn.next_functions[0][
                0
            ]  # torch's own way needs a view
        return torch.autograd.graph.get_gradient_edge(device_tensor).node

    def get_node_identity(self, node: Any) -> Hashable:
        return id(node)

    def list_node_parents(self, node: Any) -> Iterable[Any] | None:
        is_parameter = hasattr(node, "variable") and not node.next_functions
        return None if is_parameter else [parent for parent, _ in node.next_functions]

    def gradients(
        self, outputs: list[Any], inputs: list[Any], grads: list[Any], nested: bool
    ) -> Callable[[], Sequence[Any]]:
        return partial(_compute_gradients, outputs, inputs, grads, nested)

    def jvp(
        self, apply: Apply, device_tensors: Sequence[Any], tangents: Mapping[int, Any]
    ) -> dict[str, Any]:
        if self.defers_work:  # torch crashes as it attaches a tangent to a tensor with no storage
            raise Unavailable(f"torch has none on {self.place}")
        self._require_uncompiled()
        return transforms.jvp(apply, device_tensors, tangents)

    def vmap(
        self, apply: Apply, device_tensors: Sequence[Any], axes: Sequence[int | None]
    ) -> dict[str, Any]:
        self._require_uncompiled()
        if not self.case.derivative:
            return transforms.vmap(apply, device_tensors, axes)
        # Only the backward is mapped, so the forward must run outside, where it can be tracked.
        pull, count = self.build_pullback(device_tensors), len(self.case.derivative.outputs)
        return transforms.vmap(pull, device_tensors[-count:], axes[-count:])

    def _require_uncompiled(self) -> None:
        if compilation.is_compiled(self.case.function):
            raise Unavailable("the function is compiled, and a transform would run it eagerly")

    def check_abstract_results(self, is_thorough: bool) -> Iterable[Finding]:
        from optest.backends.torch.abstract import iterate_findings

        return iterate_findings(self, is_thorough)

    def call_user[T](self, call: Callable[[], T]) -> T:
        trace, override = self.cast_trace, self.case.cast_override
        if not trace or not override:
            return super().call_user(call)
        with CastMode(override, trace).activate():
            result = super().call_user(call)
        # The mode runs a compiled function eagerly, so all later runs must be eager too.
        trace.has_cast |= self._is_compiled
        return result

    def poison_fresh_memory(self) -> AbstractContextManager[Any]:
        if self.is_host or torch.are_deterministic_algorithms_enabled():
            return super().poison_fresh_memory()
        # Only with deterministic algorithms does torch fill what `empty` returns.
        return override_setting(set_deterministic_algorithms, (True, True), (False, False))

    def make_allocation_guard(self) -> AllocationGuard | None:
        return None if self.defers_work or self.mode != "eager" else BandedAllocations(self.device)

    @contextmanager
    def activate(self) -> Iterator[None]:
        caller = self.case.function if self.mode == "eager" else None
        report = None if self.case.disables_autocast else self.record_autocast
        autocast = AutocastHook(self.device.type, report)
        with devices.make_current(self.device), compilation.keep_compiled(caller), autocast:
            yield

    def reseed(self) -> None:
        devices.seed_generators(self.case.seed, self.device)

    def classify_error(self, error: Exception) -> Unavailable | None:
        has_no_rule = isinstance(error, NotImplementedError) or transforms.HAS_NO_RULE.search(
            str(error)
        )
        if self.case.transform and has_no_rule:
            return Unavailable(get_first_line(error))
        is_missing = isinstance(error, RuntimeError) and NO_KERNEL.search(str(error))
        return NoKernel(get_first_line(error)) if is_missing else None

    def is_layout_error(self, error: BaseException | None) -> bool:
        return isinstance(error, RuntimeError) and INCOMPATIBLE_VIEW in str(error)

    @property
    def defers_work(self) -> bool:
        return not self.is_host and not devices.is_accelerator(self.device)

    def wait(self, result: Any) -> None:
        if devices.is_accelerator(self.device):
            return torch.accelerator.synchronize(self.device)
        for _, value in tree.iterate_leaves(result):
            if torch.is_tensor(value):
                value.cpu()
        return None

    def start_device_clock(self) -> Callable[[], float] | None:
        if not devices.is_accelerator(self.device):
            return None
        return start_event_clock(*(torch.Event(self.device, enable_timing=True) for _ in range(2)))

    def cache_flusher(self) -> Callable[[], Any]:
        memory = torch.empty(FLUSHED_BYTES // 4, dtype=torch.int32, device=self.device)
        return lambda: memory.zero_()[:1]  # a device that defers its work has this fetched


def _can_stay_on_device(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and get_device(tensor.device).is_trusted


def _compute_gradients(
    outputs: list[Any], inputs: list[Any], grads: list[Any], nested: bool
) -> Sequence[Any]:
    try:
        return torch.autograd.grad(outputs, inputs, grads, True, nested, allow_unused=True)
    except RuntimeError as error:
        if "use_reentrant" not in str(error):
            raise
    # A re-entrant checkpoint runs a backward of its own, which only works through `.grad`.
    for tensor in inputs:
        tensor.grad = None
    torch.autograd.backward(outputs, grads, retain_graph=True)
    return [tensor.grad for tensor in inputs]
