"""The grid of what was checked: a cell for each operator, dtype, place and phase."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from optest.execution.records import BACKWARD, FAILED, FALLBACK, FORWARD, NO_KERNEL
from optest.reporting.schema import Row

PROBLEM_STATUSES = ("crash", "error", "fail", "unverified")
SEVERITY = (*PROBLEM_STATUSES, FALLBACK, NO_KERNEL, "pass", "skip")  # worst first
Column = tuple[str, str, str]  # dtype, place and phase


def get_status_rank(status: str) -> int:
    return SEVERITY.index(status) if status in SEVERITY else 0


def build_grid(rows: Sequence[Row]) -> dict[str, dict[Column, str]]:
    """Find the worst status in each cell; failing operators first."""
    grid: dict[str, dict[Column, str]] = {}
    for row in rows:
        is_timer = row["check"].startswith("timeit")
        for place, phase, status in _iterate_cells(row):
            if is_timer and status in ("pass", "skip"):
                continue  # a timing does not verify the kernel
            cells, column = grid.setdefault(row["operator"], {}), (row["dtype"], place, phase)
            cells[column] = min(cells.get(column, status), status, key=get_status_rank)
    return dict(
        sorted(grid.items(), key=lambda op: (min(map(get_status_rank, op[1].values())), op[0]))
    )


def list_columns(grid: dict[str, dict[Column, str]]) -> list[Column]:
    columns = {column for cells in grid.values() for column in cells}
    return sorted(columns, key=lambda column: (*column[:2], column[2] != FORWARD))


def _iterate_cells(row: Row) -> Iterator[tuple[str, str, str]]:
    status, covered = row["status"], row.get("coverage") or {}
    is_problem = status in PROBLEM_STATUSES
    outcomes = {outcome for phases in covered.values() for outcome in phases.values()}
    for place, phases in covered.items():
        for phase, outcome in phases.items():
            if outcome != FAILED:
                yield place, phase, outcome
            else:  # a check that passed later has ruled the fault out
                yield place, phase, status if is_problem else "pass"
    # The remainder is for a check that ended outside any route, and for records with no `coverage`.
    phase = BACKWARD if row["check"].endswith("_grad") else FORWARD
    is_unexplained = (
        is_problem and FAILED not in outcomes and (status != "unverified" or outcomes <= {"pass"})
    )
    checked = {place for place, _ in row["routes"]}
    for place in row["places"]:
        if is_unexplained:
            yield place, phase, status
        elif place not in covered and not is_problem:
            yield place, phase, status if place in checked else "skip"
