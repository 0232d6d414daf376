"""The finite-difference estimator, for NumPy arrays and for tensors on any device."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optest.arrays.dtypes import EPS64

type Tensor = Any  # of any library that array-api-compat supports
type Tensors = Mapping[str, Tensor]

HOST_BLOCK_LENGTH = 1 << 13  # NumPy is fastest on blocks whose temporaries stay in the cache
NOISE_SAMPLE_SIZE = 2048  # outputs from which the noise that all of them share is estimated
# Noise above this many times an output's rounding error comes from cancellation, up to this many
# times a typical output's. Empirical.
CANCELLATION_RATIO = 32
NON_SMOOTH_RATIO = 128  # noise above this many times the expected one is not rounding; empirical


class Estimate[T](NamedTuple):
    value: T
    # About one standard deviation. At a non-differentiable point, it is a quarter of the gap
    # between the one-sided derivatives. It is not finite outside the function's domain.
    error: T
    is_smooth: T


class Rounding(NamedTuple):
    """The rounding error to expect of a function. More noise than this is measured."""

    eps: float = EPS64
    amplification: float = 0.0  # about |primal| / |tangent|
    output_scale: float = 1.0  # the magnitude of the terms that may cancel in an output


def get_step_size(eps: float) -> float:
    """Return the relative step at which rounding and truncation errors balance."""
    return 1e-5 if eps <= EPS64 else min(math.cbrt(eps), 0.1)


def estimate_jvp(
    function: Callable[[Tensors], Tensors],
    primals: Tensors,
    tangents: Tensors,
    outputs: Tensors | None = None,
    rounding: Rounding | None = None,
    is_coarse: bool = False,
) -> Estimate[dict[str, Tensor]]:
    """Estimate the derivative of each output element along `tangents`, which are also the step.

    It takes four runs, and one more unless `outputs` has the results at `primals`. With `is_coarse`
    it takes two, and counts curvature as error.
    """
    outputs = function(primals) if outputs is None else outputs
    runs = [outputs]
    for multiple in (1,) if is_coarse else (1, 2):
        steps = tangents if multiple == 1 else {name: multiple * x for name, x in tangents.items()}
        for apply in (operator.add, operator.sub):
            perturbed = {name: apply(primals[name], step) for name, step in steps.items()}
            runs.append(function({**primals, **perturbed}))
    estimate: Estimate[dict[str, Tensor]] = Estimate({}, {}, {})
    for name, output in outputs.items():
        xp = _get_namespace(output)
        stencil = [xp.reshape(run[name], (-1,)) for run in runs]
        vectors = _estimate_vector(xp, stencil, rounding or Rounding())
        for field, vector in zip(estimate, vectors, strict=True):
            field[name] = xp.reshape(vector, output.shape)
    return estimate


def _get_namespace(tensor: Tensor) -> Any:
    if isinstance(tensor, (np.ndarray, np.generic)):
        return np  # it implements the standard, and importing the wrappers takes 0.1 s
    from array_api_compat import array_namespace

    return array_namespace(tensor)


def _estimate_vector(xp: Any, stencil: Sequence[Tensor], rounding: Rounding) -> Sequence[Tensor]:
    size = stencil[0].shape[0]
    stride = (size // NOISE_SAMPLE_SIZE) | 1
    sample = _compute_differences(xp, [each[::stride] for each in stencil], rounding)
    shared_noise = _estimate_shared_noise(xp, sample, rounding) if size else 0.0
    if stride == 1:
        return _classify_outputs(xp, sample, shared_noise, rounding)
    length = HOST_BLOCK_LENGTH if xp is np else size
    results: list[Tensor] = []
    for start in range(0, size, length):
        block = slice(start, start + length)
        differences = _compute_differences(xp, [each[block] for each in stencil], rounding)
        fields = _classify_outputs(xp, differences, shared_noise, rounding)
        results = results or [xp.empty_like(stencil[0], dtype=field.dtype) for field in fields]
        for result, field in zip(results, fields, strict=True):
            result[block] = field
    return results


class Differences(NamedTuple):
    value: Tensor
    noise: Tensor  # from the highest even difference
    truncation: Tensor  # from the third difference
    expected_noise: Tensor


def _compute_differences(xp: Any, stencil: Sequence[Tensor], rounding: Rounding) -> Differences:
    center, up, down, *outer = stencil
    near, even = up - down, up + down
    if outer:
        far = outer[0] - outer[1]
        third = (2 * near - far) * (1 / 12)
        value, truncation = 0.5 * near + third, 2 * xp.abs(third)
        # The fourth difference amplifies independent errors by √70, or about 8.
        noise = 0.125 * xp.abs(outer[0] + outer[1] - 4 * even + 6 * center)
    else:
        value, truncation, noise = 0.5 * near, 0.0, 0.25 * xp.abs(even - 2 * center)
    expected = (xp.abs(center) + rounding.amplification * xp.abs(value)) * (rounding.eps / 2)
    return Differences(value, noise, truncation, expected)


def _estimate_shared_noise(xp: Any, sample: Differences, rounding: Rounding) -> float:
    """Estimate the noise of cancellation, which gives small outputs the error of large ones.

    One output's differences can vanish by chance, so all take the largest that any shows.
    """
    noise, expected = sample.noise, sample.expected_noise
    if not xp.any(is_cancelled := noise > CANCELLATION_RATIO * expected):
        return 0.0
    finite = xp.sort(expected[xp.isfinite(expected)])
    typical = float(finite[finite.shape[0] // 2]) + rounding.eps * rounding.output_scale
    return float(
        xp.max(xp.where(is_cancelled & (noise < CANCELLATION_RATIO * typical), noise, 0.0))
    )


def _classify_outputs(
    xp: Any, differences: Differences, shared_noise: float, rounding: Rounding
) -> Estimate[Tensor]:
    value, noise, truncation, expected = differences
    measured, expected = noise + truncation, expected + shared_noise
    error = measured + expected
    is_smooth = measured < NON_SMOOTH_RATIO * expected
    if not xp.all(is_smooth):
        is_zero = error == 0  # the output is 0 throughout, which cancellation may cause too
        error = xp.where(is_zero, rounding.eps * rounding.output_scale, error)
        is_smooth |= is_zero | (measured < rounding.eps**0.25 * xp.abs(value))
    return Estimate(value, error, is_smooth)
