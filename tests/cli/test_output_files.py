"""No command overwrites a file of another kind, or leaves a partial file."""

import os
import stat
from unittest import mock

import numpy as np
import safetensors.numpy

import optest
from optest.sweep import recording
from tests.cli.test_main import CommandTestCase
from tests.reporting.test_store import VERSION_1
from tests.support import ROOT, framework, needs, python

CALL_LIST = b'kernels.double(Tensor([4],"float32"))\n'
RECORDING = (ROOT / "tests/data/recording-1").read_bytes()
# Writes beyond the limit fail with an `OSError`, as they do on a full disk.
RUN_WITH_SIZE_LIMIT = """
import resource, sys
from optest.cli.main import main
resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))
sys.exit(main(sys.argv[1:]))
"""


class OutputTestCase(CommandTestCase):
    def write_file(self, name, content):
        (self.directory / name).write_bytes(content)
        return self.directory / name

    def assert_write_fails_cleanly(self, path, *arguments):
        expected_files = {each: each.read_bytes() for each in self.directory.iterdir()}
        result = python("-B", "-c", RUN_WITH_SIZE_LIMIT, *arguments, cwd=self.directory)
        self.assertEqual(result.returncode, 2, result.stderr)
        self.assertIn(f"{path} cannot be written", result.stderr)
        self.assertNotIn("Traceback", result.stderr)
        self.assertEqual(
            {each: each.read_bytes() for each in self.directory.iterdir()}, expected_files
        )


class TestReportOverwritesCallList(OutputTestCase):
    def test_html_option_does_not_overwrite_call_list(self):
        for name, content in {
            "calls.txt": CALL_LIST,
            "step.calls": RECORDING,
            "index.html": b"<!doctype html>\n<title>Home</title>",
        }.items():
            path = self.write_file(name, content)
            output = self.run_command("report", VERSION_1, "--html", path, code=2)
            self.assertIn("is not an optest report", output)
            self.assertEqual(path.read_bytes(), content)

    def test_html_option_replaces_earlier_report_through_symlink(self):
        path, link = self.write_file("report.html", b""), self.directory / "latest.html"
        path.chmod(0o640)
        link.symlink_to(path)
        self.run_command("report", VERSION_1, "--html", link)
        self.run_command("report", VERSION_1, "--html", link, "--rows", 1)
        self.assertIn("the first 1 of 2", path.read_text("utf-8"))
        self.assertEqual(stat.S_IMODE(path.stat().st_mode), 0o640)
        self.assertEqual({*self.directory.iterdir()}, {path, link})

    def test_pipe_is_written_directly(self):
        for arguments, expected in (
            (("report", VERSION_1, "--html"), "<!doctype html>"),
            (("compare", VERSION_1, VERSION_1, "--markdown"), "### optest"),
        ):
            result = python("-m", "optest", *arguments, "/dev/stdout", cwd=self.directory)
            self.assertIn(expected, result.stdout, result.stderr)

    def test_markdown_option_does_not_append_to_call_list(self):
        path = self.write_file("calls.txt", CALL_LIST)
        output = self.run_command("compare", VERSION_1, VERSION_1, "--markdown", path, code=2)
        self.assertIn("is not a Markdown file", output)
        self.assertEqual(path.read_bytes(), CALL_LIST)

    def test_markdown_option_appends_to_earlier_summary_and_job_summary(self):
        job_summary = self.write_file("step_summary", b"# Build\n")
        self.enter(mock.patch.dict(os.environ, GITHUB_STEP_SUMMARY=str(job_summary)))
        for path in (job_summary, self.directory / "summary.txt"):
            for _ in range(2):
                self.run_command("compare", VERSION_1, VERSION_1, "--markdown", path)
            self.assertEqual(path.read_text("utf-8").count("### optest"), 2)

    def test_failed_write_preserves_report_and_summary(self):
        path = self.directory / "report.html"
        self.run_command("report", VERSION_1, "--html", path)
        self.assert_write_fails_cleanly(path, "report", VERSION_1, "--html", path)
        path = self.write_file("summary.md", b"# Build\n")
        self.assert_write_fails_cleanly(path, "compare", VERSION_1, VERSION_1, "--markdown", path)


