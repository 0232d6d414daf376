"""Presents a kernel as a function from one vector to another, for finite differences."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from optest.arrays.blocks import get_max_abs
from optest.arrays.dtypes import EPS32, EPS64, FLOAT64, Array, cast_array, upcast, upcast_dtype
from optest.arrays.elementwise import MAX_HOST_SIZE
from optest.arrays.packing import Segment, VectorLayout
from optest.arrays.values import (
    AnyArray,
    HostArrays,
    TensorValues,
    cast_values,
    to_numpy,
    unwrap_arrays,
)
from optest.case.case import Case
from optest.case.names import select_tensors
from optest.case.tensor import Tensor
from optest.comparison import Arithmetic, Trace
from optest.differentiation import Function, Pullback
from optest.errors import CheckFailure, DeclarationError, Refusal, make_unknown_name_error
from optest.execution.failures.gradient import WrongGradientMetadata
from optest.execution.oracles import Oracle, make_self_oracle, rerun_in_float32
from optest.execution.run import Run

type Arrays = Mapping[str, Array]
type Values = Mapping[str, AnyArray]
type Projection = Callable[[Array], Array]

# An output that rounding errors of this size change by this fraction is decided by them.
ABSORPTION_ROUNDING, MAX_ROUNDING_EFFECT = 2.0**-40, 1e-5
STRUCTURES: dict[str, Projection] = {
    "symmetric": lambda a: (a + np.swapaxes(a, -1, -2)) / 2,
    "hermitian": lambda a: (a + np.swapaxes(a, -1, -2).conj()) / 2,
    "lower": np.tril,
    "upper": np.triu,
}


def parse_structure(
    structure: Mapping[str, Any], inputs: Sequence[Tensor]
) -> dict[str, Projection]:
    """Return the projection for each input that `structure` constrains."""
    projections = {}
    for key, kind in structure.items():
        if not callable(kind) and kind not in STRUCTURES:
            raise make_unknown_name_error("structure", kind, STRUCTURES)
        for name in select_tensors(key, inputs, "structure input"):
            shape = next(tensor.shape for tensor in inputs if tensor.name == name)
            needs_square = kind in ("symmetric", "hermitian")
            if not callable(kind) and (len(shape) < 2 or (needs_square and shape[-1] != shape[-2])):
                raise DeclarationError(f"{name!r} has shape {list(shape)} and cannot be {kind}")
            projections[name] = kind if callable(kind) else STRUCTURES[kind]
    return projections


class KernelFunction(Function):
    """The map from the inputs `wrt` to `output_names`, at the forward `run` that tracks them.

    `missing_gradients` collects the inputs for which a backward has returned no gradient.
    """

    input_values: Mapping[str, TensorValues]

    def __init__(
        self,
        run: Run,
        wrt: Sequence[str],
        output_names: Sequence[str],
        structure: Mapping[str, Projection],
    ) -> None:
        self.run, self.kernel, self.wrt, self.structure = run, run.kernel, wrt, structure
        self.input_values = {t.name: t.values for t in run.inputs if t.name in wrt}
        self.output_values = {name: run.results[name].values for name in output_names}
        self.inputs = VectorLayout(self.input_values)
        self.outputs = VectorLayout(self.output_values)
        self.output_names, self.compute_precision = output_names, run.compute_precision
        self.eps, self.repeat_count = self.backward_eps, run.case.repeat
        self.is_under_test = run.case.label != "reference"
        self.missing_gradients: set[str] = set()
        self.ignored_outputs: Array | None = None  # flags; finite differences see zeros there
        self._cached_backward: tuple[Arrays, Arrays] | None = None

    def with_run(self, run: Run) -> KernelFunction:
        """Return the same map at another `run`."""
        return KernelFunction(run, self.wrt, self.output_names, self.structure)

    def is_upcast_of(self, case: Case) -> bool:
        return self.run.case.dtype != case.dtype

    def computes_in_float64(self) -> bool:
        return make_self_oracle(self.run).computes_in_float64(self.wrt)

    def get_float_inputs(self) -> Values:
        """Return all float inputs, including those that are not differentiated."""
        return {tensor.name: tensor.values for tensor in self.run.inputs if tensor.is_inexact}

    def pack_outputs(self, arrays: Arrays) -> Array:
        """Pack `arrays`, which replace the outputs and may have other dtypes, in float64."""
        parts = self.outputs.parts
        return self.outputs.pack(
            {part.name: cast_array(arrays[part.name], upcast_dtype(part.dtype)) for part in parts}
        )

    def project_inputs(self, arrays: Values) -> dict[str, Any]:
        """Project the perturbation of each input in `structure` onto that structure."""
        projected = dict(arrays)
        for name in self.structure.keys() & arrays.keys() & self.input_values.keys():
            project, primal = self.structure[name], upcast(self.primals[name])
            values = primal - project(primal) + project(upcast(to_numpy(arrays[name])))
            projected[name] = cast_array(values, arrays[name].dtype)
        return projected

    def _unpack_inputs(self, x: Array) -> list[Tensor]:
        arrays = self.project_inputs(self.inputs.unpack(x))
        return [t.with_data(arrays[t.name]) if t.name in arrays else t for t in self.run.inputs]

    def __call__(self, x: Array) -> Array:
        outputs = self.run.compute_values(self._unpack_inputs(x), self.output_names)
        return self._zero_ignored(self.outputs.pack(outputs))

    def _zero_ignored(self, y: Array) -> Array:
        return y if self.ignored_outputs is None else np.where(self.ignored_outputs, 0, y)

    def ignore_absorbed_outputs(self) -> bool:
        """Ignore outputs that even float64's rounding decides. Return whether there are any.

        A sum with a mask of -1e38 absorbs its other term, so no step changes such an output.
        """
        if self.eps > EPS64 or self.ignored_outputs is not None or not self.kernel.simulator_type:
            return False
        rounding = Arithmetic(FLOAT64).make_rounding(ABSORPTION_ROUNDING, 1)
        try:
            with self.kernel.simulate_rounding(rounding, Trace()):
                y = self.outputs.pack(HostArrays(self.compute_outputs({})))
        except Refusal:
            return False
        is_absorbed = np.abs(y - self.value) > MAX_ROUNDING_EFFECT * get_max_abs(self.value)
        # An unwritten or accumulating output changes without the simulation too.
        is_absorbed &= self(self.point) == self.value
        if is_absorbed.all() or not is_absorbed.any():
            return False
        self.ignored_outputs = is_absorbed
        return True

    def compute_outputs(self, values: Values) -> Values:
        results = self.run.rerun_with_values(self.project_inputs(values)).results
        if not results.keys() >= set(self.output_names):
            raise Refusal("which results there are depends on the values of the inputs")
        return {name: results[name].values for name in self.output_names}

    def linearize(self, x: Array) -> tuple[Array, Pullback]:
        run = self.run if x is self.point else self.run.again(self._unpack_inputs(x), self.run.wrt)
        y = self.outputs.pack({name: run.results[name].data for name in self.output_names})

        def pull_back(vector: Array) -> Array:
            grad_outputs = self.outputs.unpack(self._zero_ignored(vector))
            return self.inputs.pack(self.compute_gradients(grad_outputs, run))

        return self._zero_ignored(y), pull_back

    def get_cached_gradients(self, grad_outputs: Arrays) -> Arrays:
        """Return the gradients at the declared point, and run the backward only if they are new."""
        if self._cached_backward is None or self._cached_backward[0] is not grad_outputs:
            self._cached_backward = grad_outputs, self.compute_gradients(grad_outputs)
        return self._cached_backward[1]

    def compute_gradients_at(
        self, values: Values, grad_outputs: Arrays, in_float32: bool = False
    ) -> Arrays:
        """Run the forward and the backward, with `values` in place of some float inputs."""
        if in_float32:
            run = rerun_in_float32(self.run, HostArrays(values))
        else:
            run = self.run.rerun_with_values(self.project_inputs(values), self.run.wrt)
        return self.with_run(run).compute_gradients(grad_outputs)

    def compute_gradients(
        self, grad_outputs: Arrays, run: Run | None = None, watch: bool = False, layout: str = ""
    ) -> Arrays:
        """Return each gradient in its input's dtype. A missing one is zeros."""
        values, parts = unwrap_arrays(grad_outputs), self.outputs.parts
        converted = HostArrays({p.name: _fit_to_output(values[p.name], p) for p in parts})
        gradients = unwrap_arrays((run or self.run).backward(converted, watch, layout))
        return HostArrays({n: self._validate_gradient(n, gradients[n]) for n in self.input_values})

    def _validate_gradient(self, name: str, gradient: AnyArray | None) -> AnyArray:
        primal = self.input_values[name]
        if gradient is None:
            self.missing_gradients.add(name)
            return np.zeros(primal.shape, primal.dtype)
        if (gradient.shape, gradient.dtype) != (primal.shape, primal.dtype):
            metadata = gradient.shape, str(gradient.dtype), primal.shape, str(primal.dtype)
            raise CheckFailure(WrongGradientMetadata(self.kernel.route, name, *metadata))
        if name in self.structure:
            return cast_array(self.structure[name](upcast(to_numpy(gradient))), primal.dtype)
        return to_numpy(gradient) if gradient.size <= MAX_HOST_SIZE else gradient


