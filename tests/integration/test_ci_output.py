"""XML, the pytest plug-in, xdist, and the recipes of docs/ci.md, run as they are written."""

import os
import re
import shlex
import signal
import subprocess
import sys
import textwrap
import unittest
from xml.etree import ElementTree

from optest.reporting import store
from tests.reporting.test_store import HEADER
from tests.support import (
    ROOT,
    WATCHDOG_TIMEOUT,
    Base,
    child_environment,
    needs,
    python,
)

MANUAL = (ROOT / "docs" / "ci.md").read_text("utf-8")
SLOW_PLUGINS_OFF = "-p no:benchmark -p no:hypothesispytest -p no:anyio"
TIMING_LINE = r"One pass of \(tanh_op\) at Place\(cpu\) cost \d+\.\d{9} s"
PASSING = f"""{HEADER}
class Test(Tanh):
    def test_right(self):
        self.check_output()
    def test_speed(self):
        self.timeit_against(np.sin, iters=3)
"""
MIXED = f"""{PASSING}
    def test_wrong(self):
        self.python_api = np.sin
        self.check_output()

@optest.cases(n=range(12))
class TestSeedDependent(Tanh):
    '''Wrong for about half of all seeds.'''
    def test(self):
        self.python_api = lambda x: np.tanh(x) + (x[0, 0] > np.median(x))
        self.check_output()

if __name__ == "__main__":
    unittest.main()
"""
CRASHING = f"""{PASSING}
    def test_crash(self):
        self.check_output()
        self.python_api = segfault
        self.check_output_stability()
"""
SPECIAL_CHARACTERS = f"""{HEADER}
NAME = "<script> a|b [cpu] \\x1b[31m \\x07 ]]> & \\uffff é"
TEXT = NAME + " \\x00 \\udc80 -\\x7f- ---"

class Test(Tanh):
    def test_docstring(self):
        self.timeit_output(iters=3)
    test_docstring.__doc__ = TEXT
    def test_failure(self):
        self.fail(TEXT)
    def test_error(self):
        raise ValueError(TEXT)
    def test_print(self):
        print(NAME, "\\x00")
        print(TEXT, file=sys.stderr)
    def test_skip(self):
        self.skipTest(TEXT)
    @unittest.skip(TEXT)
    def test_decorated(self):
        pass
    @unittest.expectedFailure
    def test_expected(self):
        self.fail(TEXT)
    def test_subtest(self):
        with self.subTest(NAME):
            self.fail(TEXT)

setattr(Test, "test_named " + NAME, lambda self: None)

class ASkippedClass(Tanh):
    @classmethod
    def setUpClass(cls):
        raise unittest.SkipTest(TEXT)
    def test(self):
        pass
"""
PLAIN_TEST_CASE = """
import unittest, numpy as np, optest

class TestSin(unittest.TestCase):
    def test_output(self):
        'Covers the signs + and -'
        optest.Op(np.sin, (np.linspace(1, 2, 4),), reference=np.sin).check_output()
"""


def read_recipes(heading):
    section = MANUAL.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.S)


def read_workflow_steps():
    return [textwrap.dedent(step) for step in re.findall(r"run: \|\n((?: {10}.*\n)+)", MANUAL)]


def read_test_cases(directory):
    return {
        case.get("name"): case
        for case in ElementTree.parse(directory / "junit.xml").iter("testcase")
    }


def read_verdicts(directory):
    """Include the messages, whose numbers show that the inputs were the same too."""
    return {
        name: [
            (part.tag, part.get("message").partition("rerun:")[0])
            for part in case
            if part.tag in ("failure", "error", "skipped")
        ]
        for name, case in read_test_cases(directory).items()
    }


def read_stored_records(hosts):
    return store.read_rows(file for host in hosts for file in host.glob("results/*"))[0]


