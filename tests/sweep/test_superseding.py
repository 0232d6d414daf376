"""Reports count a line that was swept several times once, by its newest verdict."""

import json

from optest.cli.common import read_results
from optest.reporting import store
from optest.reporting.summary import Summary
from optest.sweep import recording
from tests.support import ROOT, needs
from tests.sweep.support import KERNELS, SweepTestCase, make_line

LAZY_FAULT_MODULE = """
import torch
def scale(x): return x * (3 if x.device.type == "lazy" else 2)
"""


class TestDuplicateLinesInReport(SweepTestCase):
    def fix_kernel(self):
        (self.directory / "kernels.py").write_text(KERNELS + "wrong_float32 = correct")

    def test_line_swept_twice_is_counted_once(self):
        for results in ("results/first", "results/second"):
            self.run_sweep([make_line("correct")], "-n", 1, results=results)
        self.assertIn(
            "1 line: 1 passed; 0 finding(s)\n1 check:", self.run_command("report", "results")
        )

    def test_newest_verdict_counts_in_any_file_order(self):
        self.run_sweep(
            [make_line("wrong_float32"), make_line("correct")], "-n", 1, results="old", code=1
        )
        self.fix_kernel()
        self.run_sweep([make_line("wrong_float32")], "-n", 1, results="new")
        for paths in (("old", "new"), ("new", "old")):
            self.assertIn("2 lines: 2 passed; 0 finding(s)", self.run_command("report", *paths))

    def test_compare_uses_newest_verdict(self):
        self.run_sweep([make_line("wrong_float32")], "-n", 1, code=1)
        self.fix_kernel()
        for results in ("baseline", "results"):
            self.run_sweep([make_line("wrong_float32")], "-n", 1, results=results)
        self.run_command("compare", "baseline", "results")

    def test_compare_keeps_timings_of_every_run(self):
        for _ in range(2):
            self.run_sweep([make_line("correct")], "-n", 1, "--checks", "timing")
        rows = read_results([self.directory / "results"], None)
        self.assertEqual(sum(len(row["measurements"]) for row in rows), 2)
        self.assertEqual((len(Summary(rows).timings), Summary(rows).sweep.line_count), (1, 1))

    def test_other_check_does_not_hide_failure(self):
        self.run_sweep([make_line("wrong_float32")], "-n", 1, code=1)
        self.run_sweep([make_line("wrong_float32")], "-n", 1, "--checks", "grad,timing")
        self.assertIn("1 line: 1 failed", self.run_command("report", "results"))

    @needs("torch")
    def test_cpu_pass_does_not_hide_device_failure(self):
        (self.directory / "kernels.py").write_text(LAZY_FAULT_MODULE)
        options = ("-n", 1, "--checks", "stability", "--places")
        self.run_sweep([make_line("scale")], *options, "cpu,lazy", code=1)
        self.run_sweep([make_line("scale")], *options, "cpu")
        self.assertIn("1 line: 1 failed", self.run_command("report", "results"))

    def test_recording_supersedes_only_the_one_at_its_path(self):
        calls = [recording.RecordedCall(make_line("correct"), [None], 1, "", "")]
        for name, identity in (("a", "first"), ("b", "second"), ("a", "third")):
            recording.write(self.directory / name, recording.Recording(calls, {}, identity), {})
            self.run_command("sweep", name, "--results", "results", "--module", "kernels", "-n", 1)
        self.assertIn("2 lines: 2 passed", self.run_command("report", "results"))

    def test_results_of_earlier_releases_are_read_whole(self):
        self.run_sweep([make_line("wrong_float32"), make_line("correct")], "-n", 1, code=1)
        (path,) = self.directory.glob("results/*.jsonl")
        rows = [json.loads(text) for text in path.read_text().splitlines()]
        for row in rows:
            del row["details"]["sweep"]["run"], row["failures"], row["skip_reasons"]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        paths = [path, ROOT / "tests/data/version-1.jsonl"]
        self.assertEqual(read_results(paths, None), store.read_rows(paths)[0])