class TestFailedRecordOverwritesRecording(OutputTestCase):
    def setUp(self):
        super().setUp()
        self.path = self.write_file("step.calls", RECORDING)

    def record_script(self, source):
        self.write_file("train.py", source.encode())
        return python("-m", "optest", "record", "-o", self.path, "train.py", cwd=self.directory)

    def test_script_that_fails_before_any_call_preserves_recording(self):
        for source, code, message in (
            ("import missing_module", 1, "ModuleNotFoundError"),
            ("def (", 1, "SyntaxError"),
            ("raise SystemExit(3)", 3, "failed before any operator call"),
            ("raise SystemExit(0)", 2, "no operator call was recorded"),
            ("pass", 2, "no operator call was recorded"),
        ):
            with self.subTest(source):
                result = self.record_script(source)
                self.assertEqual(result.returncode, code, result.stderr)
                self.assertIn(message, result.stderr)
                self.assertEqual(self.path.read_bytes(), RECORDING)
                self.assertEqual(
                    {p.name for p in self.directory.iterdir()}, {"step.calls", "train.py"}
                )

    @needs("torch")
    def test_block_that_fails_after_a_call_writes_partial_recording(self):
        x = framework("torch").ones(4)
        with self.assertRaises(ZeroDivisionError), optest.record(self.path):
            x.sin(), 1 / 0
        self.assertEqual(self.path.read_bytes(), RECORDING)
        self.assertEqual(len(recording.read(self.directory / "step.calls.partial").calls), 1)

    @needs("torch")
    def test_exit_with_0_replaces_recording(self):
        x = framework("torch").ones(4)
        with self.assertRaises(SystemExit), optest.record(self.path):
            x.sin()
            raise SystemExit(0)
        self.assertIn("sin", recording.read(self.path).calls[0].line)

    @needs("torch")
    def test_failed_write_preserves_recording(self):
        script = self.write_file("train.py", b"import torch\ntorch.ones(4).sin()\n")
        self.assert_write_fails_cleanly(self.path, "record", "-o", self.path, script)

    def test_other_files_are_refused_before_the_block_runs(self):
        weights = self.write_file("model.safetensors", safetensors.numpy.save({"w": np.ones(2)}))
        os.mkfifo(self.directory / "fifo")
        for path, message in {
            weights: "not a recording",
            self.write_file("calls.txt", CALL_LIST): "not a recording",
            self.directory / "fifo": "not a regular file",
            self.directory: "not a regular file",
            self.directory / "absent" / "step.calls": "cannot be written",
        }.items():
            self.refuses(message, self.enter, optest.record(path))

    def test_file_that_the_block_creates_is_preserved(self):
        path = self.directory / "calls.txt"
        with self.assertRaises(optest.DeclarationError), optest.record(path):
            path.write_bytes(CALL_LIST)
        self.assertEqual(path.read_bytes(), CALL_LIST)


class TestRecordingPermissions(OutputTestCase):
    def test_mode_is_0600_with_every_supported_safetensors(self):
        def save_file_under_umask(tensors, filename, metadata=None):
            """Create the file as safetensors 0.4.1, 0.6.2 and 0.7.0 do."""
            self.assertEqual(stat.S_IMODE(filename.parent.stat().st_mode), 0o700)
            filename.write_bytes(safetensors.numpy.save(tensors, metadata))

        self.addCleanup(os.umask, os.umask(0o022))
        for save_file in (safetensors.numpy.save_file, save_file_under_umask):
            path = self.write_file("step.calls", b"")
            path.chmod(0o644)
            with mock.patch("safetensors.numpy.save_file", save_file), optest.record(path):
                pass
            self.assertEqual(oct(stat.S_IMODE(path.stat().st_mode)), "0o600")
