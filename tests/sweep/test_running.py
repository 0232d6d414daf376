"""The `sweep` command, on kernels that fail in every way."""

import contextlib
import itertools
import os
import signal
import sys
import unittest
from pathlib import Path

from optest.execution.records import Record
from optest.sweep.jobs import Settings
from optest.sweep.worker import SweepWorker
from tests.support import needs, python
from tests.sweep.support import KERNELS, UNREACHABLE_TIMEOUT, SweepTestCase, make_line, wait_until


class TestFindings(SweepTestCase):
    def assert_crashed(self, rows, cause):
        self.assertEqual(rows[-1]["status"], "crash")
        (failure,) = rows[-1]["failures"]
        actual = failure["types"], failure["detail"], failure["route"]
        self.assertEqual(actual, (["Crash"], cause, ["cpu", "eager"]))

    def test_each_exit_cause_is_a_finding_of_its_own_line(self):
        causes = {"crashes": "signal", "exits": "exit", "leaks": "memory"}
        pairs = [(make_line("correct", n), make_line(name)) for n, name in enumerate(causes)]
        options = ("--timeout", UNREACHABLE_TIMEOUT, "--memory", 0.3, "-n", 2)
        self.run_sweep(itertools.chain(*pairs), *options, code=1)
        results = self.read_lines()
        for (correct, faulty), cause in zip(pairs, causes.values(), strict=True):
            self.assertEqual(results[correct][0]["status"], "pass")
            self.assert_crashed(results[faulty], cause)

    def test_every_line_may_crash(self):
        lines = [make_line("crashes", length) for length in range(3, 15)]
        self.assertIn("12 failed; 1 finding(s)", self.run_sweep(lines, "-n", 2, code=1))
        for rows in self.read_lines().values():
            self.assert_crashed(rows, "signal")

    def test_crash_on_generated_integers_is_marked(self):
        text = 'kernels.crashes(Tensor([3],"int64"))'
        self.run_sweep([text], "-n", 1, code=1)
        (failure,) = self.read_lines()[text][-1]["failures"]
        self.assertEqual(failure["types"], ["GeneratedIntegersFailure", "Crash"])

    def test_hung_worker_is_replaced(self):
        lines = [make_line("hangs", 3), make_line("hangs", 4)]
        self.run_sweep(lines, "--timeout", 0.5, "-n", 1, code=1)
        for text in lines:
            self.assert_crashed(self.read_lines()[text], "timeout")

    def test_different_failures_of_one_operator_are_separate_findings(self):
        source = "def mixed(x): return wrong_float32(x) if len(x) < 5 else x[: x.itemsize]"
        (self.directory / "kernels.py").write_text(KERNELS + source)
        lines = [make_line("mixed", length) for length in (3, 4, 9, 10)]
        self.assertIn("4 failed; 2 finding(s)", self.run_sweep(lines, "-n", 1, code=1))

    def test_rows_option_limits_findings(self):
        lines = [make_line("wrong_float32"), make_line("exits")]
        output = self.run_sweep(lines, "--rows", 1, "-n", 1, code=1)
        self.assertEqual(output.count("smallest:"), 1)
        self.assertIn("and 1 more findings; --rows shows them", output)
        self.assertEqual(self.run_sweep(lines, "--rows", 2, "-n", 1, code=1).count("smallest:"), 2)

    def test_corruption_by_earlier_line_is_not_a_finding(self):
        self.run_sweep([make_line("corrupts"), make_line("victim")], "-n", 1)

    def test_findings_are_grouped_with_test_for_smallest_line(self):
        lines = [make_line("wrong_float32", length) for length in (900, 4, 50)]
        output = self.run_sweep([*lines, make_line("correct")], code=1)
        self.assertRegex(output, r"differs from float64.* \(3 line\(s\)\)")
        self.assertIn(f"smallest: {lines[1]}\n    from calls.txt:2", output)
        self.assertIn("4 lines: 1 passed, 3 failed; 1 finding(s)", output)
        pasted = {
            f"test_{i}": self.read_lines()[t][0]["details"]["paste"] for i, t in enumerate(lines)
        }
        for name, source in pasted.items():
            (self.directory / f"{name}.py").write_text(source)
        pytest_output = python("-m", "pytest", cwd=self.directory).stdout
        self.assertEqual(
            pytest_output.count("CheckFailure: wrong_float32: output 'out'"), 3, pytest_output
        )
        self.assertIn(
            "def test_wrong_float32", self.run_command("report", "results", "--html", "page.html")
        )
        self.assertIn("3 line(s)", (self.directory / "page.html").read_text("utf-8"))

    def test_compare_fails_only_on_new_faults(self):
        self.run_sweep([make_line("wrong_float32"), make_line("crashes", 2)], results="old", code=1)
        self.run_sweep(
            [make_line("wrong_float32"), make_line("crashes", 2), make_line("correct")],
            results="same",
            code=1,
        )
        self.run_sweep(
            [make_line("wrong_float32"), make_line("crashes", 3)], results="worse", code=1
        )
        self.assertIn("1 known fault", self.run_command("compare", "old", "same"))
        self.assertIn("1 new fault", self.run_command("compare", "old", "worse", code=1))

    @needs("torch")
    def test_line_that_raises_or_loses_gradient_fails_compare(self):
        bodies = {"old": "x * y", "raises": "x @ y[:1]", "nan": "x * y * torch.nan"}
        bodies |= {"detached": "x * y.detach()", "same": "(y * x)"}
        x = 'Tensor([4],"float32")'
        lines = [f"user.product({x}, {x})", f"torch.sin({x})"]
        for name, body in bodies.items():
            (self.directory / "user.py").write_text(
                f"import torch\ndef product(x, y): return {body}"
            )
            self.run_sweep(lines, "--module", "user", "-n", 1, results=name)
            self.run_command("compare", "old", name, code=int(name not in ("old", "same")))


