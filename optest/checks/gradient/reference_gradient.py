"""Compares a gradient with a reference gradient, element by element, by the noise model."""

from __future__ import annotations

import math
from functools import cached_property, partial
from typing import Any

import numpy as np

from optest.arrays.blocks import (
    compute_magnitudes,
    estimate_typical_abs,
    get_max_abs,
    sample_elements,
    sort_magnitudes,
)
from optest.arrays.dtypes import EPS32, FLOAT32, FLOAT64, Array, get_precision, upcast, upcast_dtype
from optest.arrays.elementwise import reduce_chunks
from optest.arrays.equality import is_bitwise_equal
from optest.arrays.perturbation import Perturbation
from optest.arrays.values import AnyArray, HostArrays, to_numpy, unwrap_arrays
from optest.checks.gradient.function import Arrays, KernelFunction, Values
from optest.comparison import (
    CANCELLED_ULPS,
    MAX_CANCELLATION_SCALE,
    MAX_SIGMAS,
    Arithmetic,
    Mismatch,
    NoiseModel,
    Sample,
    Sampler,
    Source,
    Tolerances,
    estimate_cancellation_scale,
    get_underflow_atol,
)
from optest.differentiation import estimate_spread

GRAD_OUTPUT_SUFFIX = "@dy"  # marks an output gradient among the inputs that are perturbed
FLOAT32_TERM_RATIO = 8  # a float32 backward subtracts terms up to this many times its results
LARGE_PERCENTILE = 99  # of a gradient's magnitudes: its large terms, without outliers
MAX_TYPICAL_SIZE = 4096  # elements, among which no term is far above that percentile
TIE_JUMP_RTOL = 0.1  # a gradient that changes by more under a tiny perturbation is at a tie
TIE_PERTURBATION = 1e-9  # far above float64's rounding, and far below any gap between real values
# A reduction's gradient is assumed to be a mean's. In an edge case a sum may saturate what follows
# it, so its terms may be this many times larger. That allows at most 2% of a mean's gradient.
MAX_SUM_TO_MEAN_RATIO = 4096
# Some backwards take the logarithm of the output gradient, and lose this many eps if it is scaled.
LOGARITHM_ULPS = 500


