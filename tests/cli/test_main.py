"""`optest report`, `optest compare` and `optest info`."""

import contextlib
import io
import json
import re
from html.parser import HTMLParser

from optest.cli.main import main
from tests.reporting.test_store import HEADER, VERSION_1, read_stored_rows
from tests.support import Base, python

SPECIAL_TEXT = "<script>alert(1)</script> a|b [cpu] [/x] :smile: \x1b[2J \x07 \ud800"
ESCAPED_TEXT = r"<script>alert(1)</script> a|b [cpu] [/x] :smile: \x1b[2J \x07 \ud800"
SPECIAL_TEXT_SUITE = f"""{HEADER}
TEXT = {SPECIAL_TEXT!a}

def refuse(x):
    raise ValueError(TEXT)

def kernel(x):
    return np.tanh(x)

kernel.__name__ = kernel.__qualname__ = "<b>|[cpu]"

class Test(Tanh):
    def id(self):
        return TEXT
    def test_error(self):
        self.reference = refuse
        self.check_output()
    def test_timed(self):
        self.python_api = kernel
        self.check_output()
        self.timeit_against(kernel, iters=2)
"""
TIMED_SUITE = f"""{HEADER}
class Test(Tanh):
    def test(self):
        self.timeit_against(np.sin, iters=2)
"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


class CommandTestCase(Base):
    def setUp(self):
        super().setUp()
        self.directory = self.scratch()

    def run_command(self, *args, code=0):
        """Return the command's output. It runs in this process, to save the imports."""
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            try:
                exit_code = main([str(arg) for arg in args])
            except SystemExit as stop:
                exit_code = stop.code
        self.assertEqual(exit_code, code, output.getvalue())
        return output.getvalue()

    def run_suite(self, source, **environment):
        directory = self.project(test_ops=source)
        python("-m", "unittest", cwd=directory, OPTEST_RESULTS="results", **environment)
        return directory / "results"


class TestReport(CommandTestCase):
    def test_terminal_and_page(self):
        process = python(
            "-m", "optest", "report", VERSION_1, "--html", "a.html", cwd=self.directory
        )
        self.assertEqual((process.returncode, process.stderr), (0, ""))
        for line in (
            r"crash +test_k.TestA.test_crash +check_output",
            r"sin +fail",
            r"tanh +forward +cpu/eager +3.96 us",
            r"sin +1.441 +slower",
            r"1 +tanh +the GPU: none is present",
            r"5 checks: 1 crash, 1 fail, 3 pass\n$",
        ):
            self.assertRegex(process.stdout, line)
        page = Page(self.directory / "a.html")
        for text in ("Coverage", "3.96 us", "1.42 to 1.5", "1.34e+06", "worst at [19, 10]"):
            self.assertIn(text, page.text)
        self.assertLessEqual({"svg", "rect", "circle"}, page.tags)
        self.assertEqual({link[0] for link in page.links}, {"#"})

    def test_truncated_tables_have_caption(self):
        output = self.run_command(
            "report", VERSION_1, "--rows", 1, "--html", self.directory / "a.html"
        )
        self.assertIn("the first 1 of 2", output)
        self.assertNotIn("test_wrong", output)
        self.assertIn("the first 1 of 2", Page(self.directory / "a.html").text)

    def test_truncated_line_is_reported(self):
        (self.directory / "a.jsonl").write_bytes(VERSION_1.read_bytes() + b'{"vers')
        self.assertRegex(
            self.run_command("report", self.directory), r"(?s)a.jsonl:10: .*truncated.*5 checks"
        )

    def test_unusable_input(self):
        (self.directory / "empty.jsonl").touch()
        (self.directory / "newer.jsonl").write_text('{"version": 2}')
        for args, cause in (
            ([self.directory / "absent"], "no results here"),
            ([self.scratch()], "no results here"),
            ([self.directory / "empty.jsonl"], "no records"),
            ([self.directory / "newer.jsonl"], "needs a newer optest"),
            ([VERSION_1, "--rows", "0"], "positive integer"),
            ([VERSION_1, "--html", self.directory / "empty.jsonl"], "not written over results"),
            ([VERSION_1, "--html", self.directory / "absent" / "a.html"], "a.html"),
        ):
            self.assertIn(cause, self.run_command("report", *args, code=2))

    def test_special_characters_are_escaped(self):
        results = self.run_suite(SPECIAL_TEXT_SUITE)
        html, markdown = self.directory / "a.html", self.directory / "a.md"
        report = self.run_command("report", results, "--html", html)
        gate = self.run_command("compare", results, results, "--markdown", markdown)
        page, summary = Page(html), markdown.read_text("utf-8")
        for text in (report, page.text):
            self.assertIn(f"ValueError: {ESCAPED_TEXT}", text)
            self.assertIn("|[cpu]", text)
        self.assertIn(ESCAPED_TEXT, gate)
        self.assertFalse({"script", "b"} & page.tags)
        self.assertNotRegex(report + gate + page.text + summary, "[\x1b\x07]")
        self.assertIn(ESCAPED_TEXT, re.sub(r"\\(.)", r"\1", summary))
        unescaped = re.sub(r"\\.", "", summary)
        self.assertNotRegex(unescaped, r"[<\[]")
        self.assertEqual([n for line in unescaped.split("\n") if (n := line.count("|"))], [8] * 3)

    def test_ascii_terminal_gets_escapes(self):
        text = VERSION_1.read_text().replace("test_crash", "test_é")
        (self.directory / "a.jsonl").write_text(text, "utf-8")
        process = python(
            "-m", "optest", "report", ".", cwd=self.directory, PYTHONIOENCODING="ascii"
        )
        self.assertIn(r"test_\xe9", process.stdout, process.stderr)