def list_live_processes(group_id):
    states = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            states.append(path.read_text().rpartition(")")[2].split())
    return [fields for fields in states if int(fields[2]) == group_id and fields[0] != "Z"]


@unittest.skipUnless(sys.platform == "linux", "it reads /proc")
class TestInterruption(SweepTestCase):
    def start_sweep(self):
        lines = [make_line("blocking", length) for length in range(1, 9)]
        (self.directory / "calls.txt").write_text("\n".join(lines))
        options = ("--module", "kernels", "-n", 2, "--timeout", UNREACHABLE_TIMEOUT)
        return self.start_blocked_sweep("sweep", "calls.txt", "--results", "results", *options)

    def assert_clean_exit(self, process, code):
        self.wait_for_exit(process, code)
        wait_until(lambda: not list_live_processes(process.pid))
        self.assertEqual(self.count_stored_lines(), 0)  # a killed worker is not a finding

    def test_ctrl_c_ends_every_worker(self):
        process = self.start_sweep()
        os.killpg(process.pid, signal.SIGINT)  # a terminal signals the whole group
        self.assert_clean_exit(process, 130)

    def test_workers_exit_with_killed_parent(self):
        process = self.start_sweep()
        process.kill()
        self.assert_clean_exit(process, -signal.SIGKILL)

    def test_ctrl_c_during_import_ends_worker(self):
        (self.directory / "kernels.py").write_text(KERNELS + "blocking(0)")
        self.test_ctrl_c_ends_every_worker()


class TestFiles(SweepTestCase):
    def test_invalid_line_is_reported_and_others_run(self):
        lines = [
            make_line("correct"),
            "kernels.correct(",
            'kernels.system("touch x")',
            make_line("correct", 4),
        ]
        output = self.run_sweep([*lines, 'kernels.os.system("touch x")'], code=1)
        self.assertIn("calls.txt:2: it is not a call", output)
        self.assertIn("calls.txt:3: kernels.system is not a public function", output)
        self.assertIn("5 lines: 2 passed, 3 refused", output)
        self.assertFalse((self.directory / "x").exists())

    def test_crlf_bom_blank_and_duplicate_lines_are_ignored(self):
        lines = [make_line("correct"), make_line("wrong_float32")]
        self.run_sweep(lines, results="clean", code=1)
        self.run_sweep([f"\ufeff{lines[0]}\r", "\r", f"  {lines[1]} \r", lines[0]], code=1)
        self.assertEqual(self.read_outcomes(), self.read_outcomes("clean"))

    def test_selection(self):
        lines = [make_line("correct", length) for length in range(1, 13)]
        for shard in ("1/2", "2/2"):
            self.assertNotIn("12 lines", self.run_sweep(lines, "--shard", shard, "-n", 1))
        self.assertEqual(set(self.read_outcomes()), set(lines))
        self.run_sweep(lines, "-k", "[1", "--max-elements", 10, results="few")
        self.assertEqual(set(self.read_outcomes("few")), {lines[0], lines[9]})

    def test_sweep_without_verdict_exits_with_2(self):
        self.assertIn(
            "nothing was checked", self.run_sweep([make_line("correct")], "-k", "no", code=2)
        )
        self.assertIn(
            "is not present", self.run_sweep([make_line("correct")], "--places", "gpu", code=2)
        )
        self.assertIn(
            "No module named", self.run_sweep([make_line("correct")], "--module", "absent", code=2)
        )
        self.assertIn(
            "did you mean", self.run_sweep([make_line("correct")], "--checks", "edge", code=2)
        )

    def test_checks_option_adds_checks(self):
        self.run_sweep([make_line("correct")], "--checks", "edge_cases,timing")
        checks = [row["check"] for row in self.read_lines()[make_line("correct")]]
        self.assertEqual(checks, ["check_output_stability", "check_edge_cases", "timeit_output"])


@needs("distributed")
class TestCluster(SweepTestCase):
    def test_two_hosts_give_the_same_verdicts(self):
        script = """
            import subprocess, sys
            from distributed import LocalCluster

            if __name__ == "__main__":
                with LocalCluster(2, 1, host="127.0.0.1", dashboard_address=None) as cluster:
                    command = [sys.executable, "-m", "optest", *sys.argv[1:]]
                    sys.exit(subprocess.call([*command, "--dask", cluster.scheduler_address]))
        """
        lines = [
            make_line("crashes"),
            make_line("wrong_float32"),
            *(make_line("correct", n) for n in range(250)),
        ]
        self.run_sweep(lines, results="local", code=1)
        arguments = ("sweep", "calls.txt", "--results", "results", "--module", "kernels", "-n", 1)
        process = python(self.project(hosts=script) / "hosts.py", *arguments, cwd=self.directory)
        self.assertEqual(process.returncode, 1, process.stderr)
        self.assertEqual(self.read_outcomes(), self.read_outcomes("local"))


class TestDeviceNames(SweepTestCase):
    def test_device_index_is_stored_only_if_user_specified(self):
        record = Record("a line", "check_grad", backend="torch", message="on gpu:1/eager, no")
        for places, expected in ((["gpu"], "on gpu/eager, no"), (["gpu:1"], record.message)):
            worker = SweepWorker(Settings(places=places), 1)
            worker.places = {"torch": ["gpu:1"]}
            self.assertEqual(worker._make_row(record)["message"], expected)
