"""`optest compare`."""

from __future__ import annotations

import argparse
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from optest.cli.common import (
    FAILED,
    OK,
    disable_garbage_collector,
    parse_positive_int,
    read_results,
)
from optest.execution.measurements import NOISE_BAND, format_duration
from optest.reporting import store
from optest.reporting.baseline import Change, Gate
from optest.reporting.output_files import append_text, validate_output_path
from optest.reporting.schema import Row
from optest.reporting.summary import format_problem_cells
from optest.reporting.text import escape_invisible, escape_markdown
from optest.reporting.verdicts import VerdictChanges

GATE_HEADER = ("timing", "old", "new", "new/old", "interval", "runs", "verdict")
FAULT_HEADER = ("status", "test", "check", "dtype", "cause")
SUMMARY_HEADING = "### optest: "
MARKDOWN_SUFFIXES = (".md", ".markdown")
MAX_NOTES = 20  # of each kind


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    total: int


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "compare",
        help="gate on new faults and on timings",
        epilog="Exits with 1 on a new fault, a regression or a broken timer, and with 2 if "
        "nothing can be compared.",
    )
    for side in ("old", "new"):
        parser.add_argument(side, type=Path, help="a directory with one or more runs, or a file")
    parser.add_argument(
        "--threshold",
        type=_parse_fraction,
        default=NOISE_BAND,
        help="the slowdown to allow (default: 0.03)",
    )
    parser.add_argument(
        "--rows",
        type=parse_positive_int,
        default=100,
        help="to show, or all that are slower (default: 100)",
    )
    parser.add_argument("--markdown", type=Path, help="append a summary to this file")
    parser.set_defaults(action=_run_compare)


def _parse_fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError("must be from 0 to 1; 0.05 is 5%")


def _run_compare(args: argparse.Namespace) -> int:
    from optest.reporting import terminal

    with disable_garbage_collector():
        old, new = (read_results([side], args.markdown) for side in (args.old, args.new))
        gate, verdicts = Gate(old, new, args.threshold), VerdictChanges(old, new)
    if args.markdown:
        validate_output_path(args.markdown, "a Markdown file", _is_markdown_file)
    _require_common_results(gate, verdicts)
    counts = Counter(change.verdict for change in gate.changes)
    timings = [
        _format_timing_cells(change) for change in gate.changes[: max(args.rows, counts["slower"])]
    ]
    faults = [_format_fault_cells(row) for row in verdicts.new_faults[: args.rows]]
    tables = [
        Table("New faults", FAULT_HEADER, faults, len(verdicts.new_faults)),
        Table("Timings", GATE_HEADER, timings, len(gate.changes)),
    ]
    counts.update(
        {"broken": len(gate.broken), "missing": len(gate.missing), **verdicts.count_changes()}
    )
    headline = ", ".join(f"{n} {label}" for label, n in counts.items() if n) or "no new faults"
    notes = _list_notes(gate, verdicts)
    if args.markdown:
        append_text(args.markdown, _format_markdown(headline, tables, notes))
    for table in tables:
        terminal.print_table(*table)
    print(*map(escape_invisible, notes), headline, sep="\n")
    return FAILED if gate.has_failed or verdicts.new_faults else OK


def _is_markdown_file(path: Path) -> bool:
    """Return whether `path` is named as Markdown, is GitHub's job summary or has a summary."""
    if path.suffix.lower() in MARKDOWN_SUFFIXES:
        return True
    if os.path.realpath(path) == os.path.realpath(os.environ.get("GITHUB_STEP_SUMMARY", "")):
        return True
    with path.open("rb") as file:  # a summary starts with a blank line
        return file.read(len(SUMMARY_HEADING) + 1).startswith(f"\n{SUMMARY_HEADING}".encode())


def _format_fault_cells(row: Row) -> list[str]:
    status, test, check, message = format_problem_cells(row)
    return [status, test, check, row["dtype"], message]


def _require_common_results(gate: Gate, verdicts: VerdictChanges) -> None:
    """Raise `ResultsError` if no timing is paired, unless neither side has any."""
    if gate.changes or gate.broken or verdicts.new_faults:
        return
    if gate.missing or gate.added or not verdicts.shared:
        raise store.ResultsError(
            "the two sides have no timing in common; both must run the same timers or checks, "
            "under the same test names, and without OPTEST_TIMING=off"
        )


def _format_timing_cells(change: Change) -> list[str]:
    return [
        str(change.key),
        format_duration(change.old),
        format_duration(change.new),
        f"{change.new / change.old:.3f}",
        "{:.3f} to {:.3f}".format(*change.interval),
        "{} and {}".format(*change.runs),
        change.verdict,
    ]


def _list_notes(gate: Gate, verdicts: VerdictChanges) -> list[str]:
    changed = {"fixed": verdicts.fixed, "no longer checked": verdicts.lost}
    return [
        *(f"{row['status']}: {row['test']} {row['check']}" for row in gate.broken),
        *(f"warning: {warning}" for warning in gate.warnings),
        *(f"missing from the new runs: {key}" for key in gate.missing),
        *(f"without a baseline: {key}" for key in gate.added),
        *(
            f"{label}: {row['test']} {row['check']} {row['dtype']}".rstrip()
            for label, rows in changed.items()
            for row in rows[:MAX_NOTES]
        ),
    ]


def _format_markdown(headline: str, tables: Sequence[Table], notes: list[str]) -> str:
    blocks = [f"{SUMMARY_HEADING}{headline}"]
    for title, header, rows, total in tables:
        cells = [header, ["---"] * len(header), *(_escape_cells(header, row) for row in rows)]
        if rows:
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in cells))
        if total > len(rows):
            blocks.append(f"The first {len(rows)} of {total} {title.lower()}.")
    blocks.append("\n".join(f"- {escape_markdown(note)}" for note in notes))
    return "".join(f"\n{block}\n" for block in blocks if block)


def _escape_cells(header: Sequence[str], row: Sequence[str]) -> list[str]:
    """Escape the cells that hold the user's text. A timing's numeric cells need no escaping."""
    return (
        [escape_markdown(row[0]), *row[1:]]
        if header is GATE_HEADER
        else [*map(escape_markdown, row)]
    )
