"""`optest.cases`."""

import unittest

import numpy as np

import optest
from tests.support import Base


def run_suite(suite):
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(suite).run(result)
    return result


class TestCases(Base):
    def test_each_combination_is_a_method_with_its_values_set_before_setup(self):
        seen = []

        @optest.cases(dtype=["float32", np.int64], shape=[(2, 3), ()])
        class Suite(optest.OpTest):
            def setUp(self):
                seen.append((self._testMethodName, self.dtype, self.shape))

            def test_it(self):
                self.assertTrue(seen)

        self.assertEqual(run_suite(Suite).testsRun, 4)
        self.assertIn(("test_it_float32_2x3", "float32", (2, 3)), seen)
        self.assertIn(("test_it_int64_scalar", np.int64, ()), seen)

    def test_skips_and_strict_expected_failures(self):
        @optest.cases(
            n=[1, 2, 3, 4, 5],
            skip=[({"n": 1}, "too small")],
            xfail=[(lambda case: case["n"] > 2, "known")],
        )
        class Suite(optest.OpTest):
            def test(self):
                if self.n == 5:
                    self.check_output()  # declares nothing
                self.assertNotEqual(self.n, 3)

        result = run_suite(Suite)
        self.assertEqual([reason for _, reason in result.skipped], ["too small"])
        self.assertEqual([t.n for t, _ in result.expectedFailures], [3])
        self.assertEqual([t.n for t in result.unexpectedSuccesses], [4])
        self.assertEqual([t.n for t, _ in result.errors], [5])

    def test_colliding_labels_are_made_unique(self):
        @optest.cases(a=["x y", "x-y", "x_y"])
        @optest.cases(b=[0.5, -1])
        class Suite(optest.OpTest):
            def test(self):
                self.assertTrue(self.a and self.b)

        result = run_suite(Suite)
        self.assertEqual((result.testsRun, result.wasSuccessful()), (6, True))

    def test_invalid_matrices_are_rejected(self):
        self.refuses("needs a list", optest.cases, dtype="float32")
        self.refuses("did you mean 'dtype'", optest.cases, dtype=[1], skip=[({"dtyp": 1}, "why")])
        self.refuses("condition, reason", optest.cases, dtype=[1], xfail=[({"dtype": 1}, "")])
        self.refuses("combinations", optest.cases, a=range(1000), b=range(1000))
