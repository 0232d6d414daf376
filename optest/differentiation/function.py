"""The interface of the function under test."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from optest.arrays.dtypes import EPS64, FLOAT32, FLOAT64, Array, DType, Precision, get_precision
from optest.arrays.elementwise import reduce_chunks, view_as_real
from optest.arrays.equality import is_bitwise_equal
from optest.arrays.packing import VectorLayout
from optest.arrays.values import AnyArray, HostArrays
from optest.errors import Refusal

type Arrays = Mapping[str, Array]  # `HostArrays`, if they are still on a device
type Values = Mapping[str, AnyArray]
# The backward at one point: it takes an output gradient and returns the input gradient.
type Pullback = Callable[[Array], Array]

# Both are relative to the largest output.
OUTPUT_ULPS = 16  # by which two runs of one function may differ
SAME_FUNCTION_RTOL = 0.05  # far above rounding, and far below the difference of two functions


class Function(ABC):
    """An operator as a function from one real vector to another, with its backward.

    `inputs` and `outputs` map the vectors to tensors, in the dtypes of the backward. The forward
    may be more precise than those, as when a float64 reference replaces the kernel's own.
    """

    inputs: VectorLayout
    outputs: VectorLayout
    input_values: Values  # the declared values of `inputs`
    output_values: Values  # the forward's results for those
    eps: float  # the machine epsilon of the forward
    inner_eps = 0.0  # that of the backward's arithmetic, if it is larger than its dtypes show
    compute_precision: Precision | None = None  # declared, or selected by autocast
    repeat_count = 1  # how many calls of the operator are chained
    is_under_test = True  # False if the backward is that of the user's reference

    @abstractmethod
    def __call__(self, x: Array) -> Array:
        """Run the forward at `x`."""

    @abstractmethod
    def linearize(self, x: Array) -> tuple[Array, Pullback]:
        """Run the forward at `x`, and return the outputs and the backward there."""

    @abstractmethod
    def compute_outputs(self, values: Values) -> Values:
        """Run the forward with `values` in place of some inputs, and download nothing."""

    @abstractmethod
    def computes_in_float64(self) -> bool:
        """Return whether the forward's arithmetic is float64 throughout."""

    @property
    def primals(self) -> Arrays:
        return HostArrays(self.input_values)

    @cached_property
    def point(self) -> Array:
        """The declared inputs, in float64."""
        return self.inputs.pack(self.primals)

    @cached_property
    def value(self) -> Array:
        """The outputs at `point`, in float32 if that holds them exactly, and else in float64."""
        return self.outputs.pack(HostArrays(self.output_values), self.outputs.min_real_dtype)

    @cached_property
    def compute_dtype(self) -> DType:
        """The least precise dtype that the backward may round intermediates to; never float8."""
        dtypes = [part.dtype for part in (*self.inputs.parts, *self.outputs.parts)]
        candidates = [dtype for dtype in dtypes if dtype.itemsize > 1]
        candidates += [self.compute_precision.dtype] if self.compute_precision else []
        return max(candidates, key=lambda dtype: get_precision(dtype).eps, default=FLOAT32)

    @property
    def backward_eps(self) -> float:
        """The machine epsilon of the least precise dtype in the backward."""
        compute_eps = self.compute_precision.eps if self.compute_precision else 0.0
        return max(self.inputs.eps, self.outputs.eps, compute_eps)

    @property
    def gradient_eps(self) -> float:
        """That of the backward's arithmetic, which is no more precise than the forward."""
        return max(self.backward_eps, self.inner_eps, self.eps)

    def round_inputs(self, x: Array) -> Array:
        """Round `x` to values that the forward's dtypes can hold."""
        return x if self.eps == EPS64 else self.inputs.round_to_representable(x)

    def try_evaluate(self, x: Array) -> Array | None:
        """Run the forward at `x`, or return None if it raises, as some do outside their domain."""
        try:
            return self(x)
        except Refusal:
            return None

    def matches_outputs(self, values: Values) -> bool:
        """Return whether `values` are close enough to the outputs to be the same function's."""
        pairs = [
            (view_as_real(y), view_as_real(values[name])) for name, y in self.output_values.items()
        ]
        if any(actual.size != expected.size for actual, expected in pairs):
            return False
        if all(is_bitwise_equal(*pair) for pair in pairs):
            return True
        max_value = min(get_precision(part.dtype).max_value for part in self.outputs.parts)
        chunks = [
            chunk for pair in pairs for chunk in reduce_chunks(_compare, pair, FLOAT64, max_value)
        ]
        finite_counts, compared_counts, differences, scales = zip([0.0] * 4, *chunks, strict=True)
        atol = max(SAME_FUNCTION_RTOL, OUTPUT_ULPS * self.eps) * max(scales)
        return bool(2 * sum(compared_counts) >= sum(finite_counts) and max(differences) <= atol)


def _compare(xp: Any, actual: Any, expected: Any, max_value: float) -> tuple[Any, ...]:
    is_finite, magnitudes = xp.isfinite(actual), xp.abs(expected)
    is_compared = is_finite & (magnitudes < max_value)
    return (
        xp.count_nonzero(is_finite),
        xp.count_nonzero(is_compared),
        xp.where(is_compared, xp.abs(actual - expected), 0).max(),
        xp.where(is_compared, magnitudes, 0).max(),
    )
