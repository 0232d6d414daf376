from unittest import mock

import numpy as np

from optest import Dense, Op
from optest.execution.failures.edge import EdgeReason
from tests.checks.edge.support import EdgeTestCase
from tests.support import framework


class TestElementBudget(EdgeTestCase):
    def test_irreducible_declaration_gets_fewer_cases(self):
        self.enter(mock.patch.dict("os.environ", OPTEST_ISOLATION="off"))
        self.enter(mock.patch("optest.checks.edge.budget.MAX_TOTAL_ELEMENTS", 1 << 20))
        op = Op(lambda x, size: -x, (Dense(1 << 17), 1 << 17), reference=lambda x, size: -x)
        record = self.passes(op.check_edge_cases)
        kinds = record.details["kinds"]
        self.assertEqual(sum(counts.get("passed", 0) for counts in kinds.values()), 1 + 8)
        self.assertIn(
            "zeros", self.assert_skipped(EdgeReason.ELEMENT_BUDGET, record).values["counts"]
        )
        op.function = lambda x, size: np.where(x == 0, 1, -x)
        self.assert_kinds_fail(["zeros"], op.check_edge_cases)


class TestRecompilationBudget(EdgeTestCase):
    def make_op(self, is_miscompiled):
        torch = framework("torch")

        def double(x):
            return x * (3 if torch.compiler.is_compiling() and is_miscompiled(x) else 2)

        compiled = torch.compile(double, backend="eager")
        return Op(compiled, (torch.randn(4, 6),), reference=lambda x: 2 * x)

    def test_compiled_function_gets_few_shapes(self):
        record = self.passes(self.make_op(lambda x: False).check_edge_cases)
        kinds = record.details["kinds"]
        self.assertEqual((kinds["widths"], kinds["sizes"]), ({"passed": 1}, {"passed": 3}))
        skip = self.assert_skipped(EdgeReason.RECOMPILATION_BUDGET, record)
        self.assertIn("empty", skip.values["counts"])

    def test_detects_faults_at_odd_width_and_past_1024(self):
        op = self.make_op(lambda x: x.shape[-1] % 2 == 1)
        self.assert_kinds_fail(["widths", "sizes"], op.check_edge_cases)

    def test_named_kind_is_tried_in_full(self):
        self.assert_kind_fails(self.make_op(lambda x: x.shape[-1] == 1), "size_one")
