"""What the subcommands share."""

from __future__ import annotations

import argparse
import gc
import math
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from optest.reporting import store
from optest.reporting.schema import Row
from optest.reporting.superseding import select_newest_verdicts
from optest.reporting.text import escape_invisible

OK, FAILED, UNUSABLE, INTERRUPTED = 0, 1, 2, 130  # exit codes
MAX_PRINTED_PROBLEMS = 10  # invalid lines


def print_error(text: str) -> None:
    print(f"optest: {escape_invisible(text)}", file=sys.stderr)


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("must be a positive integer")
    return int(text)


def parse_positive_float(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError("must be a positive number")


def disable_garbage_collector() -> ExitStack:
    """Return a context for reading rows. They have no cycles, and collecting doubles the time."""
    stack = ExitStack()
    if gc.isenabled():
        gc.disable()
        stack.callback(gc.enable)
    return stack


def read_results(paths: Sequence[Path], output: Path | None) -> list[Row]:
    if output and output.suffix == ".jsonl":
        raise store.ResultsError(f"{output}: a report is not written over results")
    rows, problems = store.read_rows(paths)
    for problem in problems[:MAX_PRINTED_PROBLEMS]:
        print_error(problem)
    if len(problems) > MAX_PRINTED_PROBLEMS:
        print_error(f"and {len(problems) - MAX_PRINTED_PROBLEMS} more")
    if not rows:
        raise store.ResultsError(f"{', '.join(map(str, paths))}: no records")
    return select_newest_verdicts(rows)
