"""`timeit_output`, `timeit_grad` and `timeit_against`."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import NamedTuple

from optest.backends.protocol import Backend, Kernel
from optest.declaration.validation import parse_positive_integer, require_finite
from optest.errors import CannotVerify, CheckFailure, make_unknown_name_error
from optest.execution.context import Context
from optest.execution.failures.timing import MaxRatioExceeded, TimingReason
from optest.execution.measurements import NOISE_BAND, Comparison, Measurement, classify_ratio
from optest.execution.other import OtherImplementation
from optest.execution.records import BACKWARD, FORWARD
from optest.execution.selection import select_gradient_inputs
from optest.outcomes import Unverified
from optest.timing import statistics
from optest.timing.subject import DEVICE_BATCH_SECONDS, Subject

BATCH_SECONDS = 2e-4  # long enough that reading the clock is a thousandth of it
MAX_DEVICE_BATCHES = 10
TARGET_RTOL = 0.01  # sampling ends when the median is known to within this relative error
MIN_SAMPLING_SECONDS = 0.02  # so that one burst of load cannot set the result
BUDGET_SECONDS, COMPARISON_BUDGET_SECONDS = 1.0, 3.0
SAMPLES_PER_ROUND, MAX_ROUND_SECONDS = 16, 0.05  # between two tests of the stopping rule
MIN_SAMPLES = 5
MIN_PAIRS = 12  # with fewer, even their whole range is no 99.9% interval of the median
MIN_ROUNDS = 4  # each on fresh tensors, whose addresses change a time by a few percent
MIN_CALL_SECONDS = 1e-8  # no call from Python is faster


class TimingOptions(NamedTuple):
    backward: bool = False
    iters: int | None = None
    cold: bool = False
    threads: int | None = None
    flops: float | None = None

    @property
    def phase(self) -> str:
        return BACKWARD if self.backward else FORWARD


def parse_timing_options(
    backward: bool, iters: int | None, cold: bool, threads: int | None, flops: float | None
) -> TimingOptions:
    """Validate a timer's arguments."""
    require_finite(flops=flops, allow_zero=False)
    return TimingOptions(
        backward,
        None if iters is None else parse_positive_integer(iters, "iters"),
        cold,
        None if threads is None else parse_positive_integer(threads, "threads"),
        flops and float(flops),
    )


def is_timing_off() -> bool:
    setting = os.environ.get("OPTEST_TIMING") or "on"
    if setting not in ("on", "off"):
        raise make_unknown_name_error("OPTEST_TIMING value", setting, ("on", "off"))
    return setting == "off"


def measure_routes(context: Context, options: TimingOptions) -> list[Measurement]:
    """Time the forward or the backward on each route."""
    wrt = select_gradient_inputs(context) if options.backward else []

    def measure_route(kernel: Kernel) -> Measurement:
        subject = Subject(context, kernel, wrt, options.cold)
        if is_timing_off():
            subject.take_samples([1])
        elif options.iters:
            subject.take_samples(_split_into_batches(options.iters, subject))
        else:
            _sample_until_precise(subject)
        measurement = _make_measurement(subject, options)
        context.record.measurements.append(measurement)
        print(measurement)
        return measurement

    with _limit_threads(options.threads, [context.backend]):
        return context.on_each_route(measure_route, timing=True, phase=options.phase)


