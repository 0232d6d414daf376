"""The functions and decorators that Paddle's test files import."""

import unittest

import numpy as np

from tests.support import Base, framework, uniform

paddle = framework("paddle")
op_test = framework("optest.op_test")
CPU = paddle.CPUPlace()


class TestHelpers(Base):
    def test_bfloat16_conversions_truncate(self):
        bits = op_test.convert_float_to_uint16(np.array([[1.007, -2.0]]))
        self.assertEqual((bits.tolist(), bits.dtype), ([[0x3F80, 0xC000]], np.uint16))
        self.assertEqual(op_test.convert_uint16_to_float(bits).tolist(), [[1, -2]])
        self.assertEqual(op_test.copy_bits_from_float_to_uint16(1.0), 0x3F80)

    def test_probabilities_sum_to_one(self):
        np.testing.assert_allclose(op_test.randomize_probability(3, 5).sum(1), 1, 1e-6)

    def test_opt_outs_need_a_reason(self):
        self.assertRaises(AssertionError, op_test.skip_check_grad_ci)
        self.assertTrue(
            op_test.skip_check_inplace_ci("why")(type("T", (), {})).no_need_check_inplace
        )
        self.assertRaises(unittest.SkipTest, op_test.OpTestTool.skip_if(True, "why")(lambda: None))

    def test_static_guard_and_out_dtype(self):
        with op_test.paddle_static_guard():
            self.assertFalse(paddle.in_dynamic_mode())
            op_test.check_out_dtype(paddle.sum, [([2, 3],)], ["float32", "float64"])
            self.assertRaisesRegex(
                ValueError, "gives int64", op_test.check_out_dtype, paddle.sum, [([2],)], ["int32"]
            )
        self.assertTrue(paddle.in_dynamic_mode())

    def test_get_numeric_gradient(self):
        core = paddle.base.core
        op, scope, x = core.OpDesc(), core.Scope(), uniform(2, 3)
        op.set_type("tanh")
        op.set_input("X", ["X"])
        op.set_output("Out", ["Out"])
        scope.var("Out").get_tensor()
        operator = core.Operator.create(op.serialize_to_string())
        gradient = op_test.get_numeric_gradient(CPU, scope, operator, {"X": x}, "X", ["Out"])
        np.testing.assert_allclose(gradient, 1 / np.cosh(x) ** 2 / 6, 1e-6)

    def test_classes_get_paddles_seed(self):
        class Suite(op_test.OpTest):
            def test(self):
                self.assertEqual(np.random.rand(), np.random.RandomState(123).rand())

        result = unittest.defaultTestLoader.loadTestsFromTestCase(Suite).run(unittest.TestResult())
        self.assertEqual((result.testsRun, result.wasSuccessful()), (1, True))
