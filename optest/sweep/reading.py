"""Reads the jobs of a call list or a recording, in one pass and in bounded memory."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from optest.errors import DeclarationError
from optest.sweep.jobs import Job
from optest.sweep.notation import MAX_LINE_LENGTH
from optest.sweep.recording import Recording

STORED_PREFIX_LENGTH = 200  # characters of an oversized line that its result keeps
CHUNK_LENGTH = MAX_LINE_LENGTH + 1  # holds the longest valid line and its newline
RECORDING_SIGNATURE = b"\0\0\0\0{"  # at offset 4 of a safetensors file


def read_call_list(path: Path) -> Iterator[Job]:
    """Yield a job for each line that is not blank or a comment. `path` may be a pipe."""
    with path.open("rb") as stream:
        if stream.peek()[4:].startswith(RECORDING_SIGNATURE):
            raise DeclarationError(f"{path}: a recording must be a regular file, not a pipe")
        file = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")
        for line_number, chunk in enumerate(iter(lambda: file.readline(CHUNK_LENGTH), ""), 1):
            job = Job(chunk.strip(), f"{path}:{line_number}")
            if len(chunk.removesuffix("\n")) > MAX_LINE_LENGTH:
                job = _truncate_job(job, _read_line_chunks(file, chunk))
            if job.text and not job.text.startswith("#"):
                yield job


def list_recorded_jobs(path: Path, recording: Recording) -> Iterator[Job]:
    for order, call in enumerate(recording.calls, 1):
        metadata = {"recording": recording.identity, "order": order, "calls": call.calls}
        metadata |= {"module": call.module, "caller": call.caller}
        job = Job(call.line, f"{path}:{order}", str(path.absolute()), call.tensors, metadata)
        yield _truncate_job(job, [call.line]) if len(call.line) > MAX_LINE_LENGTH else job


def _read_line_chunks(file: TextIO, chunk: str) -> Iterator[str]:
    """Yield `chunk` and the remainder of its line, without the newline."""
    while chunk and not chunk.endswith("\n"):
        yield chunk
        chunk = file.readline(CHUNK_LENGTH)
    yield chunk.removesuffix("\n")


def _truncate_job(job: Job, chunks: Iterable[str]) -> Job:
    """Replace an oversized line by its prefix and a digest, which keeps distinct lines distinct."""
    prefix, length, digest = "", 0, hashlib.blake2b(digest_size=8)
    for chunk in chunks:
        prefix = (prefix + chunk).lstrip()[:STORED_PREFIX_LENGTH]
        length += len(chunk)
        digest.update(chunk.encode(errors="replace"))
    return job._replace(
        text=prefix and f"{prefix}... ({length} characters, digest {digest.hexdigest()})",
        error=f"the line is longer than {MAX_LINE_LENGTH} characters",
    )
