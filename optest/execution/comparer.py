"""Compares an operator's results with others by the noise model, and records the differences."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from optest.arrays.blocks import BLOCK_BYTES, sample_elements
from optest.arrays.dtypes import (
    EPS32,
    FLOAT32,
    Array,
    DType,
    get_lowest_precision,
    get_precision,
    is_inexact,
    upcast_dtype,
)
from optest.arrays.equality import is_bitwise_equal
from optest.arrays.values import AnyArray, find_device_floats, is_same_array, to_numpy
from optest.backends.protocol import Kernel
from optest.case.tensor import Tensor
from optest.comparison import (
    Arithmetic,
    Mismatch,
    NoiseModel,
    Source,
    Tolerances,
    compute_max_errors,
    compute_ulp_histogram,
    has_float32_precision,
)
from optest.declaration.validation import parse_tolerances
from optest.errors import CannotVerify, CheckFailure, DeclarationError
from optest.execution.context import Context
from optest.execution.extra_tolerances import drop_tolerated
from optest.execution.failures.output import EXPECTED, OutputReason, ShapeMismatch, ValueMismatch
from optest.execution.oracles import Oracle, find_sensitivity_oracle
from optest.execution.records import ULP_BINS, Difference
from optest.execution.run import Run
from optest.outcomes import Unverified

type SourceLike = Oracle | Callable[[], Oracle | Source]


def require_close(
    run: Run,
    expected: Mapping[str, Array],
    against: str = EXPECTED,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    equal_nan: bool = False,
) -> None:
    """Fail unless the results of `run` match `expected`, by name, within the usual tolerances."""
    if not expected or not expected.keys() <= run.results.keys():
        raise DeclarationError(
            f"expected has {list(expected)}; the results are {list(run.results)}"
        )
    context, limits = Context(run.case, run.record), parse_tolerances(atol, rtol, equal_nan)
    comparer = Comparer(context, run.inputs, partial(find_sensitivity_oracle, run), limits, sides=2)
    for name, values in expected.items():
        comparer.require(run.kernel, name, run.results[name].values, np.asarray(values), against)


class Comparer:
    """Compares the results for one set of inputs with others.

    `source` measures the sensitivity of the results to the inputs. It is run, or if it is a
    function even resolved, only when that is needed. `sides` is 2 if both sides are rounded.
    """

    def __init__(
        self,
        context: Context,
        inputs: Sequence[Tensor],
        source: SourceLike | None,
        limits: Tolerances,
        sides: float = 1,
        ignores_ill_conditioned: bool = False,
    ) -> None:
        self.context, self.inputs = context, inputs
        self.tolerances, self.tolerance_multiplier = limits, sides
        self._float_values = {tensor.name: tensor.values for tensor in inputs if tensor.is_inexact}
        self._oracle = source if isinstance(source, Oracle) else None
        self._ignores_ill_conditioned = ignores_ill_conditioned
        get_source = None if source is None else partial(_resolve_source, source)
        self.model = NoiseModel(
            self._float_values,
            self._oracle.as_source() if self._oracle else get_source,
            is_gradient=context.case.is_derivative,
            ignores_ill_conditioned=ignores_ill_conditioned,
        )

    def require(
        self,
        kernel: Kernel,
        name: str,
        actual: AnyArray,
        expected: AnyArray,
        against: str = EXPECTED,
    ) -> None:
        """Fail unless `actual` is within rounding of `expected`, and record the difference."""
        route = kernel.route
        if actual.shape != expected.shape:
            raise CheckFailure(ShapeMismatch(route, name, against, actual.shape, expected.shape))
        if name in self.context.case.state and self._is_unchanged_state(name, actual, expected):
            return
        self.record_difference(kernel, name, actual, expected, against)
        if mismatch := self.find_mismatch(name, actual, expected):
            raise CheckFailure(ValueMismatch(route, name, against, mismatch.summarize()))
        if name in self.model.unresolved_names:
            raise CannotVerify(Unverified(OutputReason.ILL_CONDITIONED, name=name, route=route))
        if actual.size and not self.tolerances.equal_nan and not _has_finite_value(actual):
            raise CannotVerify(Unverified(OutputReason.NO_FINITE_VALUE, name=name, route=route))

    def record_difference(
        self, kernel: Kernel, name: str, actual: AnyArray, expected: AnyArray, against: str
    ) -> None:
        if not actual.size:
            return
        # The user may change a declared array afterwards, but copying a large one is too slow.
        if isinstance(expected, np.ndarray) and expected.nbytes <= BLOCK_BYTES:
            expected = expected.copy()
        labels = (kernel.place, kernel.mode, name, against)
        measure = partial(_measure_difference, labels, actual, expected)
        self.context.record.pending_differences.append(measure)

    def _is_unchanged_state(self, name: str, actual: AnyArray, expected: AnyArray) -> bool:
        """Return whether neither side updated the input `name`, which may then hold NaN."""
        before = next(tensor.values for tensor in self.inputs if tensor.name == name)
        if not is_bitwise_equal(actual, before):
            return False
        return np.array_equal(to_numpy(actual), to_numpy(expected), equal_nan=True)

    def find_mismatch(
        self, name: str, actual: AnyArray, expected: AnyArray, extra_atol: float | Array = 0.0
    ) -> Mismatch | None:
        """Find what differs by more than rounding. `extra_atol` adds to the default `atol`."""
        arithmetic = self.get_arithmetic(actual)
        passed = self._get_passed_comparisons(name, expected, extra_atol)
        keys = [
            self._make_key(name, arithmetic, each) for each in (self.tolerances.equal_nan, False)
        ]
        if any(key in passed and is_bitwise_equal(actual, passed[key]) for key in keys):
            return None
        mismatch = self.model.find_mismatch(
            name, actual, expected, arithmetic, self.tolerances, extra_atol
        )
        if not self.tolerances.is_specified:
            mismatch = drop_tolerated(self.context.case, mismatch)
        if not mismatch:
            passed[keys[0]] = actual
        return mismatch

    def _get_passed_comparisons(
        self, name: str, expected: AnyArray, extra_atol: float | Array
    ) -> dict[Hashable, AnyArray]:
        """Return the job's earlier passes against `expected`, if it is the oracle's own result."""
        oracle = self._oracle
        if not oracle or name not in oracle.values or np.any(extra_atol):
            return {}
        return oracle.run.passed_comparisons if is_same_array(oracle.values[name], expected) else {}

    def _make_key(self, name: str, arithmetic: Arithmetic, equal_nan: bool) -> Hashable:
        own_names = self._oracle and self._oracle.run.own_names
        tolerances = self.tolerances._replace(equal_nan=equal_nan)
        return (
            (own_names or {}).get(name, name),
            arithmetic,
            tolerances,
            self._ignores_ill_conditioned,
        )

    def get_arithmetic(self, actual: AnyArray) -> Arithmetic:
        """Return the model of how `actual` was computed."""
        case, floats = self.context.case, self._float_values.values()
        working, is_cast = _get_working_dtype(actual.dtype, tuple(x.dtype for x in floats))
        precision = get_lowest_precision(
            case.compute_precision, self.context.record.compute_precision
        )
        if precision and precision.eps >= _get_eps(working):
            working, is_cast = precision.dtype, False
        term_count = max([1.0, *(x.size / max(actual.size, 1) for x in floats)])
        min_rtol = self.context.backend.float64_rtol if _get_eps(working) < EPS32 else 0.0
        if min_rtol and is_inexact(actual.dtype) and actual.size > 8:
            if has_float32_precision(to_numpy(actual)):
                min_rtol = 0.0  # float32 constants do not explain float32 arithmetic throughout
        return Arithmetic(
            working, term_count, self.tolerance_multiplier, case.repeat, min_rtol, None, is_cast
        )


@lru_cache(256)
def _get_working_dtype(result: DType, inputs: tuple[DType, ...]) -> tuple[DType, bool]:
    """Return the dtype that intermediate results may be rounded to, and whether no input has it.

    Nothing is computed in float8. The widest input limits the accuracy of a wider result.
    """
    usable = [dtype for dtype in inputs if dtype.itemsize > 1]
    widest = min(usable, key=_get_eps, default=FLOAT32 if inputs else result)
    if not is_inexact(result) or result.itemsize == 1:
        return max(usable, key=_get_eps, default=FLOAT32), False
    working = max(result, widest, key=_get_eps)
    return working, bool(usable) and all(_get_eps(dtype) < _get_eps(working) for dtype in usable)


def _get_eps(dtype: DType) -> float:
    return get_precision(dtype).eps


def _resolve_source(source: SourceLike) -> Source:
    resolved = source if isinstance(source, Oracle) else source()
    return resolved.as_source() if isinstance(resolved, Oracle) else resolved


def _measure_difference(
    labels: tuple[str, str, str, str], actual: Any, expected: Any
) -> Difference:
    if actual is not expected and (located := find_device_floats(actual, expected)):
        device, [actual_tensor, expected_tensor] = located
        dtype = upcast_dtype(expected.dtype, upcast_dtype(actual.dtype, FLOAT32))
        absolute, relative, ulp = device.compute_max_errors(
            actual_tensor, expected_tensor, dtype, actual.dtype
        )
    elif is_bitwise_equal(actual, expected):
        absolute = relative = ulp = 0.0
    else:
        absolute, relative, ulp = compute_max_errors(to_numpy(actual), to_numpy(expected))
    histogram = compute_ulp_histogram(actual, expected, ULP_BINS)  # which reads only samples
    return Difference(*labels, absolute, relative, ulp, histogram)


def _has_finite_value(array: AnyArray) -> bool:
    return bool(np.isfinite(sample_elements(array, 1)).any() or np.isfinite(to_numpy(array)).any())
