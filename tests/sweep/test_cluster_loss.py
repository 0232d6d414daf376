"""A sweep on a Dask cluster that loses its workers or its scheduler."""

import json

from optest.sweep.cluster import BATCH_SIZE
from tests.support import needs
from tests.sweep.support import UNREACHABLE_TIMEOUT, SweepTestCase, make_line, wait_until


@needs("distributed")
class TestDaskClusterLoss(SweepTestCase):
    def setUp(self):
        super().setUp()
        scheduler_file = self.directory / "scheduler.json"
        self.scheduler = self.start_python(
            "-m", "distributed.cli.dask_scheduler", "--host", "127.0.0.1", "--port", 0,
            "--no-dashboard", "--dashboard-address", "127.0.0.1:0",
            "--scheduler-file", scheduler_file,
        )  # fmt: skip
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        self.address = json.loads(scheduler_file.read_text())["address"]
        self.arguments = (
            "sweep", "calls.txt", "--results", "results", "--module", "kernels", "-n", 1,
            "--timeout", UNREACHABLE_TIMEOUT, "--dask", self.address,
        )  # fmt: skip
        (self.directory / "calls.txt").write_text(make_line("blocking"))

    def start_worker(self):
        worker = self.start_python(
            "-m", "distributed.cli.dask_worker", self.address, "--host", "127.0.0.1",
            "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--no-nanny", "--nthreads", 1,
        )  # fmt: skip
        self.assertTrue(any("Registered to" in text for text in worker.stdout))
        return worker

    def test_loss_of_last_worker_exits_with_2_and_is_resumable(self):
        lines = [*(make_line("correct", n + 1) for n in range(BATCH_SIZE)), make_line("blocking")]
        (self.directory / "calls.txt").write_text("\n".join(lines))
        worker = self.start_worker()
        sweep = self.start_blocked_sweep(*self.arguments)
        worker.kill()
        self.assertIn("lost its last worker", self.wait_for_exit(sweep, 2))
        (self.directory / "block").unlink()
        self.start_worker()
        self.assertIn(f"reused {BATCH_SIZE} line(s)", self.run_command(*self.arguments))

    def test_remaining_worker_takes_over(self):
        worker = self.start_worker()
        sweep = self.start_blocked_sweep(*self.arguments)
        self.start_worker()
        worker.kill()
        worker.wait()
        (self.directory / "block").unlink()
        self.assertIn("1 line: 1 passed", self.wait_for_exit(sweep, 0))

    def test_loss_of_scheduler_exits_with_2(self):
        self.start_worker()
        sweep = self.start_blocked_sweep(*self.arguments)
        self.scheduler.kill()
        self.assertIn("lost the connection to the Dask scheduler", self.wait_for_exit(sweep, 2))

    def test_scheduler_shutdown_exits_with_2(self):
        self.start_worker()
        sweep = self.start_blocked_sweep(*self.arguments)
        self.scheduler.terminate()
        self.assertIn("the same command resumes", self.wait_for_exit(sweep, 2))

    def test_cluster_without_workers_exits_with_2(self):
        self.assertIn("has no workers", self.run_command(*self.arguments, code=2))
