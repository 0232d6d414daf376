"""Sources of the results that an operator ought to give, and the one ranking among them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from optest import backends
from optest.arrays.dtypes import (
    EPS32,
    EPS64,
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    cast_array,
    get_dtype_name,
    get_lowest_precision,
    get_precision,
    is_inexact,
    is_numeric,
    upcast,
    upcast_dtype,
)
from optest.arrays.equality import is_bitwise_equal
from optest.arrays.values import AnyArray, HostArrays, to_numpy
from optest.case.case import Case
from optest.case.tensor import Tensor
from optest.comparison import REPLAY_COUNT, Sampler, Source
from optest.errors import DeclarationError, Refusal, Unavailable
from optest.execution.casts import override_casts
from optest.execution.failures.output import REFERENCE, OutputReason
from optest.execution.float64_detection import computes_in_float64
from optest.execution.pairing import (
    ExtraResults,
    pair_results,
    require_same_structure,
)
from optest.execution.records import Record
from optest.execution.reference_provider import get_reference_provider
from optest.execution.run import Run
from optest.execution.run_cache import make_cache_key
from optest.execution.seeding import replace_seed
from optest.outcomes import Skip

# A few draws may come out alike for two seeds, as one coin does. So a small call gets up to this
# many seeds, as long as its runs hold no more than this many elements in all.
MAX_SEEDS, SEEDED_ELEMENTS = 32, 1 << 15


class Oracle:
    """A run whose results are a standard for others. `added` are the buffers that they go onto."""

    def __init__(self, name: str, run: Run, added: Sequence[Tensor] = ()) -> None:
        self.name, self.run, self.added = name, run, added
        self.values: dict[str, AnyArray] = {n: result.values for n, result in run.results.items()}
        buffers = {t.name: run.results[t.name].data for t in added if t.name in run.results}
        self.values |= self._add_buffers(buffers, {})

    @cached_property
    def arrays(self) -> dict[str, Array]:
        return {name: to_numpy(values) for name, values in self.values.items()}

    @cached_property
    def eps(self) -> float:
        """That of its arithmetic, as far as its dtypes and its compute precision show."""
        floats = [get_precision(t.dtype) for t in self.run.inputs if t.is_inexact]
        lowest = get_lowest_precision(self.run.compute_precision, *floats)
        return max(EPS64, lowest.eps) if lowest else EPS64

    def get_tolerance_multiplier(self, run: Run) -> int:
        """Return the tolerance multiplier: 2 if the oracle has the precision of `run`, else 1."""
        return 1 if self.eps <= EPS64 or self.eps < make_self_oracle(run).eps else 2

    def evaluate(self, values: Mapping[str, Array]) -> Mapping[str, Array]:
        """Return the results for other values of some inputs."""
        return self._add_buffers(self.run.rerun_with_values(values).arrays, values)

    def as_source(self) -> Source:
        def evaluate(values: Mapping[str, AnyArray]) -> Mapping[str, AnyArray]:
            if self.added:
                return self.evaluate(HostArrays(values))
            return {n: y.values for n, y in self.run.rerun_with_values(values).results.items()}

        def evaluate_in_float32(values: Any) -> Mapping[str, Array]:
            return self._add_buffers(rerun_in_float32(self.run, values).arrays, values)

        kernel = self.run.kernel
        return Source(
            self.values,
            evaluate,
            self.eps,
            is_under_test=self.name != REFERENCE,
            simulate=kernel.simulate_rounding if kernel.simulator_type else None,
            evaluate_float32=evaluate_in_float32 if self.eps <= EPS64 else None,
        )

    def computes_in_float64(self, wrt: Sequence[str] = ()) -> bool:
        """A relative perturbation keeps zeros, so all-zero inputs in `wrt` are filled first."""
        floats = {t.name: t.data for t in self.run.inputs if t.is_inexact}
        source, rng = self.as_source(), np.random.default_rng(0)
        if zeros := [name for name in wrt if name in floats and not floats[name].any()]:
            filled = floats | {
                n: np.asarray(rng.uniform(0.25, 0.75, floats[n].shape)) for n in zeros
            }
            with suppress(Refusal):
                source, floats = source._replace(results=self.evaluate(filled)), filled
        return computes_in_float64(Sampler(source, floats))

    def _add_buffers(
        self, arrays: dict[str, Array], values: Mapping[str, Array]
    ) -> dict[str, Array]:
        for tensor in self.added:
            if tensor.name in arrays:
                arrays[tensor.name] = arrays[tensor.name] + upcast(
                    values.get(tensor.name, tensor.data)
                )
        return arrays


def iterate_oracles(run: Run, wrt: Sequence[str] = ()) -> Iterator[Oracle]:
    """Yield each oracle that there is for `run`, best first. Each is run only when it is reached.

    The reference comes first, as it shares no code with the operator. Then come the operator's own
    runs in wider floats.
    """
    if reference := get_reference_oracle(run, wrt):
        yield reference
    yield from iterate_upcast_oracles(run, wrt)


def iterate_upcast_oracles(run: Run, wrt: Sequence[str] = ()) -> Iterator[Oracle]:
    for dtype in (FLOAT64, FLOAT32):
        if upcast_run := rerun_upcast(run, dtype, wrt):
            yield Oracle(get_dtype_name(dtype), upcast_run)


def make_self_oracle(run: Run, name: str = "") -> Oracle:
    """Make a run the standard for another, such as its repeat or another mode."""
    return Oracle(name or str(run.kernel), run)


def find_sensitivity_oracle(run: Run) -> Oracle:
    """Find what shows how sensitive a run's results are, where there is no reference.

    Half precision is too coarse to measure that by, and rounding is simulated only in float64.
    """
    own = make_self_oracle(run)
    can_simulate = run.kernel.simulator_type and backends.load(run.case.backend).checks_dtypes
    return next(iterate_upcast_oracles(run), own) if own.eps > EPS32 or can_simulate else own


def rerun_in_float32(run: Run, values: Mapping[str, Array]) -> Run:
    """Repeat a float64 run in float32, on other `values`."""

    def downcast(tensor: Tensor) -> Tensor:
        data = values.get(tensor.name, tensor.data)
        to = FLOAT32 if data.dtype.kind != "c" else np.dtype("complex64")
        return tensor.with_data(cast_array(data, to)) if tensor.is_inexact else tensor

    outputs = tuple(output._replace(dtype=None) for output in run.case.outputs)
    case = run.case.replace(inputs=tuple(map(downcast, run.inputs)), outputs=outputs)
    if case.cast_override:
        case = override_casts(case, case.cast_override.precision, FLOAT32)
    try:
        kernel = backends.load(case.backend).kernel(case, run.kernel.place, run.kernel.mode)
        return run.rerun_on_kernel(kernel, None, run.wrt)
    except Unavailable as error:
        raise Refusal(f"in float32, {error}") from None


def get_reference_oracle(run: Run, wrt: Sequence[str] = ()) -> Oracle | None:
    """Run the reference on the inputs of `run`. It may leave out the last results."""
    if not run.case.reference:
        return None
    provider = get_reference_provider()
    start = partial(
        provider.get_run,
        run.case,
        run.inputs,
        run.record,
        list(run.results),
        is_for_cpu=run.kernel.is_host,
        cast_precision=run.cast_precision,
    )
    first = None
    if wrt and backends.load(run.case.reference.backend).has_autodiff:
        with suppress(Refusal):  # it has no backward
            first = start(wrt)
    first = first or start()
    if not all(is_numeric(result.dtype) for result in first.results.values()):
        raise DeclarationError("reference must return NumPy arrays of numbers")
    require_same_structure(run, first, REFERENCE)
    if extras := pair_results(run, first, provider.updated_inputs):
        is_keyed = not extras[0].startswith("out")
        hint = ". A dict matches a dict, or the names in outputs" if is_keyed else ""
        raise ExtraResults(
            f"reference returned {extras}, beyond the results of {run.case.operator}, "
            f"{list(run.results)}{hint}"
        )
    if not first.results:
        raise DeclarationError("reference must return NumPy arrays or tensors; it gave none")
    return Oracle("reference", first, [tensor for tensor in run.inputs if tensor.buffer == "add"])


def run_reference(
    case: Case,
    inputs: Sequence[Tensor],
    record: Record,
    produced: Sequence[str] = (),
    wrt: Sequence[str] = (),
) -> Run:
    """Return the reference's run on `inputs`, in the widest floats that it accepts."""
    return get_reference_provider().get_run(case, inputs, record, produced, wrt)


