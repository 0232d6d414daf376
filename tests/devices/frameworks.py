"""The few operations that the device tests need, spelt for each framework."""

import numpy as np

from optest import backends
from tests.support import framework


class Framework:
    """It holds no module, so that a kernel which closes over it can go to another process."""

    def __init__(self, place):
        self.place = place

    @property
    def module(self):
        return framework(self.name)

    def is_on_device(self, x):
        return backends.load(self.name).place_of(x) == self.place

    def dot(self, x, y):
        return (x * y).sum(-1)

    def get_values(self, x):
        """A NumPy copy, or None while the function is only being traced."""
        return np.asarray(self.to(x, "cpu").detach().numpy())


class Torch(Framework):
    name = "torch"

    def to(self, x, place):
        return x.to(place.replace("gpu", "cuda"))

    def get_values(self, x):
        is_batched = self.module._C._functorch.is_batchedtensor(x)
        return None if is_batched else super().get_values(x)

    def make_tensor(self, array, place):
        return self.to(self.module.from_numpy(array), place)

    def scale_backward(self, y, factor):
        return y * factor + (y * (1 - factor)).detach()


class Paddle(Framework):
    name = "paddle"

    def dot(self, x, y):
        return self.module.dot(x, y)

    def to(self, x, place):
        return x.to(place if place == "cpu" else f"{place}:0")

    def make_tensor(self, array, place):
        return self.to(self.module.to_tensor(array), place)

    def scale_backward(self, y, factor):
        class Scaled(self.module.autograd.PyLayer):
            forward = staticmethod(lambda ctx, y: y * 1.0)
            backward = staticmethod(lambda ctx, dy: dy * factor)

        return Scaled.apply(y)


class Jax(Framework):
    name = "jax"

    def _get_device(self, place):
        kind, _, index = place.partition(":")
        return self.module.devices(kind)[int(index or 0)]

    def is_on_device(self, x):
        # A tracer has no device, but a check makes its place the default one.
        return self.module.config.jax_default_device == self._get_device(self.place)

    def to(self, x, place):
        return self.module.device_put(x, self._get_device(place))

    make_tensor = to

    def get_values(self, x):
        concrete = x.to_concrete_value() if isinstance(x, self.module.core.Tracer) else x
        return None if concrete is None else np.asarray(concrete)

    def scale_backward(self, y, factor):
        return y * factor + self.module.lax.stop_gradient(y * (1 - factor))


FRAMEWORKS = {each.name: each for each in (Torch, Paddle, Jax)}