def _fit_to_output(values: AnyArray, output: Segment) -> AnyArray:
    """Another route may give an output another dtype, or one axis in place of none."""
    if values.shape != output.shape:
        values = to_numpy(values).reshape(output.shape)
    return cast_values(values, output.dtype)


class ReferenceFunction(KernelFunction):
    """Pairs the backward of `native` with the float64 forward of `reference`."""

    def __init__(self, native: KernelFunction, reference: Oracle) -> None:
        super().__init__(native.run, native.wrt, native.output_names, native.structure)
        self.eps, self.reference = reference.eps, reference
        self.missing_gradients = native.missing_gradients
        self.output_values = {name: reference.values[name] for name in self.output_names}
        self.inner_eps = min(native.eps, EPS32)
        self.upcast_inputs = VectorLayout(
            {name: x.upcast() for name, x in self.input_values.items()}
        )

    def is_upcast_of(self, case: Case) -> bool:
        return False

    def computes_in_float64(self) -> bool:
        return self.reference.computes_in_float64(self.wrt)

    def ignore_absorbed_outputs(self) -> bool:
        return False

    @cached_property
    def value(self) -> Array:
        return self.pack_outputs(self.reference.arrays)

    def __call__(self, x: Array) -> Array:
        inputs = self.project_inputs(self.upcast_inputs.unpack(x))
        return self.pack_outputs(self.reference.evaluate(inputs))

    def linearize(self, x: Array) -> tuple[Array, Pullback]:
        return self.value if x is self.point else self(x), super().linearize(x)[1]
