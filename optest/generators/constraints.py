"""What must still hold when an input gets other values, or an axis another length."""

from __future__ import annotations

import attrs
import numpy as np

from optest.arrays.dtypes import Array, upcast
from optest.case import tree
from optest.case.case import Case
from optest.case.tensor import Tensor
from optest.generators.variant import Inputs

MAX_MASK_VALUE = -9984  # -1e4, as bfloat16 rounds it


def is_reshapable(inputs: Inputs) -> bool:
    return not any(tensor.lod or tensor.sparsity or tensor.buffer for tensor in inputs)


def is_segment_offsets(tensor: Tensor) -> bool:
    """Return whether `tensor` looks like the start offsets of segments, which must stay sorted."""
    if tensor.dtype.kind not in "iu" or tensor.ndim != 1 or tensor.size < 2 or tensor.index_range:
        return False
    steps = np.diff(tensor.data.astype(np.int64))
    return bool(tensor.data[0] == 0 and steps.min() >= 0 and steps.max() > 1)


def is_additive_mask(tensor: Tensor) -> bool:
    """Return whether `tensor` has only zeros and values that remove a term from a softmax."""
    if not tensor.is_inexact or tensor.dtype.kind == "c":
        return False
    values = upcast(tensor.data)
    is_masked = values <= MAX_MASK_VALUE
    return bool(is_masked.any() and (is_masked | (values == 0)).all())


def find_fixed_lengths(case: Case) -> set[int]:
    """Return the lengths that must not change: a module's, and those that an argument may state.

    A kernel that is passed a size would read past the end of a smaller tensor.
    """
    constants = [v for _, node in case.call.arguments for v in tree.get_constants(node)]
    stated = {value for value in constants if isinstance(value, (int, np.integer))}
    offsets = [tensor.data for tensor in case.inputs if is_segment_offsets(tensor)]
    stated |= {n for each in offsets for n in (len(each), len(each) - 1, each[-1])}
    fixed = (t for t in case.inputs if t.name in case.held or t.size in stated)
    return {*map(int, stated), *(length for tensor in fixed for length in tensor.shape)}


def are_indices_in_range(inputs: Inputs, length: int, new_length: int) -> bool:
    """Return whether each input that may index an axis of `length` is valid for `new_length`."""
    return all(
        _is_in_range(tensor.data, new_length) or (not new_length and length in tensor.shape)
        for tensor in inputs
        if _may_index(tensor, inputs, length, length)
    )


def find_index_inputs(inputs: Inputs, length: int) -> list[str]:
    """Name the inputs that may contain indices into, or lengths along, an axis of `length`.

    An 8-bit or 16-bit input is quantized data, unless an `Index` spec says otherwise.
    """
    return [
        tensor.name
        for tensor in inputs
        if tensor.index_range or tensor.dtype.itemsize > 2
        if _may_index(tensor, inputs, length, length + 1)
    ]


def remap_indices(tensor: Tensor, new_length: int) -> Tensor | None:
    """Map indices into `new_length`. Return None if they are unique, and could not stay so.

    A single negative value, such as -100 or -1, is a sentinel and is kept.
    """
    data, index_range = tensor.data, tensor.index_range
    negatives = data[data < 0]
    has_negative_indices = index_range[0] < 0 if index_range else (negatives != negatives[:1]).any()
    if has_negative_indices:
        data = np.where(data < 0, data % new_length - new_length, data)
    if data.max(initial=0) >= new_length:
        is_index = data >= 0
        values, ranks = np.unique(data[is_index], return_inverse=True)
        if len(values) < len(ranks):  # a positive value stays positive, as it may be a length
            ranks = np.where(data > 0, 1 + (data - 1) % max(new_length - 1, 1), 0)[is_index]
        elif len(values) > new_length:
            return None
        else:
            ranks += new_length - len(values)
        data = np.array(data)
        data[is_index] = ranks
    if index_range:
        index_range = (max(index_range[0], -new_length), new_length)
    return attrs.evolve(tensor.with_data(data), index_range=index_range)


def _may_index(tensor: Tensor, inputs: Inputs, length: int, bound: int) -> bool:
    if tensor.dtype.kind not in "iu":
        return False
    if not any(length in other.shape for other in inputs if other is not tensor):
        return False
    if tensor.index_range:
        return tensor.index_range[1] == length
    return _is_in_range(tensor.data, bound)


def _is_in_range(indices: Array, length: int) -> bool:
    return bool(((indices >= -length) & (indices < length)).all())
