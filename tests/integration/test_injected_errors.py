"""Only the user's code may refuse an input. An error of optest's own is never a pass."""

import contextlib
import importlib
import itertools
import os
from unittest import mock

import numpy as np

from optest import Dense, Op
from optest.execution.failures.edge import KindFailure
from optest.execution.failures.output import BackwardException
from optest.generators.variant import DECLARED
from tests.support import Base, match_failure, needs, tampered, uniform


class Injected(Exception):
    """Stands for a typo in optest."""


def variance(x):
    return x.var(-1), x.argmax(-1)


def variance_backward(x, dy):
    return 2 * (x - x.mean(-1, keepdims=True)) * dy[..., None] / x.shape[-1]


def offset_op(**attributes):
    """Ill-conditioned enough for every oracle to be asked."""
    x = uniform(3, 5, dtype="f") + 3000
    return Op(variance, (x,), backward=variance_backward, **attributes)


def only_float32(x):
    if x.dtype != np.float32:
        raise TypeError("only float32")
    return variance(x)


# Each function of optest that finds, runs, perturbs or reads an oracle.
ORACLE_FUNCTIONS = [
    "execution.oracles:Oracle.evaluate",
    "execution.oracles:Oracle._add_buffers",
    "execution.oracles:pair_results",
    "execution.reference_provider:build_reference_case",
    "case.case:Case.upcast",
    "execution.run:Run.again",
    "execution.run:Run.compute_values",
    "comparison.sampling:perturb_array",
    "comparison.sampling:compute_distance",
    "backends.calling:Caller.name_returned_values",
    "backends.calling:Caller.build_call_arguments",
    "backends.numpy:NumpyKernel.upload",
    "backends.numpy:NumpyKernel.download",
    "backends.numpy:_pair_by_structure",
    "checks.gradient.function:KernelFunction._unpack_inputs",
    "checks.gradient.function:KernelFunction.compute_gradients",
    "checks.gradient.reference_gradient:_compute_perturbed_gradients",
    "checks.edge.oracles:run_reference",
    "checks.edge.open_results:find_random_outputs",
    "checks.edge.oracles:OutputChecker._compute_extra_atol",
    "checks.edge.oracles:_fill_nans",
    "arrays.packing:VectorLayout.pack",
]


class TestOwnErrors(Base):
    def list_checks(self):
        unreferenced, referenced = offset_op(), offset_op(reference=variance)
        narrow = offset_op(reference=variance)
        narrow.function = only_float32
        for op in (unreferenced, referenced, narrow):
            yield from (op.check_output_stability, op.check_grad)
            yield lambda op=op: op.check_edge_cases(["ties", "nan"])
        yield referenced.check_output
        tied = Op(np.argmax, (Dense(9),), reference=lambda a: len(a) - 1 - a[::-1].argmax())
        yield lambda: tied.check_edge_cases("ties")
        drawn = Op(lambda x: x + np.random.random(9), (Dense(9),), reference=np.positive)
        yield lambda: drawn.check_edge_cases("signs")
        yield Op(lambda x: np.sin(999 * x), (Dense(9),)).check_output_stability
        yield lambda: referenced.check_all(skip=["edge_cases"])
        yield lambda: unreferenced.check_against(lambda x: variance(x.astype(float)))

    @contextlib.contextmanager
    def inject_error(self, target, after):
        """Make `target` raise once it has been called `after` times. Yield whether it did."""
        module, _, path = target.partition(":")
        owner, _, name = path.rpartition(".")
        module = importlib.import_module(f"optest.{module}")
        owner = getattr(module, owner) if owner else module
        original, calls, mark = getattr(owner, name), itertools.count(), self.scratch() / "raised"

        def failing(*args, **keywords):
            if next(calls) == after:
                mark.touch()  # a file, which a worker can write too
                raise Injected
            return original(*args, **keywords)

        with mock.patch.object(owner, name, failing):
            yield mark.exists

    def test_no_check_passes_after_an_error_in_an_oracle(self):
        # A worker that is reused would not have the patches.
        self.enter(mock.patch.dict(os.environ, OPTEST_ISOLATION="off"))
        checks = list(self.list_checks())
        for check in checks:
            self.passes(check)
        for target in ORACLE_FUNCTIONS:
            reached, was_reached = 0, False
            for check, after in itertools.product(checks, (0, 2, 9)):
                if after and not was_reached:  # so nor would a later call be
                    continue
                with self.subTest(target, after=after), self.inject_error(target, after) as raised:
                    try:
                        check()
                    except Exception as error:
                        self.assertIn("Injected", f"{error!r} {error.__cause__!r}")
                        reached += 1
                    else:
                        self.assertFalse(raised(), "the error was swallowed")
                    was_reached = raised()
            self.assertTrue(reached, f"no check uses {target}")

    def test_error_in_a_worker_is_raised(self):
        with self.inject_error("checks.edge.oracles:run_reference", 0) as has_raised:
            with self.assertRaises(Exception) as caught:
                offset_op(reference=variance).check_edge_cases("ties")
        self.assertTrue(has_raised())
        self.assertIn("Injected", repr(caught.exception))


