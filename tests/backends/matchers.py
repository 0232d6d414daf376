"""Predicates for `assert_fails`, on the failures that the tests of back ends expect most."""

from optest.execution.failures.gradient import GradientFailure
from optest.execution.failures.output import ValueMismatch
from tests.support import match_failure


def match_value(against="expected", **fields):
    return match_failure(ValueMismatch, against=against, **fields)


def match_gradient(name="x", **fields):
    return match_failure(GradientFailure, name=name, **fields)


def match_pattern(kind):
    """Match any failure whose `mismatch` has a pattern of this `PatternKind`."""

    def has_pattern(failure):
        patterns = getattr(getattr(failure, "mismatch", None), "patterns", ())
        return any(pattern.kind is kind for pattern in patterns)

    return has_pattern
