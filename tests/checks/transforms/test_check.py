"""`check_transforms`, on operators with a wrong rule, and on those with none."""

import itertools
import unittest

import numpy as np

import optest
from optest import Dense, Op
from optest.execution.failures.edge import EdgeReason
from optest.execution.failures.transforms import (
    ForwardModeError,
    TransformPart,
    TransformReason,
    VmapError,
    VmapFailure,
    VmapMismatch,
    WrongAbstractResult,
    WrongTangent,
)
from tests.isolation.support import Isolated
from tests.support import Base, framework, match_failure, needs

X = Dense((4, 6), low=-2, high=2)
_names = (f"optest_tests::twice_{i}" for i in itertools.count())


def make_product_op(jvp=None, vmap=None):
    """Return x * y with the rules `jvp` and `vmap`, which default to correct ones."""

    class Product(framework("torch").autograd.Function):
        generate_vmap_rule = vmap is None
        forward = staticmethod(lambda x, y: x * y)
        backward = staticmethod(
            lambda ctx, dz: tuple(dz * each for each in ctx.saved_tensors[::-1])
        )

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

    rule = jvp or (lambda x, y, dx, dy: dx * y + x * dy)
    Product.jvp = staticmethod(lambda ctx, dx, dy: rule(*ctx.saved_tensors, dx, dy))
    if vmap:
        Product.vmap = staticmethod(vmap)
    return Op(lambda x, y: Product.apply(x, y), (Dense((4, 4)), Dense((4, 4))), backend="torch")


def move_batch_first(x, axis):
    return x if axis is None else x.movedim(axis, 0)


