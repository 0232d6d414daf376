"""Chooses the points at which finite differences are taken, and the steps from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from optest.arrays.blocks import (
    estimate_typical_abs,
    get_block_length,
    sample_elements,
    select_finite_above,
)
from optest.arrays.dtypes import Array
from optest.arrays.packing import Segment
from optest.differentiation.estimator import get_step_size
from optest.differentiation.function import Function
from optest.differentiation.grad_outputs import RandomFactors, map_to_signed_factors

# Takes each element's absolute value and its tensor's spread (see `estimate_spread`), and returns
# the scale of which that element's step is a fraction.
type StepScale = Callable[[Array, float], Array]

# The bounds of `get_clamped_scale`. All empirical.
MAX_SCALE_IN_SPREADS = 4  # data with a large offset is stepped by its spread, not by its magnitude
MIN_SCALE_IN_MAGNITUDES = 1e-6  # but the step stays above the element's rounding error
MIN_SCALE_IN_SPREADS = 1e-3  # zeros and tiny elements still get a step

# A nearby point is up to this many steps from the declared one, and up to this relative distance.
JITTER_STEPS, MAX_JITTER = 100, 0.2


class Perturbation(NamedTuple):
    step: Array  # exactly representable, when added to its point
    size: float  # relative to each element's scale
    amplification: float  # about |x| / |step|
    preserves_ties: bool = False

    def restrict(self, selection: Array) -> Perturbation:
        """Return this perturbation with a step of 0 outside `selection`, a mask or indices."""
        step = np.zeros_like(self.step)
        step[selection] = self.step[selection]
        return self._replace(step=step)

    def resize(self, function: Function, x: Array, size: float) -> Perturbation:
        step = round_step(function, x, self.step * (size / self.size))
        amplification = self.amplification * self.size / size
        return Perturbation(step, size, amplification, self.preserves_ties)


def get_clamped_scale(magnitude: Array, spread: float) -> Array:
    """Scale each step to its element, which keeps its sign, within bounds that `spread` sets."""
    clamped = magnitude.clip(MIN_SCALE_IN_SPREADS * spread, MAX_SCALE_IN_SPREADS * spread)
    return np.maximum(clamped, MIN_SCALE_IN_MAGNITUDES * magnitude)


def get_relative_scale(magnitude: Array, spread: float) -> Array:
    return np.where(magnitude == 0, spread, magnitude)


def get_absolute_scale(magnitude: Array, spread: float) -> Array:
    return np.ones_like(magnitude)


def estimate_spread(values: Array) -> float:
    """Estimate the median absolute deviation of the distinct `values`.

    Mask values and constant offsets hardly change it. It is never 0: data with a single value gives
    that value's magnitude, or 1.
    """
    ordered = select_finite_above(-np.inf, np.sort(sample_elements(values)))
    distinct = np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])
    if len(distinct) < 2:
        return float(np.abs(distinct).sum()) or 1.0
    middle = (len(distinct) - 1) // 2
    return float(np.sort(np.abs(distinct - distinct[middle]))[middle]) or 1.0


def round_step(function: Function, x: Array, step: Array) -> Array:
    """Overwrite `step` so that the forward's dtypes hold `x + step`; 0 where that is not finite."""
    step += x
    np.subtract(function.round_inputs(step), x, out=step)
    return step if np.isfinite(step.sum()) else np.nan_to_num(step, copy=False, posinf=0, neginf=0)


def draw_perturbation(
    function: Function,
    x: Array,
    parts: Sequence[Segment],
    size: float,
    rng: np.random.Generator | None,
    get_scale: StepScale = get_clamped_scale,
) -> Perturbation:
    """Draw an independent step for each element of `parts`. Without `rng`, all are positive."""
    step, amplification = np.zeros_like(x), 1.0
    for part in parts:
        values, steps = x[part.span], step[part.span]
        spread, length = estimate_spread(function.point[part.span]), get_block_length(x)
        factors = RandomFactors(rng, values) if rng else None
        for block in (slice(start, start + length) for start in range(0, part.size, length)):
            np.multiply(get_scale(np.abs(values[block]), spread), size, out=steps[block])
            if factors:
                steps[block] *= factors.take_block(len(steps[block]))
        typical = estimate_typical_abs(values) or spread
        typical_step = size * float(get_scale(np.array(typical), spread))
        amplification = max(amplification, typical / typical_step)
    return Perturbation(round_step(function, x, step), size, amplification)


def draw_tied_perturbation(
    function: Function, size: float, rng: np.random.Generator, get_scale: StepScale
) -> Perturbation:
    """Draw a perturbation of the declared point after which equal magnitudes are still equal."""
    x, parts = function.point, function.inputs.parts
    bits = np.abs(x).view(np.uint64)
    bits ^= rng.integers(1 << 63, dtype=np.uint64)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # the hash of SplitMix64
        bits ^= bits >> np.uint64(31)
        bits *= np.uint64(multiplier)
    spread = min(estimate_spread(x[part.span]) for part in parts if part.size)
    step = np.copysign(size * get_scale(np.abs(x), spread), x + 0.0)
    step *= map_to_signed_factors(bits * 2.0**-64)
    return Perturbation(round_step(function, x, step), size, 1 / size, preserves_ties=True)


def draw_nearby_point(
    function: Function, parts: Sequence[Segment], rng: np.random.Generator
) -> Array:
    """Draw a point near the declared one, at which `parts` have no ties and no zeros.

    Elements shrink toward 0, so that they stay in the operator's domain. Zeros become positive.
    """
    x = function.point.copy()
    distance = min(JITTER_STEPS * get_step_size(function.eps), MAX_JITTER)
    for part in parts:
        values = x[part.span]
        magnitude, spread = np.abs(values), estimate_spread(values)
        scale = np.copysign(np.minimum(magnitude, get_clamped_scale(magnitude, spread)), values)
        scale[values == 0] = -spread
        scale[np.isinf(values)] = 0
        values -= scale * rng.uniform(distance / 10, distance, part.size)
    return function.inputs.round_to_representable(x)
