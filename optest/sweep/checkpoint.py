"""The file that marks a sweep as unfinished, and decides whether a later sweep may resume it.

A sweep locks its checkpoint while it runs and deletes it when it finishes. So a checkpoint that
exists and is not locked belongs to an interrupted sweep, however that process ended.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TextIO

from optest.sweep.fingerprint import Fingerprint, list_changes


class Checkpoint(NamedTuple):
    run_id: str  # stored with each line's result; a resumed sweep keeps it
    is_resumed: bool = False
    changes: Sequence[str] = ()  # the components that prevent resuming an interrupted sweep


@contextmanager
def open_checkpoint(
    path: Path, fingerprints: Sequence[Fingerprint], may_resume: bool
) -> Iterator[Checkpoint]:
    """Hold the checkpoint at `path`, and delete it unless the body raises.

    `fingerprints` has one entry for each host that checks lines.
    """
    new_run_id = uuid.uuid4().hex[:16]
    with path.open("a+", encoding="utf-8") as file:
        if not _try_lock(file):  # the same sweep is running in another process
            yield Checkpoint(new_run_id)
            return
        run_id, changes = _compare_stored(file, fingerprints) if may_resume else ("", [])
        if run_id and not changes:
            yield Checkpoint(run_id, is_resumed=True)
        else:
            file.truncate(0)
            json.dump({"run_id": new_run_id, "fingerprints": fingerprints}, file)
            file.flush()
            yield Checkpoint(new_run_id, changes=changes)
        file.truncate(0)  # another process may have opened the file and not yet locked it
        path.unlink(missing_ok=True)


def _try_lock(file: TextIO) -> bool:
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # some file systems have no locks
    return True


def _compare_stored(file: TextIO, fingerprints: Sequence[Fingerprint]) -> tuple[str, list[str]]:
    """Return the stored run id, or "" if there is none, and the components that have changed."""
    file.seek(0)
    with suppress(ValueError, KeyError, TypeError, AttributeError):  # empty or corrupted
        stored = json.load(file)
        changes: set[str] = set()
        for new in fingerprints:  # a cluster may have lost hosts, so one match is enough
            differences = [list_changes(old, new) for old in stored["fingerprints"]]
            closest = min(differences, key=len)
            changes.update(closest)
        return str(stored["run_id"]), sorted(changes)
    return "", []
