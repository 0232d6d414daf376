"""Estimates the rounding error σ of each element from reruns of the source, in stages.

A *linear* run has errors far above the source's own and far below most discontinuities, and its
changes are scaled to the kernel's precision. A *pair* is two runs with opposite errors of several
times the true size, whose asymmetry shows the discontinuities that rounding could cross.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from optest.arrays.blocks import SAMPLE_SIZE, estimate_typical_abs, get_max_abs, sample_indices
from optest.arrays.dtypes import EPS32, EPS64, Array
from optest.arrays.perturbation import Perturbation
from optest.comparison.arithmetic import Arithmetic
from optest.comparison.sampling import Sample, Sampler

LINEAR_RUN_COUNTS = (1, 2, 4)  # most correct kernels need one run or none
MAX_LINEAR_RUN_COUNT = 12  # while each further run explains more elements
PAIR_COUNTS = (2, 4, 8)
MAX_PAIR_COUNT = 32  # while further pairs keep finding discontinuities
LINEAR_SIZE, LOW_PRECISION_LINEAR_SIZE = 2.0**-16, 2.0**-5  # the latter for a half-precision source
PAIR_AMPLIFICATION = 4
NEGLIGIBLE_RATIO = 1024  # a magnitude this many times below another affects no test here
# A linear run counts up to this many times the σ of a well-conditioned element. That cannot hide a
# discontinuity or an unwritten element, so it need not distinguish those from a derivative.
MAX_LINEAR_FACTOR = 16
ASYMMETRY_RATIO = 3  # between two opposite changes, of which one has crossed a discontinuity
# On the largest discontinuity that is found. An element of a gradient may sum several.
JUMP_MARGIN, GRADIENT_JUMP_MARGIN = 1.25, 2
# The inputs of an opaque formula are perturbed by this many operations' errors, in place of those
# inside it. Half precision gets no such factor, as a fused kernel computes in float32.
OPAQUE_OPERATION_COUNT = 4
# The kernel's own formula sets its tolerance only if simulated rounding changes the typical result
# by at most this many times as much as perturbed inputs do. Beyond that, it is unstable.
MAX_INSTABILITY = 8
GROSS_INSTABILITY, MAX_GROSS_FRACTION = 1 << 16, 0.02  # or that of this fraction of the results
SHORT_SUM = 64  # terms
SMALLEST_PERTURBATION = 64  # in eps of the source: the smallest that survives its own roundings
# Data is rarely exactly at a discontinuity, and rounding then selects the side. If a larger
# fraction of the elements is at one and differs, the tie-breaking rule itself differs.
MAX_BOUNDARY_FRACTION = 0.01


class Estimate(NamedTuple):
    sigma: Array
    changes: Sequence[Array] = ()  # of each run, scaled to the true size
    jump: Array | float = 0.0  # the largest discontinuity within rounding
    is_final: bool = False  # whether it has the true size, and so counts in full


class SigmaEstimator:
    """Measures the result `name` of a sampler's source. All `indices` are flat.

    For a gradient, either side of a discontinuity is correct even exactly at it.
    """

    def __init__(
        self, sampler: Sampler, name: str, arithmetic: Arithmetic, is_gradient: bool
    ) -> None:
        self.sampler, self.source, self.name = sampler, sampler.source, name
        self.arithmetic, self.is_gradient = arithmetic, is_gradient
        self.linear_size = LINEAR_SIZE if self.source.eps <= EPS32 else LOW_PRECISION_LINEAR_SIZE

    @cached_property
    def is_simulated_reference(self) -> bool:
        """Whether rounding is simulated inside a formula that the kernel does not share."""
        sample = self._make_sample(self.linear_size, 1, is_simulated=True)
        return not self.source.is_under_test and self.sampler.is_simulated(sample)

    @cached_property
    def is_simulated(self) -> bool:
        """Whether rounding is simulated in the pairs."""
        if not self.source.is_under_test:
            return self.is_simulated_reference
        if not self.sampler.is_simulated(self._make_sample(self.linear_size, 1, True)):
            return False
        is_derived = self.is_gradient and not self.sampler.trace.has_derivative_rule
        return is_derived or self._is_formula_stable()

    @property
    def has_precise_source(self) -> bool:
        """Whether the source's own errors are far below those of a pair, or are not a fault's."""
        eps, arithmetic = self.source.eps, self.arithmetic
        if self.source.is_under_test:
            return eps * NEGLIGIBLE_RATIO < arithmetic.unit_roundoff
        return eps * SMALLEST_PERTURBATION < arithmetic.storage_sigma

    @property
    def pair_size(self) -> float:
        true_size = PAIR_AMPLIFICATION * self.arithmetic.storage_sigma
        return true_size if self.has_precise_source else max(true_size, self.linear_size)

    def _make_sample(
        self, size: float, seed: int, is_simulated: bool, moves_zeros: bool = False
    ) -> Sample:
        zero_scale = self.sampler.zero_scale if moves_zeros else 0.0
        if is_simulated:
            rounding = self.arithmetic.make_rounding(size, seed)
            return Sample(Perturbation(size, seed, False, zero_scale), rounding)
        return Sample(Perturbation(size * self._opaque_factor, seed, False, zero_scale))

    @property
    def _opaque_factor(self) -> float:
        return 1.0 if self.arithmetic.is_low_precision else math.sqrt(OPAQUE_OPERATION_COUNT)

    def measure_linear_change(
        self, seed: int, indices: Array, is_simulated: bool, is_complete: bool = True
    ) -> Array:
        """Without `is_complete`, constants are exact, and sums of unequal terms count as short."""
        sample = self._make_sample(self.linear_size, seed, is_simulated)
        if (rounding := sample.rounding) and not is_complete:
            sample = sample._replace(
                rounding=rounding._replace(constant=0.0, max_term_count=SHORT_SUM)
            )
        change = self.sampler.measure_change(self.name, sample, Sample(), indices)
        return change * (self.arithmetic.sigma / self.linear_size)

    def iterate_linear_estimates(self, indices: Array, magnitudes: Array) -> Iterator[Estimate]:
        """Yield estimates from ever more runs. `magnitudes` are the scales of the elements."""
        changes: list[Array] = []
        if self.is_simulated_reference and self.arithmetic.is_low_precision:
            magnitudes = np.asarray(get_max_abs(magnitudes))  # a discontinuity far exceeds even it
        limit = MAX_LINEAR_FACTOR * self.arithmetic.sigma * magnitudes
        for seed in range(1, MAX_LINEAR_RUN_COUNT + 1):
            change = self.measure_linear_change(seed, indices, self.is_simulated_reference)
            changes.append(np.where(np.abs(change) <= limit, change, 0))
            if seed in LINEAR_RUN_COUNTS or seed > LINEAR_RUN_COUNTS[-1]:
                yield Estimate(_compute_rms(changes) * seed / (seed + 1), changes)

    def iterate_pair_estimates(self, indices: Array) -> Iterator[Estimate]:
        size, is_simulated = self.pair_size, self.is_simulated
        scale = self.arithmetic.sigma / size
        # A decomposed operator may differ from the fused one by more than rounding.
        base = Sample(None, self.arithmetic.make_rounding(0.0, 0)) if is_simulated else Sample()
        variance, jump, max_change = (np.zeros(len(indices)) for _ in range(3))
        changes: list[Array] = []
        # What opposite changes share is curvature, which grows with the square of the size. In a
        # gradient it may be a sum of discontinuities, which grows with the square root.
        has_many_jumps = self.is_gradient and self.has_precise_source
        even_scale = PAIR_AMPLIFICATION ** (0.5 if has_many_jumps else -1)
        margin = GRADIENT_JUMP_MARGIN if self.is_gradient else JUMP_MARGIN
        for seed in range(1, MAX_PAIR_COUNT + 1):
            up, down = (
                self.sampler.measure_change(
                    self.name,
                    self._make_sample(each, seed, is_simulated, self.is_gradient),
                    base,
                    indices,
                )
                for each in (size, -size)
            )
            low, high = np.minimum(abs(up), abs(down)), np.maximum(abs(up), abs(down))
            is_jump = (high > ASYMMETRY_RATIO * low) & (self.has_precise_source or self.is_gradient)
            even = abs(up + down) * even_scale
            variance += np.where(is_jump, low, np.hypot(abs(up - down), even) / 2) ** 2
            jump, max_change = np.maximum(jump, high * is_jump), np.maximum(max_change, high)
            changes.append(
                np.where(is_jump, (up + down) * math.sqrt(scale), (up - down) * scale / 2)
            )
            if seed in PAIR_COUNTS or (seed > PAIR_COUNTS[-1] and not seed % PAIR_COUNTS[1]):
                sigma = np.sqrt(variance / seed) * scale * seed / (seed + (seed < PAIR_COUNTS[-1]))
                is_valid = self._flag_repeatable(indices, max_change)
                # A change that is 0 by chance is asymmetric too, but small.
                large_jump = margin * jump * (is_valid & (jump * scale > sigma))
                yield Estimate(sigma * is_valid, changes, large_jump, True)

    def _flag_repeatable(self, indices: Array, max_change: Array) -> Array | bool:
        if not self.source.is_under_test:
            return True
        return self.sampler.measure_variation(self.name, indices) <= max_change / 2

    def flag_exact_jumps(self, indices: Array, jump: Array | float) -> Array:
        """Flag the elements that `jump` under the smallest perturbation that the source shows."""
        eps = self.source.eps
        size = SMALLEST_PERTURBATION * eps if eps <= EPS64 else 2 * eps
        up, down = (
            self.sampler.measure_change(self.name, Sample(Perturbation(each, 1)), Sample(), indices)
            for each in (size, -size)
        )
        return np.asarray(np.maximum(np.abs(up), np.abs(down)) > jump / 4) & (np.asarray(jump) > 0)

    def measure_float32_error(self, indices: Array) -> Array:
        """Return the RMS error of an opaque formula's float32 runs, scaled to the compute dtype."""
        samples = [self._make_sample(self.linear_size, seed, False) for seed in LINEAR_RUN_COUNTS]
        errors = [
            self.sampler.measure_change(self.name, each._replace(is_float32=True), each, indices)
            for each in samples
        ]
        return _compute_rms(errors) * (self.arithmetic.unit_roundoff / (EPS32 / 2))

    def flag_cancelled(self, values: Array, sigma: Array) -> Array:
        """Flag the `values` that are 0 but for the source's own rounding."""
        own_error = SMALLEST_PERTURBATION * self.source.eps * sigma / self.arithmetic.sigma
        return np.asarray(np.abs(values) <= own_error)

    def _is_formula_stable(self) -> bool:
        """Constants, long sums, and results that cancel to rounding error do not count."""
        indices = sample_indices(self.source.results[self.name].size, SAMPLE_SIZE)
        simulated, opaque = (
            _compute_rms(
                [self.measure_linear_change(s, indices, each, False) for s in LINEAR_RUN_COUNTS]
            )
            for each in (True, False)
        )
        magnitudes = np.abs(self.sampler.get_values(self.name, Sample(), indices))
        stable = np.hypot(opaque, self.arithmetic.sigma * magnitudes)
        typical = self.arithmetic.sigma * estimate_typical_abs(magnitudes)
        # What has cancelled is noise, which any perturbation of the inputs replaces.
        is_noise = magnitudes * self.arithmetic.sigma <= MAX_INSTABILITY * opaque * self.linear_size
        is_judged = ~(self.flag_cancelled(magnitudes, simulated) & is_noise)
        is_unstable = is_judged & (simulated > MAX_INSTABILITY * stable)
        is_gross = is_judged & (simulated > GROSS_INSTABILITY * (stable + typical))
        is_rare = np.mean(is_gross) <= MAX_GROSS_FRACTION
        return bool(2 * np.sum(is_unstable) <= np.sum(is_judged) and is_rare)


def _compute_rms(changes: Sequence[Array]) -> Array:
    return np.asarray(np.sqrt(sum(np.abs(change) ** 2 for change in changes) / len(changes)))
