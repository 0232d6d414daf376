"""Calls a random operator many times, as a program would: its generator advances between calls."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from optest import backends
from optest.arrays.dtypes import FLOAT32, Array, is_inexact, upcast
from optest.backends.protocol import Kernel
from optest.case.case import Case
from optest.errors import CannotVerify
from optest.execution.failures.distribution import DistributionReason
from optest.execution.run import Run
from optest.execution.seeding import replace_seed_arguments, share_generators
from optest.outcomes import Unverified

MAX_ELEMENTS_PER_CALL = 1 << 15  # that are kept, except in the complete calls
COMPLETE_CALL_COUNT = 4  # calls that are kept complete, to test for dependence at any lag


class Sampler:
    """Draws the results `names` of the kernel of `run`, starting from `seed`."""

    def __init__(self, run: Run, names: Sequence[str], seed: int) -> None:
        self.run, self.names, self.seeds = run, names, itertools.count(seed + 1)
        self.backend = backends.load(run.case.backend)
        case = run.case.replace(inputs=tuple(run.inputs), reseeds=False, seed=seed)
        self.case = share_generators(case, seed)
        self.has_seed_argument = replace_seed_arguments(self.case, 0) is not None
        self.kernel = self._build_kernel(self.case)

    def _build_kernel(self, case: Case) -> Kernel:
        return self.backend.kernel(case, self.run.kernel.place, self.run.kernel.mode)

    def draw_calls(self, count: int) -> tuple[dict[str, Array], dict[str, Array]]:
        """Return a subsample of the elements of each call, and all elements of the first calls."""
        subsampled: dict[str, list[Array]] = {name: [] for name in self.names}
        complete: dict[str, list[Array]] = {name: [] for name in self.names}
        with self.backend.seeded(self.case.seed), backends.load("numpy").seeded(self.case.seed):
            for call_index in range(count):
                for name, values in self._draw_once().items():
                    if values.shape != self.run.arrays[name].shape:
                        raise CannotVerify(Unverified(DistributionReason.VARYING_SHAPE, name=name))
                    subsampled[name].append(_subsample_elements(values))
                    if call_index < COMPLETE_CALL_COUNT or values.size <= MAX_ELEMENTS_PER_CALL:
                        complete[name].append(values)
        return _stack_calls(subsampled), _stack_calls(complete)

    def _draw_once(self) -> dict[str, Array]:
        case = self.has_seed_argument and replace_seed_arguments(self.case, next(self.seeds))
        kernel = self._build_kernel(case) if case else self.kernel
        return self.run.compute_values(kernel.case.inputs, self.names, kernel)


def _subsample_elements(values: Array) -> Array:
    """Return a strided subsample that spans all axes of a large result."""
    steps = [1] * values.ndim
    while (
        sample := values[tuple(slice(None, None, step) for step in steps)]
    ).size > MAX_ELEMENTS_PER_CALL:
        steps[int(np.argmax(sample.shape))] += 2  # odd, to include every SIMD lane
    return sample if sample.size == values.size else sample.copy()


def _stack_calls(calls: Mapping[str, Sequence[Array]]) -> dict[str, Array]:
    return {name: _convert_to_real(np.array(values)) for name, values in calls.items()}


def _convert_to_real(draws: Array) -> Array:
    """Convert to real floats. A complex number becomes a pair."""
    if draws.dtype.kind == "c":
        return np.stack([draws.real, draws.imag], -1)
    return upcast(draws, FLOAT32) if is_inexact(draws.dtype) else draws.astype(float)
