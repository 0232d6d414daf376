"""Critical values, and Chernoff bounds on the probability of a count."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from optest.arrays.dtypes import Array

FALSE_ALARM_RATE = 1e-4  # the upper bound for a whole check
MIN_PROBABILITY, MAX_PROBABILITY = 1e-300, 1 - 1e-16  # keep logarithms and quotients finite
FAMILY_COUNT = 8  # families of tests for each result


class SignificanceLevel:
    """Divides `FALSE_ALARM_RATE` among comparisons and families of tests (Bonferroni)."""

    def __init__(self, comparison_count: int = 1) -> None:
        self.alpha = FALSE_ALARM_RATE / FAMILY_COUNT / comparison_count

    def get_max_surprisal(self, test_count: int) -> float:
        """Return the critical -log(probability) for each of `test_count` two-sided tests."""
        return math.log(2 * max(test_count, 1) / self.alpha)

    def get_max_score(self, test_count: int) -> float:
        """Return the critical value of `normalize_sum` for terms that are symmetric about 0."""
        return math.sqrt(2 * self.get_max_surprisal(test_count))


def compute_surprisal(
    counts: Array, total: Array | int, min_probability: Array, max_probability: Array
) -> Array:
    """Return a lower bound on -log(probability) of each binomial count out of `total`."""
    frequency = counts / total
    nearest = np.clip(frequency, min_probability, max_probability)
    probability = np.clip(nearest, MIN_PROBABILITY, MAX_PROBABILITY)
    with np.errstate(all="ignore"):
        terms = [
            frequency * np.log(frequency / probability),
            (1 - frequency) * np.log((1 - frequency) / (1 - probability)),
        ]
    return np.asarray(total * np.nan_to_num(terms).sum(0))


def normalize_sum(total: ArrayLike, sum_of_squares: ArrayLike) -> Array:
    return np.asarray(np.divide(total, np.sqrt(np.maximum(sum_of_squares, MIN_PROBABILITY))))
