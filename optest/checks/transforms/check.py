"""`check_transforms`: checks each transform that the operator has, and records the others."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple
from unittest import SkipTest

from optest.arrays.dtypes import is_inexact
from optest.backends.protocol import Kernel
from optest.case.names import select_tensors
from optest.case.tensor import Output
from optest.checks.gradient.check import check_grad
from optest.checks.gradient.function import parse_structure
from optest.checks.gradient.options import GradientOptions
from optest.checks.output import require_form
from optest.checks.reduction import reduce_context
from optest.checks.transforms.forward_mode import ForwardMode, find_transform_obstacle
from optest.checks.transforms.vmap import MAX_SINGLE_INPUT_COUNT, check_backward_vmap, check_vmap
from optest.errors import CannotVerify, CheckFailure, Refusal, Unavailable
from optest.execution.context import Context
from optest.execution.failures.transforms import (
    TransformFailures,
    TransformPart,
    TransformReason,
    TransformUnavailable,
    WrongAbstractResult,
    get_unavailable_cause,
)
from optest.execution.monitor import require_isolation
from optest.execution.records import Record
from optest.execution.run import Run
from optest.execution.selection import apply_only_and_skip, list_float_inputs
from optest.outcomes import Skip

FORWARD_MODE, VMAP, ABSTRACT = TRANSFORMS = ("forward_mode", "vmap", "abstract")
ALIASES = dict.fromkeys(("forward mode", "forward", "jvp"), FORWARD_MODE) | {"fake": ABSTRACT}


class TransformOptions(NamedTuple):
    only: Any = None
    skip: Any = None
    no_grad_set: Any = None
    structure: Mapping[str, Any] | None = None
    gradients: bool = True
    # False within `check_all`, which compiles nothing and reduces large inputs.
    is_standalone: bool = True


def check_transforms(context: Context, options: TransformOptions) -> None:
    """Check forward mode, vmap and abstract results, and report all their failures together."""
    if context.backend.has_transforms and not context.backend.is_built_in(context.case):
        # The declared call does not use the operator's rules, so it cannot show a stale one.
        require_isolation(context.case, list_float_inputs(context.case), needs_all_state=True)
    check = TransformCheck(context, options)
    context.on_each_route(check.check_route)
    context.record.details["transforms"] = sorted(check.passed)
    if check.errors:
        cause = next((error.__cause__ for error in check.errors if error.__cause__), None)
        raise CheckFailure(TransformFailures([error.failure for error in check.errors])) from cause
    if not check.passed and options.is_standalone:
        raise SkipTest(str(Skip(TransformReason.NONE_APPLIES, skips=context.record.skips)))


class TransformCheck:
    def __init__(self, context: Context, options: TransformOptions) -> None:
        self.context, self.options, case = context, options, context.case
        self.selected = apply_only_and_skip(
            TRANSFORMS, options.only, options.skip, "transform", ALIASES
        )
        self.structure = parse_structure(options.structure or {}, case.inputs)
        no_grad = select_tensors(options.no_grad_set or (), case.operands, "no_grad_set input")
        excluded = {*no_grad, *case.unmarked, *case.state}
        self.wrt = [name for name in list_float_inputs(case) if name not in excluded]
        self.passed: set[str] = set()
        self.errors: list[CheckFailure] = []
        self._visited_places: set[str] = set()
        # A cut along one axis of a matrix would not preserve its structure.
        keeps_size = options.is_standalone or self.structure or find_transform_obstacle(context)
        self.transform_context = context if keeps_size else reduce_context(context)

    def check_route(self, kernel: Kernel) -> None:
        run = self.context.run(kernel)
        is_first_mode = kernel.place not in self._visited_places
        self._visited_places.add(kernel.place)
        if ABSTRACT in self.selected:
            self._check_inferred_shapes(run)
            if is_first_mode:
                self._check_abstract_results(run.kernel)
        if is_first_mode:
            context = self.transform_context
            if context is not self.context:
                run = context.run(context.build_kernel(*kernel.route))
            self._check_function_transforms(context, run)

    def _check_function_transforms(self, context: Context, run: Run) -> None:
        if FORWARD_MODE in self.selected:
            with self._capture_outcome(FORWARD_MODE, TransformPart.FORWARD_MODE):
                self._check_forward_mode(context, run)
        if VMAP in self.selected:
            arguments = [t.name for t in run.inputs if t.name not in run.case.held]
            with self._capture_outcome(VMAP, TransformPart.VMAP):
                self._require_transformable(arguments)
                check_vmap(context, run, arguments)
            if self.options.gradients and context.backend.has_transforms:
                with self._capture_outcome(VMAP, TransformPart.BACKWARD_VMAP):
                    check_backward_vmap(context, run, self.wrt, self._select_outputs(run))

    @contextmanager
    def _capture_outcome(self, transform: str, part: TransformPart) -> Iterator[None]:
        try:
            yield
        except Unavailable as error:
            cause = get_unavailable_cause(error)
            self.context.record_skip(TransformReason.PART_UNAVAILABLE, part=part, cause=cause)
        except CheckFailure as error:
            self.errors.append(error)
        else:
            self.passed.add(transform)

    def _require_transformable(self, input_names: Sequence[str]) -> None:
        if obstacle := find_transform_obstacle(self.context):
            raise TransformUnavailable(obstacle)
        if not input_names:
            raise TransformUnavailable(Skip(TransformReason.NO_INPUT))

    def _select_outputs(self, run: Run) -> Sequence[str]:
        """Return the outputs to differentiate, or raise `Unavailable`."""
        if not self.options.gradients:
            raise TransformUnavailable(Skip(TransformReason.GRADIENT_NOT_VERIFIED))
        self._require_transformable(self.wrt)
        try:
            results = run.again(wrt=self.wrt).results
        except Refusal:
            results = run.results
        names = [
            name
            for name in self.context.list_checked_outputs(run)
            if name in results and name not in run.case.held and is_inexact(results[name].dtype)
        ]
        if not names:
            raise TransformUnavailable(Skip(TransformReason.NO_FLOAT_OUTPUT))
        return [name for name in names if results[name].differentiable] or names

    def _check_forward_mode(self, context: Context, run: Run) -> None:
        output_names = self._select_outputs(run)
        joint = ForwardMode(context, run, self.wrt, output_names, self.structure)
        if not joint.verify_tangents(lambda: self._is_backward_correct):
            raise TransformUnavailable(Skip(TransformReason.LOW_RESOLUTION))
        for name in self.wrt[:MAX_SINGLE_INPUT_COUNT] if len(self.wrt) > 1 else ():
            try:
                single = ForwardMode(context, run, [name], output_names, self.structure)
            except Unavailable as error:
                reason = TransformReason.SINGLE_TANGENT_UNAVAILABLE
                context.record_skip(reason, name=name, cause=get_unavailable_cause(error))
            else:
                single.verify_tangents(lambda: self._is_backward_correct)

    @cached_property
    def _is_backward_correct(self) -> bool:
        scratch = Context(self.transform_context.case, Record("", "check_grad"))
        options = GradientOptions(self.wrt, structure=self.options.structure, each_alone=False)
        try:
            check_grad(scratch, options)
        except CheckFailure as error:
            return isinstance(error, CannotVerify)
        return True

    def _check_inferred_shapes(self, run: Run) -> None:
        inferred = {name: result for name, result in run.results.items() if result.inferred}
        for name in inferred.keys() & self.context.list_checked_outputs(run):
            with self._capture_outcome(ABSTRACT, TransformPart.INFERRED_SHAPES):
                require_form(self.context, run.kernel, inferred[name], Output(name, name))

    def _check_abstract_results(self, kernel: Kernel) -> None:
        if kernel.case.function:
            kernel = self.context.build_kernel(kernel.place, "eager")
        with kernel.activate():
            findings = list(kernel.check_abstract_results(self.options.is_standalone))
        for subject, error, skip_cause in findings:
            if skip_cause:
                reason = TransformReason.ABSTRACT_RESULT_UNAVAILABLE
                self.context.record_skip(reason, subject=subject, cause=skip_cause)
            elif error:
                self.errors.append(CheckFailure(WrongAbstractResult(kernel.route, subject, error)))
            else:
                self.passed.add(ABSTRACT)
