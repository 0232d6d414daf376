"""`optest report`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from optest.cli.common import OK, disable_garbage_collector, parse_positive_int, read_results
from optest.reporting.kernels import read_registry
from optest.reporting.summary import Summary

TERMINAL_ROWS, PAGE_ROWS = 40, 500


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("report", help="summarise results")
    parser.add_argument("results", type=Path, nargs="+", help="directories or .jsonl files")
    parser.add_argument("--html", type=Path, help="also write one offline page here")
    parser.add_argument(
        "--rows",
        type=parse_positive_int,
        help=f"in each table (default: {TERMINAL_ROWS}; {PAGE_ROWS} in HTML)",
    )
    parser.set_defaults(action=_run_report)


def _run_report(args: argparse.Namespace) -> int:
    from optest.reporting import terminal

    with disable_garbage_collector():
        summary = Summary(read_results(args.results, args.html), read_registry(args.results))
        if args.html:
            from optest.reporting.html import write_report

            write_report(args.html, summary, args.rows or PAGE_ROWS)
        terminal.print_report(summary, args.rows or TERMINAL_ROWS)
    return OK
