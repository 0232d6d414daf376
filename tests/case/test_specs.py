"""Tensors that are declared by shape."""

import numpy as np

from optest import Buffer, Dense, Index, Sequence, Sparse
from optest.api.origin import Origin
from tests.support import Base, numpy_op


def draw_inputs(**inputs):
    return {
        t.name: t for t in numpy_op(lambda *_: 0, **inputs)._declared_case(Origin("", "", 1)).inputs
    }


class TestSpecs(Base):
    def test_dense_has_shape_dtype_and_range(self):
        inputs = draw_inputs(
            a=Dense((50, 4), "float16", -3, -1), b=Dense(200, "int32"), c=Dense(9, "bool")
        )
        self.assertEqual((inputs["a"].data.shape, inputs["a"].data.dtype), ((50, 4), np.float16))
        self.assertTrue(((inputs["a"].data >= -3) & (inputs["a"].data <= -1)).all())
        self.assertEqual(set(inputs["b"].data.tolist()), set(range(1, 10)))
        self.assertEqual(inputs["c"].data.dtype, bool)

    def test_data_depends_only_on_input_name(self):
        spec = Dense(8)
        single, both = draw_inputs(x=spec), draw_inputs(w=spec, x=spec)
        np.testing.assert_array_equal(single["x"].data, both["x"].data)
        self.assertFalse(np.array_equal(both["w"].data, both["x"].data))

    def test_init_edits_or_returns(self):
        inputs = draw_inputs(a=Dense(3, init=lambda x: x.fill(7)), b=Dense(3, init=np.zeros_like))
        self.assertEqual([inputs["a"].data.tolist(), inputs["b"].data.tolist()], [[7] * 3, [0] * 3])

    def test_sequences_share_their_lod_on_request(self):
        rows = Sequence((60, 2), lod=7)
        inputs = draw_inputs(a=rows, b=Sequence((60, 5), lod=rows), c=Sequence((60, 2), lod=7))
        self.assertEqual((len(inputs["a"].lod[0]), sum(inputs["a"].lod[0])), (7, 60))
        self.assertEqual(inputs["a"].lod, inputs["b"].lod)
        self.assertNotEqual(inputs["a"].lod, inputs["c"].lod)

    def test_sparse_has_exactly_nnz(self):
        for format in ("coo", "csr", "csc"):
            dense = draw_inputs(x=Sparse((9, 7), nnz=20, format=format))["x"].as_numpy()
            self.assertEqual((dense.shape, np.count_nonzero(dense)), ((9, 7), 20))

    def test_invalid_specs_are_rejected_on_construction(self):
        self.refuses("past the limit", Dense, (10**6, 10**6))
        self.refuses("negative length", Dense, (-1, 3))
        self.refuses("did you mean 'float32'", Dense, 3, "flaot32")
        self.refuses("low <= high", Dense, 3, low=2, high=1)
        self.refuses("nnz must be", Sparse, (2, 2), nnz=5)
        self.refuses("did you mean 'add'", Buffer, 3, mode="addto")
        self.refuses("cannot share", Sequence, (4, 2), lod=Sequence((5, 2)))
        self.refuses("positive size", Index, 0)
