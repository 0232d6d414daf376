"""Results that optest 0.2 wrote are reported as then, and are a valid baseline."""

from optest.cli.common import read_results
from optest.reporting import store
from optest.reporting.lines import Outcome
from optest.reporting.summary import Summary
from optest.reporting.verdicts import VerdictChanges
from tests.cli.test_main import CommandTestCase
from tests.reporting import release_suite
from tests.support import ROOT, python

RELEASE_0_2 = ROOT / "tests" / "data" / "release-0.2"


class TestRelease02(CommandTestCase):
    def compare_with_release(self, **environment):
        results = release_suite.write_results(self.scratch(), python, **environment)
        return VerdictChanges(*(read_results([side], None) for side in (RELEASE_0_2, results)))

    def test_every_record_is_read_and_classified(self):
        rows, problems = store.read_rows([RELEASE_0_2])
        self.assertEqual(problems, [])
        summary = Summary(rows)
        expected = {
            Outcome.PASSED: 3, Outcome.FAILED: 4, Outcome.REFUSED: 2, Outcome.NO_VALID_INPUT: 1,
        }  # fmt: skip
        self.assertEqual(summary.sweep.outcomes, expected)
        self.assertEqual([finding.line_count for finding in summary.findings], [1, 2, 1])
        self.assertEqual(summary.sweep.conventions.total(), 1)
        self.assertEqual(summary.timings, [])  # the timer ran with OPTEST_TIMING=off
        (failure,) = summary.findings[1].smallest_row["failures"]
        self.assertGreater(failure["error_ratio"], 1000)
        self.run_command("report", RELEASE_0_2, "--html", self.directory / "report.html")

    def test_unchanged_faults_are_known(self):
        changes = self.compare_with_release()
        self.assertEqual((changes.new_faults, changes.fixed, changes.lost), ([], [], []))
        self.assertEqual(changes.known, 14)

    def test_every_changed_fault_is_new(self):
        actual = {row["test"] for row in self.compare_with_release(REGRESSED=1).new_faults}
        names = ("correct_then_wrong", "wrong_then_crash", "crash_then_wrong", "other_output")
        names += ("other_edge_case", "edge_case_then_crash", "other_gradient", "check_all")
        expected = {f"test_ops.Test.test_{name}" for name in names}
        operators = release_suite.REGRESSED_OPERATORS
        expected |= {text for text in release_suite.LINES if text.split("(")[0][8:] in operators}
        self.assertEqual(actual, expected)
