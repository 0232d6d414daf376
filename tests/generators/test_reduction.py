import unittest

import numpy as np

from optest.backends.views import build_storage, make_view
from optest.case.case import Call, Case
from optest.case.tensor import Tensor
from optest.case.tree import Constant
from optest.generators.reduction import reduce_inputs


def make_case(*values, **fields):
    arrays = [np.zeros(v, "f") if isinstance(v, tuple) else v for v in values]
    inputs = tuple(Tensor(f"x{i}", f"x{i}", array) for i, array in enumerate(arrays))
    return Case(inputs=inputs, **fields)


def get_reduced_shapes(case, is_accepted=lambda *shapes: True, keeps_blocks=False):
    inputs = reduce_inputs(
        case, lambda inputs: is_accepted(*(t.shape for t in inputs)), keeps_blocks
    )
    return inputs and [tensor.shape for tensor in inputs]


class TestShapes(unittest.TestCase):
    def test_small_inputs_are_not_reduced(self):
        self.assertIsNone(get_reduced_shapes(make_case((64, 1024))))

    def test_outer_axes_are_cut_to_distinct_lengths(self):
        self.assertEqual(get_reduced_shapes(make_case((512, 4096), (4096,))), [(3, 4096), (4096,)])
        self.assertEqual(get_reduced_shapes(make_case((8, 512, 4096))), [(2, 3, 4096)])

    def test_sequence_axis_keeps_several_blocks(self):
        case = make_case(*[(1, 8, 512, 64)] * 3)
        self.assertEqual(get_reduced_shapes(case)[0], (1, 2, 32, 64))
        self.assertEqual(get_reduced_shapes(case, keeps_blocks=True)[0], (1, 2, 144, 64))

    def test_very_long_last_axis_keeps_its_tail(self):
        self.assertEqual(get_reduced_shapes(make_case((1_000_003,))), [(16384 + 3,)])

    def test_refused_length_is_replaced_by_a_multiple(self):
        shapes = get_reduced_shapes(make_case((512, 4096)), lambda shape: shape[0] % 16 == 0)
        self.assertEqual(shapes, [(16, 4096)])

    def test_square_weight_keeps_the_contracted_axis(self):
        case = make_case((512, 1024), (1024, 1024), reference=np.matmul)
        for axis in (0, 1):
            x, weight = get_reduced_shapes(case, lambda x, w, axis=axis: x[1] == w[axis])
            self.assertEqual((x[1], weight[axis]), (1024, 1024))
            self.assertLess(weight[1 - axis], 64)

    def test_module_and_stated_lengths_are_kept(self):
        case = make_case((300, 500, 8), (500,), held=frozenset({"x1"}))
        self.assertEqual(get_reduced_shapes(case)[0][1], 500)
        case = make_case((300, 500), call=Call((("row_count", Constant(300)),)))
        self.assertEqual(get_reduced_shapes(case)[0][0], 300)


class TestValues(unittest.TestCase):
    def test_indices_stay_in_range_and_sentinels_are_kept(self):
        indices = np.random.default_rng(0).integers(5000, size=300)
        indices[0] = -100
        table, reduced = reduce_inputs(make_case((5000, 64), indices), lambda _: True)
        self.assertEqual(reduced.data[0], -100)
        self.assertTrue(0 <= reduced.data[1:].min() <= reduced.data.max() < table.shape[0] < 5000)

    def test_unique_indices_stay_unique(self):
        slots = np.random.default_rng(0).permutation(5000)[:2]
        cache, reduced = reduce_inputs(make_case((5000, 4096), slots), lambda _: True)
        self.assertEqual(len(set(reduced.data.tolist())), 2)
        self.assertLess(reduced.data.max(), cache.shape[0])

    def test_transposed_view_stays_transposed_and_dense(self):
        case = make_case((512, 4096))
        transposed = case.inputs[0].with_view(make_view((512, 4096), (1, 512)))
        [tensor] = reduce_inputs(case.replace(inputs=(transposed,)), lambda _: True)
        self.assertEqual(tensor.view.strides, (1, tensor.shape[0]))
        self.assertEqual(build_storage(tensor.data, tensor.view).size, tensor.size)
