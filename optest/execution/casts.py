"""Decides whether a reference run or an upcast run is made with its casts overridden.

A function that calls `x.float()` is a step function in float64. With a `CastOverride` that cast is
the identity. The plain run comes first: it shows whether there is any cast, it fills the function's
own caches in their true dtypes, and the overridden run must agree with it. If that one raises or
disagrees, the rest of the job uses plain runs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import attrs
import numpy as np

from optest import backends
from optest.arrays.blocks import sample_elements
from optest.arrays.dtypes import Array, DType, Precision, get_precision, is_inexact, upcast
from optest.arrays.values import unwrap_arrays
from optest.backends.casts import CastTrace
from optest.backends.protocol import Kernel, Result
from optest.case.case import Case, CastOverride
from optest.errors import BackwardRaised, Refusal, Unavailable
from optest.execution.records import FORWARD

USER_ERRORS = (Refusal, BackwardRaised, Unavailable)
SAMPLE_SIZE = 4096  # elements of each result that are compared with the plain run
CANCELLED_ULPS = 8  # of the largest result: the error of a result that cancels to 0
MIN_EQUAL_FRACTION = 0.9  # of an integer result, in which rounding may break a tie the other way


@attrs.define
class CastState:
    """What a job has found out about the casts of one function. The sets hold phases."""

    without_casts: set[str] = attrs.Factory(set)
    verified: set[str] = attrs.Factory(set)
    is_disabled: bool = False


_states: ContextVar[dict[Hashable, CastState] | None] = ContextVar("casts", default=None)


@contextmanager
def share_cast_states() -> Iterator[None]:
    token = _states.set(defaultdict(CastState))
    try:
        yield
    finally:
        _states.reset(token)


def override_casts(case: Case, precision: Precision | None, dtype: DType | None) -> Case:
    """Return `case` for a run in `dtype`, in which casts down to `precision` are the identity."""
    backend = backends.load(case.backend)
    if precision and dtype is not None and get_precision(dtype).eps < precision.eps:
        if backend.overrides_casts and not (case.op_type or backend.is_built_in(case)):
            return case.replace(cast_override=CastOverride(precision, dtype))
    return case.replace(cast_override=None)


def _get_state(kernel: Kernel) -> CastState:
    case, states = kernel.case, _states.get()
    key = id(case.function), case.cast_override, case.derivative, kernel.route
    return CastState() if states is None else states[key]


def call_with_cast_override[T: Mapping[str, Any]](
    kernel: Kernel, phase: str, call: Callable[[bool], T]
) -> T:
    """Run a forward or a backward. `call` gets whether it has been called before."""
    if not kernel.case.cast_override:
        return call(False)
    state = _get_state(kernel)
    if state.is_disabled or state.without_casts >= {FORWARD, phase}:
        return call(False)
    plain = None
    needs_plain_run = phase not in state.verified or not kernel.has_plain_run
    if needs_plain_run:
        trace = CastTrace(is_applied=False)
        with suppress(*USER_ERRORS), kernel.trace_casts(trace):
            plain = call(False)
        kernel.has_plain_run = True
        if not trace.has_cast and (phase == FORWARD or FORWARD in state.without_casts):
            if plain is None:
                return _disable_override(state, call)
            if phase not in state.verified:
                state.without_casts.add(phase)
                return plain
    trace, overridden = CastTrace(is_applied=True), None
    with suppress(*USER_ERRORS), kernel.trace_casts(trace):
        overridden = call(needs_plain_run)
    if overridden is None or trace.is_unsafe:
        return _disable_override(state, call)
    if plain is not None and phase not in state.verified:
        if not _do_results_agree(overridden, plain, kernel.case.cast_override.precision.eps):
            return _disable_override(state, call)
    state.verified.add(phase)
    return overridden


def _disable_override[T](state: CastState, call: Callable[[bool], T]) -> T:
    """Make a plain run. If that raises too, the override was not the cause."""
    result = call(True)
    state.is_disabled = True
    return result


def _do_results_agree(overridden: Mapping[str, Any], plain: Mapping[str, Any], eps: float) -> bool:
    """Return whether they share half their digits, as they do not if native code misread one."""
    actual, expected = _sample_results(overridden), _sample_results(plain)
    if {n: x.shape for n, x in actual.items()} != {n: x.shape for n, x in expected.items()}:
        return False
    scales = {
        n: _compute_rms(x[np.isfinite(x)]) for n, x in expected.items() if is_inexact(x.dtype)
    }
    atol = CANCELLED_ULPS * eps * max(scales.values(), default=0.0)

    def is_close(name: str) -> bool:
        if name not in scales:
            equal_count = np.count_nonzero(actual[name] == expected[name])
            return bool(equal_count >= MIN_EQUAL_FRACTION * expected[name].size)
        errors = (actual[name] - expected[name])[np.isfinite(expected[name])]
        return bool(_compute_rms(errors) <= eps**0.5 * scales[name] + atol)

    return all(map(is_close, expected))


def _sample_results(results: Mapping[str, Any]) -> dict[str, Array]:
    arrays = {
        n: y.values if isinstance(y, Result) else y for n, y in unwrap_arrays(results).items()
    }
    return {
        name: upcast(sample_elements(x, SAMPLE_SIZE)) for name, x in arrays.items() if x is not None
    }


def _compute_rms(values: Array) -> float:
    return float(np.linalg.norm(values) / max(values.size, 1) ** 0.5)
