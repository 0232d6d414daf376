"""A reduced copy of a large declaration, for the checks that make many derived runs."""

from __future__ import annotations

from functools import cache, partial
from unittest import SkipTest
from weakref import WeakKeyDictionary

import attrs
import numpy as np

from optest.backends.protocol import Kernel
from optest.case.case import Case
from optest.comparison import Tolerances
from optest.errors import CheckFailure, DeclarationError, Refusal, Unavailable
from optest.execution.comparer import Comparer
from optest.execution.context import Context
from optest.execution.failures.edge import EdgeReason
from optest.execution.monitor import require_isolation
from optest.execution.oracles import find_random_outputs, iterate_oracles
from optest.execution.records import Record
from optest.execution.run import Run
from optest.execution.selection import list_float_inputs
from optest.generators.reduction import is_large, reduce_inputs
from optest.generators.variant import Inputs, replace_inputs
from optest.isolation.crash import Crashed
from optest.isolation.job import run_step


@attrs.define
class _Memo:
    """What is known of one case. It must not refer to that case, which is its weak key."""

    reduced_cases: dict[tuple[bool, bool], Case | None] = attrs.Factory(dict)  # by the options
    verdicts: dict[tuple[object, ...], bool] = attrs.Factory(dict)  # by the shapes of a cut


_memos: WeakKeyDictionary[Case, _Memo] = WeakKeyDictionary()


def reduce_context(
    context: Context, keeps_blocks: bool = False, keeps_squares: bool = False
) -> Context:
    """Return a context for smaller inputs, which shares the record of `context`.

    Return `context` itself if its inputs are small, or if no cut is accepted. With `keeps_blocks`,
    a sequence axis stays longer than one block of a tiled kernel. With `keeps_squares`, a square
    matrix stays square, as a declared `structure` requires.
    """
    case = context.case
    if not is_large(case.inputs):
        return context
    memo, options = _memos.setdefault(case, _Memo()), (keeps_blocks, keeps_squares)
    if options not in memo.reduced_cases:
        require_isolation(case)
        inputs = reduce_inputs(case, _CutValidator(case, memo).is_accepted, *options)
        memo.reduced_cases[options] = replace_inputs(case, inputs) if inputs else None
    if not (reduced := memo.reduced_cases[options]):
        return context
    pairs = zip(reduced.inputs, case.inputs, strict=True)
    shapes = {new.name: new.shape for new, old in pairs if new.shape != old.shape}
    context.record_skip(EdgeReason.REDUCED_INPUTS, shapes=shapes)
    return context.derive(reduced)


class _CutValidator:
    """Accepts inputs on which every route runs, and agrees with its oracle.

    A kernel may assume a multiple of its block size without raising. The shape kinds report that;
    it must not make every other kind fail.
    """

    def __init__(self, case: Case, memo: _Memo) -> None:
        self.case, self.verdicts = case, memo.verdicts
        self._declared_backward_raises = cache(partial(_does_backward_raise, case))

    def is_accepted(self, inputs: Inputs) -> bool:
        key = ("reduction", *(tensor.shape for tensor in inputs))
        if key not in self.verdicts:
            try:
                self.verdicts[key] = run_step(key, partial(self._validate, inputs))
            except Crashed:
                self.verdicts[key] = False
        return self.verdicts[key]

    def _validate(self, inputs: Inputs) -> bool:
        context = Context(replace_inputs(self.case, inputs), Record("", ""))
        try:
            if not all(context.on_each_route(partial(_is_route_correct, context))):
                return False
        except (Refusal, CheckFailure, DeclarationError, SkipTest):
            return False
        return not _does_backward_raise(context.case) or self._declared_backward_raises()


def _is_route_correct(context: Context, kernel: Kernel) -> bool:
    run = context.run(kernel)
    run.require_inputs_unchanged()
    if not (oracle := next(iterate_oracles(run), None)):
        return bool(run.results)
    comparer = Comparer(context, run.inputs, oracle, Tolerances(equal_nan=True), sides=2)
    for name in context.list_checked_outputs(run):
        if name in run.results and name in oracle.arrays:
            actual, expected = run.arrays[name], oracle.arrays[name]
            if actual.shape != expected.shape:
                return False
            if comparer.find_mismatch(name, actual, expected) and name not in find_random_outputs(
                run
            ):
                return False
    return True


def _does_backward_raise(case: Case) -> bool:
    context, wrt = Context(case, Record("", "")), list_float_inputs(case)
    if not wrt or not context.backend.can_differentiate(case):
        return False
    try:
        context.on_each_route(lambda kernel: _run_backward(context.run(kernel, wrt)))
    except (Refusal, Unavailable, CheckFailure, SkipTest):
        return True
    return False


def _run_backward(run: Run) -> None:
    results = run.results.items()
    if grad_outputs := {name: np.ones_like(y.data) for name, y in results if y.differentiable}:
        run.backward(grad_outputs)
