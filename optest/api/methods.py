"""The checks and timers as methods, for `Op` and for the test classes. See docs/reference.md.

Each method imports its own machinery, which keeps the first import quick.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from optest.api.runner import perform_check
from optest.backends.warning_filter import ReportedWarnings, get_user_package
from optest.declaration.validation import parse_tolerances
from optest.errors import DeclarationError
from optest.execution.monitor import plan_repeats
from optest.execution.records import Record
from optest.execution.selection import list_float_inputs

if TYPE_CHECKING:
    from optest.api.origin import Origin
    from optest.case.case import Case
    from optest.execution.context import Context
    from optest.execution.measurements import Comparison, Measurement


__unittest = True  # keeps these frames out of unittest's tracebacks
__tracebackhide__ = True  # and out of pytest's


class Checks:
    """The `check_*` methods. A subclass says what is declared, and which test is running."""

    def _origin(self) -> Origin:
        raise NotImplementedError

    def _declared_case(self, origin: Origin) -> Case:
        raise NotImplementedError

    def _perform_check[T](
        self,
        name: str,
        check: Callable[[Context], T],
        is_timed: bool = False,
        is_isolated: bool = True,
    ) -> tuple[Record, T]:
        origin = self._origin()
        record = Record(origin.test, name)
        if is_timed and origin.matrix:
            record.details["matrix"] = origin.matrix._asdict()

        def declare() -> Case:
            case = self._declared_case(origin)
            return case.replace(is_timed=True) if is_timed else case

        return record, perform_check(record, origin, declare, check, is_isolated and not is_timed)

    def run_check(self, check: Callable[..., Any], *args: Any, **keywords: Any) -> Record:
        """Run a check of your own, `check(context, *args, **keywords)`, like a built-in one."""
        from optest.execution.user_check import run_user_check

        if not callable(check):
            raise DeclarationError(f"check must be callable, not {type(check).__name__}")
        name = getattr(check, "__name__", type(check).__name__)

        def call_check(context: Context) -> Any:
            with ReportedWarnings(get_user_package(check)):
                return check(context, *args, **keywords)

        protected = partial(run_user_check, check=call_check)
        return self._perform_check(name, protected, is_isolated=False)[0]

    def check_all(
        self,
        skip: Any = None,
        *,
        no_grad_set: Any = None,
        structure: Mapping[str, Any] | None = None,
        atol: float | None = None,
        rtol: float | None = None,
    ) -> Record:
        """Run every check that applies, and reports all their failures together."""
        from optest.checks.all_checks import AllOptions, check_all

        options = AllOptions(skip, no_grad_set, structure, atol, rtol)
        return self._perform_check("check_all", partial(check_all, options=options))[0]

    def check_output(
        self, atol: float | None = None, rtol: float | None = None, *, equal_nan: bool = False
    ) -> Record:
        """Check values, shape, dtype and LoD on every route, and that inputs are unchanged."""
        from optest.checks.output import check_output

        def check(context: Context) -> None:
            check_output(context, parse_tolerances(atol, rtol, equal_nan))

        return self._perform_check("check_output", check)[0]

    def check_grad(
        self,
        inputs_to_check: Any = None,
        output_names: Any = None,
        no_grad_set: Any = None,
        *,
        numeric_grad_delta: float | None = None,
        max_relative_error: float | None = None,
        user_defined_grads: Any = None,
        user_defined_grad_outputs: Any = None,
        structure: Mapping[str, Any] | None = None,
        each_alone: bool = True,
        order: int = 1,
    ) -> Record:
        """Check the backward against finite differences, on every route."""
        from optest.checks.gradient.check import check_grad
        from optest.checks.gradient.options import GradientOptions

        options = GradientOptions(
            inputs_to_check, output_names, no_grad_set, numeric_grad_delta, max_relative_error,
            user_defined_grads, user_defined_grad_outputs, structure, each_alone, order,
        )  # fmt: skip
        return self._perform_check("check_grad", lambda context: check_grad(context, options))[0]

    def check_output_stability(
        self,
        atol: float | None = None,
        rtol: float | None = None,
        *,
        equal_nan: bool = False,
        gradients: bool = False,
    ) -> Record:
        """Check each place against the CPU, against a float64 run, and against its own repeat."""
        from optest.checks.gradient.check import check_grad
        from optest.checks.gradient.options import GradientOptions
        from optest.checks.stability import check_stability

        def check(context: Context) -> None:
            has_backward = gradients and context.backend.can_differentiate(context.case)
            plan_repeats(list_float_inputs(context.case) if has_backward else ())
            check_stability(context, parse_tolerances(atol, rtol, equal_nan))
            if gradients:
                options = GradientOptions(max_relative_error=rtol, each_alone=False)
                check_grad(context, options._replace(forbid_fallback=True))

        record = self._perform_check("check_output_stability", check)[0]
        print(*record.differences, sep="\n")
        return record

    def check_against(
        self,
        other: Callable[..., Any],
        backend: str | None = None,
        *,
        atol: float | None = None,
        rtol: float | None = None,
        equal_nan: bool = False,
        gradients: bool = True,
        no_grad_set: Any = None,
    ) -> Record:
        """Check outputs and gradients against `other`, which takes `backend`'s tensors."""
        from optest.checks.against import AgainstOptions, check_against

        def check(context: Context) -> None:
            limits = parse_tolerances(atol, rtol, equal_nan)
            check_against(context, AgainstOptions(other, backend, limits, gradients, no_grad_set))

        return self._perform_check("check_against", check)[0]

    def check_edge_cases(
        self,
        only: Any = None,
        skip: Any = None,
        *,
        no_grad_set: Any = None,
        structure: Mapping[str, Any] | None = None,
        timeout: float = 60.0,
        order: int = 1,
    ) -> Record:
        """Check the same operator on edge cases that are derived from the declaration."""
        from optest.checks.edge.check import EdgeOptions, check_edge_cases

        options = EdgeOptions(only, skip, no_grad_set, structure, timeout, order)
        return self._perform_check("check_edge_cases", lambda c: check_edge_cases(c, options))[0]

    def check_transforms(
        self,
        only: Any = None,
        skip: Any = None,
        *,
        no_grad_set: Any = None,
        structure: Mapping[str, Any] | None = None,
    ) -> Record:
        """Check forward mode, vmap, and the shapes and dtypes that are inferred without values."""
        from optest.checks.transforms.check import TransformOptions, check_transforms

        options = TransformOptions(only, skip, no_grad_set, structure)
        return self._perform_check("check_transforms", lambda c: check_transforms(c, options))[0]

    def check_distribution(self, expected: Any) -> Record:
        """Check a sampler against something with a `cdf`, or against another sampler."""
        from optest.checks.distribution import check_distribution

        return self._perform_check("check_distribution", lambda c: check_distribution(c, expected))[
            0
        ]


