import numpy as np

from optest import Dense, Index, Op
from optest.execution.failures.edge import EdgeReason
from tests.checks.edge.support import EdgeTestCase
from tests.support import framework, needs

X = Dense((256, 1024), low=-2, high=2)


def require_row_multiple(x):
    if len(x) % 16:
        raise ValueError("the row count must be a multiple of 16")
    return x


class TestReduction(EdgeTestCase):
    def get_reduced_shapes(self, op, kinds="zeros"):
        record = self.passes(op.check_edge_cases, kinds)
        return self.assert_skipped(EdgeReason.REDUCED_INPUTS, record).values["shapes"]

    def test_small_declaration_is_not_reduced(self):
        op = Op(np.negative, (Dense((4, 6)),), reference=np.negative)
        self.assert_not_skipped(EdgeReason.REDUCED_INPUTS, self.passes(op.check_edge_cases, "ones"))

    @needs("torch")
    def test_detects_fault_that_needs_the_declared_width(self):
        def softmax(x):  # subtracts the maximum of the first block only
            weights = (x - x[:, :512].amax(-1, keepdim=True)).exp()
            return weights / weights.sum(-1, keepdim=True)

        x = framework("torch").randn(256, 1024) / 8
        x[:, -1] = 2
        op = Op(softmax, (x,), reference=lambda x: x.softmax(-1))
        self.passes(op.check_output)
        self.assert_kind_fails(op, "large")

    def test_detects_overflow_between_blocks_of_a_sequence(self):
        def logsumexp(x):  # over the sequence axis, with the maximum of its first block only
            maximum = x[:, :128].max(1, keepdims=True)
            return np.log(np.exp(x - maximum).sum(1)) + maximum[:, 0]

        x = np.random.default_rng(0).uniform(0, 0.1, (4, 512, 128)).astype("f")
        x[:, 130] = 1
        op = Op(logsumexp, (x,), reference=lambda x: np.logaddexp.reduce(x, 1))
        self.passes(op.check_output)
        self.assert_kind_fails(op, "large")

    def test_forward_refusal_keeps_a_multiple(self):
        op = Op(lambda x: -require_row_multiple(x), (Dense((64, 4096)),), reference=np.negative)
        self.assertEqual(self.get_reduced_shapes(op), {"x": (16, 4096)})

    def test_backward_refusal_keeps_a_multiple(self):
        op = Op(lambda x: -x, (Dense((64, 4096)),), reference=np.negative)
        op.backward = lambda x, dy: -require_row_multiple(dy)
        self.assertEqual(self.get_reduced_shapes(op), {"x": (16, 4096)})

    def test_unchecked_multiple_fails_only_the_shape_kinds(self):
        def negate_full_blocks(x):
            return np.where(np.arange(len(x))[:, None] < len(x) // 16 * 16, -x, 0)

        op = Op(negate_full_blocks, (Dense((64, 4096)),), reference=np.negative)
        self.assert_kinds_fail(["widths"], op.check_edge_cases, ["zeros", "widths"])

    def test_symmetric_input_stays_square(self):
        op = Op(np.negative, (Dense((512, 512), init=lambda a: a + a.T),), reference=np.negative)
        record = self.passes(op.check_edge_cases, "zeros", structure={"x": "symmetric"})
        self.assert_skipped(EdgeReason.REDUCED_INPUTS, record, shapes={"x": (128, 128)})

    def test_indices_stay_in_range(self):
        op = Op(lambda table, i: table[i], (X, Index(256, 100)), reference=lambda x, i: x[i])
        self.assertEqual(self.get_reduced_shapes(op, "indices").keys(), {"table", "i"})

    def test_check_all_runs_no_edge_case_at_the_declared_size(self):
        path = self.scratch() / "calls"

        def negate(x):
            if x.size == 256 * 1024:
                with path.open("a") as file:
                    file.write(".")
            return -x

        def count_calls(**keywords):
            path.write_text("")
            self.passes(Op(negate, (X,), reference=np.negative).check_all, **keywords)
            return len(path.read_text())

        self.assertEqual(count_calls(), count_calls(skip="edge_cases"))
