"""`optest.Op` on every back end: arguments, results and references."""

import collections
import dataclasses
import types

import numpy as np

import optest
from optest import Dense, Op
from optest.declaration.caveats import Caveat
from optest.execution.failures.edge import EdgeCaseFailure
from optest.execution.failures.general import CheckAllFailure, CheckAllReason, GeneralReason
from optest.execution.failures.gradient import (
    GradientFailure,
    GradientReason,
    MissingGradient,
    WrongDerivative,
)
from optest.execution.failures.output import (
    OTHER,
    AgainstReason,
    MutatedInput,
    OutputReason,
    ResultCountMismatch,
    StructureMismatch,
    ValueMismatch,
)
from optest.outcomes import Skip
from tests.support import Base, declare, framework, match_failure, needs, uniform

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Config:
    gain: object
    name: str = "plain"


def compute_nested(params, x, scale, bias=None, *, kind="sum"):
    y = x * params["w"][0] + params["w"][1] * scale
    return {"y": y if bias is None else y + bias, "stats": {kind: (x * x).sum()}}


def compute_nested_backward(params, x, scale, bias, dy, dsum):
    return {"w": [dy * x, dy * scale]}, dy * params["w"][0] + 2 * x * dsum, None, None


def match_output(name, **fields):
    return match_failure(ValueMismatch, name=name, **fields)


def match_gradient(name):
    return match_failure(GradientFailure, name=name)


