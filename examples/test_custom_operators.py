"""C++ operators, built on first use and checked eagerly and in a static program, on each place."""

from pathlib import Path

import numpy as np

import optest
from optest import Dense

ops = optest.load_custom_op(Path(__file__).parent / "operators" / "arithmetic.cc")


@optest.cases(
    operation=["add", "subtract", "multiply", "divide"],
    form=["tensor", "scalar", "left"],
    dtype=["float64", "float32", "float16"],  # float16 is skipped where no place has its kernels
)
class TestArithmetic(optest.OpTest):
    def setUp(self):
        function, operand = getattr(np, self.operation), Dense((4, 8), self.dtype, 0.5, 2)
        self.python_api = getattr(ops, f"{self.form}_{self.operation}")
        if self.form == "tensor":
            self.inputs, self.reference = {"x": operand, "y": operand}, function
        else:
            self.inputs, self.attrs = {"x": operand}, {"c": 1.5}
            self.reference = lambda x, c: function(c, x) if self.form == "left" else function(x, c)
        self.static_shapes = dict.fromkeys(self.inputs, (None, 8))

    def test(self):
        self.check_output()
        self.check_grad()


@optest.cases(
    operation=["less", "less_equal", "equal", "not_equal", "greater", "greater_equal"],
    dtype=["int32", "float32"],
)
class TestComparison(optest.OpTest):
    """Operators that are declared by `op_type`."""

    def test(self):
        operand = Dense((4, 8), self.dtype, 0, 3, init=np.round)
        self.op_type = f"tensor_{self.operation}"
        self.inputs, self.reference = {"X": operand, "Y": operand}, getattr(np, self.operation)
        self.check_output()


@optest.cases(
    operation=["bitwise_and", "bitwise_or", "bitwise_xor", "invert"], dtype=["bool", "int32"]
)
class TestLogical(optest.OpTest):
    def test(self):
        self.python_api = getattr(ops, f"tensor_{self.operation}")
        self.reference = getattr(np, self.operation)
        self.inputs = dict.fromkeys("xy"[: self.reference.nin], Dense((4, 8), self.dtype))
        self.check_output()
