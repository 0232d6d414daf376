"""Finds the results that an edge case leaves undefined: random draws, tied indices, and poles."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from optest.arrays.blocks import compute_magnitudes, get_max_abs
from optest.arrays.dtypes import EPS64, Array, cast_array, get_precision, upcast
from optest.arrays.equality import is_bitwise_equal
from optest.comparison import REPLAY_COUNT
from optest.execution.oracles import Oracle, find_random_outputs
from optest.execution.run import Run
from optest.generators.variant import get_kind_traits

EXACT_KINDS = ("zeros", "ones", "halves")  # on whose values arithmetic seldom rounds
FLOAT64_SHIFT = 1e-5  # at a small value, it survives even float32 arithmetic inside a reference
LOW_PRECISION_SHIFT = 0.25  # exact in any dtype, and keeps a half below the next integer
POLE_GAPS = (1e-9, 1e-12)  # relative; both far below float32's rounding, and above float64's
POLE_GROWTH = 1.1  # from the first gap to the second; even a logarithm grows by a third
PERTURBATION_COUNT = 8  # of rounding size, among which a tied index is likely to change


def evaluate_output(oracle: Oracle, name: str, values: Mapping[str, Array]) -> Array | None:
    """Return the result `name` for other `values`. None if its shape or presence changes."""
    result = oracle.evaluate(values).get(name)
    return result if result is not None and result.shape == oracle.arrays[name].shape else None


def is_result_undefined(kind_name: str, run: Run, name: str, oracle: Oracle) -> bool:
    """Return whether a result is a random draw, or is undefined at a pole, a tie or a NaN."""
    kind = get_kind_traits(kind_name)
    if name in find_random_outputs(run) or (kind.may_be_singular and _is_at_pole(oracle)):
        return True
    if kind_name == "attributes" and _is_unwritten(name, oracle):
        return True
    floats = [tensor for tensor in run.inputs if tensor.is_inexact]
    if run.arrays[name].dtype.kind not in "iu" or not floats:
        return False
    if kind.has_nan or kind.has_inf:
        return True
    if kind_name in EXACT_KINDS and is_on_threshold(run.arrays[name], name, oracle):
        return False
    rng = np.random.default_rng(0)
    for _ in range(PERTURBATION_COUNT):
        inputs = {t.name: _perturb_by_rounding(t.data, rng) for t in floats}
        perturbed = evaluate_output(oracle, name, inputs)
        if perturbed is not None and not np.array_equal(perturbed, oracle.arrays[name]):
            replays = [({}, oracle.arrays[name]), (inputs, perturbed)] * REPLAY_COUNT
            return all(np.array_equal(oracle.evaluate(xs)[name], y) for xs, y in replays)
    return False


def _is_unwritten(name: str, oracle: Oracle) -> bool:
    """Return whether a flag stops the reference from writing, as NumPy's `where` does."""
    return not is_bitwise_equal(
        oracle.run.rerun_on_poisoned_memory().arrays[name], oracle.run.arrays[name]
    )


def is_on_threshold(actual: Array, name: str, oracle: Oracle) -> bool:
    """Return whether `actual` is a rounded or counted value, and not a tied index.

    Where it differs, the two answers are those from just above and just below the input.
    """
    floats = {t.name: upcast(t.data) for t in oracle.run.inputs if t.is_inexact and t.size > 1}
    shift = FLOAT64_SHIFT if oracle.eps <= EPS64 else LOW_PRECISION_SHIFT
    up, down = (
        evaluate_output(oracle, name, {n: x + sign * shift for n, x in floats.items()})
        for sign in (1, -1)
    )
    if up is None or down is None:
        return False
    expected = oracle.arrays[name]
    is_between = ((actual == up) & (expected == down)) | ((actual == down) & (expected == up))
    return bool((is_between | (actual == expected)).all())


def _is_at_pole(oracle: Oracle) -> bool:
    """Return whether a result is unbounded near this input, as the inverse of a singular matrix is.

    Rounding alone then decides between inf, NaN and a number. A jump, as at a tie, is bounded.
    """
    if oracle.eps > EPS64:
        return False
    rng = np.random.default_rng(0)
    floats = {t.name: t.data for t in oracle.run.inputs if t.is_inexact}
    directions = {name: x * rng.uniform(-1, 1, x.shape) for name, x in floats.items()}
    far, near = (
        oracle.evaluate({n: np.asarray(x + gap * directions[n]) for n, x in floats.items()})
        for gap in POLE_GAPS
    )
    magnitudes = [
        (compute_magnitudes(y), compute_magnitudes(near[name]))
        for name, y in far.items()
        if name in near and y.shape == near[name].shape
    ]
    return any(((first > 1) & (second > POLE_GROWTH * first)).any() for first, second in magnitudes)


def _perturb_by_rounding(x: Array, rng: np.random.Generator) -> Array:
    size = 8 * max(get_precision(x.dtype).eps, 1e3 * EPS64) * (get_max_abs(x) or 1.0)
    return cast_array(np.asarray(upcast(x) + rng.uniform(-size, size, x.shape)), x.dtype)
