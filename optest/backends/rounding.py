"""Adds rounding errors to each operation of a float64 run. A back end intercepts the operations."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from optest.arrays.blocks import sample_indices
from optest.arrays.dtypes import Array
from optest.arrays.perturbation import shape_noise
from optest.comparison import Rounding, Trace

NOISE_PERIOD = 65521  # a prime, so that no two rows of a tensor get the same noise
MAX_OPERATION_COUNT = 50_000  # in one run; a longer formula is treated as opaque
# Half precision is expected to accumulate in float32, so a value that is only scaled and added to
# is rounded to the compute dtype for no more than this many additions.
MAX_ROUNDED_ADDITIONS = 3
# Terms that agree within this have the same rounding error in a sum, which then grows with their
# count n, at this fraction of n roundings, and not with √n.
EQUAL_TERMS_RTOL, EQUAL_TERMS_FRACTION = 2.0**-13, 1 / 8
MIN_LONG_SUM, TERM_SAMPLE_SIZE = 64, 16


class Kind(Enum):
    EXACT = auto()  # it moves or selects values
    ADDITION = auto()
    SCALING = auto()
    ELEMENTARY = auto()  # every usual implementation has a small relative error
    SUM = auto()
    FUNCTION = auto()  # another elementwise one, which may be computed as a difference
    OPAQUE = auto()


# The names that torch, NumPy and JAX give them.
NAMES = {
    Kind.EXACT: """
        _local_scalar_dense _to_copy _unsafe_index _unsafe_view abs absolute adaptive_max_pool2d
        adaptive_max_pool3d amax amin aminmax arange argmax argmin argsort array_split asarray
        broadcast_arrays broadcast_in_dim broadcast_to cat ceil clamp clamp_max clamp_min clip clone
        concatenate conj conjugate constant_pad_nd convert_element_type copy copysign cummax cummin
        diag diag_embed diagonal diagonal_backward diagonal_scatter dynamic_slice
        dynamic_update_slice embedding empty empty_like empty_strided expand_dims eye fabs fill
        flip floor fmax fmin full full_like gather hardtanh hardtanh_backward hstack im2col imag
        index index_copy index_fill index_select iota kthvalue lift_fresh_copy masked_fill
        masked_scatter masked_select max max_pool2d_with_indices max_pool3d_with_indices maximum
        median min minimum moveaxis nan_to_num neg negative new_empty new_empty_strided new_full
        new_ones new_zeros ones ones_like pad positive ravel real reduce_max reduce_min relu repeat
        repeat_interleave reshape resize rev rint roll round scalar_tensor scatter select_backward
        select_n select_scatter sgn sign slice slice_backward slice_scatter sort split squeeze stack
        stop_gradient swapaxes take take_along_axis threshold threshold_backward tile topk transpose
        tril triu trunc vstack where zero zeros zeros_like
        """,
    Kind.ADDITION: "add add_any addcdiv addcmul rsub sub subtract",
    Kind.SCALING: "mul multiply",
    Kind.ELEMENTARY: """
        div divide exp exp2 integer_pow leaky_relu leaky_relu_backward logistic pow power reciprocal
        rsqrt sigmoid sqrt square true_divide
        """,
    Kind.SUM: """
        addbmm addmm addmv baddbmm bmm cumsum dot dot_general einsum embedding_dense_backward
        index_add index_put linalg_vector_norm matmul mean mm mv reduce_sum scatter_add sum
        tensordot
        """,
}
KINDS = {name: kind for kind, names in NAMES.items() for name in names.split()}


class Lineage(NamedTuple):
    is_dependent: bool = False  # on a float input, so that it may be stored in the compute dtype
    addition_count: int = 0  # since any other operation last read it


class TooManyOperationsError(Exception):
    def __str__(self) -> str:
        return f"the formula has more than {MAX_OPERATION_COUNT} operations"


class Simulator(ABC):
    """One simulated run. `xp` is the namespace of its tensors."""

    xp: Any

    def __init__(self, rounding: Rounding, trace: Trace) -> None:
        self.rounding, self.trace = rounding, trace
        self._operation_count = 0

    @abstractmethod
    def track(self, tensor: Any) -> Any:
        """Return the tensor that the user's code is to get for an input or an output gradient."""

    @abstractmethod
    def run[T](self, call: Callable[[], T]) -> T:
        """Call the user's code, with its operations intercepted."""

    def get_noise_pool(self, like: Any) -> Any:
        """Return `draw_noise_pool()` on the device of `like`."""
        return draw_noise_pool()

    def derive_lineage(self, kind: Kind, operands: Sequence[Lineage]) -> Lineage:
        count = max((each.addition_count for each in operands), default=0)
        is_chained = kind in (Kind.ADDITION, Kind.SCALING, Kind.EXACT)
        is_dependent = any(each.is_dependent for each in operands)
        return Lineage(is_dependent, count + (kind is Kind.ADDITION) if is_chained else 0)

    def get_sum_error(self, kind: Kind, operands: Sequence[Any], result: Any) -> float:
        """Return the relative error of a sequential sum, of the terms behind one element."""
        sizes = [math.prod(each.shape) for each in operands]
        count = max(sizes) / max(math.prod(result.shape), 1)
        if len(sizes) > 1 or count <= 1:  # a contraction or a scan, along one of the axes
            count = max(count, *(max(each.shape, default=1) for each in operands))
        error = self.rounding.accumulated * math.sqrt(min(count, self.rounding.max_term_count))
        # The terms of a sum are products of its last two operands. Any may be an opaque one's.
        combine, factors = (all, operands[-2:]) if kind is Kind.SUM else (any, operands)
        if count >= MIN_LONG_SUM and combine(map(self._has_equal_terms, factors)):
            error = max(error, self.rounding.accumulated * count * EQUAL_TERMS_FRACTION, key=abs)
        return error

    def _has_equal_terms(self, tensor: Any) -> bool:
        if (size := math.prod(tensor.shape)) < 2:
            return True
        indices = sample_indices(size - 1, TERM_SAMPLE_SIZE)
        first, second = (self.gather(tensor, each) for each in (indices, indices + 1))
        rtol = EQUAL_TERMS_RTOL + 8 * abs(self.rounding.stored)
        is_equal = np.abs(first - second) < rtol * np.abs(first)
        return bool(2 * np.count_nonzero(is_equal) > np.count_nonzero(first))

    def gather(self, tensor: Any, indices: Array) -> Array:
        """Return the elements at the flat `indices`, on the host."""
        return np.asarray(np.asarray(tensor).flat[indices])

    def round_result(
        self, kind: Kind, result: Any, lineage: Lineage, operands: Sequence[Any]
    ) -> Any:
        """Add the error of one operation on the float `operands` to its float `result`.

        Return the sum, which is `result` itself if the framework can update it in place.
        """
        self._operation_count += 1
        if self._operation_count > MAX_OPERATION_COUNT:
            raise TooManyOperationsError
        self.trace.has_operations |= lineage.is_dependent
        rounding = self.rounding
        is_stored = lineage.is_dependent and lineage.addition_count <= MAX_ROUNDED_ADDITIONS
        inner_error = rounding.computed if lineage.is_dependent else rounding.constant
        if kind is Kind.EXACT or not inner_error or not math.prod(result.shape):
            return result
        error = rounding.stored if is_stored else inner_error
        if kind in (Kind.SUM, Kind.OPAQUE) and operands:
            inner_error = self.get_sum_error(kind, operands, result)
            error = math.copysign(math.hypot(error, inner_error), error)
        absolute = self._estimate_inner_scale(kind, result) * inner_error
        absolute += rounding.tiny * is_stored * error
        return self.add_noise(result, self._draw_noise(result), error, absolute)

    def add_noise(self, result: Any, noise: Any, relative: float, absolute: float) -> Any:
        """Add the periodic `noise`, with these two magnitudes."""
        result *= self.repeat_noise(1 + relative * noise, result)
        if absolute:  # an exact zero stays one, as a mask's does
            result += self.xp.sign(result.real) * self.repeat_noise(absolute * noise, result)
        return result

    def _estimate_inner_scale(self, kind: Kind, result: Any) -> float:
        """Return the magnitude of the terms that cancel in the small elements of `result`."""
        if kind not in (Kind.SUM, Kind.FUNCTION, Kind.OPAQUE):
            return 0.0
        values = self.gather(result, sample_indices(math.prod(result.shape), TERM_SAMPLE_SIZE * 4))
        values = values[np.isfinite(values) & (values != 0)]
        if not len(values) or (kind is Kind.SUM and abs(np.sign(values).sum()) == len(values)):
            return 0.0
        magnitudes = np.sort(np.abs(values))
        return float(
            min(magnitudes[-1], 1) if kind is Kind.FUNCTION else magnitudes[len(values) // 2]
        )

    def _draw_noise(self, like: Any) -> Any:
        """Return noise with an RMS of 1, which is the same in each run that has this seed."""
        offset = hash((self.rounding.seed, self._operation_count)) % NOISE_PERIOD
        return self.get_noise_pool(like)[offset : offset + min(math.prod(like.shape), NOISE_PERIOD)]

    def repeat_noise(self, noise: Any, like: Any) -> Any:
        """Return `noise` in a shape that broadcasts to that of `like`."""
        if (size := math.prod(like.shape)) > NOISE_PERIOD:
            noise = self.xp.tile(noise, (math.ceil(size / NOISE_PERIOD),))[:size]
        return noise.reshape(like.shape)


@cache
def draw_noise_pool() -> Array:
    uniform = np.random.default_rng(0).uniform(-1, 1, 2 * NOISE_PERIOD)
    return np.asarray(shape_noise(np, uniform))