class TestUsersErrors(Base):
    def test_on_the_declared_inputs_the_users_own_exception_is_raised(self):
        op = Op(only_float32, (uniform(3, 4),), reference=variance)
        for check in (op.check_output, op.check_edge_cases, op.check_all, op.timeit_output):
            self.assertRaisesRegex(TypeError, "only float32", check)
        op = Op(variance, (Dense((3, 4)),), reference=only_float32)
        for check in (op.check_output, op.check_edge_cases, op.check_output_stability):
            self.assertRaisesRegex(TypeError, "only float32", check)

    def test_the_cause_of_a_refusal_is_kept(self):
        def positive(x):
            if (x < 0).any():
                raise ValueError("needs positive values")
            return np.sqrt(x)

        record = self.passes(Op(positive, (Dense(6),)).check_edge_cases, ["signs", "ones"])
        refusals = record.details["refusals"]
        self.assertEqual(refusals, {"function raised ValueError: needs positive values": 2})

    def test_a_wider_run_that_raises_is_said(self):
        op = Op(only_float32, (Dense((3, 4)),), backward=variance_backward)
        for check in (op.check_output_stability, op.check_grad):
            self.assertIn("TypeError: only float32", self.passes(check).not_checked[0])

    def test_a_backward_that_raises_on_an_accepted_input_is_a_fault(self):
        def backward(x, dy):
            assert x.all(), "cannot divide by zero"
            return 2 * x * dy

        op = Op(np.square, (Dense(6),), backward=backward)
        self.passes(op.check_edge_cases, "signs")
        failure = self.assert_fails(BackwardException, op.check_edge_cases, "zeros")
        self.assertEqual(failure.error_type, "AssertionError")
        op.backward = lambda x, dy: 1 / 0
        self.assert_fails(match_failure(KindFailure, kind=DECLARED), op.check_edge_cases, "signs")

    @needs("torch")
    def test_a_backward_without_the_forwards_dtype_is_a_fault(self):
        def missing(_):
            raise RuntimeError("\"my_backward\" not implemented for 'Float'")

        op = Op(tampered("torch", missing), (Dense(4),), backend="torch")
        self.assert_fails(BackwardException, op.check_grad)
        self.assert_fails(BackwardException, op.check_all)

    @needs("torch")
    def test_a_derivative_that_the_framework_lacks_is_said(self):
        import torch

        op = Op(torch.special.zeta, (Dense(4, low=2, high=3), Dense(4, low=1, high=2)))
        record = self.passes(op.check_edge_cases, "ties")
        self.assertIn("not implemented", " ".join(record.not_checked))
