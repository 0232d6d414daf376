"""What eager frameworks share. A back end supplies the copies and one autodiff primitive."""

from __future__ import annotations

import math
import numbers
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from optest.arrays.dtypes import Array, is_inexact
from optest.arrays.equality import is_bitwise_equal
from optest.arrays.values import AnyArray, HostArrays, to_numpy, unwrap_arrays
from optest.backends.bands import Bands, copy_with_bands, find_band_overruns
from optest.backends.calling import Caller
from optest.backends.layouts import make_layout_view
from optest.backends.protocol import Binding, Gradients, Kernel, Result, Results, Step
from optest.backends.views import build_storage
from optest.case.case import Batched, Case, Tangent
from optest.case.tensor import Tensor, View
from optest.errors import DeclarationError, Fallback, Misplaced, Unavailable

Apply = Callable[[Sequence[Any]], dict[str, Any]]
Pullback = Callable[[Mapping[str, Any]], Callable[[], Iterable[Any]]]
NUMBERS = (numbers.Number, np.number, np.bool_)


@attrs.frozen
class TracedPullback:
    """A `Pullback`, with what the framework learnt while it traced the forward."""

    pullback: Pullback
    constant: Collection[str]  # the outputs that have no gradient
    has_undeclared_parameters: Callable[[], bool] = bool

    def __call__(self, grads: Mapping[str, Any]) -> Callable[[], Iterable[Any]]:
        return self.pullback(grads)


