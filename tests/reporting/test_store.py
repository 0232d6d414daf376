"""What OPTEST_RESULTS stores, and reading it back."""

import json
import re
import subprocess
import sys
from collections import Counter

from optest.reporting import store
from optest.reporting.html import render_page
from optest.reporting.summary import Summary
from tests.support import ROOT, WATCHDOG_TIMEOUT, Base, child_environment, python

# Written by a real run. It stands for users' stored baselines: never regenerate it.
VERSION_1 = ROOT / "tests" / "data" / "version-1.jsonl"
HEADER = """
import ctypes, os, resource, sys, unittest
import numpy as np
import optest

def segfault(x):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return ctypes.string_at(0)

class Tanh(optest.BenchmarkSuite):
    backend, python_api, reference = "numpy", np.tanh, np.tanh
    inputs = {"x": optest.Dense((4, 5))}
"""
EVERY_OUTCOME = f"""{HEADER}
class Test(Tanh):
    def test_0_pass(self):
        os.chdir("elsewhere")
        self.check_output()
    def test_1_fail(self):
        self.python_api = np.sin
        self.check_output()
    def test_2_unverified(self):
        self.places = ["gpu"]
        self.check_output()
    def test_3_error(self):
        self.inputs = "nonsense"
        self.check_output()
    def test_4_skip(self):
        self.python_api = lambda x: self.skipTest("not today")
        self.check_output()
    def test_5_pass(self):
        self.timeit_against(np.sin, iters=3)
    def test_6_pass(self):
        self.backward = lambda x, dy: dy / np.cosh(x) ** 2
        self.check_grad()
    def test_7_crash(self):
        self.python_api = segfault
        self.check_output()
"""
MANY = f"""{HEADER}
@optest.cases(n=range(30))
class Test(Tanh):
    def test(self):
        self.check_output()
"""


def read_stored_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def iterate_paths(value, path=()):
    """Yield the path to each field, and to the first element of each list."""
    if isinstance(value, (dict, list)):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value[:1]):
            yield (*path, key)
            yield from iterate_paths(each, (*path, key))


def replace_value(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replace_value(value[path[0]], path[1:], new)
    return copy


class TestWriting(Base):
    def run_every_outcome(self):
        directory = self.project(test_ops=EVERY_OUTCOME)
        (directory / "elsewhere").mkdir()
        process = python("-m", "unittest", cwd=directory, OPTEST_RESULTS="deep/results")
        self.assertLess(process.returncode, 0)
        (file,) = directory.glob("deep/results/*")
        return file

    def test_every_outcome_is_stored_up_to_a_crash(self):
        file = self.run_every_outcome()
        rows, problems = store.read_rows([file.parent])
        self.assertEqual((len(rows), problems), (8, []))
        for row in rows:
            self.assertEqual(row["status"], row["test"].rpartition("_")[2], row["message"])
        start, end = read_stored_rows(file)[:2]
        self.assertEqual((start["status"], start["routes"]), ("started", []))
        self.assertEqual((end["serial"], end["routes"]), (start["serial"], [["cpu", "eager"]]))
        self.assertEqual(sum(end["differences"][0]["histogram"]), 20)
        self.assertRegex(end["environment"]["framework"], "^numpy ")
        self.assertIn("elements differ", rows[1]["message"])
        self.assertEqual(len(rows[5]["comparisons"][0]["other"]["samples"]), 3)
        self.assertEqual((rows[7]["operator"], rows[7]["check"]), ("segfault", "check_output"))

    def test_fields_are_documented_and_none_of_version_1_is_lost(self):
        def list_fields(file):
            paths = [path for row in read_stored_rows(file) for path in iterate_paths(row)]
            free = ("details", "threads")  # their keys vary
            return {p[-1] for p in paths if isinstance(p[-1], str) and not set(p[:-1]) & set(free)}

        written = list_fields(self.run_every_outcome())
        documented = re.findall(r"`(\w+)`", (ROOT / "docs" / "reports.md").read_text("utf-8"))
        self.assertEqual(written - set(documented), set())
        self.assertEqual(list_fields(VERSION_1) - written, set())

    def test_parallel_writers_lose_nothing(self):
        directory = self.project(test_ops=MANY)
        options = {"cwd": directory, "env": child_environment(OPTEST_RESULTS="results")}
        command = [sys.executable, "-m", "unittest"]
        writers = [subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) for _ in "abc"]
        self.assertEqual([writer.wait(WATCHDOG_TIMEOUT) for writer in writers], [0, 0, 0])
        rows, problems = store.read_rows([directory / "results"])
        self.assertEqual((Counter(row["status"] for row in rows), problems), ({"pass": 90}, []))

    def test_unwritable_directory_is_reported(self):
        directory = self.project(test_ops=MANY)
        process = python("-m", "unittest", "-f", cwd=directory, OPTEST_RESULTS="test_ops.py")
        self.assertRegex(process.stderr, "OPTEST_RESULTS cannot be written: .*test_ops.py")


