"""Variants that keep the shapes and change the values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from optest.arrays.blocks import get_max_abs
from optest.arrays.dtypes import EPS32, Array, DType, cast_array, get_precision, upcast
from optest.case import tree
from optest.case.case import Case
from optest.case.tensor import Tensor
from optest.generators.constraints import is_additive_mask, is_segment_offsets
from optest.generators.variant import (
    MAX_GROUPS,
    Inputs,
    Variant,
    format_group,
    list_labelled_groups,
    map_group,
    split_into_groups,
)

Edit = Callable[[Array, DType, np.random.Generator], Array]  # on an upcast copy
WHOLE_NUMBERS = {"ones and twos": (1, 2), "small whole numbers of both signs": (-2, -1, 1, 2)}
OFFSET = 1e4  # leaves float32 three digits of the data, and none of a one-pass variance
LOW_PRECISION_OFFSET_EPS = (
    0.1  # in half precision, the offset is this over eps, which leaves one digit
)
HUGE_POWER = 0.65  # of the largest number: past its root, with room for sums
SUBNORMAL_POWERS = (-6, -1)  # of two, below the smallest normal number; some digits are left
TIED_FRACTION = 0.7  # of the elements, so that ties and differences both occur
SMALL = 5e-3  # the largest element; the mean square is then 1e-6 to 1e-5, like an epsilon
LARGE = 300.0  # exp() of it overflows float32; its square overflows float16


def _make_fill_edit(value: float, fraction: float) -> Edit:
    """Write `value` to a `fraction` of the elements, and to at least one."""

    def edit(x: Array, dtype: DType, rng: np.random.Generator) -> Array:
        x.flat[rng.permutation(x.size)[: max(1, round(fraction * x.size))]] = value
        return x

    return edit


def _sample_two_values(x: Array, dtype: DType, rng: np.random.Generator) -> Array:
    return np.asarray(rng.choice(rng.choice(x.ravel(), 2), x.shape))


def _randomize_signs(x: Array, dtype: DType, rng: np.random.Generator) -> Array:
    return np.asarray(x * rng.choice([-1, 1], x.shape))


def _add_offset(x: Array, dtype: DType, rng: np.random.Generator, offset: float = OFFSET) -> Array:
    eps = get_precision(dtype).eps
    return x + (offset if eps <= EPS32 else LOW_PRECISION_OFFSET_EPS / eps)


def _make_scale_edit(get_scale: Callable[[DType], float], has_mixed_signs: bool = False) -> Edit:
    def edit(x: Array, dtype: DType, rng: np.random.Generator) -> Array:
        values = _randomize_signs(x, dtype, rng) if has_mixed_signs else x
        return np.asarray(values / (get_max_abs(x) or 1) * get_scale(dtype))

    return edit


def _get_huge_scale(dtype: DType) -> float:
    """Return a scale that is within the range of `dtype`, and whose square overflows."""
    return float(10 ** round(np.log10(get_precision(dtype).max_value) * HUGE_POWER))


def _make_singular(x: Array, dtype: DType, rng: np.random.Generator) -> Array:
    x[..., -1, :] = 2 * x[..., 0, :]  # exact, so that elimination reaches an exact zero
    return x


def _round_to_halves(x: Array, dtype: DType, rng: np.random.Generator) -> Array:
    """Round to halves that lie above both odd and even integers."""
    return np.asarray(np.floor(x.real) + 0.5 + np.sign(x.real) * rng.integers(0, 3, x.shape))


def _make_halves_edit(unit: float) -> Edit:
    return lambda x, dtype, rng: _round_to_halves(x / unit, dtype, rng) * unit


def _list_exact_units(case: Case) -> list[float]:
    """List the power-of-two arguments, which may be a quantization step, and their inverses."""
    constants = [v for _, node in case.call.arguments for v in tree.get_constants(node)]
    powers = [v for v in constants if type(v) is float and v != 1 and math.frexp(v)[0] == 0.5]
    return list(dict.fromkeys(unit for v in powers[:MAX_GROUPS] for unit in (v, 1 / v)))


def _make_choice_edit(choices: Sequence[int]) -> Edit:
    return lambda x, dtype, rng: np.asarray(rng.choice(choices, x.shape), float)


def _get_small_scale(scale: float, dtype: DType) -> float:
    """Return `scale`, or the smallest scale whose square does not underflow in `dtype`."""
    return float(max(scale, 4 * get_precision(dtype).tiny ** 0.5))


def _make_subnormal(x: Array, dtype: DType, rng: np.random.Generator) -> Array:
    return np.asarray(
        np.sign(x) * get_precision(dtype).tiny * 2.0 ** rng.uniform(*SUBNORMAL_POWERS, x.shape)
    )


class Rule(NamedTuple):
    kind: str
    description: str
    edit: Edit
    is_also_joint: bool  # whether all inputs also get the edit at once
    has_gradients: bool = True


RULES = (
    Rule("zeros", "has one exact zero", _make_fill_edit(0, 0), True),
    Rule("zeros", "is half zeros", _make_fill_edit(0, 0.5), False),
    Rule("zeros", "is all zeros", _make_fill_edit(0, 1), True),
    Rule("ones", "is half ones", _make_fill_edit(1, 0.5), True),
    Rule("ties", "has only two values", _sample_two_values, False),
    Rule("signs", "has mixed signs", _randomize_signs, False),
    Rule("signs", "is negative", lambda x, *_: -np.abs(x), True),
    Rule("halves", "holds exact halves", _round_to_halves, False),
    Rule("small", "is small", _make_scale_edit(partial(_get_small_scale, SMALL)), True),
    # Finite differences cannot resolve a formula that cancels at this scale.
    Rule(
        "small", "is very small", _make_scale_edit(partial(_get_small_scale, 1e-6)), True,
        has_gradients=False,
    ),
    Rule("offsets", "has a large offset", _add_offset, False),
    Rule("large", "is large", _make_scale_edit(lambda _: LARGE), False),
    Rule("large", "is large, with mixed signs", _make_scale_edit(lambda _: LARGE, True), False),
    Rule("huge", "is huge", _make_scale_edit(_get_huge_scale), True),
    Rule("tiny", "is tiny", _make_scale_edit(lambda dtype: 1 / _get_huge_scale(dtype)), True),
    Rule("subnormal", "is subnormal", _make_subnormal, True),
    Rule("inf", "holds +inf", _make_fill_edit(np.inf, 0), True),
    Rule("inf", "holds -inf", _make_fill_edit(-np.inf, 0), True),
    Rule("nan", "holds NaN", _make_fill_edit(np.nan, 0), True),
)  # fmt: skip


def generate_value_variants(
    case: Case, output_shapes: Collection[tuple[int, ...]]
) -> Iterator[Variant]:
    """Yield the variants. A module's tensors are not edited, as a reference may have its own."""
    operands = [t for t in case.operands if t.size and t.name not in case.held]
    floats = [t for t in operands if t.is_inexact and not is_additive_mask(t)]
    yield from _vary_floats(case, floats)
    integers = [t for t in operands if not t.is_inexact and not is_segment_offsets(t)]
    for tensor, *_ in split_into_groups(integers):
        for description, edit in _generate_index_edits(tensor):
            yield _make_variant(case, "indices", f"{tensor.name} {description}", [tensor], edit)
    data = [
        t
        for t in integers
        if t.dtype.kind in "iu" and not t.index_range
        if not floats or t.dtype.itemsize <= 2 or t.shape in output_shapes
    ]
    yield from _vary_integer_data(case, data)


