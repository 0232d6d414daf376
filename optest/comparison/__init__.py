"""Decides whether rounding explains the difference between two arrays.

The names below are the package's interface, and docs/tolerances.md describes the method.

- `sampling` reruns the source of the expected values, with rounding errors simulated inside it.
- `sigma` estimates each element's rounding error from those runs, and `floor` gives its minimum.
- `criteria` tests that the errors are small, scattered and unbiased.
- `floats` applies those tests in stages, and `integers` compares the other results.
"""

from optest.comparison.arithmetic import (
    Arithmetic,
    Rounding,
    Tolerances,
    get_underflow_atol,
    has_float32_precision,
)
from optest.comparison.floor import (
    CANCELLED_ULPS,
    INDEX_ULPS,
    MAX_CANCELLATION_SCALE,
    MAX_SIGMAS,
    MIN_LONG_AXIS_LENGTH,
    estimate_cancellation_scale,
)
from optest.comparison.mismatch import Mismatch, find_mismatch
from optest.comparison.noise_model import NoiseModel
from optest.comparison.sampling import (
    REPLAY_COUNT,
    Sample,
    Sampler,
    Source,
    Trace,
    compute_distance,
)
from optest.comparison.sigma import MAX_BOUNDARY_FRACTION
from optest.comparison.statistics import compute_max_errors, compute_ulp_histogram
from optest.comparison.summary import Criterion, MismatchSummary, Pattern, PatternKind, Severity

__all__ = [
    "CANCELLED_ULPS",
    "INDEX_ULPS",
    "MAX_BOUNDARY_FRACTION",
    "MAX_CANCELLATION_SCALE",
    "MAX_SIGMAS",
    "MIN_LONG_AXIS_LENGTH",
    "REPLAY_COUNT",
    "Arithmetic",
    "Criterion",
    "Mismatch",
    "MismatchSummary",
    "NoiseModel",
    "Pattern",
    "PatternKind",
    "Rounding",
    "Sample",
    "Sampler",
    "Severity",
    "Source",
    "Tolerances",
    "Trace",
    "compute_distance",
    "compute_max_errors",
    "compute_ulp_histogram",
    "estimate_cancellation_scale",
    "find_mismatch",
    "get_underflow_atol",
    "has_float32_precision",
]
