"""A Triton softmax with its backward. `make triton` runs it.

On a GPU it runs natively. Without one, Triton's interpreter runs the same kernels on the CPU.
"""

import os
import unittest

import torch

import optest

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # it must be set before Triton is imported

import triton
import triton.language as tl

PLACE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "gpu"


@triton.jit
def forward_kernel(x_ptr, y_ptr, width, PADDING: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets, in_bounds = tl.program_id(0) * width + columns, columns < width
    x = tl.load(x_ptr + offsets, mask=in_bounds, other=PADDING).to(tl.float32)
    exponentials = tl.exp(x - tl.max(x, 0))
    tl.store(y_ptr + offsets, exponentials / tl.sum(exponentials, 0), mask=in_bounds)


@triton.jit
def backward_kernel(y_ptr, dy_ptr, dx_ptr, width, ROW_SUM: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    offsets, in_bounds = tl.program_id(0) * width + columns, columns < width
    y = tl.load(y_ptr + offsets, mask=in_bounds, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + offsets, mask=in_bounds, other=0.0).to(tl.float32)
    tl.store(dx_ptr + offsets, y * (dy - ROW_SUM * tl.sum(y * dy, 0)), mask=in_bounds)


def launch_per_row(kernel, tensors, constant):
    """Run one program for each row, and return the result."""
    tensors = [tensor.contiguous() for tensor in tensors]
    result, (row_count, width) = torch.empty_like(tensors[0]), tensors[0].shape
    if result.numel():
        kernel[(row_count,)](*tensors, result, width, constant, triton.next_power_of_2(width))
    return result


class Softmax(torch.autograd.Function):
    """`padding` and `row_sum` let the tests inject faults."""

    @staticmethod
    def forward(ctx, x, padding, row_sum):
        y = launch_per_row(forward_kernel, [x], padding)
        ctx.save_for_backward(y)
        ctx.row_sum = row_sum
        return y

    @staticmethod
    def backward(ctx, dy):
        return launch_per_row(backward_kernel, [*ctx.saved_tensors, dy], ctx.row_sum), None, None


def make_softmax_op(dtype=torch.float32, padding=float("-inf"), row_sum=1.0):
    def softmax(x):
        return Softmax.apply(x, padding, row_sum)

    x = torch.randn(3, 64).to(dtype)
    return optest.Op(softmax, (x,), reference=lambda x: x.softmax(-1), places=[PLACE])


class TestSoftmax(unittest.TestCase):
    def test_softmax_passes(self):
        for dtype in (torch.float32, torch.float16):
            make_softmax_op(dtype).check_all()

    def test_zero_padding_fails_at_other_widths(self):
        op = make_softmax_op(padding=0.0)
        op.check_output()  # 64 columns leave nothing to pad
        with self.assertRaises(optest.CheckFailure) as caught:
            op.check_edge_cases("widths")
        self.assertEqual(caught.exception.failure.kinds, ("widths",))

    def test_backward_with_5_percent_error_fails(self):
        with self.assertRaises(optest.CheckFailure) as caught:
            make_softmax_op(torch.float16, row_sum=0.95).check_grad()
        self.assertEqual(caught.exception.failure.name, "x")

    def test_timers(self):
        op = make_softmax_op()
        op.timeit_output(iters=10)
        op.timeit_grad(iters=10)
