"""What Paddle's tolerance keywords mean, and how its half-precision expectations are judged."""

from __future__ import annotations

from functools import partial

import numpy as np

from optest.arrays.blocks import estimate_typical_abs
from optest.arrays.dtypes import Array, as_dtype, get_dtype_name, get_precision, is_inexact, upcast
from optest.arrays.values import AnyArray
from optest.backends.paddle.tensors import from_paddle
from optest.case.case import Case
from optest.checks.output import OutputCheck
from optest.comparison import Tolerances, find_mismatch
from optest.errors import CheckFailure
from optest.execution.comparer import Comparer
from optest.execution.failures.op_test import GradientsNotClose
from optest.execution.oracles import find_sensitivity_oracle
from optest.execution.run import Run

OUTPUT_RTOL = 1e-5  # Paddle's default, to which it also raises a smaller one
GRADIENT_RTOL = 0.005  # Paddle's default
# In half precision, these files' expected values carry more error than the kernel. NumPy rounds at
# every step in float16; bfloat16 inputs and outputs are truncated, which is twice a rounding each.
HALF_ROUNDING_COUNT = 5
BFLOAT16_EPS = 2.0**-7


def _find_half_dtypes(case: Case) -> set[str]:
    expected = [output.expected for output in case.outputs if output.expected is not None]
    dtypes = {get_dtype_name(array.dtype) for array in (*(t.data for t in case.inputs), *expected)}
    return dtypes & {"bfloat16", "float16"}


def is_half_precision(case: Case) -> bool:
    return bool(_find_half_dtypes(case))


def assume_half_rounding(case: Case) -> Case:
    """Return a case whose results need only have the accuracy of its half-precision dtype.

    These files compute the expected values before they round the inputs, even for a float32 result.
    """
    return case.replace(compute_precision=get_precision(as_dtype(min(_find_half_dtypes(case)))))


def translate_output_tolerances(
    case: Case, atol: float | None, rtol: float | None, equal_nan: bool
) -> Tolerances:
    """Translate the user-specified tolerances. In Paddle, `atol=0` means the default."""
    if is_half_precision(case):
        return Tolerances(atol or None, rtol or None, equal_nan)
    return Tolerances(atol or None, max(rtol or 0, OUTPUT_RTOL), equal_nan)


def translate_gradient_tolerances(
    case: Case, max_relative_error: float | None, atol: float | None
) -> Tolerances:
    if is_half_precision(case):  # a float32 tolerance is often inherited, and is too tight
        is_coarse = (max_relative_error or 0) > HALF_ROUNDING_COUNT * BFLOAT16_EPS
        return Tolerances(None, max_relative_error if is_coarse else None)
    return Tolerances(atol, GRADIENT_RTOL if max_relative_error is None else max_relative_error)


def require_close_gradients(
    actual: Array, expected: Array, rtol: float, atol: float | None, name: str, msg_prefix: str
) -> None:
    """Compare two gradients of input `name`. `atol` defaults to `rtol` times a typical element."""
    actual, expected = (upcast(from_paddle(np.asarray(each))) for each in (actual, expected))
    if actual.shape != expected.shape:
        raise CheckFailure(GradientsNotClose(msg_prefix, name, actual.shape, expected.shape, None))
    atol = atol or rtol * estimate_typical_abs(expected)
    if mismatch := find_mismatch(actual, expected, rtol, atol):
        shape, summary = actual.shape, mismatch.summarize()
        raise CheckFailure(GradientsNotClose(msg_prefix, name, shape, shape, summary))


class PaddleOutputCheck(OutputCheck):
    """Accepts a half-precision result by the noise model, or else by the user-specified tolerance.

    Paddle raises a user-specified tolerance to a minimum for the dtype, and the files rely on that.
    """

    def make_comparer(self, run: Run) -> Comparer:
        if not is_half_precision(self.case):
            return super().make_comparer(run)
        tolerances = Tolerances(equal_nan=self.tolerances.equal_nan)
        return Comparer(
            self.context,
            run.inputs,
            partial(find_sensitivity_oracle, run),
            tolerances,
            HALF_ROUNDING_COUNT,
        )

    def compare(
        self, comparer: Comparer, run: Run, name: str, actual: AnyArray, expected: AnyArray
    ) -> None:
        tolerances = self.tolerances
        if not is_inexact(actual.dtype):  # only a tolerance of 1 or more is meant for integers
            tolerances = Tolerances(tolerances.atol if (tolerances.atol or 0) >= 1 else None)
            comparer = Comparer(
                self.context, run.inputs, partial(find_sensitivity_oracle, run), tolerances
            )
        try:
            comparer.require(run.kernel, name, actual, expected)
        except CheckFailure:
            if tolerances == comparer.tolerances or actual.shape != expected.shape:
                raise
            user_comparer = Comparer(
                self.context, run.inputs, None, tolerances, HALF_ROUNDING_COUNT
            )
            user_comparer.require(run.kernel, name, actual, expected)