def _make_variant(
    case: Case, kind: str, label: str, targets: Sequence[Tensor], edit: Edit, **traits: Any
) -> Variant:
    make = partial(_apply_edit, case, targets, edit)
    return Variant(kind, label, make, **traits)


def _vary_floats(case: Case, floats: Sequence[Tensor]) -> Iterator[Variant]:
    if not floats:
        return
    make_variant = partial(_make_variant, case)
    groups = list_labelled_groups(floats, "each input")
    for kind, description, edit, is_also_joint, has_gradients in RULES:
        for label, group in groups if is_also_joint or len(floats) == 1 else groups[:-1]:
            label = f"{label} {description}"
            yield make_variant(kind, label, group, edit, has_gradients=has_gradients)
    if len(floats) > 1:
        # A product of two inputs then has the offset. A gradient would cancel products of three.
        edit = partial(_add_offset, offset=OFFSET**0.5)
        yield make_variant("offsets", "each input has an offset", floats, edit, has_gradients=False)
    for description, choices in WHOLE_NUMBERS.items():
        edit = _make_choice_edit(choices)
        yield make_variant("whole", f"each input holds {description}", floats, edit)
    for group in split_into_groups([t for t in floats if t.ndim > 1 and min(t.shape[-2:]) > 1]):
        yield make_variant("singular", f"{format_group(group)} is singular", group, _make_singular)
    pairs = itertools.pairwise(t for t in floats if t.shape == floats[0].shape)
    for first, second in itertools.islice(pairs, MAX_GROUPS):
        label = f"{second.name} equals {first.name} in places"
        yield make_variant("ties", label, [second], _make_copy_edit(first))
    for unit in _list_exact_units(case):
        label = f"each input holds halves of {unit}"
        yield make_variant("halves", label, floats, _make_halves_edit(unit))


