"""Assertions on the structure of an edge-case failure."""

import math

from optest.execution.failures.edge import EdgeCaseFailure, Stage
from optest.execution.failures.gradient import GradientFailure, WrongDerivative
from tests.support import Base


class EdgeTestCase(Base):
    def assert_kinds_fail(self, kinds, check, *args, **keywords):
        """Assert that exactly `kinds` fail, and return their `KindFailure`s."""
        failure = self.assert_fails(EdgeCaseFailure, check, *args, **keywords)
        self.assertEqual(list(failure.kinds), kinds, failure)
        return failure.failures

    def assert_kind_fails(self, op, kind, cause=None, label=None, stage=None, **keywords):
        """Run only `kind`, and return its failure. `cause` is the type of a nested failure."""
        [failure] = self.assert_kinds_fail([kind], op.check_edge_cases, kind, **keywords)
        if cause:
            self.assertIsNotNone(failure.failure.find(cause), failure)
        if label:
            self.assertIn(label, failure.label)
        if stage:
            self.assertIs(failure.stage, stage)
        return failure

    def assert_gradient_fails(self, op, kind, label=None):
        failure = self.assert_kind_fails(op, kind, GradientFailure, label, Stage.GRADIENT)
        self.assertEqual(failure.find(GradientFailure).name, "x")

    def assert_nan_gradient(self, op, kind):
        failure = self.assert_kind_fails(op, kind, WrongDerivative)
        self.assertTrue(math.isnan(failure.find(WrongDerivative).analytic))
