"""Selects the inputs and the outputs of a gradient."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from optest.arrays.dtypes import is_inexact
from optest.backends.protocol import Gradients
from optest.case.case import Case
from optest.case.names import as_tuple, select_tensors
from optest.case.tensor import Output
from optest.errors import (
    BackwardRaised,
    DeclarationError,
    Refusal,
    Unavailable,
    get_first_line,
    make_unknown_name_error,
)
from optest.execution.context import Context
from optest.execution.failures.gradient import (
    GradientReason,
)
from optest.execution.run import Run
from optest.outcomes import Skip

NOT_IMPLEMENTED_PATTERN = re.compile(r"(not|n't) (yet )?(implemented|support)", re.IGNORECASE)


def list_float_inputs(case: Case) -> list[str]:
    """List the float inputs, except those that a module does not train."""
    return [t.name for t in case.operands if t.is_inexact and t.name not in case.frozen]


def list_requested_inputs(case: Case, requested: Any = None, no_grad_set: Any = None) -> list[str]:
    """List the inputs whose gradient is `requested`; by default, every float input."""
    excluded = select_tensors(no_grad_set or (), case.operands, "no_grad_set input")
    if requested is None:
        names = [name for name in list_float_inputs(case) if name not in excluded]
    else:
        names = select_tensors(requested, case.operands, "input to check")
    floats = {tensor.name for tensor in case.operands if tensor.is_inexact}
    for name in names:
        if name not in floats:
            raise DeclarationError(f"input {name!r} is not a float, so it has no gradient")
        if name in excluded:
            raise DeclarationError(f"{name!r} is in both inputs_to_check and no_grad_set")
    if not names:
        raise DeclarationError("there is no float input to take a gradient of")
    return names


def select_gradient_inputs(
    context: Context, requested: Any = None, no_grad_set: Any = None
) -> list[str]:
    """Select the inputs to differentiate, and record those that the default excludes."""
    case = context.case
    names = list_requested_inputs(case, requested, no_grad_set)
    if requested is not None:
        return names
    if frozen := [t.name for t in case.inputs if t.name in case.frozen and t.is_inexact]:
        context.record_skip(GradientReason.FROZEN_INPUTS, names=frozen)
    candidates = [name for name in names if name in case.unmarked or name in case.state]
    try:
        skips = _find_inputs_without_gradient(context, names, candidates) if candidates else {}
    except Unavailable:  # the check itself will report it, or use another route
        return names
    if len(skips) == len(names):
        return names
    for skip in skips.values():
        context.record.record_skip(skip)
    return [name for name in names if name not in skips]


def _find_inputs_without_gradient(
    context: Context, names: Sequence[str], candidates: Sequence[str]
) -> dict[str, Skip]:
    """Return a skip for each of the `candidates` that is not meant to have a gradient.

    A framework may refuse to track an input that is updated in place, such as a running mean. And
    a tensor that requires no gradient, declared beside some that do, need not be given one.
    """
    place = context.get_places()[0]
    kernel = context.build_kernel(place, context.get_modes(place)[0])
    skips = {}
    try:
        run = context.run(kernel, names)
    except Refusal:
        run = context.run(kernel)  # if this is refused too, gradients are not the cause
        for name in candidates:
            try:
                run.again(wrt=[name])
            except Refusal as error:
                skips[name] = Skip(GradientReason.INPUT_REFUSES_GRADIENT, name=name, error=error)
        run = run.again(wrt=[name for name in names if name not in skips])
    unmarked = [name for name in run.wrt if name in context.case.unmarked]
    if unmarked and any(is_inexact(result.dtype) for result in run.results.values()):
        gradients = _run_backward_on_ones(run, select_gradient_outputs(context, run))
        reason = GradientReason.INPUT_REQUIRES_NO_GRADIENT
        skips |= {name: Skip(reason, name=name) for name in unmarked if gradients[name] is None}
    return skips


def _run_backward_on_ones(run: Run, output_names: Sequence[str]) -> Gradients:
    results = {name: run.results[name] for name in output_names}
    return run.backward({name: np.ones(y.shape, y.dtype) for name, y in results.items()})


def select_gradient_outputs(context: Context, run: Run, requested: Any = None) -> list[str]:
    """Select the outputs to differentiate. The inputs of `run` must require a gradient."""
    if requested is None:
        names = list_differentiable_outputs(context, run)
    else:
        declared = {output.name for output in context.case.outputs}
        known: Sequence[Output] = [
            *context.case.outputs, *(Output(n, n) for n in run.results if n not in declared),
        ]  # fmt: skip
        names = select_tensors(requested, known, "output name")
    for name in names:
        if name in run.results and not is_inexact(run.results[name].dtype):
            raise DeclarationError(f"output {name!r} is not a float, so it has no gradient")
    if not names:
        raise DeclarationError("there is no float output to take a gradient of")
    return names


def list_differentiable_outputs(context: Context, run: Run) -> list[str]:
    """List the float results that have a gradient, and record the others as skipped.

    If none has, list them all, so that the check reports the missing gradient.
    """
    case, results = context.case, run.results
    floats = [
        name
        for name in context.list_checked_outputs(run)
        if name in results and is_inexact(results[name].dtype) and name not in case.intermediate
    ]
    returned = [name for name in floats if name not in case.state]
    state = [n for n in floats if n in case.state and not run.find_duplicate(n, returned)]
    names = [name for name in (*returned, *state) if results[name].differentiable]
    if not names:
        return returned or state
    for name in (*returned, *state):
        if name not in names and not run.is_state_unchanged(name) and name not in case.frozen:
            context.record_skip(GradientReason.NON_DIFFERENTIABLE_OUTPUT, name=name)
    return names


def apply_only_and_skip(
    known: Collection[str], only: Any, skip: Any, kind: str, aliases: Mapping[str, str] = {}
) -> list[str]:
    """Apply a check's `only` and `skip` to the names of its parts."""
    included, excluded = (
        [aliases.get(name, name) for name in as_tuple(names)]
        for names in (tuple(known) if only is None else only, skip or ())
    )
    for name in (*included, *excluded):
        if name not in known:
            raise make_unknown_name_error(kind, name, known)
    names = [name for name in known if name in included and name not in excluded]
    if not names:
        raise DeclarationError(f"only and skip leave no {kind}")
    return names


def _is_not_implemented(error: BaseException | None) -> bool:
    """Return whether a framework's `error` says that the operator has no backward."""
    if isinstance(error, NotImplementedError):
        return True
    return error is not None and bool(NOT_IMPLEMENTED_PATTERN.search(get_first_line(error)))


def find_differentiable_tensors(
    context: Context, run: Run, wrt: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return those of `wrt` that have a gradient, and the outputs that it flows through.

    `check_grad` decides whether the others should have one.
    """
    if not wrt or not list_differentiable_outputs(context, run):
        return [], []
    excluded = [name for name in list_float_inputs(context.case) if name not in wrt]
    outputs: list[str] = []
    try:
        wrt = select_gradient_inputs(context, None, excluded)
        tracked = run.again(wrt=wrt)
        outputs = list_differentiable_outputs(context, tracked)
        gradients = _run_backward_on_ones(tracked, outputs)
    except BackwardRaised as error:
        if not _is_not_implemented(error.__cause__):
            return list(wrt), outputs  # a fault, which the check will report
        context.record_skip(GradientReason.BACKWARD_NOT_IMPLEMENTED, error=error)
        return [], []
    except (Refusal, Unavailable) as error:
        context.record_skip(GradientReason.FORWARD_REFUSES_GRADIENTS, error=error)
        return [], []
    return [name for name in wrt if gradients[name] is not None], outputs