def make_library_op(body=lambda x: x * 2, fake=None, backward=lambda ctx, dy: dy * 2):
    torch = framework("torch")
    operator = torch.library.custom_op(
        next(_names), body, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    if fake is not False:
        operator.register_fake(fake or torch.empty_like)
    if backward:
        operator.register_autograd(backward)
    return Op(lambda x: operator(x) + x, (X,), backend="torch")


def match_error(kind, text):
    """Match a failure of type `kind` whose `error`, from the framework, contains `text`."""
    return lambda failure: isinstance(failure, kind) and text in failure.error


def match_abstract_result(subject):
    return lambda failure: isinstance(failure, WrongAbstractResult) and subject in failure.subject


def match_batch_axis(axis):
    return lambda failure: isinstance(failure, VmapFailure) and failure.axes.get("x") == axis


@needs("torch")
class TestTorch(Base):
    def test_correct_rules_pass(self):
        def batching_rule(info, in_dims, x, y):
            return move_batch_first(x, in_dims[0]) * move_batch_first(y, in_dims[1]), 0

        for op in (make_product_op(), make_product_op(vmap=batching_rule)):
            record = self.passes(op.check_transforms)
            self.assertEqual(record.details["transforms"], ["abstract", "forward_mode", "vmap"])
            self.assertEqual(record.skips, [])

    def test_small_tangent_error_fails_in_each_dtype(self):
        for dtype, factor in (("float64", 1.001), ("float32", 1.001), ("bfloat16", 1.05)):
            with self.subTest(dtype):
                right, wrong = (
                    make_product_op(),
                    make_product_op(lambda x, y, dx, dy, f=factor: f * (dx * y + x * dy)),
                )
                right.args = wrong.args = (Dense((16, 16), dtype),) * 2
                self.passes(right.check_transforms)
                self.assert_fails(WrongTangent, wrong.check_transforms)

    def test_half_precision_layer_norm_tangent_passes(self):
        torch = framework("torch")
        for seed in range(10):
            torch.manual_seed(seed)
            op = Op(torch.nn.LayerNorm(6).bfloat16(), (torch.randn(4, 6).bfloat16(),))
            self.passes(op.check_transforms, "forward_mode")

    def test_rule_that_raises_fails(self):
        self.assert_fails(
            match_error(ForwardModeError, "IndexError"),
            make_product_op(lambda *args: args[4]).check_transforms,
        )
        broken = make_product_op(vmap=lambda info, in_dims, x, y: in_dims[2])
        self.assert_fails(match_error(VmapError, "IndexError"), broken.check_transforms)

    def test_rule_that_assumes_axis_zero_fails(self):
        def assume_first_axis(info, in_dims, x, y):
            return move_batch_first(x, in_dims[0]) * move_batch_first(y, in_dims[1]), in_dims[
                0
            ] or 0

        self.assert_fails(
            match_batch_axis(1), make_product_op(vmap=assume_first_axis).check_transforms
        )

    def test_rule_that_permutes_batch_fails(self):
        def reverse_batch(info, in_dims, x, y):
            return (move_batch_first(x, in_dims[0]) * move_batch_first(y, in_dims[1])).flip(0), 0

        self.assert_fails(VmapMismatch, make_product_op(vmap=reverse_batch).check_transforms)

    def test_wrong_backward_under_vmap_fails(self):
        inner = make_product_op(
            vmap=lambda info, dims, x, y: (move_batch_first(x, dims[0]).flip(0) * y, 0)
        )

        class Twice(framework("torch").autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(
                lambda ctx, dy: inner.function(dy, dy.new_full(dy.shape, 2).detach() * 0 + 2)
            )

        op = Op(lambda x: Twice.apply(x), (X,), backend="torch")
        self.assert_fails(match_failure(VmapFailure, axes={"out@SEED": 0}), op.check_transforms)

    def test_unavailable_transforms_are_skipped(self):
        torch = framework("torch")

        class Opaque(torch.autograd.Function):
            forward = backward = staticmethod(
                lambda ctx, x: torch.from_numpy(x.detach().numpy() * 2)
            )

        record = self.passes(make_library_op(fake=False).check_transforms)
        skip = self.assert_skipped(
            TransformReason.PART_UNAVAILABLE, record, part=TransformPart.FORWARD_MODE
        )
        self.assertIn("no rule", str(skip.values["cause"]))
        skip = self.assert_skipped(TransformReason.ABSTRACT_RESULT_UNAVAILABLE, record)
        self.assertIn("no fake impl", skip.values["cause"])
        with self.assertRaisesRegex(unittest.SkipTest, "forward mode: .*vmap: "):
            Op(lambda x: Opaque.apply(x), (X,), backend="torch").check_transforms()

    def test_fake_rules(self):
        torch = framework("torch")
        self.passes(make_library_op().check_transforms)
        for attribute, fake in {
            "dtype": lambda x: torch.empty_like(x, dtype=torch.float64),
            "shape": lambda x: x.new_empty(x.shape[1:]),
            "strides": lambda x: x.new_empty(x.shape[::-1]).T,
        }.items():
            with self.subTest(attribute):
                op = make_library_op(fake=fake)
                self.assert_fails(
                    match_error(WrongAbstractResult, f"has {attribute}"), op.check_transforms
                )
                self.assert_fails(
                    match_error(WrongAbstractResult, f"has {attribute}"),
                    op.check_all,
                    skip="edge_cases",
                )

    def test_wrong_schema_and_untraceable_backward_fail(self):
        torch = framework("torch")
        mutating = make_library_op(lambda x: x.mul_(2).clone(), backward=None)
        outer = mutating.function
        mutating.function = lambda x: outer(x.detach().clone())
        self.assert_fails(
            match_abstract_result("its schema"), mutating.check_transforms, "abstract"
        )
        untraceable = make_library_op(backward=lambda ctx, dy: torch.from_numpy(dy.numpy() * 2))
        self.assert_fails(
            match_abstract_result("tracing it"), untraceable.check_transforms, "abstract"
        )

    def test_torchs_own_operators_and_modules_pass(self):
        torch = framework("torch")
        ties = np.ones((3, 5), "float32")
        for function, args in (
            (torch.nn.functional.softmax, (X, -1)),
            (torch.median, (ties, 1)),
            (torch.linalg.inv, (Dense((5, 5)),)),
            (torch.nn.LayerNorm(6), (X,)),
            (torch.nonzero, (X,)),
        ):
            with self.subTest(function):
                self.passes(Op(function, args, backend="torch").check_transforms)

    def test_check_all_finds_wrong_rules_on_reduced_inputs(self):
        def reverse_batch(info, in_dims, x, y):
            return (move_batch_first(x, in_dims[0]) * move_batch_first(y, in_dims[1])).flip(0), 0

        correct, wrong_vmap = make_product_op(), make_product_op(vmap=reverse_batch)
        wrong_jvp = make_product_op(lambda x, y, dx, dy: 1.001 * (dx * y + x * dy))
        correct.args = wrong_vmap.args = wrong_jvp.args = (Dense((512, 192)), Dense((512, 192)))
        record = self.passes(correct.check_all, skip="edge_cases")
        [part] = [part for part in record.parts if part.check == "check_transforms"]
        self.assert_skipped(EdgeReason.REDUCED_INPUTS, part)
        failure = self.assert_fails(WrongTangent, wrong_jvp.check_all, skip="edge_cases")
        self.assertLess(failure.mismatch.element_count, 512 * 192)
        self.assert_fails(VmapMismatch, wrong_vmap.check_all, skip="edge_cases")

    def test_check_transforms_keeps_declared_size(self):
        op = make_product_op(lambda x, y, dx, dy: (dx * y + x * dy).tril(4096))
        op.args = (Dense((8, 5000)),) * 2
        failure = self.assert_fails(WrongTangent, op.check_transforms, "forward_mode")
        self.assertGreater(failure.mismatch.index[1], 4096)

    def test_batch_axis_is_skipped_if_operator_refuses_its_strides(self):
        def require_unit_stride(x):
            if x.stride(-1) != 1:
                raise ValueError("the last axis must be contiguous")
            return 2 * x

        op = Op(require_unit_stride, (X,), backend="torch")
        record = self.passes(op.check_transforms, "vmap")
        self.assert_skipped(TransformReason.VMAP_AXES_UNAVAILABLE, record, axes={"x": 2})

    def test_rule_that_raises_only_for_last_axis_fails(self):
        def reject_last_axis(info, in_dims, x, y):
            if 2 in in_dims:
                raise IndexError("axis 2")
            return move_batch_first(x, in_dims[0]) * move_batch_first(y, in_dims[1]), 0

        op = make_product_op(vmap=reject_last_axis)
        self.assert_fails(match_error(VmapError, "IndexError"), op.check_transforms, "vmap")

    def test_only_and_skip(self):
        op = make_product_op(lambda x, y, dx, dy: dx * y)
        self.passes(op.check_transforms, skip="forward mode")
        self.refuses("did you mean 'vmap'", op.check_transforms, "vmpa")


@needs("torch")
class TestRulesInWorker(Isolated):
    def test_wrong_vmap_rule_reaches_a_server_worker(self):
        self.forbid_fork("torch")
        operator = framework("torch").library.custom_op(
            next(_names), lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        operator.register_vmap(lambda info, axes, x: (x * 3, axes[0]))
        op = Op(lambda x: operator(x), (X,), backend="torch")
        self.assert_fails(VmapFailure, op.check_transforms, "vmap", no_grad_set="x")


@needs("jax")
class TestJax(Base):
    def make_primitive_op(self, shape=lambda shape: shape, batch_axis=lambda axis: axis):
        jax = framework("jax")
        twice = jax.extend.core.Primitive("twice")
        twice.def_impl(lambda x: x * 2)
        twice.def_abstract_eval(lambda x: jax.core.ShapedArray(shape(x.shape), x.dtype))
        rules = jax.interpreters.batching.primitive_batchers
        rules[twice] = lambda xs, axes: (twice.bind(*xs), batch_axis(axes[0]))
        return Op(lambda x: twice.bind(x), (X,), backend="jax")

    def test_primitive_rules_are_checked(self):
        optest.backends.load("jax")
        record = self.passes(self.make_primitive_op().check_transforms)
        skip = self.assert_skipped(
            TransformReason.PART_UNAVAILABLE, record, part=TransformPart.FORWARD_MODE
        )
        self.assertIn("Differentiation rule", skip.values["cause"])
        self.assert_fails(
            match_abstract_result("eval_shape"),
            self.make_primitive_op(lambda shape: shape[::-1]).check_transforms,
        )
        self.assert_fails(
            VmapFailure, self.make_primitive_op(batch_axis=lambda axis: 0).check_transforms
        )

    def test_wrong_custom_jvp_fails_despite_consistent_backward(self):
        jax = framework("jax")
        sine = jax.custom_jvp(jax.numpy.sin)
        sine.defjvp(lambda xs, dxs: (sine(*xs), 1.01 * jax.numpy.cos(*xs) * dxs[0]))
        self.assert_fails(
            WrongTangent, Op(sine, (X,), backend="jax").check_transforms, "forward_mode"
        )


class TestPaddle(Base):
    def test_only_inferred_shapes_are_checked(self):
        record = self.passes(Op(framework("paddle").tanh, (X,), backend="paddle").check_transforms)
        self.assertEqual(record.details["transforms"], ["abstract"])