class CallTests:
    """Tests for each back end. `make_tensor` converts an array to the back end's tensor."""

    extra_attributes = {}
    slow_kinds = ()

    def make_tensors(self, count, *shape):
        return [
            self.make_tensor(uniform(*shape or (3, 4), dtype="f", seed=i)) for i in range(count)
        ]

    def make_nested_op(self, function=compute_nested, **attributes):
        x, a, b = self.make_tensors(3)
        return Op(function, ({"w": [a, b]}, x, 0.5, None), {"kind": "energy"}, **attributes)

    def test_nested_call_passes_every_check(self):
        op = self.make_nested_op(reference=compute_nested, **self.extra_attributes)
        record = self.passes(op.check_all, ["broadcast", *self.slow_kinds])
        self.assertEqual(record.backend, self.backend)
        self.assertLessEqual({"check_output", "check_grad"}, set(record.details))
        self.assertEqual({d.output for d in record.differences}, {"y", "stats['energy']"})
        self.passes(op.check_against, compute_nested)
        self.assertEqual(op.timeit_grad(iters=2)[0].runs, 2)

    def test_wrong_output_is_named_by_its_path(self):
        def compute_wrong_energy(*args, **keywords):
            results = compute_nested(*args, **keywords)
            return {**results, "stats": {"energy": results["stats"]["energy"] * 1.001}}

        op = self.make_nested_op(compute_wrong_energy, reference=compute_nested)
        self.assert_fails(match_output("stats['energy']"), op.check_output)
        self.assert_fails(
            match_output("stats['energy']", against=OTHER), op.check_against, compute_nested
        )

    def test_dicts_match_by_key_and_not_by_position(self):
        (x,) = self.make_tensors(1)
        op = Op(lambda x: {"a": x + 1, "b": x + 2}, (x,))
        op.reference = lambda x: {"b": x + 2, "a": x + 1}
        self.passes(op.check_output)
        self.passes(op.check_against, op.reference, gradients=False)
        op.reference = lambda x: {"b": x + 1, "a": x + 2}
        self.assert_fails(match_output("a"), op.check_output)
        self.assert_fails(match_output("a"), op.check_against, op.reference, gradients=False)
        op.reference = lambda x: {"a": x + 1, "c": x + 2}
        self.refuses(r"reference returned \['c'\]", op.check_output)
        self.assert_fails(
            match_failure(ResultCountMismatch, expected=("a", "c")),
            op.check_against,
            op.reference,
            gradients=False,
        )
        self.assert_fails(
            match_failure(ResultCountMismatch, expected=("a",)),
            op.check_against,
            lambda x: {"a": x + 1},
            gradients=False,
        )

    def test_containers_and_constants_are_passed_as_declared(self):
        x, y, z = self.make_tensors(3)
        seen = []

        def function(pair, config, axes, nothing):
            seen.append((type(pair), config.name, list(axes), nothing))
            axes.append(9)
            return Pair(pair.first * config.gain, None), [pair.second + 1], 7, "label"

        op = Op(function, (Pair(x, y), Config(z), [0], None), reference=function)
        record = self.passes(op.check_output)
        self.assertEqual({str(each) for each in seen}, {str((Pair, "plain", [0], None))})
        self.assert_skipped(OutputReason.NON_NUMERIC_RESULT, record, name="out3")
        self.refuses("did you mean 'pair.second'", op.check_grad, "pair.secnd")
        op.reference = lambda *args: (*function(*args)[:2], 8)
        self.assert_fails(match_output("out2"), op.check_output)

    def test_aliased_arguments_keep_their_identity(self):
        (x,) = self.make_tensors(1)
        op = Op(lambda a, b: a * b + float(a is not b), (x, x), reference=lambda a, b: a * a)
        op.backward = lambda a, b, dy: (dy * b, dy * a)
        self.passes(op.check_output)
        self.passes(op.check_grad, "b")

    def test_reference_receives_declared_tensor_type_in_float64(self):
        (x,) = self.make_tensors(1)
        seen = []
        op = Op(lambda x: x * 3, (x,), reference=lambda x: seen.append(x) or x * 3)
        self.passes(op.check_output)
        op.reference_backend = "numpy"
        self.passes(op.check_output)
        self.assertEqual([type(each) for each in seen], [type(x), np.ndarray])
        self.assertTrue(all("float64" in str(each.dtype).replace("FP", "float") for each in seen))

    def test_suite_accepts_nested_inputs_and_outputs(self):
        x, a, b = self.make_tensors(3)
        inputs = {"x": x, "scale": 0.5, "params": {"w": [a, b]}, "bias": None}
        suite = declare(
            python_api=compute_nested,
            inputs=inputs,
            reference=compute_nested,
            **self.extra_attributes,
        )
        suite.backend = "numpy" if self.backend == "numpy" else None
        self.assertEqual(self.passes(suite.check_all, "broadcast").backend, self.backend)
        expected = compute_nested({"w": [a, b]}, x, 0.5)
        suite.reference, suite.outputs = None, {"stats": expected["stats"], "y": expected["y"]}
        self.passes(suite.check_output)
        suite.outputs["y"] = x
        self.assert_fails(match_output("y"), suite.check_output)

    def test_results_at_other_indices_do_not_match(self):
        op = Op(lambda x: (x * 2, None), self.make_tensors(1), reference=lambda x: (None, x * 2))
        self.assert_fails(StructureMismatch, op.check_output)
        self.assert_fails(StructureMismatch, op.check_against, op.reference)

    def test_tensors_in_a_plain_object_are_inputs(self):
        cache = types.SimpleNamespace(keys=self.make_tensors(1)[0], size=3)
        cache.itself = cache
        op = Op(lambda cache: cache.keys * cache.size, (cache,), reference=lambda c: c.keys * 3)
        self.passes(op.check_output)
        self.refuses("did you mean 'cache.keys'", op.check_grad, "cache.key")

    def test_specs_accept_framework_dtypes(self):
        self.assertEqual(Dense(3, self.make_tensors(1)[0].dtype).dtype, np.float32)

    def test_signature_mismatch_names_the_function(self):
        op = Op(lambda x: x, self.make_tensors(1), reference=lambda x, y: x)
        self.refuses("do not fit reference", op.check_output)
        self.refuses("do not fit other", op.check_against, lambda x, y: x)
        self.refuses(
            "do not fit function", Op(lambda: 0, self.make_tensors(1)).check_output_stability
        )