class EagerKernel(Kernel):
    """Runs a function on tensors that hold values. A `device_tensor` is a tensor on the place."""

    tensor_types: type | tuple[type, ...]
    least_stride = math.inf  # that `strided` can give; other views are passed as contiguous copies

    def __init__(self, case: Case, place: str, mode: str, caller: Caller | None = None) -> None:
        super().__init__(case, place, mode)
        if caller is None:
            assert case.function is not None
            caller = Caller(case, case.function)
        self.caller = caller
        self.bands: Bands | None = None  # around the last copy that `banded` made

    def copy_between_bands(self, array: Array) -> Array:
        """Make the host's copy of a tensor for `upload`, between guard bands."""
        copy, self.bands = copy_with_bands(array)
        return copy

    @abstractmethod
    def upload(self, tensor: Tensor) -> Any:
        """Make a contiguous copy on the place."""

    @abstractmethod
    def download(self, device_tensor: Any) -> Result:
        """Make a copy on the host."""

    @abstractmethod
    def vjp(
        self, apply: Apply, device_tensors: Sequence[Any], wrt: Sequence[int], nested: bool = False
    ) -> tuple[dict[str, Any], Pullback]:
        """Run the forward. Return its outputs, and what turns their gradients into a backward call.

        With `nested`, the backward will itself be differentiated.
        """

    def jvp(
        self, apply: Apply, device_tensors: Sequence[Any], tangents: Mapping[int, Any]
    ) -> dict[str, Any]:
        """Run forward mode, and return the tangents of the outputs that have one."""
        raise Unavailable(f"{self.case.backend} has none")

    def vmap(
        self, apply: Apply, device_tensors: Sequence[Any], axes: Sequence[int | None]
    ) -> dict[str, Any]:
        """Map the forward over `axes`. The outputs have theirs first."""
        raise Unavailable(f"{self.case.backend} has none")

    def snapshot(self, device_tensor: Any) -> Result:
        """Copy a result. A back end that has a `Device` leaves the copy there."""
        return self.download(device_tensor)

    def peek(self, device_tensor: Any) -> Result:
        """Read a tensor for a look that ends at once, so it may share the tensor's memory."""
        return self.download(device_tensor)

    def is_consumed(self, device_tensor: Any) -> bool:
        """Return whether the operator has taken an input's memory for its own, as by donation."""
        return False

    def strided(self, storage: Any, view: View) -> Any:
        """View a flat tensor through `view`, without a copy."""
        raise NotImplementedError

    def upload_output_grad(self, grad: Tensor, output: Any) -> Any:
        return self.upload(grad)

    def place_of(self, device_tensor: Any) -> str:
        return self.place

    def require_on_place(self, outputs: Mapping[str, Any], results: Results) -> None:
        """Raise `Fallback` if the outputs show that the work was done elsewhere.

        Integers, such as lengths and shapes, may belong on the CPU. So may a scalar beside tensors.
        """
        if self.case.is_reference and self.is_host:
            return
        where = {n: self.place_of(y) for n, y in outputs.items() if n not in self.case.state}
        if self.is_host:
            for place in set(where.values()) - {"cpu", self.place}:
                raise Misplaced(f"its outputs were computed on {place}")
            return
        floats = [name for name in where if is_inexact(results[name].dtype)]
        for name in [name for name in floats if results[name].ndim] or floats:
            if where[name] != self.place:
                place = "the CPU" if where[name] == "cpu" else where[name]
                raise Fallback(f"its outputs were computed on {place}")

    def prepare(self, device_tensors: Sequence[Any]) -> Step:
        """Prepare the forward alone, which reads as named device tensors."""
        if self.case.derivative or self.case.transform:
            return Step(bool, lambda _: self.apply(device_tensors))
        return Step(
            self.caller.prepare(device_tensors),
            lambda r: self.caller.name_returned_values(r, device_tensors),
        )

    def apply(self, device_tensors: Sequence[Any]) -> dict[str, Any]:
        """Run the case's operator, and return its results by name."""
        transform = self.case.transform
        if isinstance(transform, Batched):
            return self.vmap(self._apply_untransformed, device_tensors, transform.axes)
        if isinstance(transform, Tangent):
            names, count = [tensor.name for tensor in self.case.inputs], len(transform.wrt)
            tangents = dict(
                zip(map(names.index, transform.wrt), device_tensors[-count:], strict=True)
            )
            return self.jvp(self._apply_untransformed, device_tensors[:-count], tangents)
        return self._apply_untransformed(device_tensors)

    def _apply_untransformed(self, device_tensors: Sequence[Any]) -> dict[str, Any]:
        if not self.case.derivative:
            return self._apply_function(device_tensors)
        return self.build_pullback(device_tensors)(
            device_tensors[-len(self.case.derivative.outputs) :]
        )

    def build_pullback(self, device_tensors: Sequence[Any]) -> Apply:
        """Run the forward of a case's `derivative`. Return what takes the output gradients."""
        assert self.case.derivative
        wrt, outputs = self.case.derivative
        positions = [*map([tensor.name for tensor in self.case.inputs].index, wrt)]
        own, is_nested = device_tensors[: -len(outputs)], not self.case.transform
        _, pullback = self.vjp(self._apply_function, own, positions, is_nested)

        def pull(grads: Sequence[Any]) -> dict[str, Any]:
            found = self.call_user(pullback(dict(zip(outputs, grads, strict=True))))
            return {f"{n}@GRAD": g for n, g in zip(wrt, found, strict=True) if g is not None}

        return pull

    def _apply_function(self, device_tensors: Sequence[Any]) -> dict[str, Any]:
        return self.caller.name_returned_values(
            self.call_user(self.caller.prepare(device_tensors)), device_tensors
        )

    def bind(self, inputs: Sequence[Tensor], wrt: Sequence[str] = ()) -> Binding:
        return EagerBinding(self, inputs, wrt)

    def compute_values(self, inputs: Sequence[Tensor]) -> dict[str, Array]:
        outputs = self.apply([self.upload_with_layout(tensor) for tensor in inputs])
        return {name: result.data for name, result in self.fetch(outputs).items()}

    def fetch(self, outputs: Mapping[str, Any]) -> Results:
        """Copy the tensors and numbers among `outputs`."""
        self.finish(outputs)
        found = {name: self._fetch_one(name, value) for name, value in outputs.items()}
        return {name: result for name, result in found.items() if result}

    def finish(self, results: Any) -> None:
        """Wait for queued work, whose errors are the operator's although they come late."""
        if self.is_asynchronous:
            self.call_user(partial(self.wait, results))

    def _fetch_one(self, name: str, value: Any) -> Result | None:
        if isinstance(value, self.tensor_types):
            return self.snapshot(value)
        is_array = hasattr(value, "__array__") and not isinstance(value, type)
        if isinstance(value, NUMBERS) or (is_array and self.case.is_reference):
            return Result(np.asarray(value), differentiable=False)
        if is_array:
            raise DeclarationError(
                f"{self.case.label} returned a {type(value).__name__} for {name!r}, which is no "
                f"{self.case.backend} tensor; is `backend` right?"
            )
        return None

    def upload_with_layout(self, tensor: Tensor) -> Any:
        """Copy the tensor to the place, with the strides that its `view` asks for."""
        view = tensor.view
        if view is None or min(view.strides, default=0) < self.least_stride:
            return self.upload(tensor)
        if (storage := build_storage(tensor.data, view)) is None:
            return self.upload(tensor)
        return self.strided(self.upload(tensor.with_data(storage)), view)


