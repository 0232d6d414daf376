"""Runs a reference, or another implementation, and pairs its results with the operator's."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from optest import backends
from optest.backends.naming import RETURNED
from optest.case.case import Callee, Case
from optest.case.tensor import Output, Tensor
from optest.errors import CheckFailure, DeclarationError
from optest.execution.failures.output import StructureMismatch
from optest.execution.run import Run

UNNAMED = re.compile(r"out\d*_?")  # the names of results that went by position and met no output


class ExtraResults(DeclarationError):
    """A reference returns something for which the operator has no result."""


def build_reference_case(
    case: Case, callee: Callee, inputs: Sequence[Tensor], produced: Sequence[str], **changes: Any
) -> Case:
    """Build the case that runs `callee` on `inputs`. `produced` names the operator's results."""
    outputs = [Output(output.name, output.slot) for output in case.outputs]
    known = {*case.state, *(output.name for output in outputs)}
    declared = {RETURNED + output.name for output in outputs}
    outputs += [Output(n, n) for n in produced if n not in known and n not in declared]
    own = [tensor.name for tensor in callee.own_inputs]
    fields = {
        "backend": callee.backend,
        "callee": callee,
        "inputs": tuple(inputs),
        "outputs": tuple(outputs),
        "inplace": case.inplace.union(own),
        "forward_per_backward": case.forward_per_backward or bool(callee.modules.containers),
        "is_reference": True,
        "intermediate": frozenset(),
        **dict.fromkeys(("op_type", "reference", "backward", "modes", "places")),
        **dict.fromkeys(("default_modes", "default_places")),
    }
    return backends.load(callee.backend).resolve(case.replace(**fields | changes))


def require_same_structure(actual: Run, expected: Run, against: str) -> None:
    """Fail if two returned sequences of equal length hold their tensors at different indices."""
    left, right, route = actual.form, expected.form, actual.kernel.route
    if not left or not right or len(left.counts) != len(right.counts):
        return
    if left.fields != right.fields and set(left.fields) == set(right.fields):
        raise CheckFailure(StructureMismatch(route, against, left.fields, right.fields))
    if left.counts != right.counts and sum(left.counts) == sum(right.counts):
        raise CheckFailure(StructureMismatch(route, against, left.counts, right.counts))


def pair_results(actual: Run, expected: Run, updated: set[str] | None = None) -> list[str]:
    """Rename the results of `expected` to those of `actual`, and return the unpaired ones.

    `updated` collects the inputs that the reference has updated in place, in any run.
    """
    case = actual.case
    result_names = {*actual.results, *(output.name for output in case.outputs)} - set(case.state)
    pairs = {name: name for name in expected.results if name in result_names}
    extras = [name for name in expected.results if name not in pairs and name not in case.state]
    pairs |= _pair_state(actual, expected, extras, set() if updated is None else updated)
    for name in actual.results if case.state else ():
        if name in pairs:
            continue
        if actual.is_state_unchanged(name) and expected.is_state_unchanged(name):
            pairs[name] = name
        elif same := actual.find_duplicate(name, list(pairs)):
            pairs[name] = pairs[same]
    used = list(pairs.values())
    extras = [n for n in extras if n not in used and not expected.find_duplicate(n, case.state)]
    expected.rename(pairs)
    return extras


def _pair_state(
    actual: Run, expected: Run, extras: Sequence[str], updated: set[str]
) -> dict[str, str]:
    """Find the reference's final value for each input that the operator may update in place.

    A reference that updates any of them, or returns None, gives the final values of all. Another
    may return their new values after the operator's own results. If it does not, they may be
    scratch space for the operator, and are not paired.
    """
    case, callee = actual.case, expected.case.callee
    assert callee
    unnamed = [name for name in extras if UNNAMED.fullmatch(name)]
    state = expected.case.state
    updated.update(name for name in state if not expected.is_state_unchanged(name))
    returns_none = bool(state) and expected.results.keys() <= set(state)
    pairs = {}
    for is_held in (False, True):
        group = [name for name in case.state if (name in case.held) == is_held]
        updates = not updated.isdisjoint(group) or (returns_none and not is_held)
        for name in group:
            if updates or name in callee.shared:
                pairs[name] = name
            elif returned := [n for n in (RETURNED + name, name) if _is_returned(expected, n)]:
                pairs[name] = returned[0]
            elif unnamed and not is_held:
                pairs[name] = unnamed.pop(0)
    return pairs


def _is_returned(run: Run, name: str) -> bool:
    return name in run.results and name not in run.case.state
