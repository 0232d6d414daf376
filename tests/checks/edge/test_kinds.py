"""Edge cases that vary sizes, integers, attributes and the order of derivatives."""

import numpy as np

from optest import Dense, Index, Op
from optest.execution.failures.edge import EdgeReason, SizeLimit, Stage
from optest.execution.failures.gradient import SecondOrderFailure
from optest.execution.failures.transforms import WrongTangent
from tests.checks.edge.support import EdgeTestCase
from tests.support import framework, needs, tampered

X = Dense((4, 6), low=-2, high=2)
INTEGERS = Dense((4, 6), "int32")


def sum_rows(x):
    return x.sum(-1)


class TestSizes(EdgeTestCase):
    def test_each_threshold_is_crossed_on_the_last_axis_of_any_shape(self):
        for shape in ((4, 6), (8, 8), (2, 40, 50, 6)):
            for limit in (128, 1024, 4096, 65535):
                with self.subTest(shape=shape, limit=limit):
                    op = Op(
                        lambda x, n=limit: sum_rows(x[..., :n]), (Dense(shape),), reference=sum_rows
                    )
                    self.assert_kind_fails(op, "sizes")

    def test_long_axis_tolerance_is_limited_to_coordinate_error(self):
        op = Op(lambda x: x * (1.002 if x.shape[-1] == 1025 else 1), (X,), reference=np.positive)
        self.assert_kind_fails(op, "sizes", label="length 1025")

    def test_detects_grid_limit_on_rows(self):
        def keep_first_rows(x):
            return np.where(np.arange(len(x))[:, None] < 65535, x, 0)

        self.assert_kind_fails(
            Op(keep_first_rows, (X,), reference=np.positive), "sizes", label="length 70001"
        )

    def test_quadratic_output_limits_sizes(self):
        def outer(x):
            assert len(x) < 10_000
            return np.outer(x, x)

        record = self.passes(Op(outer, (Dense(6),), reference=outer).check_edge_cases, "sizes")
        self.assertFalse(record.details.get("refusals"))
        self.assert_skipped(
            EdgeReason.SIZE_BUDGET,
            record,
            new_lengths=[4097, 70001],
            limit=SizeLimit.OUTPUT_ELEMENTS,
        )

    def test_the_number_of_edge_cases_stops_growing_with_the_inputs(self):
        def count_edge_cases(inputs):
            op = Op(lambda *xs: sum(xs), (Dense(3),) * inputs, reference=lambda *xs: sum(xs))
            kinds = self.passes(op.check_edge_cases, skip="sizes").details["kinds"]
            return sum(sum(each.values()) for each in kinds.values())

        self.assertEqual(count_edge_cases(8), count_edge_cases(24))

    def test_detects_fault_on_scalar_index(self):
        op = Op(
            lambda x, i: x[i] if i.ndim else x[i - 1], (X, Index(4, 3)), reference=lambda x, i: x[i]
        )
        self.assert_kind_fails(op, "scalars", label="i has no axes")
        op.function = lambda x, i: x[np.atleast_1d(i)]
        self.passes(op.check_edge_cases, ["scalars", "signs"])


