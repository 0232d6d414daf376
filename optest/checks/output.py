"""`check_output`: values, shape, dtype and LoD against what the test declares."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from optest.arrays.dtypes import EPS32, Array
from optest.arrays.values import AnyArray
from optest.backends.protocol import Kernel, Result
from optest.case.case import Case
from optest.case.tensor import Output, is_shape_compatible
from optest.checks.buffers import check_buffers
from optest.checks.result_dtypes import check_result_dtypes
from optest.comparison import Tolerances
from optest.errors import CannotVerify, CheckFailure, DeclarationError
from optest.execution.comparer import Comparer
from optest.execution.context import Context
from optest.execution.failures.output import (
    DECLARED,
    EXPECTED,
    InferenceMismatch,
    MetadataMismatch,
    MissingOutput,
    OutputReason,
    ShapeMismatch,
)
from optest.execution.oracles import (
    Oracle,
    find_random_outputs,
    find_sensitivity_oracle,
    get_reference_oracle,
    make_self_oracle,
)
from optest.execution.parameters import label_perturbed_failures, perturb_constant_parameters
from optest.execution.run import Run
from optest.outcomes import Unverified


def check_output(context: Context, limits: Tolerances) -> None:
    """Compare each route's results with the reference's, or else with the declared values."""
    OutputCheck(context, limits)()
    if perturbed := perturb_constant_parameters(context, context.case.reference):
        with label_perturbed_failures():
            OutputCheck(perturbed, limits)()


def get_declared_values(case: Case) -> dict[str, Array]:
    outputs = [o for o in case.outputs if not case.fetch or o.name in case.fetch]
    return {output.name: output.expected for output in outputs if output.expected is not None}


class OutputCheck:
    def __init__(self, context: Context, limits: Tolerances) -> None:
        self.context, self.case, self.tolerances = context, context.case, limits
        self.declared = {output.name: output for output in self.case.outputs}
        self.expected: Mapping[str, AnyArray] = get_declared_values(self.case)
        self.reference: Oracle | None = None
        self.expected_names: set[str] = set()

    def __call__(self) -> None:
        if not self.case.reference and not self.expected:
            raise DeclarationError(
                "nothing to compare: give arrays in outputs, or a reference function"
            )
        if self.case.reference and self.expected:
            self.context.record_skip(OutputReason.DECLARED_VALUES_UNUSED)
        compared = set().union(*self.context.on_each_route(self._check_route))
        if missing := self.expected_names - compared:
            raise CannotVerify(Unverified(OutputReason.OUTPUT_NEVER_PRODUCED, name=min(missing)))

    def _check_route(self, kernel: Kernel) -> set[str]:
        run = self.context.run(kernel)
        run.require_inputs_unchanged()
        fetched = self.context.list_checked_outputs(run)
        reference = self.reference = self.reference or get_reference_oracle(run)
        if reference:
            self.expected = reference.values
        comparer = self.make_comparer(run)
        check_buffers(run, comparer)
        if not any(name in self.expected and name not in self.case.held for name in fetched):
            raise DeclarationError(f"nothing to compare: reference gives no value for {fetched}")
        return {name for name in fetched if self._check_output(run, name, comparer)}

    def make_comparer(self, run: Run) -> Comparer:
        """Compare with the reference, or with declared values that may be rounded too."""
        if self.reference:
            sides = self.reference.get_tolerance_multiplier(run)
            return Comparer(self.context, run.inputs, self.reference, self.tolerances, sides)
        sides = 2 if make_self_oracle(run).eps > EPS32 else 1
        return Comparer(
            self.context, run.inputs, partial(find_sensitivity_oracle, run), self.tolerances, sides
        )

    def _check_output(self, run: Run, name: str, comparer: Comparer) -> bool:
        if name in self.expected:
            self.expected_names.add(name)
        elif not self._needs_no_value(run, name):
            self.context.record_skip(OutputReason.NO_EXPECTED_VALUE, name=name)
        if name not in run.results:
            if name in self.expected and run.kernel.writes_every_output:
                raise CheckFailure(MissingOutput(run.kernel.route, name, EXPECTED))
            self.context.record_skip(
                OutputReason.OUTPUT_NOT_RETURNED, name=name, route=run.kernel.route
            )
            return False
        result = run.results[name]
        declared = self.declared.get(name) or Output(name, name)
        require_form(self.context, run.kernel, result, declared)
        check_result_dtypes(run, [name])
        if name in self.expected:
            self.compare(comparer, run, name, result.values, self.expected[name])
        return True

    def _needs_no_value(self, run: Run, name: str) -> bool:
        """Return whether `name` is a module's unchanged buffer, or duplicates an output."""
        if name not in self.case.state or name not in run.results:
            return False
        is_constant = name in self.case.held and run.is_state_unchanged(name)
        return is_constant or bool(run.find_duplicate(name, list(self.expected)))

    def compare(
        self, comparer: Comparer, run: Run, name: str, actual: AnyArray, expected: AnyArray
    ) -> None:
        try:
            comparer.require(run.kernel, name, actual, expected)
        except CheckFailure:
            if not self.reference or name not in find_random_outputs(run):
                raise
            from optest.checks.distribution import matches_in_distribution

            if not matches_in_distribution(self.context, run, self.reference, name):
                raise


def require_form(context: Context, kernel: Kernel, result: Result, declared: Output) -> None:
    """Check an output's shape, dtype, format and LoD."""
    route, name, shape, dtype = kernel.route, declared.name, result.shape, result.dtype
    make_failure = partial(MetadataMismatch, route, name, DECLARED)
    if declared.shape is not None and shape != declared.shape:
        raise CheckFailure(ShapeMismatch(route, name, DECLARED, shape, declared.shape))
    if declared.dtype is not None and dtype != declared.dtype:
        raise CheckFailure(make_failure("dtype", str(dtype), str(declared.dtype)))
    if declared.format and result.format != declared.format:
        raise CheckFailure(make_failure("format", result.format, declared.format))
    if declared.lod and result.lod is None:
        context.record_skip(OutputReason.NO_LOD_IN_MODE, name=name, route=route)
    elif declared.lod and result.lod != declared.lod:
        raise CheckFailure(make_failure("lod", result.lod, declared.lod))
    if (inferred := result.inferred) and context.case.check_inferred:
        if not is_shape_compatible(inferred.shape, shape) or inferred.dtype != dtype:
            raise CheckFailure(
                InferenceMismatch(
                    route, name, inferred.shape, str(inferred.dtype), shape, str(dtype)
                )
            )
