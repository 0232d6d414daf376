"""Kernels on NumPy arrays, such as those behind ctypes, CuPy or Triton."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np

from optest.arrays.dtypes import is_inexact
from optest.backends import views
from optest.backends.bands import AllocationGuard
from optest.backends.calling import build_arguments
from optest.backends.eager import Apply, EagerKernel, Pullback, TracedPullback
from optest.backends.numpy_allocations import BandedAllocations
from optest.backends.numpy_rounding import NumpySimulator
from optest.backends.protocol import Backend, Kernel, Result
from optest.case import tree
from optest.case.case import Call, Callee, Case
from optest.case.tensor import Tensor, View
from optest.errors import DeclarationError

KEPT_BELOW_BYTES, KEPT_BLOCKS = 1024, 7
SCALAR_BYTES = (4, 8)


class NumpyKernel(EagerKernel):
    tensor_types = (np.ndarray, np.generic, int, float, complex)
    least_stride = -math.inf
    simulator_type = NumpySimulator

    def make_allocation_guard(self) -> AllocationGuard | None:
        return BandedAllocations()

    def upload(self, tensor: Tensor) -> Any:
        return (
            tensor.as_numpy()
            if tensor.sparsity or tensor.lod
            else self.copy_between_bands(tensor.data)
        )

    def poison_fresh_memory(self) -> AbstractContextManager[Any]:
        # NumPy keeps a few small blocks of each size for itself, which malloc never sees again.
        sizes = {t.data.nbytes for t in self.case.inputs}.union(SCALAR_BYTES)
        for size in (size for size in sizes if size < KEPT_BELOW_BYTES):
            blocks = [np.empty(size, np.uint8) for _ in range(KEPT_BLOCKS)]
            for block in blocks:
                block.fill(0xFF)
        return super().poison_fresh_memory()

    def strided(self, storage: Any, view: View) -> Any:
        return views.strided(storage, view)

    def reseed(self) -> None:
        np.random.seed(self.case.seed)

    def download(self, device_tensor: Any) -> Result:
        return Result(np.array(device_tensor, order="C"))

    def peek(self, device_tensor: Any) -> Result:
        return Result(np.asarray(device_tensor))

    def vjp(
        self, apply: Apply, device_tensors: Sequence[Any], wrt: Sequence[int], nested: bool = False
    ) -> tuple[dict[str, Any], Pullback]:
        case, backward = self.case, self.case.backward
        if backward is None:
            raise DeclarationError(
                "gradients on this back end need backward(*inputs, *output_grads)"
            )
        pairs = zip(case.inputs, device_tensors, strict=True)
        outputs = apply([self._copy(t, r) if t.name in case.inplace else r for t, r in pairs])
        floats = [name for name, y in outputs.items() if is_inexact(np.asarray(y).dtype)]
        # The inputs that it updates get an output gradient only if it returns no float.
        floats = [name for name in floats if name not in case.state] or floats
        args, keywords = build_arguments(backward.call, self.caller.map_by_name(device_tensors))
        keywords |= self._select_attributes(backward)

        def pullback(grads: Mapping[str, Any]) -> Callable[[], Iterable[Any]]:
            given = [grads[n] if n in grads else np.zeros_like(outputs[n]) for n in floats]
            call = partial(backward.function, *args, *given, **keywords)
            return lambda: self._select_gradients(call(), backward.call, wrt)

        return outputs, TracedPullback(pullback, outputs.keys() - floats)

    def _copy(self, like: Tensor, device_tensor: Any) -> Any:
        return self.upload_with_layout(like) if like.view or like.lod else device_tensor.copy()

    def _select_attributes(self, backward: Callee) -> dict[str, Any]:
        """Select the attributes that `backward` asks for."""
        if not self.case.attributes:
            return {}
        parameters = inspect.signature(backward.function).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        return {
            k: v for k, v in self.case.copy_attributes().items() if takes_all or k in parameters
        }

    def _select_gradients(self, returned: Any, call: Call, wrt: Sequence[int]) -> Iterator[Any]:
        """Yield the gradients of `wrt` from what `backward` returned, once they are read."""
        inputs = {tensor.name: tensor for tensor in self.case.operands}
        pairs = _pair_by_structure(returned, call) or _pair_by_count(returned, call, inputs)
        for name in (self.case.inputs[i].name for i in wrt):
            parts = [grad for owner, grad in pairs if owner == name and grad is not None]
            yield sum(parts[1:], parts[0]) if parts else None  # it may be passed twice


def _pair_by_structure(returned: Any, call: Call) -> list[tuple[str, Any]] | None:
    """Pair inputs with gradients that are nested as the arguments are, or keyed by their names."""
    arguments = dict([*call.positional, *call.keywords])
    if isinstance(returned, Mapping) and returned.keys() <= arguments.keys():
        returned = [returned.get(name) for name in arguments]
    elif len(arguments) == 1 and isinstance(returned, Mapping):
        returned = [returned]
    if not isinstance(returned, (tuple, list)) or len(returned) != len(arguments):
        return None
    return _match_gradients(arguments.values(), returned)


def _match_gradients(nodes: Any, grads: Any) -> list[tuple[str, Any]] | None:
    pairs = []
    for node, grad in zip(nodes, grads, strict=True):
        items = tree.get_children(grad)
        if isinstance(node, tree.Leaf) and items is None:
            pairs.append((node.name, grad))
        elif not isinstance(node, tree.Constant) and grad is not None:
            if not isinstance(node, tree.Branch) or items is None:
                return None
            keyed = isinstance(grad, Mapping) and isinstance(node.like, Mapping)
            inner = [grad.get(key) for key in node.like] if keyed else [each for _, each in items]
            if (
                len(inner) != len(node.children)
                or (more := _match_gradients(node.children, inner)) is None
            ):
                return None
            pairs += more
    return pairs


def _pair_by_count(
    returned: Any, call: Call, inputs: Mapping[str, Tensor]
) -> list[tuple[str, Any]]:
    """Pair inputs with gradients in order: one for every input, or for every float input."""
    grads = [grad for _, grad in tree.iterate_leaves(returned)]
    names = [n for _, node in (*call.positional, *call.keywords) for n in tree.get_leaf_names(node)]
    for owners in (names, [name for name in names if inputs[name].is_inexact]):
        if len(owners) == len(grads):
            return list(zip(owners, grads, strict=True))
    if returned is None:
        return []
    raise DeclarationError(
        f"backward returned {len(grads)} gradient(s) for {len(names)} input(s); "
        "return None for an input that has none"
    )


class NumpyBackend(Backend):
    name = "numpy"
    has_autodiff = checks_dtypes = False

    def kernel(self, case: Case, place: str, mode: str) -> Kernel:
        return NumpyKernel(case, place, mode)

    def version(self) -> str:
        return np.__version__

    def keeps_strides(self, mode: str) -> bool:
        return True

    def with_other_seed(self, value: Any, seed: int) -> Any:
        if isinstance(value, np.random.Generator):
            return np.random.Generator(type(value.bit_generator)(seed))
        return np.random.RandomState(seed) if isinstance(value, np.random.RandomState) else None

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        before: Any = np.random.get_state(legacy=False)
        if "key" in before["state"]:  # a list is put back five times as fast as an array
            before["state"]["key"] = before["state"]["key"].tolist()
        np.random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(before)

    def resolve(self, case: Case) -> Case:
        if case.backward and case.repeat > 1:
            raise DeclarationError("backward cannot be chained by repeat; loop inside python_api")
        return super().resolve(case)


BACKEND = NumpyBackend()
