"""Logs the calls of a kernel and of its reference to a file, which every process appends to."""

import json
import os
import zlib
from typing import NamedTuple


class LoggedCall(NamedTuple):
    role: str
    process_id: int
    is_on_device: bool
    checksum: int | None  # of the shapes and values; None for abstract values


class CallLog:
    def __init__(self, path, framework):
        self.path, self.framework = path, framework

    def wrap(self, role, function):
        def call_logged(x, y):
            arrays = [self.framework.get_values(each) for each in (x, y)]
            checksum = None
            if all(array is not None for array in arrays):
                checksum = zlib.crc32(repr([(a.shape, a.tolist()) for a in arrays]).encode())
            with open(self.path, "a") as stream:
                row = role, os.getpid(), self.framework.is_on_device(x), checksum
                print(json.dumps(row), file=stream)
            return function(x, y)

        return call_logged

    def read_calls(self, role):
        calls = (LoggedCall(*json.loads(line)) for line in self.path.read_text().splitlines())
        return [call for call in calls if call.role == role]
