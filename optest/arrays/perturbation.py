"""Changes each element of a tensor by a small pseudorandom fraction, where the tensor is."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from optest.arrays.dtypes import FLOAT64, upcast_dtype
from optest.arrays.elementwise import map_elements
from optest.arrays.values import AnyArray

HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # 2 ** 64 over the golden ratio
# The magnitudes of noise whose RMS is 1. None is near 0, so every element changes. They vary, so
# that the changes of two elements do not cancel exactly.
MIN_NOISE, MAX_NOISE = 0.5, 1.43


class Perturbation(NamedTuple):
    size: float  # relative RMS; the opposite perturbation has the opposite sign
    seed: int
    breaks_ties: bool = False  # else equal values stay equal
    zero_scale: float = 0.0  # what the change of an exact zero is relative to
    is_inward: bool = False  # every magnitude decreases, which stays inside most domains


def perturb_array(array: AnyArray, perturbation: Perturbation) -> AnyArray:
    """Return the perturbed `array` in float64, or in complex128."""
    formula = partial(_perturb_vector, perturbation)
    dtype = upcast_dtype(array.dtype)
    if not perturbation.breaks_ties:
        return map_elements(formula, [array], FLOAT64, dtype)
    keys = np.random.default_rng(perturbation.seed).random(array.shape)
    return map_elements(formula, [array, np.asarray(keys)], FLOAT64, dtype)


def shape_noise(xp: Any, uniform: Any) -> Any:
    """Map numbers in [-1, 1) to noise with magnitudes from `MIN_NOISE` to `MAX_NOISE`."""
    return uniform * (MAX_NOISE - MIN_NOISE) + xp.sign(uniform) * MIN_NOISE


def _perturb_vector(perturbation: Perturbation, xp: Any, vector: Any, keys: Any = None) -> Any:
    """The noise is a hash of the float64 `keys`, by default of the values themselves."""
    size, seed, _, zero_scale, is_inward = perturbation
    first, second = ((key * HASH_MULTIPLIER % 2**64 | 1) - 2**63 for key in (seed, ~seed))
    hashes = (vector.real + 0.0 if keys is None else keys).view(xp.int64) * first + second
    hashes = (hashes ^ (hashes >> 32)) * second
    steps = shape_noise(xp, xp.asarray(hashes, dtype=xp.float64) * 2.0**-63) * size
    if is_inward:
        return vector * (1 - xp.abs(steps))
    perturbed = vector * (1 + steps)
    return xp.where(vector == 0, steps * zero_scale, perturbed) if zero_scale else perturbed
