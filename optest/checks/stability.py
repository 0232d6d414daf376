"""`check_output_stability`: each route against its own repeat, a wider run, and the CPU."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from optest.arrays.blocks import estimate_typical_abs
from optest.arrays.dtypes import EPS32, EPS64, get_precision, is_inexact
from optest.arrays.equality import is_all_close, is_bitwise_equal
from optest.backends.protocol import Kernel
from optest.checks.allocations import check_allocations
from optest.checks.buffers import check_buffers
from optest.checks.result_dtypes import check_result_dtypes
from optest.comparison import Tolerances, has_float32_precision
from optest.errors import CannotVerify, CheckFailure, Unavailable
from optest.execution.comparer import Comparer
from optest.execution.context import Context
from optest.execution.failures.output import (
    CPU,
    REFERENCE,
    REPEAT,
    MetadataMismatch,
    MissingOutput,
    NondeterministicOutput,
    OutputReason,
    StabilityReason,
)
from optest.execution.gpus import diagnose_unusable_gpu
from optest.execution.oracles import (
    Oracle,
    find_random_outputs,
    get_reference_oracle,
    iterate_upcast_oracles,
    make_self_oracle,
)
from optest.execution.run import Run
from optest.outcomes import Unverified

# Two oracles are the same if they differ by less than this many ULP of the result's dtype.
SAME_ORACLE_ULP = 2.0**-10


def check_stability(context: Context, limits: Tolerances, forbid_fallback: bool = True) -> bool:
    """Compare each route with every oracle. Return whether there was more than its repeat."""
    check = StabilityCheck(context, limits)
    context.on_each_route(check.check_route, forbid_fallback=forbid_fallback)
    places = {place for place, _ in context.record.routes}
    if all(context.backend.get_base_place(place) == "cpu" for place in places):
        diagnosis, is_present = (
            diagnose_unusable_gpu(context.backend),
            "gpu" in context.backend.places(),
        )
        context.record_skip(StabilityReason.NO_GPU, diagnosis=diagnosis, is_present=is_present)
    if check.has_precise_oracle:
        return True
    has_upcast_run = bool(check.oracles)
    has_one_place = len(places | {"cpu"}) == 1 or not check.cpu_run
    if has_one_place and context.case.device_only:
        raise CannotVerify(
            Unverified(StabilityReason.ONLY_REPEATABILITY, has_upcast_run=has_upcast_run)
        )
    context.record_skip(
        StabilityReason.NO_ACCURACY_ORACLE,
        has_upcast_run=has_upcast_run,
        has_one_place=has_one_place,
    )
    return not has_one_place


class StabilityCheck:
    def __init__(self, context: Context, limits: Tolerances) -> None:
        self.context, self.limits = context, limits
        self.first: Run | None = None

    @cached_property
    def cpu_run(self) -> Run | None:
        assert self.first
        if self.first.kernel.place == "cpu":
            return self.first
        if self.context.case.device_only:
            self.context.record_skip(StabilityReason.CPU_NOT_IN_PLACES)
            return None
        try:
            return self.context.run(self.context.build_kernel("cpu", self.first.kernel.mode))
        except Unavailable as error:
            self.context.record_skip(StabilityReason.CPU_UNAVAILABLE, error=error)
            return None

    @cached_property
    def oracles(self) -> list[Oracle]:
        """The reference and the widest upcast run, as far as they exist."""
        assert self.first
        source = self.cpu_run or self.first
        oracles = list(filter(None, [get_reference_oracle(source)]))
        if oracles and not self.context.backend.checks_dtypes:  # a wider run might misread memory
            return oracles
        own = iterate_upcast_oracles(self.first) if source is not self.first else ()
        return [
            *oracles,
            *itertools.islice(itertools.chain(iterate_upcast_oracles(source), own), 1),
        ]

    @cached_property
    def has_precise_oracle(self) -> bool:
        """Whether accuracy was checked, as it is not by an upcast run that computes in float32."""
        assert self.first
        own = make_self_oracle(self.first)
        return any(
            oracle.name == REFERENCE or own.eps > EPS32 or not _is_float32_inside(oracle)
            for oracle in self.oracles
        )

    def check_route(self, kernel: Kernel) -> None:
        run = self.context.run(kernel)
        run.require_inputs_unchanged()
        self.first = self.first or run
        self._require_cpu_outputs(run)
        names = [name for name in self.context.list_checked_outputs(run) if name in run.results]
        if not names:
            raise CannotVerify(Unverified(OutputReason.NO_OUTPUT_PRODUCED, route=kernel.route))
        check_result_dtypes(run, names)
        sensitivity_oracle = self.oracles[0] if self.oracles else make_self_oracle(run)
        two_sided = Comparer(self.context, run.inputs, sensitivity_oracle, self.limits, sides=2)
        self._check_repeat(run, names, two_sided)
        check_buffers(run, two_sided)
        if not kernel.is_host:
            check_allocations(self.context, kernel)
        if self.cpu_run and kernel.place != "cpu":
            self._compare(run, names, make_self_oracle(self.cpu_run, CPU), two_sided)
        for oracle in reversed(self.oracles):
            self._compare(run, names, oracle, self._make_comparer(run, oracle))
        if not self.oracles and self.first is not run and kernel.place == self.first.kernel.place:
            self._compare(run, names, make_self_oracle(self.first), two_sided)

    def _make_comparer(self, run: Run, oracle: Oracle) -> Comparer:
        sides = oracle.get_tolerance_multiplier(run)
        return Comparer(self.context, run.inputs, oracle, self.limits, sides)

    def _is_implied_by_reference(self, run: Run, name: str, oracle: Oracle) -> bool:
        """Return whether the float64 run has the values of the reference, which `run` matches."""
        reference = self.oracles[0] if self.oracles else oracle
        if reference is oracle or reference.name != REFERENCE or name not in reference.values:
            return False
        actual, expected = run.results[name].values, reference.values[name]
        values = oracle.values[name]
        if (
            max(oracle.eps, reference.eps) > EPS64
            or not actual.shape == expected.shape == values.shape
        ):
            return False
        if not is_inexact(actual.dtype) or values.dtype != expected.dtype:
            return False
        rtol = get_precision(actual.dtype).eps * SAME_ORACLE_ULP
        if not is_all_close(values, expected, rtol, rtol * estimate_typical_abs(expected)):
            return False
        return not self._make_comparer(run, reference).find_mismatch(name, actual, expected)

    def _require_cpu_outputs(self, run: Run) -> None:
        """Results after the first may serve only the CPU's backward, so their absence is said."""
        cpu = self.cpu_run
        if not cpu or cpu is run or cpu.kernel.mode != run.kernel.mode:
            return
        for position, name in enumerate(self.context.list_checked_outputs(cpu)):
            if name in cpu.results and name not in run.results:
                if not position:
                    raise CheckFailure(MissingOutput(run.kernel.route, name, CPU))
                self.context.record_skip(
                    OutputReason.OUTPUT_NOT_RETURNED, name=name, route=run.kernel.route
                )

    def _check_repeat(self, run: Run, names: Sequence[str], comparer: Comparer) -> None:
        repeated = run.again().results
        if self.context.case.deterministic:
            comparer = Comparer(
                self.context, run.inputs, None, Tolerances(0, 0, self.limits.equal_nan)
            )
        for name in names:
            first, second = run.results[name].values, repeated[name].values
            is_identical = is_bitwise_equal(second, first)
            comparer.require(run.kernel, name, first if is_identical else second, first, REPEAT)
            if self.context.case.deterministic and not is_identical:
                raise CheckFailure(NondeterministicOutput(run.kernel.route, name))

    def _compare(self, run: Run, names: Sequence[str], oracle: Oracle, comparer: Comparer) -> None:
        other, source = oracle.values, oracle.name
        for name in names:
            if name not in other:
                self.context.record_skip(StabilityReason.NO_ORACLE_VALUE, name=name, against=source)
                continue
            actual = run.results[name].values
            if source == CPU and actual.dtype != other[name].dtype:
                raise CheckFailure(
                    MetadataMismatch(
                        run.kernel.route,
                        name,
                        CPU,
                        "dtype",
                        str(actual.dtype),
                        str(other[name].dtype),
                    )
                )
            if source != CPU and self._is_implied_by_reference(run, name, oracle):
                comparer.record_difference(run.kernel, name, actual, other[name], source)
                continue
            try:
                comparer.require(run.kernel, name, actual, other[name], source)
            except CheckFailure:
                if name not in find_random_outputs(run):
                    raise
                self._compare_draws(run, name, oracle)

    def _compare_draws(self, run: Run, name: str, oracle: Oracle) -> None:
        from optest.checks.distribution import matches_in_distribution

        if not matches_in_distribution(self.context, run, oracle, name):
            self.context.record_skip(
                StabilityReason.ORACLE_NOT_RANDOM, name=name, against=oracle.name
            )


def _is_float32_inside(upcast_oracle: Oracle) -> bool:
    floats: list[Any] = [
        y for y in upcast_oracle.values.values() if y.dtype.kind in "fc"
    ]  # only sampled
    return any(map(has_float32_precision, floats)) and not upcast_oracle.computes_in_float64()
