"""Detects the fallbacks to the CPU that executors hide, by first running a mode that shows them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from optest.arrays.dtypes import Array, Precision
from optest.arrays.values import AnyArray
from optest.backends.paddle import places, registry, state
from optest.backends.paddle.static import StaticKernel
from optest.backends.protocol import Binding, Kernel, Step
from optest.case.tensor import Tensor
from optest.errors import Fallback, Unavailable


class FallbackChecked(state.PaddleKernel):
    """Runs `kernel`, once the same work has stayed on the place in the `bare` mode."""

    def __init__(self, kernel: Kernel, bare: Kernel) -> None:
        super().__init__(kernel.case, kernel.place, kernel.mode)
        self.kernel, self.bare = kernel, bare
        self.backward_includes_forward = kernel.backward_includes_forward
        self.writes_every_output = kernel.writes_every_output
        self.tracer = state.get_current_tracer()
        self.seen: set[tuple[str, ...]] = set()

    @property
    def compute_precision(self) -> Precision | None:
        return self.kernel.compute_precision

    def activate(self) -> AbstractContextManager[Any]:
        return self.kernel.activate()

    def bind(self, inputs: Sequence[Tensor], wrt: Sequence[str] = ()) -> Binding:
        self.require_no_fallback(inputs, (), {})
        return FallbackCheckedBinding(self, inputs, wrt)

    def require_no_fallback(
        self, inputs: Sequence[Tensor], wrt: Sequence[str], grads: Mapping[str, Array]
    ) -> None:
        """Raise `NoKernel` unless the place runs the forward, and any backward, by itself."""
        if tuple(wrt) in self.seen:
            return
        with state.with_tracer(self.tracer), state.seeded(self.case.seed), self.bare.activate():
            binding = self.bare.bind(inputs, wrt)
            self.bare.run_step(binding.forward())
            if grads:
                self.bare.run_step(binding.backward(grads))
        _require_not_black_listed(self.kernel, wrt, grads)
        self.seen.add(tuple(wrt))


def _require_not_black_listed(
    kernel: Kernel, wrt: Sequence[str], grads: Mapping[str, Array]
) -> None:
    """Raise if a program would skip a plug-in's black-listed kernel, which eager mode runs."""
    listed = places.get_black_list(kernel.place)
    if listed and kernel.mode == "compiled":
        raise Unavailable("CUSTOM_DEVICE_BLACK_LIST could send a compiled function to the CPU")
    if listed and isinstance(kernel, StaticKernel):
        for op in kernel.get_graph(wrt, grads).program.global_block().ops:
            name = op.type if hasattr(op, "type") else op.name().removeprefix("pd_op.")
            if not listed.isdisjoint(registry.get_kernel_names(name)):
                raise Fallback(f"its {name} kernel is in CUSTOM_DEVICE_BLACK_LIST")


class FallbackCheckedBinding(Binding):
    def __init__(
        self, owner: FallbackChecked, inputs: Sequence[Tensor], wrt: Sequence[str]
    ) -> None:
        self.owner, self.tensors, self.wrt = owner, inputs, wrt
        self.inner = owner.kernel.bind(inputs, wrt)

    def forward(self) -> Step:
        return self.inner.forward()

    def backward(self, output_grads: Mapping[str, Array], watch: bool = False) -> Step:
        self.owner.require_no_fallback(self.tensors, self.wrt, output_grads)
        return self.inner.backward(output_grads, watch)

    def inputs(self) -> dict[str, Array]:
        return self.inner.inputs()

    def get_grad_outputs(self) -> Mapping[str, AnyArray]:
        return self.inner.get_grad_outputs()

    def has_undeclared_parameters(self) -> bool:
        return self.inner.has_undeclared_parameters()
