"""Paddle's eager tape: the modes "eager", "traced" and "compiled"."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import paddle
from paddle.base import core

from optest.arrays.dtypes import Array
from optest.arrays.values import AnyArray
from optest.backends.eager import Apply, EagerBinding, Pullback
from optest.backends.paddle import casts, places, tensors, watching
from optest.backends.paddle.state import PaddleKernel
from optest.backends.protocol import Binding, Result, Results, Step
from optest.backends.tape import TapeKernel
from optest.case.tensor import Tensor, View
from optest.errors import Unavailable, get_first_line

# The tracer hands a kernel its attributes and inputs exactly as the old schema types and lists
# them. A kernel that has since come to take a double, or a further argument, then fails.
TRACER_LIMIT = re.compile(
    r"cannot get value \(attr\) by type|Can not find (input variable|\[\w+\] in attributes)"
    r"|when construct KernelContext in dygraph"
)


class DygraphKernel(PaddleKernel, TapeKernel):
    tensor_types = core.eager.Tensor
    least_stride = 0

    @property
    def lays_out_output_grads(self) -> bool:  # type: ignore[override]
        has_views = self.place.partition(":")[0] in places.BUILT_IN
        return has_views and self.mode == "eager" and not self.case.op_type

    def bind(self, inputs: Sequence[Tensor], wrt: Sequence[str] = ()) -> Binding:
        return DygraphBinding(self, inputs, wrt)

    def call_user[T](self, call: Callable[[], T]) -> T:
        trace, override = self.cast_trace, self.case.cast_override
        if not trace or not override or self.mode != "eager":
            return super().call_user(call)
        with casts.hook_casts(override, trace):
            return super().call_user(call)

    def upload(self, tensor: Tensor) -> Any:
        if self.has_bands and self.mode != "compiled" and tensor.size and not tensor.sparsity:
            return tensors.to_eager(
                tensor.with_data(self.copy_between_bands(tensor.data)), tensors.CPU, True
            )
        if tensor.sparsity:  # making one takes a kernel, which a dtype may lack
            return self.call_user(partial(tensors.to_eager, tensor, self.device))
        return tensors.to_eager(tensor, tensors.CPU if tensor.stays_on_host else self.device)

    def strided(self, storage: Any, view: View) -> Any:
        shape, strides, offset = list(view.shape), list(view.strides), view.offset
        in_bytes = offset * storage.element_size()
        return self.call_user(partial(paddle.as_strided, storage, shape, strides, in_bytes))

    def fetch(self, outputs: Mapping[str, Any]) -> Results:
        return super().fetch(_select_written(outputs))

    def upload_output_grad(self, grad: Tensor, output: Any) -> Any:
        if output.is_sparse():
            return tensors.make_sparse_like(grad.data, output, self.device)
        return super().upload_output_grad(grad, output)

    def download(self, device_tensor: Any) -> Result:
        return tensors.read_eager(device_tensor)

    def peek(self, device_tensor: Any) -> Result:
        is_plain = device_tensor.is_dense() and device_tensor.is_contiguous()
        return (is_plain and tensors.peek(device_tensor.get_tensor())) or self.download(
            device_tensor
        )

    def place_of(self, device_tensor: Any) -> str:
        return places.place_of(device_tensor) or self.place

    def require_work_on_place(self, with_backward: bool = False) -> None:
        if self.mode == "eager":
            device_tensors = [self.upload_with_layout(tensor) for tensor in self.case.inputs]
            with watching.trace_copies() as copies:
                outputs = self.apply(device_tensors)
            watching.require_work_on_place(self.place, copies, outputs.values())

    def track(self, device_tensor: Any) -> Any:
        device_tensor.stop_gradient = False
        return device_tensor

    def is_tracked(self, device_tensor: Any) -> bool:
        return not device_tensor.stop_gradient

    def get_graph_node(self, device_tensor: Any) -> Any:
        return device_tensor.grad_fn

    def get_node_identity(self, node: Any) -> Hashable:
        return node and int(node.node_ptr())

    def list_node_parents(self, node: Any) -> Iterable[Any] | None:
        return None if node.name() == "GradNodeAccumulation" else list(node.next_functions)

    def gradients(
        self, outputs: list[Any], inputs: list[Any], grads: list[Any], nested: bool
    ) -> Callable[[], Sequence[Any]]:
        if any(tensor.is_sparse() for tensor in (*outputs, *inputs)):
            return partial(_compute_accumulated_gradients, outputs, inputs, grads)
        call = partial(
            paddle.grad, outputs, inputs, grads,
            retain_graph=True, create_graph=nested, allow_unused=True,
        )  # fmt: skip
        return partial(_with_inner_gradients, call, inputs) if self.case.held else call


class TracedKernel(DygraphKernel):
    """Runs an `op_type` through the legacy tracer, which has not kept up with every kernel."""

    def classify_error(self, error: Exception) -> Unavailable | None:
        if TRACER_LIMIT.search(str(error)):
            return Unavailable(f"Paddle's tracer cannot run this operator: {get_first_line(error)}")
        return super().classify_error(error)

    def vjp(
        self, apply: Apply, device_tensors: Sequence[Any], wrt: Sequence[int], nested: bool = False
    ) -> tuple[dict[str, Any], Pullback]:
        slots = {self.case.inputs[i].slot for i in wrt}
        for tensor, device_tensor in zip(self.case.inputs, device_tensors, strict=True):
            if tensor.slot in slots and tensor.is_inexact:
                self.track(device_tensor)  # it crashes if only part of a list requires a gradient
        return super().vjp(apply, device_tensors, wrt, nested)


def _with_inner_gradients(call: Callable[[], Sequence[Any]], inputs: list[Any]) -> list[Any]:
    """Add what a backward within the backward, as in `recompute`, has left in `.grad`."""
    totals = []
    for tensor, outer in zip(inputs, call(), strict=True):
        if (inner := tensor.grad) is not None:
            outer = inner.clone() if outer is None else outer + inner
            tensor.clear_gradient(False)
        totals.append(outer)
    return totals


def _compute_accumulated_gradients(
    outputs: list[Any], inputs: list[Any], grads: list[Any]
) -> list[Any]:
    """Take gradients through `.grad`, since paddle.grad crashes on sparse tensors."""
    paddle.autograd.backward(outputs, grads)
    return [tensor.grad for tensor in inputs]


class DygraphBinding(EagerBinding):
    stale = False

    def _read(self, outputs: dict[str, Any]) -> Any:
        return super()._read(_select_written(outputs))

    def get_input_values(self) -> dict[str, AnyArray]:
        """Omit the inputs that an operator's function returns, having worked in place."""
        arrays = super().get_input_values()
        outputs = [
            y for y in self.outputs.values() if self.kernel.case.op_type and y._is_initialized()
        ]
        for tensor, device_tensor in zip(self.tensors, self.device_tensors, strict=True):
            if device_tensor._is_initialized() and any(
                y is device_tensor or y._is_shared_buffer_with(device_tensor) for y in outputs
            ):
                del arrays[tensor.name]
        return arrays

    def backward(self, output_grads: Mapping[str, Array], watch: bool = False) -> Step:
        if any(tensor.is_sparse() for tensor in (*self.device_tensors, *self.outputs.values())):
            self._rerun_forward()  # adding a second sparse gradient onto the first crashes
        step = super().backward(output_grads)
        return (
            self._add_grad_output_hook(step, list(output_grads))
            if watch and self.reusable
            else step
        )

    def _rerun_forward(self) -> None:
        """Rerun the forward on new leaves, for a backward that cannot run twice on one graph."""
        self.reusable = False
        if self.stale:
            self.device_tensors = [
                self.kernel.upload_with_layout(tensor) for tensor in self.tensors
            ]
            self.kernel.reseed()
            self.outputs = self._run_vjp()
        self.stale = True

    def _add_grad_output_hook(self, step: Step, names: Sequence[str]) -> Step:
        """Add a hook that keeps the copy of the output gradient which the backward is handed."""
        outputs = [self.outputs[name] for name in names if name in self.outputs]
        # An output that feeds another receives more than the gradient given for it.
        if len(names) > 1 or not outputs or outputs[0].stop_gradient or outputs[0].is_leaf:
            return step

        def store_grad_output(grad: Any) -> None:
            self.watched = {names[0]: grad}

        def call() -> Any:
            hook = outputs[0].register_hook(store_grad_output)
            try:
                return step.call()
            finally:
                hook.remove()

        return Step(call, step.read)


def _select_written(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the optional outputs, which come back as tensors with no storage."""
    return {name: y for name, y in outputs.items() if not _is_unwritten(y)}


def _is_unwritten(output: Any) -> bool:
    if not isinstance(output, core.eager.Tensor) or output._is_initialized():
        return False
    return 0 not in output.shape or not output.is_dense()
