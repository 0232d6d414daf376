"""Rejects a result that is less precise than all inputs, whose dtype would widen its tolerance."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from optest import backends
from optest.arrays.dtypes import DType, get_precision, is_inexact
from optest.case import tree
from optest.case.case import Case
from optest.declaration.validation import find_float_dtype
from optest.errors import CheckFailure, Refusal, Unavailable
from optest.execution.failures.output import LowPrecisionResult
from optest.execution.oracles import get_reference_oracle
from optest.execution.pairing import build_reference_case, pair_results
from optest.execution.run import Run


def check_result_dtypes(run: Run, names: Iterable[str]) -> None:
    """Fail on such a result among `names`, unless the declaration accounts for its dtype."""
    floats = [t.dtype for t in run.inputs if t.is_inexact]
    if not floats or not run.case.checks_result_dtypes:
        return
    input_dtype = max(floats, key=_get_eps)
    for name in names:
        dtype = run.results[name].dtype
        # float8 is a storage format, which no kernel returns by accident.
        if is_inexact(dtype) and dtype.itemsize > 1 and _get_eps(dtype) > _get_eps(input_dtype):
            if not _is_intended(run, name, dtype):
                route = run.kernel.route
                raise CheckFailure(LowPrecisionResult(route, name, str(dtype), str(input_dtype)))


def _get_eps(dtype: DType) -> float:
    return get_precision(dtype).eps


def _is_intended(run: Run, name: str, dtype: DType) -> bool:
    case, precision = run.case, run.compute_precision
    if any(output.name == name and output.dtype is not None for output in case.outputs):
        return True
    if (precision and precision.eps >= _get_eps(dtype)) or _has_dtype_argument(case, dtype):
        return True
    if case.reference:
        return _is_reference_dtype(run, name, dtype)
    return backends.load(case.backend).is_built_in(case)


def _has_dtype_argument(case: Case, dtype: DType) -> bool:
    constants = [value for _, node in case.call.arguments for value in tree.get_constants(node)]
    dtypes = map(find_float_dtype, [*constants, *case.attributes.values()])
    return any(each is not None and each == dtype for each in dtypes)


def _is_reference_dtype(run: Run, name: str, dtype: DType) -> bool:
    """Return whether the reference returns `dtype`, in its upcast run or in the declared dtypes."""
    oracle, callee = get_reference_oracle(run), run.case.reference
    assert oracle and callee
    if name not in oracle.values:  # it leaves this result out
        return backends.load(run.case.backend).is_built_in(run.case)
    if oracle.values[name].dtype == dtype:
        return True
    backend = backends.load(callee.backend)
    if not backend.checks_dtypes:  # it might misread other dtypes than float64
        return False
    inputs = [t.with_view(None) for t in (*run.inputs, *callee.own_inputs) if not t.buffer]
    case = build_reference_case(run.case, callee, inputs, list(run.results))
    with suppress(Refusal, Unavailable):
        declared = Run(run.record, backend.kernel(case, oracle.run.kernel.place, "eager"))
        pair_results(run, declared)
        return name in declared.results and declared.results[name].dtype == dtype
    return False
