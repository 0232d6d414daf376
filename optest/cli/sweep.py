"""`optest sweep`."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from optest.cli.common import (
    FAILED,
    INTERRUPTED,
    OK,
    parse_positive_float,
    parse_positive_int,
    print_error,
)
from optest.errors import DeclarationError, make_unknown_name_error
from optest.reporting.kernels import read_registry
from optest.reporting.lines import Outcome
from optest.sweep import jobs

CHECK_ALIASES = {
    **dict.fromkeys(("stability", "output_stability"), jobs.STABILITY),
    **dict.fromkeys(("grad", "gradients"), jobs.GRAD),
    **dict.fromkeys(("edge_cases", "edges"), jobs.EDGES),
    "transforms": jobs.TRANSFORMS,
    "timing": jobs.TIMING,
}
DEFAULT_ROW_COUNT = 10  # findings, and rows in each table


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "sweep",
        help="check the calls that files list, or that were recorded",
        epilog="Exits with 1 if a line failed or was refused, and with 2 if the sweep could not "
        "finish or no line got a verdict.",
    )
    add = parser.add_argument
    add("files", type=Path, nargs="+", metavar="FILE", help="one call a line, or a recording")
    add("--results", type=Path, required=True, metavar="DIR", help="to store in, and resume from")
    add("--no-resume", action="store_true", help="check every line, even after an interruption")
    add(
        "--checks",
        **_make_list_option("edge_cases, transforms or timing to add; stability or grad alone"),
    )
    add(
        "--places",
        **_make_list_option("such as cpu,gpu (default: the CPU and each kind of accelerator)"),
    )
    add("--module", **_make_list_option("your own, whose functions a line may name"))
    add("--backend", default="", help="of those functions, if it is ambiguous")
    add("-k", action="append", default=[], metavar="TEXT", help="only the lines that contain it")
    add(
        "--max-elements",
        type=parse_positive_float,
        default=jobs.MAX_ELEMENTS,
        help="in the inputs of a line",
    )
    add(
        "-n",
        type=parse_positive_int,
        default=0,
        help="workers (default: one for each core, or each device)",
    )
    add(
        "--shard",
        type=_parse_shard,
        default=(1, 1),
        metavar="I/N",
        help="only that part, from 1/N on",
    )
    add("--dask", metavar="ADDRESS", help="of a Dask scheduler, whose hosts do the work")
    add(
        "--timeout",
        type=parse_positive_float,
        default=jobs.Settings().timeout,
        help="seconds for each run",
    )
    add("--memory", type=parse_positive_float, default=0.0, metavar="GB", help="for each worker")
    add(
        "--rows",
        type=parse_positive_int,
        default=DEFAULT_ROW_COUNT,
        help="findings and table rows to print",
    )
    parser.set_defaults(action=_run_sweep)


def _make_list_option(help: str) -> dict[str, Any]:
    """Describe an option that takes comma-separated names and may be repeated."""
    return {
        "action": "extend",
        "type": _split_names,
        "default": [],
        "metavar": "NAMES",
        "help": help,
    }


def _split_names(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _parse_shard(text: str) -> tuple[int, int]:
    if (match := re.fullmatch(r"(\d+)/(\d+)", text)) and 1 <= int(match[1]) <= int(match[2]):
        return int(match[1]), int(match[2])
    raise argparse.ArgumentTypeError("must be like 1/4, from 1/4 to 4/4")


def _resolve_checks(names: Sequence[str]) -> list[str]:
    for name in names:
        if name not in CHECK_ALIASES:
            raise make_unknown_name_error("check", name, CHECK_ALIASES)
    selected = {CHECK_ALIASES[name] for name in names}
    return sorted(
        selected
        if selected.intersection(jobs.DEFAULT_CHECKS)
        else {*selected, *jobs.DEFAULT_CHECKS}
    )


def _run_sweep(args: argparse.Namespace) -> int:
    from optest.reporting import terminal
    from optest.sweep.running import Selection, Sweep

    places = args.places or _split_names(os.environ.get("OPTEST_PLACES", ""))
    settings = jobs.Settings(
        _resolve_checks(args.checks), places, args.module, args.backend,
        workers=args.n, timeout=args.timeout, memory_gb=args.memory,
    )  # fmt: skip
    selection = Selection(args.k, args.shard, args.max_elements)
    sweep = Sweep(args.files, args.results, settings, selection)
    try:
        sweep.run(args.dask, may_resume=not args.no_resume)
    except KeyboardInterrupt:
        print_error(
            f"stopped after {sweep.summary.line_count} lines; the same command resumes the sweep"
        )
        return INTERRUPTED
    terminal.print_sweep(sweep.summary, read_registry([args.results]), args.rows, sweep.skip_counts)
    if sweep.reused_count:
        print(f"reused {sweep.reused_count} line(s) from an interrupted sweep")
    if sweep.summary.has_failed:
        return FAILED
    if not sweep.summary.outcomes[Outcome.PASSED]:
        raise DeclarationError("no line got a verdict, so nothing was checked")
    return OK
