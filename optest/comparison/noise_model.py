"""Decides whether a result differs from the expected one by more than rounding."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property, partial

import numpy as np

from optest.arrays.dtypes import EPS32, Array, cast_array, get_precision, is_inexact
from optest.arrays.equality import is_all_close, is_bitwise_equal
from optest.arrays.values import AnyArray, to_numpy
from optest.comparison.arithmetic import Arithmetic, Tolerances
from optest.comparison.floats import ComparisonOptions, FloatComparison
from optest.comparison.floor import SUM_RTOL_FRACTION, can_be_update
from optest.comparison.integers import find_unexplained_indices
from optest.comparison.mismatch import Mismatch, find_mismatch
from optest.comparison.sampling import Sampler, Source
from optest.comparison.sigma import SigmaEstimator

FLOAT32_MARGIN = 1 + 1 / 64  # for the error of a float32 result before its final rounding
REQUIRED_RESOLUTION = 0.1  # a comparison that would pass this relative error has verified little


class NoiseModel:
    """Compares the results for one set of float `inputs`.

    `source` is a function if it is costly to find; it is then called only if the data alone does
    not explain an error. For gradients, `inputs` include the output gradients. With
    `ignores_ill_conditioned`, an element that rounding changes by half is not compared.
    """

    def __init__(
        self,
        inputs: Mapping[str, AnyArray],
        source: Source | Callable[[], Source] | None,
        is_gradient: bool = False,
        ignores_ill_conditioned: bool = False,
    ) -> None:
        self.inputs, self.source, self.is_gradient = inputs, source, is_gradient
        self.ignores_ill_conditioned = ignores_ill_conditioned
        self.unresolved_names: set[str] = set()  # that passed, as a 10% error would have too

    @cached_property
    def sampler(self) -> Sampler | None:
        if self.source is None or not self.inputs:
            return None
        source = self.source if isinstance(self.source, Source) else self.source()
        return Sampler(source, self.inputs)

    def _make_estimator(self, name: str, arithmetic: Arithmetic) -> SigmaEstimator | None:
        if not self.sampler or name not in self.sampler.source.results:
            return None
        return SigmaEstimator(self.sampler, name, arithmetic, self.is_gradient)

    @np.errstate(all="ignore")
    def find_mismatch(
        self,
        name: str,
        actual: AnyArray,
        expected: AnyArray,
        arithmetic: Arithmetic,
        tolerances: Tolerances,
        extra_atol: Array | float = 0.0,
    ) -> Mismatch | None:
        """Find what rounding does not explain. `extra_atol` adds to the default tolerance."""
        if not is_inexact(actual.dtype):
            return self._find_integer_mismatch(name, actual, expected, arithmetic, tolerances)
        if not is_inexact(expected.dtype):
            expected = to_numpy(expected).astype(float)
        atol, rtol, equal_nan = tolerances
        is_comparable = actual.dtype.kind == "c" or expected.dtype.kind != "c"
        is_low_precision = get_precision(actual.dtype).eps > EPS32
        if tolerances.is_specified and is_comparable and is_low_precision:
            actual, expected = to_numpy(actual), cast_array(to_numpy(expected), actual.dtype)
        safe_rtol = self._get_safe_rtol(actual, arithmetic) if rtol is None else rtol
        if is_all_close(actual, expected, safe_rtol, atol or 0.0):
            return None
        if atol is not None and rtol is not None:
            actual, expected = to_numpy(actual), to_numpy(expected)
            expected = cast_array(expected, actual.dtype) if is_comparable else expected
            return find_mismatch(actual, expected, rtol, atol, equal_nan)
        options = ComparisonOptions(
            arithmetic, tolerances, extra_atol, self.ignores_ill_conditioned
        )
        get_estimator = partial(self._make_estimator, name, arithmetic)
        comparison = FloatComparison((actual, expected), self.inputs, options, get_estimator)
        mismatch = comparison.find_mismatch(has_formula=isinstance(self.source, Source))
        if not mismatch and comparison.resolution > REQUIRED_RESOLUTION:
            self.unresolved_names.add(name)
        return mismatch

    def _get_safe_rtol(self, actual: AnyArray, arithmetic: Arithmetic) -> float:
        """Return a relative error that passes all three tests for any data."""
        roundoff = get_precision(actual.dtype).eps / 2
        last_rounding = roundoff * arithmetic.multiplier
        if arithmetic.is_low_precision or roundoff > arithmetic.unit_roundoff:
            return last_rounding * FLOAT32_MARGIN
        if can_be_update(arithmetic, self.inputs):
            return 4 * last_rounding
        return arithmetic.rtol * SUM_RTOL_FRACTION

    def _find_integer_mismatch(
        self,
        name: str,
        actual: AnyArray,
        expected: AnyArray,
        arithmetic: Arithmetic,
        tolerances: Tolerances,
    ) -> Mismatch | None:
        if is_bitwise_equal(actual, expected):
            return None
        actual, expected = to_numpy(actual), to_numpy(expected)
        mismatch = find_mismatch(actual, expected, tolerances.rtol or 0.0, tolerances.atol or 0.0)
        if not mismatch or tolerances.is_specified:
            return mismatch
        if not (estimator := self._make_estimator(name, arithmetic)):
            return mismatch
        unexplained = find_unexplained_indices(
            estimator, actual.reshape(-1), expected.reshape(-1), np.flatnonzero(mismatch.mask)
        )
        if not len(unexplained):
            return None
        atol = np.full(actual.size, np.inf)
        atol[unexplained] = 0
        return find_mismatch(actual, expected, 0.0, atol.reshape(actual.shape))
