"""Draws random output gradients, and scales them within the range of a dtype."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from optest.arrays.blocks import (
    apply_blockwise,
    estimate_typical_abs,
    get_block_length,
    get_max_abs,
    sample_elements,
)
from optest.arrays.dtypes import EPS32, FLOAT64, Array, cast_array, get_precision, upcast
from optest.arrays.elementwise import map_elements, reduce_chunks, scale_array, view_as_real
from optest.arrays.packing import Segment, VectorLayout
from optest.arrays.values import AnyArray, HostArrays, as_tensor_values, to_numpy, unwrap_arrays
from optest.differentiation.function import Arrays, Function

POOL_BLOCK_COUNT = 4  # the length of the pool of random factors; empirical
RANDOM_WORD_BYTES = 8  # `random_raw` returns 64-bit words
MAX_OUTPUT_SCALE = 16.0  # a mask of -1e9 must not set it

# Bounds on the output gradients, which keep the backward from overflowing.
SMALL_RANGE = 1e30  # between the largest float16 (65504) and bfloat16 or float32 (3.4e38)
SMALL_RANGE_MAX_GRAD_OUTPUT = 16  # in such a dtype, where a typical one is about 1; empirical
# The smallest magnitude that is inverted, as a fraction of the outputs' scale. Both empirical.
MIN_RELATIVE_MAGNITUDE_32 = 1e-12  # float32 and bfloat16
MIN_RELATIVE_MAGNITUDE_64 = 1e-25
# No output gradient exceeds the dtype's maximum to this power. Empirical; in float32 it leaves the
# backward a factor of 3.4e38 ** 0.15 = 6e5.
MAX_GRAD_OUTPUT_EXPONENT = 0.85

# With uniform signs, a norm's projection and a softmax's row sum are 1/√n of the gradient, which is
# below half precision's rounding. Signs that are biased toward + and toward the output's make them
# order 1. These are the probabilities of a negative sign at a positive and at a negative output.
NEGATIVE_AT_POSITIVE, NEGATIVE_AT_NEGATIVE = 0.1, 0.6
FLOAT16_MARGIN = 64  # at each end of float16's range, for the intermediates of a backward

# The same margin in the linearity test: this power of the dtype's maximum, which is 84 in float16.
MARGIN_EXPONENT, MAX_MARGIN = 0.4, 2.0**30
MAX_FACTOR_EXPONENT = 40  # of two


class RandomFactors:
    """A supply of random numbers of either sign, with absolute values from 0.5 to 1.

    It serves the blocks of a vector with the length and dtype of `like`. Drawing numbers costs more
    than all the arithmetic on them, so each block is a random slice of one pool.
    """

    def __init__(self, rng: np.random.Generator, like: Array) -> None:
        count = min(len(like), POOL_BLOCK_COUNT * get_block_length(like))
        words = rng.bit_generator.random_raw(count * like.itemsize // RANDOM_WORD_BYTES + 1)
        bits = words.view(f"u{like.itemsize}")[:count]
        # Keep the random sign and mantissa, and give every number the exponent of 0.5.
        exponent, half = np.array([np.inf, 0.5], like.dtype).view(bits.dtype)
        self.rng, self.pool = rng, (bits & ~exponent | half).view(like.dtype)

    def take_block(self, count: int) -> Array:
        """Return `count` consecutive numbers from a random offset in the pool."""
        max_offset = len(self.pool) - count
        offset = max_offset and self.rng.integers(max_offset)
        block: Array = self.pool[offset : offset + count]
        return block


def map_to_signed_factors(uniform: Array) -> Array:
    """Map numbers in [0, 1) to numbers of either sign, with absolute values from 0.5 to 1."""
    centered = uniform - 0.5
    centered += np.copysign(0.5, centered)
    return centered


def draw_signed_factors(rng: np.random.Generator, shape: int | tuple[int, ...]) -> Array:
    """Draw numbers of either sign, with absolute values from 0.5 to 1."""
    return map_to_signed_factors(rng.random(shape))


def estimate_output_scale(outputs: Iterable[AnyArray], inputs: Iterable[AnyArray]) -> float:
    """Estimate the magnitude of the terms that may cancel in `outputs`. It is never 0."""
    scale = min(max(map(get_max_abs, outputs)), MAX_OUTPUT_SCALE) or 1.0
    return scale if scale <= 1 else min(scale, max([1.0, *map(get_max_abs, inputs)]))


def _get_weight_bounds(
    sample: Array, output_scale: float, layout: VectorLayout, min_magnitude: float = 0.0
) -> tuple[float, float]:
    """Return `scale` and `min_magnitude`, for output gradients of scale / max(|y|, min_magnitude).

    `sample` is one of the y. The bounds keep the backward from overflowing.
    """
    max_value = min(get_precision(part.dtype).max_value for part in layout.parts)
    if max_value < SMALL_RANGE:
        scale = estimate_typical_abs(np.maximum(np.abs(sample), min_magnitude)) or 1.0
        return scale, max(min_magnitude, scale / SMALL_RANGE_MAX_GRAD_OUTPUT)
    fraction = MIN_RELATIVE_MAGNITUDE_32 if layout.eps >= EPS32 else MIN_RELATIVE_MAGNITUDE_64
    return 1.0, max(min_magnitude, output_scale * fraction, max_value**-MAX_GRAD_OUTPUT_EXPONENT)


def draw_grad_outputs(
    magnitudes: Array, output_scale: float, layout: VectorLayout, rng: np.random.Generator
) -> Array:
    """Draw an output gradient proportional to 1 / |`magnitudes`|, so that small outputs count.

    It is 0 where a magnitude is NaN or inf.
    """
    scale, min_magnitude = _get_weight_bounds(sample_elements(magnitudes), output_scale, layout)
    factors = RandomFactors(rng, magnitudes)
    # np.maximum is slow with a scalar.
    floor = np.full_like(magnitudes[: get_block_length(magnitudes)], min_magnitude)

    def draw_block(block: Array) -> tuple[Array]:
        drawn = factors.take_block(len(block)) / np.maximum(np.abs(block), floor[: len(block)])
        if scale != 1:
            drawn *= scale
        drawn[np.isnan(drawn)] = 0
        return (drawn,)

    return layout.round_to_representable(apply_blockwise(draw_block, magnitudes)[0])


def draw_default_grad_outputs(function: Function, rng: np.random.Generator) -> Arrays:
    """Draw output gradients under which large outputs do not dominate the others."""
    outputs, layout = function.output_values, function.outputs
    output_scale = estimate_output_scale(outputs.values(), function.input_values.values())
    sample = np.concatenate([upcast(sample_elements(view_as_real(y))) for y in outputs.values()])
    scale, min_magnitude = _get_weight_bounds(sample, output_scale, layout, output_scale)
    is_biased, dtype = get_precision(function.compute_dtype).eps > EPS32, layout.min_real_dtype

    def compute_weights(xp: Any, y: Any, uniform: Any) -> Any:
        is_negative = uniform < 0.5
        if is_biased:
            is_negative = (uniform < NEGATIVE_AT_POSITIVE) | (
                (y < 0) & (uniform < NEGATIVE_AT_NEGATIVE)
            )
        digits = uniform * 4096  # those beyond the first twelve bits set the magnitude
        factors = (digits - xp.floor(digits) + 1.01) * (0.49 * scale)
        weights = xp.nan_to_num(factors / xp.clip(xp.abs(y), min_magnitude, None), nan=0.0)
        return weights - 2 * weights * is_negative

    def draw_output(part: Segment) -> AnyArray:
        y = view_as_real(outputs[part.name])
        uniform = np.asarray(rng.random(y.shape, dtype))
        if part.dtype.kind != "c":
            return map_elements(compute_weights, [y, uniform], dtype, part.dtype)
        parts = to_numpy(map_elements(compute_weights, [y, uniform], dtype, FLOAT64))
        return cast_array(parts.view(np.complex128).reshape(part.shape), part.dtype)

    return HostArrays({part.name: as_tensor_values(draw_output(part)) for part in layout.parts})


def scale_grad_outputs(grad_outputs: Arrays, factor: float) -> Arrays:
    return HostArrays({n: scale_array(x, factor) for n, x in unwrap_arrays(grad_outputs).items()})


def scale_into_range(function: Function, grad_outputs: Arrays, gradients: Arrays) -> Arrays:
    """Scale `grad_outputs` up if `gradients` underflow in float16, as loss scaling does."""
    if function.compute_dtype != np.float16:  # the other dtypes may flush to zero
        return grad_outputs
    precision = get_precision(function.compute_dtype)
    min_typical_abs = _get_min_typical_abs(*unwrap_arrays(gradients).values())
    if min_typical_abs > FLOAT16_MARGIN * precision.tiny:
        return grad_outputs
    max_abs = max(map(get_max_abs, _list_values(grad_outputs, gradients)))
    max_factor = precision.max_value / FLOAT16_MARGIN / max_abs
    factor = min(max_factor, FLOAT16_MARGIN * precision.tiny / min_typical_abs)
    return scale_grad_outputs(grad_outputs, 2.0 ** int(math.log2(max(factor, 1.0))))


def get_linearity_factors(
    function: Function, grad_outputs: Arrays, gradients: Arrays
) -> tuple[float, float, float]:
    """Return exact factors for `grad_outputs`: a tiny negative one, a huge one and zero."""
    dtypes = [part.dtype for part in (*function.inputs.parts, *function.outputs.parts)]
    precision = min(map(get_precision, dtypes), key=lambda each: each.max_value)
    margin = min(MAX_MARGIN, precision.max_value**MARGIN_EXPONENT)
    arrays = _list_values(grad_outputs, gradients)
    max_abs = max(map(get_max_abs, arrays)) or 1.0
    # The smallest output gradient, which a huge output has, must not underflow either.
    min_grad_outputs = (
        margin * value
        for x in _list_values(grad_outputs)
        for [value] in reduce_chunks(
            _compute_min_nonzero_abs, [view_as_real(x)], function.outputs.min_real_dtype
        )
    )
    min_abs = min([_get_min_typical_abs(*arrays), *min_grad_outputs])
    exponents = (
        math.log2(precision.max_value / margin) - math.log2(max_abs),
        math.log2(min_abs / precision.tiny / margin),
    )
    up, down = (int(min(MAX_FACTOR_EXPONENT, max(0.0, exponent))) for exponent in exponents)
    return -(2.0**-down), 2.0**up, 0.0


def _list_values(*mappings: Arrays) -> list[AnyArray]:
    return [values for each in mappings for values in unwrap_arrays(each).values()]


def _compute_min_nonzero_abs(xp: Any, vector: Any) -> tuple[Any]:
    return (xp.where(vector == 0, math.inf, xp.abs(vector)).min(),)


def _get_min_typical_abs(*arrays: AnyArray) -> float:
    return min(filter(None, map(estimate_typical_abs, arrays)), default=1.0)
