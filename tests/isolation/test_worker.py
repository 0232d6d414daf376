"""No state of a worker makes its parent wait forever, in a call or at exit."""

import gc
import os
import pickle
import signal
import struct
import threading
from multiprocessing.connection import Connection

from optest.isolation.crash import ExitCause
from optest.isolation.pool import POOL
from optest.isolation.start_methods import StartMethod
from optest.isolation.watchdog import WorkerLimits
from optest.isolation.worker import Worker, WorkerEnded
from tests.support import ROOT, Base, python


class BlocksWhenPickled:
    def __reduce__(self):
        threading.Event().wait()


def exit_while_sending_result():
    def send_header_only(connection, data):
        os.write(connection.fileno(), struct.pack("!i", len(data)))
        os._exit(3)

    class Result:
        def __reduce__(self):  # runs after the job's last event has been sent
            Connection._send_bytes = send_header_only
            return pickle.loads, (pickle.dumps(None),)

    return Result()


def collect_worker_while_it_is_reaped():
    worker, is_dropped = Worker(StartMethod()), threading.Event()
    worker.call(bool)
    # The executor's thread calls this while it holds the executor's lock.
    worker.start_method.process.join = lambda: is_dropped.wait() and gc.collect()
    worker.cycle = worker
    gc.disable()
    worker.stop()
    del worker
    is_dropped.set()


def leave_suspended_idle_worker():
    worker = Worker(StartMethod())
    os.kill(worker.call(os.getpid), signal.SIGSTOP)
    POOL.release("key", worker)


class TestWorker(Base):
    def get_exit(self, function, **limits):
        worker = Worker(StartMethod())
        self.addCleanup(worker.stop)
        with self.assertRaises(WorkerEnded) as caught:
            worker.call(function, limits=WorkerLimits(**limits))
        return caught.exception.crash.exit

    def assert_interpreter_exits(self, function):
        done = python("-c", f"import {__name__} as m; m.{function.__name__}()", cwd=ROOT)
        self.assertEqual((done.returncode, done.stderr), (0, ""))

    def test_stall_after_the_job_is_detected(self):
        self.assertIs(self.get_exit(BlocksWhenPickled, stall_timeout=0.2).cause, ExitCause.STALL)

    def test_exit_during_a_partial_result_is_detected(self):
        self.assertEqual(self.get_exit(exit_while_sending_result)[:2], (ExitCause.EXIT, 3))

    def test_garbage_collection_during_reaping_does_not_block_exit(self):
        self.assert_interpreter_exits(collect_worker_while_it_is_reaped)

    def test_unresponsive_idle_worker_does_not_block_exit(self):
        self.assert_interpreter_exits(leave_suspended_idle_worker)
