"""Runs a sweep: queues the lines, resumes, stores each result, and shows its progress."""

from __future__ import annotations

import hashlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from optest.errors import DeclarationError, get_first_line
from optest.execution.failures.sweep import RefusedLine
from optest.execution.results import Status
from optest.reporting import store
from optest.reporting.findings import SweepSummary
from optest.reporting.kernels import save_registry
from optest.reporting.lines import (
    METADATA_KEY,
    NO_CHECK,
    Outcome,
    classify_line,
    get_line_metadata,
    iterate_lines,
)
from optest.reporting.text import escape_invisible
from optest.sweep import recording
from optest.sweep.checkpoint import Checkpoint, open_checkpoint
from optest.sweep.fingerprint import Fingerprint, compute_digest, compute_fingerprint
from optest.sweep.job_queue import JobQueue, open_job_queue
from optest.sweep.jobs import FRAMEWORKS, MAX_ELEMENTS, Job, Settings
from optest.sweep.line_records import make_line_record
from optest.sweep.notation import parse_line
from optest.sweep.pool import LineResult, Pool
from optest.sweep.reading import list_recorded_jobs, read_call_list


class Selection(NamedTuple):
    substrings: Sequence[str] = ()  # a line must contain one of them
    shard: tuple[int, int] = (1, 1)
    max_elements: float = MAX_ELEMENTS

    def includes_job(self, job: Job) -> bool:
        has_substring = not self.substrings or any(
            substring in job.text for substring in self.substrings
        )
        return has_substring and job.is_in_shard(*self.shard)