def rerun_upcast(run: Run, to: DType = FLOAT64, wrt: Sequence[str] = ()) -> Run | None:
    """Run the operator in the precision `to`, unless the job has the results already."""
    if run.own_names or not run.case.reseeds:
        return _run_upcast(run, to, wrt)
    cache, views = get_reference_provider().upcast_runs, tuple(t.view for t in run.inputs)
    key = make_cache_key(run.case, run.inputs, views, run.kernel.route, to)
    cached = cache.get(key)
    if cached and not wrt:
        return cached.share(run.record)
    upcast_run = _run_upcast(run, to, wrt)
    if upcast_run and not cached:
        # A backward may overwrite what its forward saved, so the graph is not shared.
        cache.add(key, copy.copy(upcast_run), run.case, run.inputs).release_binding()
    return upcast_run


def _run_upcast(run: Run, to: DType, wrt: Sequence[str]) -> Run | None:
    """Try the operator's own place, and then the CPU."""
    case = run.case.replace(inputs=tuple(run.inputs)).upcast(to)
    if case is None:
        return None
    case, backend = override_casts(case, run.cast_precision, to), backends.load(case.backend)
    floats = [name for name, result in run.results.items() if is_inexact(result.dtype)]
    computed = [name for name in floats if name not in case.state] or floats
    own_place = backend.get_base_place(run.kernel.place)
    for place in dict.fromkeys([own_place, own_place if case.device_only else "cpu"]):
        try:
            upcast_run = run.rerun_on_kernel(
                backend.kernel(case, place, run.kernel.mode), None, wrt
            )
        except Unavailable as error:
            run.record.count_refusal(f"in {to} on {place}, {error}")
            continue
        except Refusal as refusal:
            skip = Skip(OutputReason.UPCAST_RUN_REFUSED, dtype=str(to), place=place, error=refusal)
            run.record.record_skip(skip)
            continue
        if not all(name in upcast_run.results for name in floats):
            continue
        dtypes = [upcast_run.results[name].dtype for name in computed]
        if not floats or any(dtype == upcast_dtype(dtype, to) for dtype in dtypes):
            return upcast_run
    return None


