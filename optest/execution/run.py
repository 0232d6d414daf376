"""Runs a kernel, and checks the invariants of every run."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from optest.arrays.dtypes import (
    FLOAT32,
    Array,
    Precision,
    cast_array,
    get_lowest_precision,
    get_precision,
    is_inexact,
)
from optest.arrays.equality import is_bitwise_equal
from optest.arrays.values import AnyArray, HostArrays, cast_values, to_numpy, unwrap_arrays
from optest.backends.common import override_setting
from optest.backends.protocol import Binding, Gradients, Kernel, Result, Results, Step
from optest.backends.warning_filter import (
    ALL_PACKAGES,
    NO_PACKAGE,
    ReportedWarnings,
    get_user_package,
)
from optest.case.tensor import Tensor
from optest.comparison import MismatchSummary, find_mismatch
from optest.declaration.signatures import diagnose_signature_mismatch
from optest.errors import (
    BackwardRaised,
    CheckFailure,
    NoKernel,
    Refusal,
    get_first_line,
    make_unknown_name_error,
)
from optest.execution.casts import call_with_cast_override
from optest.execution.failures.output import (
    BackwardException,
    MutatedGradOutput,
    MutatedInput,
    OutOfBoundsWrite,
    OutputReason,
)
from optest.execution.monitor import PlannedRun, get_monitor, watch_run
from optest.execution.records import BACKWARD, FORWARD, Record
from optest.isolation.job import retire_worker
from optest.outcomes import Skip

Inputs = Sequence[Tensor] | Mapping[str, AnyArray]  # all of them, or new values for some


class Run:
    """One forward run of a kernel, and any backward runs from it.

    `arrays` holds its results by name, and `input(name)` gives what it ran on.
    """

    binding: Binding
    _serial: int | None  # the count of forwards at its own, until a backward has used that up
    _forwards = 0  # of any kernel so far, by which a run tells whether its own was the last

    def __init__(
        self,
        record: Record,
        kernel: Kernel,
        inputs: Sequence[Tensor] | None = None,
        wrt: Sequence[str] = (),
        expected_grads: Mapping[str, Array] | None = None,
        poisons: bool = False,
    ) -> None:
        self.record, self.kernel, self.case, self.wrt = record, kernel, kernel.case, wrt
        self.inputs = kernel.case.inputs if inputs is None else inputs
        self.own_names: Mapping[str, str] | None = None
        # The values that have passed a comparison with a result. Shared copies have the same dict.
        self.passed_comparisons: dict[Hashable, AnyArray] = {}
        # Poisoning a device switches torch to deterministic algorithms, which has its own warnings.
        monitor = get_monitor()
        is_declared = monitor and monitor.is_declared(PlannedRun(kernel, self.inputs))
        self._reports_warnings = bool(is_declared) and (kernel.is_host or not poisons)
        with override_setting(self._set_poisoning, poisons, False):
            self.results = call_with_cast_override(
                kernel, FORWARD, lambda _: self._run_forward(expected_grads)
            )
        self.form = self.binding.form
        # The lowest precision that was declared or observed, beyond what the dtypes show.
        self.compute_precision: Precision | None = kernel.compute_precision
        if self.compute_precision:
            record.compute_precision = get_lowest_precision(
                record.compute_precision, self.compute_precision
            )
        for name in () if self.case.is_reference else self.binding.non_numeric_results:
            record.record_skip(Skip(OutputReason.NON_NUMERIC_RESULT, name=name))

    def _scope_warnings(self, is_reported: bool) -> ReportedWarnings:
        """Report only the user's package: tracing and compiling have warnings of their own."""
        return ReportedWarnings(get_user_package(self.case.function) if is_reported else NO_PACKAGE)

    def _perform_step(self, step: Step, is_reported: bool) -> Any:
        """Run `step`. In eager mode, every warning of `step.call` is the kernel's."""
        if is_reported and self.kernel.mode == "eager":
            step = Step(partial(ReportedWarnings(ALL_PACKAGES).call, step.call), step.read)
        return self.kernel.run_step(step)

    def _set_poisoning(self, is_on: bool) -> None:
        self.kernel.is_poisoning = is_on

    @property
    def arrays(self) -> dict[str, Array]:
        return {name: result.data for name, result in self.results.items()}

    @property
    def cast_precision(self) -> Precision | None:
        """The precision down to which a cast is a rounding error, and not part of the function.

        Every result's tolerance allows for rounding to it.
        """
        results = [y for name, y in self.results.items() if name not in self.case.held]
        inputs = _get_highest_precision(self.inputs)
        return inputs and get_lowest_precision(
            inputs, _get_highest_precision(results), self.compute_precision
        )

    def input(self, name: str) -> Array:
        """Return the values that the input `name` had before the run. They must not be changed."""
        return self.get_input_tensor(name).data

    def get_input_tensor(self, name: str) -> Tensor:
        for tensor in self.inputs:
            if tensor.name == name:
                return tensor
        raise make_unknown_name_error("input", name, [tensor.name for tensor in self.inputs])

    def share(self, record: Record, wrt: Sequence[str] = ()) -> Run:
        """Return a copy for another check, which has the same results and autograd graph."""
        shared = copy.copy(self)
        shared.record, shared.wrt, shared.results = record, wrt, dict(self.results)
        self._serial = None  # only one copy may take its backward for the first
        return shared

    def release_binding(self) -> None:
        """Free the copies of the inputs and the graph. Only the results and reruns remain."""
        del self.binding

    def again(self, inputs: Inputs | None = None, wrt: Sequence[str] = ()) -> Run:
        """Run the same kernel anew, with other values for the inputs that are named."""
        if isinstance(inputs, Mapping):
            for name in inputs.keys() - {tensor.name for tensor in self.inputs}:
                self.get_input_tensor(name)
            inputs = [t.with_data(inputs[t.name]) if t.name in inputs else t for t in self.inputs]
        return self.rerun_on_kernel(self.kernel, self.inputs if inputs is None else inputs, wrt)

    def rerun_with_values(self, values: Mapping[str, AnyArray], wrt: Sequence[str] = ()) -> Run:
        """Run again on `values`, each in its input's dtype. Other names are passed over."""
        own = (t for t in self.inputs if t.name in values)
        return self.again({t.name: cast_values(values[t.name], t.dtype) for t in own}, wrt)

    def rerun_on_kernel(
        self, kernel: Kernel, inputs: Sequence[Tensor] | None, wrt: Sequence[str] = ()
    ) -> Run:
        """Run another kernel of the same function, and name its results as this run's are."""
        return self._copy_names(Run(self.record, kernel, inputs, wrt))

    def rerun_on_poisoned_memory(self) -> Run:
        """Run the forward again, with NaN in the fresh memory that it allocates."""
        return self._copy_names(Run(self.record, self.kernel, self.inputs, poisons=True))

    def _copy_names(self, run: Run) -> Run:
        if self.own_names is not None:
            run.rename(self.own_names)
        return run

    def rename(self, own_names: Mapping[str, str]) -> None:
        """Expose results under another function's names for them, which `own_names` maps."""
        self.own_names = own_names
        self.results = {n: self.results[own] for n, own in own_names.items() if own in self.results}

    def compute_values(
        self, inputs: Sequence[Tensor], names: Sequence[str], kernel: Kernel | None = None
    ) -> dict[str, Array]:
        """Compute just the results `names` for other inputs, without the bookkeeping of a run."""
        kernel = kernel or self.kernel
        values = call_with_cast_override(
            kernel, FORWARD, lambda _: self._compute_all_values(kernel, inputs)
        )
        own = {name: (self.own_names or {}).get(name, name) for name in names}
        if not values.keys() >= set(own.values()):
            raise Refusal("which results there are depends on the values of the inputs")
        return {name: values[own[name]] for name in names}

    def _compute_all_values(self, kernel: Kernel, inputs: Sequence[Tensor]) -> dict[str, Array]:
        Run._forwards += 1
        try:
            with (
                watch_run(PlannedRun(kernel, inputs)),
                self._scope_warnings(False),
                kernel.activate(),
            ):
                if kernel.case.reseeds:
                    kernel.reseed()
                return kernel.compute_values(inputs)
        except Refusal as refusal:
            self.record.count_refusal(str(refusal))
            raise

    def backward(
        self, output_grads: Mapping[str, Array], watch: bool = False, layout: str = ""
    ) -> Gradients:
        """Run the backward, on output gradients that are contiguous or in a `layout`.

        With `watch`, it must leave those and its inputs alone, and gets poisoned fresh memory.
        """
        call = partial(self._run_backward, output_grads, watch, layout)
        return call_with_cast_override(self.kernel, BACKWARD, call)

    def _run_backward(
        self, output_grads: Mapping[str, Array], watch: bool, layout: str, needs_forward: bool
    ) -> Gradients:
        # A plain backward might misread the tensors that an overridden forward has saved.
        needs_forward |= self._has_overridden_casts and not self.kernel.is_overriding_casts
        if needs_forward or (self.case.forward_per_backward and self._serial != Run._forwards):
            self._run_forward()
        self._serial = None
        if self.own_names:
            values = unwrap_arrays(output_grads)
            output_grads = HostArrays({self.own_names[name]: x for name, x in values.items()})
        watching = watch_run(PlannedRun(self.kernel, self.inputs, self.wrt, True, layout))
        self.binding.output_grad_layout = layout
        poisoning = override_setting(self._set_poisoning, watch and self.kernel.is_host, False)
        is_reported = self._reports_warnings and not layout
        try:
            with watching, self._scope_warnings(is_reported), self.kernel.activate(), poisoning:
                if self.kernel.backward_includes_forward:
                    self._reseed()
                step = self.binding.backward(output_grads, watch)
                gradients: Gradients = self._perform_step(step, is_reported)
        except Refusal as refusal:
            cause = refusal.__cause__ or refusal
            failure = BackwardException(
                self.kernel.route, type(cause).__name__, get_first_line(cause)
            )
            raise BackwardRaised(failure) from cause
        except NoKernel as error:
            if self.kernel.may_lack_backward or not self.kernel.is_host:
                raise
            raise BackwardRaised(BackwardException(self.kernel.route, "", str(error))) from error
        if watch:
            self.require_inputs_unchanged(is_backward=True)
            self._require_grad_outputs_unchanged(output_grads)
        return gradients

    def _run_forward(self, expected_grads: Mapping[str, Array] | None = None) -> Results:
        Run._forwards += 1
        self._serial, self._has_overridden_casts = Run._forwards, self.kernel.is_overriding_casts
        watching = watch_run(PlannedRun(self.kernel, self.inputs, self.wrt))
        try:
            with watching, self._scope_warnings(self._reports_warnings), self.kernel.activate():
                self._reseed()
                self.binding = self.kernel.bind(self.inputs, self.wrt)
                if expected_grads:
                    self.binding.expect_backward(expected_grads)
                results: Results = self._perform_step(
                    self.binding.forward(), self._reports_warnings
                )
        except Refusal as refusal:
            self.record.count_refusal(str(refusal))
            if isinstance(refusal.__cause__, TypeError):
                refusal.__cause__ = diagnose_signature_mismatch(self.case) or refusal.__cause__
            raise
        return results

    def _reseed(self) -> None:
        if self.case.reseeds:
            self.kernel.reseed()

    def is_state_unchanged(self, name: str) -> bool:
        """Return whether `name` is an input that may be updated in place, and was not."""
        is_state = name in self.case.state and name in self.results
        return is_state and is_bitwise_equal(
            self.results[name].values, self.get_input_tensor(name).values
        )

    def find_duplicate(self, name: str, among: Sequence[str]) -> str | None:
        """Find a result that equals `name`, as when an input is both updated and returned."""
        values = self.results[name].values
        others = (each for each in among if each != name and each in self.results)
        return next(
            (each for each in others if is_bitwise_equal(self.results[each].values, values)), None
        )

    def require_inputs_unchanged(self, is_backward: bool = False) -> None:
        """Fail if the run has changed an input that is not `inplace`, or written outside any."""
        route = self.kernel.route
        for name, side in self.binding.find_overruns().items():
            retire_worker()
            raise CheckFailure(OutOfBoundsWrite(route, name, side, is_backward))
        current = self.binding.get_input_values()
        for tensor in self.inputs:
            if tensor.name in current and tensor.name not in self.case.inplace:
                if mutation := _find_mutation(current[tensor.name], tensor.values):
                    raise CheckFailure(MutatedInput(route, tensor.name, is_backward, *mutation))

    def _require_grad_outputs_unchanged(self, grad_outputs: Mapping[str, Array]) -> None:
        current = {} if self.case.consumes_output_grad else self.binding.get_grad_outputs()
        for name, after in current.items():
            before = cast_array(grad_outputs[name], after.dtype)  # a framework may have cast it
            if mutation := _find_mutation(after, before):
                raise CheckFailure(MutatedGradOutput(self.kernel.route, name, *mutation))


def _get_highest_precision(arrays: Iterable[Tensor | Result]) -> Precision | None:
    """Return that of the most precise float. float8 is storage, and is computed on in float32."""
    dtypes = [x.dtype if x.dtype.itemsize > 1 else FLOAT32 for x in arrays if is_inexact(x.dtype)]
    return min(map(get_precision, dtypes), key=lambda precision: precision.eps, default=None)


def _find_mutation(
    after: AnyArray, before: AnyArray
) -> tuple[MismatchSummary | None, tuple[int, ...], str] | None:
    """Return the mismatch, and the shape and dtype of `after`. Return None if no bit differs."""
    if is_bitwise_equal(after, before):
        return None
    after, before = to_numpy(after), to_numpy(before)
    is_same_type = (after.shape, after.dtype) == (before.shape, before.dtype)
    mismatch = find_mismatch(after, before, 0, 0, equal_nan=True) if is_same_type else None
    return mismatch.summarize() if mismatch else None, after.shape, str(after.dtype)
