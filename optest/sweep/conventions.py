"""Behaviour that some operators leave unspecified, which a line cannot declare.

Each convention is detected only after a check has failed, and from the operator's own runs. The
check is then repeated on a case that does not depend on the unspecified behaviour.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from optest.arrays.dtypes import Array, cast_array, is_inexact
from optest.arrays.equality import is_bitwise_equal
from optest.backends.naming import flatten_results
from optest.case.case import Case
from optest.case.tensor import Tensor, is_square
from optest.checks.gradient.function import STRUCTURES
from optest.errors import BackwardRaised, CheckFailure, Refusal, Unavailable
from optest.execution.context import Context
from optest.execution.failures.gradient import WrongJacobianEntry
from optest.execution.failures.sweep import ConventionReason, SweepReason
from optest.execution.records import Record
from optest.execution.run import Run
from optest.execution.selection import list_float_inputs
from optest.generators.variant import DECLARED
from optest.isolation.crash import Crash
from optest.outcomes import Failure, Skip
from optest.reporting.signatures import build_signatures, get_tensor_name
from optest.sweep import factors
from optest.sweep.forms import make_positive_definite

STRICT_TRIANGLES = {"lower": partial(np.tril, k=-1), "upper": partial(np.triu, k=1)}


class Variation(NamedTuple):
    case: Case
    skip: Skip  # what is then not checked
    structure: dict[str, str] = {}


Convention = Callable[[Run, Failure], Variation | None]


def check_with_conventions(
    conventions: Sequence[Convention], context: Context, check: Callable[[Context, Any], Any]
) -> None:
    """Run `check(context, structure)`, and after a failure repeat it with each convention."""
    structure: dict[str, str] = {}
    remaining = iter(conventions)
    while True:
        try:
            check(context, structure)
            return
        except CheckFailure as error:
            detected = map(partial(_detect_convention, context.case, error.failure), remaining)
            # No convention explains a crash, and a repeat that does not crash must not hide it.
            if error.failure.find(Crash) or not (variation := next(filter(None, detected), None)):
                raise
        context.record.coverage.clear()
        context.record.places = context.get_places()
        context.record_skip(SweepReason.CONVENTION, cause=variation.skip)
        context, structure = context.derive(variation.case), structure | variation.structure


def _detect_convention(case: Case, failure: Failure, convention: Convention) -> Variation | None:
    scratch = Context(case, Record("", ""))
    try:
        run = scratch.run(scratch.build_kernel("cpu", "eager"))
        return convention(run, failure) if run.results else None
    except (Refusal, Unavailable):
        return None


def detect_factor_signs(run: Run, failure: Failure) -> Variation | None:
    """Detect a factorisation, whose vectors may have either sign if the product is unchanged."""
    case, arrays = run.case, list(run.arrays.values())
    if not case.callee or case.state or len(arrays) < 2 or not run.inputs:
        return None
    if not (layout := factors.detect_layout(run.inputs[0].data, arrays)):
        return None
    function = case.callee.function

    def call_without_signs(*args: Any, **keywords: Any) -> list[Any]:
        return factors.compute_sign_invariants(flatten_results(function(*args, **keywords)), layout)

    callee = case.callee._replace(function=call_without_signs)
    return Variation(case.replace(callee=callee), Skip(ConventionReason.FACTOR_SIGNS))


def detect_unwritten_results(run: Run, failure: Failure) -> Variation | None:
    """Detect results after the first that the CPU never writes."""
    first, *others = run.arrays.items()
    unwritten = [n for n, y in others if y.size and is_inexact(y.dtype) and np.isnan(y).all()]
    if not unwritten or not np.isfinite(first[1]).all():
        return None
    return _exclude_results(run, unwritten, ConventionReason.UNWRITTEN_RESULTS)


def detect_workspace(run: Run, failure: Failure) -> Variation | None:
    """Detect a failure in raw bytes that a kernel returns after its results, for its backward."""
    shapes, later = {tensor.data.shape for tensor in run.inputs}, list(run.arrays.items())[1:]
    workspaces = [
        n for n, y in later if y.dtype == np.uint8 and y.ndim == 1 and y.shape not in shapes
    ]
    if not any(get_tensor_name(each) in workspaces for each in failure.walk()):
        return None
    return _exclude_results(run, workspaces, ConventionReason.WORKSPACE)


def _exclude_results(run: Run, names: Sequence[str], reason: ConventionReason) -> Variation:
    fetch = tuple(name for name in run.case.fetch or run.arrays if name not in names)
    return Variation(run.case.replace(fetch=fetch), Skip(reason, names=names))


def detect_symmetric_input(run: Run, failure: Failure) -> Variation | None:
    """Detect an operator that reads one triangle of its matrix, and assumes it is symmetric."""
    floats = [tensor for tensor in run.inputs if tensor.is_inexact]
    if len(floats) != 1 or not (triangle := _find_read_triangle(run, floats[0])):
        return None
    name, x = floats[0].name, floats[0].data
    if _find_triangles_with_gradient(run, name, x) == STRICT_TRIANGLES.keys() - {triangle}:
        return None  # the gradient is transposed, which symmetric perturbations would hide
    inputs = run.case.replace_input_values({name: cast_array(make_positive_definite(x), x.dtype)})
    skip = Skip(ConventionReason.SYMMETRIC_INPUT, name=name)
    return Variation(run.case.replace(inputs=tuple(inputs)), skip, {name: "hermitian"})


def detect_triangular_input(run: Run, failure: Failure) -> Variation | None:
    """Detect an operator that assumes zeros in one triangle, as for a Cholesky factor.

    That triangle must get no gradient; a backward that omits a mask gives it one.
    """
    for tensor in run.inputs:
        if triangle := _find_read_triangle(run, tensor):
            name, well_conditioned = tensor.name, make_positive_definite(tensor.data)
            factor = cast_array(STRUCTURES[triangle](well_conditioned), tensor.data.dtype)
            if _find_triangles_with_gradient(run, name, factor) == {triangle}:
                case = run.case.replace(inputs=tuple(run.case.replace_input_values({name: factor})))
                skip = Skip(ConventionReason.TRIANGULAR_INPUT, name=name)
                return Variation(case, skip, {name: triangle})
    return None


def _find_triangles_with_gradient(run: Run, name: str, matrix: Array) -> set[str]:
    rng = np.random.default_rng(0)
    floats = {n: y for n, y in run.arrays.items() if is_inexact(y.dtype)}
    grad_outputs = {
        n: cast_array(np.asarray(rng.random(y.shape)), y.dtype) for n, y in floats.items()
    }
    try:
        gradient = run.again({name: matrix}, list_float_inputs(run.case)).backward(grad_outputs)[
            name
        ]
    except BackwardRaised:
        return set()
    return {
        triangle
        for triangle, extract in STRICT_TRIANGLES.items()
        if gradient is not None and extract(gradient).any()
    }


def _find_read_triangle(run: Run, tensor: Tensor) -> str:
    """Return "lower" or "upper" if the results depend on only that triangle of a matrix."""
    is_matrix = tensor.is_inexact and is_square(tensor.data.shape) and tensor.data.shape[-1] > 1
    for triangle in STRICT_TRIANGLES if is_matrix else ():
        results = run.again({tensor.name: STRUCTURES[triangle](tensor.data)}).arrays
        if all(is_bitwise_equal(results[name], y) for name, y in run.arrays.items()):
            return triangle
    return ""


def detect_repeated_indices(
    run: Run, failure: Failure, by_column: bool = False
) -> Variation | None:
    """Detect two writes to one index, of which a backward propagates a gradient to both.

    A backward that does not accumulate over repeats returns too small a gradient, and still fails.
    """
    index = _find_overcounted_index(run, failure)
    if not index or len(np.unique(index.data)) == index.data.size:
        return None
    name, indices = index.name, index.data
    # Indices may count within each of the leading axes' slices, or down each column.
    shapes = [indices.shape[lead:] for lead in range(indices.ndim)]
    for shape in [(n, *[1] * len(rest)) for n, *rest in shapes] if by_column else shapes:
        within = np.arange(np.prod(shape)).reshape(shape)
        distinct = {name: np.broadcast_to(within, indices.shape).astype(indices.dtype)}
        try:
            run.again(distinct)
        except Refusal:
            continue
        inputs = tuple(run.case.replace_input_values(distinct))
        return Variation(run.case.replace(inputs=inputs), Skip(ConventionReason.REPEATED_INDICES))
    return None


def detect_repeated_indices_in_edge_cases(run: Run, failure: Failure) -> Variation | None:
    """Skip the gradients of such an operator, as edge cases generate repeated indices."""
    entry = failure.find(WrongJacobianEntry)
    kinds = {signature.edge_case for signature in build_signatures(failure)}
    if not entry or entry.numeric or kinds.isdisjoint({DECLARED, "indices"}):
        return None
    if not _find_overcounted_index(run, failure):
        return None
    frozen = frozenset(tensor.name for tensor in run.inputs)
    skip = Skip(ConventionReason.REPEATED_INDICES_IN_EDGE_CASES)
    return Variation(run.case.replace(frozen=frozen), skip)


def _find_overcounted_index(run: Run, failure: Failure) -> Tensor | None:
    """Return the call's one integer input, if `failure` has a Jacobian entry that is too large."""
    entry = failure.find(WrongJacobianEntry)
    integers = [tensor for tensor in run.inputs if tensor.data.dtype.kind in "iu"]
    is_too_large = entry and abs(entry.analytic) > abs(entry.numeric)
    return integers[0] if is_too_large and len(integers) == 1 else None


FOR_OUTPUTS: list[Convention] = [detect_factor_signs, detect_unwritten_results, detect_workspace]
FOR_TIMERS: list[Convention] = [detect_workspace]
FOR_GRADIENTS: list[Convention] = [
    detect_symmetric_input,
    detect_factor_signs,
    detect_repeated_indices,
    partial(detect_repeated_indices, by_column=True),
    detect_triangular_input,
]
FOR_EDGE_CASES: list[Convention] = [
    detect_symmetric_input,
    *FOR_OUTPUTS,
    detect_repeated_indices_in_edge_cases,
]
