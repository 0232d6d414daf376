"""A kernel's sensitivity raises its tolerance, so its faults must not count as sensitivity."""

import itertools

import numpy as np

from optest.execution.failures.output import (
    ValueMismatch,
)
from tests.support import Base, match_failure, numpy_op, uniform

X = uniform(40, low=0.2, high=1.2, dtype="float32")
SEEDS = range(10)


def leave_last_unwritten(function, seed):
    """Simulate an unwritten last element: 0 at first, and later sometimes a huge value."""
    rng = np.random.default_rng(seed)
    memory_values = itertools.chain([0], iter(lambda: rng.choice([0, 0, 3e20]), None))

    def faulty(*arrays):
        result = function(*arrays)
        result[-1:] = next(memory_values)
        return result

    return faulty


def sin_backward(x, dy):
    return dy * np.cos(x)


def declare_with_output(function, x, expected):
    suite = numpy_op(function, x=x)
    suite.outputs = {"y": np.asarray(expected, x.dtype)}
    return suite


class TestUnwrittenElements(Base):
    def test_against_declared_outputs(self):
        for seed in SEEDS:
            suite = declare_with_output(leave_last_unwritten(np.sin, seed), X, np.sin(X))
            self.assert_fails(
                match_failure(ValueMismatch, mismatch__index=(39,)), suite.check_output
            )

    def test_on_either_side_of_check_against(self):
        for seed in SEEDS:
            self.assert_fails(
                ValueMismatch,
                numpy_op(leave_last_unwritten(np.sin, seed), x=X).check_against,
                np.sin,
            )
            self.assert_fails(
                ValueMismatch,
                numpy_op(np.sin, x=X).check_against,
                leave_last_unwritten(np.sin, seed),
            )

    def test_against_user_defined_grads(self):
        for seed in SEEDS:
            suite = numpy_op(np.sin, leave_last_unwritten(sin_backward, seed), x=X)
            self.assert_fails(
                ValueMismatch, suite.check_grad, user_defined_grads=[np.cos(X) / X.size]
            )

    def test_against_float64_run(self):
        for seed in SEEDS:
            faulty = leave_last_unwritten(np.sin, seed)
            suite = numpy_op(lambda x, f=faulty: f(x) if x.dtype == "f" else np.sin(x), x=X)
            self.assert_fails(ValueMismatch, suite.check_output_stability)


class TestUnstableFormulas(Base):
    def test_one_pass_variance_fails(self):
        def one_pass_variance(x):
            return (x * x).mean() - x.mean() ** 2

        for seed in SEEDS:
            x = 1000 + uniform(500, dtype="float32", seed=seed)
            expected = x.astype(float).var()
            self.passes(declare_with_output(np.var, x, expected).check_output)
            if abs(one_pass_variance(x) - expected) > 0.01:
                self.assert_fails(
                    ValueMismatch, declare_with_output(one_pass_variance, x, expected).check_output
                )

    def test_cancelling_atomic_adds_pass(self):
        order = np.random.default_rng(0)
        for seed in SEEDS:
            x = uniform(5000, dtype="float32", seed=seed)
            x -= x.mean()
            suite = declare_with_output(
                lambda x: order.permutation(x).cumsum()[-1], x, x.astype(float).sum()
            )
            self.passes(suite.check_output)
            self.passes(suite.check_output_stability)

    def test_ill_conditioned_input_passes(self):
        for seed in SEEDS:
            q = np.linalg.qr(uniform(8, 8, seed=seed))[0]
            x = (q * np.geomspace(1, 1e5, 8) @ q.T).astype("float32")
            self.passes(
                declare_with_output(
                    invert_by_elimination, x, np.linalg.inv(x.astype(float))
                ).check_output
            )


def invert_by_elimination(x):
    """Invert `x` in its own dtype; NumPy's inverse computes in float64."""
    augmented = np.hstack([x, np.eye(len(x), dtype=x.dtype)])
    for i in range(len(x)):
        row = augmented[i] / augmented[i, i]
        augmented = augmented - np.outer(augmented[:, i], row)
        augmented[i] = row
    return augmented[:, len(x) :]
