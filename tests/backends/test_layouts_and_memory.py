"""Kernels that mistake where their tensors lie, or touch memory that is not theirs."""

import ctypes

import numpy as np

from optest import Buffer, Dense, Op
from optest.comparison.summary import PatternKind
from optest.execution.failures.edge import KindFailure
from optest.execution.failures.gradient import (
    GradientFailure,
    GradOutputLayoutFailure,
    LayoutDependentGradient,
)
from optest.execution.failures.output import (
    OutOfBoundsWrite,
)
from tests.backends.matchers import match_gradient, match_pattern
from tests.support import Base, framework, match_failure, needs

IMAGE = Dense((2, 3, 4, 5), low=-2, high=2)


def is_layout_failure(failure):
    return isinstance(failure, (LayoutDependentGradient, GradOutputLayoutFailure))


def view_floats(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


def get_address(x):
    return x.ctypes.data if isinstance(x, np.ndarray) else x.data_ptr()


def read_as_contiguous(x):
    """Reads a torch tensor as a kernel does that takes its pointer and ignores its strides."""
    return framework("torch").from_numpy(view_floats(x.data_ptr(), x.numel()).copy()).view(x.shape)


def make_doubling_op(read_gradient):
    class Double(framework("torch").autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, dy: 2 * read_gradient(dy))

    return Op(lambda x: Double.apply(x), (IMAGE,), backend="torch")


def restrict_to_float32(read):
    return lambda x: read(x) if x.element_size() == 4 else x


@needs("torch")
class TestLayouts(Base):
    def make_layout_fault(self, is_mistaken):
        """Reads wrongly in the layouts that `is_mistaken` picks, as one branch of a kernel may."""
        return restrict_to_float32(lambda x: x + 1 if is_mistaken(x) else x)

    def test_each_layout_is_tried_for_inputs_and_for_output_gradients(self):
        channels_last = framework("torch").channels_last
        layouts = {
            "channels-last": lambda x: x.is_contiguous(memory_format=channels_last),
            "permuted in its outer axes": lambda x: (
                x.stride(-1) == 1 and x.stride(2) > x.stride(1) > 0
            ),
            "cut from wider rows": lambda x: x.stride(-1) == 1 and x.stride(1) > x.stride(2) > 5,
            "at an offset": lambda x: x.is_contiguous() and x.storage_offset() > 1,
            "at a misaligned": lambda x: x.is_contiguous() and x.data_ptr() % 16,
            "expanded along its first": lambda x: x.stride(0) == 0 < x.stride(-1),
            "expanded along its last": lambda x: x.stride(0) > 0 == x.stride(-1),
            "expanded from one": lambda x: not any(x.stride()),
        }
        for layout, is_mistaken in layouts.items():
            with self.subTest(layout):
                forward = Op(self.make_layout_fault(is_mistaken), (IMAGE,), backend="torch")
                failure = self.assert_fails(KindFailure, forward.check_edge_cases, "views")
                self.assertIn(layout, failure.label)
                backward = make_doubling_op(self.make_layout_fault(is_mistaken))
                failure = self.assert_fails(is_layout_failure, backward.check_edge_cases, "views")
                self.assertIn(layout, failure.layout)

    def test_check_grad_tries_an_output_gradient_that_is_not_contiguous(self):
        self.passes(
            make_doubling_op(
                restrict_to_float32(lambda dy: read_as_contiguous(dy.contiguous()))
            ).check_grad
        )
        self.assert_fails(
            is_layout_failure, make_doubling_op(restrict_to_float32(read_as_contiguous)).check_grad
        )
        self.assert_fails(
            is_layout_failure, make_doubling_op(lambda dy: dy.view(-1).view(dy.shape)).check_grad
        )

    def test_a_backward_that_is_wrong_for_a_view_of_its_input(self):
        class Square(framework("torch").autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x

            @staticmethod
            def backward(ctx, dy):
                [x] = ctx.saved_tensors
                return 2 * dy * x.as_strided(x.shape, x.stride(), 0)

        op = Op(lambda x: Square.apply(x), (IMAGE,), backend="torch")
        self.passes(op.check_grad)
        self.assert_fails(match_gradient(), op.check_edge_cases, "views")

    def test_a_backward_that_is_wrong_when_one_tensor_is_passed_twice(self):
        class Product(framework("torch").autograd.Function):
            @staticmethod
            def forward(ctx, x, y):
                ctx.save_for_backward(x, y)
                ctx.is_one = x is y
                return x * y

            @staticmethod
            def backward(ctx, dz):
                x, y = ctx.saved_tensors
                return dz * y, None if ctx.is_one else dz * x

        op = Op(lambda x, y: Product.apply(x, y), (IMAGE, IMAGE), backend="torch")
        self.assert_fails(GradientFailure, op.check_edge_cases, "aliases")

    def test_a_distance_may_be_singular_where_its_inputs_are_one(self):
        op = Op(lambda x, y: (x - y).square().sum(-1).sqrt(), (IMAGE, IMAGE), backend="torch")
        self.passes(op.check_edge_cases, ["aliases", "views"])


class TestGuardBands(Base):
    def iterate_backends(self, function, **more):
        for backend in ("numpy", "torch", "paddle"):
            with self.subTest(backend):
                framework(backend)
                yield Op(function, (Dense(33),), backend=backend, modes=["eager"], **more)

    def test_a_write_beside_an_input_fails_each_check(self):
        for index, side in (
            (33, "after"),
            (33 + 1000, "after"),
            (-1, "before"),
        ):

            def write_out_of_bounds(x, index=index):
                if "32" in str(x.dtype):
                    view_floats(get_address(x) + 4 * index, 1)[...] *= 2
                return x * 2

            for op in self.iterate_backends(write_out_of_bounds, reference=lambda x: 2 * x):
                op.backward = lambda x, dy: 2 * dy
                for check in (op.check_output, op.check_grad, op.check_output_stability):
                    self.assert_fails(match_failure(OutOfBoundsWrite, name="x", side=side), check)

    def test_a_copy_of_one_element_too_many_into_a_buffer_fails(self):
        def copy(x, out, count):
            view_floats(get_address(out), count)[:] = view_floats(get_address(x), count)

        for op in self.iterate_backends(
            copy, outputs={"out": Buffer(33)}, reference=lambda x, count: x
        ):
            op.kwargs = {"count": 33}
            self.passes(op.check_output)
            op.kwargs = {"count": 34}
            self.assert_fails(
                match_failure(OutOfBoundsWrite, name="out", side="after"), op.check_output
            )

    def test_a_read_past_the_end_fails_even_if_it_is_multiplied_by_zero(self):
        def masked(x):
            return x * 0 + float((view_floats(get_address(x), 40) * (np.arange(40) < 33)).max())

        for op in self.iterate_backends(masked, reference=lambda x: x * 0 + x.max()):
            self.assert_fails(match_pattern(PatternKind.NAN), op.check_output)


def copy_with_overrun(x, extra):
    """Stores `extra` elements too many at some lengths: those at which malloc has room for one."""
    y = x.detach().contiguous() * 1
    if x.element_size() == 4 and x.numel() % 16 == 1:
        view_floats(get_address(y) + 4 * x.numel(), extra)[...] = 0
    return y


@needs("torch")
class TestOwnAllocations(Base):
    def test_one_element_past_its_own_output_fails_at_an_odd_width(self):
        def op(extra):
            return Op(lambda x: copy_with_overrun(x, extra), (Dense(32),), backend="torch")

        self.passes(op(0).check_edge_cases, "widths", no_grad_set="x")
        expected = match_failure(OutOfBoundsWrite, is_allocation=True, is_backward=False)
        self.assert_fails(expected, op(1).check_edge_cases, "widths", no_grad_set="x")

    def test_write_past_an_allocation_in_the_backward_fails(self):
        right, wrong = (
            make_doubling_op(lambda dy: copy_with_overrun(dy, 0)),
            make_doubling_op(lambda dy: copy_with_overrun(dy, 1)),
        )
        right.args = wrong.args = (Dense(32),)
        self.passes(right.check_edge_cases, "widths")
        self.assert_fails(
            match_failure(OutOfBoundsWrite, is_allocation=True, is_backward=True),
            wrong.check_edge_cases,
            "widths",
        )

    def test_write_past_an_allocation_in_a_registered_operator_fails(self):
        torch = framework("torch")

        @torch.library.custom_op("optest_tests::unmasked", mutates_args=())
        def unmasked(x: torch.Tensor) -> torch.Tensor:
            return copy_with_overrun(x, 1)

        op = Op(unmasked, (Dense(32),), backend="torch")
        self.assert_fails(
            match_failure(OutOfBoundsWrite, is_allocation=True),
            op.check_edge_cases,
            "widths",
            no_grad_set="x",
        )

    def test_an_out_argument_may_grow(self):
        torch = framework("torch")
        op = Op(lambda x: torch.mul(x, 2, out=x.new_empty(1).resize_(0)), (Dense(32),))
        op.backend = "torch"
        self.passes(op.check_edge_cases, "widths", no_grad_set="x")


class TestFreshMemory(Base):
    def test_an_output_that_is_taken_to_start_as_zeros_fails_at_any_size(self):
        for backend in ("numpy", "torch", "paddle"):
            module = framework(backend)
            for size in (3, 300, 10_000_000):
                with self.subTest(backend, size=size):
                    op = Op(
                        lambda x, m=module: m.empty_like(x) * 0 + x, (Dense(size),), backend=backend
                    )
                    op.reference, op.modes = lambda x: x, ["eager"]
                    self.assert_fails(match_pattern(PatternKind.NAN), op.check_output)

    @needs("torch")
    def test_uninitialized_gradient_fails(self):
        empty_like = framework("torch").empty_like
        self.assert_fails(
            match_gradient(), make_doubling_op(lambda dy: empty_like(dy) * 0 + dy).check_grad
        )
