"""The distinct jobs of a sweep, in a temporary database so that memory does not grow with them."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from optest.sweep.jobs import Job


class JobQueue:
    """Iterates in insertion order. It must not be modified during iteration."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("CREATE TABLE jobs (key TEXT UNIQUE, job TEXT)")

    def add_job(self, key: str, job: Job) -> bool:
        """Queue `job` unless `key` is already queued. Return whether it was added."""
        statement = "INSERT OR IGNORE INTO jobs VALUES (?, ?)"
        return self._database.execute(statement, (key, json.dumps(job))).rowcount == 1

    def pop_job(self, key: str) -> Job | None:
        row = self._database.execute("SELECT job FROM jobs WHERE key = ?", (key,)).fetchone()
        self._database.execute("DELETE FROM jobs WHERE key = ?", (key,))
        return Job(*json.loads(row[0])) if row else None

    def __iter__(self) -> Iterator[Job]:
        for (serialized,) in self._database.execute("SELECT job FROM jobs ORDER BY rowid"):
            yield Job(*json.loads(serialized))


@contextmanager
def open_job_queue() -> Iterator[JobQueue]:
    try:
        # With an empty name, SQLite spills to an unlinked file when its page cache is full.
        with closing(sqlite3.connect("")) as database:
            yield JobQueue(database)
    except sqlite3.Error as error:
        raise OSError(f"cannot store the sweep's lines under TMPDIR: {error}") from None