class MutableTensorTests(CallTests):
    """Tests for back ends whose tensors have strides and can be written to."""

    def make_step(self, rate=0.1):
        def step(weight, grad, moment):
            moment[:] = 0.9 * moment + grad
            weight[:] = weight - rate * moment

        return step

    def test_operator_returning_none_is_checked_by_its_inputs(self):
        def step_out_of_place(weight, grad, moment):
            return weight - 0.1 * (0.9 * moment + grad), 0.9 * moment + grad

        args = self.make_tensors(3)
        before = [np.array(each) for each in args]
        for reference in (self.make_step(), step_out_of_place):
            op = Op(self.make_step(), args, inplace=["weight", 2], reference=reference)
            self.passes(op.check_all)
            self.passes(op.check_against, reference)
            op.timeit_output(iters=3)
            op.function = self.make_step(0.11)
            self.assert_fails(match_output("weight"), op.check_output)
            self.assert_fails(match_output("weight"), op.check_against, reference)
        np.testing.assert_array_equal([np.array(each) for each in args], before)
        self.assert_fails(
            MutatedInput, Op(self.make_step(), args, reference=step_out_of_place).check_output
        )

    def test_missing_inplace_write_fails(self):
        def double(x):
            x[:] = 2 * x
            return x

        op = Op(lambda x: 2 * x, self.make_tensors(1), inplace="x", reference=double)
        self.assert_fails(match_output("x"), op.check_output)
        op.function = double
        self.assertEqual(self.passes(op.check_output).skips, [])

    def test_assignment_into_container_is_an_update(self):
        def make_step(decay):
            return lambda state, g: state.update(m=decay * state["m"] + g, n=state["n"] + 1)

        m, g = self.make_tensors(2)
        op = Op(make_step(0.9), ({"m": m, "n": 0}, g), inplace="state", reference=make_step(0.9))
        self.assert_skipped(Caveat.PYTHON_NUMBERS, self.passes(op.check_output), name="state")
        op.function = make_step(0.5)
        self.assert_fails(match_output("state['m']"), op.check_output)

    def test_scratch_input_is_skipped(self):
        def overwrite_input(x):
            y = x + 1
            x[:] = x * 0
            return y

        op = Op(overwrite_input, self.make_tensors(1), inplace="x", reference=lambda x: x + 1)
        self.assert_skipped(OutputReason.NO_EXPECTED_VALUE, self.passes(op.check_output), name="x")
        record = self.passes(op.check_against, op.reference, gradients=False)
        self.assert_skipped(AgainstReason.STATE_NOT_UPDATED, record, name="x")

    def test_a_declared_view_keeps_its_strides(self):
        (x,) = self.make_tensors(1, 6, 8)
        for view in (x.T, x[1:, 2:5], x[::2]):
            seen = set()

            def record_strides(x, seen=seen):
                seen.add(self.get_strides(x))
                return x * x

            op = Op(record_strides, (view,), reference=lambda x: x**2, modes="eager")
            op.backward = lambda x, dy: 2 * x * dy
            self.passes(op.check_output)
            self.passes(op.check_grad)
            self.assertEqual(seen, {self.get_strides(view)})


