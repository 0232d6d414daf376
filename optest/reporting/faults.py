"""Decides whether two stored records show the same fault."""

from __future__ import annotations

from typing import NamedTuple

from optest.execution.records import FAILED
from optest.isolation.crash import Crash
from optest.reporting.lines import FAULT_STATUSES
from optest.reporting.schema import Row


class Fault(NamedTuple):
    status: str  # one of FAULT_STATUSES
    edge_case: str = ""
    types: tuple[str, ...] = ()  # empty if unknown, as in a migrated record
    names: frozenset[str] = frozenset()  # likewise

    def includes(self, other: Fault) -> bool:
        return (
            (self.status, self.edge_case) == (other.status, other.edge_case)
            and (self.types == other.types or not (self.types and other.types))
            and (other.names <= self.names or not self.names)
        )


def is_same_fault(old: Row, new: Row) -> bool:
    """Return whether `old` has every failure that `new` has. Both are records of one check."""
    if old["status"] not in FAULT_STATUSES or not set(new["places"]) <= set(old["places"]):
        return False
    # A check stops at its first failure, so a route that it no longer completes has regressed.
    if _get_completed_routes(old, new["places"]) - _get_completed_routes(new, new["places"]):
        return False
    old_phases = _get_failed_phases(old)  # empty in a record that has no `coverage`
    if old_phases and not _get_failed_phases(new) <= old_phases:
        return False
    known_faults = _list_faults(old)
    return all(any(known.includes(fault) for known in known_faults) for fault in _list_faults(new))


def _get_completed_routes(row: Row, places: list[str]) -> set[tuple[str, str]]:
    return {(place, mode) for place, mode in row["routes"] if place in places}


def _get_failed_phases(row: Row) -> set[tuple[str, str]]:
    return {
        (place, phase)
        for place, phases in (row.get("coverage") or {}).items()
        for phase, outcome in phases.items()
        if outcome == FAILED
    }


def _list_faults(row: Row) -> list[Fault]:
    """Make all crashes equal, in a worker or not: one defect may signal, exit or hang."""
    return [
        Fault("crash", each["edge_case"])
        if row["status"] == "crash" or Crash.__name__ in each["types"]
        else Fault(row["status"], each["edge_case"], (*each["types"],), frozenset(each["names"]))
        for each in row["failures"]
    ] or [Fault(row["status"])]
