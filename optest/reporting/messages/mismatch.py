"""The text of a mismatch between two arrays."""

from __future__ import annotations

import cmath
import math

from optest.comparison import Criterion, MismatchSummary, Pattern, PatternKind, Severity
from optest.outcomes import format_message

SIGN_FLIP_ATOL = 1e-3  # a factor this close to -1 is called a flipped sign
PATTERN_TEMPLATES = {
    PatternKind.TAIL: "all in the tail (the last {})",
    PatternKind.ROW: "all in row {}",
    PatternKind.COLUMN: "all in column {}",
    PatternKind.SLICE: "all in axis {}, index {}",
    PatternKind.NAN: "they are NaN",
    PatternKind.ZERO: "they are zero",
    PatternKind.FACTOR: "a constant factor of {:.6g}",
    PatternKind.OFFSET: "a constant offset of {:.4g}",
    PatternKind.ELEMENT: "only this element",
    PatternKind.WITHIN_TAIL: "all in the tail (within the last {})",
    PatternKind.EXACT_INPUTS: "only at these exact input values",
    PatternKind.ZERO_GRADIENT: "the whole gradient is zero",
}


@format_message.register
def format_mismatch(mismatch: MismatchSummary) -> str:
    count, total = mismatch.mismatch_count, mismatch.element_count
    counts = f"{count} of {total} elements differ ({count / total:.3%})"
    values = f"got {mismatch.actual!s}, expected {mismatch.expected!s}"
    lines = [
        "; ".join([counts, *map(format_pattern, mismatch.patterns)]),
        f"worst at {list(mismatch.index)}: {values}{_format_error(mismatch)}",
    ]
    if mismatch.severity:
        lines.append(_format_severity(mismatch.severity))
    return "\n  ".join(lines)


@format_message.register
def format_pattern(pattern: Pattern) -> str:
    if pattern.kind is PatternKind.FACTOR and abs(pattern.values[0] + 1) < SIGN_FLIP_ATOL:
        return "the sign is flipped"
    return PATTERN_TEMPLATES[pattern.kind].format(*pattern.values)


def _format_error(mismatch: MismatchSummary) -> str:
    if mismatch.ulp is None:
        if mismatch.tolerance:
            return f"; limit {mismatch.tolerance:.3g}"
        return "; integers must be equal, but at a boundary or a tie"
    actual, expected = complex(mismatch.actual), complex(mismatch.expected)
    if not cmath.isfinite(actual - expected):
        both_nan = cmath.isnan(actual) and cmath.isnan(expected)
        return "; NaN equals NaN only with equal_nan=True" if both_nan else ""
    error = abs(actual - expected)
    relative = error / abs(expected) if expected else math.inf
    limit = "" if mismatch.tolerance is None else f"; limit {mismatch.tolerance:.3g} absolute"
    ulp_count = error / mismatch.ulp
    return f"\n  error {error:.3g} absolute, {relative:.3g} relative, {ulp_count:.3g} ULP{limit}"


def _format_severity(severity: Severity) -> str:
    criterion, value, limit, is_user_tolerance = severity
    if criterion is Criterion.BIAS:
        return f"bias: the result is off by {100 * value:+.3g}%; the limit is {100 * limit:.3g}%"
    if criterion is Criterion.SCATTER:
        return f"scatter: the RMS error is {value:.3g} σ of rounding; the limit is {limit:.3g} σ"
    return (
        f"peak: {value:.3g} times {'the limit' if is_user_tolerance else 'what rounding explains'}"
    )
