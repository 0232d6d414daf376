"""Turns a line into a case, with inputs that the call accepts."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from optest import backends
from optest.api.origin import derive_seed
from optest.arrays.dtypes import (
    FLOAT32,
    Precision,
    as_dtype,
    get_lowest_precision,
    get_precision,
    is_inexact,
)
from optest.arrays.equality import is_bitwise_equal
from optest.backends.layouts import fit_values_to_view
from optest.backends.views import get_contiguous_strides, make_view
from optest.case.call_lines import Line, NamedConstant, TensorMetadata
from optest.case.case import Case
from optest.case.tensor import Tensor
from optest.declaration.parse import Declaration, parse_declaration
from optest.declaration.signatures import get_argument_names
from optest.errors import (
    CannotVerify,
    CheckFailure,
    DeclarationError,
    NoKernel,
    Refusal,
    Unavailable,
)
from optest.execution.context import Context
from optest.execution.failures.sweep import NoValidInput
from optest.execution.oracles import iterate_upcast_oracles
from optest.execution.records import Record
from optest.execution.run import Run
from optest.generators.attributes import AXIS
from optest.isolation.crash import Crash, Crashed, ExitCause, WorkerExit
from optest.sweep import recording
from optest.sweep.forms import Form, InputGenerator, iterate_forms
from optest.sweep.jobs import Job
from optest.sweep.targets import Target, validate_no_path_argument

NON_FINITE_LITERAL = re.compile(r"\b(inf|nan)\b(?![\"'(])")
OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can't allocate|Resource_?Exhausted", re.I)


class LineDeclaration:
    """Builds the case of one line, for each form of input values."""

    def __init__(self, job: Job, line: Line, target: Target) -> None:
        if target.is_method and not line.args and line.keywords:  # its tensor is the first keyword
            (_, first), *rest = line.keywords.items()
            line = Line(line.api, (first,), dict(rest))
        validate_no_path_argument(line, target)
        self.job, self.line, self.target, self.tensors = job, line, target, line.tensors
        self.seed = derive_seed(job.text)
        self.kernels: set[str] = set()  # that the call runs

    @property
    def has_integers(self) -> bool:
        return any(as_dtype(tensor.dtype).kind in "iu" for tensor in self.tensors)

    @cached_property
    def generator(self) -> InputGenerator:
        line, signature = self.line, backends.load(self.target.backend).get_signature
        names = get_argument_names(signature(self.target.function), len(line.args))
        arguments = [*zip(names, line.args, strict=True), *line.keywords.items()]
        axis = next((v for name, v in arguments if AXIS.fullmatch(name) and type(v) is int), None)
        owners = [name for name, value in arguments for _ in Line("", (value,), {}).tensors]
        return InputGenerator(self.tensors, owners, axis, self.seed)

    @cached_property
    def recorded(self) -> list[Any]:
        """The values of each tensor, or None. One that was passed twice is one array."""
        if not self.job.recording:
            return [None] * len(self.tensors)
        keys = self.job.tensors
        raw, arrays = recording.read_tensor_bytes(self.job.recording, keys), {}
        try:
            for key, data, form in zip(keys, raw, self.tensors, strict=True):
                if data is not None:
                    arrays[key] = data.view(as_dtype(form.dtype)).reshape(form.shape)
        except ValueError:
            raise DeclarationError("the recorded tensors do not fit the line") from None
        return [arrays.get(key) for key in keys]

    @property
    def is_fully_recorded(self) -> bool:
        return bool(self.job.recording) and all(each is not None for each in self.recorded)

    @property
    def may_be_infinite(self) -> bool:
        """Whether results may be inf or NaN: the call names one, or its inputs are recorded."""
        return self.is_fully_recorded or bool(NON_FINITE_LITERAL.search(self.job.text))

    def iterate_forms(self) -> Iterator[Form]:
        forms = iterate_forms(self.tensors, "sparse" in self.line.api.split("."))
        return iter([next(forms)]) if self.is_fully_recorded else forms

    def generate_values(self, form: Form) -> list[Any]:
        if self.is_fully_recorded:
            return self.recorded
        pairs = zip(self.recorded, self.generator.generate_tensors(form), strict=True)
        return [generated if recorded is None else recorded for recorded, generated in pairs]

    def build_case(self, form: Form, inplace: Sequence[str] = ()) -> Case:
        values = self.generate_values(form)
        each = iter(values)
        args, keywords = self.line.map_arguments(
            lambda leaf: (
                next(each) if isinstance(leaf, TensorMetadata) else self._resolve_constant(leaf)
            )
        )
        attributes = {"python_api": self._get_function(), "backend": self.target.backend}
        attributes |= {"inplace": inplace} if inplace else {}
        case = parse_declaration(
            Declaration(attributes, self.seed, self.target.backend, call=(args, keywords))
        )
        forms = {id(value): tensor for value, tensor in zip(values, self.tensors, strict=True)}
        by_name = {t.name: forms[id(t.data)] for t in case.inputs if id(t.data) in forms}
        inputs = [
            _apply_layout(t, by_name[t.name]) if t.name in by_name else t for t in case.inputs
        ]
        return case.replace(
            operator=self.line.api,
            inputs=tuple(inputs),
            default_modes=("eager",),
            checks_result_dtypes=False,
            compute_precision=_find_lowest_precision(inputs),
            frozen=frozenset(name for name, tensor in by_name.items() if not tensor.grad),
        )

    def _resolve_constant(self, constant: NamedConstant) -> Any:
        library = self.target.library
        value = library.get_constant(constant) if library else as_dtype(constant.name)
        if value is None:
            raise DeclarationError(f"{self.target.backend} has no {constant.kind}({constant.name})")
        return value

    def _get_function(self) -> Callable[..., Any]:
        """Return the function. A `Place()` argument is replaced by the place of each run."""
        function, place = self.target.function, NamedConstant("Place")
        if place not in self.line.args:
            return function
        index = self.line.args.index(place)

        def call_on_current_place(*arguments: Any, **keywords: Any) -> Any:
            return function(
                *arguments[:index],
                self._resolve_constant(place),
                *arguments[index + 1 :],
                **keywords,
            )

        return call_on_current_place


def _find_lowest_precision(inputs: Sequence[Tensor]) -> Precision | None:
    """Return the least precise of mixed dtypes, in which a call may compute before it promotes."""
    floats = {t.data.dtype for t in inputs if t.is_inexact and t.data.itemsize > 1}
    return get_lowest_precision(*map(get_precision, floats)) if len(floats) > 1 else None


def _apply_layout(tensor: Tensor, form: TensorMetadata) -> Tensor:
    if form.strides is None and not form.offset:
        return tensor
    view = make_view(form.shape, form.strides or get_contiguous_strides(form.shape), form.offset)
    return tensor.with_data(fit_values_to_view(tensor.data, view)).with_view(view)


def find_valid_case(
    declaration: LineDeclaration,
    run_isolated: Callable[[Case, Callable[[], Run]], Run],
) -> tuple[Form, Case]:
    """Find the first form that the call accepts, with finite results that are not all empty.

    Raise `CannotVerify` if there is none.
    """
    refusals: list[str] = []  # with "" for results that are not finite
    empty = None
    for form in declaration.iterate_forms():
        case = declaration.build_case(form)
        try:
            run = run_isolated(case, partial(_run_first_available, declaration, case))
        except Refusal as refusal:
            if OUT_OF_MEMORY.search(str(refusal)):
                raise Crashed(Crash(WorkerExit(ExitCause.MEMORY, 0, str(refusal)))) from None
            refusals.append(str(refusal))
            continue
        except CheckFailure:  # such as an impossible shape, which the check will report
            return form, case
        inplace = _list_updated_inputs(run)
        if not run.results and not inplace:
            raise Unavailable("it returns nothing to check")
        candidate = form, declaration.build_case(form, inplace) if inplace else case
        results = [*run.arrays.values(), *(run.binding.inputs().get(n) for n in inplace)]
        is_finite = declaration.may_be_infinite or all(map(_is_finite, results))
        if not is_finite and not _is_finite_when_upcast(run):
            refusals.append("")
        elif any(each is not None and each.size for each in results):
            return candidate
        else:
            empty = empty or candidate
            if not declaration.has_integers:
                break
    if empty:
        return empty
    raise CannotVerify(NoValidInput(refusals[0]))


def _is_finite(result: Any) -> bool:
    return result is None or not is_inexact(result.dtype) or bool(np.isfinite(result).all())


def _is_finite_when_upcast(run: Run) -> bool:
    """Return whether an upcast run's results are finite, and far from overflowing in `run`.

    Then the input is valid, and the check will report the results.
    """
    with Context(run.case, run.record).configure(), np.errstate(all="ignore"):
        oracle = next(iterate_upcast_oracles(run), None)
    floats = {name: y for name, y in run.arrays.items() if is_inexact(y.dtype) and y.size}
    return oracle is not None and all(
        name in oracle.arrays
        and np.abs(oracle.arrays[name]).max() < get_precision(y.dtype).max_value ** 0.5
        for name, y in floats.items()
    )


def _run_first_available(declaration: LineDeclaration, case: Case) -> Run:
    """Run on the CPU. If it has no kernel, run there in float32, and else on a device."""
    context = Context.resolve(case, Record("", ""))
    devices = [
        place for place in context.get_places() if context.backend.get_base_place(place) != "cpu"
    ]
    attempts = [(context.case, "cpu")]
    if devices:
        attempts += [
            (upcast_case, "cpu") for upcast_case in [context.case.upcast(FLOAT32)] if upcast_case
        ]
        attempts += [(context.case, devices[0])]
    for each, place in attempts[:-1]:
        with suppress(NoKernel):
            return _run_on_place(declaration, context.derive(each), place)
    return _run_on_place(declaration, context.derive(attempts[-1][0]), attempts[-1][1])


def _run_on_place(declaration: LineDeclaration, context: Context, place: str) -> Run:
    library = declaration.target.library
    with context.configure(), np.errstate(all="ignore"):
        kernel = context.build_kernel(place, "eager")
        if not library:
            return Run(context.record, kernel)
        with library.trace_kernels() as declaration.kernels:
            return Run(context.record, kernel)


def _list_updated_inputs(run: Run) -> list[str]:
    """List the inputs that the call updates in place, according to its name or to `run`."""
    current, name = run.binding.inputs(), run.case.operator.removesuffix(".default")
    changed = [
        t.name for t in run.inputs if not is_bitwise_equal(current.get(t.name, t.data), t.data)
    ]
    is_marked = not run.results or (name.endswith("_") and not name.endswith("__"))
    first = [tensor.name for tensor in run.inputs[:1] if is_marked and tensor.name not in changed]
    return first + changed