def _vary_integer_data(case: Case, tensors: Sequence[Tensor]) -> Iterator[Variant]:
    """Vary the integer inputs that look like operands of arithmetic, and not like indices."""
    for label, group in list_labelled_groups(tensors, "each integer input"):
        names = [tensor.name for tensor in group]
        make_variant = partial(_make_variant, case, needs_reference=True, data_inputs=names)
        yield make_variant("limits", f"{label} holds its dtype's limits", group, _insert_limits)
        if all(tensor.dtype.kind == "i" for tensor in group):
            yield make_variant("signs", f"{label} has mixed signs", group, _randomize_signs)


def _insert_limits(x: Array, dtype: DType, rng: np.random.Generator) -> Array:
    """Write the minimum and maximum of `dtype` to half of the elements."""
    info = np.iinfo(dtype)
    limits = np.array([info.min or info.max, info.max, info.min + 1 or 1, info.max - 1], dtype)
    indices = rng.permutation(x.size)[: -(-x.size // 2)]
    x.flat[indices] = np.resize(limits, len(indices))
    return x


def _make_copy_edit(source: Tensor) -> Edit:
    return lambda x, dtype, rng: np.where(
        rng.random(x.shape) < TIED_FRACTION, upcast(source.data), x
    )


def _generate_index_edits(tensor: Tensor) -> Iterator[tuple[str, Edit]]:
    """Yield edits that keep indices in range. Only an `Index` spec allows new values."""
    yield "has duplicates", _sample_two_values
    yield "is permuted", lambda x, dtype, rng: rng.permutation(x.ravel()).reshape(x.shape)
    if tensor.index_range:
        low, high = tensor.index_range
        yield (
            "is at both ends",
            lambda x, dtype, rng: np.asarray(rng.choice([0, high - 1], x.shape)),
        )
        if low < 0:
            yield "is negative", lambda x, *_: x - high
            yield "has both signs", lambda x, dtype, rng: x - high * rng.integers(0, 2, x.shape)


def _apply_edit(case: Case, targets: Sequence[Tensor], edit: Edit) -> Inputs:
    """Edit `targets`. Floats get values for the compute precision, if that is the lower."""
    seed, precision = case.seed, case.compute_precision

    def edit_tensor(tensor: Tensor) -> Tensor:
        dtype = tensor.dtype
        if precision and tensor.is_inexact and precision.eps > get_precision(dtype).eps:
            dtype = precision.dtype
        # Floats change in matching positions; edited integers must also pair with unedited ones.
        rng = np.random.default_rng(seed + (0 if tensor.is_inexact else targets.index(tensor)))
        data = edit(np.array(upcast(tensor.data), order="C"), dtype, rng)
        return tensor.with_data(cast_array(np.asarray(data), tensor.dtype))

    return map_group(case.inputs, targets, edit_tensor)
