"""`optest compare` distinguishes new faults from known faults."""

import contextlib
import json
import os
from unittest import mock

import numpy as np

import optest
from optest.reporting import store
from tests.cli.test_main import CommandTestCase
from tests.reporting.test_store import VERSION_1, read_stored_rows
from tests.support import framework, needs

SCALE_SUITE = """
import os, unittest, numpy as np, optest

def scale(x):
    return x * (3 if x.dtype.name in os.environ["FAULTY_DTYPES"] else 2)

class TestScale(unittest.TestCase):
    def test_dtypes(self):
        for dtype in ("float16", "float32"):
            with self.subTest(dtype):
                x = np.linspace(1, 2, 8, dtype=dtype)
                optest.Op(scale, (x,), reference=lambda x: 2 * x).check_output()
"""
REFERENCE = "lambda x: 2 * x"
FAULT_SUITE = """
import ctypes, os, unittest, numpy as np, optest

def double(x):
    fault = os.environ["FAULT"]
    if x.{condition}:
        if fault == "segfault":
            ctypes.string_at(0)
        if fault == "exit":
            os._exit(3)
        if fault == "exception":
            raise ValueError("unsupported")
        return x * 3
    return x * 2

class TestDouble(unittest.TestCase):
    def test(self):
        x = np.linspace(1, 2, 8, dtype="float32")
        optest.Op(double, (x,), reference={reference}).{check}
"""


class TestCompareMasksNewFault(CommandTestCase):
    def store_results(self, *checks):
        """Run `checks` as one test, and return the results directory."""
        directory = self.scratch()
        with mock.patch.dict(os.environ, OPTEST_RESULTS=str(directory)):
            for check in checks:
                with contextlib.suppress(optest.CheckFailure):
                    check()
        return directory

    def store_subtests(self, *is_faulty):
        x = np.linspace(1, 2, 8, dtype="float32")
        operators = [
            optest.Op(np.multiply, (x, 3 if each else 2), reference=lambda x, _: 2 * x)
            for each in is_faulty
        ]
        return self.store_results(*(op.check_output for op in operators))

    def test_known_float16_fault_does_not_mask_new_float32_fault(self):
        old = self.run_suite(SCALE_SUITE, FAULTY_DTYPES="float16")
        new = self.run_suite(SCALE_SUITE, FAULTY_DTYPES="float16 float32")
        summary_path = self.directory / "summary.md"
        output = self.run_command("compare", old, new, "--markdown", summary_path, code=1)
        self.assertIn("1 new fault(s), 1 known fault(s)", output)
        self.assertIn("| float32 |", summary_path.read_text("utf-8"))
        self.assertIn("1 known fault(s), 1 fixed", self.run_command("compare", new, old))

    def test_known_subtest_fault_does_not_mask_another_subtest(self):
        old = self.store_subtests(True, False)
        for is_faulty, code in {
            (True, False): 0,
            (False, True, False): 0,
            (True, True): 1,
            (False, True): 1,
            (True, False, True): 1,
        }.items():
            with self.subTest(is_faulty):
                self.run_command("compare", old, self.store_subtests(*is_faulty), code=code)

    def test_changed_failure_type_is_new(self):
        source = FAULT_SUITE.format(condition="size", reference=REFERENCE, check="check_output()")
        old = self.run_suite(source, FAULT="value")
        for fault in ("segfault", "exception"):
            with self.subTest(fault):
                new = self.run_suite(source, FAULT=fault)
                self.assertIn("1 new fault", self.run_command("compare", old, new, code=1))
                self.assertIn("1 known fault", self.run_command("compare", new, new))

    def test_crash_in_isolated_run_is_new(self):
        # A NumPy reference replaces the float64 run, so the fault in float64 must have none.
        for condition, reference, check in (
            ("dtype == 'float64'", None, "check_output_stability()"),
            ("size < 8", REFERENCE, "check_edge_cases()"),
        ):
            source = FAULT_SUITE.format(condition=condition, reference=reference, check=check)
            old = self.run_suite(source, FAULT="value")
            for fault in ("segfault", "exit"):
                with self.subTest(check=check, fault=fault):
                    new = self.run_suite(source, FAULT=fault)
                    self.assertEqual(read_statuses(old) + read_statuses(new), ["fail"] * 2)
                    self.run_command("compare", old, new, code=1)
                    self.run_command("compare", new, new)

    def test_known_fault_does_not_mask_another_output_or_failure_type(self):
        def store_outputs(kernel):
            op = optest.Op(lambda x: kernel(x), (np.linspace(1, 2, 8),), reference=lambda x: (x, x))
            return self.store_results(op.check_output)

        old = store_outputs(lambda x: (x * 1, x * 2))
        self.run_command("compare", old, store_outputs(lambda x: (x * 1, x * 3)))
        self.run_command("compare", old, store_outputs(lambda x: (x * 2, x * 2)), code=1)
        self.run_command("compare", old, store_outputs(lambda x: (x * 1, x[1:] * 1)), code=1)

    def test_known_edge_case_does_not_mask_another_kind(self):
        def store_edge_cases(is_faulty):
            def double(x):
                return x * (3 if is_faulty(x) else 2)

            op = optest.Op(double, (np.linspace(1, 2, 8),), reference=lambda x: 2 * x)
            return self.store_results(op.check_edge_cases)

        old = store_edge_cases(lambda x: not x.flags.c_contiguous)
        new = store_edge_cases(lambda x: not x.flags.c_contiguous or x.size == 1)
        self.run_command("compare", old, new, code=1)
        self.assertIn("1 known fault", self.run_command("compare", new, old))

    @needs("jax")
    def test_known_compiled_fault_does_not_mask_eager_fault(self):
        jax = framework("jax")

        def store_modes(eager_factor):
            def double(x):
                return x * (3 if isinstance(x, jax.core.Tracer) else eager_factor)

            x, modes = jax.numpy.linspace(1, 2, 8), ["eager", "compiled"]
            op = optest.Op(double, (x,), reference=lambda x: 2 * x, modes=modes)
            return self.store_results(op.check_output)

        old = store_modes(2)
        self.assertIn("1 known fault", self.run_command("compare", old, store_modes(2)))
        self.run_command("compare", old, store_modes(3), code=1)

    def test_format_1_without_coverage_is_a_valid_baseline(self):
        rows = read_stored_rows(VERSION_1)
        for phase in ("forward", "backward"):
            for row in rows:
                row["coverage"] = {"cpu": {phase: "fail"}} if row["status"] == "fail" else {}
            (self.directory / f"{phase}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        forward, backward = self.directory / "forward.jsonl", self.directory / "backward.jsonl"
        output = self.run_command("compare", VERSION_1, forward)
        self.assertIn("2 known fault(s)", output)
        self.assertNotIn("skipped", output)
        self.assertIn("1 new fault(s)", self.run_command("compare", backward, forward, code=1))


def read_statuses(directory):
    return [row["status"] for row in store.read_rows([directory])[0]]
