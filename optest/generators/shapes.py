"""Variants that change shapes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from optest.arrays.dtypes import Array, cast_array, upcast
from optest.case.case import Case
from optest.case.tensor import Tensor
from optest.generators.constraints import are_indices_in_range, find_fixed_lengths, is_reshapable
from optest.generators.variant import (
    MAX_GROUPS,
    Growth,
    Inputs,
    Resizing,
    Variant,
    count_elements,
    map_group,
    split_into_groups,
)

WIDTHS = (3, 7, 8, 9, 15, 17, 31, 33, 65)  # either side of the vector widths in use
# Either side of a block of 128; past 1,024 threads and a tile of 4,096; past a grid of 65,535 and
# the size from which CPU kernels use threads.
SIZES = (127, 129, 1025, 4097, 70001)
OUTER_WIDTHS, OUTER_SIZES = (17,), (129, 1025, 70001)  # for the axes other than the last
COMPILED_LENGTHS, COMPILED_OUTER_LENGTHS = (33, 1025, 4097), (1025,)  # each is a recompilation
# Resized inputs have at most MAX_GROWTH times the elements, or else these many.
MAX_GROWTH, MAX_ELEMENTS, MAX_ELEMENTS_AT_LARGEST_SIZE = 4, 1 << 16, 1 << 19
CUT_LENGTHS = (8, 2, 1)  # of the other axes, when one axis is long
JITTER_RANGE = (0.7, 1)  # of factors that make repeats distinct, and keep values in their range
MAX_TILED_LENGTH = 17  # a larger matrix of repeated rows is nearly singular, so rows are shuffled
MAX_LENGTHS = 6  # distinct lengths that are varied


def generate_shape_variants(case: Case) -> Iterator[Variant]:
    inputs = case.inputs
    if not is_reshapable(inputs):
        return
    arguments, fixed = [t for t in inputs if t.name not in case.held], find_fixed_lengths(case)
    lengths = list(dict.fromkeys(n for t in arguments for n in reversed(t.shape) if n > 1))
    lengths = [length for length in lengths if length not in fixed]
    unconstrained = [tensor for tensor in arguments if not fixed.intersection(tensor.shape)]
    for variant in (*_vary_broadcasts(inputs, arguments), *_vary_scalars(inputs, unconstrained)):
        yield variant._replace(is_optional_if_compiled=True)
    for length in lengths[:MAX_LENGTHS]:
        widths = WIDTHS if length == lengths[0] else OUTER_WIDTHS
        for kind, new_length in (("size_one", 1), ("empty", 0), *(("widths", n) for n in widths)):
            yield from _vary_length(case, kind, lengths, length, new_length)
    odd = {length: length + 1 for length in lengths if length % 2 == 0}
    if len(odd) > 1 and _is_in_budget(inputs, odd, MAX_ELEMENTS):  # for a loop over all elements
        make = partial(_resize_axes, inputs, odd, case.seed)
        yield Variant("widths", "all axes have odd lengths", make, is_optional_if_compiled=True)
    for length in lengths[:MAX_GROUPS]:
        for new_length in SIZES if length == lengths[0] else OUTER_SIZES:
            yield from _vary_length(case, "sizes", lengths, length, new_length)


def _vary_length(
    case: Case, kind: str, lengths: Sequence[int], length: int, new_length: int
) -> Iterator[Variant]:
    inputs = case.inputs
    if new_length == length or not are_indices_in_range(inputs, length, new_length):
        return
    all_cuts = [
        {},
        *({n: cut for n in lengths if n != length and n > cut} for cut in CUT_LENGTHS),
    ]
    valid = [
        Resizing(length, cuts)
        for index, cuts in enumerate(all_cuts)
        if cuts not in all_cuts[:index]
        if all(are_indices_in_range(inputs, *cut) for cut in cuts.items())
    ]
    limit = MAX_ELEMENTS_AT_LARGEST_SIZE if new_length == max(SIZES) else MAX_ELEMENTS
    resizings = [r for r in valid if _is_in_budget(inputs, {**r.cuts, length: new_length}, limit)]
    label = f"axes of length {length} have length {new_length}"
    if not resizings and _can_resize_last_axis(case, length, new_length):
        valid = resizings = [Resizing(length, {}, is_last_axis_only=True)]
        label = f"the last axis has length {new_length}"
    pilot_resizings = [each for each in reversed(valid) if 1 not in each.cuts.values()]
    compiled_lengths = COMPILED_LENGTHS if length == lengths[0] else COMPILED_OUTER_LENGTHS
    yield Variant(
        kind,
        label,
        partial(resize_inputs, case, (resizings or valid)[0], new_length),
        growth=Growth(new_length, resizings, pilot_resizings),
        is_optional_if_compiled=new_length not in compiled_lengths,
    )


def _can_resize_last_axis(case: Case, length: int, new_length: int) -> bool:
    """Return whether all inputs have one square shape, whose last axis may grow by itself."""
    shapes = {tensor.shape for tensor in case.inputs if tensor.ndim}
    shape = min(shapes)
    is_square = len(shapes) == 1 and shape.count(length) > 1 and shape[-1] == length
    element_count = math.prod(shape) // length * new_length
    return is_square and bool(case.reference) and element_count <= 2 * MAX_ELEMENTS_AT_LARGEST_SIZE


def _count_resized(inputs: Inputs, plan: Mapping[int, int]) -> int:
    return sum(math.prod(plan.get(n, n) for n in tensor.shape) for tensor in inputs)


def _is_in_budget(inputs: Inputs, plan: Mapping[int, int], limit: int) -> bool:
    return _count_resized(inputs, plan) <= max(limit, MAX_GROWTH * count_elements(inputs))


def count_resized_elements(case: Case, resizing: Resizing, new_length: int) -> int:
    if resizing.is_last_axis_only:
        return count_elements(case.inputs) // resizing.length * new_length
    return _count_resized(case.inputs, {**resizing.cuts, resizing.length: new_length})


def resize_inputs(case: Case, resizing: Resizing, new_length: int) -> Inputs:
    plan = {**resizing.cuts, resizing.length: new_length}
    return _resize_axes(case.inputs, plan, case.seed, resizing.is_last_axis_only)


def _resize_axes(
    inputs: Inputs, plan: Mapping[int, int], seed: int, is_last_axis_only: bool = False
) -> Inputs:
    """Change all axes of one length together, because they probably have to match."""
    rng = np.random.default_rng(seed)

    def resize_tensor(tensor: Tensor) -> Tensor:
        data, shape = tensor.data, tensor.shape
        first_axis = len(shape) - 1 if is_last_axis_only else 0
        axes = [axis for axis, n in enumerate(shape) if n in plan and axis >= first_axis]
        for axis in sorted(axes, key=lambda axis: plan[shape[axis]]):  # the cuts first
            old, new = shape[axis], plan[shape[axis]]
            # Periodic repeats would correlate with those of another input, unlike real data.
            is_sampled = tensor.is_inexact and new > max(*WIDTHS, old)
            indices = rng.integers(old, size=new) if is_sampled else np.arange(new) % old
            data = data.take(indices, axis)
        grown = {axis - len(shape) for axis in axes if plan[shape[axis]] > shape[axis]}
        if tensor.is_inexact and grown >= {-2, -1} and data.shape[-1] > MAX_TILED_LENGTH:
            data = rng.permuted(data, axis=-1)
        if tensor.is_inexact and grown:
            data = _jitter_repeats(data, tensor.data, rng)
        return tensor.with_data(data)

    return tuple(map(resize_tensor, inputs))


def _jitter_repeats(data: Array, source: Array, rng: np.random.Generator) -> Array:
    """Perturb repeats, which would be ties. Whole numbers may be labels, and are kept."""
    if (upcast(source) == np.round(upcast(source))).all():
        return data
    return cast_array(upcast(data) * rng.uniform(*JITTER_RANGE, data.shape), data.dtype)


def _take_first_element(tensor: Tensor) -> Tensor:
    return tensor.with_data(tensor.data.ravel()[:1].reshape(()))


def _vary_scalars(inputs: Inputs, arguments: Sequence[Tensor]) -> Iterator[Variant]:
    arrays = [tensor for tensor in arguments if tensor.ndim and tensor.size]
    singles = [t for t in arrays if t.size == 1 or (not t.is_inexact and t.ndim == 1)]
    for tensor in singles[:MAX_GROUPS] if len(arrays) > 1 else ():
        make = partial(map_group, inputs, [tensor], _take_first_element)
        yield Variant("scalars", f"{tensor.name} has no axes", make)
    if arrays and all(are_indices_in_range(inputs, n, 1) for t in arrays for n in t.shape):
        make = partial(map_group, inputs, arrays, _take_first_element)
        yield Variant("scalars", "no input has axes", make)


def _vary_broadcasts(inputs: Inputs, arguments: Sequence[Tensor]) -> Iterator[Variant]:
    shapes = [tensor.shape for tensor in arguments]
    candidates = [t for t in arguments if t.size > 1 and shapes.count(t.shape) > 1]
    for tensor, *_ in split_into_groups(candidates):
        data = tensor.data
        options = {"its last axis": data[..., :1], "a missing first axis": data[0, ...]}
        if data.ndim > 1:
            options["one element"] = _take_first_element(tensor).data
        for description, smaller in options.items():
            make = partial(map_group, inputs, [tensor], partial(Tensor.with_data, data=smaller))
            yield Variant("broadcast", f"{tensor.name} broadcasts over {description}", make)
