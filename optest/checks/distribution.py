"""`check_distribution`: a sampler's body, its tails, and the independence of its draws."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from optest.arrays.dtypes import EPS32, Array, get_precision, is_inexact
from optest.arrays.equality import is_bitwise_equal
from optest.backends.protocol import Kernel
from optest.comparison.distributions import marginals
from optest.comparison.distributions.bounds import SignificanceLevel
from optest.comparison.distributions.findings import IdenticalCalls
from optest.comparison.distributions.independence import find_strongest_dependence
from optest.comparison.distributions.marginals import Cdf, Thresholds
from optest.errors import CannotVerify, CheckFailure, DeclarationError
from optest.execution.context import Context
from optest.execution.failures.distribution import (
    DistributionMismatch,
    DistributionReason,
    MissingSamplerOutput,
)
from optest.execution.failures.output import OTHER, REFERENCE
from optest.execution.oracles import Oracle, find_random_outputs
from optest.execution.other import OtherImplementation
from optest.execution.pairing import pair_results
from optest.execution.run import Run
from optest.execution.sampling import MAX_ELEMENTS_PER_CALL, Sampler
from optest.outcomes import Failure, Unverified


class SampleSize(NamedTuple):
    draw_count: int
    max_calls: int


FULL_SAMPLE = SampleSize(1 << 20, 10_000)
REDUCED_SAMPLE = SampleSize(1 << 18, 1_000)  # for another check that finds a random result
MIN_CALLS = 64  # a difference that shows in every call is then 8 sigmas
CALLS_PER_PILOT_CALL = 16  # a pilot call only sets the thresholds
# Weak dependence is barely significant, so two samplers differ only if their strengths do by this.
MIN_DEPENDENCE_RATIO = 3
TARGET_RESOLUTION = 0.03  # a check that cannot detect this relative error in a rate says so


def check_distribution(context: Context, expected: Any) -> None:
    """Compare each route's results with a `cdf`, or with those of another sampler."""
    if not callable(getattr(expected, "cdf", expected)):
        raise DeclarationError(
            "expected must have a cdf, as a frozen SciPy distribution does, or be another "
            f"sampler; it is a {type(expected).__name__}"
        )
    other = (
        None
        if hasattr(expected, "cdf")
        else OtherImplementation(context, expected, None, with_attributes=True)
    )

    def check_route(kernel: Kernel) -> None:
        run = context.run(kernel)
        run.require_inputs_unchanged()
        names = [name for name in context.list_checked_outputs(run) if name in run.results]
        names = [
            name for name in names if run.arrays[name].size and not run.is_state_unchanged(name)
        ]
        if not names:
            raise CannotVerify(Unverified(DistributionReason.NO_DRAWS, route=kernel.route))
        if other:
            with other.configured():
                other_run = other.context.run(other.build_kernel_for(kernel, list(run.results)))
                pair_results(run, other_run)
                require_same_distribution(context, run, other_run, names, OTHER, FULL_SAMPLE)
            return
        for name in names[1:]:
            context.record_skip(DistributionReason.NO_CDF_FOR_OUTPUT, name=name)
        _require_cdf(context, run, names[0], expected.cdf)

    context.on_each_route(check_route)


