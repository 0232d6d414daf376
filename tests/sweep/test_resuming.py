"""Only an interrupted sweep is resumed, and only while its verdicts are still valid."""

import shutil
import signal
import subprocess
import unittest

import numpy as np

from optest.sweep import recording
from tests.support import needs
from tests.sweep.support import KERNELS, UNREACHABLE_TIMEOUT, SweepTestCase, make_line, wait_until

DOUBLE_MODULE = "def double(x):\n    return x * 2\n"
COUNTED_LINE = make_line("counted", extra_arguments=', "first"')
ARGUMENTS = ("sweep", "calls.txt", "--results", "results", "--module", "kernels", "-n", 1)
ARGUMENTS += ("--timeout", UNREACHABLE_TIMEOUT)
CODE = "the code of a module or library"


class TestResumeReusesStaleVerdict(SweepTestCase):
    def test_changed_module_source_invalidates_pass(self):
        (self.directory / "kernels.py").write_text(DOUBLE_MODULE)
        self.run_sweep([make_line("double")], "-n", 1)
        (self.directory / "kernels.py").write_text("def double(x):\n    return x * x.itemsize\n")
        self.run_sweep([make_line("double")], "-n", 1, code=1)

    def test_changed_framework_version_is_rechecked(self):
        self.run_sweep([make_line("correct")], "-n", 1)
        (results_file,) = (self.directory / "results").glob("*.jsonl")
        results_file.write_text(results_file.read_text().replace(np.__version__, "2.1.0"))
        self.assertNotIn("reused", self.run_sweep([make_line("correct")], "-n", 1))
        self.assertEqual(self.count_stored_lines(), 2)

    def test_added_module_option_invalidates_refusal(self):
        (self.directory / "calls.txt").write_text(make_line("correct"))
        output = self.run_command("sweep", "calls.txt", "--results", "results", "-n", 1, code=1)
        self.assertIn("name your own module in --module", output)
        self.run_command(*ARGUMENTS)

    def test_longer_timeout_invalidates_hang(self):
        (self.directory / "block").touch()
        self.assertIn(
            "hung", self.run_sweep([make_line("blocking")], "--timeout", 0.2, "-n", 1, code=1)
        )
        (self.directory / "block").unlink()
        self.run_command(*ARGUMENTS)


class InterruptedSweepTestCase(SweepTestCase):
    def setUp(self):
        super().setUp()
        self.lines_before_block = [make_line("wrong_float32"), COUNTED_LINE]

    def interrupt_sweep(self, *options, signal_number=signal.SIGINT, arguments=ARGUMENTS):
        """Interrupt a sweep after it has stored `lines_before_block`."""
        lines = [*self.lines_before_block, make_line("blocking")]
        (self.directory / "calls.txt").write_text("\n".join(lines))
        process = self.start_blocked_sweep(*arguments, *options)
        wait_until(lambda: self.count_stored_lines() >= len(self.lines_before_block))
        process.send_signal(signal_number)
        self.wait_for_exit(process, 130 if signal_number == signal.SIGINT else -signal_number)
        (self.directory / "block").unlink()
        (self.directory / "ran first").unlink()

    def assert_resumed(self, *options, **environment):
        output = self.run_command(*ARGUMENTS, *options, code=1, **environment)
        self.assertIn("reused 2 line(s)", output)
        self.assertFalse((self.directory / "ran first").exists())
        return output

    def assert_rechecked(self, change, *options, arguments=ARGUMENTS, **environment):
        output = self.run_command(*arguments, *options, code=1, **environment)
        self.assertNotIn("reused", output)
        self.assertTrue((self.directory / "ran first").exists())
        if change:
            self.assertRegex(output, f"not resuming the interrupted sweep.*{change}")

    def extend_module(self, source):
        (self.directory / "kernels.py").write_text(f"{KERNELS}\n{source}\n")


