"""A custom function of each framework, and a module, each checked by one call. Run with pytest."""

import jax
import jax.numpy as jnp
import numpy as np
import paddle
import torch

import optest


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, beta):
        ctx.save_for_backward(x)
        ctx.beta = beta
        return x * torch.sigmoid(beta * x)

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        gate = torch.sigmoid(ctx.beta * x)
        return dy * gate * (1 + ctx.beta * x * (1 - gate)), None


def test_an_autograd_function():
    x = torch.randn(8, 32)
    optest.check(Swish.apply, (x, 1.5), reference=lambda x, beta: x / (1 + torch.exp(-beta * x)))


@jax.custom_vjp
def affine(params, x):
    return x @ params["w"] + params["b"]


def affine_backward(saved, dy):
    params, x = saved
    return {"w": x.T @ dy, "b": dy.sum(0)}, dy @ params["w"].T


affine.defvjp(lambda params, x: (affine(params, x), (params, x)), affine_backward)


def test_a_custom_vjp():
    w, b, x = (jnp.array(np.random.randn(*shape), "float32") for shape in ((6, 3), (3,), (5, 6)))
    optest.check(
        affine,
        ({"w": w, "b": b}, x),
        reference=lambda p, x: x @ p["w"] + p["b"],
        skip=["widths", "sizes"],  # JAX compiles for each shape, so these would take half a minute
    )


class Cube(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensor()
        return 3 * x * x * dy


def test_a_py_layer():
    optest.check(Cube.apply, (paddle.randn([4, 6]),), reference=lambda x: x**3)


class GatedLinear(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fc = torch.nn.Linear(width, 2 * width)

    def forward(self, x):
        value, gate = self.fc(x).chunk(2, -1)
        return value * Swish.apply(gate, 1.0)


def gated_linear(x, fc_weight, fc_bias):
    value, gate = (x @ fc_weight.T + fc_bias).chunk(2, -1)
    return value * gate * gate.sigmoid()


def test_a_module():
    optest.check(GatedLinear(16), (torch.randn(5, 16),), reference=gated_linear)
