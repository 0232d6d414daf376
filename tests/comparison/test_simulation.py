"""What only rounding that is simulated inside the formula gets right."""

import os
from unittest import mock

import numpy as np

from optest import Op
from optest.execution.failures.edge import SingleGradOutputFailure
from optest.execution.failures.gradient import GradientFailure
from optest.execution.failures.output import ValueMismatch
from tests.support import Base, framework, match_failure, needs, tampered, uniform


@needs("torch", "ml_dtypes")
class TorchBase(Base):
    def setUp(self):
        super().setUp()
        self.torch = framework("torch")
        self.torch.manual_seed(0)


class TestAccumulators(TorchBase):
    def make_block_product(self, accumulator_dtype):
        def multiply_blocks(x, weight):
            total = x.new_zeros(len(x), len(weight), dtype=accumulator_dtype or x.dtype)
            for x_block, weight_block in zip(x.split(128, 1), weight.split(128, 1), strict=True):
                total += x_block @ weight_block.T
            return total.to(x.dtype)

        return multiply_blocks

    def assert_only_float32_passes(self, reference):
        args = tuple(self.torch.randn(rows, 7168).bfloat16() for rows in (16, 64))
        correct, wrong = (
            Op(self.make_block_product(dtype), args, reference=reference)
            for dtype in (self.torch.float32, None)
        )
        self.passes(correct.check_output)
        self.assert_fails(ValueMismatch, wrong.check_output)

    def test_bfloat16_accumulator_across_blocks_fails(self):
        self.assert_only_float32_passes(lambda x, weight: x @ weight.T)

    def test_loop_in_the_reference_does_not_excuse_it(self):
        self.assert_only_float32_passes(self.make_block_product(None))


class TestSmallElements(Base):
    def assert_flush_fails(self, sigmoid, x):
        self.passes(Op(sigmoid, (x,), reference=sigmoid).check_output)
        flushed = Op(lambda x: sigmoid(x) * (sigmoid(x) > 1e-7), (x,), reference=sigmoid)
        self.assert_fails(ValueMismatch, flushed.check_output)

    def test_flushed_sigmoid_fails_in_numpy(self):
        x = uniform(64, 256, low=-20, high=20, dtype="float32")
        self.assert_flush_fails(lambda x: 1 / (1 + np.exp(-x)), x)

    @needs("torch")
    def test_flushed_sigmoid_fails_in_torch(self):
        torch = framework("torch")
        torch.manual_seed(0)
        self.assert_flush_fails(torch.sigmoid, torch.randn(64, 256) * 6)

    @needs("jax")
    def test_flushed_sigmoid_fails_in_jax(self):
        jax = framework("jax")
        x = jax.numpy.asarray(uniform(64, 256, low=-20, high=20, dtype="float32"))
        self.assert_flush_fails(jax.nn.sigmoid, x)

    def test_function_may_be_computed_as_a_difference(self):
        x = uniform(64, 256, low=-12, high=2, dtype="float32")
        softplus = Op(lambda x: np.log(1 + np.exp(x)), (x,), reference=lambda x: np.logaddexp(0, x))
        self.passes(softplus.check_output)


class TestAngles(TorchBase):
    def make_op(self, first_position, shift):
        torch = self.torch

        def rotate(query, positions, dtype):
            rates = 10000.0 ** -(torch.arange(0, 64, 2, dtype=dtype) / 64)
            angles, (low, high) = positions[:, None] * rates, query.chunk(2, -1)
            cos, sin = angles.cos(), angles.sin()
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        return Op(
            lambda query, positions: rotate(query, positions + shift, torch.float32),
            (torch.randn(4, 24, 64), torch.arange(24) + first_position),
            reference=lambda query, positions: rotate(query, positions, query.dtype),
        )

    def test_float32_angles_pass_and_a_wrong_position_fails(self):
        for first_position in (1000, 30_000):
            with self.subTest(first_position):
                self.passes(self.make_op(first_position, 0).check_output)
                self.assert_fails(ValueMismatch, self.make_op(first_position, 1).check_output)


