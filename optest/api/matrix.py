"""`optest.cases`: one real test method for each combination of values."""

from __future__ import annotations

import functools
import itertools
import math
import re
import unittest
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from optest.api.origin import Matrix, get_axis_coordinate
from optest.errors import DeclarationError, make_unknown_name_error

MAX_COMBINATIONS = 100_000
Rules = Sequence[tuple[Any, str]]
Method = Callable[..., Any]


def cases[Suite: type[unittest.TestCase]](
    *, skip: Rules = (), xfail: Rules = (), **axes: Any
) -> Callable[[Suite], Suite]:
    """Replace each test method by one for every combination of the `axes`.

    An axis is a list of values, or a dict of labels to values. The values become attributes
    before `setUp`. `skip` and `xfail` hold `(condition, reason)` pairs; a condition is a dict of
    values (under "test", a method's name) or a function of that dict.
    """
    labeled_axes = {name: _label_axis_values(name, values) for name, values in axes.items()}
    if not labeled_axes or math.prod(map(len, labeled_axes.values())) > MAX_COMBINATIONS:
        raise DeclarationError(f"cases needs from 1 to {MAX_COMBINATIONS} combinations")
    for rules in (skip, xfail):
        _validate_rules(rules, [*axes, "test"])

    def expand_suite(suite: Suite) -> Suite:
        if not hasattr(suite, "check_output"):
            raise DeclarationError("cases decorates subclasses of optest.OpTest")
        for name in unittest.TestLoader().getTestCaseNames(suite):
            template = getattr(suite, name)
            setattr(suite, name, None)  # hides an inherited one too
            for choice in itertools.product(*labeled_axes.values()):
                values = dict(zip(axes, (value for _, value in choice), strict=True))
                label = _make_unique_name(suite, "_".join([name, *(label for label, _ in choice)]))
                method = _make_variant(template, label, values)
                vars(method)["optest_matrix"] = _make_matrix(
                    template, name, zip(axes, choice, strict=True)
                )
                setattr(suite, label, _apply_rules(method, {**values, "test": name}, skip, xfail))
        return suite

    return expand_suite


def get_axis_values(method: Any) -> Mapping[str, Any]:
    return getattr(method, "optest_values", {})


def _make_variant(template: Method, name: str, values: Mapping[str, Any]) -> Method:
    @functools.wraps(template)
    def run_variant(self: unittest.TestCase) -> Any:
        return template(self)

    run_variant.__name__ = name
    vars(run_variant)["optest_values"] = {**get_axis_values(template), **values}
    return run_variant


def _make_matrix(
    template: Method, name: str, choice: Iterable[tuple[str, tuple[str, Any]]]
) -> Matrix:
    outer = getattr(template, "optest_matrix", Matrix(name, {}))
    axes = {axis: get_axis_coordinate(value, label) for axis, (label, value) in choice}
    return Matrix(outer.test, {**outer.axes, **axes})


def _apply_rules(method: Method, values: Mapping[str, Any], skip: Rules, xfail: Rules) -> Method:
    if reason := _find_reason(skip, values):
        return unittest.skip(reason)(method)
    if reason := _find_reason(xfail, values):
        return _mark_expected_failure(method, reason)
    return method


def _mark_expected_failure(method: Method, reason: str) -> Method:
    def raise_error(error: Exception) -> None:
        raise error

    @functools.wraps(method)
    def run_expecting_failure(self: unittest.TestCase) -> Any:
        print(f"expected to fail: {reason}")
        try:
            return method(self)
        except DeclarationError as error:
            self.addCleanup(raise_error, error)  # an invalid test is not the expected failure
            raise

    return unittest.expectedFailure(run_expecting_failure)


def _find_reason(rules: Rules, values: Mapping[str, Any]) -> str:
    for condition, reason in rules:
        if callable(condition):
            if condition(values):
                return reason
        elif all(values[name] == value for name, value in condition.items()):
            return reason
    return ""


def _validate_rules(rules: Rules, names: Sequence[str]) -> None:
    for rule in rules:
        if not (isinstance(rule, tuple) and len(rule) == 2 and rule[1] and type(rule[1]) is str):
            raise DeclarationError(f"skip and xfail hold (condition, reason) pairs, not {rule!r}")
        for name in () if callable(rule[0]) else rule[0]:
            if name not in names:
                raise make_unknown_name_error("axis", name, names)


def _label_axis_values(axis: str, values: Any) -> list[tuple[str, Any]]:
    if isinstance(values, Mapping):
        pairs = [(_make_label(label), value) for label, value in values.items()]
    elif isinstance(values, Iterable) and not isinstance(values, (str, set, frozenset)):
        pairs = [(_make_label(value) or f"{axis}{i}", value) for i, value in enumerate(values)]
    else:
        pairs = []
    if not pairs:
        raise DeclarationError(f"axis {axis!r} needs a list of values, not {values!r}")
    return pairs


def _make_label(value: Any) -> str:
    """Format `value` as part of an identifier; empty if its text would vary between runs."""
    if isinstance(value, (tuple, list)):
        return "x".join(map(_make_label, value)) or "scalar"
    if value is None or isinstance(value, (str, int, float)):
        text = str(value).replace(".", "p")
        text = text if isinstance(value, str) else text.replace("-", "m")
    else:
        text = getattr(value, "__name__", "") or str(getattr(value, "name", ""))
    return re.sub(r"\W+", "_", text.replace("<lambda>", ""), flags=re.ASCII).strip("_")[:60]


def _make_unique_name(suite: type, name: str) -> str:
    candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
    return next(each for each in candidates if each not in vars(suite))
