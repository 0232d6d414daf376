"""The smallest injected error that fails a check, in each dtype.

Each kernel computes in float32 or float64, and has a torch reference. The fault is a factor on a
whole result, or on its element of median magnitude. A cell gives the range over the kernels.

python -m tests.benchmarks.resolution
"""

import itertools
from functools import partial

import torch
from torch.nn import functional

from optest import CannotVerify, CheckFailure, Op
from tests.benchmarks.support import quiet

KERNELS = (
    (functional.gelu, [(64, 256)]),
    (lambda x: functional.layer_norm(x, x.shape[-1:]), [(64, 256)]),
    (lambda x: x.softmax(-1), [(64, 256)]),
    (torch.matmul, [(64, 256), (256, 64)]),
    (functional.scaled_dot_product_attention, [(2, 64, 32)] * 3),
)
DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
ERRORS = [digit * 10.0**power for power in range(-14, 1) for digit in (1, 1.5, 2, 3, 5, 7)]


def make_fault(error, is_local):
    """Select the element at the first call, so that the fault is linear."""
    indices = []

    def inject_fault(y):
        indices.append(y.detach().abs().flatten().median(0).indices)
        mask = (torch.arange(y.numel()) == indices[0]) | (not is_local)
        return y * (1 + error * mask.to(y.dtype)).reshape(y.shape)

    return inject_fault


def run_faulty_kernel(formula, inject_fault, in_gradient, *args):
    upcast = [x.to(torch.promote_types(x.dtype, torch.float32)) * 1 for x in args]
    if in_gradient and upcast[0].requires_grad:
        upcast[0].register_hook(inject_fault)
    y = formula(*upcast)
    return (y if in_gradient else inject_fault(y)).to(args[0].dtype)


def find_min_detected_error(formula, args, in_gradient, is_local):
    """Search downward from a large error, so that every larger one is detected too."""

    def is_detected(error):
        function = partial(run_faulty_kernel, formula, make_fault(error, is_local), in_gradient)
        op = Op(function, args, reference=formula, backend="torch")
        try:
            op.check_grad(each_alone=False) if in_gradient else op.check_output()
        except CheckFailure as failure:
            return not isinstance(failure, CannotVerify)
        return False

    return min(itertools.takewhile(is_detected, reversed(ERRORS)), default=float("inf"))


def format_cell(dtype, in_gradient, is_local):
    torch.manual_seed(0)
    errors = [
        find_min_detected_error(
            formula, [torch.randn(s).to(dtype) for s in shapes], in_gradient, is_local
        )
        for formula, shapes in KERNELS
    ]
    return f"{min(errors):.2g} to {max(errors):.2g}"


if __name__ == "__main__":
    print("dtype | all outputs | one output | all of a gradient | one element of it")
    for dtype in DTYPES:
        with quiet():
            row = [format_cell(dtype, *kind) for kind in itertools.product((False, True), repeat=2)]
        print(dtype, *row, sep=" | ")
