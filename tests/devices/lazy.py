"""The device tests on torch's lazy device, which cannot be switched off again in a process."""

from torch._lazy import ts_backend

from tests.devices import suite

ts_backend.init()


class TestLazy(suite.TorchDevice):
    place = "lazy"
