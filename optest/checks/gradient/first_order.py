"""Checks the backward of each route, in the order that docs/gradients.md describes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from optest.arrays.dtypes import EPS64, is_inexact
from optest.arrays.elementwise import count_finite
from optest.arrays.equality import is_bitwise_equal
from optest.arrays.values import HostArrays, unwrap_arrays
from optest.backends.layouts import NOT_CONTIGUOUS
from optest.backends.protocol import Kernel
from optest.checks.gradient.function import Arrays, KernelFunction, parse_structure
from optest.checks.gradient.given import check_user_gradients, parse_user_grad_outputs
from optest.checks.gradient.linearity import check_additivity, check_linearity
from optest.checks.gradient.options import GradientOptions
from optest.checks.gradient.oracle import find_verified_function
from optest.checks.gradient.reference_gradient import ReferenceGradient
from optest.checks.gradient.single_input import iterate_single_input_gradients
from optest.comparison import Tolerances
from optest.differentiation import (
    differs_near_zeros,
    draw_default_grad_outputs,
    scale_into_range,
)
from optest.errors import CannotVerify, CheckFailure, Unavailable
from optest.execution.context import Context
from optest.execution.extra_tolerances import compute_equivalent_rtol, drop_tolerated
from optest.execution.failures.edge import SingleGradOutputFailure
from optest.execution.failures.gradient import (
    GradientMismatch,
    GradientReason,
    MissingGradient,
    NonFloatOutput,
    NonZeroGradientOfEmptyOutput,
    RouteOutputSizeMismatch,
)
from optest.execution.monitor import require_isolation
from optest.execution.oracles import find_random_outputs
from optest.execution.records import BACKWARD
from optest.execution.run import Run
from optest.execution.selection import select_gradient_inputs, select_gradient_outputs
from optest.outcomes import Unverified

MAX_SINGLE_OUTPUT_COUNT = 8


class GradientCheck:
    """One attempt at the check. `current_functions` is set to the function of the current route."""

    def __init__(
        self,
        context: Context,
        options: GradientOptions,
        current_functions: list[KernelFunction],
        output_names: Sequence[str] = (),
    ) -> None:
        self.context, self.options = context, options
        self.current_functions, self.output_names = current_functions, output_names
        self.wrt = select_gradient_inputs(context, options.inputs_to_check, options.no_grad_set)
        self.structure = parse_structure(options.structure or {}, context.case.inputs)
        self.first_function: KernelFunction | None = None
        self.grad_outputs: Arrays = {}  # drawn on the first route
        self.references: list[ReferenceGradient] = []
        self.linear_places: set[str] = set()  # on which linearity has been checked

    def check_routes(self) -> None:
        self.context.on_each_route(
            self._check_route, forbid_fallback=self.options.forbid_fallback, phase=BACKWARD
        )

    def _check_route(self, kernel: Kernel) -> None:
        context, options = self.context, self.options
        tracked = [*self.wrt, *options.also_required]
        function = self._build_function(
            Run(context.record, kernel, None, tracked, self.grad_outputs)
        )
        self.current_functions[:] = [function]
        if options.user_defined_grads is not None:
            self.grad_outputs = parse_user_grad_outputs(function, options.user_defined_grad_outputs)
            return check_user_gradients(context, function, self.grad_outputs, options)
        if not function.inputs.size or not function.outputs.size:
            return self._check_empty(function)
        self._validate_outputs(function)
        self._require_isolation(function)
        gradients = self._compute_first_gradients(function)
        if kernel.place not in self.linear_places:
            self._check_linearity(function, gradients)
        reference = self._compare_with_reference(function, gradients)
        if len(self.wrt) > 1 and kernel.mode == self._select_single_input_mode(kernel.place):
            self._check_single_inputs(reference, function, gradients)
        if kernel.place not in self.linear_places and not options.is_edge_case:
            self._check_single_outputs(reference, function)
        self.linear_places.add(kernel.place)
        return None

    def _build_function(self, run: Run) -> KernelFunction:
        run.require_inputs_unchanged()
        if not self.output_names and run.binding.has_undeclared_parameters():
            self.context.record_skip(GradientReason.UNDECLARED_PARAMETERS)
        self.output_names = self.output_names or select_gradient_outputs(
            self.context, run, self.options.output_names
        )
        if absent := [name for name in self.output_names if name not in run.results]:
            raise Unavailable(f"it does not return {absent[0]!r}")
        for name in self.output_names:
            if not is_inexact(run.results[name].dtype):
                raise CheckFailure(NonFloatOutput(run.kernel.route, name))
        return KernelFunction(run, self.wrt, self.output_names, self.structure)

    def _check_empty(self, function: KernelFunction) -> None:
        """Check the shapes, dtypes and zeros of the gradients of an empty input or output."""
        ones = function.outputs.unpack(np.ones(function.outputs.size))
        gradients = function.compute_gradients(ones, watch=True)
        for name, gradient in gradients.items():
            if gradient.any():
                value = gradient[gradient != 0].item(0)
                raise CheckFailure(NonZeroGradientOfEmptyOutput(function.kernel.route, name, value))

    def _validate_outputs(self, function: KernelFunction) -> None:
        route, first = function.kernel.route, self.first_function
        finite_count = sum(map(count_finite, function.output_values.values()))
        if not finite_count:
            raise CannotVerify(Unverified(GradientReason.NO_FINITE_OUTPUT, route=route))
        if finite_count < function.outputs.size:
            self.context.record_skip(GradientReason.NON_FINITE_OUTPUTS)
        if first and function.outputs.size != first.outputs.size:
            raise CheckFailure(RouteOutputSizeMismatch(route, first.kernel.route))

    def _get_grad_output_layout(self, kernel: Kernel) -> str:
        return (
            NOT_CONTIGUOUS if kernel.lays_out_output_grads and not self.options.is_edge_case else ""
        )

    def _require_isolation(self, function: KernelFunction) -> None:
        """Move to a worker before the backward, and before finite differences would run twice."""
        run = function.run
        has_layout = bool(self._get_grad_output_layout(run.kernel))
        has_single_inputs = self.options.each_alone and len(self.wrt) > 1
        if has_single_inputs or (has_layout and not self.context.backend.is_built_in(run.case)):
            require_isolation(run.case, run.wrt, function.output_names)

    def _compute_first_gradients(self, function: KernelFunction) -> Arrays:
        """Run the first backward of a route, and on the first route draw `grad_outputs`."""
        if self.first_function:
            return function.compute_gradients(self.grad_outputs, watch=True)
        self.first_function = function
        self.grad_outputs = draw_default_grad_outputs(function, self.context.rng)
        gradients = function.compute_gradients(self.grad_outputs, watch=True)
        scaled = scale_into_range(function, self.grad_outputs, gradients)
        if scaled is not self.grad_outputs:
            scaled_gradients = function.compute_gradients(scaled)
            if all(np.isfinite(gradient).all() for gradient in scaled_gradients.values()):
                self.grad_outputs, gradients = scaled, scaled_gradients
        return gradients

    def _check_linearity(self, function: KernelFunction, gradients: Arrays) -> None:
        layout, grad_outputs = self._get_grad_output_layout(function.kernel), self.grad_outputs
        check_linearity(function, grad_outputs, gradients, layout, not self.options.is_edge_case)
        if (user_values := self.options.user_defined_grad_outputs) is not None:
            user_grad_outputs = parse_user_grad_outputs(function, user_values)
            check_additivity(function, grad_outputs, gradients, user_grad_outputs)

    def _compare_with_reference(
        self, function: KernelFunction, gradients: Arrays
    ) -> ReferenceGradient:
        """Require `gradients` to match a verified reference gradient, and return that."""
        reference = self._get_reference(function, gradients)
        try:
            self._require_match(reference, function, gradients)
        except CheckFailure:
            if not self._is_other_function(function, reference.function):
                raise
            return self._build_reference(function, gradients, uses_oracles=False)
        return reference

    def _is_other_function(self, function: KernelFunction, verified: KernelFunction) -> bool:
        """Return whether the operator is another function in the dtype or place of `verified`."""
        if verified.run is function.run:
            return False
        is_upcast = verified.is_upcast_of(function.run.case) and not verified.run.case.is_reference
        return bool(find_random_outputs(function.run)) or (
            is_upcast and differs_near_zeros(function, verified, self.context.rng)
        )

    def _get_reference(self, function: KernelFunction, gradients: Arrays) -> ReferenceGradient:
        """Verify a gradient by finite differences, once for all routes with equal outputs."""
        for reference in self.references:
            if function.matches_outputs(reference.function.output_values):
                return reference
        if self.references:
            route = function.kernel.route
            self.context.record_skip(GradientReason.ROUTE_OUTPUTS_DIFFER, route=route)
        return self._build_reference(function, gradients, uses_oracles=True)

    def _build_reference(
        self, function: KernelFunction, gradients: Arrays, uses_oracles: bool
    ) -> ReferenceGradient:
        options = self.options
        verify = partial(
            find_verified_function,
            self.context,
            function,
            self.grad_outputs,
            delta=options.numeric_grad_delta,
            uses_oracles=uses_oracles,
            is_edge_case=options.is_edge_case,
        )
        try:
            verified = verify(options.max_relative_error)
        except CheckFailure:
            if not (rtol := compute_equivalent_rtol(self.context.case, gradients.values())):
                raise
            verified = verify(rtol)
        min_rtol = options.min_rtol if function.eps > EPS64 else 0.0
        reference = ReferenceGradient(
            verified,
            self.grad_outputs,
            gradients if verified.run is function.run else None,
            Tolerances(rtol=options.max_relative_error),
            max(self.context.backend.float64_rtol, min_rtol),
            options.has_large_terms,
            options.is_edge_case,
        )
        self.references.append(reference)
        return reference

    def _require_match(
        self,
        reference: ReferenceGradient,
        function: KernelFunction,
        gradients: Arrays,
        is_alone: bool = False,
    ) -> None:
        if gradients is reference.gradients:
            return
        route, source = function.kernel.route, reference.function.kernel
        for name in function.wrt:
            mismatch = reference.find_mismatch(name, gradients, function)
            if mismatch := drop_tolerated(self.context.case, mismatch):
                if name in function.missing_gradients:
                    raise CheckFailure(MissingGradient(route, name, is_alone))
                source_route = None if source.case.is_reference else source.route
                raise CheckFailure(
                    GradientMismatch(
                        route, name, mismatch.summarize(), source_route, source.case.dtype, is_alone
                    )
                )

    def _check_single_outputs(self, joint: ReferenceGradient, function: KernelFunction) -> None:
        """Compare for each output alone, whose term may be below the rounding of the others'."""
        parts = [part for part in function.outputs.parts if part.size]
        if len(parts) < 2 or joint.function.run is function.run:
            return
        zeros = {part.name: np.zeros(part.shape, part.dtype) for part in function.outputs.parts}
        for name in (part.name for part in parts[:MAX_SINGLE_OUTPUT_COUNT]):
            single = KernelFunction(function.run, self.wrt, [name], self.structure)
            drawn = draw_default_grad_outputs(single, self.context.rng)
            grad_outputs = HostArrays({**zeros, **unwrap_arrays(drawn)})
            gradients = function.compute_gradients(grad_outputs)
            try:
                self._require_match(joint.with_grad_outputs(grad_outputs), function, gradients)
            except CheckFailure as error:
                raise CheckFailure(SingleGradOutputFailure(name, error.failure)) from None

    def _select_single_input_mode(self, place: str) -> str:
        """Return the first mode in which one tensor of a list can require a gradient alone."""
        modes = self.context.get_modes(place)
        return next(filter(self.context.backend.tracks_each_input, modes), modes[0])

    def _check_single_inputs(
        self,
        reference: ReferenceGradient,
        function: KernelFunction,
        joint_gradients: Arrays,
    ) -> None:
        if not self.options.each_alone:
            return self.context.record_skip(GradientReason.EACH_ALONE_DISABLED)
        joint = unwrap_arrays(joint_gradients)
        for single, gradients in iterate_single_input_gradients(
            self.context, function, self.grad_outputs
        ):
            values = unwrap_arrays(gradients)
            if not all(is_bitwise_equal(x, joint[name]) for name, x in values.items()):
                self._require_match(reference, single, HostArrays({**joint, **values}), True)
        return None