class ShellTestCase(Base):
    def setUp(self):
        super().setUp()
        self.bin_directory = self.scratch()
        for name, arguments in (("python", ""), ("optest", "-m optest")):
            script = self.bin_directory / name
            script.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
            script.chmod(0o755)

    def create_checkout(self, source, directory=None):
        directory = directory or self.scratch()
        (directory / "tests").mkdir(parents=True)
        (directory / "tests" / "test_ops.py").write_text(source, "utf-8")
        return directory

    def start_script(self, script, directory, **environment):
        path = f"{self.bin_directory}{os.pathsep}{os.environ['PATH']}"
        process = subprocess.Popen(
            ["sh", "-ec", script],
            cwd=directory,
            env=child_environment(PATH=path, PYTEST_ADDOPTS=SLOW_PLUGINS_OFF, **environment),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        self.addCleanup(self.kill_process_group, self.enter(process))
        return process

    def kill_process_group(self, process):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)

    def run_script(self, script, directory, exit_codes=(0,), **environment):
        process = self.start_script(script, directory, **environment)
        output = process.communicate(timeout=WATCHDOG_TIMEOUT)[0]
        self.assertIn(process.returncode, exit_codes, output)
        return output

    def run_recipe(self, heading, source, exit_codes=(0,), **environment):
        directory = self.create_checkout(source)
        (recipe,) = read_recipes(heading)
        return directory, self.run_script(recipe, directory, exit_codes, **environment)

    def assert_special_characters_are_kept(self, directory):
        cases = read_test_cases(directory)
        for name, tag in (("failure", "failure"), ("skip", "skipped"), ("decorated", "skipped")):
            self.assertIn("<script> a|b [cpu]", cases[f"test_{name}"].find(tag).get("message"))
        self.assertTrue(any(name.startswith("test_named <script> a|b") for name in cases))
        self.assertIn("]]> &", cases["test_print"].findtext("system-out"))
        self.assertRegex(cases["test_docstring"].findtext("system-out"), TIMING_LINE)


class TestUnittest(ShellTestCase):
    def test_recipe(self):
        directory, output = self.run_recipe("unittest", PASSING)
        self.assertRegex(output, TIMING_LINE)
        self.assertEqual(
            [r["status"] for r in store.read_rows([directory / "results"])[0]], ["pass"] * 2
        )

    def test_without_timing(self):
        self.assertIn("over 1 run,", self.run_recipe("Without timing", PASSING)[1])

    @unittest.skipIf(
        sys.version_info[:3] == (3, 12, 1), "there xmlrunner fails on any skipped test"
    )
    def test_xmlrunner_escapes_special_characters(self):
        self.assert_special_characters_are_kept(
            self.run_recipe("xmlrunner", SPECIAL_CHARACTERS, [1])[0]
        )

    def test_every_recipe_has_a_test(self):
        self.assertEqual((MANUAL.count("```sh"), len(read_workflow_steps())), (8, 3))


class TestXmlrunnerReportWithOp(Base):
    def assert_report_is_well_formed(self, source, *arguments):
        directory = self.project(test_sin=source)
        python(*arguments, "--output-file", "junit.xml", cwd=directory)
        self.assertEqual(list(read_test_cases(directory)), ["test_output"])

    def test_xml_is_well_formed_for_op_in_plain_test_case(self):
        self.assert_report_is_well_formed(PLAIN_TEST_CASE, "-m", "xmlrunner", "test_sin")

    def test_xml_is_well_formed_if_no_check_is_reached(self):
        source = PLAIN_TEST_CASE.replace(".check_output()", ".missing_method()")
        self.assert_report_is_well_formed(source, "-m", "xmlrunner", "test_sin")

    def test_xml_is_well_formed_if_xmlrunner_is_imported_last(self):
        main = "optest.Op\nfrom xmlrunner.runner import XMLTestProgram\nXMLTestProgram()\n"
        self.assert_report_is_well_formed(PLAIN_TEST_CASE + main, "test_sin.py")


class TestRerun(ShellTestCase):
    def assert_reruns(self, launch, **environment):
        directory = self.create_checkout(MIXED, self.scratch() / "it's here")
        first = self.run_script(launch, directory, [1], **environment)
        rerun_output = self.run_script(re.search("rerun: (.*)", first)[1], directory, [1])
        self.assertIn("Ran 1 test", rerun_output)
        self.assertIn(re.search("worst at .*", first)[0], rerun_output)

    def test_from_discovery_with_a_seed(self):
        self.assert_reruns("python -m unittest discover -s tests -k wrong", OPTEST_SEED=7)

    def test_from_a_script(self):
        self.assert_reruns("python tests/test_ops.py -k wrong")

    def test_from_a_module(self):
        self.assert_reruns("touch tests/__init__.py; python -m tests.test_ops -k wrong")

    @needs("pytest")
    def test_from_pytest(self):
        self.assert_reruns("python -m pytest tests -k wrong")


