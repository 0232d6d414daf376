"""What the timers return."""

from __future__ import annotations

import attrs

from optest.outcomes import format_message

NOISE_BAND = 0.03  # ratios this close to 1 arise from memory layout alone
STALL_RATIO = 1.25  # a larger ratio of the mean to the median is not explained by noise


@attrs.frozen(kw_only=True)
class Measurement:
    """Times are in seconds for one call."""

    operator: str
    phase: str  # "forward" or "backward"
    place: str
    mode: str
    median: float
    interval: tuple[float, float]  # of the median, at 95%
    samples: tuple[float, ...] = attrs.field(repr=False)
    runs: int
    noisy: bool
    device_median: float | None = None  # by device events, where they work
    bytes_per_second: float | None = None
    flops_per_second: float | None = None
    on_host: bool = True
    repeat: int = 1
    threads: int | None = None
    cold: bool = False
    notes: tuple[str, ...] = ()

    @property
    def mean(self) -> float:
        return sum(self.samples) / len(self.samples)

    @property
    def has_stalls(self) -> bool:
        return self.mean > STALL_RATIO * self.median

    def __str__(self) -> str:
        return format_message(self)


@attrs.frozen(kw_only=True)
class Comparison:
    ratio: float  # this ÷ other
    interval: tuple[float, float]  # of the ratio, at 99.9%
    verdict: str  # "faster", "slower", "same" or "inconclusive"
    this: Measurement
    other: Measurement
    by_total: bool = False  # whether the ratio is of total times, as the medians hide stalls

    @property
    def place(self) -> str:
        return self.this.place

    @property
    def mode(self) -> str:
        return self.this.mode

    def __str__(self) -> str:
        return format_message(self)


def format_duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size * 0.9995:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 1e-9:.3g} ns"


def classify_ratio(low: float, high: float, band: float = NOISE_BAND) -> str:
    """Return the verdict for a ratio's interval. A difference must lie wholly outside `band`."""
    if low > 1 + band:
        return "slower"
    if high < 1 / (1 + band):
        return "faster"
    return "same" if low >= 1 / (1 + band) and high <= 1 + band else "inconclusive"