class TestUnchangedSweep(InterruptedSweepTestCase):
    def test_resumes_after_sigint_and_rechecks_after_finishing(self):
        self.interrupt_sweep()
        self.assertIn("3 lines: 2 passed, 1 failed", self.assert_resumed())
        self.assertEqual(len(self.read_lines()), 3)
        self.assertEqual(list(self.directory.glob("results/*.checkpoint")), [])
        self.assert_rechecked(None)

    def test_resumes_after_sigkill_in_another_shell(self):
        self.interrupt_sweep(signal_number=signal.SIGKILL)
        (self.directory / "kernels.py").touch()
        self.assert_resumed(SSH_TTY="/dev/pts/9", SLURM_JOB_ID=7)

    @needs("torch")
    def test_resumes_with_torch(self):
        self.lines_before_block[0] = 'torch.sin(Tensor([4],"float32"))'
        self.interrupt_sweep()
        self.assertIn("reused 2 line(s)", self.run_command(*ARGUMENTS))

    @needs("paddle")
    def test_resumes_with_paddle(self):
        self.lines_before_block[0] = 'paddle.sin(Tensor([4],"float32"))'
        self.interrupt_sweep()
        self.assertIn("reused 2 line(s)", self.run_command(*ARGUMENTS))

    def test_edited_list_resumes_with_current_line_numbers(self):
        self.interrupt_sweep()
        (self.directory / "calls.txt").write_text(
            "\n".join([make_line("correct"), *self.lines_before_block])
        )
        self.assertIn("from calls.txt:2", self.assert_resumed())

    def test_other_selection_does_not_delete_checkpoint(self):
        self.interrupt_sweep()
        self.run_command(*ARGUMENTS, "-k", "blocking")
        self.assert_resumed()

    def test_running_sweep_is_not_resumed(self):
        (self.directory / "calls.txt").write_text(f"{COUNTED_LINE}\n{make_line('blocking')}")
        first_process = self.start_blocked_sweep(*ARGUMENTS)
        wait_until(self.count_stored_lines)
        (self.directory / "calls.txt").write_text(COUNTED_LINE)
        self.assertNotIn("reused", self.run_command(*ARGUMENTS))
        (self.directory / "block").unlink()
        self.wait_for_exit(first_process, 0)

    def test_no_resume_option(self):
        self.interrupt_sweep()
        self.assert_rechecked(None, "--no-resume")

    def test_corrupted_checkpoint_is_ignored(self):
        self.interrupt_sweep()
        (path,) = self.directory.glob("results/*.checkpoint")
        path.write_bytes(path.read_bytes()[:50] + b"\xff")
        self.assert_rechecked(None)


class TestChangedSweep(InterruptedSweepTestCase):
    def test_module_source(self):
        self.interrupt_sweep()
        self.extend_module("gain = 2")
        self.assert_rechecked(CODE)

    def test_imported_module_in_another_directory(self):
        directory = self.project(helper="gain = 1")
        self.extend_module(f"import sys; sys.path.append({str(directory)!r}); import helper")
        self.interrupt_sweep()
        (directory / "helper.py").write_text("gain = 2")
        self.assert_rechecked(CODE)

    def test_lazily_imported_module(self):
        self.extend_module("def lazy(x):\n    import helper\n    return x * helper.gain")
        (self.directory / "helper.py").write_text("gain = 1")
        self.interrupt_sweep()
        (self.directory / "helper.py").write_text("gain = 2")
        self.assert_rechecked(CODE)

    @unittest.skipUnless(shutil.which("cc"), "cc is not installed")
    def test_rebuilt_shared_library(self):
        library = self.scratch() / "gain.so"
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-o", library, "-"]
        subprocess.run(command, input=b"int gain(void) { return 1; }", check=True)
        self.extend_module(f"_library = ctypes.CDLL({str(library)!r})")
        self.interrupt_sweep()
        subprocess.run(command, input=b"int gain(void) { return 2; }", check=True)
        self.assert_rechecked(CODE)

    def test_framework_version(self):
        self.extend_module("if os.path.exists('upgraded'): np.__version__ = '99.0'")
        self.interrupt_sweep()
        (self.directory / "upgraded").touch()
        self.assert_rechecked("a version")

    def test_installed_packages(self):
        self.interrupt_sweep()
        (self.directory / "plugin-1.0.dist-info").mkdir()
        self.assert_rechecked("installed packages")

    def test_environment_variables(self):
        self.extend_module("def get_gain(): return os.environ.get('KERNEL_GAIN')")
        self.interrupt_sweep()
        expected = r"\$FLAGS_use_mkldnn, \$KERNEL_GAIN, \$OPTEST_SEED\n"
        self.assert_rechecked(expected, FLAGS_use_mkldnn=1, KERNEL_GAIN=2, OPTEST_SEED=5)

    def test_options(self):
        self.interrupt_sweep()
        options = ("--backend", "numpy", "--checks", "stability", "--memory", 8, "--module", "math")
        options += ("--places", "cpu", "--timeout", UNREACHABLE_TIMEOUT + 1, "-n", 2)
        self.assert_rechecked(", ".join(options[::2]), *options)

    def test_recorded_tensors(self):
        def write_recording(value):
            call = recording.RecordedCall(make_line("correct"), ["x"], 1, "", "")
            content = recording.Recording([call], {}, "same identity")
            recording.write(self.directory / "step", content, {"x": np.full(3, value, "float32")})

        arguments = (*ARGUMENTS[:2], "step", *ARGUMENTS[2:])
        write_recording(1)
        self.interrupt_sweep(arguments=arguments)
        write_recording(2)
        self.assert_rechecked("a recording", arguments=arguments)
