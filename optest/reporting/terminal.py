"""`optest report` in a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from optest.execution.measurements import format_duration
from optest.reporting.findings import SweepSummary
from optest.reporting.kernels import Registry
from optest.reporting.ranking import Ranking
from optest.reporting.summary import Summary, format_problem_cells
from optest.reporting.text import escape_invisible, format_count

STYLES = {"pass": "green", "faster": "green", "skip": "dim"}
STYLES |= dict.fromkeys(("unverified", "fallback", "no kernel"), "yellow")
STYLES |= dict.fromkeys(("fail", "error", "crash", "slower"), "bold red")


def make_console() -> Console:
    """Make a console that does not wrap logs to 80 columns."""
    console = Console(markup=False, highlight=False, emoji=False)
    return (
        console
        if console.is_terminal
        else Console(markup=False, highlight=False, emoji=False, width=240)
    )


def print_table(
    title: str, header: Sequence[str], rows: Sequence[Sequence[str]], total: int
) -> None:
    if not rows:
        return
    caption = f"the first {len(rows)} of {total}; --rows shows more" if total > len(rows) else None
    table = Table(title=title, title_justify="left", caption=caption, box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(Text(escape_invisible(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_invisible(cell), STYLES.get(cell, "")) for cell in row))
    console = make_console()
    with console.capture() as capture:
        console.print(table)
    print(*(line.rstrip() for line in capture.get().split("\n")[:-1]), sep="\n")


def print_sweep(
    sweep: SweepSummary, registry: Registry, limit: int, skip_counts: Mapping[str, int] = {}
) -> None:
    findings = sweep.findings
    for finding in findings[:limit]:
        row = finding.smallest_row
        print(
            escape_invisible(f"{finding.operator}: {finding.cause} ({finding.line_count} line(s))")
        )
        parts = [f"smallest: {row['test']}", f"from {finding.source}", row["message"], ""]
        print(escape_invisible(textwrap.indent("\n".join([*parts, finding.paste]), "    ")))
    if len(findings) > limit:
        print(f"and {len(findings) - limit} more findings; --rows shows them\n")
    _print_ranking(sweep.ranking, limit)
    for backend, place, registered_count, unchecked in sweep.compute_kernel_coverage(registry):
        checked_count = registered_count - len(unchecked)
        checked = f"{checked_count} of its {registered_count} registered kernels were checked"
        print(escape_invisible(f"{backend} on {place}: {checked}"))
    for text, count in sweep.conventions.items():
        print(escape_invisible(f"{text} ({count} check(s))"))
    for line in sweep.no_verdict_examples:
        print(escape_invisible(f"no verdict, for example: {line}"))
    for reason, count in skip_counts.items():
        print(escape_invisible(f"skipped, {count} time(s): {reason}"))
    print(f"{sweep.format_headline()}; {len(findings)} finding(s)")


def _print_ranking(ranking: Ranking, limit: int) -> None:
    errors = [(o.name, str(o.calls), o.verdict, o.typical_error) for o in ranking.rank_by_error()]
    header = ("operator", "calls", "error", "90% within, ULP")
    print_table("Recorded operators, by error", header, errors[:limit], len(errors))
    times = [
        (operator.name, place, format_duration(operator.seconds[place]), f"{fraction:.1%}")
        for place, operator, fraction in ranking.rank_by_time()
    ]
    header = ("operator", "place", "time", "share")
    print_table("Recorded operators, by time", header, times[:limit], len(times))
    if fault := ranking.first_fault:
        print(escape_invisible(f"the first to go wrong is {fault}"))


def _print_growth(summary: Summary, limit: int) -> None:
    rows = [
        (
            chart.test,
            curve.label,
            f"{chart.axis}^{curve.exponent:.2f}",
            curve.throughput,
            curve.flag,
        )
        for chart in summary.curves
        for curve in chart.curves
    ]
    header = ("test", "of", "time grows as", "at the largest", "")
    print_table("Growth", header, rows[:limit], len(rows))


def print_report(summary: Summary, limit: int) -> None:
    problems = [format_problem_cells(row) for row in summary.problems[:limit]]
    print_table("Problems", ("status", "test", "check", "cause"), problems, len(summary.problems))
    coverage = [
        (operator, *(cells.get(column, "") for column in summary.columns))
        for operator, cells in list(summary.coverage.items())[:limit]
    ]
    header = ("operator", *map("\n".join, summary.columns))
    print_table("Coverage", header, coverage, len(summary.coverage))
    timings = [
        (row["test"], m["operator"], m["phase"], f"{m['place']}/{m['mode']}",
         format_duration(m["median"]) + (" (noisy)" if m["noisy"] else ""))
        for row, m in summary.timings[:limit]
    ]  # fmt: skip
    header = ("test", "operator", "phase", "route", "median")
    print_table("Timings, slowest first", header, timings, len(summary.timings))
    _print_growth(summary, limit)
    comparisons = [
        (row["test"], c["this"]["phase"], "{place}/{mode}".format_map(c["this"]),
         c["other"]["operator"], f"{c['ratio']:.3f}", c["verdict"])
        for row, c in summary.comparisons[:limit]
    ]  # fmt: skip
    header = ("test", "phase", "route", "against", "ratio", "verdict")
    print_table("Comparisons", header, comparisons, len(summary.comparisons))
    skips = [(str(n), operators, reason) for reason, operators, n in summary.not_checked[:limit]]
    print_table("Not checked", ("checks", "operators", "what"), skips, len(summary.not_checked))
    if summary.sweep.line_count:
        print_sweep(summary.sweep, summary.registry, limit)
    counts = ", ".join(
        f"{count} {escape_invisible(status)}" for status, count in summary.counts.items()
    )
    print(f"{format_count(len(summary.rows), 'check')}: {counts}")
