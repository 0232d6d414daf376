"""Finds the best source of a route's gradient, and verifies it by finite differences."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from optest import backends
from optest.arrays.dtypes import EPS32, EPS64, Array, cast_array
from optest.arrays.equality import is_bitwise_equal
from optest.checks.gradient.function import Arrays, KernelFunction, ReferenceFunction
from optest.checks.gradient.verification import Candidate, record_verification, verify_candidates
from optest.comparison import Tolerances
from optest.differentiation import VerificationOptions, has_generic_inputs, is_derivative
from optest.errors import CannotVerify, CheckFailure, Unavailable
from optest.execution.comparer import Comparer
from optest.execution.context import Context
from optest.execution.failures.gradient import GradientReason, NumericSource
from optest.execution.failures.output import OutputReason
from optest.execution.oracles import Oracle, find_random_outputs, iterate_oracles
from optest.outcomes import Skip, Unverified, format_message

# An affine map that changes every parameter value except 0.5, including 0 and 1.
PARAMETER_SCALE, PARAMETER_SHIFT = 0.75, 0.125


def find_verified_function(
    context: Context,
    function: KernelFunction,
    grad_outputs: Arrays,
    max_relative_error: float | None = None,
    delta: float | None = None,
    uses_oracles: bool = True,
    is_edge_case: bool = False,
) -> KernelFunction:
    """Return a function whose gradient is verified, to compare that of `function` with."""
    options = VerificationOptions(grad_outputs, max_relative_error, delta, is_edge_case)
    run = function.run
    oracles = iterate_oracles(run, run.wrt) if uses_oracles and function.eps > EPS64 else iter(())
    reference = next(oracles, None) if context.case.reference else None
    if reference and not _is_equivalent(context, function, reference):
        reference = None
    candidates = _iterate_candidates(context, function, reference, oracles, options)
    if reference and not delta:
        if autograd := _find_reference_autograd(context, function, reference, grad_outputs):
            # At ones or zeros a wrong formula may give the correct result, so nearby points are
            # tested too. An edge case is only about its exact values.
            if not is_edge_case and not has_generic_inputs(function):
                with suppress(CannotVerify):
                    verify_candidates(context, candidates, options)
            context.record.details["numeric"] = format_message(NumericSource(is_autograd=True))
            return autograd
    candidate, verification = verify_candidates(context, candidates, options)
    record_verification(context, candidate.source, verification)
    return candidate.function


def _iterate_candidates(
    context: Context,
    function: KernelFunction,
    reference: Oracle | None,
    upcast_oracles: Iterable[Oracle],
    options: VerificationOptions,
) -> Iterator[Candidate]:
    """Yield forwards to take finite differences of, best first, each paired with a backward."""
    if reference and not context.backend.checks_dtypes:  # an upcast run might misread memory
        yield Candidate(NumericSource(), ReferenceFunction(function, reference))
    best = function
    for oracle in upcast_oracles:
        upcast = function.with_run(oracle.run)
        if upcast.eps < best.eps and _is_usable(context, function, upcast, options):
            upcast.eps = oracle.eps
            if upcast.eps <= EPS64:
                yield Candidate(NumericSource(oracle.name), upcast)
            if upcast.eps < best.eps:  # verification may have found that it computes in float32
                best = upcast
    if reference and (context.backend.checks_dtypes or best is not function):
        yield Candidate(NumericSource(), ReferenceFunction(best, reference))
    if best.eps > EPS64 or best is function:
        yield Candidate(NumericSource(best.kernel.case.dtype), best)


def _find_reference_autograd(
    context: Context, function: KernelFunction, reference: Oracle, grad_outputs: Arrays
) -> KernelFunction | None:
    """Return the reference with its own backward, if that differentiates the same function."""
    has_autograd = backends.load(reference.run.case.backend).has_autodiff and reference.run.wrt
    if not has_autograd or not _agrees_within_rounding(context, function, reference):
        return None
    autograd = function.with_run(reference.run)
    autograd.eps = reference.eps
    try:
        gradients = autograd.get_cached_gradients(grad_outputs)
    except (CheckFailure, Unavailable) as error:
        skip = Skip(GradientReason.NO_REFERENCE_BACKWARD, error=error)
        context.record.count_refusal(format_message(skip))
        return None
    if autograd.missing_gradients:
        return None
    if is_derivative(autograd, grad_outputs, gradients, context.rng):
        return autograd
    if function.eps > EPS32 and not reference.computes_in_float64():
        autograd.eps = EPS32
        return autograd if is_derivative(autograd, grad_outputs, gradients, context.rng) else None
    return None


def _agrees_within_rounding(context: Context, function: KernelFunction, reference: Oracle) -> bool:
    """Return False if the kernel approximates the reference, and so has another gradient."""
    comparer = Comparer(context, function.run.inputs, reference, Tolerances(equal_nan=True))
    pairs = [(name, y, reference.values[name]) for name, y in function.output_values.items()]
    return all(y.shape == expected.shape for _, y, expected in pairs) and not any(
        comparer.find_mismatch(*pair) for pair in pairs
    )


def _is_usable(
    context: Context, function: KernelFunction, upcast: KernelFunction, options: VerificationOptions
) -> bool:
    """Return whether `upcast` has the outputs of `function`, and a backward."""
    if not function.matches_outputs(upcast.output_values):
        # The outputs of an edge case have passed, so rounding explains even this difference.
        if options.is_edge_case and not find_random_outputs(function.run):
            name, route = function.output_names[0], function.kernel.route
            raise CannotVerify(Unverified(OutputReason.ILL_CONDITIONED, name=name, route=route))
        return False
    try:
        upcast.get_cached_gradients(options.grad_outputs)
    except (Unavailable, CheckFailure) as error:  # the user declared nothing about this dtype
        dtype = upcast.kernel.case.dtype
        context.record_skip(GradientReason.NO_UPCAST_BACKWARD, dtype=dtype, error=error)
        return False
    return True


def _is_equivalent(context: Context, function: KernelFunction, reference: Oracle) -> bool:
    """Return whether `reference` computes all outputs from the same inputs, more precisely."""
    shapes = {name: array.shape for name, array in reference.values.items()}
    has_all_outputs = all(shapes.get(part.name) == part.shape for part in function.outputs.parts)
    return (
        reference.eps < function.eps
        and has_all_outputs
        and (
            function.matches_outputs(reference.values)
            or _agrees_within_rounding(context, function, reference)
        )
        and not _ignores_parameter(function, reference)
    )


def _ignores_parameter(function: KernelFunction, reference: Oracle) -> bool:
    """Return whether `reference` has its own copy of one of the module's parameters."""

    def is_unchanged(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> bool:
        return all(is_bitwise_equal(actual[name], expected[name]) for name in function.output_names)

    run = function.run
    visible = run.case.reference.sees if run.case.reference else ()
    for name in run.case.held.intersection(function.wrt).difference(visible):
        primal = function.primals[name]
        values = np.asarray(PARAMETER_SCALE * primal + PARAMETER_SHIFT)
        perturbed = {name: cast_array(values, primal.dtype)}
        if is_unchanged(reference.evaluate(perturbed), reference.arrays):
            if not is_unchanged(run.again(perturbed).arrays, run.arrays):
                return True
    return False