def find_random_outputs(run: Run) -> set[str]:
    """Find the results that follow a seed: the framework's, or one among the arguments."""
    kernel = run.kernel
    with kernel.activate():
        if kernel.has_random_key_argument():
            return set(run.results)
    backend, case = (
        backends.load(kernel.case.backend),
        kernel.case.replace(inputs=tuple(run.inputs)),
    )
    with backend.seeded(case.seed):  # a reference in another framework is not reseeded otherwise
        runs = (
            run.rerun_on_kernel(
                backend.kernel(replace_seed(case, case.seed ^ k), kernel.place, kernel.mode), None
            )
            for k in range(_count_seeds(run))
        )
        one = next(runs)
        for other in runs:
            names = {
                n for n, y in one.arrays.items() if not is_bitwise_equal(y, other.arrays.get(n, y))
            }
            if names:
                break
        # Memory that is left unwritten also varies, but does not come back with its seed.
        for first in [one, other] * REPLAY_COUNT if names else ():
            again = first.again().arrays
            names = {name for name in names if is_bitwise_equal(again[name], first.arrays[name])}
    return names


def _count_seeds(run: Run) -> int:
    size = sum(t.size for t in run.inputs) + sum(y.size for y in run.results.values())
    return max(2, min(MAX_SEEDS, SEEDED_ELEMENTS // max(size, 1)))
