"""Which deadline a run gets. The clock is simulated."""

import os
from unittest import mock

from optest.isolation import watchdog
from optest.isolation.crash import ExitCause, WorkerExit
from optest.isolation.run_state import RunStarted
from tests.support import Base, SimulatedClock


class TestWatchdog(Base):
    def setUp(self):
        self.clock = self.enter(mock.patch.object(watchdog, "monotonic", SimulatedClock()))

    def make_watchdog(self, **limits):
        return watchdog.Watchdog(os.getpid(), watchdog.WorkerLimits(**limits))

    def test_run_has_its_deadline_and_reports_its_timeout(self):
        guard = self.make_watchdog()
        guard.record_event(RunStarted(None, (), timeout=1, deadline=20))
        self.clock.advance(19)
        self.assertIsNone(guard.find_violation())
        self.clock.advance(2)
        self.assertEqual(guard.find_violation(), WorkerExit(ExitCause.TIMEOUT, 1))

    def test_judging_between_runs_has_no_deadline(self):
        guard = self.make_watchdog(stall_timeout=1)
        self.clock.advance(10 * watchdog.SETUP_TIMEOUT)
        self.assertIsNone(guard.find_violation())

    def test_memory_limit(self):
        self.assertIs(self.make_watchdog(max_bytes=1).find_violation().cause, ExitCause.MEMORY)
