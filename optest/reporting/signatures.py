"""Reduces a failure to the fields by which stored results are grouped and compared."""

from __future__ import annotations

from collections.abc import Sequence

from optest.execution.failures.edge import KindFailure
from optest.execution.failures.general import CheckAllFailure
from optest.execution.failures.gradient import (
    GradientMismatch,
    WrongDerivative,
    WrongDirectionalDerivative,
)
from optest.execution.failures.sweep import UnexpectedError
from optest.isolation.crash import Crash
from optest.outcomes import Failure, Unverified
from optest.reporting.schema import FailureSignature

# Which of these finds a wrong gradient depends on the size and the dtype, so they share a type.
WRONG_GRADIENT, WRONG_GRADIENT_TYPES = "WrongGradient", (WrongDerivative, GradientMismatch)


def build_signatures(failure: Failure) -> list[FailureSignature]:
    """Return a signature for each innermost failure in `failure`."""
    if isinstance(failure, CheckAllFailure):  # each of its checks has a record of its own
        return [FailureSignature([_get_type_name(failure)])]
    subtrees = [list(each.walk()) for each in failure.walk()]
    return [
        _build_signature([tree[0] for tree in subtrees if any(each is leaf for each in tree)])
        for leaf, *nested in subtrees
        if not nested
    ]


def get_tensor_name(failure: Failure) -> str:
    """Return the name of the input or output that `failure` is about, or "" if there is none."""
    return str(getattr(failure, "name", getattr(failure, "output", "")))


def _build_signature(path: Sequence[Failure]) -> FailureSignature:
    """`path` has an innermost failure last, after those that contain it."""
    leaf = path[-1]
    route = getattr(leaf.run if isinstance(leaf, Crash) else leaf, "route", None)
    return FailureSignature(
        types=[*map(_get_type_name, path)],
        edge_case=next((each.kind for each in path if isinstance(each, KindFailure)), ""),
        names=sorted({*map(get_tensor_name, path)} - {""}),
        route=[*(route or ())],
        detail=_get_detail(leaf),
        error_ratio=_get_error_ratio(leaf),
    )


def _get_type_name(failure: Failure) -> str:
    if isinstance(failure, Unverified):
        return str(failure.reason)
    return WRONG_GRADIENT if isinstance(failure, WRONG_GRADIENT_TYPES) else type(failure).__name__


def _get_detail(failure: Failure) -> str:
    if isinstance(failure, Crash):
        return failure.exit.cause.name.lower()
    if isinstance(failure, UnexpectedError):
        return failure.error_type
    return str(getattr(failure, "against", ""))


def _get_error_ratio(failure: Failure) -> float | None:
    if isinstance(failure, WrongDirectionalDerivative) and failure.tolerance:
        return abs(failure.analytic - failure.numeric) / failure.tolerance
    severity = getattr(getattr(failure, "mismatch", None), "severity", None)
    return severity.ratio if severity and not severity.is_user_tolerance else None
