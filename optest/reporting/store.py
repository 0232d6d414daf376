"""Results on disk: JSON Lines, one file for each process, one line as a check starts and ends."""

from __future__ import annotations

import itertools
import json
import math
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import attrs

from optest.errors import DeclarationError
from optest.execution.records import Record
from optest.reporting.migration import migrate_row
from optest.reporting.schema import Row, is_record

VERSION = 1
JSON_SCALARS = {str, int, bool, type(None)}
_serials = itertools.count()


class ResultsError(Exception):
    """Results that cannot be read."""


@cache
def _get_process_name(pid: int) -> str:
    return f"{pid}-{uuid.uuid4().hex[:12]}"  # workers on other hosts may share the directory


class Entry:
    """One check's lines. Each is a single append, so a crash loses nothing that has ended."""

    def __init__(self, directory: str) -> None:
        self.directory, self.serial = directory, next(_serials)

    def write(self, record: Record, environment: Row) -> None:
        try:
            append_rows(
                self.directory, [{**make_row(record), "environment": environment}], self.serial
            )
        except OSError as error:
            raise DeclarationError(f"OPTEST_RESULTS cannot be written: {error}") from None


def make_row(record: Record) -> Row:
    # The failure types import NumPy, which the commands that only read results do not need.
    from optest.reporting.signatures import build_signatures

    reasons = {str(skip): str(skip.reason) for skip in record.skips}
    fields = record.as_dict()
    fields["skip_reasons"] = [reasons[text] for text in fields["not_checked"]]
    fields["failures"] = build_signatures(record.failure) if record.failure else []
    row: Row = _convert_to_json(fields)
    return row


def append_rows(directory: str | Path, rows: Iterable[Row], serial: int | None = None) -> None:
    """Add rows to this process's file, in one write."""
    process, now = _get_process_name(os.getpid()), round(time.time(), 3)
    lines = []
    for row in rows:
        number = next(_serials) if serial is None else serial
        stored_row = {"version": VERSION, "process": process, "serial": number, "time": now, **row}
        lines.append(json.dumps(stored_row, separators=(",", ":"), default=str) + "\n")
    os.makedirs(directory, exist_ok=True)
    with open(os.path.join(directory, f"optest-{process}.jsonl"), "ab") as file:
        file.write("".join(lines).encode())


def is_timed(measurement: Row) -> bool:
    """Return whether a measurement is a timing, and not one cold call."""
    return bool(measurement.get("is_timed", True))


def _convert_to_json(value: Any) -> Any:
    if type(value) in JSON_SCALARS:
        return value
    if getattr(value, "shape", None) == ():  # a NumPy scalar
        value = value.item()
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    if attrs.has(type(value)):
        value = attrs.asdict(value, recurse=False)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _convert_to_json(each) for key, each in value.items()}
    return [_convert_to_json(each) for each in value] if isinstance(value, (list, tuple)) else value


def read_rows(paths: Iterable[Path]) -> tuple[list[Row], list[str]]:
    """Return the last row of each check, and the invalid lines. An unfinished check has crashed."""
    rows: dict[tuple[str, int], Row] = {}
    problems: list[str] = []
    for file in _list_files(paths):
        for row in _read_rows(file, problems):
            key = (row["process"], row["serial"])
            if row["status"] != "started":
                rows[key] = row
            elif key not in rows:
                rows[key] = {**row, "status": "crash", "message": "the process ended in this check"}
    return list(rows.values()), problems


def stream_rows(directory: Path) -> Iterator[Row]:
    """Yield the valid rows in `directory`, without holding them all in memory."""
    for path in sorted(directory.glob("*.jsonl")):
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for line in file:
                with suppress(ValueError):
                    yield _parse_row(line)


def _list_files(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        files = sorted(path.rglob("*.jsonl")) if path.is_dir() else [path]
        if not files or not path.exists():
            raise ResultsError(f"{path}: no results here; run tests with OPTEST_RESULTS set to it")
        yield from files


def _read_rows(file: Path, problems: list[str]) -> list[Row]:
    """Read from the end, so that the first line of a check that has ended need not be parsed."""
    lines = file.read_text("utf-8-sig", errors="replace").split("\n")
    rows: list[Row] = []
    skipped: list[str] = []
    environment: Row = {}
    ended = None
    for number, line in reversed(list(enumerate(lines, 1))):
        identity = line.partition(',"time":')[0]  # the version, process and serial
        if identity == ended or not line.strip():
            continue
        try:
            row = _parse_row(line)
        except ResultsError as error:
            raise ResultsError(f"{file}:{number}: {error}") from None
        except ValueError as error:
            skipped.append(f"{file}:{number}: skipped a line that is {error}")
            continue
        if row["environment"] != environment:
            environment = row["environment"]
        row["environment"] = environment  # shared, since they are half of the memory
        ended = None if row["status"] == "started" else identity
        rows.append(row)
    problems += reversed(skipped)
    return rows[::-1]


def _parse_row(line: str) -> Row:
    try:
        row: Row = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("truncated, or not UTF-8") from None
    if type(row) is dict and type(row.get("version")) is int and row["version"] > VERSION:
        raise ResultsError(f"format {row['version']} needs a newer optest")
    if not is_record(row):
        raise ValueError("not an optest record")
    migrate_row(row)
    return row
