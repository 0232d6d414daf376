"""Verifies the Jacobian along random directions: one in the usual case, a few more in others."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise

import numpy as np

from optest.arrays.blocks import estimate_typical_abs, gather_elements, sample_elements
from optest.arrays.dtypes import EPS32, EPS64, upcast
from optest.arrays.packing import Segment
from optest.differentiation.bisection import JacobianRow, find_worst_output
from optest.differentiation.directional import DirectionalTest, Linearization, compute_norm
from optest.differentiation.discrepancy import SUBGRADIENT_ERRORS
from optest.differentiation.estimator import get_step_size
from optest.differentiation.findings import (
    MAX_FINE_RESOLUTION,
    InconclusiveCause,
    InconclusiveError,
    IncorrectDerivativeError,
    Verification,
    VerificationOptions,
)
from optest.differentiation.function import Function
from optest.differentiation.non_finite import require_singular_points
from optest.differentiation.patterns import find_pattern
from optest.differentiation.perturbations import (
    Perturbation,
    StepScale,
    draw_nearby_point,
    draw_perturbation,
    draw_tied_perturbation,
    get_absolute_scale,
    get_clamped_scale,
    get_relative_scale,
)
from optest.errors import Refusal

# All empirical.
MAX_GROUP_COUNT = 16  # inputs are tested one by one up to this many, and in groups beyond
SAMPLE_SIZE = 4  # outputs exactly at a non-differentiable point that are examined
TIE_BREAK_COUNT = 16  # nearby points that are tested if the backward is discontinuous at ties
MAX_JOINT_RESOLUTION = 1e-4  # an input that the joint test resolves less is tested alone
MAX_ATTEMPT_COUNT = 4  # at one step: without NaN elements, or with imprecise constants
MAX_UNVERIFIED_FRACTION = 0.1  # of the outputs, above which the result is inconclusive
MAX_WEAK_FRACTION = 0.01  # of the outputs, above which a larger step is tried
MIN_GENERIC_FRACTION = 0.75  # of the values; only half of a symmetric matrix's are distinct
SMALL_STEP_FACTOR, TINY_STEP_FACTOR = 1 / 20, 1 / 20_000  # the tiny step is lost in a float32 cast
MAX_CAST_NOISE = 1e-4  # relative to the outputs; larger noise is not float32's rounding


class Coverage:
    """What the tests at `base` have shown about the inputs `parts`."""

    def __init__(self, base: Linearization, parts: Sequence[Segment]) -> None:
        self.base, self.parts, is_finite = base, parts, base.is_finite
        self.finite_count = np.count_nonzero(is_finite)
        self.is_unverified = is_finite  # outputs that were smooth in no test
        # A sample of the outputs, whose derivative was never far above its error.
        self.is_weak = sample_elements(is_finite)
        self.global_resolution, self.is_constant = math.inf, True
        self.noises: list[float] = []  # in each test, of a typical output that is not smooth

    def add_test(self, test: DirectionalTest) -> None:
        (value, error, is_smooth), eps = test.estimate, self.base.function.eps
        self.noises.append(0.0 if is_smooth.all() else estimate_typical_abs(error[~is_smooth]))
        # Below float64, a failure that no entry explains is left to the aligned directions.
        if test.has_passed or eps > EPS64:
            self.is_unverified = self.is_unverified & ~is_smooth
        if test.has_passed:
            value, error, is_smooth = map(sample_elements, test.estimate)
            is_resolved = (value == 0) | (error < eps**0.25 * np.abs(value))
            self.is_weak = self.is_weak & ~(is_smooth & is_resolved)
        if norm := math.hypot(*(compute_norm(test.terms[part.span]) for part in self.parts)):
            self.is_constant = False
            if test.has_passed:
                self.global_resolution = min(self.global_resolution, test.tolerance / norm)

    @property
    def unverified_fraction(self) -> float:
        return float(np.count_nonzero(self.is_unverified) / self.finite_count)

    @property
    def resolution(self) -> float:
        return self.global_resolution * math.sqrt(sum(part.size for part in self.parts))

    @property
    def is_resolved(self) -> bool:
        is_weak = np.count_nonzero(self.is_weak) > MAX_WEAK_FRACTION * len(self.is_weak)
        return not is_weak and self.global_resolution <= MAX_FINE_RESOLUTION

    @property
    def has_cast_noise(self) -> bool:
        """Whether the noise is small but did not shrink with the step, as that of a cast."""
        previous, last = [0.0, 0.0, *self.noises][-2:]
        scale = max(self.base.output_scale, estimate_typical_abs(self.base.y))
        return previous / 4 < last < MAX_CAST_NOISE * scale


def has_generic_inputs(function: Function) -> bool:
    """Return whether the inputs are random data, and no two of them are equal.

    At zeros, round numbers and repeated values, a wrong formula may give the correct result.
    """
    arrays = [x for x in function.input_values.values() if x.size]
    samples = [np.abs(upcast(sample_elements(x))) for x in arrays]
    if not all(np.count_nonzero(x % 0.125) > MIN_GENERIC_FRACTION * len(x) for x in samples):
        return False
    if len({x.tobytes() for x in samples}) < len(samples):
        return False
    for x in arrays:  # an axis along which the data is repeated, or a symmetric matrix
        lengths = [min(x.shape[axis], 2 if axis < -2 else 4) for axis in range(-x.ndim, 0)]
        indices = np.ravel_multi_index(tuple(np.indices(lengths)), x.shape) if lengths else 0
        corner = gather_elements(x, np.ravel(indices))
        if len(set(upcast(corner).ravel().tolist())) <= MIN_GENERIC_FRACTION * corner.size:
            return False
    return True


class RandomDirections:
    def __init__(
        self, function: Function, options: VerificationOptions, rng: np.random.Generator
    ) -> None:
        self.function, self.options, self.rng = function, options, rng
        self.parts = [part for part in function.inputs.parts if part.size]
        self.size = options.delta or get_step_size(function.eps)
        self.get_scale = get_absolute_scale if options.delta else get_clamped_scale
        self.declared = Linearization(function, function.point)
        self.rtol = 0.0  # of the backward's constants; it is raised when they prove imprecise

    def verify_inputs(self) -> dict[Segment, Verification]:
        """Return the verification of each input, or raise."""
        if not self.declared.is_finite.any():
            raise InconclusiveError(InconclusiveCause.NO_FINITE_OUTPUT)
        if not (joint := self._test_regular_point()):
            self._test_ties()
        count = min(len(self.parts), MAX_GROUP_COUNT)
        results: dict[Segment, Verification] = {}
        bounds = [len(self.parts) * index // count for index in range(count + 1)]
        for parts in (self.parts[start:stop] for start, stop in pairwise(bounds)):
            nearby = None if joint else self._nearby or self._try_nearby(parts)
            coverage = Coverage(nearby or self.declared, parts)
            if joint:
                coverage.add_test(joint)
                if count > 1 and coverage.resolution > MAX_JOINT_RESOLUTION:
                    coverage = Coverage(self.declared, parts)
            results |= dict.fromkeys(parts, self._verify_group(coverage))
        return results

    def _draw_perturbation(self, base: Linearization) -> Perturbation:
        function, parts = self.function, self.parts
        return draw_perturbation(function, base.x, parts, self.size, self.rng, self.get_scale)

    def _test_regular_point(self) -> DirectionalTest | None:
        """Return a test of all inputs at the declared point, if it passes and all is smooth."""
        base = self.declared
        if not (self.options.is_edge_case or has_generic_inputs(self.function)):
            return None
        test = base.run_test(self._draw_perturbation(base), self.rng)
        is_regular = test and test.has_passed and (test.estimate.is_smooth >= base.is_finite).all()
        return test if is_regular else None

    def _test_ties(self) -> None:
        """Test the declared point as it is, with its ties, zeros and non-differentiable points."""
        base = self.declared
        get_scale = get_absolute_scale if self.options.delta else get_relative_scale
        perturbation = draw_tied_perturbation(self.function, self.size, self.rng, get_scale)
        if not (test := self._run_test(base, perturbation)):
            return
        # The backward may depend on how the ties are broken because it is wrong for some of them.
        for _ in range(0 if test.has_passed else TIE_BREAK_COUNT):
            if nearby := self._try_nearby(self.parts):
                self._run_test(nearby, self._draw_perturbation(nearby))
        value, error, is_smooth = test.estimate
        outputs = np.flatnonzero(~is_smooth & np.isfinite(error))
        for output in self.rng.choice(outputs, min(len(outputs), SAMPLE_SIZE), replace=False):
            row = JacobianRow(base, test, int(output), self.options.rtol)
            if abs(row.terms.sum() - value[output]) > SUBGRADIENT_ERRORS * error[output]:
                self._require_correct_row(row)

    @cached_property
    def _nearby(self) -> Linearization | None:
        """A point at which no input has its declared values, and no further output is NaN."""
        base = self._try_nearby(self.parts)
        return base if base and (base.is_finite >= self.declared.is_finite).all() else None

    def _try_nearby(self, parts: Sequence[Segment]) -> Linearization | None:
        try:
            base = Linearization(self.function, draw_nearby_point(self.function, parts, self.rng))
        except Refusal:
            return None
        return base if base.is_finite.any() else None

    def _verify_group(self, coverage: Coverage) -> Verification:
        function, base, parts = self.function, coverage.base, coverage.parts
        for size, get_scale in self._iterate_steps(coverage):
            perturbation = draw_perturbation(function, base.x, parts, size, self.rng, get_scale)
            finite_count = sum(np.count_nonzero(np.isfinite(base.x[part.span])) for part in parts)
            test = self._run_test(base, perturbation)
            if test and 2 * np.count_nonzero(test.perturbation.step) >= finite_count:
                coverage.add_test(test)
        if (fraction := coverage.unverified_fraction) > MAX_UNVERIFIED_FRACTION:
            names = tuple(part.name for part in parts)
            raise InconclusiveError(InconclusiveCause.NOT_SMOOTH, names, fraction)
        if coverage.is_constant and function.eps <= EPS64:
            return Verification(1 - fraction, 0.0, 0.0)
        return Verification(1 - fraction, coverage.resolution, coverage.global_resolution)

    def _iterate_steps(self, coverage: Coverage) -> Iterator[tuple[float, StepScale]]:
        """Yield each step size and scale that is still needed. The caller updates `coverage`."""
        eps, size = self.function.eps, self.size
        if not coverage.noises:
            yield size, self.get_scale
        if self.options.delta:
            return
        if not coverage.is_resolved:
            values = (self.function.point[part.span] for part in coverage.parts)
            if not all(1e-2 < (estimate_typical_abs(x) or 1.0) < 1e2 for x in values):
                yield size, get_absolute_scale
        if coverage.unverified_fraction > MAX_WEAK_FRACTION:
            yield size, get_relative_scale
        if coverage.is_unverified.any() and eps <= EPS32:
            yield size * SMALL_STEP_FACTOR, get_clamped_scale
        if coverage.is_unverified.any() and eps <= EPS64 and not coverage.has_cast_noise:
            yield size * TINY_STEP_FACTOR, get_clamped_scale
        # A larger step would only reach the discontinuities of a step function.
        is_smooth = coverage.unverified_fraction <= MAX_UNVERIFIED_FRACTION
        if is_smooth and not (coverage.is_resolved or coverage.is_constant) and eps <= EPS32:
            yield eps ** (1 / 6), get_clamped_scale

    def _run_test(self, base: Linearization, perturbation: Perturbation) -> DirectionalTest | None:
        """Raise if the backward is incorrect, and else return the last test, which may have failed.

        Return None if the operator refuses the step, or NaN gradients remain.
        """
        rtol = self.options.rtol
        for _ in range(MAX_ATTEMPT_COUNT):
            test = base.run_test(perturbation, self.rng, self.rtol)
            if test is None or test.has_passed:
                return test
            if not (is_finite := np.isfinite(test.terms)).all():
                require_singular_points(base, test.gradient, ~is_finite)
                perturbation = perturbation.restrict(is_finite)
                continue
            self._require_correct_row(JacobianRow(base, test, find_worst_output(base, test), rtol))
            if self.rtol:
                return test
            self.rtol = rtol / 3 if rtol else EPS32 / 2
        return None

    def _require_correct_row(self, row: JacobianRow) -> None:
        if entry := row.find_incorrect_entry():
            pattern = find_pattern(entry, self._nearby, self.rng) if self._nearby else None
            is_jittered = row.base is not self.declared
            raise IncorrectDerivativeError(entry._replace(pattern=pattern, is_jittered=is_jittered))
