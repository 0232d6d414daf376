"""One check in progress: its case, the routes that it takes, and its record."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any
from unittest import SkipTest

import numpy as np

from optest import backends
from optest.arrays.dtypes import EPS64, get_precision
from optest.backends import modules
from optest.backends.protocol import Kernel
from optest.backends.warning_filter import suppress_warnings
from optest.case.case import Case
from optest.case.names import select_tensors
from optest.case.route import Route
from optest.case.tensor import Output
from optest.comparison import Tolerances
from optest.errors import (
    CannotVerify,
    CheckFailure,
    DeclarationError,
    Fallback,
    Misplaced,
    NoKernel,
    Refusal,
    Unavailable,
    make_unknown_name_error,
)
from optest.execution.failures.general import DeviceRefusal, GeneralReason
from optest.execution.gpus import diagnose_unusable_gpu
from optest.execution.monitor import PlannedRun, watch_run
from optest.execution.records import FAILED, FALLBACK, FORWARD, NO_KERNEL, PASSED, Record
from optest.execution.reference_provider import ReferenceProvider
from optest.execution.run import Run
from optest.outcomes import Reason, Skip, Unverified

VALUE_THEN_GRADIENT_CHECKS = ("check_all", "check_edge_cases")


class Context:
    """What a check is handed. Its case never changes; `derived` gives a context for another."""

    def __init__(self, case: Case, record: Record, is_declared: bool = False) -> None:
        self._case, self.record, self._is_declared = case, record, is_declared
        self.backend = backends.load(case.backend)

    @classmethod
    def resolve(cls, case: Case, record: Record) -> Context:
        """Make the context for a declared case, once its back end has validated it."""
        backend = backends.load(case.backend)
        for mode in case.modes or ():
            if mode not in backend.modes:
                raise make_unknown_name_error(
                    "mode", mode, backend.modes, f"the {case.backend} back end"
                )
        if case.fetch and case.outputs:
            known = [*case.outputs, *(Output(name, name) for name in case.state)]
            case = case.replace(fetch=tuple(select_tensors(case.fetch, known, "fetch_list output")))
        case = backend.resolve(case)
        named = [
            backend.get_base_place(backend.normalize_place(place)) for place in case.places or ()
        ]
        if named and "cpu" not in named and not backend.is_built_in(case):
            case = case.replace(device_only=True)
        return cls(case, record, is_declared=True)

    @property
    def case(self) -> Case:
        return self._case

    def derive(self, case: Case) -> Context:
        """Make a context for a variation of the case, which adds to the same record."""
        context = Context(case, self.record)
        context.rng = self.rng
        return context

    def with_record(self, record: Record) -> Context:
        """Return a context for another check of the same case."""
        return Context(self.case, record, self._is_declared)

    def with_tolerances(self, tolerances: Tolerances) -> Context:
        """Return a context in which `tolerances` widen each comparison that has none of its own."""
        if not tolerances.is_specified:
            return self
        case = self.case.replace(atol=tolerances.atol or 0.0, rtol=tolerances.rtol or 0.0)
        return Context(case, self.record, self._is_declared)

    @cached_property
    def rng(self) -> np.random.Generator:
        """The source of a check's own random choices, seeded from the test."""
        return np.random.Generator(np.random.SFC64(self.case.seed))

    @contextmanager
    def configure(self) -> Iterator[None]:
        """Set up the frameworks, and afterwards leave them and the user's modules as found."""
        case, reference = self.case, self.case.reference
        with ExitStack() as stack:
            stack.enter_context(suppress_warnings())
            stack.enter_context(np.errstate(all="ignore"))
            if not case.is_reference:
                provider = ReferenceProvider(self.get_places, self._predict_wrt())
                stack.enter_context(provider.activate())
            stack.enter_context(self.backend.configured(case))
            stack.enter_context(self.backend.seeded(case.seed))
            if reference and reference.backend != case.backend:
                stack.enter_context(backends.load(reference.backend).configured(case))
            for callee in (case.callee, reference):
                if callee and callee.modules.containers:
                    stack.callback(modules.restore, callee.modules)
            yield

    def _predict_wrt(self) -> list[str]:
        """List the inputs for which the reference's gradient will probably be requested."""
        case = self.case
        if self.record.check not in VALUE_THEN_GRADIENT_CHECKS:
            return []
        floats = [t for t in case.operands if t.is_inexact and t.name not in case.frozen]
        needs_reference = any(get_precision(tensor.dtype).eps > EPS64 for tensor in floats)
        return [t.name for t in floats if needs_reference and self.backend.can_differentiate(case)]

    def not_checked(self, what: str) -> None:
        """Record that a user's own check left `what` out. It is printed, and kept."""
        self.record_skip(GeneralReason.USER_NOTE, text=what)

    def record_skip(self, reason: Reason, /, **values: Any) -> None:
        self.record.record_skip(Skip(reason, **values))

    def build_kernel(self, place: str, mode: str) -> Kernel:
        return self.backend.kernel(self.case, place, mode)

    def run(self, kernel: Kernel, wrt: Sequence[str] = ()) -> Run:
        """Run a kernel on the declared inputs. Those named in `wrt` require a gradient."""
        return Run(self.record, kernel, wrt=wrt, poisons=kernel.is_host)

    def get_places(self) -> list[str]:
        """List the places to check on, each of which is present."""
        return list(self._places)

    @cached_property
    def _places(self) -> list[str]:
        from_environment = os.environ.get("OPTEST_PLACES", "").replace(",", " ").split()
        named = self.case.places or self.case.default_places or from_environment
        if not named:
            return self.backend.get_default_places(self.case)
        places = list(dict.fromkeys(map(self.backend.normalize_place, named)))
        for place in places:
            if not self.backend.make_usable(place):
                source = "places" if self.case.places else "OPTEST_PLACES"
                error = diagnose_unusable_gpu(self.backend) if place.startswith("gpu") else ""
                raise CannotVerify(
                    Unverified(
                        GeneralReason.ABSENT_PLACE,
                        place=place,
                        source=source,
                        diagnosis=error,
                        backend=self.backend.name,
                        present=list(self.backend.places()),
                    )
                )
        return places

    def get_modes(self, place: str, timing: bool = False) -> Sequence[str]:
        case = self.case
        defaults = None if timing else case.default_modes
        return case.modes or defaults or self.backend.get_default_modes(case, place, timing)

    def on_each_route[T](
        self,
        work: Callable[[Kernel], T],
        timing: bool = False,
        forbid_fallback: bool = False,
        phase: str = FORWARD,
    ) -> list[T]:
        """Do `work` on each place and mode that can. At least one must."""
        results: list[T] = []
        obstacles: list[tuple[Route, Unavailable]] = []
        for place in self.get_places():
            finished, blocked = self._run_on_place(place, work, timing, phase)
            fell_back = [(route, error) for route, error in blocked if isinstance(error, Fallback)]
            if forbid_fallback and fell_back:
                is_misplaced = isinstance(fell_back[0][1], Misplaced)
                reason = (
                    GeneralReason.WORK_ON_DEVICE if is_misplaced else GeneralReason.FALLBACK_TO_CPU
                )
                raise _make_unverified(reason, fell_back, place)
            if not finished and self.case.places:
                raise _make_unverified(GeneralReason.UNAVAILABLE_NAMED_PLACE, blocked, place)
            results += finished
            obstacles += blocked
        if not results:
            error = _make_unverified(GeneralReason.NOTHING_RAN, obstacles)
            is_skipped = any(_lacks_kernel(error) for _, error in obstacles)
            raise SkipTest(str(error)) if is_skipped else error
        return results

    def _run_on_place[T](
        self, place: str, work: Callable[[Kernel], T], timing: bool, phase: str
    ) -> tuple[list[T], list[tuple[Route, Unavailable]]]:
        finished, blocked = [], []
        for mode in self.get_modes(place, timing):
            route = Route(place, mode)
            try:
                with self.track_coverage(place, phase):
                    finished.append(self._run_on_route(place, mode, work, phase))
            except Unavailable as error:
                if self.case.modes and not isinstance(error, NoKernel):
                    raise _make_unverified(
                        GeneralReason.UNAVAILABLE_NAMED_MODE, [(route, error)]
                    ) from error
                self.record_skip(GeneralReason.UNAVAILABLE_ROUTE, route=route, error=error)
                blocked.append((route, error.with_traceback(None)))
            except Exception:
                self.record.places = [place]
                raise
        return finished, blocked

    def _run_on_route[T](self, place: str, mode: str, work: Callable[[Kernel], T], phase: str) -> T:
        kernel, routes = self.build_kernel(place, mode), self.record.routes
        is_new = (place, mode) not in routes
        try:
            if self._may_change_place:
                probe = PlannedRun(kernel, self.case.inputs, is_probe=True)
                with watch_run(probe), kernel.activate():
                    kernel.require_work_on_place(with_backward=phase != FORWARD)
            result = work(kernel)
        except Refusal as refusal:
            if kernel.is_host or ("cpu", mode) not in routes:
                raise
            raise CheckFailure(DeviceRefusal(kernel.route, str(refusal))) from refusal.__cause__
        if is_new:
            routes.append((place, mode))
        return result

    @cached_property
    def _may_change_place(self) -> bool:
        """Whether the user's function has a second place to do its work on."""
        has_device = any(self.backend.get_base_place(place) != "cpu" for place in self._places)
        return self._is_declared and has_device and not self.backend.is_built_in(self.case)

    @contextmanager
    def track_coverage(self, place: str, phase: str) -> Iterator[None]:
        """Record what becomes of the work within, for the report's grid."""
        cover = partial(self.record.record_coverage, place, phase)
        try:
            yield
        except Unavailable as error:
            if isinstance(error, NoKernel):
                cover(FALLBACK if isinstance(error, Fallback) else NO_KERNEL)
            raise
        except Exception:
            is_explained = FAILED in self.record.coverage.get(place, {}).values()
            cover(PASSED if is_explained else FAILED)
            raise
        cover(PASSED)

    def list_checked_outputs(self, run: Run) -> list[str]:
        """List the results to check, and record the others. `run` may lack some of them."""
        case = self.case
        declared = [output.name for output in case.outputs]
        if case.fetch:
            names = list(case.fetch)
            for name in set(names) - {*run.results, *declared}:
                raise make_unknown_name_error("fetch_list output", name, [*run.results, *declared])
        else:
            updated = [name for name in case.state if name in run.results and name not in declared]
            names = [*declared, *updated] if declared else list(run.results)
            for name in run.results.keys() - names:
                if not (case.state and run.find_duplicate(name, names)):
                    self.record_skip(GeneralReason.UNDECLARED_RESULT, name=name)
        if not names:
            raise DeclarationError(
                f"{case.label} returned no tensor, so there is nothing to check. "
                "If it works in place, name the input in `inplace`"
            )
        return names


def _make_unverified(
    reason: Reason, obstacles: Sequence[tuple[Route, Unavailable]], place: str = ""
) -> CannotVerify:
    errors = {route: str(error) for route, error in obstacles}
    return CannotVerify(Unverified(reason, errors=errors, place=place))


def _lacks_kernel(error: Unavailable) -> bool:
    return isinstance(error, NoKernel) and not isinstance(error, Misplaced)