class TestReading(Base):
    def read(self, content):
        file = self.scratch() / "results.jsonl"
        file.write_bytes(content)
        return store.read_rows([file])

    def test_release_0_1_is_read(self):
        rows, problems = store.read_rows([VERSION_1])
        summary = Summary(rows)
        self.assertEqual((summary.counts, problems), ({"crash": 1, "fail": 1, "pass": 3}, []))
        self.assertEqual(summary.timings[0][1]["median"], 3.9575e-06)
        self.assertEqual(summary.coverage["sin"], {("float32", "cpu", "forward"): "fail"})

    def test_truncated_last_line_is_reported_and_others_are_read(self):
        lines = VERSION_1.read_bytes().splitlines()
        timed = [line for line in lines if b"timeit_against" in line]
        others = [line for line in lines if line not in timed]
        rows, problems = self.read(b"\n".join(others + timed)[:-40])
        self.assertEqual(Summary(rows).counts, {"crash": 2, "fail": 1, "pass": 2})
        (problem,) = problems
        self.assertRegex(problem, r"results.jsonl:9: .* truncated")

    def test_reformatted_file_has_same_rows(self):
        content = VERSION_1.read_bytes()
        resorted = [json.dumps(row, sort_keys=True) for row in read_stored_rows(VERSION_1)]
        for variant in (
            b"\xef\xbb\xbf" + content,
            content.replace(b"\n", b"\r\n"),
            content.replace(b"\n", b"\n\n").rstrip(),
            content * 2,
            "\n".join(resorted).encode(),
            content.replace(b'"status":', b'"added_later":1,"status":'),
        ):
            self.assertEqual(Summary(self.read(variant)[0]).counts["pass"], 3)
            self.assertEqual((len(self.read(variant)[0]), self.read(variant)[1]), (5, []))

    def test_a_newer_version_is_refused(self):
        with self.assertRaisesRegex(store.ResultsError, ":10: format 2 needs a newer optest"):
            self.read(VERSION_1.read_bytes() + b'{"version": 2}\n')

    def test_foreign_lines_are_skipped(self):
        foreign = [b"[]", b"null", b'{"version": 1}', b"\xff\xfe", b"[" * 100_000, b""]
        rows, problems = self.read(b"\n".join(foreign) + VERSION_1.read_bytes())
        self.assertEqual((len(rows), len(problems)), (5, 5))

    def test_corrupted_field_does_not_break_report(self):
        ended = [row for row in read_stored_rows(VERSION_1) if row["status"] != "started"]
        ended += [row for row in store.read_rows([VERSION_1])[0] if row["failures"]]  # migrated
        corrupted = [
            replace_value(row, path, value)
            for row in ended
            for path in iterate_paths(row)
            for value in (None, "text", -1, 0, [], {}, [None])
        ]
        lines = [json.dumps(row | {"serial": serial}) for serial, row in enumerate(corrupted)]
        rows, problems = self.read("\n".join(lines).encode())
        self.assertEqual(len(rows) + len(problems), len(lines))
        self.assertIn("</html>", render_page(Summary(rows), len(rows)))
