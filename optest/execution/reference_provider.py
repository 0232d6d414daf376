"""Runs the reference once for each input of a job, and selects its place and its precision."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from optest import backends
from optest.arrays.dtypes import FLOAT32, FLOAT64, DType, Precision
from optest.case.case import Case
from optest.case.tensor import Tensor
from optest.errors import DeclarationError, Refusal, Unavailable, wrap_user_error
from optest.execution.casts import override_casts, share_cast_states
from optest.execution.failures.output import OutputReason
from optest.execution.pairing import build_reference_case
from optest.execution.records import Record
from optest.execution.run import Run
from optest.execution.run_cache import RunCache, make_cache_key
from optest.outcomes import Skip


class ReferenceRequest(NamedTuple):
    case: Case
    inputs: Sequence[Tensor]
    record: Record
    result_names: tuple[str, ...]  # of the operator
    places: tuple[str, ...]  # to try, in order
    cast_precision: Precision | None  # of the operator


class ReferenceRun(NamedTuple):
    run: Run
    skip: Skip | None  # if it did not run in float64
    traps: frozenset[str]  # the floating-point errors on which NumPy would have raised


type Outcomes = dict[frozenset[str], ReferenceRun | Refusal]  # by the inputs that are tracked


class ReferenceProvider:
    """Shares reference runs, and the operator's upcast runs, between the checks of one job.

    `expected_wrt` are the inputs whose gradients the job will ask for. They are tracked from the
    first run on, since a tracked run also serves the requests for values alone.
    """

    def __init__(
        self, get_places: Callable[[], Sequence[str]], expected_wrt: Sequence[str] = ()
    ) -> None:
        self.get_places, self.expected_wrt = get_places, expected_wrt
        self.upcast_runs: RunCache[Run] = RunCache()
        self.updated_inputs: set[str] = set()  # that the reference has been seen to update in place
        self._outcomes: RunCache[Outcomes] = RunCache()
        self._result_names: tuple[str, ...] = ()
        self._cast_precision: Precision | None = None
        self._working_places: dict[tuple[str, ...], str] = {}
        self._can_track = True

    @contextmanager
    def activate(self) -> Iterator[None]:
        token = _current_provider.set(self)
        try:
            with share_cast_states():
                yield
        finally:
            _current_provider.reset(token)
            self._outcomes.clear()
            self.upcast_runs.clear()

    def get_run(
        self,
        case: Case,
        inputs: Sequence[Tensor],
        record: Record,
        result_names: Sequence[str] = (),
        wrt: Sequence[str] = (),
        is_for_cpu: bool = False,
        cast_precision: Precision | None = None,
    ) -> Run:
        """Return a run of `case.reference`, or raise its `Refusal`.

        `result_names` and `cast_precision` default to the last ones given. `is_for_cpu` rules out a
        run on a device.
        """
        self._result_names = tuple(result_names) or self._result_names
        self._cast_precision = cast_precision or self._cast_precision
        places = self._list_places(case, is_for_cpu)
        request = ReferenceRequest(
            case, inputs, record, self._result_names, places, self._cast_precision
        )
        outcomes = self._get_outcomes(request)
        if not (outcome := _select_outcome(outcomes, frozenset(wrt))):
            try:
                outcome = self._run_tracked(request, wrt) if wrt else self._run_untracked(request)
            except Refusal as refusal:
                if not isinstance(refusal.__cause__, FloatingPointError):
                    outcomes[frozenset(wrt)] = refusal
                raise
            outcomes[frozenset(outcome.run.wrt)] = outcome
        if isinstance(outcome, Refusal):
            raise outcome
        if outcome.skip:
            record.record_skip(outcome.skip)
        return outcome.run.share(record, wrt)

    def _get_outcomes(self, request: ReferenceRequest) -> Outcomes:
        case, inputs = request.case, request.inputs
        if not case.reseeds:  # each run draws other random numbers
            return {}
        key = make_cache_key(
            case, inputs, request.result_names, request.places, request.cast_precision
        )
        outcomes = self._outcomes.get(key)
        return self._outcomes.add(key, {}, case, inputs) if outcomes is None else outcomes

    def _list_places(self, case: Case, is_for_cpu: bool) -> tuple[str, ...]:
        """List the kernel's device first, unless that device is itself under test."""
        assert case.reference
        backend = backends.load(case.backend)
        if is_for_cpu or case.reference.backend != case.backend:
            return ("cpu",)
        places = self.get_places()
        if not places or "cpu" in map(backend.get_base_place, places):
            return ("cpu",)
        if not backend.is_built_in(case) and backend.is_trusted_place(places[0]):
            return places[0], "cpu"
        # The reference of a device-only kernel may hold tensors there, or call that kernel.
        return ("cpu", places[0]) if case.device_only else ("cpu",)

    def _run_tracked(self, request: ReferenceRequest, wrt: Sequence[str]) -> ReferenceRun:
        self.expected_wrt = wrt
        return self._run(request, wrt, _list_dtypes(request.case))

    def _run_untracked(self, request: ReferenceRequest) -> ReferenceRun:
        assert request.case.reference
        floats = {tensor.name for tensor in request.inputs if tensor.is_inexact}
        is_tracking = (
            self._can_track
            and self.expected_wrt
            and floats.issuperset(self.expected_wrt)
            and backends.load(request.case.reference.backend).has_autodiff
        )
        if is_tracking:
            with suppress(Refusal):
                first_choice = request._replace(record=Record("", ""))
                return self._run(first_choice, self.expected_wrt, [FLOAT64], max_attempts=1)
        outcome = self._run(request, (), _list_dtypes(request.case))
        if is_tracking:  # the inputs are valid, so tracking was refused, or the first choice was
            self._can_track = False
        outcome.run.release_binding()
        return outcome

    def _run(
        self,
        request: ReferenceRequest,
        wrt: Sequence[str],
        dtypes: Sequence[DType | None],
        max_attempts: int | None = None,
    ) -> ReferenceRun:
        """Try each of `dtypes` on each place. Once a place has worked, no other is tried again."""
        case, callee = request.case, request.case.reference
        assert callee
        backend = backends.load(callee.backend)
        declared = [
            t.with_view(None) for t in (*request.inputs, *callee.own_inputs) if not t.buffer
        ]
        working_place = self._working_places.get(request.places)
        candidates = itertools.product(dtypes, [working_place] if working_place else request.places)
        refusals: dict[tuple[object, ...], Refusal] = {}
        for dtype, place in itertools.islice(candidates, max_attempts):
            tensors = [tensor.upcast(dtype) for tensor in declared] if dtype else declared
            if (key := (place, *(tensor.dtype for tensor in tensors))) in refusals:
                continue
            reference_case = build_reference_case(
                case,
                callee,
                tensors,
                request.result_names,
                reseeds=backend.name == case.backend,
                compute_precision=None,
                disables_autocast=True,
            )
            reference_case = override_casts(reference_case, request.cast_precision, dtype)
            try:
                run = Run(request.record, backend.kernel(reference_case, place, "eager"), wrt=wrt)
            except Refusal as refusal:
                refusals[key] = refusal
            except Unavailable as error:  # for the reference, and not for the route under test
                cause = DeclarationError(f"reference cannot run: {error}")
                refusals[key] = wrap_user_error("reference", cause)
            else:
                self._working_places[request.places] = place
                skip = None
                if dtype != FLOAT64 and refusals:
                    values = {"dtype": reference_case.dtype, "error": next(iter(refusals.values()))}
                    skip = Skip(OutputReason.REFERENCE_NOT_FLOAT64, **values)
                return ReferenceRun(run, skip, _get_floating_point_traps())
        raise list(refusals.values())[-1]


def _list_dtypes(case: Case) -> list[DType | None]:
    """A reference may hold tensors of the declared dtype (None), which do not mix with float64."""
    assert case.reference
    checks_dtypes = backends.load(case.reference.backend).checks_dtypes
    return [FLOAT64, FLOAT32, None] if checks_dtypes else [FLOAT64]


def _get_floating_point_traps() -> frozenset[str]:
    return frozenset(name for name, action in np.geterr().items() if action == "raise")


def _select_outcome(outcomes: Outcomes, wrt: frozenset[str]) -> ReferenceRun | Refusal | None:
    """Return the outcome for `wrt`. A tracked float64 run also serves an empty `wrt`."""
    traps = _get_floating_point_traps()
    for tracked, outcome in outcomes.items():
        if isinstance(outcome, Refusal):
            if tracked == wrt:
                return outcome
        elif traps <= outcome.traps and (tracked == wrt or not (wrt or outcome.skip)):
            return outcome
    return None


_current_provider: ContextVar[ReferenceProvider | None] = ContextVar("provider", default=None)


def get_reference_provider() -> ReferenceProvider:
    """Return the provider of the current job. Outside a job, nothing is shared."""
    return _current_provider.get() or ReferenceProvider(tuple)
