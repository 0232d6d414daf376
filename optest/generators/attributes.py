"""Variants that change the arguments that are not tensors: axes, flags and small integers."""

from __future__ import annotations

import dis
import inspect
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import CodeType
from typing import Any

import numpy as np

from optest import backends
from optest.case.case import Call, Callee, Case
from optest.case.tree import Constant
from optest.generators.variant import Variant

AXIS = re.compile(r"(.+_)?(axis|axes|dims?)_?\d?")
# With one value of these, the order of a result is unspecified.
ORDER_FLAGS = ("sorted", "stable")
MAX_VARIED_VALUE = 16
MAX_PAIRS = 48  # of changes to two arguments at once
Changes = Mapping[str, Any]


def generate_attribute_variants(case: Case, ranks: Sequence[int]) -> Iterator[Variant]:
    """Yield the variants. `ranks` are those of the outputs."""
    constants = _get_integer_arguments(case)
    rank = next((t.ndim for t in case.operands if t.name not in case.held), 0)
    max_rank = max([rank, *ranks, *(t.ndim for t in case.operands)])
    for name, value in constants.items():
        if AXIS.fullmatch(name):
            yield from _vary_axis_sign(case, name, value, rank, max_rank)
    if case.reference:
        variable = {
            n: v
            for n, v in (_find_default_flags(case) | constants).items()
            if _is_read_by_reference(case, n)
        }
        yield from _vary_arguments(
            case, {n: _list_other_values(case, n, v, rank) for n, v in variable.items()}
        )


def replace_arguments(changes: Changes, case: Case) -> Case:
    """Return `case` with the arguments in `changes` replaced, or added."""

    def edit_call(call: Call) -> Call:
        call = call.map_arguments(
            lambda name, node: Constant(changes[name]) if name in changes else node
        )
        added = tuple((name, Constant(changes[name])) for name in new)
        return call._replace(keywords=call.keywords + added)

    passed = dict(case.call.arguments)
    is_attribute = case.call.by_name or case.op_type
    attributes = {
        n: v
        for n, v in changes.items()
        if n in case.attributes or (is_attribute and n not in passed)
    }
    new = [name for name in changes if name not in passed and name not in attributes]
    return case.map_calls(edit_call).replace(attributes={**case.attributes, **attributes})


def _get_integer_arguments(case: Case) -> dict[str, Any]:
    passed = {name: node.value for name, node in case.call.arguments if isinstance(node, Constant)}
    return {n: v for n, v in {**passed, **case.attributes}.items() if _list_integers(v)}


def _list_integers(value: Any) -> list[int]:
    items = value if type(value) in (list, tuple) else [value]
    return list(items) if all(isinstance(each, (int, np.integer)) for each in items) else []


def _pack_like(value: Any, items: Sequence[int]) -> Any:
    return type(value)(items) if type(value) in (list, tuple) else items[0]


def _make_variant(kind: str, case: Case, changes: Changes, **traits: Any) -> Variant:
    label = ", ".join(f"{name}={value!r}" for name, value in changes.items())
    edit = partial(replace_arguments, changes)
    return Variant(kind, label, lambda: case.inputs, edit, is_optional_if_compiled=True, **traits)


def _vary_axis_sign(
    case: Case, name: str, value: Any, rank: int, max_rank: int
) -> Iterator[Variant]:
    """Count the axis from the other end: of the input, or of the result as in `stack`."""
    axes = _list_integers(value)
    # To a registered operator, -1 may mean "none".
    if any(
        isinstance(a, bool) or not -max_rank <= a < max_rank or (a < 0 and case.op_type)
        for a in axes
    ):
        return
    interpretations = [
        {name: _pack_like(value, [axis - count if axis >= 0 else axis + count for axis in axes])}
        for count in dict.fromkeys((rank, max_rank))
        if all(-count <= axis < count for axis in axes)
    ]
    alternative_edit = (
        partial(replace_arguments, interpretations[1]) if len(interpretations) > 1 else None
    )
    yield _make_variant("axes", case, interpretations[0], alternative_edit=alternative_edit)


