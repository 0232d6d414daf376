"""Compares the tangents of forward mode with finite differences."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from optest.arrays.blocks import get_max_abs, sample_indices
from optest.arrays.dtypes import EPS32, EPS64, Array, cast_array, upcast
from optest.case.case import Tangent
from optest.case.tensor import Tensor
from optest.checks.gradient.function import KernelFunction, Projection
from optest.checks.transforms.tangents import (
    TangentComparison,
    are_adjoint,
    compute_inner_product_terms,
    draw_tangent,
)
from optest.comparison import Mismatch
from optest.errors import CheckFailure, Refusal, Unavailable
from optest.execution.context import Context
from optest.execution.failures.transforms import (
    ForwardModeError,
    TransformReason,
    TransformUnavailable,
    WrongTangent,
    WrongTangentShape,
)
from optest.execution.oracles import (
    Oracle,
    get_reference_oracle,
    iterate_upcast_oracles,
    make_self_oracle,
)
from optest.execution.run import Run
from optest.outcomes import Skip

BACKWARD_SAMPLE_SIZE = 4  # mismatched elements that are also compared with the backward


class ForwardMode:
    """Runs forward mode from the inputs `wrt` to `output_names`, or raises `Unavailable`.

    With `has_large_terms`, a result may be a small difference of terms as large as the inputs.
    """

    def __init__(
        self,
        context: Context,
        run: Run,
        wrt: Sequence[str],
        output_names: Sequence[str],
        structure: Mapping[str, Projection],
        has_large_terms: bool = False,
    ) -> None:
        self.context, self.run, self.wrt = context, run, list(wrt)
        self.output_names, self.structure = output_names, structure
        self.has_large_terms = has_large_terms
        self.input_tangents = {name: self._draw_input_tangent(name) for name in wrt}
        self.output_tangents = self._compute_output_tangents()

    def _draw_input_tangent(self, name: str) -> Array:
        x, project = self.run.input(name), self.structure.get(name, np.asarray)
        return cast_array(np.asarray(project(draw_tangent(x, self.context.rng))), x.dtype)

    def _compute_output_tangents(self) -> dict[str, Array]:
        run = self.run
        tangents = [
            Tensor(f"{name}@TANGENT", f"{name}@TANGENT", tangent)
            for name, tangent in self.input_tangents.items()
        ]
        # A tangent has the layout of its input, so the elements must not share memory.
        primals = [t.with_view(None) if t.view and 0 in t.view.strides else t for t in run.inputs]
        case = run.case.replace(inputs=(*primals, *tangents), transform=Tangent(tuple(self.wrt)))
        kernel = self.context.backend.kernel(case, run.kernel.place, "eager")
        try:
            self.tangent_run = Run(run.record, kernel)
        except Refusal as error:
            raise CheckFailure(ForwardModeError(kernel.route, str(error))) from error.__cause__
        results = self.tangent_run.results
        if not (names := [name for name in self.output_names if name in results]):
            raise TransformUnavailable(Skip(TransformReason.NO_TANGENT))
        for name in names:
            shape, expected_shape = results[name].shape, run.results[name].shape
            if shape != expected_shape:
                raise CheckFailure(WrongTangentShape(kernel.route, name, shape, expected_shape))
        return {
            name: results[name].data if name in results else self._make_zeros(name)
            for name in self.output_names
        }

    def _make_zeros(self, output_name: str) -> Array:
        result = self.run.results[output_name]
        return np.zeros(result.shape, result.dtype)

    def agrees_with_backward(self) -> bool:
        """Return whether the backward is the adjoint of forward mode along the tangents."""
        grad_outputs = {}
        for name, tangent in self.output_tangents.items():
            factors = self.context.rng.uniform(0.5, 1, tangent.shape)
            values = np.asarray(np.sign(upcast(tangent)) * factors + (tangent == 0))
            grad_outputs[name] = cast_array(values, self.run.results[name].dtype)
        gradients = self._compute_gradients(grad_outputs)
        return are_adjoint(self.input_tangents, self.output_tangents, grad_outputs, gradients)

    def _compute_gradients(self, grad_outputs: Mapping[str, Array]) -> Mapping[str, Array]:
        run = self.run.again(wrt=self.wrt)
        function = KernelFunction(run, self.wrt, self.output_names, self.structure)
        return function.compute_gradients(grad_outputs)

    def verify_tangents(self, is_backward_correct: Callable[[], bool]) -> bool:
        """Fail if a tangent is incorrect, and return whether finite differences resolve any.

        At a non-differentiable point any subgradient is correct, as a verified backward's is.
        """
        run, (oracle, eps) = self.run, self._select_oracle()
        scale = max(get_max_abs(run.input(n)) for n in self.wrt) if self.has_large_terms else 0.0
        names = [name for name, tangent in self.output_tangents.items() if tangent.size]
        try:
            numeric = TangentComparison(
                self.context, self.tangent_run, oracle, eps, self.input_tangents, names, scale
            )
        except Refusal:
            return False
        for name in names:
            tangent, output = self.output_tangents[name], run.results[name].data
            mismatch = numeric.find_mismatch(name, tangent, output)
            if mismatch and not (self._matches_backward(name, mismatch) and is_backward_correct()):
                summary = mismatch.summarize()
                raise CheckFailure(
                    WrongTangent(run.kernel.route, name, tuple(self.wrt), summary, oracle.name)
                )
        return any(map(numeric.is_resolved, names))

    def _matches_backward(self, name: str, mismatch: Mismatch) -> bool:
        """Return whether mismatched tangents are closer to the backward than to the differences."""
        indices = np.argwhere(mismatch.mask)
        sample = indices[sample_indices(len(indices), BACKWARD_SAMPLE_SIZE)]
        for index in [mismatch.worst_index, *map(tuple, sample)]:
            grad_outputs = {each: self._make_zeros(each) for each in self.output_names}
            grad_outputs[name][index] = 1
            try:
                gradients = self._compute_gradients(grad_outputs)
            except (CheckFailure, Refusal, Unavailable):  # it has no usable backward
                return False
            backward = compute_inner_product_terms(self.input_tangents, gradients).sum()
            tangent, numeric = (
                complex(x[index]).real for x in (mismatch.actual, mismatch.expected)
            )
            is_closer = abs(tangent - backward) < abs(tangent - numeric) / 2
            if np.isfinite(backward) and not is_closer:  # else the derivative is undefined there
                return False
        return True

    def _select_oracle(self) -> tuple[Oracle, float]:
        """Return the most precise forward and its eps. The kernel precedes the reference."""
        run = self.run
        best = make_self_oracle(run, f"the {run.case.dtype} kernel")

        def iterate_oracles(first: Oracle) -> Iterator[Oracle]:
            yield first
            yield from iterate_upcast_oracles(run)
            if reference := get_reference_oracle(run):
                yield reference

        for oracle in iterate_oracles(best):
            if all(name in oracle.arrays for name in self.output_names):
                if oracle.eps <= EPS64 and oracle.computes_in_float64(self.wrt):
                    return oracle, EPS64
                best = min(best, oracle, key=lambda each: max(each.eps, EPS32))
        return best, max(best.eps, EPS32)


def find_transform_obstacle(context: Context) -> Skip | None:
    """Return why the case can have neither forward mode nor vmap, or None."""
    if not context.backend.has_transforms:
        return Skip(TransformReason.UNSUPPORTED_BACKEND, backend=context.case.backend)
    if any(tensor.sparsity or tensor.lod or tensor.buffer for tensor in context.case.inputs):
        return Skip(TransformReason.UNSUPPORTED_TENSORS)
    return None