class Sweep:
    """`summary` holds the results of the selected lines, including the reused ones."""

    def __init__(
        self, files: Sequence[Path], results: Path, settings: Settings, selection: Selection
    ) -> None:
        self.files = list(dict.fromkeys(files))  # a named pipe cannot be opened a second time
        self.results, self.settings, self.selection = results, settings, selection
        self.summary, self.skip_counts = SweepSummary(), Counter[str]()
        self.line_count = 0  # of the lines that must get a result
        self.reused_count = 0
        self._recording_digests: dict[Path, str] = {}
        self._element_counts: dict[str, int] = {}  # of the lines in progress, by key
        self._run_id = ""

    def run(self, dask_address: str | None = None, may_resume: bool = True) -> None:
        """Store a result for every selected line, or raise."""
        with open_job_queue() as queue:
            self._fill_queue(queue)
            self.results.mkdir(parents=True, exist_ok=True)
            if not self.line_count:
                return
            with (
                self._start_pool(dask_address) as (pool, fingerprints),
                open_checkpoint(self._get_checkpoint_path(), fingerprints, may_resume) as state,
            ):
                save_registry(self.results, pool.description["kernels"])
                self._resume(state, queue)
                with _show_progress(self) as self._update_progress:
                    for result in pool.run(self._filter_jobs(queue)):
                        self._store_result(result)
                if missing_count := self.line_count - self.summary.line_count:
                    raise DeclarationError(f"{missing_count} line(s) got no result")
        self._require_unchanged_recordings()

    def _fill_queue(self, queue: JobQueue) -> None:
        importable = {*FRAMEWORKS, *(name.partition(".")[0] for name in self.settings.modules)}
        packages = set()
        for path in self.files:
            for job in filter(self.selection.includes_job, self._read_jobs(path)):
                self.line_count += queue.add_job(job.compute_key(self.settings), job)
                if "(" in job.text and not job.error:
                    packages |= {job.text.partition(".")[0]} & importable
        self.settings = self.settings._replace(packages=sorted(packages))

    def _read_jobs(self, path: Path) -> Iterator[Job]:
        if not path.is_file() or not recording.is_recording(path):
            return read_call_list(path)
        self._recording_digests[path] = _hash_file(path)
        content = recording.read(path)
        for description, count in content.not_captured.items():
            self.skip_counts[f"not captured: {description}"] += count
        return list_recorded_jobs(path, content)

    def _require_unchanged_recordings(self) -> None:
        """Workers read a recording's tensors from its path throughout the sweep."""
        for path, digest in self._recording_digests.items():
            if _hash_file(path) != digest:
                raise DeclarationError(f"{path} changed during the sweep; run the sweep again")

    @contextmanager
    def _start_pool(self, dask_address: str | None) -> Iterator[tuple[Any, list[Fingerprint]]]:
        """Yield a pool or a cluster, and the fingerprint of each of its hosts."""
        inputs = {"a recording": compute_digest([*self._recording_digests.values()])}
        if dask_address:
            from optest.sweep.cluster import connect_cluster

            with connect_cluster(self.settings, dask_address) as cluster:
                yield cluster, [each | inputs for each in cluster.fingerprints]
        else:
            with Pool(self.settings) as pool:
                yield pool, [compute_fingerprint(self.settings, pool.description) | inputs]

    def _get_checkpoint_path(self) -> Path:
        """Each shard or other selection of lines has its own checkpoint."""
        paths = [str(path.absolute()) for path in self.files]
        return self.results / f"sweep-{compute_digest([paths, self.selection])}.checkpoint"

    def _resume(self, checkpoint: Checkpoint, queue: JobQueue) -> None:
        self._run_id = checkpoint.run_id
        if checkpoint.changes:
            changes = ", ".join(checkpoint.changes)
            _print_message(f"not resuming the interrupted sweep, because of a change in {changes}")
        if not checkpoint.is_resumed:
            return
        for rows in iterate_lines(store.stream_rows(self.results)):
            metadata = get_line_metadata(rows)
            # A refused line is read again, so that it is printed with its current line number.
            is_refused = classify_line(rows) is Outcome.REFUSED
            is_reusable = metadata.get("run") == self._run_id and not is_refused
            if is_reusable and (job := queue.pop_job(str(metadata.get("key")))):
                metadata["source"] = job.source
                self.summary.add_line(rows)
                self.reused_count += 1
        _print_message(
            f"resuming an interrupted sweep: reused {self.reused_count} of {self.line_count} "
            "line(s); --no-resume checks all of them"
        )

    def _filter_jobs(self, queue: JobQueue) -> Iterator[Job]:
        """Yield the jobs that need a worker; refuse or skip the others."""
        for job in queue:
            try:
                element_count = _count_elements(job)
            except DeclarationError as error:
                record = make_line_record(
                    job.text, Status.ERROR, RefusedLine(job.source, str(error))
                )
                self._store_result(
                    LineResult(job, [{**store.make_row(record), "environment": {}}], {})
                )
                continue
            if element_count > self.selection.max_elements:
                self.skip_counts[f"over --max-elements {self.selection.max_elements:.0f}"] += 1
                self.line_count -= 1
            else:
                self._element_counts[job.compute_key(self.settings)] = element_count
                yield job

    def _store_result(self, result: LineResult) -> None:
        job, rows, metadata = result
        key = job.compute_key(self.settings)
        metadata |= {"key": key, "run": self._run_id, "source": job.source}
        metadata["elements"] = self._element_counts.pop(key, 0)
        rows[-1]["details"][METADATA_KEY] = {**metadata, **(job.metadata or {})}
        store.append_rows(self.results, rows)
        self.summary.add_line(rows)
        if rows[-1]["check"] == NO_CHECK and rows[-1]["status"] == Status.ERROR:
            _print_message(rows[-1]["message"])
        self._update_progress()


def _count_elements(job: Job) -> int:
    """Parse the line. Every failure is a `DeclarationError`, so that it affects only this line."""
    if job.error:
        raise DeclarationError(job.error)
    try:
        return parse_line(job.text).element_count
    except DeclarationError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {get_first_line(error)}"
        raise DeclarationError(f"the line cannot be parsed ({cause})") from None


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _print_message(text: str) -> None:
    print(f"optest: {escape_invisible(text)}", file=sys.stderr)


@contextmanager
def _show_progress(sweep: Sweep) -> Iterator[Callable[[], None]]:
    """Yield the function that updates the progress bar, which only a terminal displays."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task, summary = bar.add_task(""), sweep.summary
        yield lambda: bar.update(
            task,
            total=sweep.line_count,
            completed=summary.line_count,
            description=f"{len(summary.groups)} findings",
        )