class EagerBinding(Binding):
    def __init__(self, kernel: EagerKernel, inputs: Sequence[Tensor], wrt: Sequence[str]) -> None:
        self.kernel, self.tensors = kernel, inputs
        self.bands: dict[str, Bands] = {}
        self.device_tensors = [self._upload_input(tensor) for tensor in inputs]
        self.wrt = [i for i, tensor in enumerate(inputs) if tensor.name in wrt]
        self.outputs: dict[str, Any] = {}
        self.watched: dict[str, Any] = {}  # the grad_outputs that the last backward was passed
        self._grad_outputs: dict[str, Tensor] = {}
        self.pullback: Pullback | None = None

    def _upload_input(self, tensor: Tensor) -> Any:
        self.kernel.bands = None
        device_tensor = self.kernel.upload_with_layout(tensor)
        if self.kernel.bands:
            self.bands[tensor.name], self.kernel.bands = self.kernel.bands, None
        return self._track(device_tensor)

    def _track(self, device_tensor: Any) -> Any:
        simulator = self.kernel.simulator
        return simulator.track(device_tensor) if simulator else device_tensor

    def find_overruns(self) -> dict[str, str]:
        return find_band_overruns(self.bands)

    def forward(self) -> Step:
        if not self.wrt:
            call, name = self.kernel.prepare(self.device_tensors)
            return Step(call, lambda returned: self._read(name(returned)))
        # Tracing mixes optest's code with the user's, and is never timed, so it is all in `read`.
        return Step(bool, lambda _: self._read(self._run_vjp()))

    def _run_vjp(self) -> dict[str, Any]:
        outputs, self.pullback = self.kernel.vjp(self.kernel.apply, self.device_tensors, self.wrt)
        return outputs

    def _read(self, outputs: dict[str, Any]) -> Results:
        kernel = self.kernel
        results = kernel.fetch(outputs)
        self.outputs = {n: y for n, y in outputs.items() if isinstance(y, kernel.tensor_types)}
        self._dense = [name for name, result in results.items() if result.format == "dense"]
        self.form = kernel.caller.form
        self.non_numeric_results = [name for name in outputs if name not in results]
        kernel.require_on_place(self.outputs, results)
        for name in results.keys() & getattr(self.pullback, "constant", ()):
            results[name] = results[name]._replace(differentiable=False)
        return results

    def backward(self, output_grads: Mapping[str, Array], watch: bool = False) -> Step:
        assert self.pullback
        values = unwrap_arrays(output_grads)
        given = {n: Tensor(n, n, grad) for n, grad in values.items() if n in self.outputs}
        grads = {name: self._track(self._upload_grad_output(grad)) for name, grad in given.items()}
        if watch:
            self.watched, self._grad_outputs = grads, given
        return Step(self.pullback(grads), self._read_gradients)

    def _upload_grad_output(self, grad: Tensor) -> Any:
        layout = self.output_grad_layout
        if layout and (view := make_layout_view(layout, grad.shape)) and grad.name in self._dense:
            return self.kernel.upload_with_layout(grad.with_view(view))
        return self.kernel.upload_output_grad(grad, self.outputs[grad.name])

    def _read_gradients(self, gradients: Iterable[Any]) -> Gradients:
        self.kernel.finish(gradients)
        snapshot, inputs = self.kernel.snapshot, [self.tensors[i] for i in self.wrt]
        return HostArrays(
            {
                tensor.name: None if grad is None else _get_stored_values(snapshot(grad), tensor)
                for tensor, grad in zip(inputs, gradients, strict=True)
            }
        )

    def inputs(self) -> dict[str, Array]:
        return {name: to_numpy(values) for name, values in self.get_input_values().items()}

    def get_input_values(self) -> dict[str, AnyArray]:
        pairs = zip(self.tensors, self.device_tensors, strict=True)
        kept = [pair for pair in pairs if not self.kernel.is_consumed(pair[1])]
        self.reusable &= len(kept) == len(self.tensors)
        return {t.name: _get_stored_values(self.kernel.peek(x), t) for t, x in kept}

    def get_grad_outputs(self) -> dict[str, AnyArray]:
        """Omit those that are unchanged."""
        current: dict[str, AnyArray] = {}
        for name, grad in self.watched.items():
            result, given = self.kernel.peek(grad), self._grad_outputs.get(name)
            is_unchanged = given and is_bitwise_equal(result.values, given.values)
            if result.format == "dense" and not is_unchanged:
                current[name] = result.values
        return current

    def has_undeclared_parameters(self) -> bool:
        traced = self.pullback
        return isinstance(traced, TracedPullback) and traced.has_undeclared_parameters()


def _get_stored_values(result: Result, like: Tensor) -> AnyArray:
    """Return the values of `result`; if `like` is sparse, only those at its indices."""
    if like.sparsity and result.shape == like.sparsity.shape:
        return np.asarray(result.data[tuple(like.sparsity.indices)])
    return result.values