class TestModules(TorchBase):
    def assert_only_correct_gradient_passes(self, function, *shapes, dtype):
        def scale_gradient(x, *others):
            return function(tampered("torch", lambda dy: dy * 1.03)(x), *others)

        args = tuple(self.torch.randn(shape).to(dtype) for shape in shapes)
        self.passes(Op(function, args).check_grad)
        self.assert_fails(GradientFailure, Op(scale_gradient, args).check_grad)

    def test_bias_before_a_norm(self):
        def normalize(x, bias):
            return self.torch.nn.functional.batch_norm(x + bias, None, None, training=True)

        for dtype in (self.torch.float32, self.torch.bfloat16):
            with self.subTest(dtype):
                self.assert_only_correct_gradient_passes(normalize, (64, 16), 16, dtype=dtype)

    def test_bias_before_a_norm_under_transforms_and_at_zeros(self):
        torch = self.torch
        module = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3), torch.nn.BatchNorm2d(4))
        op = Op(module, (torch.rand(3, 2, 48, 48),))
        self.passes(op.check_transforms)
        self.passes(op.check_edge_cases, only=["zeros", "views"])

    def test_additive_mask_keeps_its_values_in_edge_cases(self):
        torch, seen = self.torch, set()

        def attend(scores, mask):
            seen.update(mask.round().flatten().tolist())
            return (scores + mask).softmax(-1)

        self.enter(mock.patch.dict(os.environ, OPTEST_ISOLATION="off"))
        op = Op(attend, (torch.randn(6, 6), torch.full((6, 6), -1e9).triu(1)))
        self.passes(op.check_edge_cases, only=["signs", "large"], no_grad_set=["mask"])
        self.assertEqual({value for value in seen if value > -9e8}, {0})

    def test_bias_before_an_instance_norm(self):
        torch = self.torch
        module = torch.nn.Sequential(torch.nn.Conv2d(2, 8, 3), torch.nn.InstanceNorm2d(8))
        self.passes(Op(module.bfloat16(), (torch.rand(3, 2, 16, 16).bfloat16(),)).check_grad)

    def test_fully_masked_row(self):
        torch = self.torch
        for value in (-1e4, torch.finfo().min):
            mask = torch.full((12, 12), value).triu(1).index_fill(0, torch.tensor(3), value)

            def attend(q, k, v, mask=mask):
                return (q @ k.mT / 4 + mask.to(q.dtype)).softmax(-1) @ v

            with self.subTest(value):
                self.assert_only_correct_gradient_passes(
                    attend, *[(12, 16)] * 3, dtype=torch.float32
                )
                args = tuple(torch.randn(12, 16) for _ in range(3))
                self.passes(Op(attend, args).check_output_stability)

    def test_term_of_a_small_output_is_checked_alone(self):
        def compute_pair(x, transform=lambda x: x):
            return x.sin(), transform(x).square().mean(-1) / 1000

        args = (self.torch.randn(16, 101).bfloat16(),)
        self.passes(Op(lambda x: compute_pair(x), args, reference=compute_pair).check_grad)
        scale_gradient = tampered("torch", lambda dy: dy * 1.1)
        wrong = Op(lambda x: compute_pair(x, scale_gradient), args, reference=compute_pair)
        self.assert_fails(match_failure(SingleGradOutputFailure, name="out1"), wrong.check_grad)

    def test_near_ties_in_a_pool(self):
        functional = self.torch.nn.functional
        self.assert_only_correct_gradient_passes(
            lambda x, weight: functional.max_pool2d(functional.conv2d(x, weight), 2),
            (2, 4, 18, 18),
            (8, 4, 3, 3),
            dtype=self.torch.bfloat16,
        )


@needs("jax")
class TestJaxGradients(Base):
    def test_bias_before_a_norm(self):
        jax = framework("jax")

        def normalize(x, bias):
            return jax.nn.standardize(x + bias, 0, algorithm="stable")

        def scale_gradient(x, bias):
            return normalize(tampered("jax", lambda dy: dy * 1.03)(x), bias)

        arrays = uniform(64, 16, dtype="float16"), 8 * uniform(16, dtype="float16")
        args = tuple(map(jax.numpy.asarray, arrays))
        self.passes(Op(normalize, args).check_grad)
        self.assert_fails(GradientFailure, Op(scale_gradient, args).check_grad)


class TestUnsimulatedReferences(Base):
    def test_integer_reference_of_a_float_result(self):
        def count_positive(x):
            return (x > 0).sum(-1)

        def make_op(offset):
            return Op(
                lambda x: (count_positive(x) + offset).astype(x.dtype),
                (uniform(4, 6, dtype="float32"),),
                reference=count_positive,
            )

        self.passes(make_op(0).check_output)
        self.assert_fails(ValueMismatch, make_op(1).check_output)

    def test_reference_that_refuses_the_simulation_is_opaque(self):
        def reference(x):
            assert type(x) is np.ndarray
            return x @ x.T

        x = uniform(32, 64, dtype="float32")
        self.passes(Op(lambda x: x @ x.T, (x,), reference=reference).check_output)
        wrong = Op(lambda x: 1.001 * x @ x.T, (x,), reference=reference)
        self.assert_fails(ValueMismatch, wrong.check_output)
