"""Declarations that give only shapes: dense, sequence and sparse inputs, and output buffers."""

import numpy as np
import paddle

import optest
from optest import Buffer, Dense, Sequence, Sparse


class TestDense(optest.OpTest):
    def test_stability(self):
        def make_well_conditioned(matrix):
            matrix += 4 * np.eye(len(matrix), dtype=matrix.dtype)

        self.op_type = "inverse"
        self.inputs = {"Input": Dense((8, 8), low=-1, init=make_well_conditioned)}
        self.check_output_stability(gradients=True)


class TestSequence(optest.OpTest):
    op_type = "sequence_pool"
    inputs = {"X": Sequence((40, 6), lod=5)}
    attrs = {"pooltype": "SUM"}
    outputs = {"Out": None, "MaxIndex": None}
    fetch_list = ["Out"]

    def reference(self, x, pooltype):
        return np.add.reduceat(x, np.cumsum([0, *x.lod[0][:-1]]))

    def test(self):
        self.check_output()
        self.check_output_stability(gradients=True)

    def test_two_slots_with_one_lod(self):
        rows = Sequence((40, 6))
        self.op_type, self.attrs, self.reference = "elementwise_add", {}, np.add
        self.inputs = {"X": rows, "Y": Sequence((40, 1), lod=rows)}
        self.outputs = {"Out": Sequence((40, 6), lod=rows)}
        self.check_output()


@optest.cases(format=["coo", "csr"])
class TestSparse(optest.OpTest):
    def test(self):
        self.python_api, self.reference = paddle.sparse.tanh, np.tanh
        self.inputs = {"x": Sparse((20, 30), nnz=50, format=self.format)}
        self.outputs = {"y": Sparse((20, 30), format=self.format)}
        self.check_output()
        self.check_output_stability(gradients=True)


@optest.cases(mode=["assign", "add"])
class TestBuffer(optest.OpTest):
    """A buffer is passed after the inputs. The reference gives only what is written or added."""

    backend = "numpy"
    reference = np.matmul
    inputs = {"a": Dense((8, 16)), "b": Dense((16, 4))}

    def python_api(self, a, b, out):
        out[...] = a @ b + (out if self.mode == "add" else 0)

    def test(self):
        self.outputs = {"out": Buffer((8, 4), mode=self.mode)}
        self.check_output()
        self.check_output_stability()
