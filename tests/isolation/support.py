"""What the tests of isolation share."""

import os
import zlib
from collections import defaultdict
from unittest import mock

from optest import backends
from optest.execution.failures.general import GeneralReason
from optest.isolation.crash import Crash
from tests.support import Base, match_failure


def match_crash(**fields):
    return match_failure(Crash, **fields)


class CallLog:
    """Records which process saw which input, in a file that workers write to as well."""

    def __init__(self, path):
        self.path = path

    def add(self, array):
        with self.path.open("a") as file:
            file.write(f"{os.getpid()} {self.identify(array)}\n")

    def identify(self, array):
        return f"{array.dtype}{array.shape}{array.strides}{zlib.crc32(array.tobytes())}"

    def read_pids_by_input(self):
        pids = defaultdict(set)
        for line in self.path.read_text().splitlines():
            pid, _, identity = line.partition(" ")
            pids[identity].add(int(pid))
        return pids


class Isolated(Base):
    def passes(self, check, *args, **keywords):
        record = super().passes(check, *args, **keywords)
        self.assert_not_skipped(GeneralReason.NO_ISOLATION, record)
        return record

    def forbid_fork(self, backend="numpy"):
        """Make checks use a fork server's worker, as they do on a device."""
        self.enter(mock.patch.object(type(backends.load(backend)), "survives_fork", False))
