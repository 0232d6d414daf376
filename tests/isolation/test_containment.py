"""A derived run that crashes or hangs fails its own test, and no other."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from optest import Dense, Op
from optest.execution.failures.general import GeneralReason
from optest.execution.failures.output import OutOfBoundsWrite
from optest.isolation.crash import Crash, ExitCause, UnusableCause, WorkerExit
from tests.isolation.support import Isolated, match_crash
from tests.support import WATCHDOG_TIMEOUT, Base, child_environment, framework, needs, segfault

X = Dense((4, 6), low=-2, high=2)
PARALLEL = """
void twice(const float* x, float* y, long n) {
  if (n == CRASHES_AT) *(volatile int*)0 = 0;
  #pragma omp parallel for num_threads(4) if(n >= PARALLEL_FROM)
  for (long i = 0; i < n; ++i) y[i] = 2 * x[i];
}
"""


def make_product(backend, crashes):
    """x * y. Like a kernel that gets a null pointer, it `crashes(x)` if y needs no gradient."""
    module = framework(backend)

    class Product(module.autograd.Function if backend == "torch" else module.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x, y):
            ctx.x, ctx.y = x.detach(), y.detach()
            ctx.needs = [
                t.requires_grad if backend == "torch" else not t.stop_gradient for t in (x, y)
            ]
            return x * y

        @staticmethod
        def backward(ctx, dy):
            if not ctx.needs[1] and crashes(ctx.x):
                segfault()
            return tuple(
                g if n else None for g, n in zip((dy * ctx.y, dy * ctx.x), ctx.needs, strict=True)
            )

    return lambda x, y: Product.apply(x, y)


def crash_in_float64(x):
    return segfault() if "64" in str(x.dtype) else x * 2


class TestDerivedRuns(Isolated):
    def test_crash_in_float64_run_on_every_backend(self):
        for backend in ("numpy", "torch", "paddle", "jax"):
            with self.subTest(backend):
                framework(backend)
                op = Op(crash_in_float64, (X,), backend=backend, modes=["eager"])
                op.backward = lambda x, dy: dy * 2
                for check in (op.check_output_stability, op.check_grad):
                    crash = self.assert_fails(match_crash(run__dtype="float64"), check)
                    self.assertEqual(crash.exit[:2], (ExitCause.SIGNAL, signal.SIGSEGV))

    def test_crash_on_second_shape_with_one_gradient_required(self):
        for backend in ("torch", "paddle"):
            with self.subTest(backend):
                op = Op(make_product(backend, lambda x: len(x) == 5), backend=backend)
                op.args = X, X
                self.passes(op.check_grad)
                op.args = Dense((5, 6)), Dense((5, 6))
                expected = match_crash(run__only_gradient="x", run__is_backward=True)
                self.assert_fails(expected, op.check_grad)

    def test_exit_has_status_and_stderr_tail(self):
        def exit_in_float64(x):
            if x.dtype == np.float64:
                os.write(2, b"unsupported dtype\n")
                os._exit(3)
            return x

        crash = self.assert_fails(Crash, Op(exit_in_float64, (X,)).check_output_stability)
        self.assertEqual(crash.exit, WorkerExit(ExitCause.EXIT, 3, "unsupported dtype"))
        self.assertEqual(
            str(crash),
            "on cpu/eager, with its inputs in float64, the operator ended the process with "
            "status 3, saying 'unsupported dtype'",
        )

    def test_unpicklable_operator_is_protected(self):
        generator = (each for each in ())
        op = Op(lambda x: generator and crash_in_float64(x), (X,))
        self.assert_fails(Crash, op.check_output_stability)

    def test_large_inputs_are_protected(self):
        self.assert_fails(Crash, Op(crash_in_float64, (Dense(9_000_000),)).check_output_stability)

    @needs("jax")
    def test_jax_is_protected_on_edge_cases(self):
        op = Op(lambda x: x * 2 if x.size else segfault(), (Dense(2),), backend="jax")
        self.assert_fails(Crash, op.check_edge_cases, ["size_one", "empty"])

    def test_sticky_error_is_not_a_refusal(self):
        zeros_seen = []

        def negate_until_zero(x):
            zeros_seen.extend(x[x == 0])
            if zeros_seen:
                raise RuntimeError("an illegal instruction was encountered")
            return -x

        op = Op(negate_until_zero, (X,), reference=np.negative)
        expected = match_crash(exit__cause=ExitCause.CORRUPTION)
        self.assert_fails(expected, op.check_edge_cases, ["zeros", "widths"])
        self.passes(op.check_edge_cases, "widths")

    def test_crash_in_one_part_of_check_all_leaves_the_others(self):
        op = Op(crash_in_float64, (X,))
        with self.assertRaises(AssertionError) as caught:
            op.check_all()
        self.assertIsInstance(caught.exception.failure.failures["check_output_stability"], Crash)
        self.assertIn("check_edge_cases", caught.exception.failure.failures)

    def test_system_exit_is_a_crash(self):
        op = Op(lambda x: x if x.size else sys.exit(0), (X,))
        expected = match_crash(exit=WorkerExit(ExitCause.EXIT, 0))
        self.assert_fails(expected, op.check_edge_cases, "empty")

    def test_wrong_value_does_not_hide_a_crash_of_the_same_kind(self):
        def negate(x):
            return segfault() if x.shape[-1] == 65 else x if x.shape[-1] == 3 else -x

        op = Op(negate, (X,), reference=np.negative)
        self.assert_fails(Crash, op.check_edge_cases, "widths")

    def test_write_past_a_numpy_result_is_found_before_it_corrupts_the_heap(self):
        def copy_in_blocks(x):
            y = np.empty(x.shape, x.dtype)
            ctypes.memset(y.ctypes.data, 0, -(-x.size // 8) * 8 * x.itemsize)
            y[...] = x
            return y

        op = Op(copy_in_blocks, (Dense((4, 8)),), reference=np.positive)
        self.assert_fails(OutOfBoundsWrite, op.check_edge_cases)

    def test_hang_reports_the_timeout_as_given(self):
        op = Op(lambda x: x if x.size else threading.Event().wait(), (X,))
        expected = match_crash(exit=WorkerExit(ExitCause.TIMEOUT, 0.1234))
        self.assert_fails(expected, op.check_edge_cases, "empty", timeout=0.1234)


class TestThreadPools(Isolated):
    def make_pooled_op(self, function):
        pool = self.enter(ThreadPoolExecutor(1))
        return Op(lambda x: pool.submit(function, x).result(), (X,), reference=np.tanh)

    def test_python_thread_pool_passes_and_its_crash_is_found(self):
        self.passes(self.make_pooled_op(np.tanh).check_all, ["zeros", "widths"])
        crashing = self.make_pooled_op(lambda x: np.tanh(x) if x.size else segfault())
        self.assert_fails(Crash, crashing.check_edge_cases, "empty")

    def make_openmp_op(self, crashes_at=-1, parallel_from=0):
        source, built = self.scratch() / "twice.c", self.scratch() / "twice.so"
        source.write_text(PARALLEL)
        flags = [f"-DCRASHES_AT={crashes_at}", f"-DPARALLEL_FROM={parallel_from}", "-fopenmp"]
        subprocess.run(["gcc", "-shared", "-fPIC", *flags, source, "-o", built], check=True)
        library, array = ctypes.CDLL(built), np.ctypeslib.ndpointer(np.float32)
        library.twice.argtypes = array, array, ctypes.c_long

        def twice(x):
            y = np.empty(x.shape, np.float32)
            library.twice(np.ascontiguousarray(x), y, x.size)
            return y

        twice(np.ones(99, np.float32))  # starts the pool
        return Op(twice, (Dense(6),), reference=lambda x: 2 * x)

    @unittest.skipUnless(shutil.which("gcc"), "gcc is not installed")
    def test_openmp_passes_and_its_crash_is_found(self):
        for parallel_from in (0, 30):
            self.passes(self.make_openmp_op(parallel_from=parallel_from).check_edge_cases, "widths")
        self.assert_fails(Crash, self.make_openmp_op(crashes_at=65).check_edge_cases, "widths")

    @needs("torch", "paddle")
    def test_torch_reference_in_a_paddle_test(self):
        torch, paddle = framework("torch"), framework("paddle")
        self.addCleanup(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(2)
        op = Op(paddle.tanh, (Dense((256, 256)),), modes=["eager"])
        op.reference = lambda x: torch.tanh(torch.from_numpy(x)).numpy()
        self.passes(op.check_edge_cases, "signs")

    def test_thread_that_no_worker_has_is_a_skip_and_not_a_hang(self):
        requests, responses = threading.Semaphore(0), threading.Semaphore(0)

        def serve():
            while requests.acquire():
                responses.release()

        threading.Thread(target=serve, daemon=True).start()
        generator = (each for each in ())
        op = Op(lambda x: generator and (requests.release(), responses.acquire(), -x)[2], (X,))
        record = op.check_edge_cases("signs", timeout=0.2)
        self.assert_skipped(GeneralReason.NO_ISOLATION, record, cause=UnusableCause.NOT_PICKLABLE)


@unittest.skipUnless(sys.platform == "linux", "it reads /proc")
class TestLifetime(Base):
    def test_workers_end_with_a_killed_parent(self):
        directory = self.project(
            hanging="""
                import ctypes, os, optest
                optest.backends.load("numpy").survives_fork = "USE_SERVER" not in os.environ
                def spin(x):
                    if not x.size:
                        open(f"pid{os.getpid()}", "w").close()
                        ctypes.PyDLL(None).pause()  # keeps the interpreter's lock
                    return x
                optest.Op(spin, (optest.Dense(3),)).check_edge_cases("empty")
            """
        )
        for variables in ({}, {"USE_SERVER": "1"}):
            command, environment = [sys.executable, "hanging.py"], child_environment(**variables)
            parent = subprocess.Popen(command, cwd=directory, env=environment)
            self.wait_until(lambda: list(directory.glob("pid*")))
            parent.send_signal(signal.SIGKILL)
            parent.wait()
            for mark in list(directory.glob("pid*")):
                self.wait_until(lambda mark=mark: not self.is_running(mark.name[3:]))
                mark.unlink()

    def is_running(self, pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except OSError:
            return False

    def wait_until(self, condition):
        for _ in range(WATCHDOG_TIMEOUT * 100):
            if condition():
                return
            time.sleep(0.01)
        self.fail("the condition is still false")
