"""The first set of model kernels for tests.benchmarks.kernels, with the faults planted in each."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, bfloat16, float16, float32, float64

FLOAT8, FLOAT8_MAX = torch.float8_e4m3fn, 448
ALL, FINE, SINGLE = (float32, float16, bfloat16), (float32, float16), (float32,)


class How(NamedTuple):
    """What a formula needs to know in order to be the reference, a right kernel or a wrong one."""

    fault: str = ""
    storage: torch.dtype | None = None  # intermediates are rounded to it

    def stored(self, x: Tensor) -> Tensor:
        return x.to(self.storage).to(x.dtype) if self.storage else x

    def pick(self, fault: str, wrong: Any, right: Any) -> Any:
        return wrong if self.fault == fault else right

    def grad_times(self, fault: str, x: Tensor, factor: Any) -> Tensor:
        """The same values. With that fault, the gradient that flows through is scaled."""
        return x.detach() + (x - x.detach()) * factor if self.fault == fault else x


class Kernel(NamedTuple):
    """A formula, its inputs, and the faults that can be planted in it."""

    formula: Callable[..., Tensor]
    inputs: Callable[[], tuple[Tensor, ...]]
    # Each fault, and the dtypes whose rounding it exceeds. Only the backward's start with "d".
    faults: dict[str, tuple[torch.dtype, ...]]
    has_backward: bool = True
    result: torch.dtype | None = None  # default: the inputs'


def but_last(size: int, count: int) -> Tensor:
    """A mask of ones that ends in `count` zeros."""
    return (torch.arange(size) < size - count).float()


def rms_norm(how: How, x: Tensor, w: Tensor) -> Tensor:
    n = x.shape[-1]
    squares = (x * x)[:, : how.pick("tail left out", n - n % 128, n)].sum(-1, keepdim=True)
    scale = (squares / how.pick("n - 1", n - 1, n) + how.pick("eps", 1e-2, 1e-6)).rsqrt()
    scale = how.grad_times("d projection x0.9", how.grad_times("d no projection", scale, 0), 0.9)
    w = how.grad_times("dw misses a row", w.expand(x.shape), but_last(len(x), 1)[:, None])
    return how.stored(x * scale) * w


def layer_norm(how: How, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    centred = x - how.grad_times("d no mean term", x.mean(-1, keepdim=True), 0)
    variance = (centred * centred).sum(-1, keepdim=True) / (
        x.shape[-1] - how.pick("unbiased", 1, 0)
    )
    scale = how.pick("eps outside", 1 / (variance.sqrt() + 1e-3), (variance + 1e-5).rsqrt())
    return how.stored(centred * scale) * w + how.grad_times("db x1.03", b, 1.03)


def softmax(how: How, x: Tensor) -> Tensor:
    e = how.stored((x - x.detach().amax(-1, keepdim=True)).exp())
    total = (e * how.pick("tail left out", but_last(x.shape[-1], 100), 1)).sum(-1, keepdim=True)
    return how.pick("x1.02", 1.02, 1) * e / how.grad_times("d no row sum", total, 0)


def swiglu(how: How, a: Tensor, b: Tensor) -> Tensor:
    gate = how.grad_times("d gate x0.95", torch.sigmoid(a * how.pick("beta", 1.05, 1)), 0.95)
    b = how.grad_times("db misses the last column", b, but_last(b.shape[-1], 1))
    return how.stored(a * gate) * b


def rope(how: How, x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    rates = how.pick("base", 10050.0, 10000.0) ** -(torch.arange(half, dtype=float64) / half)
    angles = (torch.arange(x.shape[-2], dtype=float64) + how.pick("position", 1, 0))[
        :, None
    ] * rates
    cos, sin = how.stored(angles.cos().to(x.dtype)), how.stored(angles.sin().to(x.dtype))
    low, high = x[..., :half], x[..., half:]
    turned = how.grad_times("d sign of sin", high, -1) * sin
    return torch.cat([low * cos - turned, high * cos + low * sin], -1)


def cross_entropy(how: How, z: Tensor, labels: Tensor) -> Tensor:
    kept = labels >= 0
    z = how.grad_times("d misses the tail", z, but_last(z.shape[-1], 3))
    total = how.grad_times(
        "d softmax x0.9", how.grad_times("d no softmax", z.logsumexp(-1), 0), 0.9
    )
    losses = total - z.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return (losses * kept).sum() / how.pick("counts ignored rows", len(z), kept.sum())


def attention(how: How, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    group, length = len(q) // len(k), q.shape[1]
    k = how.grad_times("dk x1.05", how.grad_times("dk x1.3", k, 1.3), 1.05)
    v = how.grad_times("dv misses the last block", v, but_last(length, 16)[:, None])
    k, v = k.repeat_interleave(group, 0), v.repeat_interleave(group, 0)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 * how.pick("scale", 1.03, 1))
    future = torch.ones(length, length, dtype=torch.bool).triu(1)
    if how.fault == "one leak in the mask":
        future[length // 4, length // 4 + 1] = False
    scores = scores.masked_fill(future, -math.inf)
    e = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    return how.stored(e) @ v / how.grad_times("d no row sum", e.sum(-1, keepdim=True), 0)


def linear(how: How, x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    x = how.grad_times("dx x1.02", x * how.pick("one term dropped", but_last(len(w), 1), 1), 1.02)
    if how.fault == "narrow accumulator":
        total = 0.0
        for i in range(0, len(w), 8):
            total = total + x[:, i : i + 8] @ w[i : i + 8]
            total = total + (total.to(bfloat16).to(x.dtype) - total).detach()
        return total + b
    return how.stored(x @ w) + b


def adamw(how: How, p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> Tensor:
    rate, step = 1e-3 if p.shape[0] % 2 else 1e-4, how.pick("step count", 11, 10)
    m, v = 0.9 * m + 0.1 * g, 0.999 * v.abs() + 0.001 * g * g
    update = m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8)
    return (
        p * (1 - rate * how.pick("no weight decay", 0, 1e-2))
        - rate * how.pick("no update", 0, 1) * update
    )


def quantise(how: How, x: Tensor) -> Tensor:
    scale = (
        FLOAT8_MAX
        / x.abs().amax(-1, keepdim=True)
        * how.pick("x0.7", 0.7, how.pick("x0.9", 0.9, 1))
    )
    return (
        how.stored(x * scale) * how.pick("last column zero", but_last(x.shape[-1], 1), 1)
    ).clamp(-FLOAT8_MAX, FLOAT8_MAX)


def scaled_matmul(how: How, a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    scale = how.pick("neighbour's scale", scale.roll(1, 0), scale) * how.pick("x1.05", 1.05, 1)
    return how.stored(a @ b) * scale


def normal(*shapes: tuple[int, ...]) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: tuple(torch.randn(shape) for shape in shapes)


def logits_and_labels() -> tuple[Tensor, Tensor]:
    labels = torch.randint(8000, (24,))
    labels[::6] = -100
    return 2 * torch.randn(24, 8003), labels


def adamw_state(rows: int) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: (
        0.1 * torch.randn(rows, 256),
        *torch.randn(2, rows, 256),
        0.5 + torch.rand(rows, 256),
    )


def float8_operands() -> tuple[Tensor, ...]:
    a, b = (8 * torch.randn(shape) for shape in [(48, 512), (512, 80)])
    return a.to(FLOAT8), b.to(FLOAT8), (1 + 0.1 * torch.rand(48, 1)) / 500


def everywhere(*faults: str) -> dict[str, tuple[torch.dtype, ...]]:
    return dict.fromkeys(faults, ALL)


KERNELS = {
    "rms_norm": Kernel(
        rms_norm,
        normal((32, 4200), (4200,)),
        everywhere("tail left out", "d no projection", "d projection x0.9", "dw misses a row")
        | {"n - 1": SINGLE, "eps": FINE},
    ),
    "layer_norm": Kernel(
        layer_norm,
        normal((64, 1000), (1000,), (1000,)),
        everywhere("d no mean term", "db x1.03") | {"unbiased": SINGLE, "eps outside": SINGLE},
    ),
    "softmax": Kernel(
        softmax, normal((32, 4100)), everywhere("tail left out", "x1.02", "d no row sum")
    ),
    "swiglu": Kernel(
        swiglu,
        normal((32, 2750), (32, 2750)),
        everywhere("beta", "d gate x0.95", "db misses the last column"),
    ),
    "rope": Kernel(rope, normal((4, 300, 64)), everywhere("base", "position", "d sign of sin")),
    "cross_entropy": Kernel(
        cross_entropy,
        logits_and_labels,
        everywhere("counts ignored rows", "d no softmax", "d softmax x0.9", "d misses the tail"),
    ),
    "attention": Kernel(
        attention,
        normal((4, 272, 64), (2, 272, 64), (2, 272, 64)),
        everywhere(
            "scale",
            "one leak in the mask",
            "dk x1.3",
            "dk x1.05",
            "dv misses the last block",
            "d no row sum",
        ),
    ),
    "linear": Kernel(
        linear,
        normal((48, 2048), (2048, 40), (40,)),
        everywhere("one term dropped", "narrow accumulator", "dx x1.02"),
    ),
    "adamw 1e-3": Kernel(
        adamw,
        adamw_state(65),
        {"no update": ALL, "step count": SINGLE, "no weight decay": SINGLE},
        False,
    ),
    "adamw 1e-4": Kernel(
        adamw, adamw_state(64), {"no update": FINE, "no weight decay": SINGLE}, False
    ),
    "quantise": Kernel(
        quantise, normal((64, 1024)), everywhere("x0.7", "x0.9", "last column zero"), False, FLOAT8
    ),
    "scaled_matmul": Kernel(
        scaled_matmul, float8_operands, everywhere("x1.05", "neighbour's scale"), False
    ),
}