class ReferenceGradient:
    """The gradients of `function` for `grad_outputs`, and the tolerances of others against them.

    With `has_large_terms`, a gradient may be a small difference of large products.
    """

    def __init__(
        self,
        function: KernelFunction,
        grad_outputs: Arrays,
        gradients: Arrays | None = None,
        tolerances: Tolerances | None = None,
        min_rtol: float = 0.0,
        has_large_terms: bool = False,
        is_edge_case: bool = False,
    ) -> None:
        self.function, self.grad_outputs, self.min_rtol = function, grad_outputs, min_rtol
        self.tolerances = (tolerances or Tolerances())._replace(equal_nan=True)
        self.gradients = gradients or function.get_cached_gradients(grad_outputs)
        self.has_large_terms, self.is_edge_case = has_large_terms, is_edge_case

    def with_grad_outputs(self, grad_outputs: Arrays) -> ReferenceGradient:
        return ReferenceGradient(
            self.function, grad_outputs, None, self.tolerances, self.min_rtol, self.has_large_terms
        )

    def find_mismatch(
        self, name: str, gradients: Arrays, function: KernelFunction
    ) -> Mismatch | None:
        """Find what rounding does not explain in `gradients[name]`, which `function` computed."""
        actual, expected = unwrap_arrays(gradients)[name], unwrap_arrays(self.gradients)[name]
        if is_bitwise_equal(actual, expected):
            return None
        arithmetic = self._describe_arithmetic(name, function)
        compare = partial(
            self._model.find_mismatch, name, actual, expected, arithmetic, self.tolerances
        )
        if not (mismatch := compare()) or self.tolerances.atol is not None:
            return mismatch
        is_undefined = self._find_undefined(gradients[name], self.gradients[name], function)
        is_tie = self._find_valid_ties(gradients, arithmetic)[name]
        extra_atol = np.where(is_undefined | is_tie, np.inf, 0.0)
        return compare(extra_atol) if extra_atol.any() else mismatch

    @cached_property
    def _model(self) -> NoiseModel:
        function = self.function
        grad_outputs = unwrap_arrays(self.grad_outputs)
        inputs = {**function.get_float_inputs()}
        inputs |= {name + GRAD_OUTPUT_SUFFIX: value for name, value in grad_outputs.items()}
        evaluate = partial(_compute_perturbed_gradients, function, grad_outputs)
        eps = _get_gradient_eps(function)
        evaluate_float32 = partial(evaluate, in_float32=True) if eps < EPS32 else None
        kernel = function.kernel
        source = Source(
            unwrap_arrays(self.gradients),
            evaluate,
            eps,
            function.is_under_test,
            kernel.simulate_rounding if kernel.simulator_type else None,
            evaluate_float32,
        )
        return NoiseModel(inputs, source, True, ignores_ill_conditioned=self.is_edge_case)

    @property
    def _sampler(self) -> Sampler:
        assert self._model.sampler
        return self._model.sampler

    def _describe_arithmetic(self, name: str, function: KernelFunction) -> Arithmetic:
        reference, dtype = self.function, function.compute_dtype
        parts = (*reference.inputs.parts, *reference.outputs.parts)
        max_length = max(max(part.shape, default=1) for part in parts)
        max_size = max(reference.inputs.size, reference.outputs.size)
        term_count = max(max_size / max(function.input_values[name].size, 1), max_length)
        # Edge cases make hundreds of comparisons, of which the worst is further out in the tail.
        is_equally_precise = _get_gradient_eps(reference) >= get_precision(dtype).eps
        multiplier = 2 if is_equally_precise or self.is_edge_case else 1
        min_rtol = self.min_rtol
        if self.has_large_terms:  # a backward may recompute `exp(score - logsumexp)`
            max_input = max(map(get_max_abs, function.get_float_inputs().values()))
            min_rtol += CANCELLED_ULPS * min(get_precision(dtype).eps, EPS32) * max_input
        arithmetic = Arithmetic(dtype, term_count, multiplier, function.repeat_count, min_rtol)
        # Large terms cancel in the float32 intermediates of a low-precision backward too.
        ratio = FLOAT32_TERM_RATIO if self.has_large_terms or not arithmetic.is_low_precision else 1
        return arithmetic._replace(cancellation_scale=self._estimate_cancellation(name) * ratio)

    @cached_property
    def _output_scale(self) -> float:
        inputs, outputs = self.function.input_values, self.function.output_values
        return max(estimate_cancellation_scale(y, inputs.values()) for y in outputs.values())

    def _estimate_cancellation(self, name: str) -> float:
        """Estimate the magnitude of the terms that a backward subtracts to get a small result.

        That happens in saturation, and in the gradient of a bias that a normalization removes.
        """
        function, expected = self.function, unwrap_arrays(self.gradients)[name]
        spread = estimate_spread(compute_magnitudes(sample_elements(function.input_values[name])))
        derivative = min(1.0, MAX_CANCELLATION_SCALE * self._output_scale / spread)
        # Another input's rounding error is multiplied by that input.
        others = [x for key, x in function.get_float_inputs().items() if key != name]
        factor = max([1.0, *map(estimate_typical_abs, others)]) ** 2 if self.is_edge_case else 1.0
        derivative = factor if self.has_large_terms and others else derivative * factor
        fan_in = function.outputs.size / max(expected.size, 1)
        if fan_in >= 1:
            gain = math.sqrt(fan_in)
        else:
            gain = min(1.0, fan_in * MAX_SUM_TO_MEAN_RATIO) if self.is_edge_case else fan_in
        magnitudes = sort_magnitudes(expected)
        large_term = float(magnitudes[len(magnitudes) * LARGE_PERCENTILE // 100])
        if self.is_edge_case:  # the largest of many terms is far beyond that percentile
            large_term *= max(1.0, expected.size / MAX_TYPICAL_SIZE) ** 0.5
        grad_output = max(map(estimate_typical_abs, unwrap_arrays(self.grad_outputs).values()))
        return max(large_term, grad_output * derivative * gain)

    def _find_undefined(self, actual: Array, expected: Array, function: KernelFunction) -> Array:
        """Flag the elements where the reference gradient is undefined or out of range."""
        is_same_dtype = expected.dtype == actual.dtype
        max_value = np.inf if is_same_dtype else get_precision(actual.dtype).max_value / 4
        is_undefined = ~(compute_magnitudes(expected) < max_value)
        y, max_output = self.function.value, get_precision(function.compute_dtype).max_value
        if not np.isfinite(y).all() or get_max_abs(y) >= max_output:
            is_undefined = is_undefined | ~np.isfinite(upcast(actual))
        return np.asarray(is_undefined)

    def _find_valid_ties(self, gradients: Arrays, arithmetic: Arithmetic) -> dict[str, Array]:
        """Flag equal inputs to a max or a sort whose gradients have the correct sum.

        Any split of that sum among them is correct.
        """
        sampler, names = self._sampler, list(gradients)
        size = max(TIE_PERTURBATION, 4 * sampler.source.eps)  # what the source can resolve
        samples = [
            Sample(Perturbation(sign * size, seed, True, sampler.zero_scale))
            for seed in (1, 2)
            for sign in (1, -1)
        ]
        rtol = arithmetic.rtol + MAX_SIGMAS * arithmetic.sigma
        jumps, errors, tolerances = [], [], []
        for name in names:
            expected = np.nan_to_num(upcast(self.gradients[name]).ravel(), posinf=0, neginf=0)
            indices, magnitudes = np.arange(len(expected)), np.abs(expected)
            changes = [np.abs(sampler.measure_change(name, s, Sample(), indices)) for s in samples]
            scale = magnitudes + estimate_typical_abs(expected)
            jumps.append(np.max(changes, 0) > TIE_JUMP_RTOL * scale)
            errors.append(upcast(gradients[name]).ravel() - expected)
            tolerances.append(rtol * (magnitudes + np.abs(errors[-1])))
        x = np.concatenate([upcast(self.function.primals[name]).ravel() for name in names])
        has_jump, error, tolerance = map(np.concatenate, (jumps, errors, tolerances))
        is_valid = np.zeros(len(x), bool)
        if has_jump.any():
            groups = np.unique(x, return_inverse=True)[1]
            totals = np.hypot(np.bincount(groups, error.real), np.bincount(groups, error.imag))
            is_tie = np.bincount(groups, has_jump) > 0
            is_valid = (is_tie & (totals <= np.bincount(groups, tolerance)))[groups]
        masks = np.split(is_valid, np.cumsum([gradients[name].size for name in names])[:-1])
        return {n: mask.reshape(gradients[n].shape) for n, mask in zip(names, masks, strict=True)}


def _get_gradient_eps(function: KernelFunction) -> float:
    return max(function.backward_eps, min(function.eps, EPS32))


def _compute_perturbed_gradients(
    function: KernelFunction, grad_outputs: Values, values: Values, in_float32: bool = False
) -> Values:
    """Compute the gradients with `values` in place of some inputs and `grad_outputs`."""
    perturbed = {name: values.get(name + GRAD_OUTPUT_SUFFIX, x) for name, x in grad_outputs.items()}
    return unwrap_arrays(function.compute_gradients_at(values, HostArrays(perturbed), in_float32))


def _count_unequal(xp: Any, actual: Any, base: Any, factor: float) -> tuple[Any]:
    return (xp.count_nonzero(actual != base * factor),)


def compare_backward_runs(
    function: KernelFunction, actual: AnyArray, base: AnyArray, factor: float = 1.0
) -> Mismatch | None:
    """Compare `actual` with `base * factor`: two runs of one backward, with no sensitivity."""
    real_dtype = FLOAT64 if upcast_dtype(base.dtype) == base.dtype else FLOAT32
    chunks = reduce_chunks(_count_unequal, [actual, base], real_dtype, factor)
    if not any(count for [count] in chunks):
        return None
    actual, base = to_numpy(actual), to_numpy(base)
    expected, dtype = np.asarray(upcast(base, FLOAT32) * factor), function.compute_dtype
    term_count = max(function.outputs.size / max(base.size, 1), LOGARITHM_ULPS**2)
    scale = get_max_abs(expected)
    arithmetic = Arithmetic(dtype, term_count, multiplier=2, cancellation_scale=scale)
    underflow = max(get_underflow_atol(base.dtype), get_underflow_atol(dtype))
    is_compared = np.isfinite(expected)
    if factor > 1 and dtype == np.float16:  # intermediates may overflow, as loss scaling expects
        is_compared &= np.isfinite(actual)
    if base.itemsize == 1:  # float8 may saturate where other dtypes overflow
        is_compared &= compute_magnitudes(base) < get_precision(base.dtype).max_value
    rtol = arithmetic.rtol + arithmetic.unit_roundoff * MAX_SIGMAS
    extra_atol = np.where(is_compared, rtol * scale + 4 * underflow * max(abs(factor), 1), np.inf)
    return NoiseModel({}, None).find_mismatch(
        "", actual, expected, arithmetic, Tolerances(), extra_atol
    )
