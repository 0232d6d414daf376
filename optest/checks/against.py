"""`check_against`: two implementations on the same inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from optest.arrays.dtypes import EPS32, Array, get_precision, is_inexact, upcast_dtype
from optest.backends.protocol import Kernel
from optest.checks.buffers import check_buffers
from optest.checks.gradient.function import KernelFunction
from optest.checks.gradient.oracle import find_verified_function
from optest.checks.gradient.reference_gradient import ReferenceGradient
from optest.checks.gradient.saved_state import retry_with_fresh_forwards
from optest.comparison import Mismatch, Tolerances, compute_max_errors, find_mismatch
from optest.differentiation import draw_default_grad_outputs
from optest.errors import CannotVerify, CheckFailure, Unavailable
from optest.execution.comparer import Comparer
from optest.execution.context import Context
from optest.execution.failures.output import (
    OTHER,
    REFERENCE,
    AgainstReason,
    GradientVerdict,
    Implementation,
    ImplementationGradientMismatch,
    ImplementationMismatch,
    MetadataMismatch,
    OutputReason,
    ResultCountMismatch,
)
from optest.execution.oracles import (
    Oracle,
    find_sensitivity_oracle,
    get_reference_oracle,
    iterate_upcast_oracles,
)
from optest.execution.other import OtherImplementation
from optest.execution.pairing import pair_results, require_same_structure
from optest.execution.parameters import label_perturbed_failures, perturb_constant_parameters
from optest.execution.records import BACKWARD
from optest.execution.run import Run
from optest.execution.selection import (
    list_differentiable_outputs,
    list_float_inputs,
    select_gradient_inputs,
)
from optest.outcomes import Failure, Unverified


class AgainstOptions(NamedTuple):
    other: Callable[..., Any]
    backend: str | None
    tolerances: Tolerances
    gradients: bool = True
    no_grad_set: Any = None


def check_against(context: Context, options: AgainstOptions) -> None:
    """Compare each route's results and gradients with those of another implementation."""

    def run_check(context: Context, functions: list[KernelFunction]) -> None:
        with other.configured():
            check = AgainstCheck(context, other.derive(context), options, functions)
            context.on_each_route(check.check_route)

    other = OtherImplementation(context, options.other, options.backend)
    retry_with_fresh_forwards(context, run_check)
    if perturbed := perturb_constant_parameters(context, other.callee):
        with label_perturbed_failures():
            retry_with_fresh_forwards(perturbed, run_check)