@needs("pytest")
class TestPytest(ShellTestCase):
    def test_special_characters_are_escaped(self):
        self.assert_special_characters_are_kept(
            self.run_recipe("pytest", SPECIAL_CHARACTERS, [1])[0]
        )

    def test_properties(self):
        directory, output = self.run_recipe("pytest", MIXED, [1])
        self.assertNotIn("contextlib", output)
        wrong, speed = (
            {
                p.get("name"): p.get("value")
                for p in read_test_cases(directory)[name].iter("property")
            }
            for name in ("test_wrong", "test_speed")
        )
        self.assertEqual(wrong["optest.check_output.operator"], "sin")
        self.assertEqual(wrong["optest.check_output.status"], "fail")
        self.assertEqual(speed["optest.timeit_against.routes"], "cpu/eager")
        self.assertEqual(speed["optest.timeit_against.cpu/eager.verdict"], "inconclusive")
        for name in ("seconds", "ratio"):
            float(speed[f"optest.timeit_against.cpu/eager.{name}"])


@needs("pytest", "xdist")
class TestXdist(ShellTestCase):
    def test_special_characters_are_escaped(self):
        directory = self.create_checkout(SPECIAL_CHARACTERS)
        self.run_script(read_recipes("pytest")[0].strip() + " -n 1", directory, [1])
        self.assert_special_characters_are_kept(directory)

    def test_a_segfault_fails_only_its_own_test(self):
        directory, _ = self.run_recipe("Parallel and crash-proof", CRASHING, [1])
        verdicts = read_verdicts(directory)
        self.assertRegex(str(verdicts.pop("test_crash")), "error.*crashed while running")
        self.assertEqual(verdicts, {"test_right": [], "test_speed": []})
        report = python("-m", "optest", "report", "results", cwd=directory).stdout
        self.assertRegex(report, r"crash +test_ops.Test.test_crash +check_output_stability")
        self.assertIn("4 checks: 1 crash, 3 pass", report)

    def start_socket_worker(self, source=MIXED):
        directory = self.create_checkout(source)
        worker = self.start_script(
            read_recipes("Several hosts")[0], directory, ADDRESS="127.0.0.1:0"
        )
        port = re.search(r"'127.0.0.1', (\d+)", worker.stdout.readline())[1]
        return directory, f"127.0.0.1:{port}"

    def test_workers_give_the_same_verdicts_as_one_process(self):
        serial_verdicts = read_verdicts(self.run_recipe("pytest", MIXED, [1])[0])
        self.assertEqual({bool(serial_verdicts[f"test_{n}"]) for n in range(12)}, {True, False})
        self.assertEqual(
            read_verdicts(self.run_recipe("Parallel and crash-proof", MIXED, [1])[0]),
            serial_verdicts,
        )

        hosts, (first, second) = zip(
            self.start_socket_worker(), self.start_socket_worker(), strict=True
        )
        directory = self.create_checkout(MIXED)
        self.run_script(
            read_recipes("Several hosts")[1], directory, [1], FIRST=first, SECOND=second
        )
        self.assertEqual(read_verdicts(directory), serial_verdicts)
        self.assertEqual(len(read_stored_records(hosts)), len(serial_verdicts))

    def test_a_segfault_on_another_host_fails_only_its_own_test(self):
        hosts, (first, second) = zip(
            *(self.start_socket_worker(CRASHING) for _ in "ab"), strict=True
        )
        directory = self.create_checkout(CRASHING)
        self.run_script(
            read_recipes("Several hosts")[2], directory, [1], FIRST=first, SECOND=second
        )
        verdicts = read_verdicts(directory)
        self.assertRegex(str(verdicts.pop("test_crash")), "error.*crashed while running")
        self.assertEqual(verdicts, {"test_right": [], "test_speed": []})
        self.assertEqual([row["status"] for row in read_stored_records(hosts)].count("crash"), 1)

    def test_workflow(self):
        directory = self.scratch()
        for side in ("base", "change"):
            self.create_checkout(PASSING, directory / side)
        check, gate, report = read_workflow_steps()
        self.run_script(check, directory)
        self.run_script(
            gate, directory, [0, 1], GITHUB_STEP_SUMMARY="summary.md"
        )  # either is valid
        self.run_script(report, directory)
        self.assertEqual(read_verdicts(directory), {"test_right": [], "test_speed": []})
        self.assertIn("| 5 and 5 |", (directory / "summary.md").read_text("utf-8"))
        self.assertIn("2 checks", (directory / "report.html").read_text("utf-8"))
