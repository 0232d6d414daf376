"""`optest record`."""

from __future__ import annotations

import argparse
import runpy
import sys
from pathlib import Path
from typing import Any

from optest.cli.common import OK, parse_positive_float
from optest.errors import DeclarationError
from optest.sweep.jobs import RECORDING_BUDGET_MB


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("record", help="capture the operator calls that a script makes")
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="PATH", help="the recording to write")
    add(
        "--budget",
        type=parse_positive_float,
        default=RECORDING_BUDGET_MB,
        metavar="MB",
        help="for the stored tensors",
    )
    add("script", type=Path, help="a Python file, which is run as by `python`")
    add("arguments", nargs=argparse.REMAINDER, help="for the script")
    parser.set_defaults(action=_run_record, runs_script=True)


def _run_record(args: argparse.Namespace) -> int:
    from optest.sweep.recorder import record

    if not args.script.is_file():
        raise DeclarationError(f"{args.script}: no such script")
    sys.argv[:] = [str(args.script), *args.arguments]
    sys.path.insert(0, str(args.script.resolve().parent))
    with record(args.output, args.budget):
        runpy.run_path(str(args.script), run_name="__main__")
    return OK