class AgainstCheck:
    def __init__(
        self,
        context: Context,
        other: OtherImplementation,
        options: AgainstOptions,
        functions: list[KernelFunction],
    ) -> None:
        self.context, self.other, self.functions = context, other, functions
        self.limits = options.tolerances
        self.wrt: list[str] = []
        self.other_runs: dict[str, Run] = {}
        self.reference_gradients: dict[tuple[str, ...], ReferenceGradient] = {}
        if options.gradients and list_float_inputs(context.case):
            if all(side.backend.can_differentiate(side.case) for side in (context, other.context)):
                self.wrt = select_gradient_inputs(context, None, options.no_grad_set)
            else:
                context.record_skip(AgainstReason.NO_BACKWARD)

    def check_route(self, kernel: Kernel) -> None:
        actual = self.context.run(kernel, self.wrt)
        actual.require_inputs_unchanged()
        names = [
            name for name in self.context.list_checked_outputs(actual) if name in actual.results
        ]
        if not names:
            raise CannotVerify(Unverified(OutputReason.NO_OUTPUT_PRODUCED, route=kernel.route))
        expected = self._run_other(actual)
        self._check_outputs(actual, expected, names)
        if self.wrt and (outputs := self._list_common_differentiable(actual, expected)):
            own = KernelFunction(actual, self.wrt, outputs, {})
            self.functions[:] = [own, own.with_run(expected)]
            with self.context.track_coverage(kernel.place, BACKWARD):
                self._check_gradients(own, self._get_reference_gradient(own, expected))

    def _run_other(self, actual: Run) -> Run:
        """Run the other implementation, once for all the modes of a place."""
        if actual.kernel.place not in self.other_runs:
            try:
                kernel = self.other.build_kernel_for(actual.kernel, list(actual.results))
                expected = self.other.context.run(kernel, self.wrt)
            except Unavailable as error:
                raise CannotVerify(
                    Unverified(AgainstReason.OTHER_UNAVAILABLE, error=error)
                ) from error
            returned = [name for name in expected.results if name not in expected.case.state]
            require_same_structure(actual, expected, OTHER)
            if pair_results(actual, expected) and not actual.case.outputs:
                raise _make_result_count_error(actual, returned)
            self.other_runs[actual.kernel.place] = expected
        return self.other_runs[actual.kernel.place]

    def _check_outputs(self, actual: Run, expected: Run, names: Sequence[str]) -> None:
        case = self.context.case
        common = [name for name in names if name in expected.results]
        if {*names} - {*common, *case.state} or case.held.issuperset(common):
            raise _make_result_count_error(
                actual, [name for name in common if name not in case.state]
            )

        sides = 1 if _is_wider(actual, expected, common) else 2
        source = partial(find_sensitivity_oracle, expected)
        comparer = Comparer(self.context, actual.inputs, source, self.limits, sides)
        check_buffers(actual, comparer)
        for name in names:
            if name not in common:
                self.context.record_skip(AgainstReason.STATE_NOT_UPDATED, name=name)
                continue
            _require_same_dtype(name, actual, expected)
            try:
                comparer.require(
                    actual.kernel,
                    name,
                    actual.results[name].values,
                    expected.results[name].values,
                    OTHER,
                )
            except CheckFailure as error:
                raise type(error)(
                    _compare_with_oracles(error.failure, name, actual, expected)
                ) from None

    def _list_common_differentiable(self, actual: Run, expected: Run) -> list[str]:
        """List the outputs to compare gradients through: those that both sides give one."""
        names = list_differentiable_outputs(self.context, actual)
        names = [name for name in names if name in expected.results and actual.results[name].size]
        both = [name for name in names if expected.results[name].differentiable]
        for name in set(names) - set(both) if both else ():
            self.context.record_skip(AgainstReason.OUTPUT_NOT_DIFFERENTIABLE, name=name)
        return both or names

    def _get_reference_gradient(self, actual: KernelFunction, expected: Run) -> ReferenceGradient:
        """Run the other's backward, once for all the modes of a place."""
        key = (actual.kernel.place, *actual.output_names)
        if key not in self.reference_gradients:
            weights = draw_default_grad_outputs(actual, self.context.rng)
            min_rtol = max(
                self.context.backend.float64_rtol, self.other.context.backend.float64_rtol
            )
            function = actual.with_run(expected)
            self.reference_gradients[key] = ReferenceGradient(
                function, weights, None, self.limits, min_rtol
            )
        return self.reference_gradients[key]

    def _check_gradients(
        self, actual: KernelFunction, reference_gradient: ReferenceGradient
    ) -> None:
        expected, weights = reference_gradient.function, reference_gradient.grad_outputs
        gradients = actual.compute_gradients(weights, watch=True)
        for name, gradient in gradients.items():
            if name in actual.missing_gradients and name in expected.missing_gradients:
                self.context.record_skip(AgainstReason.NO_GRADIENT_ON_EITHER_SIDE, name=name)
                continue
            if (
                name in expected.missing_gradients
                and name in self.context.case.held - self.other.callee.shared
            ):
                self.context.record_skip(AgainstReason.NO_GRADIENT_IN_OTHER, name=name)
                continue
            mismatch = reference_gradient.find_mismatch(name, gradients, actual)
            if mismatch := mismatch or self._find_non_finite_mismatch(
                name, gradient, reference_gradient
            ):
                verdicts = (
                    self._verify_gradient(self.context, actual),
                    self._verify_gradient(self.other.context, expected),
                )
                raise CheckFailure(
                    ImplementationGradientMismatch(
                        actual.kernel.route, name, mismatch.summarize(), *verdicts
                    )
                )

    def _find_non_finite_mismatch(
        self, name: str, actual: Array, reference_gradient: ReferenceGradient
    ) -> Mismatch | None:
        """Judge where the other has NaN or inf, which is right only at a singularity."""
        expected = reference_gradient.gradients[name]
        finite = np.isfinite(expected)
        if finite.all():
            return None
        mismatch = find_mismatch(actual, expected, 0, np.where(finite, np.inf, 0), equal_nan=True)
        if (
            mismatch
            and self._verify_gradient(self.other.context, reference_gradient.function)
            is not GradientVerdict.RIGHT
        ):
            return mismatch
        if not finite.any() and not self.limits.equal_nan:
            raise CannotVerify(Unverified(AgainstReason.NO_FINITE_GRADIENT, name=name))
        self.context.record_skip(AgainstReason.NON_FINITE_GRADIENT_ELEMENTS, name=name)
        return None

    def _verify_gradient(self, context: Context, f: KernelFunction) -> GradientVerdict:
        weights = draw_default_grad_outputs(f, context.rng)
        try:
            function = find_verified_function(context, f, weights)
        except CannotVerify:
            return GradientVerdict.UNVERIFIABLE
        except CheckFailure:
            return GradientVerdict.WRONG
        verified_gradient = ReferenceGradient(
            function, weights, min_rtol=context.backend.float64_rtol
        )
        gradients = f.compute_gradients(weights)
        return (
            GradientVerdict.WRONG
            if any(verified_gradient.find_mismatch(name, gradients, f) for name in gradients)
            else GradientVerdict.RIGHT
        )


