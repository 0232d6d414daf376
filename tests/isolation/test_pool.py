"""Each derived input runs in one process, which is not the test's."""

import multiprocessing
import os
from functools import partial
from unittest import mock

import numpy as np

from optest import Op
from optest.isolation.crash import Crash
from tests.isolation.support import CallLog, Isolated
from tests.support import python, segfault, uniform

X = uniform(4, 6, dtype="float32")


def check_crash_in_float64():
    op = Op(lambda x: segfault() if x.dtype == np.float64 else x, (X,))
    try:
        op.check_output_stability()
    except AssertionError as error:
        os._exit(0 if isinstance(error.failure, Crash) else 1)
    os._exit(1)


class TestEachInputRunsOnce(Isolated):
    def make_logged_op(self, function=np.square):
        log = self.log = CallLog(self.scratch() / "calls")
        return Op(
            lambda x: log.add(x) or function(x),
            (X,),
            backward=lambda x, dy: 2 * x * dy,
            reference=np.square,
        )

    def assert_derived_inputs_ran_once(self):
        pids = self.log.read_pids_by_input()
        self.assertIn(os.getpid(), pids.pop(self.log.identify(X)))
        self.assertGreater(len(pids), 10)
        self.assertEqual({name: each for name, each in pids.items() if len(each) > 1}, {})
        self.assertNotIn(os.getpid(), set().union(*pids.values()))

    def test_in_a_fork(self):
        self.passes(self.make_logged_op().check_all)
        self.assert_derived_inputs_ran_once()

    def test_in_a_worker_of_the_fork_server(self):
        self.forbid_fork()
        self.passes(self.make_logged_op().check_all)
        self.assert_derived_inputs_ran_once()

    def test_job_resumes_after_a_crash(self):
        op = self.make_logged_op(lambda x: np.square(x) if x.any() or not x.size else segfault())
        self.assert_fails(Crash, op.check_edge_cases, ["signs", "zeros", "widths"])
        pids = self.log.read_pids_by_input()
        self.assertEqual(len(pids[self.log.identify(-np.abs(X))]), 1)
        self.assertTrue(any("(4, 65)" in name for name in pids))

    def test_isolation_can_be_switched_off(self):
        self.enter(mock.patch.dict(os.environ, OPTEST_ISOLATION="off"))
        self.passes(self.make_logged_op().check_all)
        self.assertEqual(set().union(*self.log.read_pids_by_input().values()), {os.getpid()})


class TestUserCheck(Isolated):
    def rerun_in_float64(self, function, **attributes):
        """Return the results and gradients that a user's check saw, in the test's process."""
        seen = []

        def rerun(context, kernel):
            run = context.run(kernel).again({"x": X.astype(float)}, wrt=["x"])
            seen.extend([run.arrays["out"], run.backward({"out": np.ones(X.shape)})["x"]])

        op = Op(function, (X,), backward=lambda x, dy: 2 * x * dy, **attributes)
        self.passes(op.run_check, lambda context: context.on_each_route(partial(rerun, context)))
        return seen

    def test_only_its_derived_run_is_made_in_a_worker(self):
        log = CallLog(self.scratch() / "calls")
        result, gradient = self.rerun_in_float64(lambda x: log.add(x) or x * x)
        np.testing.assert_array_equal([result, gradient], [X.astype(float) ** 2, 2 * X])
        self.assertNotIn(os.getpid(), log.read_pids_by_input()[log.identify(X.astype(float))])

    def test_crash_in_its_derived_run_is_a_failure(self):
        self.assert_fails(
            Crash, self.rerun_in_float64, lambda x: segfault() if x.itemsize > 4 else x
        )

    def test_refusal_of_its_derived_run_is_the_users_exception(self):
        with self.assertRaises(ZeroDivisionError):
            self.rerun_in_float64(lambda x: 1 / 0 if x.itemsize > 4 else x)


class TestHostProgram(Isolated):
    def test_script_needs_no_main_guard_and_keeps_its_start_method(self):
        directory = self.project(
            script="""
                import multiprocessing, numpy as np, optest
                print("started")
                optest.backends.load("numpy").survives_fork = False
                optest.Op(np.sin, (optest.Dense(3),)).check_edge_cases("signs")
                multiprocessing.set_start_method("spawn")
            """
        )
        result = python("script.py", cwd=directory)
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        self.assertEqual(result.stdout.count("started"), 1)
        self.assertNotIn("crashes and hangs", result.stdout)

    def test_daemon_process_is_protected(self):
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=check_crash_in_float64, daemon=True)
        process.start()
        process.join()
        self.assertEqual(process.exitcode, 0)

    def test_reference_error_is_raised_with_its_own_traceback(self):
        def refuse(x):
            raise KeyError("from the reference")

        try:
            Op(np.square, (X,), reference=refuse).check_all()
        except KeyError as error:
            frame = error.__traceback__
        while frame.tb_next:
            frame = frame.tb_next
        self.assertIs(frame.tb_frame.f_code, refuse.__code__)