class TestNumpy(MutableTensorTests, Base):
    backend, make_tensor, extra_attributes = (
        "numpy",
        np.array,
        {"backward": compute_nested_backward},
    )

    def get_strides(self, x):
        return tuple(step // x.itemsize for step in x.strides)

    def test_wrong_nested_gradient_fails(self):
        def backward(*args):
            params, *rest = compute_nested_backward(*args)
            return {"w": [params["w"][0], params["w"][1] * 1.01]}, *rest

        self.assert_fails(
            match_gradient("params['w'][1]"), self.make_nested_op(backward=backward).check_grad
        )

    def test_kernel_that_ignores_strides_fails(self):
        op = Op(lambda x: x.ravel("K").reshape(x.shape), (uniform(3, 4).T,), reference=np.array)
        self.assert_fails(match_output("out"), op.check_output)
        self.passes(Op(np.sin, (uniform(3, 4)[::-1],), reference=np.sin).check_output)

    def test_overlapping_views_record_a_skip(self):
        x = uniform(8)
        op = Op(np.copyto, (x[:4], x[2:6]), inplace=0, reference=lambda a, b: b)
        self.assert_skipped(Caveat.SHARED_MEMORY, self.passes(op.check_output))

    def test_edge_cases_keep_offsets_sorted(self):
        args = (Dense(9), np.array([0, 2, 7]))
        record = self.passes(Op(np.add.reduceat, args).check_edge_cases, ["indices", "signs"])
        self.assertEqual(set(record.details["kinds"]), {"declared", "signs"})

    def test_invalid_calls_are_rejected(self):
        self.refuses("did you mean 'reference'", Op, np.sin, referense=np.sin)
        self.refuses("did you mean 'places'", setattr, Op(np.sin), "place", "gpu")
        self.refuses("function must be callable", Op, "sin")
        self.refuses("go in one tuple", Op, np.add, uniform(3), uniform(3))
        self.refuses("go in inputs", Op, np.sin, (uniform(3),), op_type="sin")
        op = Op(lambda x, scale=1: x, (uniform(3),), {"scal": 2})
        self.refuses("keyword 'scal' of function; did you mean 'scale'", op.check_output_stability)

    def test_generator_argument_is_reset_for_each_run(self):
        rng = np.random.default_rng(0)
        op = Op(lambda x, rng: x * rng.random(x.shape), (uniform(9), rng))
        self.passes(op.check_output_stability)
        self.assertEqual(rng.random(), np.random.default_rng(0).random())


@needs("torch")
class TestTorch(MutableTensorTests, Base):
    backend = "torch"

    def make_tensor(self, array):
        return framework("torch").tensor(array)

    def get_strides(self, x):
        return (*x.stride(), x.storage_offset())

    def test_expanded_input_keeps_zero_strides(self):
        def ignore_column_stride(x):
            return x.as_strided(x.shape, (0, 0)) if 0 in x.stride() else x

        (x,) = self.make_tensors(1, 1, 4)
        self.passes(Op(lambda x: x.sin(), (x.expand(3, 4),), reference=np.sin).check_all)
        self.assert_fails(
            match_output("out"),
            Op(ignore_column_stride, (x.expand(3, 4),), reference=np.array).check_output,
        )

    def test_reference_falls_back_to_float32(self):
        x, w = self.make_tensors(2, 4, 4)

        def multiply_float32(x):
            assert x.dtype == w.dtype
            return (w.T @ x.T).T

        op = Op(lambda x: x @ w, (x,), reference=multiply_float32)
        record = self.passes(op.check_output)
        self.assert_skipped(OutputReason.REFERENCE_NOT_FLOAT64, record, dtype="float32")
        op.function = lambda x: x @ w * 1.001
        self.assert_fails(match_output("out"), op.check_output)

    def test_requires_grad_selects_inputs(self):
        x, table = self.make_tensors(2)
        op = Op(lambda x, table: x * table.detach(), (x, table))
        self.assert_fails(match_failure(MissingGradient, name="table"), op.check_grad)
        x.requires_grad_()
        record = self.passes(op.check_grad)
        self.assert_skipped(GradientReason.INPUT_REQUIRES_NO_GRADIENT, record, name="table")
        op.function = lambda x, table: x * (table + table.detach()) / 2
        self.assert_fails(match_failure(WrongDerivative, name="table"), op.check_grad)
        self.assertIsNone(x.grad)

    def test_running_statistics_need_no_gradient(self):
        functional = framework("torch").nn.functional
        x, mean, var = (
            self.make_tensors(1, 8, 4)[0],
            *(each.abs() for each in self.make_tensors(2, 4)),
        )
        state = ["running_mean", "running_var"]
        op = Op(functional.batch_norm, (x, mean, var), {"training": True}, inplace=state)
        record = self.passes(op.check_grad)
        self.assert_skipped(GradientReason.INPUT_REFUSES_GRADIENT, record, name="running_mean")

    def test_gradient_through_inplace_update_is_checked(self):
        def update(x, y, gradient_scale):
            x.mul_(y.detach() + gradient_scale * (y - y.detach()))
            return y * 2

        x, y = self.make_tensors(2)
        self.passes(Op(update, (x, y, 1), inplace="x").check_grad)
        self.assert_fails(match_gradient("y"), Op(update, (x, y, 0.5), inplace="x").check_grad)

    def test_sparse_tensors(self):
        dense = self.make_tensors(1)[0].relu()
        for x in (dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc()):
            op = Op(lambda x: x.to_dense(), (x,), outputs={"y": dense})
            self.passes(op.check_output)

    def test_built_ins_bind_by_name(self):
        torch = framework("torch")
        inputs = {"input": Dense(9), "max": np.array(0.5, "f")}
        suite = declare(backend="torch", python_api=torch.clamp, inputs=inputs)
        suite.reference = lambda max, input: np.minimum(input, max)
        self.passes(suite.check_output)

    def test_a_failing_edge_case_is_printed_as_a_call(self):
        op = Op(
            lambda x, *, k: x / x * k,
            self.make_tensors(1),
            {"k": 2},
            reference=lambda x, k: x * 0 + k,
        )
        expected = match_failure(EdgeCaseFailure, kinds=("zeros",))
        message = str(self.assert_fails(expected, op.check_edge_cases, "zeros"))
        self.assertIn("0.0]], dtype=torch.float32),  # x", message)
        self.assertIn("'k': 2", message)


@needs("paddle")
class TestPaddle(MutableTensorTests, Base):
    backend = "paddle"

    def make_tensor(self, array):
        return framework("paddle").to_tensor(array)

    def get_strides(self, x):
        return tuple(x.strides)

    def test_op_type_accepts_paddle_tensors(self):
        op = Op(None, op_type="tanh", inputs={"X": self.make_tensors(1)[0]}, reference=np.tanh)
        self.passes(op.check_output)


@needs("jax")
class TestJax(CallTests, Base):
    backend = "jax"
    slow_kinds = ("widths", "sizes")  # it compiles for each shape

    def make_tensor(self, array):
        return framework("jax").numpy.array(array)

    def test_prng_key_is_a_constant(self):
        jax = framework("jax")
        args = (jax.random.key(0), *self.make_tensors(1))
        op = Op(lambda key, x: (x * jax.random.bernoulli(key, 0.5, x.shape), key), args)
        self.passes(op.check_grad)
        self.assertIn("by distribution", self.passes(op.check_output_stability).details)

    def test_donated_input_is_copied_for_each_run(self):
        op = Op(framework("jax").jit(lambda x: x * 2, donate_argnums=0), self.make_tensors(1))
        self.passes(op.check_output_stability)
        self.assertEqual(op.timeit_output(iters=3)[0].runs, 3)

    def test_non_differentiable_output_is_skipped(self):
        stop = framework("jax").lax.stop_gradient
        record = self.passes(Op(lambda x: (x * x, stop(x)), self.make_tensors(1)).check_grad)
        self.assert_skipped(GradientReason.NON_DIFFERENTIABLE_OUTPUT, record, name="out1")
        self.assert_fails(match_gradient("x"), Op(stop, self.make_tensors(1)).check_grad)


class TestCheckAll(Base):
    def test_all_failures_are_reported_together(self):
        attributes = {"reference": np.cos, "backward": lambda x, dy: dy}
        with self.assertRaises(optest.CheckFailure) as caught:
            optest.check(np.sin, (uniform(5),), **attributes)
        self.assertNotIsInstance(caught.exception, optest.CannotVerify)
        failures, message = caught.exception.failure.failures, str(caught.exception)
        self.assertIsInstance(failures["check_output"], ValueMismatch)
        self.assertIsInstance(failures["check_grad"], GradientFailure)
        self.assertRegex(message, r"(?s)check_output:\n  output 'out'.*check_grad:\n  the gradient")
        self.assertRegex(message, r"\nrerun: .*test_all_failures_are_reported_together$")

    def test_omitted_checks_are_recorded_as_skips(self):
        record = self.passes(optest.check, np.sin, (Dense(5),), skip="zeros")
        for check, reason in (
            ("check_output", CheckAllReason.NO_EXPECTED_VALUES),
            ("check_grad", CheckAllReason.NO_BACKWARD_DECLARED),
        ):
            self.assert_skipped(
                CheckAllReason.CHECK_NOT_RUN, record, check=check, cause=Skip(reason)
            )
        self.assert_skipped(CheckAllReason.KINDS_IN_SKIP, record, kinds=["zeros"])
        self.assertIn(
            "nan", self.assert_skipped(CheckAllReason.EXTREME_KINDS, record).values["kinds"]
        )
        self.assertNotIn("nan", record.details["check_edge_cases"]["kinds"])

    def test_edge_cases_are_among_the_checks_and_can_be_skipped(self):
        op = Op(lambda x: x * x / x, (uniform(5),), reference=lambda x: x)
        failure = self.assert_fails(CheckAllFailure, op.check_all)
        self.assertEqual(list(failure.failures), ["check_edge_cases"])
        self.passes(op.check_all, "zeros")
        self.passes(op.check_all, ["check_edge_cases"])
        self.refuses("did you mean 'stability'", op.check_all, "stabilty")

    def test_repeatability_alone_is_unverified(self):
        reason = CheckAllReason.ONLY_REPEATABILITY
        self.assert_unverified(reason, optest.check, np.sin, (uniform(5),))
        op = Op(np.sin, (Dense(5),), reference=np.sin)
        self.assert_unverified(reason, op.check_all, ["output", "stability", "edge_cases"])

    @needs("torch")
    def test_forward_only_kernel_needs_skip_grad(self):
        detached, through_numpy = (
            Op(function, (Dense(5),), backend="torch", reference=np.sin)
            for function in (lambda x: x.detach().sin(), lambda x: x.new_tensor(np.sin(x.numpy())))
        )
        self.assert_fails(MissingGradient, detached.check_all)
        self.assert_unverified(CheckAllReason.REFUSES_GRADIENT, through_numpy.check_all)
        for op in (detached, through_numpy):
            self.assertRaisesRegex(optest.CheckFailure, 'skip="grad"', op.check_all, "edge_cases")
            self.assert_skipped(CheckAllReason.NOT_COMPILED, self.passes(op.check_all, "grad"))


class TestCustomChecks(Base):
    @staticmethod
    def check_even(context):
        def check_route(kernel):
            run = context.run(kernel)
            optest.require_close(run.again({"x": -run.input("x")}), run.arrays, "the result for x")

        context.on_each_route(check_route)

    def test_custom_check_passes_fails_and_is_recorded(self):
        record = self.passes(Op(lambda x: np.cos(x), (uniform(5),)).run_check, self.check_even)
        self.assertEqual((record.check, len(record.differences)), ("check_even", 1))
        suite = declare(backend="numpy", python_api=np.sin, inputs={"x": uniform(5)})
        expected = match_output("out", against="the result for x")
        self.assert_fails(expected, suite.run_check, self.check_even)

    def test_check_without_routes_is_unverified(self):
        self.assert_unverified(
            GeneralReason.NO_ROUTE, Op(np.sin, (uniform(5),)).run_check, lambda context: None
        )