class Timers(Checks):
    """The `timeit_*` methods."""

    def timeit_output(
        self,
        iters: int | None = None,
        *,
        cold: bool = False,
        threads: int | None = None,
        flops: float | None = None,
    ) -> list[Measurement]:
        """Time the forward: `iters` runs, or until the median is tight."""
        return self._measure_time("timeit_output", False, iters, cold, threads, flops)

    def timeit_grad(
        self,
        iters: int | None = None,
        *,
        cold: bool = False,
        threads: int | None = None,
        flops: float | None = None,
    ) -> list[Measurement]:
        """Time the backward alone."""
        return self._measure_time("timeit_grad", True, iters, cold, threads, flops)

    def _measure_time(self, name: str, *arguments: Any) -> list[Measurement]:
        from optest.timing.timers import measure_routes, parse_timing_options

        def check(context: Context) -> list[Measurement]:
            return measure_routes(context, parse_timing_options(*arguments))

        return self._perform_check(name, check, is_timed=True)[1]

    def timeit_against(
        self,
        other: Callable[..., Any],
        backend: str | None = None,
        *,
        max_ratio: float | None = None,
        grad: bool = False,
        iters: int | None = None,
        cold: bool = False,
        threads: int | None = None,
        flops: float | None = None,
    ) -> list[Comparison]:
        """Time this and `other` in turns. Fail if this ÷ other is over `max_ratio`."""
        from optest.execution.other import OtherImplementation
        from optest.timing.timers import compare_timings, parse_timing_options

        def check(context: Context) -> list[Comparison]:
            options = parse_timing_options(grad, iters, cold, threads, flops)
            return compare_timings(
                context, OtherImplementation(context, other, backend), options, max_ratio
            )

        return self._perform_check("timeit_against", check, is_timed=True)[1]