class Draws:
    """One result over many calls: `pilot` and `tested` are disjoint subsamples of the calls."""

    def __init__(self, subsampled: Array, complete: Array) -> None:
        pilot_count = max(1, len(subsampled) // (CALLS_PER_PILOT_CALL + 1))
        self.pilot, self.tested = subsampled[:pilot_count], subsampled[pilot_count:]
        self.complete = complete

    @property
    def are_calls_identical(self) -> bool:
        return all(is_bitwise_equal(call, self.tested[0]) for call in self.tested[1:])


def _draw_samples(
    run: Run, names: Sequence[str], sample_size: SampleSize, seed: int
) -> dict[str, Draws]:
    size = min(MAX_ELEMENTS_PER_CALL, *(run.arrays[name].size for name in names))
    call_count = max(math.ceil(sample_size.draw_count / size), MIN_CALLS)
    call_count = min(call_count, sample_size.max_calls)
    call_count += call_count // CALLS_PER_PILOT_CALL
    subsampled, complete = Sampler(run, names, seed).draw_calls(call_count)
    return {name: Draws(subsampled[name], complete[name]) for name in names}


def _make_significance_level(context: Context, output_count: int) -> SignificanceLevel:
    route_count = sum(len(context.get_modes(place)) for place in context.get_places())
    # The stability check compares a route with up to three others.
    return SignificanceLevel(route_count * output_count * 3)


def _get_max_eps(*arrays: Array) -> float:
    return max([EPS32, *(get_precision(a.dtype).eps for a in arrays if is_inexact(a.dtype))])


def _require_cdf(context: Context, run: Run, name: str, cdf: Cdf) -> None:
    draws = _draw_samples(run, [name], FULL_SAMPLE, context.case.seed)[name]
    level = _make_significance_level(context, 1)
    finding: Failure | None = IdenticalCalls()
    if not draws.are_calls_identical:
        if np.ndim(cdf(0.0)):  # each element has its own distribution
            draws = _transform_to_uniform(context, run.arrays[name], draws, cdf)
            cdf = _evaluate_uniform_cdf
        thresholds = Thresholds(draws.pilot, _get_max_eps(run.arrays[name]))
        finding = find_strongest_dependence(draws.complete, thresholds.center, level)
        if finding.strength <= 1:
            finding = marginals.compare_with_cdf(draws.tested, cdf, thresholds, level)
    if finding:
        raise CheckFailure(DistributionMismatch(run.kernel.route, name, "", finding))
    _record_resolution(context, draws, level)


def _evaluate_uniform_cdf(value: float) -> float:
    return min(max(value, 0), 1)


def _transform_to_uniform(context: Context, result: Array, draws: Draws, cdf: Cdf) -> Draws:
    """Apply the probability integral transform, randomized so that it covers point masses."""
    try:
        np.broadcast_shapes(np.shape(cdf(0.0)), result.shape)
    except ValueError:
        shapes = f"{list(np.shape(cdf(0.0)))}, and the result {list(result.shape)}"
        raise DeclarationError(f"the cdf's parameters have shape {shapes}") from None
    values = draws.complete.astype(float)
    margin = _get_max_eps(result) * np.abs(values) / 2 + np.finfo(float).tiny
    low, high = cdf(values - margin), cdf(values + margin)
    probabilities = low + (high - low) * context.rng.random(values.shape)
    return Draws(probabilities, probabilities)


def matches_in_distribution(context: Context, run: Run, oracle: Oracle, name: str) -> bool:
    """Compare a random result with the oracle's by distribution; False if that one is not random.

    Two devices, dtypes or libraries draw different numbers.
    """
    expected_run = oracle.run
    is_unseeded = oracle.name == REFERENCE and not is_bitwise_equal(
        expected_run.again().arrays[name], expected_run.arrays[name]
    )
    if not is_unseeded and name not in find_random_outputs(expected_run):
        return False
    require_same_distribution(context, run, expected_run, [name], oracle.name)
    context.record.details.setdefault("by distribution", []).append(f"{name} against {oracle.name}")
    return True


def require_same_distribution(
    context: Context,
    actual_run: Run,
    expected_run: Run,
    names: Sequence[str],
    against: str,
    sample_size: SampleSize = REDUCED_SAMPLE,
) -> None:
    """Fail unless the two runs' kernels draw the results `names` from the same distribution."""
    for name in names:
        shape = actual_run.arrays[name].shape
        if name not in expected_run.results or expected_run.arrays[name].shape != shape:
            raise CheckFailure(MissingSamplerOutput(against, name, shape))
    seeds = context.rng.integers(1 << 30, size=2)  # distinct, so that the two sides are independent
    sides = [
        _draw_samples(run, names, sample_size, int(seed))
        for run, seed in zip((actual_run, expected_run), seeds, strict=True)
    ]
    level = _make_significance_level(context, len(names))
    for name in names:
        actual, expected = (side[name] for side in sides)
        inputs = (tensor.data for tensor in actual_run.inputs)
        eps = _get_max_eps(actual_run.arrays[name], expected_run.arrays[name], *inputs)
        thresholds = Thresholds(np.concatenate([actual.pilot, expected.pilot]), eps)
        if finding := _compare_samplers(actual, expected, thresholds, level):
            route = actual_run.kernel.route
            raise CheckFailure(DistributionMismatch(route, name, against, finding))
        _record_resolution(context, actual, level)


def _compare_samplers(
    actual: Draws, expected: Draws, thresholds: Thresholds, level: SignificanceLevel
) -> Failure | None:
    if actual.are_calls_identical and not expected.are_calls_identical:
        return IdenticalCalls()
    actual_dependence, expected_dependence = (
        find_strongest_dependence(draws.complete, thresholds.center, level)
        for draws in (actual, expected)
    )
    if actual_dependence.strength > max(1, expected_dependence.strength) * MIN_DEPENDENCE_RATIO:
        return actual_dependence
    if expected_dependence.strength > max(1, actual_dependence.strength) * MIN_DEPENDENCE_RATIO:
        return attrs.evolve(expected_dependence, is_missing=True)
    return marginals.compare_with_draws(actual.tested, expected.tested, thresholds, level)


def _record_resolution(context: Context, draws: Draws, level: SignificanceLevel) -> None:
    """Record the draw count, and the smallest detectable error in a rate of 0.5 if it is large."""
    details, draw_count = context.record.details, draws.tested.size
    details["draws"] = min(draw_count, details.get("draws", draw_count))
    if (resolution := 2 * level.get_max_score(1) / math.sqrt(draw_count)) > TARGET_RESOLUTION:
        context.record_skip(
            DistributionReason.TOO_FEW_DRAWS, resolution=resolution, draw_count=draw_count
        )
