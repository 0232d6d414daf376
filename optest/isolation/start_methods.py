"""The two ways to start a worker: a fork of this process, and a fork of a server.

A fork has all of the test's state, but neither its threads nor its devices. A server imports a
framework once and never uses it, so its forks can start devices, but have only the state sent.
"""

from __future__ import annotations

import ctypes
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache, partial
from multiprocessing import context, current_process, forkserver, spawn
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from optest.arrays.memory import pause_garbage_collector
from optest.backends.common import override_setting
from optest.backends.warning_filter import suppress_warnings

OMP_PAUSE_SOFT = 1
GNU_OPENMP = re.compile(r"/\S*/libgomp[^/\s]*$", re.MULTILINE)
_start_lock = threading.Lock()


class _ExitsAtOnce(BaseProcess):
    def run(self) -> None:
        try:
            super().run()
        finally:
            os._exit(0)  # without waiting for threads that the operator has started


class _ForkProcess(_ExitsAtOnce, context.ForkProcess):
    pass


class _ServerProcess(_ExitsAtOnce, context.ForkServerProcess):
    pass


class StartMethod(context.BaseContext):
    """The multiprocessing context of one worker. It keeps the process that it creates."""

    process: BaseProcess

    def __init__(self, preload: Sequence[str] | None = None) -> None:
        """Use the server that has imported the modules `preload`; with None, fork this process."""
        self.is_fork, self.preload = preload is None, tuple(preload or ())
        self._name = "fork" if self.is_fork else "forkserver"

    def Process(self, **arguments: Any) -> BaseProcess:
        self.process = (_ForkProcess if self.is_fork else _ServerProcess)(**arguments)
        return self.process

    @contextmanager
    def prepare_start(self) -> Iterator[None]:
        """Surround the start of the process."""
        with _start_lock, ExitStack() as stack:
            stack.enter_context(suppress_warnings())  # of fork beside threads
            # multiprocessing denies children to a daemon, such as a Dask worker, lest they outlive
            # it. These end with their parent.
            stack.enter_context(_override_attribute(current_process(), "daemon", False))
            if self.is_fork:
                _release_openmp_threads()
                stack.enter_context(pause_garbage_collector())
            else:
                stack.enter_context(_use_server(self.preload))
            yield


def _override_attribute(owner: object, name: str, value: object) -> override_setting:
    return override_setting(partial(setattr, owner, name), value, getattr(owner, name))


@contextmanager
def _use_server(preload: tuple[str, ...]) -> Iterator[None]:
    """Use a server of optest's own, and do not run the user's main module again in the worker.

    The default server, its preloads and the default start method stay as the user has them.
    """
    path = [os.path.abspath(directory) for directory in sys.path]
    connect = _get_server(preload, os.getpid()).connect_to_new_process
    environment_path = os.environ.get("PYTHONPATH")
    with (
        _override_attribute(forkserver, "connect_to_new_process", connect),
        _override_attribute(spawn, "get_preparation_data", lambda name: {"sys_path": path}),
        # Python 3.12 preloads before it applies `sys_path`.
        override_setting(_set_python_path, os.pathsep.join(path), environment_path),
    ):
        yield


def _set_python_path(value: str | None) -> None:
    os.environ["PYTHONPATH"] = value or ""
    if value is None:
        del os.environ["PYTHONPATH"]


@cache
def _get_server(preload: tuple[str, ...], owner_pid: int) -> forkserver.ForkServer:
    server = forkserver.ForkServer()
    own_modules = ["optest.isolation.server_preload", "optest.isolation.worker_process"]
    server.set_forkserver_preload([*own_modules, *preload])
    return server


def _release_openmp_threads() -> None:
    """End GNU OpenMP's threads, for which a fork would wait forever. Each side starts new ones."""
    for path in _find_openmp_libraries():
        with suppress(OSError, AttributeError):  # a deleted file, or a version before OpenMP 5
            _load_library(path).omp_pause_resource_all(OMP_PAUSE_SOFT)


def _find_openmp_libraries() -> set[str]:
    with suppress(OSError):
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        return set(GNU_OPENMP.findall("\n".join(line for line in lines if "libgomp" in line)))
    return set()


@lru_cache
def _load_library(path: str) -> ctypes.CDLL:
    return ctypes.CDLL(path, os.RTLD_NOLOAD)
