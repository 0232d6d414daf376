"""The code that a worker process starts with, and its entry point for each call."""

from __future__ import annotations

import faulthandler
import gc
import os
import pickle
import signal
import stat
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from multiprocessing import parent_process
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from optest.isolation.job import Journal, run_as_job
from optest.isolation.run_state import RunState

FATAL_SIGNALS = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGTERM")
STDOUT, STDERR = 1, 2
MAX_OOM_SCORE = "1000"  # Linux ends such a process first when memory runs out

type FileId = tuple[int, int]  # a device and an inode

_events: Connection
_run_state: RunState
# What calls of this worker pass on to later ones. A fork starts with the state given by its parent.
worker_state: dict[str, Any] = {}


def find_open_channels() -> dict[int, FileId]:
    """Map the descriptor of each open pipe and socket to its identity.

    A descriptor does not identify one: another thread may close it, and its number be reused.
    """
    channels = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # the listing's own descriptor is closed
            status = os.fstat(descriptor)
            if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
                channels[descriptor] = status.st_dev, status.st_ino
    return channels


def initialize_worker(
    events: Connection,
    log: Connection,
    run_file: Connection,
    inherited: Collection[FileId],
    state: dict[str, Any],
) -> None:
    """`log` and `run_file` hold descriptors. `inherited` are the parent's pipes and sockets."""
    import resource

    global _events, _run_state
    remove_crash_handlers()
    _events, _run_state = events, RunState(run_file.fileno())
    worker_state.clear()
    worker_state.update(state)
    gc.freeze()  # freeing the parent's garbage may wait for threads that were not forked
    gc.enable()
    _exit_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(MAX_OOM_SCORE)
    null = os.open(os.devnull, os.O_RDWR)
    channels = [each for each, file in find_open_channels().items() if file in inherited]
    for descriptor in (*channels, STDOUT):  # their readers would wait for this process too
        os.dup2(null, descriptor)
    os.dup2(log.fileno(), STDERR)
    sys.stdout = sys.stderr = open(null, "w", errors="replace")


def _exit_with_parent() -> None:
    """Have the kernel end this process when the parent's pipe closes, even in native code."""
    import fcntl

    parent = parent_process()
    assert parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    if sys.platform == "linux":
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    if not parent.is_alive():
        os._exit(0)


def remove_crash_handlers() -> None:
    """Remove the handlers that frameworks install on import, which print or deadlock."""
    faulthandler.disable()
    for name in FATAL_SIGNALS:
        signal.signal(getattr(signal, name), signal.SIG_DFL)


def serve_call(function: Callable[..., Any], arguments: tuple[Any, ...], journal: Journal) -> bytes:
    """Return the pickled result; multiprocessing's pickler would put tensors in shared memory."""
    os.ftruncate(STDERR, 0)
    try:
        result = run_as_job(_events, _run_state, journal, partial(function, *arguments))
    except SystemExit as error:  # the executor would raise it in the parent
        os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
    return bytes(cloudpickle.dumps(result, pickle.HIGHEST_PROTOCOL))