def _list_other_values(case: Case, name: str, value: Any, rank: int) -> list[Any]:
    items = _list_integers(value)
    if name in ORDER_FLAGS or max(map(abs, items)) > MAX_VARIED_VALUE:
        return []
    if isinstance(value, bool):
        return [not value]
    if AXIS.fullmatch(name) and all(-rank <= axis < rank for axis in items):
        others = [axis for axis in range(rank) if axis != items[-1] % rank]
        if items != [-1] and not case.op_type:  # to a registered operator, -1 may mean "none"
            others.append(-1)
        return [_pack_like(value, [axis]) for axis in others if len(items) == 1]
    # A kernel that is passed a size would read past the end for a larger one.
    is_size = any(items[-1] in (*t.shape, t.size) for t in case.inputs if t.size > 1)
    minimum = min(1, items[-1] - 1)
    numbers = sorted({1, 2, items[-1] - 1, items[-1] + (not is_size)})
    numbers = [n for n in numbers if n >= minimum and (n <= items[-1] or not is_size)]
    options = [[n] * len(items) for n in numbers] + [[*items[:-1], numbers[0]]]
    return [
        _pack_like(value, each)
        for each in map(list, dict.fromkeys(map(tuple, options)))
        if each != items
    ]


def _vary_arguments(case: Case, others: Mapping[str, Sequence[Any]]) -> Iterator[Variant]:
    singles = [{name: value} for name, values in others.items() for value in values]
    yield from (_make_variant("attributes", case, changes) for changes in singles)
    pairs = [a | b for a, b in itertools.combinations(singles, 2) if a.keys() != b.keys()]
    np.random.default_rng(case.seed).shuffle(pairs)
    pairs.sort(key=lambda pair: not any(isinstance(value, bool) for value in pair.values()))
    for changes in pairs[:MAX_PAIRS]:
        yield _make_variant("attributes", case, changes, has_gradients=False)


def _get_parameters(callee: Callee | None) -> Mapping[str, inspect.Parameter]:
    signature = callee and backends.load(callee.backend).get_signature(callee.function)
    return signature.parameters if signature else {}


def _find_default_flags(case: Case) -> dict[str, Any]:
    """Find the flags that are not passed, and whose default the reference shares."""
    parameters, reference_parameters = _get_parameters(case.callee), _get_parameters(case.reference)
    passed = {*dict(case.call.arguments), *list(parameters)[: len(case.call.positional)]}
    return {
        name: parameter.default
        for name, parameter in parameters.items()
        if isinstance(parameter.default, bool)
        and name in reference_parameters
        and name not in passed
        if reference_parameters[name].default is parameter.default and not case.op_type
    }


def _is_read_by_reference(case: Case, name: str) -> bool:
    """Return whether the reference reads the argument `name`, and so can be its oracle."""
    assert case.reference
    code = getattr(case.reference.function, "__code__", None)
    if code is None or backends.find_framework(case.reference.function):
        return True
    parameters = list(_get_parameters(case.reference).values())
    positional = [each for each, _ in case.reference.call.positional]
    if name in positional and parameters:
        return parameters[
            min(positional.index(name), len(parameters) - 1)
        ].name in _find_read_variables(code)
    if any(parameter.name == name for parameter in parameters):
        return name in _find_read_variables(code)
    rest = [
        p.name
        for p in parameters
        if p.kind is p.VAR_KEYWORD and p.name in _find_read_variables(code)
    ]
    keys = _get_integer_arguments(case).keys() & {c for c in code.co_consts if isinstance(c, str)}
    return bool(rest) and (name in keys or not keys)


def _find_read_variables(code: CodeType) -> set[str]:
    """List the local variables that a function reads, or that its inner functions do."""
    names = set(code.co_cellvars)
    for instruction in dis.get_instructions(code):
        if "LOAD_FAST" in instruction.opname:
            operand = instruction.argval
            names.update(operand if isinstance(operand, tuple) else [operand])
    return names
