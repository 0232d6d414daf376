"""A result may be less precise than all inputs only if the declaration says so."""

import numpy as np

from optest import Dense, Op, check
from optest.execution.failures.output import LowPrecisionResult
from tests.support import Base, framework, match_failure, uniform


def compute_half_tanh(x):
    return np.tanh(x).astype("float16")


class TestResultDtypes(Base):
    def setUp(self):
        super().setUp()
        self.x = uniform(8, 16, dtype="float32")

    def test_low_precision_result_fails_with_or_without_a_reference(self):
        for input_dtype, dtype in [("float32", "float16"), ("float64", "float32")]:
            op = Op(lambda x, dtype=dtype: np.tanh(x).astype(dtype), (self.x.astype(input_dtype),))
            expected = match_failure(LowPrecisionResult, dtype=dtype, input_dtype=input_dtype)
            self.assert_fails(expected, op.check_output_stability)
            op.reference = np.tanh
            self.assert_fails(expected, op.check_output)

    def test_declaration_allows_it(self):
        for attributes in [
            {"reference": compute_half_tanh},
            {"reference": np.tanh, "outputs": {"out": Dense((8, 16), "float16")}},
            {"reference": np.tanh, "compute_dtype": "float16"},
        ]:
            with self.subTest(attributes):
                self.passes(Op(compute_half_tanh, (self.x,), **attributes).check_output)

    def test_dtype_argument_allows_only_that_dtype(self):
        op = Op(lambda x, dtype: compute_half_tanh(x), (self.x, np.float16))
        self.passes(op.check_output_stability)
        op.args = self.x, np.float32
        self.assert_fails(LowPrecisionResult, op.check_output_stability)

    def test_dtype_of_any_input_and_wider_results_pass(self):
        for dtype in ("float16", "float64"):
            args = self.x, self.x.astype("float16")
            op = Op(lambda x, y, dtype=dtype: (x + y).astype(dtype), args, reference=np.add)
            self.passes(op.check_output)

    def test_torch_reference(self):
        torch = framework("torch")
        x = torch.from_numpy(self.x)
        expected = match_failure(LowPrecisionResult, dtype="bfloat16")
        self.assert_fails(expected, check, lambda x: x.tanh().bfloat16(), x, reference=torch.tanh)
        self.passes(
            check, lambda x: x.tanh().bfloat16(), x, reference=lambda x: x.tanh().bfloat16()
        )

    def test_reference_under_autocast(self):
        torch = framework("torch")
        x = torch.from_numpy(self.x).bfloat16().float()
        reference = torch.autocast("cpu", torch.bfloat16)(lambda x: x @ x.T)
        self.passes(Op(lambda x: (x @ x.T).bfloat16(), x, reference=reference).check_output)

    def test_casts_of_the_frameworks_pass(self):
        paddle = framework("paddle")
        self.passes(Op(paddle.cast, (self.x, "float16")).check_output_stability)
        attrs = {"in_dtype": 5, "out_dtype": 4}
        op = Op(None, op_type="cast", inputs={"X": self.x}, attrs=attrs)
        self.passes(op.check_output_stability)