def _split_into_batches(iters: int, subject: Subject) -> list[int]:
    """Return batch sizes that sum to `iters`: 1 on the CPU, or enough to fill a device's queue."""
    batch = _calibrate_batch(subject)[0]
    count = iters if subject.kernel.is_host else max(1, min(iters // batch, MAX_DEVICE_BATCHES))
    return [iters * (i + 1) // count - iters * i // count for i in range(count)]


def _calibrate_batch(subject: Subject) -> tuple[int, float]:
    """Return a batch size that is well above the clock's resolution, and its seconds."""
    seconds = max(subject.warm_up(), MIN_CALL_SECONDS)
    if not subject.is_batched:
        return 1, max(seconds, subject.time_preparation())
    target = DEVICE_BATCH_SECONDS if subject.kernel.is_asynchronous else BATCH_SECONDS
    batch = math.ceil(target / seconds)
    return batch, batch * seconds


def _sample_until_precise(subject: Subject) -> None:
    batch, batch_seconds = _calibrate_batch(subject)
    batches_per_round = max(1, min(SAMPLES_PER_ROUND, int(MAX_ROUND_SECONDS / batch_seconds)))
    start_time = perf_counter()
    while True:
        subject.take_samples([batch] * batches_per_round)
        elapsed_seconds, samples = perf_counter() - start_time, subject.samples
        if len(samples) >= MIN_SAMPLES and elapsed_seconds > BUDGET_SECONDS:
            return
        is_enough = len(samples) >= SAMPLES_PER_ROUND and elapsed_seconds > MIN_SAMPLING_SECONDS
        if is_enough and statistics.is_median_precise(samples, TARGET_RTOL):
            return


def _make_measurement(subject: Subject, options: TimingOptions) -> Measurement:
    kernel, samples = subject.kernel, subject.samples
    device_median = None
    if not is_timing_off():
        device_median = None if kernel.is_host else subject.measure_device_time()
        subject.require_same_results()
    median = max(statistics.compute_median(samples), statistics.MIN_SECONDS)
    notes = {
        "OPTEST_TIMING=off": is_timing_off(),
        "includes the forward": options.backward and kernel.backward_includes_forward,
        "beside other workers": int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")) > 1,
        "the device's cache was not flushed": options.cold and not subject.clocks.flush_function,
    }
    return Measurement(
        operator=kernel.case.operator,
        phase=options.phase,
        place=kernel.place,
        mode=kernel.mode,
        median=median,
        interval=statistics.compute_median_interval(samples),
        samples=tuple(samples),
        runs=subject.runs,
        noisy=statistics.is_noisy(samples),
        device_median=device_median,
        bytes_per_second=subject.bytes_moved / median,
        flops_per_second=options.flops and options.flops / median,
        on_host=kernel.is_host,
        repeat=kernel.case.repeat,
        threads=options.threads,
        cold=options.cold,
        notes=tuple(note for note, applies in notes.items() if applies),
    )


def compare_timings(
    context: Context, other: OtherImplementation, options: TimingOptions, max_ratio: float | None
) -> list[Comparison]:
    """Time the operator and `other` alternately on each route, and enforce `max_ratio`."""
    require_finite(max_ratio=max_ratio, allow_zero=False)
    wrt = select_gradient_inputs(context) if options.backward else []

    def compare_route(kernel: Kernel) -> Comparison:
        this = Subject(context, kernel, wrt, options.cold)
        baseline = Subject(other.context, other.build_kernel_for(kernel), wrt, options.cold)
        if not baseline.kernel.is_host:
            with baseline.kernel.activate():
                baseline.kernel.require_work_on_place(options.backward)
        if is_timing_off():
            this.take_samples([1])
            baseline.take_samples([1])
        else:
            _sample_pairs(this, baseline, options.iters, max_ratio)
        ratio, low, high, by_total = statistics.compute_paired_ratio(this.samples, baseline.samples)
        comparison = Comparison(
            ratio=ratio,
            interval=(low, high),
            verdict=classify_ratio(low, high) if len(this.samples) >= MIN_PAIRS else "inconclusive",
            this=_make_measurement(this, options),
            other=_make_measurement(baseline, options),
            by_total=by_total,
        )
        context.record.measurements.append(comparison.this)
        context.record.comparisons.append(comparison)
        print(comparison.this, comparison.other, comparison, sep="\n")
        return comparison

    with (
        other.configured(),
        _limit_threads(options.threads, [context.backend, other.context.backend]),
    ):
        comparisons = context.on_each_route(compare_route, timing=True, phase=options.phase)
    if max_ratio:
        for comparison in comparisons:
            _require_ratio(context, comparison, max_ratio)
    return comparisons


def _sample_pairs(
    this: Subject, baseline: Subject, iters: int | None, max_ratio: float | None
) -> None:
    """Time pairs in random order, on new tensors each round, so drift and layout affect both."""
    batches = {side: _calibrate_batch(side)[0] for side in (this, baseline)}
    start_time, round_count = perf_counter(), 0

    def is_budget_exhausted() -> bool:
        if iters:
            return len(this.samples) >= iters
        return (
            len(this.samples) >= MIN_PAIRS
            and perf_counter() - start_time > COMPARISON_BUDGET_SECONDS
        )

    while not is_budget_exhausted():
        for is_this_first in this.context.rng.permutation(SAMPLES_PER_ROUND) % 2:
            for side in (this, baseline) if is_this_first else (baseline, this):
                batch = 1 if iters and side.kernel.is_host else batches[side]
                # Batch sizes vary, or a periodic stall might always be in the priming call.
                side.take_samples(
                    [batch + int(is_this_first) if batch > 1 else 1], with_priming_call=batch > 1
                )
            if is_budget_exhausted():
                return
        round_count += 1
        if not iters and round_count >= MIN_ROUNDS and _is_decided(this, baseline, max_ratio):
            return
        for side in (this, baseline) if round_count % 2 else (baseline, this):
            side.rebind_tensors()


def _is_decided(this: Subject, baseline: Subject, max_ratio: float | None) -> bool:
    _, low, high, _ = statistics.compute_paired_ratio(this.samples, baseline.samples)
    if classify_ratio(low, high) == "inconclusive" or low <= (max_ratio or 0) < high:
        return False
    limit = max(max_ratio or 1.0, high)
    return not statistics.may_hide_stalls(this.samples, baseline.samples, limit)


def _require_ratio(context: Context, comparison: Comparison, max_ratio: float) -> None:
    low, high = comparison.interval
    if is_timing_off():
        context.record_skip(TimingReason.TIMING_OFF)
    elif len(comparison.this.samples) < MIN_PAIRS:
        raise CannotVerify(
            Unverified(TimingReason.TOO_FEW_PAIRS, comparison=comparison, min_pairs=MIN_PAIRS)
        )
    elif comparison.verdict == "same" and max_ratio >= 1:
        return  # the remaining difference may be due to the tensors' addresses
    elif low > max_ratio:
        raise CheckFailure(MaxRatioExceeded(comparison, max_ratio))
    elif comparison.ratio > max_ratio or high > max_ratio * (1 + NOISE_BAND):
        raise CannotVerify(
            Unverified(TimingReason.UNCERTAIN_RATIO, comparison=comparison, max_ratio=max_ratio)
        )


@contextmanager
def _limit_threads(threads: int | None, backends: Sequence[Backend]) -> Iterator[None]:
    with ExitStack() as stack:
        if threads:
            from threadpoolctl import threadpool_limits

            for backend in backends:
                stack.enter_context(backend.limit_threads(threads))
            stack.enter_context(threadpool_limits(threads))
        yield
