"""The stored signature of a failure, from real wrong kernels."""

import os
from unittest import mock

import numpy as np

import optest
from optest.reporting import store
from tests.support import Base

X = np.linspace(1, 2, 8, dtype="float32")


class TestSignatures(Base):
    def store_failure(self, check):
        """Return the rows that the failing `check` stores."""
        directory = self.scratch()
        with mock.patch.dict(os.environ, OPTEST_RESULTS=str(directory)):
            self.assertRaises(optest.CheckFailure, check)
        rows, problems = store.read_rows([directory])
        self.assertEqual(problems, [])
        return rows

    def test_output_mismatch_has_name_route_and_ratio(self):
        op = optest.Op(lambda x: x * x.itemsize, (X,))
        (row,) = self.store_failure(op.check_output_stability)
        (actual,) = row["failures"]
        self.assertGreater(actual.pop("error_ratio"), 1000)
        expected = {"types": ["ValueMismatch"], "edge_case": "", "names": ["out"]}
        self.assertEqual(actual, expected | {"route": ["cpu", "eager"], "detail": "float64"})

    def test_wrong_gradient_has_one_type_in_every_dtype(self):
        for dtype in ("float16", "float64"):
            op = optest.Op(np.sin, (X.astype(dtype),), backward=lambda x, dy: dy * np.cos(x) * 2)
            (actual,) = self.store_failure(op.check_grad)[0]["failures"]
            self.assertEqual((actual["types"], actual["names"]), (["WrongGradient"], ["x"]))

    def test_check_all_stores_edge_case_kinds_in_their_own_record(self):
        op = optest.Op(lambda x: x * (3 if x.size == 1 else 2), (X,), reference=lambda x: 2 * x)
        rows = {row["check"]: row for row in self.store_failure(lambda: op.check_all(skip="sizes"))}
        kinds = {failure["edge_case"] for failure in rows["check_edge_cases"]["failures"]}
        self.assertEqual(kinds, {"scalars", "size_one"})
        self.assertEqual([f["types"] for f in rows["check_all"]["failures"]], [["CheckAllFailure"]])
        self.assertIn("StabilityReason.NO_GPU", rows["check_output_stability"]["skip_reasons"])
