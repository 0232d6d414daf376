"""`optest report --html`: one page that needs no network and runs no script."""

from __future__ import annotations

import math
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from optest.execution.measurements import format_duration
from optest.execution.records import ULP_BINS
from optest.reporting import plotting
from optest.reporting.output_files import validate_output_path, write_text
from optest.reporting.summary import Summary
from optest.reporting.text import escape_invisible

CHART_WIDTH, CHART_HEIGHT = 144, 22
TIME_BINS = 24
DOCTYPE, TITLE = b"<!doctype html>", b"<title>optest report</title>"  # as in page.html
HEADER_BYTES = 1024  # which contain both


class Bar(NamedTuple):
    x: float
    width: float
    height: float


def write_report(path: Path, summary: Summary, limit: int) -> None:
    """Write the page to `path`, unless that would overwrite anything but an earlier report."""
    validate_output_path(path, "an optest report", _is_report)
    write_text(path, render_page(summary, limit))


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    return header.startswith(DOCTYPE) and TITLE in header


def render_page(summary: Summary, limit: int) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "duration": format_duration,
        "visible": escape_invisible,
        "number": _format_number,
    }
    environment.globals |= {"lay_out_bars": _lay_out_bars, "bin_times": _bin_times}
    environment.globals |= {"get_ratio_x": _get_ratio_x, "plotting": plotting}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        summary=summary, limit=limit, width=CHART_WIDTH, height=CHART_HEIGHT, ulp_bins=ULP_BINS
    )


def _format_number(value: Any) -> str:
    return "" if value is None else f"{value:.3g}"


def _lay_out_bars(counts: Sequence[int]) -> list[Bar]:
    """Lay out a histogram. Heights are square roots of counts, so that outliers are visible."""
    width, max_count = CHART_WIDTH / max(len(counts), 1), max([*counts, 1])
    return [
        Bar(i * width, width - 1, round(max(1.5, CHART_HEIGHT * math.sqrt(count / max_count)), 1))
        for i, count in enumerate(counts)
        if count
    ]


def _bin_times(samples: Sequence[float], median: float) -> list[int]:
    """Bin times from half the median to twice it, so that rows are visually comparable."""
    counts = [0] * TIME_BINS
    for sample in samples:
        counts[int(_scale_logarithmically(sample / median, 2) * (TIME_BINS - 0.01))] += 1
    return counts


def _get_ratio_x(ratio: float) -> float:
    return round(3 + _scale_logarithmically(ratio, 4) * (CHART_WIDTH - 6), 1)


def _scale_logarithmically(ratio: float, max_ratio: float) -> float:
    """Map `ratio` from [1 / `max_ratio`, `max_ratio`] to [0, 1], on a log scale."""
    return min(1.0, max(0.0, (math.log(max(ratio, 1e-9), max_ratio) + 1) / 2))