class TestCompare(CommandTestCase):
    """Real records with their medians set, so that no verdict depends on this machine's clock."""

    def write_runs(self, *medians, test="test_speed", cpu="this", status="pass"):
        directory = self.scratch()
        (row,) = [row for row in read_stored_rows(VERSION_1) if row["measurements"]]
        row["environment"]["cpu"] = cpu
        for run, median in enumerate(medians):
            row["measurements"][0]["median"] = median * 1e-3
            row |= {"process": str(run), "test": test, "status": status}
            (directory / f"run{run}").mkdir()
            (directory / f"run{run}" / "a.jsonl").write_text(json.dumps(row))
        return directory

    def test_a_regression_exits_with_1_and_appends_markdown(self):
        summary = self.directory / "summary.md"
        summary.write_text("earlier")
        args = ("compare", self.write_runs(1), self.write_runs(2), "--markdown", summary)
        process = python("-m", "optest", *args, cwd=self.directory)
        self.assertEqual(process.returncode, 1)
        self.assertRegex(process.stdout, "1 ms +2 ms +2.000 .* slower")
        written = summary.read_text("utf-8")
        self.assertIn("earlier\n### optest: 1 slower\n\n| timing |", written)
        self.assertRegex(written, r"\| 1 ms \| 2 ms \| 2.000 \| .* \| 1 and 1 \| slower \|\n")

    def test_a_speedup_passes(self):
        self.assertIn(
            "1 faster", self.run_command("compare", self.write_runs(2), self.write_runs(1))
        )

    def test_more_runs_detect_smaller_changes(self):
        output = self.run_command("compare", self.write_runs(1), self.write_runs(1.15))
        self.assertRegex(output, "fewer than 3 runs.*\n1 inconclusive")
        old, new = (
            self.write_runs(1, 1.01, 0.99, 1, 1),
            self.write_runs(1.15, 1.16, 1.14, 1.15, 1.15),
        )
        output = self.run_command("compare", old, new, code=1)
        self.assertIn("5 and 5", output)
        self.assertNotIn("warning", output)
        self.assertIn("1 same", self.run_command("compare", old, new, "--threshold", 0.5))

    def test_variance_between_processes_is_not_a_regression(self):
        output = self.run_command(
            "compare", self.write_runs(1, 1.6, 1.1), self.write_runs(1.7, 1.2, 1.6)
        )
        self.assertIn("1 inconclusive", output)

    def test_different_machines_cause_warning(self):
        output = self.run_command("compare", self.write_runs(1), self.write_runs(1, cpu="that"))
        self.assertIn("warning: the machines differ in cpu: this against that", output)

    def test_a_crashed_timer_fails_the_gate(self):
        output = self.run_command(
            "compare", self.write_runs(1), self.write_runs(1, status="started"), code=1
        )
        self.assertRegex(output, "(?s)crash: test_speed timeit_against.*1 broken")

    def test_timings_on_one_side_are_listed(self):
        old, new = self.write_runs(1), self.write_runs(1)
        (old / "more.jsonl").write_bytes(VERSION_1.read_bytes())
        self.assertRegex(
            self.run_command("compare", old, new), "missing from the new runs: .*test_time"
        )
        self.assertRegex(
            self.run_command("compare", new, old, code=1), "without a baseline: .*test_time"
        )

    def test_unusable_input(self):
        old, renamed = self.write_runs(1), self.write_runs(1, test="other")
        self.assertIn("no timing in common", self.run_command("compare", old, renamed, code=2))
        for fraction in ("5", "5%", "nan"):
            output = self.run_command("compare", old, old, "--threshold", fraction, code=2)
            self.assertIn("0.05 is 5%", output)

    def test_timing_off_gives_no_timings(self):
        results = self.run_suite(TIMED_SUITE, OPTEST_TIMING="off")
        self.assertIn("OPTEST_TIMING=off", self.run_command("compare", results, results, code=2))
        self.assertEqual(self.run_command("report", results), "1 check: 1 pass\n")


class TestImports(CommandTestCase):
    def test_report_and_compare_import_no_array_library(self):
        results = VERSION_1.with_name("release-0.2")
        source = f"""if True:
            import sys
            from optest.cli.main import main
            assert main(["report", {str(results)!r}, "--html", "a.html"]) == 0
            assert main(["compare", {str(results)!r}, {str(results)!r}]) == 0
            sys.exit(" ".join({{"numpy", "torch", "paddle", "jax"}} & sys.modules.keys()) or 0)
        """
        process = python("-c", source, cwd=self.directory)
        self.assertEqual((process.returncode, process.stderr), (0, ""))


class TestInfo(CommandTestCase):
    def test_a_broken_framework_does_not_hide_the_others(self):
        broken = "raise OSError('libcudart is missing')"
        directory = self.project(paddle=broken, torch=broken, jax=broken)
        process = python("-m", "optest", "info", cwd=directory)
        self.assertEqual(process.returncode, 0, process.stderr)
        self.assertRegex(process.stdout, r"(?m)^python: 3\.")
        self.assertIn("back end paddle: libcudart is missing", process.stdout)
        self.assertRegex(process.stdout, r"back end numpy \S+: places cpu; modes eager")
