"""Every line of a list gets a result: from a pipe, from a changing file, and at any size."""

import os
import tracemalloc

from optest.sweep import recording
from optest.sweep.job_queue import open_job_queue
from optest.sweep.jobs import Settings
from optest.sweep.notation import MAX_LINE_LENGTH
from optest.sweep.reading import read_call_list
from tests.support import ROOT
from tests.sweep.support import KERNELS, UNREACHABLE_TIMEOUT, SweepTestCase, make_line

OPTIONS = ("--results", "results", "--module", "kernels", "-n", 1)


class TestCallListIsReadTwice(SweepTestCase):
    def test_piped_call_list_is_not_dropped(self):
        (self.directory / "calls.txt").write_text(make_line("correct"))
        process = self.start_python("-m", "optest", "sweep", "calls.txt", "/dev/stdin", *OPTIONS)
        output = self.wait_for_exit(process, 1, stdin=make_line("wrong_float32"))
        self.assertIn("2 lines: 1 passed, 1 failed", output)

    def test_named_pipe_is_opened_once(self):
        os.mkfifo(self.directory / "pipe")
        self.start_python("-c", f"open('pipe', 'w').write({make_line('wrong_float32')!r})")
        self.assertIn(
            "1 line: 1 failed", self.run_command("sweep", "pipe", "pipe", *OPTIONS, code=1)
        )

    def test_call_list_truncated_during_sweep_loses_no_line(self):
        (self.directory / "kernels.py").write_text(KERNELS + "open('calls.txt', 'w').close()")
        self.assertIn(
            "2 lines: 2 passed", self.run_sweep([make_line("correct", 4), make_line("correct", 5)])
        )

    def test_piped_recording_is_rejected(self):
        os.mkfifo(self.directory / "pipe")
        source = f"open({str(ROOT / 'tests/data/recording-1')!r}, 'rb').read()"
        self.start_python("-c", f"open('pipe', 'wb').write({source})")
        self.assertIn("must be a regular file", self.run_command("sweep", "pipe", *OPTIONS, code=2))

    def test_recording_replaced_during_sweep_is_reported(self):
        calls = [recording.RecordedCall(make_line("blocking"), [None], 1, "", "")]
        recording.write(self.directory / "step", recording.Recording(calls, {}, "first"), {})
        arguments = ("sweep", "step", *OPTIONS, "--timeout", UNREACHABLE_TIMEOUT)
        process = self.start_blocked_sweep(*arguments)
        recording.write(self.directory / "step", recording.Recording(calls, {}, "second"), {})
        (self.directory / "block").unlink()
        self.assertIn("step changed during the sweep", self.wait_for_exit(process, 2))

    def test_memory_does_not_grow_with_line_count_or_length(self):
        path = self.directory / "calls.txt"
        path.write_text(
            "\n".join([*(make_line("correct", n) for n in range(20_000)), "x" * 20_000_000])
        )
        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        with open_job_queue() as queue:
            for job in read_call_list(path):
                queue.add_job(job.compute_key(Settings()), job)
            self.assertEqual(sum(1 for _ in queue), 20_001)
        self.assertLess(tracemalloc.get_traced_memory()[1], 1_000_000)


class TestOversizedLine(SweepTestCase):
    def count_result_bytes(self):
        return sum(path.stat().st_size for path in self.directory.glob("results/*.jsonl"))

    def test_refused_line_is_truncated_in_results(self):
        prefix = "x" * 5_000_000
        output = self.run_sweep(
            [prefix + "a", make_line("correct"), prefix + "b", prefix + "a"], code=1
        )
        self.assertIn("3 lines: 1 passed, 2 refused", output)
        self.assertIn("calls.txt:3: the line is longer than 50000 characters", output)
        self.assertLess(self.count_result_bytes(), 20_000)

    def test_recorded_line_is_truncated_in_results(self):
        calls = [recording.RecordedCall("x" * 1_000_000, [], 1, "", "")]
        recording.write(self.directory / "step", recording.Recording(calls, {}, "identity"), {})
        self.assertIn("1 line: 1 refused", self.run_command("sweep", "step", *OPTIONS, code=1))
        self.assertLess(self.count_result_bytes(), 20_000)

    def test_length_limit_is_exact_and_exempts_comments_and_blank_lines(self):
        lines = ["a" * MAX_LINE_LENGTH, "b" * (MAX_LINE_LENGTH + 1), "#" * 200_000, " " * 200_000]
        path = self.directory / "calls.txt"
        path.write_text("\r\n".join([*lines, " " * 200_000 + "c", "d"]))
        actual = [(job.text[0], job.source[-1], bool(job.error)) for job in read_call_list(path)]
        expected = [("a", "1", False), ("b", "2", True), ("c", "5", True), ("d", "6", False)]
        self.assertEqual(actual, expected)

    def test_malformed_lines_do_not_abort_sweep(self):
        integer = "0x" + "f" * 5000
        lines = [
            f"kernels.correct({integer}*2)",
            f"kernels.correct({integer})",
            f'kernels.correct(Tensor([0, {integer}],"float32"))',
            f"kernels.correct(Tensor([2], {integer}))",
            "kernels.correct(" + "-" * 40_000 + "1)",
            "kernels" + ".a" * 20_000 + "()",
            'kernels.correct("\\ud800", type(numpy.object_), -"a")',
            "\0\x1b[2J",
        ]
        output = self.run_sweep([*lines, make_line("correct")], "-n", 1, code=1)
        self.assertIn("9 lines: ", output)
        self.assertEqual(self.read_outcomes()[make_line("correct")], "passed")
