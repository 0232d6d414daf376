"""Reduces the stored results of a line that was swept several times to its newest verdict."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from optest.reporting.lines import METADATA_KEY, NO_CHECK, get_line_metadata, iterate_lines
from optest.reporting.schema import Row

SUPERSEDED = "superseded"  # marks an older timing in memory; it is never stored


def select_newest_verdicts(rows: Sequence[Row]) -> list[Row]:
    """Return `rows` with one group of records for each swept line. Other records are unchanged.

    Superseded timings are appended with the `SUPERSEDED` flag, because `optest compare` takes each
    run of a timer as one observation.
    """
    results = list(iterate_lines(rows))
    histories: list[list[list[Row]]] = []  # the results of each line, newest first
    by_identity: dict[tuple[str, ...], list[list[Row]]] = {}
    for result in reversed(sorted(results, key=_get_time)):
        identities = _list_identities(result)
        history = next((by_identity[each] for each in identities if each in by_identity), [])
        if not history:
            histories.append(history)
        history.append(result)
        by_identity.update(dict.fromkeys(identities, history))
    replacements: dict[int, list[Row]] = {}
    timings = []
    for newest, *older in histories:
        retained: list[Row] = []
        for result in older:
            unrepeated = list(_find_unrepeated_rows(result, [*retained, *newest]))
            retained[:0] = map(_strip_line_metadata, unrepeated)
            for row in result:
                replacements[id(row)] = []
                if row["measurements"] and row["status"] == "pass" and row not in unrepeated:
                    timings.append({**_strip_line_metadata(row), SUPERSEDED: True})
        if retained:
            replacements[id(newest[0])] = [*retained, newest[0]]
    return [each for row in rows for each in replacements.get(id(row), (row,))] + timings


def _get_time(result: Sequence[Row]) -> float:
    time = result[-1].get("time")
    return time if isinstance(time, (int, float)) else 0


def _list_identities(result: Sequence[Row]) -> list[tuple[str, ...]]:
    """A recorded call is also identified by its recording, or by the path that a new one took."""
    text, metadata = result[-1]["test"], get_line_metadata(result)
    if "order" not in metadata:
        return [(text,)]
    path = metadata["source"].rpartition(":")[0]
    return [(text, str(metadata.get("recording"))), (text, path, metadata["caller"])]


def _find_unrepeated_rows(older: Sequence[Row], newer: Sequence[Row]) -> Iterator[Row]:
    """Yield the rows of `older` whose place or check the newer sweeps did not select.

    Without them, a pass on the CPU would hide a failure on a device.
    """
    if newer[-1]["check"] == NO_CHECK:
        return
    # The key covers --checks. Under one key, a check that is absent no longer applies.
    keys = [get_line_metadata(rows).get("key") for rows in (older, newer)]
    checks, places = {row["check"] for row in newer}, set[str]().union(*map(_get_places, newer))
    for row in older:
        is_other_check = keys[0] != keys[1] and row["check"] not in checks
        if row["check"] != NO_CHECK and (is_other_check or not _get_places(row) <= places):
            yield row


def _get_places(row: Row) -> set[str]:
    return {*row["places"], *(row.get("coverage") or ())}


def _strip_line_metadata(row: Row) -> Row:
    """Copy `row` without the entry that marks the last record of a line."""
    if type(row.get("details")) is not dict:
        return row
    return {**row, "details": {k: v for k, v in row["details"].items() if k != METADATA_KEY}}
