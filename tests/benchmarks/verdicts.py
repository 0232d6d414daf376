"""False alarms and missed faults of check_grad, on real operators and edge-case inputs.

python -library tests.benchmarks.verdicts [seeds]
"""

import collections
import contextlib
import io
import itertools
import os
import sys

import numpy as np

import optest
from tests.support import declare, framework, tampered

SHAPE = (12, 24)
INPUTS = {
    "ordinary": lambda rng: rng.normal(size=SHAPE),
    "wide": lambda rng: rng.normal(size=SHAPE) * 10 ** rng.uniform(-3, 1, SHAPE),
    "offset": lambda rng: rng.normal(size=SHAPE) + 30,
    "masked": lambda rng: np.where(rng.random(SHAPE) < 0.3, -1e9, rng.normal(size=SHAPE)),
    "tied": lambda rng: np.round(rng.normal(size=SHAPE) * 2) / 2,
    "saturated": lambda rng: rng.normal(size=SHAPE) * 12,
}
UNARY = "sin cos tanh atan asinh erf exp expm1 square abs sigmoid".split()
POSITIVE = "log log1p log2 sqrt rsqrt reciprocal lgamma digamma".split()
ACTIVATIONS = (
    "relu relu6 gelu silu elu selu celu softplus softsign mish hardswish hardtanh leaky_relu "
    "tanhshrink softshrink hardsigmoid"
).split()
ALONG_ROWS = "sum mean amax amin logsumexp cumsum logcumsumexp var std".split()
# Where a -1e9 mask is a common input, and the outputs keep a usable precision.
TAKE_MASKS = {"softmax", "logsumexp", "amax", "exp", "sigmoid", "relu", "tanh", "sort", "max_pool"}


def build_operators(backend):
    library = framework(backend)
    nn, is_torch = library.nn.functional, backend == "torch"

    def make_weight(x, *shape):
        values = np.random.default_rng(0).normal(size=shape).astype("float32")
        return (
            library.tensor(values).to(x.dtype)
            if is_torch
            else library.to_tensor(values).astype(x.dtype)
        )

    def to_image(x):
        return x.reshape([1, 2, 12, 12])

    table = {name: getattr(library, name, None) or getattr(nn, name) for name in UNARY}
    table |= {name: lambda x, f=getattr(library, name): f(x) for name in POSITIVE}
    table |= {name: getattr(nn, name) for name in ACTIVATIONS}
    table |= {name: lambda x, f=getattr(library, name): f(x, 1) for name in ALONG_ROWS}
    return table | {
        "softmax": lambda x: nn.softmax(x, 1),
        "log_softmax": lambda x: nn.log_softmax(x, 1),
        "layer_norm": lambda x: nn.layer_norm(x, [24]),
        "normalize": nn.normalize,
        "matmul": lambda x: x @ make_weight(x, 24, 7),
        "gram": lambda x: x @ x.T,
        "sort": lambda x: library.sort(x, 1)[0] if is_torch else library.sort(x, 1),
        "topk": lambda x: library.topk(x, 3)[0],
        "flip": lambda x: library.flip(x, [0]),
        "tile": lambda x: library.tile(x, [2, 1]),
        "tril": library.tril,
        "glu": nn.glu,
        "conv2d": lambda x: nn.conv2d(to_image(x), make_weight(x, 3, 2, 3, 3)),
        "avg_pool": lambda x: nn.avg_pool2d(to_image(x), 3),
        "max_pool": lambda x: nn.max_pool2d(to_image(x), 2),
        "bilinear": lambda x: nn.interpolate(to_image(x), [17, 17], mode="bilinear"),
        "norm": lambda x: library.linalg.norm(x, 2, 1),
        "inverse": lambda x: library.linalg.inv(x[:, :12]),
        "mlp": lambda x: (
            (nn.relu(x @ make_weight(x, 24, 16)) @ make_weight(x, 16, 4)).square().mean()
        ),
    }


def build_faults(index):
    def make_element_fault(change):
        def edit(g):
            g = g.copy()
            g.flat[index] = change(g.flat[index])
            return g

        return edit

    return {
        "all 1% high": lambda g: g * 1.01,
        "one element 1% high": make_element_fault(lambda value: value * 1.01),
        "one element unwritten": make_element_fault(lambda value: 0),
        "one sign flipped": make_element_fault(lambda value: -value),
    }


def get_failure_message(backend, function, x):
    suite = declare(backend=backend, python_api=function, inputs={"x": x}, modes=["eager"])
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            suite.check_grad()
    except optest.CheckFailure as failure:
        return " ".join(str(failure).split("\nrerun")[0].split())
    return None


def select_fault_index(backend, function, x, rng):
    """Select an element above 1e-6 of the largest gradient, as a fault in a 0 changes nothing."""
    library = framework(backend)
    if backend == "torch":
        leaf = library.tensor(x.astype("float64"), requires_grad=True)
    else:
        leaf = library.to_tensor(x.astype("float64"), stop_gradient=False)
    y = function(leaf)
    (
        y * (library.tensor if backend == "torch" else library.to_tensor)(rng.normal(size=y.shape))
    ).sum().backward()
    magnitudes = np.nan_to_num(np.abs(leaf.grad.numpy()), posinf=0).ravel()
    candidates = np.flatnonzero(magnitudes > max(1e-6 * magnitudes.max(), 1e-6))
    return rng.choice(candidates) if len(candidates) else None


def main(seeds):
    counts = collections.Counter()
    for backend in ("torch", "paddle"):
        table = build_operators(backend)
        counts["operators"] += len(table)
        grid = itertools.product(range(seeds), table, INPUTS, ("float64", "float32"))
        for number, (seed, name, kind, dtype) in enumerate(grid):
            if kind == "masked" and name not in TAKE_MASKS:
                continue
            os.environ["OPTEST_SEED"] = str(number)
            rng = np.random.default_rng([seed, number])
            x = INPUTS[kind](rng)
            x = (np.abs(x) + 1e-4 if name in POSITIVE else x).astype(dtype)
            label, function = f"{backend} {name} {kind} {dtype}", table[name]
            counts["correct kernels"] += 1
            if alarm := get_failure_message(backend, function, x):
                counts["alarms"] += 1
                print(f"alarm: {label}: {alarm}")
            elif (index := select_fault_index(backend, function, x, rng)) is not None:
                fault, edit = list(build_faults(index).items())[rng.integers(4)]
                identity = tampered(backend, edit)
                counts["planted faults"] += 1
                if not get_failure_message(backend, lambda x, f=function, i=identity: f(i(x)), x):
                    counts["missed"] += 1
                    print(f"missed: {label}: {fault} at x = {x.flat[index]:.6g}")
    print(dict(counts))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
