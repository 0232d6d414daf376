"""Reruns the source of the expected values with perturbed inputs and simulated rounding."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from typing import NamedTuple

import attrs
import numpy as np

from optest.arrays.blocks import estimate_typical_abs, gather_elements, sample_elements
from optest.arrays.dtypes import EPS64, FLOAT64, Array, upcast
from optest.arrays.perturbation import Perturbation, perturb_array
from optest.arrays.values import AnyArray, HostArrays, to_numpy
from optest.comparison.arithmetic import SMALL_SAMPLE_SIZE, Rounding
from optest.errors import Refusal

type Arrays = Mapping[str, AnyArray]
type Evaluate = Callable[[Arrays], Arrays]  # the results for other values of the float inputs

REPLAY_COUNT = 3  # of each run; uninitialized memory is unlikely to be equal so often
MAX_CACHED_ELEMENTS = 1 << 23  # in the results of all runs but the first
ZERO_FRACTION = 1 / 1024  # of the smallest typical input: the magnitude that an exact zero is given


@attrs.define
class Trace:
    """What the simulated runs have seen of a formula."""

    has_operations: bool = False  # on its float inputs; else it is opaque
    has_derivative_rule: bool = False  # a handwritten one, which may be unstable by itself


class Source(NamedTuple):
    """A function that computes the expected values, or similar ones, for other inputs."""

    results: Arrays  # for the unperturbed inputs
    evaluate: Evaluate
    eps: float  # of its arithmetic
    is_under_test: bool = True  # whether it is the kernel itself, in any dtype
    # Within this context, `evaluate` adds rounding errors to each operation.
    simulate: Callable[[Rounding, Trace], AbstractContextManager[object]] | None = None
    evaluate_float32: Evaluate | None = None  # the same formula, in float32


class Sample(NamedTuple):
    """Identifies one run of a source."""

    perturbation: Perturbation | None = None
    rounding: Rounding | None = None
    is_float32: bool = False


class Sampler:
    """Runs `source` for each `Sample` of the float `inputs`. All `indices` are flat."""

    def __init__(self, source: Source, inputs: Arrays) -> None:
        self.source, self.trace = source, Trace()
        self.inputs = {name: x for name, x in inputs.items() if x.size and not _is_mask(x)}
        self.can_simulate = source.simulate is not None and source.eps <= EPS64
        self._results: dict[Sample, Arrays] = {Sample(): source.results}
        self._result_size = sum(result.size for result in source.results.values())
        self._variations: dict[str, Array] = {}
        self._replayed: set[Sample] = set()

    @cached_property
    def zero_scale(self) -> float:
        return ZERO_FRACTION * (
            min(map(estimate_typical_abs, self.inputs.values()), default=0) or 1
        )

    def get_values(self, name: str, sample: Sample, indices: Array) -> Array:
        """Return elements of the result `name`; NaN if it is absent or has another shape."""
        result, base = self.get_results(sample).get(name), self.source.results.get(name)
        if result is None or base is None or result.shape != base.shape:
            return np.full(len(indices), np.nan)
        values = upcast(gather_elements(result, indices))
        return values.astype(FLOAT64) if values.dtype.kind in "biu" else values

    def measure_change(self, name: str, sample: Sample, base: Sample, indices: Array) -> Array:
        """Return the signed change of those elements from `base`; 0 where it is unknown."""
        change = self.get_values(name, sample, indices) - self.get_values(name, base, indices)
        return np.where(np.isfinite(change), change, 0)

    def get_results(self, sample: Sample) -> Arrays:
        if (results := self._results.get(sample)) is None:
            results = self._run(sample)
            is_small = (len(self._results) - 1) * self._result_size <= MAX_CACHED_ELEMENTS
            if is_small or not sample.perturbation:
                self._results[sample] = results
        return results

    def is_simulated(self, sample: Sample) -> bool:
        """Return whether the formula runs with the rounding of `sample`. If not, it is opaque."""
        self.can_simulate = (
            self.can_simulate and bool(self.get_results(sample)) and self.trace.has_operations
        )
        return self.can_simulate

    def measure_variation(self, name: str, indices: Array) -> Array:
        """Return how much those elements vary when the runs without simulation are repeated.

        An unwritten or accumulating element changes at every run, which must not raise its
        tolerance. The order is shuffled, as the contents of reused memory depend on it.
        """
        pending = [s for s in self._results if not s.rounding and s not in self._replayed]
        self._replayed.update(pending)
        for index in np.random.default_rng(0).permutation(REPLAY_COUNT * len(pending)):
            self._replay(pending[index % len(pending)])
        variations = self._variations.get(name)
        return np.zeros(len(indices)) if variations is None else variations[indices]

    def _replay(self, sample: Sample) -> None:
        for name, replay in self._run(sample).items():
            first, base = self._results[sample].get(name), self.source.results.get(name)
            if base is not None and first is not None and base.shape == first.shape == replay.shape:
                distance = compute_distance(to_numpy(first), to_numpy(replay)).reshape(-1)
                self._variations[name] = np.maximum(self._variations.get(name, 0.0), distance)

    def _run(self, sample: Sample) -> Arrays:
        """Evaluate at the perturbed inputs, or if they are refused, at inward perturbed ones."""
        perturbation = sample.perturbation
        inward = [perturbation._replace(is_inward=True)] if perturbation else []
        for each in (perturbation, *inward):
            with suppress(Refusal):
                return self._evaluate(sample, self.perturb_inputs(each) if each else {})
        return {}

    def _evaluate(self, sample: Sample, values: Arrays) -> Arrays:
        source = self.source
        if sample.is_float32:
            return source.evaluate_float32(HostArrays(values)) if source.evaluate_float32 else {}
        if not sample.rounding or not source.simulate:
            return source.evaluate(values)
        with source.simulate(sample.rounding, self.trace):
            return source.evaluate(values)

    def perturb_inputs(self, perturbation: Perturbation) -> Arrays:
        return {name: perturb_array(x, perturbation) for name, x in self.inputs.items()}


def compute_distance(first: Array, second: Array) -> Array:
    """Return the absolute difference of each element, which is inf between a NaN and a number."""
    first, second = upcast(first), upcast(second)
    if first.dtype.kind in "biu":
        first = first.astype(float)
    is_equal = (first == second) | (np.isnan(first) & np.isnan(second))
    distance = np.abs(np.asarray(second - first))
    return np.where(is_equal, 0.0, np.where(np.isnan(distance), np.inf, distance))


def _is_mask(values: AnyArray) -> bool:
    """Return whether `values` are only zeros and ones, which an operator may compare exactly."""
    sample = sample_elements(values, SMALL_SAMPLE_SIZE)
    if values.size < 2 or not ((sample == 0) | (sample == 1)).all():
        return False
    array = to_numpy(values)
    return bool(((array == 0) | (array == 1)).all() and array.any() and not array.all())
