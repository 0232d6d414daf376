"""The text of the timers' measurements, failures and skips."""

from __future__ import annotations

from optest.execution.failures.timing import MaxRatioExceeded, NoBackwardToTime, TimingReason
from optest.execution.measurements import Comparison, Measurement, format_duration
from optest.outcomes import format_message
from optest.reporting.messages.templates import register_templates


@format_message.register
def _format_measurement(measurement: Measurement) -> str:
    name = measurement.operator + ("_grad_op" if measurement.phase == "backward" else "_op")
    has_device_index = measurement.on_host or ":" in measurement.place
    place = measurement.place if has_device_index else f"{measurement.place}:0"
    details = ", ".join(_list_measurement_details(measurement))
    return f"One pass of ({name}) at Place({place}) cost {measurement.median:.9f} s ({details})"


def _list_measurement_details(measurement: Measurement) -> list[str]:
    median, (low, high), run_count = measurement.median, measurement.interval, measurement.runs
    runs = f"{run_count} runs" if run_count > 1 else f"{run_count} run"
    details = [measurement.mode, f"±{(high - low) / 2 / median:.1%} over {runs}"]
    if measurement.has_stalls:
        details.append(f"{format_duration(measurement.mean)} on average")
    if (repeat := measurement.repeat) > 1:
        details.append(f"{format_duration(median / repeat)} for each of {repeat}")
    if measurement.device_median is not None:
        details.append(f"{format_duration(measurement.device_median)} on the device")
    if measurement.bytes_per_second:
        details.append(f"{measurement.bytes_per_second / 1e9:.3g} GB/s")
    if measurement.flops_per_second:
        details.append(f"{measurement.flops_per_second / 1e9:.3g} GFLOP/s")
    if measurement.cold:
        details.append("cold cache")
    if measurement.noisy:
        details.append("noisy")
    return [*details, *measurement.notes]


@format_message.register
def _format_comparison(comparison: Comparison) -> str:
    low, high = comparison.interval
    this, other = sides = comparison.this, comparison.other
    times = " against ".join(format_duration(side.median) for side in sides)
    if comparison.by_total or any(side.has_stalls for side in sides):
        times += f"; {' against '.join(format_duration(side.mean) for side in sides)} on average"
    return (
        f"{this.operator} {this.phase} on {this.place}/{this.mode} takes "
        f"{comparison.ratio:.3f}x [{low:.3f}, {high:.3f}] the time of {other.operator} on "
        f"{other.place}: {comparison.verdict} ({times})"
    )


@format_message.register
def _format_no_backward_to_time(failure: NoBackwardToTime) -> str:
    return f"{failure.route} gives no gradient, so there is no backward to time"


@format_message.register
def _format_max_ratio_exceeded(failure: MaxRatioExceeded) -> str:
    return f"{failure.comparison}, which is over max_ratio={failure.max_ratio}"


register_templates(
    {
        TimingReason.TIMING_OFF: "max_ratio, because OPTEST_TIMING=off",
        TimingReason.TOO_FEW_PAIRS: "{comparison}; max_ratio needs at least {min_pairs} pairs",
        TimingReason.UNCERTAIN_RATIO: "{comparison}, which may be over max_ratio={max_ratio}",
    }
)
