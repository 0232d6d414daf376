"""Compares vmap, of the operator and of its backward, with a loop."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from optest.arrays.dtypes import cast_array, upcast
from optest.backends.views import make_view
from optest.case.case import Batched, Derivative
from optest.case.tensor import Tensor
from optest.comparison import Tolerances
from optest.errors import CheckFailure, Refusal, Unavailable
from optest.execution.comparer import Comparer
from optest.execution.context import Context
from optest.execution.failures.transforms import (
    TransformReason,
    TransformUnavailable,
    VmapError,
    VmapMismatch,
    WrongVmapMetadata,
)
from optest.execution.oracles import find_random_outputs, find_sensitivity_oracle
from optest.execution.run import Run
from optest.outcomes import Skip

BATCH_SIZES = (3, 2, 5, 7)  # the first that no axis has, so that a swapped axis changes a shape
BATCH_SPREAD = 0.1  # between batch elements: enough to distinguish them, and seldom off the domain
MAX_SINGLE_INPUT_COUNT = 4  # inputs that are also transformed alone
RULE_PARAMETERS = {"in_dims", "batch_dims", "axis_size"}  # by which a batching rule is recognized

type Axes = tuple[int | None, ...]  # the batch axis of each input


def check_vmap(context: Context, run: Run, names: Sequence[str]) -> None:
    """Map over each axis of the inputs `names`, or raise `Unavailable` if none can be mapped."""
    if find_random_outputs(run):
        raise TransformUnavailable(Skip(TransformReason.RANDOM_OUTPUTS))
    batch = _build_batch(context, run, names)
    errors: dict[Axes, Exception] = {}
    all_axes = list(dict.fromkeys(_iterate_axes(run.inputs, names)))
    for axes in all_axes:
        try:
            _compare_with_loop(context, run, batch, axes)
        except (Refusal, Unavailable) as raised:
            errors[axes] = raised
    has_rule = len(errors) < len(all_axes)
    for axes, error in errors.items():
        named_axes = _name_axes(run, axes)
        # An inner batch axis makes intermediates non-contiguous, which a function need not accept.
        is_unexpected = has_rule and not run.kernel.is_layout_error(error.__cause__)
        is_fault = isinstance(error, Refusal) and (is_unexpected or _is_from_batching_rule(error))
        if is_fault and not _is_layout_refused(context, run, axes, len(batch.elements)):
            failure = VmapError(run.kernel.route, named_axes, str(error))
            raise CheckFailure(failure) from error.__cause__
        if not has_rule:
            raise Unavailable(str(error))
        context.record_skip(TransformReason.VMAP_AXES_UNAVAILABLE, axes=named_axes, cause=error)


def check_backward_vmap(
    context: Context, run: Run, wrt: Sequence[str], output_names: Sequence[str]
) -> None:
    """Map the backward over its output gradients, as the computation of a Jacobian does."""
    seeds = []
    for name in output_names:
        values = np.asarray(context.rng.uniform(-1, 1, run.results[name].shape))
        data = cast_array(values, run.results[name].dtype)
        seeds.append(Tensor(f"{name}@SEED", f"{name}@SEED", data))
    case = run.case.replace(
        inputs=(*run.inputs, *seeds), derivative=Derivative(tuple(wrt), tuple(output_names))
    )
    kernel = context.backend.kernel(case, run.kernel.place, "eager")
    try:
        backward_run = Run(run.record, kernel)
    except Refusal as error:
        raise Unavailable(str(error)) from None
    check_vmap(context.derive(case), backward_run, [seed.name for seed in seeds])


def _iterate_axes(inputs: Sequence[Tensor], names: Sequence[str]) -> Iterator[Axes]:
    """Yield batch axes: all inputs at each index, then each input alone, then a mixture."""
    ranks = {tensor.name: tensor.ndim for tensor in inputs if tensor.name in names}
    for index in range(max(ranks.values()) + 1):
        yield tuple(min(index, ranks[t.name]) if t.name in ranks else None for t in inputs)
    for name in list(ranks)[:MAX_SINGLE_INPUT_COUNT]:
        for axis in (0, ranks[name]):
            yield tuple(axis if t.name == name else None for t in inputs)
    yield tuple(i % 2 * ranks[t.name] if t.name in ranks else None for i, t in enumerate(inputs))


class Batch:
    """The inputs of each batch element, and the runs of the loop, which all axes share."""

    def __init__(self, run: Run, elements: Sequence[Sequence[Tensor]]) -> None:
        self.run, self.elements = run, elements
        self._runs: dict[tuple[int, tuple[bool, ...]], Run] = {}
        self._comparers: dict[Run, Comparer] = {}

    def get_run(self, index: int, is_mapped: tuple[bool, ...]) -> Run:
        """Run the element at `index`, with the declared value of each input that is not mapped."""
        triples = list(zip(self.run.inputs, self.elements[index], is_mapped, strict=True))
        key = index, tuple(mapped and own is not declared for declared, own, mapped in triples)
        if key not in self._runs:
            inputs = [own if mapped else declared for declared, own, mapped in triples]
            self._runs[key] = self.run.again(inputs)
        return self._runs[key]

    def get_comparer(self, context: Context, single: Run) -> Comparer:
        """Return the comparer for one run of the loop, which keeps the reruns that it has made."""
        if single not in self._comparers:
            source, tolerances = (
                partial(find_sensitivity_oracle, single),
                Tolerances(equal_nan=True),
            )
            self._comparers[single] = Comparer(context, single.inputs, source, tolerances, 2)
        return self._comparers[single]

    def stack_inputs(self, axes: Axes) -> tuple[Tensor, ...]:
        columns = zip(self.run.inputs, axes, zip(*self.elements, strict=True), strict=True)
        return tuple(
            tensor if axis is None else tensor.with_data(np.stack([t.data for t in column], axis))
            for tensor, axis, column in columns
        )


def _build_batch(context: Context, run: Run, names: Sequence[str]) -> Batch:
    """Build a batch whose elements differ as much as the operator accepts."""
    lengths = {length for tensor in run.inputs for length in tensor.shape}
    batch_size = next((size for size in BATCH_SIZES if size not in lengths), BATCH_SIZES[0])

    def perturb_tensor(tensor: Tensor, index: int, is_elementwise: bool) -> Tensor:
        if tensor.name not in names or not (tensor.is_inexact or is_elementwise):
            return tensor
        if not tensor.is_inexact:
            return tensor.with_data(np.roll(tensor.data.ravel(), index).reshape(tensor.shape))
        factors = 1 - BATCH_SPREAD * context.rng.random(tensor.shape if is_elementwise else ())
        return tensor.with_data(cast_array(np.asarray(upcast(tensor.data) * factors), tensor.dtype))

    indices, all_mapped = range(batch_size), (True,) * len(run.inputs)
    for is_elementwise in (True, False):
        elements = [[perturb_tensor(t, i, is_elementwise) for t in run.inputs] for i in indices]
        batch = Batch(run, elements)
        try:
            results = [batch.get_run(index, all_mapped).results for index in indices]
        except Refusal:
            continue
        if all(each[n].shape == y.shape for each in results for n, y in run.results.items()):
            return batch
    return Batch(run, [run.inputs] * batch_size)


def _compare_with_loop(context: Context, run: Run, batch: Batch, axes: Axes) -> None:
    case = run.case.replace(inputs=batch.stack_inputs(axes), transform=Batched(axes))
    kernel = context.backend.kernel(case, run.kernel.place, "eager")
    batched, batch_size = Run(run.record, kernel).results, len(batch.elements)
    for index in range(batch_size):
        single = batch.get_run(index, tuple(axis is not None for axis in axes))
        comparer = batch.get_comparer(context, single)
        for name in (n for n in single.results if n in batched and n not in run.case.held):
            actual, expected = batched[name], single.results[name]
            subject, shape = (
                (kernel.route, _name_axes(run, axes), name),
                (batch_size, *expected.shape),
            )
            # A batching rule may decompose an operator into ones that autocast does not cast.
            has_wrong_dtype = actual.dtype != expected.dtype and not single.compute_precision
            if actual.shape != shape or has_wrong_dtype:
                raise CheckFailure(
                    WrongVmapMetadata(
                        *subject, actual.shape, str(actual.dtype), shape, str(expected.dtype)
                    )
                )
            if mismatch := comparer.find_mismatch(name, actual.data[index, ...], expected.data):
                raise CheckFailure(VmapMismatch(*subject, index, mismatch.summarize()))


def _is_layout_refused(context: Context, run: Run, axes: Axes, batch_size: int) -> bool:
    """Return whether the operator, without vmap, raises on the strides of one batch element."""
    inputs = []
    for tensor, axis in zip(run.inputs, axes, strict=True):
        if axis is not None:
            shape = tensor.shape
            strides = [
                math.prod(shape[index + 1 :]) * (batch_size if index < axis else 1)
                for index in range(len(shape))
            ]
            tensor = tensor.with_view(make_view(shape, strides, 0))
        inputs.append(tensor)
    case = run.case.replace(inputs=tuple(inputs))
    try:
        Run(run.record, context.backend.kernel(case, run.kernel.place, "eager"))
    except Refusal:
        return True
    except Unavailable:
        pass
    return False


def _name_axes(run: Run, axes: Axes) -> dict[str, int]:
    pairs = zip(run.inputs, axes, strict=True)
    return {tensor.name: axis for tensor, axis in pairs if axis is not None}


def _is_from_batching_rule(error: Refusal) -> bool:
    """Return whether a batching rule raised `error`, which shows that there is one."""
    traceback = error.__cause__ and error.__cause__.__traceback__
    while traceback:
        if RULE_PARAMETERS.intersection(traceback.tb_frame.f_code.co_varnames[:4]):
            return True
        traceback = traceback.tb_next
    return False
