"""The `optest` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

from optest.cli import compare, info, record, report, sweep
from optest.cli.common import UNUSABLE, print_error
from optest.errors import DeclarationError
from optest.reporting.store import ResultsError
from optest.version import VERSION


def main(argv: Sequence[str] | None = None) -> int:
    args = _build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # CI logs are not always UTF-8
    # A script's own errors keep their tracebacks.
    expected = (
        (DeclarationError,) if args.runs_script else (DeclarationError, ResultsError, OSError)
    )
    try:
        code = int(args.action(args))
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # as from `| head`; Python would raise again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except expected as error:
        print_error(str(error))
    return UNUSABLE


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="optest", description="Sweeps and records operator calls, and reads stored results."
    )
    parser.add_argument("--version", action="version", version=VERSION)
    parser.set_defaults(runs_script=False)
    commands = parser.add_subparsers(required=True, metavar="command")
    for module in (sweep, record, report, compare, info):
        module.add_parser(commands)
    return parser