class TestValues(EdgeTestCase):
    def test_detects_one_lost_term_in_long_mean(self):
        op = Op(lambda x: x[1:].sum() / len(x), (Dense(1_000_000),), reference=np.mean)
        self.passes(op.check_output)
        self.assert_kind_fails(op, "whole")
        for function in (np.mean, lambda x: x.cumsum()[-1] / len(x), lambda x: (x / len(x)).sum()):
            op.function = function
            self.passes(op.check_edge_cases, "whole")

    def test_negative_integers(self):
        op = Op(np.fmod, (INTEGERS, INTEGERS), reference=np.mod)
        self.passes(op.check_output)
        self.assert_kind_fails(op, "signs", label="mixed signs")

    def test_unavoidable_integer_overflow_passes(self):
        for function, reference in (
            (lambda x: x.sum(0, np.int32), lambda x: x.sum(0)),
            (lambda x: np.maximum(x, -x), np.abs),
            (lambda x: (x.astype(np.int64) * 3 // 4).astype(x.dtype), lambda x: x * 3 // 4),
        ):
            self.passes(Op(function, (INTEGERS,), reference=reference).check_edge_cases, "limits")

    def test_indices_and_counts_stay_in_range(self):
        seen = self.scratch() / "seen"

        def record_out_of_range(function):
            return lambda *xs: (
                ((xs[-1].min() < 0 or xs[-1].max() > 99) and seen.touch()) or function(*xs)
            )

        for function, args in (
            (np.take, (Dense(12, "int32"), INTEGERS)),
            (np.bincount, (Dense(9, "int64"),)),
        ):
            op = Op(record_out_of_range(function), args, reference=function)
            self.passes(op.check_edge_cases, ["limits", "signs", "indices"])
        self.assertFalse(seen.exists())

    def test_flushing_subnormals_passes(self):
        def flush_subnormals(x):
            return np.where(abs(x) < np.finfo(x.dtype).tiny, 0, x)

        for function in (np.cbrt, np.sign, np.log, lambda x: x / np.abs(x).max()):
            op = Op(lambda x, f=function: f(flush_subnormals(x)), (X,), reference=function)
            self.passes(op.check_edge_cases, ["subnormal", "signs"])

    def test_detects_half_relative_error_on_subnormals(self):
        def cube_root(x):
            return np.cbrt(x) * np.where(abs(x) < np.finfo(x.dtype).tiny, np.float32(1.5), 1)

        op = Op(lambda x: cube_root(x).astype(x.dtype), (X,), reference=np.cbrt)
        self.assert_kind_fails(op, "subnormal")

    def test_dtype_dependent_epsilon_passes(self):
        def norm(x):
            return x / np.sqrt((x * x).mean() + np.finfo(x.dtype).eps)

        op = Op(norm, (X,), reference=norm)
        self.passes(op.check_edge_cases, "small")
        op.function = lambda x: x / np.sqrt((x * x).mean() + 2 * np.finfo(x.dtype).eps)
        self.assert_kind_fails(op, "small")

    def test_detects_wrong_epsilon(self):
        def norm(eps):
            return lambda x: (x - x.mean()) / np.sqrt(x.var() + eps)

        op = Op(norm(1e-6), (X,), reference=norm(1e-5))
        self.passes(op.check_output)
        self.assert_kind_fails(op, "small")

    def test_detects_wrong_rounding_mode(self):
        op = Op(lambda x: np.floor(x + 0.5), (X,), reference=np.round)
        self.passes(op.check_output)
        self.assert_kind_fails(op, "halves")

    def test_detects_integer_rounding_mode_and_accepts_tied_indices(self):
        op = Op(lambda x: np.floor(x + 0.5).astype("int8"), (X,), reference=lambda x: x.round())
        self.assert_kind_fails(op, "halves")
        last = Op(
            lambda x: 299 - x[:, ::-1].argmax(1),
            (Dense((4, 300)),),
            reference=lambda x: x.argmax(1),
        )
        self.passes(last.check_edge_cases, "halves")


class TestAttributes(EdgeTestCase):
    def test_detects_fault_on_negative_axis(self):
        def sum_axis(x, axis):
            return x.sum(tuple(i for i in range(x.ndim) if i == axis), keepdims=True)

        for op in (
            Op(sum_axis, (X, 1)),
            Op(sum_axis, (X,), {"axis": 1}),
            Op(sum_axis, (X,), attrs={"axis": 1}),
        ):
            self.assert_kind_fails(op, "axes", label="axis=-1")

    def test_result_axis_passes(self):
        self.passes(Op(np.expand_dims, (X,), {"axis": 1}).check_edge_cases, "axes")
        self.passes(Op(np.stack, ([X, X],), {"axis": 0}).check_edge_cases, "axes")

    def test_default_flag_is_flipped(self):
        def compute_variance(x, unbiased=False):
            return x.var(ddof=int(unbiased))

        op = Op(lambda x, unbiased=False: x.var(), (X,), reference=compute_variance)
        self.assert_kind_fails(op, "attributes", label="unbiased=True")

    def test_refused_or_ignored_attribute_passes(self):
        def shift(x, by, inplace=False):
            if by > 2:
                raise ValueError("too far")
            return np.add(x, by, out=x if inplace else None)

        for reference in (
            lambda x, by, inplace=False: np.add(x, by, out=x if inplace else None),
            lambda x, by: x + 2,
            lambda x, **attributes: x + 2,
        ):
            op = Op(shift, (X,), {"by": 2}, reference=reference)
            self.passes(op.check_edge_cases, ["attributes", "signs"])


@needs("torch")
class TestDerivatives(EdgeTestCase):
    def test_second_derivatives_need_order_2(self):
        torch = framework("torch")

        def cube(x):  # whose first derivative is right everywhere, and the second for x > 0
            return x**3 + torch.where(x < 0, (x - x.detach()) ** 2, 0)

        op = Op(cube, (Dense(5),), backend="torch")
        self.passes(op.check_edge_cases, "signs")
        self.assert_kind_fails(op, "signs", SecondOrderFailure, order=2)
        self.refuses("order must be", op.check_edge_cases, order=3)

    def test_saturation_after_long_sum_passes(self):
        op = Op(lambda x: (x.sum() / 100).tanh(), (Dense(6, low=1, high=1.1),), backend="torch")
        self.passes(op.check_edge_cases, "sizes")

    def test_detects_5_percent_gradient_error_in_long_mean(self):

        def mean(x):
            is_wrong = x.element_size() == 4 and len(x) > 4096
            return tampered("torch", lambda dy: dy * (1.05 if is_wrong else 1))(x).mean()

        self.assert_kind_fails(Op(mean, (Dense(6),), backend="torch"), "sizes", label="length 4097")


class TestReportedFaults(EdgeTestCase):
    """Faults in the frameworks, each from a declaration that knows nothing of it."""

    def test_torchs_gcd_of_the_least_integer(self):
        op = Op(framework("torch").gcd, (INTEGERS, INTEGERS), reference=np.gcd)
        self.assert_kinds_fail(["limits"], op.check_edge_cases)

    def test_torchs_forward_mode_of_logcumsumexp_and_not_its_gradient(self):
        op = Op(framework("torch").logcumsumexp, (X, 1))
        self.assert_kind_fails(op, "large", WrongTangent, stage=Stage.FORWARD_MODE)

    def test_joint_offsets_fail_expanded_square_and_pass_attention(self):
        framework("torch")

        def attention(q, k, v):
            return (q @ k.mT / 8).softmax(-1) @ v

        inputs = [Dense((2, 64, 64), low=-2, high=2)] * 3
        self.passes(Op(attention, inputs, backend="torch").check_edge_cases, "offsets")
        expanded = Op(
            lambda x, y: x * x + y * y - 2 * x * y, (X, X), reference=lambda x, y: (x - y) ** 2
        )
        self.assert_kind_fails(expanded, "offsets", label="each input has an offset")

    def test_structure_is_not_applied_to_scalars(self):
        op = Op(framework("torch").sin, (Dense((3, 3)),))
        self.passes(op.check_edge_cases, "scalars", structure={"input": "symmetric"})

    def test_jaxs_cube_root_of_a_subnormal(self):
        op = Op(framework("jax").numpy.cbrt, (X,), reference=np.cbrt)
        self.assert_kind_fails(op, "subnormal")

    @needs("torch")
    def test_paddles_average_pool_with_ceil_mode(self):
        function, reference = (
            framework(name).nn.functional.avg_pool2d for name in ("paddle", "torch")
        )
        op = Op(
            function, (Dense((1, 2, 8, 8)),), {"kernel_size": 3, "stride": 2, "ceil_mode": False}
        )
        op.reference, op.reference_backend = reference, "torch"
        self.passes(op.check_output)
        self.assert_kind_fails(op, "attributes", label="ceil_mode=True")


@needs("torch")
class TestUndefinedResults(EdgeTestCase):
    """Each undefined result passes, and the limit similar fault fails."""

    def setUp(self):
        super().setUp()
        self.torch = framework("torch")

    def make_op(self, function, *args, **attributes):
        return Op(function, args, backend="torch", **attributes)

    def test_step_function_has_zero_gradient(self):
        x = Dense(20, low=-2, high=2)
        self.passes(
            self.make_op(lambda x: x.round(decimals=3), x).check_edge_cases, ["large", "offsets"]
        )

    def test_detects_zero_gradient_outside_constant_region(self):
        op = self.make_op(lambda x: x.detach().relu() + 0 * x, Dense(20, low=-2, high=-1))
        self.assert_gradient_fails(op, "signs")

    def test_detects_nan_gradient_of_step_function(self):
        op = self.make_op(lambda x: x.round(decimals=3) + 0 * x.exp().clamp(max=1), Dense(20))
        self.assert_gradient_fails(op, "large")

    def test_equal_eigenvalues_have_no_derivative(self):
        op = self.make_op(lambda x: self.torch.linalg.eigvalsh(x + x.mT), Dense((5, 5)))
        self.passes(op.check_edge_cases, "zeros")

    def test_detects_full_gradient_for_each_tied_maximum(self):
        def maximum(x):
            return x.detach().max() + ((x - x.detach()) * (x == x.max())).sum()

        self.assert_gradient_fails(self.make_op(maximum, Dense(8)), "zeros")

    def test_results_at_singular_matrix_are_undefined(self):
        for seed in range(4):
            x = np.random.default_rng(seed).uniform(1, 2, (3, 5, 5)).astype("f")
            op = self.make_op(lambda x: self.torch.linalg.slogdet(x), x)
            self.passes(op.check_edge_cases, ["ties", "singular"], no_grad_set="x")

    def test_a_large_matrix_is_not_nearly_singular(self):
        for seed in range(3):
            x = np.random.default_rng(seed).uniform(-2, 2, (5, 5)).astype("f")
            self.passes(self.make_op(self.torch.linalg.svdvals, x).check_edge_cases, "widths")

    def test_detects_wrong_side_of_jump_at_tie(self):
        op = self.make_op(lambda x, y: 5.0 * (x > y), Dense(8), Dense(8))
        op.reference = lambda x, y: 5.0 * (x >= y)
        self.assert_kind_fails(op, "ties")

    def test_single_bernoulli_sample_is_random(self):
        for p in np.linspace(0.2, 0.8, 8, dtype="f"):
            op = self.make_op(lambda p: (self.torch.rand_like(p) < p).to(p), np.full(3, p))
            self.passes(op.check_edge_cases, ["size_one", "scalars", "ones"], no_grad_set="p")

    def test_long_axis_gradient_tolerance_is_limited(self):

        def resize(x, last=1.0):
            factor = last if x.element_size() == 4 and x.shape[-1] > 1000 else 1.0
            x = x.detach() + (x - x.detach()) * factor
            return self.torch.nn.functional.interpolate(x, 3, mode="linear")

        x = Dense((2, 5, 4))
        self.passes(self.make_op(resize, x).check_edge_cases, "sizes")
        wrong = self.make_op(lambda x: resize(x, 1.002), x)
        self.assert_gradient_fails(wrong, "sizes", label="length 1025")

    def test_square_root_at_zero_is_not_differentiable(self):
        def step(g, v):
            return g / ((v.abs() + g * g).sqrt() + 1e-8)

        for dtype in ("float32", "bfloat16"):
            op = self.make_op(step, Dense((4, 6), dtype, -1, 1), Dense((4, 6), dtype, 0.5, 1))
            self.passes(op.check_edge_cases, "zeros")

    def test_detects_nan_gradient_of_norm_with_epsilon(self):
        op = self.make_op(lambda x: x / (x.square().sum(-1, True).sqrt() + 1e-6), X)
        self.assert_nan_gradient(op, "zeros")


@needs("torch")
class TestSmallFaults(EdgeTestCase):
    def assert_only_wrong_fails(self, kinds, right, wrong, *args):
        attributes = {"backend": "torch", "reference_backend": "torch", "reference": right}
        self.passes(Op(right, args, **attributes).check_edge_cases, kinds)
        self.assert_kind_fails(Op(wrong, args, **attributes), kinds)

    def test_detects_wrong_side_of_threshold(self):
        self.assert_only_wrong_fails(
            "zeros", lambda x: (x > 0).long() + 3, lambda x: (x >= 0).long() + 3, X
        )

    def test_argmax_of_tied_zero_scores_passes(self):
        weight = np.random.default_rng(0).normal(size=(6, 8)).astype("f")
        op = Op(lambda x, w: 7 - (x @ w).flip(-1).argmax(-1), (X, weight), backend="torch")
        op.reference = lambda x, w: (x @ w).argmax(-1)
        self.passes(op.check_edge_cases, "zeros")

    def test_halves_of_a_scale(self):
        def round_away_from_zero(x, scale):
            return (x.sign() * (x.abs() / scale + 0.5).floor()).long()

        self.assert_only_wrong_fails(
            "halves", lambda x, scale: (x / scale).round().long(), round_away_from_zero, X, 0.125
        )

    def test_an_epsilon_that_is_a_floor_in_bfloat16(self):
        def norm(guard):
            return lambda x: (x * guard(x.double().square().mean(-1, True)).rsqrt()).to(x.dtype)

        x = Dense((4, 32), "bfloat16", -2, 2)
        self.assert_only_wrong_fails(
            "small", norm(lambda s: s + 1e-6), norm(lambda s: s.clamp(min=1e-6)), x
        )

    def test_a_negative_axis_of_the_result(self):
        stack = framework("torch").stack

        def wrong(x, dim):
            return stack([x, -x], dim + x.ndim * (dim < 0))

        self.assert_only_wrong_fails("attributes", lambda x, dim: stack([x, -x], dim), wrong, X, 1)

    def test_the_tail_of_a_loop_over_all_elements(self):
        def double_full_vectors(x):
            y = (x * 2).flatten()
            return y.where(y.new_ones(len(y)).cumsum(0) <= len(y) // 4 * 4, 0).view(x.shape)

        self.assert_only_wrong_fails("widths", lambda x: x * 2, double_full_vectors, Dense((4, 32)))

    def test_detects_nan_gradient_of_norm_power_at_zero(self):
        for power in (2, 3):
            op = Op(lambda x, p=power: x.square().sum(-1).sqrt() ** p, (X,), backend="torch")
            self.assert_nan_gradient(op, "zeros")


class TestUnwrittenResults(EdgeTestCase):
    def test_fails_only_if_reference_writes_result(self):
        def double(x, write=True):
            return x * 2 if write else np.empty_like(x)

        def double_or_zero(x, write=True):
            return x * (2 if write else 0)

        x = Dense((40, 60))
        self.passes(Op(double, (x,), reference=double).check_edge_cases, ["attributes", "ones"])
        self.assert_kind_fails(
            Op(double, (x,), reference=double_or_zero), "attributes", label="write=False"
        )
