"""What the tests of sweeps share."""

import contextlib
import os
import signal
import subprocess
import sys
import time

from optest.reporting import store
from optest.reporting.lines import classify_line, iterate_lines
from tests.support import Base, child_environment, python

KERNELS = """
import ctypes, os, pathlib, signal, time
import numpy as np
from os import system

def correct(x): return np.tanh(x)
def wrong_float32(x): return np.tanh(x) * (1.01 if x.dtype == np.float32 else 1)
def crashes(x): return ctypes.string_at(0) if len(x) > 2 else x
def exits(x): os._exit(3)
def hangs(x): signal.pause()
def leaks(x):
    kept = []
    while len(kept) < 100: kept.append(np.ones(1 << 22))
    signal.pause()
def counted(x, name):
    pathlib.Path(f"ran {name}").touch()
    return x
def blocking(x):
    pathlib.Path("started").touch()
    while pathlib.Path("block").exists(): time.sleep(0.01)
    return x
def corrupts(x):
    global is_corrupted
    is_corrupted = True
    return x
def victim(x): return ctypes.string_at(0) if is_corrupted else x
is_corrupted = False
"""

UNREACHABLE_TIMEOUT = 86_400  # seconds, for a sweep whose lines must not time out
DEADLOCK_TIMEOUT = 600  # seconds, after which a test that waits for an event fails


def wait_until(predicate):
    deadline = time.monotonic() + DEADLOCK_TIMEOUT
    while not predicate():
        if time.monotonic() > deadline:
            raise TimeoutError(f"predicate is still false after timeout={DEADLOCK_TIMEOUT} s")
        time.sleep(0.02)


def make_line(function, length=3, extra_arguments=""):
    return f'kernels.{function}(Tensor([{length}],"float32"){extra_arguments})'


class SweepTestCase(Base):
    def setUp(self):
        super().setUp()
        self.directory = self.project(kernels=KERNELS)

    def run_command(self, *arguments, code=0, **environment):
        process = python(
            "-m", "optest", *arguments, cwd=self.directory, timeout=DEADLOCK_TIMEOUT, **environment
        )
        self.assertEqual(process.returncode, code, process.stdout + process.stderr)
        self.assertNotIn("Traceback", process.stderr)
        return process.stdout + process.stderr

    def run_sweep(self, lines, *options, results="results", code=0):
        (self.directory / "calls.txt").write_text("\n".join(lines), "utf-8")
        return self.run_command(
            "sweep", "calls.txt", "--results", results, "--module", "kernels", *options, code=code
        )

    def start_python(self, *arguments, **environment):
        """Start a process, whose whole process group is killed when the test ends."""
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=self.directory, env=child_environment(**environment), text=True, process_group=0,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )  # fmt: skip

        def kill_group():
            if process.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

        self.enterContext(process)
        self.addCleanup(kill_group)
        return process

    def wait_for_exit(self, process, code, stdin=None):
        output = process.communicate(stdin, DEADLOCK_TIMEOUT)[0]
        self.assertEqual(process.returncode, code, output)
        self.assertNotIn("Traceback", output)
        return output

    def start_blocked_sweep(self, *arguments, **environment):
        """Return a sweep that is inside `kernels.blocking`, until the file `block` is deleted."""
        (self.directory / "block").touch()
        (self.directory / "started").unlink(missing_ok=True)
        process = self.start_python("-m", "optest", *arguments, **environment)
        wait_until(lambda: (self.directory / "started").exists() or process.poll() is not None)
        if process.poll() is not None:
            self.fail(f"the sweep exited before it blocked: {process.stdout.read()}")
        return process

    def count_stored_lines(self):
        return sum(1 for _ in iterate_lines(store.stream_rows(self.directory / "results")))

    def read_lines(self, results="results"):
        """Return the records of each line, by its text. No line may have been checked twice."""
        actual = list(iterate_lines(store.stream_rows(self.directory / results)))
        self.assertEqual(len({rows[0]["test"] for rows in actual}), len(actual))
        return {rows[0]["test"]: rows for rows in actual}

    def read_outcomes(self, results="results"):
        return {text: classify_line(rows) for text, rows in self.read_lines(results).items()}
