"""Writes a command's output files, without destroying other files or leaving partial output."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from optest.errors import DeclarationError


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` into a `DeclarationError` that names `path`."""
    try:
        yield
    except BrokenPipeError:  # the command handles a closed pipe
        raise
    except OSError as error:
        raise DeclarationError(f"{path} cannot be written: {error.strerror or error}") from None


def is_special_file(path: Path) -> bool:
    """Return whether `path` exists and is no regular file, as a pipe, a device or a directory."""
    return path.exists() and not path.is_file()


def has_content(path: Path) -> bool:
    """Return whether `path` is a regular file that is not empty."""
    return path.is_file() and path.stat().st_size > 0


def validate_output_path(path: Path, kind: str, is_same_kind: Callable[[Path], bool]) -> None:
    """Raise `DeclarationError` if `path` has content that `is_same_kind` does not accept.

    `kind` names the accepted content in the message, such as "a recording".
    """
    with translate_write_errors(path):
        if has_content(path) and not is_same_kind(path):
            raise DeclarationError(
                f"{path} exists and is not {kind}; remove it, or choose another path"
            )
        if path.exists() and not os.access(path, os.W_OK):
            raise DeclarationError(f"{path} cannot be written: it is read-only")


@contextmanager
def replace_atomically(path: Path, mode: int | None = None) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` if the block succeeds.

    The file gets `mode`, or else the mode of the file that it replaces. Until then it is in a
    directory that only the user can enter. If `path` is a symbolic link, its target is replaced.
    """
    target = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(prefix=".optest-", dir=target.parent) as directory:
        temporary_path = Path(directory, "output.part")
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())  # some file systems report a full disk only here
        if mode is not None:
            temporary_path.chmod(mode)
        elif target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)


def write_text(path: Path, text: str) -> None:
    """Replace `path` atomically. A pipe or a device is written directly."""
    with translate_write_errors(path):
        if is_special_file(path):
            path.write_text(text, "utf-8")
            return
        with replace_atomically(path) as temporary_path:
            temporary_path.write_text(text, "utf-8")


def append_text(path: Path, text: str) -> None:
    """Append all of `text` to `path`, or restore the file's original size."""
    with translate_write_errors(path), path.open("ab", buffering=0) as file:
        original_size, remaining = os.fstat(file.fileno()).st_size, text.encode()
        try:
            while remaining:
                remaining = remaining[file.write(remaining) :]
        except OSError:
            if path.is_file():
                file.truncate(original_size)
            raise
