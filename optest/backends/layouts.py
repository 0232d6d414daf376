"""The layouts, other than the contiguous one, in which real programs hand tensors to a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from optest.arrays.dtypes import Array
from optest.backends.views import get_contiguous_strides, make_view
from optest.case.tensor import View

Shape = tuple[int, ...]
PADDING = 16  # elements; a whole number of vectors in any dtype, so that alignment is kept


def _make_ordered_view(shape: Shape, order: Sequence[int]) -> View | None:
    """Lay out a tensor whose axes lie in memory in `order`, the outermost first."""
    strides = get_contiguous_strides([shape[axis] for axis in order])
    return make_view(shape, [strides[list(order).index(axis)] for axis in range(len(shape))])


def _make_transposed_view(shape: Shape) -> View | None:
    return _make_ordered_view(shape, range(len(shape))[::-1])


def _make_channels_last_view(shape: Shape) -> View | None:
    return _make_ordered_view(shape, [0, *range(2, len(shape)), 1]) if len(shape) > 2 else None


def _make_swapped_outer_axes_view(shape: Shape) -> View | None:
    """Lay out attention's heads as they come from a projection: the last stride is still 1."""
    rank = len(shape)
    return (
        _make_ordered_view(shape, [*range(rank - 3), rank - 2, rank - 3, rank - 1])
        if rank > 2
        else None
    )


def _make_strided_view(shape: Shape) -> View | None:
    return (
        make_view(shape, [2 * step for step in get_contiguous_strides(shape)], 1) if shape else None
    )


def _make_padded_rows_view(shape: Shape) -> View | None:
    return (
        make_view(shape, get_contiguous_strides([*shape[:-1], shape[-1] + PADDING]))
        if shape
        else None
    )


def _make_offset_layout(offset: int) -> Callable[[Shape], View | None]:
    return lambda shape: make_view(shape, get_contiguous_strides(shape), offset)


def _make_expanded_layout(axes: slice) -> Callable[[Shape], View | None]:
    def layout(shape: Shape) -> View | None:
        along = range(len(shape))[axes]
        stored = get_contiguous_strides([1 if axis in along else n for axis, n in enumerate(shape)])
        return make_view(shape, [step * (axis not in along) for axis, step in enumerate(stored)])

    return layout


TRANSPOSED, STRIDED = "transposed", "strided"
LAYOUTS: dict[str, Callable[[Shape], View | None]] = {
    TRANSPOSED: _make_transposed_view,
    STRIDED: _make_strided_view,
    "channels-last": _make_channels_last_view,
    "permuted in its outer axes": _make_swapped_outer_axes_view,
    "cut from wider rows": _make_padded_rows_view,
    "at an offset in its storage": _make_offset_layout(PADDING),
    "at a misaligned address": _make_offset_layout(1),
    "expanded along its first axis": _make_expanded_layout(slice(1)),
    "expanded along its last axis": _make_expanded_layout(slice(-1, None)),
    "expanded from one element": _make_expanded_layout(slice(None)),
}
NOT_CONTIGUOUS = "not contiguous"  # the first of those that makes a difference to a shape


def make_layout_view(layout: str, shape: Shape) -> View | None:
    """Describe a tensor of this shape in a layout. None if that is just the contiguous one."""
    if layout == NOT_CONTIGUOUS:
        return _make_transposed_view(shape) or _make_strided_view(shape)
    return LAYOUTS[layout](shape)


def fit_values_to_view(data: Array, view: View | None) -> Array:
    """Repeat values along the axes that `view` expands, since those elements share memory."""
    if view is None or 0 not in view.strides:
        return data
    first = tuple(slice(None) if step else slice(1) for step in view.strides)
    return np.broadcast_to(data[first], data.shape).copy()
