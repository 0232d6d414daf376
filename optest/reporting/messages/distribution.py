"""The text of the failures and skips of the distribution checks."""

from __future__ import annotations

import math

from optest.comparison.distributions.findings import (
    CountKind,
    CountMismatch,
    Dependence,
    IdenticalCalls,
    Interval,
    LagUnit,
    OutlierDraw,
    Position,
    PositionBias,
    Statistic,
)
from optest.execution.failures.distribution import (
    DistributionMismatch,
    DistributionReason,
    MissingSamplerOutput,
)
from optest.outcomes import format_message
from optest.reporting.messages.templates import register_templates

DRAWS_IN_INTERVAL = (
    "{actual:,} of {total:,} draws are {interval}, and about {expected:,.0f} should be"
)
COUNT_TEMPLATES = {
    CountKind.NAN_DRAWS: "{actual:,} of {total:,} draws are NaN",
    CountKind.INFINITE_DRAWS: "{actual:,} of {total:,} draws are infinite",
    CountKind.DRAWS_IN_BODY: "its body is wrong: " + DRAWS_IN_INTERVAL,
    CountKind.DRAWS_IN_TAIL: "its tails are wrong: " + DRAWS_IN_INTERVAL,
    CountKind.DRAWS_AT_POSITION: "{position} is wrong: " + DRAWS_IN_INTERVAL,
    CountKind.DRAWS_PER_CALL: (
        "{actual_fraction:.3%} of its draws are {interval}, against {expected_fraction:.3%}"
    ),
    CountKind.NONFINITE_CALLS: (
        "{actual:,} of its {total:,} calls give NaN or inf, against {expected:,}"
    ),
    CountKind.DISTINCT_VALUES: (
        "a call has {actual:.4g} distinct values on average, against {expected:.4g}"
    ),
}


@format_message.register
def _format_distribution_mismatch(failure: DistributionMismatch) -> str:
    against = f" than {failure.against}" if failure.against else ""
    subject = f"output {failure.output!r} on {failure.route}"
    return f"{subject} has another distribution{against}: {failure.finding}"


@format_message.register
def _format_missing_sampler_output(failure: MissingSamplerOutput) -> str:
    shape = list(failure.shape)
    return f"{failure.against} gives no result of shape {shape} for {failure.output!r}"


@format_message.register
def _format_count_mismatch(finding: CountMismatch) -> str:
    return COUNT_TEMPLATES[finding.count_kind].format(
        actual=finding.actual,
        expected=finding.expected,
        total=finding.total,
        actual_fraction=finding.actual / finding.total,
        expected_fraction=finding.expected / finding.total,
        interval=finding.interval and _format_interval(finding.interval),
        position=finding.position and _format_position(finding.position),
    )


def _format_interval(interval: Interval) -> str:
    low, high, is_complement = interval
    if math.isinf(low) or math.isinf(high):
        return f"below {high:.4g}" if math.isinf(low) else f"above {low:.4g}"
    return f"{'outside' if is_complement else 'within'} {low:.4g} to {high:.4g}"


def _format_position(position: Position) -> str:
    if position.axis is None:
        return f"element {list(position.indices)}"
    return f"index {position.indices[0]} of axis {position.axis}"


@format_message.register
def _format_outlier_draw(finding: OutlierDraw) -> str:
    return f"its tails are wrong: it drew {finding.value:.4g}, which is far beyond them"


@format_message.register
def _format_position_bias(finding: PositionBias) -> str:
    sampler = "its own" if finding.is_actual_larger else "the other's"
    trend = "larger" if finding.statistic is Statistic.VALUE else "further from their mean"
    return f"at {_format_position(finding.position)}, {sampler} draws tend to be {trend}"


@format_message.register
def _format_dependence(finding: Dependence) -> str:
    if finding.unit is not LagUnit.SHIFT_BETWEEN_CALLS:
        draws = f"{finding.unit.name.lower()} that are {finding.lag} apart"
    elif finding.lag:
        draws = f"successive calls, shifted by {finding.lag} element(s),"
    else:
        draws = "successive calls"
    subject = f"the {finding.statistic.name.lower()}s of {draws}"
    if finding.is_missing:
        return f"{subject} are independent, and in the expected sampler they are not"
    return f"{subject} are not independent"


@format_message.register
def _format_identical_calls(finding: IdenticalCalls) -> str:
    return "it is the same in every call, so calls are not independent"


register_templates(
    {
        DistributionReason.NO_DRAWS: "{route} returns no element to count",
        DistributionReason.VARYING_SHAPE: "the shape of {name!r} differs from call to call",
        DistributionReason.NO_CDF_FOR_OUTPUT: "{name!r}, as a cdf describes only the first result",
        DistributionReason.TOO_FEW_DRAWS: (
            "errors under {resolution:.0%} in a rate, as {draw_count:,} draws cannot show them; "
            "declare a larger result"
        ),
    }
)
