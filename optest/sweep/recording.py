"""The file that holds a program's calls. docs/sweep.md describes the format."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optest.arrays.dtypes import Array
from optest.errors import DeclarationError
from optest.reporting.output_files import (
    is_special_file,
    replace_atomically,
    translate_write_errors,
    validate_output_path,
)

VERSION = 1
METADATA_KEY = "optest"
LENGTH_BYTES = 8  # a safetensors file starts with the length of its header, which is JSON
MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors
FILE_MODE = 0o600  # a recording contains the user's weights and data


class RecordedCall(NamedTuple):
    line: str
    tensors: Sequence[str | None]  # the key of each tensor's bytes; None if they were not stored
    calls: int  # how often the program made it
    module: str  # the module of the first call
    caller: str  # the file and line of the first call


class Recording(NamedTuple):
    calls: Sequence[RecordedCall]  # in the order in which each was first made
    not_captured: Mapping[str, int]
    identity: str  # random, so that a sweep never resumes from another recording's results


def is_recording(path: Path) -> bool:
    """Distinguish a recording from text, whose first bytes imply a header of over 4 GB."""
    with path.open("rb") as file:
        return file.read(LENGTH_BYTES + 1)[LENGTH_BYTES // 2 :] == b"\0\0\0\0{"


def validate_path(path: Path) -> None:
    """Raise `DeclarationError` unless a recording can be written to `path` without data loss."""
    with translate_write_errors(path):
        if is_special_file(path):
            raise DeclarationError(f"{path} cannot be written: it is not a regular file")
        validate_output_path(path, "a recording", _has_recording_metadata)
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()


def _has_recording_metadata(path: Path) -> bool:
    """Distinguish a recording, even one with truncated tensors, from other safetensors files."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(LENGTH_BYTES), "little")
        try:
            header = json.loads(file.read(header_size)) if header_size <= MAX_HEADER_BYTES else {}
            return METADATA_KEY in header["__metadata__"]
        except (KeyError, TypeError, ValueError, RecursionError):
            return False


def write(path: Path, recording: Recording, tensors: Mapping[str, Array]) -> None:
    """Write `path` atomically with `FILE_MODE`, or raise `DeclarationError`."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    calls = [call._asdict() for call in recording.calls]
    metadata = {"version": VERSION, **recording._asdict(), "calls": calls}
    raw = {key: data.reshape(-1).view(np.uint8) for key, data in tensors.items()}
    validate_path(path)  # the recorded program may have created it
    with translate_write_errors(path), replace_atomically(path, FILE_MODE) as temporary_path:
        try:
            save_file(raw, temporary_path, {METADATA_KEY: json.dumps(metadata)})
        except SafetensorError as error:  # which wraps I/O errors too
            raise OSError(str(error)) from None


def read(path: Path) -> Recording:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            metadata = json.loads((file.metadata() or {})[METADATA_KEY])
        if metadata["version"] > VERSION:
            raise DeclarationError(f"{path}: format {metadata['version']} needs a newer optest")
        calls = [*map(_parse_call, metadata["calls"])]
        return Recording(calls, dict(metadata["not_captured"]), str(metadata["identity"]))
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise DeclarationError(f"{path}: not a complete optest recording ({error})") from None


def _parse_call(metadata: Mapping[str, Any]) -> RecordedCall:
    keys = [key and str(key) for key in metadata["tensors"]]
    return RecordedCall(
        str(metadata["line"]),
        keys,
        int(metadata["calls"]),
        str(metadata["module"]),
        str(metadata["caller"]),
    )


def read_tensor_bytes(path: str, keys: Sequence[str | None]) -> list[Array | None]:
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        return [file.get_tensor(key) if key else None for key in keys]
