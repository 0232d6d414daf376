"""The device tests on a second JAX host device, which must be asked for before JAX starts."""

import os

from tests.devices import suite

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"


class TestSecondHost(suite.JaxDevice):
    place = "cpu:1"