def _make_result_count_error(actual: Run, returned: Sequence[str]) -> CheckFailure:
    own = [name for name in actual.results if name not in actual.case.state]
    return CheckFailure(ResultCountMismatch(actual.kernel.route, tuple(own), tuple(returned)))


def _is_wider(actual: Run, expected: Run, names: Sequence[str]) -> bool:
    """Return whether the other side is a wider reference for a narrow kernel."""
    pairs = [(actual.results[n].dtype, expected.results[n].dtype) for n in names]
    floats = [
        (actual_dtype, expected_dtype)
        for actual_dtype, expected_dtype in pairs
        if is_inexact(actual_dtype) and is_inexact(expected_dtype)
    ]
    low_precision = [
        actual_dtype
        for actual_dtype, expected_dtype in floats
        if get_precision(actual_dtype).eps > EPS32 >= get_precision(expected_dtype).eps
    ]
    return bool(floats) and len(low_precision) == len(floats)


def _require_same_dtype(name: str, actual: Run, expected: Run) -> None:
    """Fail on two dtypes, but for integer widths, and for a reference that is wider on purpose.

    That is one beside a result in the dtype of an input, or any in NumPy, which upcasts freely.
    """
    actual_dtype, expected_dtype = actual.results[name].dtype, expected.results[name].dtype
    if actual_dtype == expected_dtype or (
        actual_dtype.kind in "iu" and expected_dtype.kind in "iu"
    ):
        return
    if is_inexact(actual_dtype) and upcast_dtype(actual_dtype) == upcast_dtype(expected_dtype):
        is_wider = get_precision(expected_dtype).eps < get_precision(actual_dtype).eps
        is_declared = (
            any(tensor.dtype == actual_dtype for tensor in actual.inputs)
            or actual_dtype.itemsize == 1
        )
        if is_wider and (expected.case.backend == "numpy" or is_declared):
            return
    raise CheckFailure(
        MetadataMismatch(
            actual.kernel.route, name, OTHER, "dtype", str(actual_dtype), str(expected_dtype)
        )
    )


def _compare_with_oracles(
    failure: Failure, name: str, actual: Run, expected: Run
) -> ImplementationMismatch:
    """Measure the error of both implementations against each more precise run."""
    outputs = {
        Implementation.OPERATOR: actual.results[name].data,
        Implementation.OTHER: expected.results[name].data,
    }
    oracles: dict[str | Implementation, Oracle | None] = {
        REFERENCE: get_reference_oracle(actual),
        Implementation.OPERATOR: next(iterate_upcast_oracles(actual), None),
        Implementation.OTHER: next(iterate_upcast_oracles(expected), None),
    }
    max_errors = {
        key: {
            side: compute_max_errors(y, oracle.arrays[name]).absolute for side, y in outputs.items()
        }
        for key, oracle in oracles.items()
        if oracle and name in oracle.arrays
        if all(y.shape == oracle.arrays[name].shape for y in outputs.values())
    }
    closer = [min(errors, key=errors.__getitem__) for errors in max_errors.values()]
    is_decided = len(set(closer[:1] if oracles[REFERENCE] else closer)) == 1
    return ImplementationMismatch(failure, max_errors, closer[0] if is_decided else None)
