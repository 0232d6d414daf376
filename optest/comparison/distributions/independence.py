"""Tests for dependence between the elements of one call, and between calls.

The sign of the difference of two calls is symmetric at each element, whatever its distribution.
If elements are independent, so are those signs, and their autocorrelation at any lag is noise.
"""

from __future__ import annotations

import numpy as np

from optest.arrays.dtypes import Array
from optest.comparison.distributions.bounds import SignificanceLevel, normalize_sum
from optest.comparison.distributions.findings import Dependence, LagUnit, Statistic

MAX_DRAWS = 1 << 18  # that are tested, unless four calls hold more
MAX_ELEMENTS_PER_CALL = 1 << 20  # only the leading ones are tested


def find_strongest_dependence(draws: Array, center: float, level: SignificanceLevel) -> Dependence:
    """Test every lag, in the values and in their distances from `center`."""
    rows = draws.reshape(len(draws), -1)[:, :MAX_ELEMENTS_PER_CALL]
    size = rows.shape[1]
    rows = rows[: min(len(rows), max(4, MAX_DRAWS // size)) // 4 * 4]
    max_score, candidates = level.get_max_score(2 * 3 * size), []
    for statistic, values in (
        (Statistic.VALUE, rows),
        (Statistic.MAGNITUDE, np.abs(rows - center)),
    ):
        within, between = map(np.abs, _compute_correlation_scores(values))
        shift, strength = abs(int(between.argmax()) - size + 1), float(between.max()) / max_score
        candidates.append(Dependence(statistic, shift, LagUnit.SHIFT_BETWEEN_CALLS, strength))
        if size > 1:
            lag, unit = _convert_lag(int(within.argmax()) + 1, draws.shape[1:])
            candidates.append(Dependence(statistic, lag, unit, float(within.max()) / max_score))
    return max(candidates, key=lambda dependence: dependence.strength)


def _compute_correlation_scores(rows: Array) -> tuple[Array, Array]:
    """Return the normalized sums of products at each lag: within a call, and between two calls."""
    size = rows.shape[1]
    # In each group of four calls, two successive ones are compared with the next two.
    pairs = [(rows[i::4], rows[i + 2 :: 4]) for i in (0, 1)]
    signs = [(a > b).astype(np.float32) - (a < b) for a, b in pairs]
    sums, counts = _correlate_rows(*signs), _correlate_rows(*map(np.abs, signs))
    within, between = (
        normalize_sum(total, np.maximum(count, 1))
        for total, count in zip(sums, counts, strict=True)
    )
    return within[1:size], np.roll(between, size - 1)[: 2 * size - 1]


def _correlate_rows(first_rows: Array, second_rows: Array) -> list[Array]:
    """Return the autocorrelation and the cross-correlation of integer rows, summed over rows."""
    fft_size = 1 << (2 * first_rows.shape[1] - 1).bit_length()
    first, second = (np.fft.rfft(rows, fft_size) for rows in (first_rows, second_rows))
    power = (first.real**2 + first.imag**2 + second.real**2 + second.imag**2).sum(0)
    spectra = power, (first * second.conj()).sum(0)
    return [np.fft.irfft(spectrum, fft_size).round() for spectrum in spectra]


def _convert_lag(element_lag: int, shape: tuple[int, ...]) -> tuple[int, LagUnit]:
    if len(shape) > 1 and not element_lag % shape[-1]:
        return element_lag // shape[-1], LagUnit.ROWS
    return element_lag, LagUnit.ELEMENTS
