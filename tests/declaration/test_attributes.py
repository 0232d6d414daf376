"""Reading a declaration from a test's attributes."""

import numpy as np

import optest
from optest import Dense
from tests.support import Base, numpy_op, uniform


class TestAttributes(Base):
    def test_a_function_on_the_class_is_not_a_method(self):
        class Suite(optest.OpTest):
            backend, inputs = "numpy", {"x": Dense(4)}
            python_api = lambda x: 2 * x  # noqa: E731

            def reference(self, x):
                return x + x

        self.passes(Suite().check_output)

    def test_misspelled_attributes_are_rejected(self):
        for name, value in {
            "attr": {"axis": 0}, "atrs": {}, "place": "gpu", "mode": "eager", "in_place": "x",
            "ouputs": {}, "refrence": np.sin, "backwards": np.cos, "repeats": 3, "Inputs": {},
            "determinstic": True, "fetchlist": ["out"], "static_shape": {"x": [None]},
        }.items():  # fmt: skip
            suite = numpy_op(np.abs, reference=np.abs, x=uniform(3))
            setattr(suite, name, value)
            with self.subTest(name):
                self.refuses(f"does not read the attribute '{name}'", suite.check_output)

    def test_helper_attributes_are_accepted(self):
        class Suite(optest.OpTest):
            backend, shape, dtype, mode, planes, model = "numpy", (2, 3), "f", "nearest", 8, np.sin
            place, repeats, reference_fn, _attr = "cpu", 2, np.cos, {}

            def reference(self, x):
                return np.repeat(x, self.repeats)

            def runTest(self):
                self.input = self.output = uniform(3)
                self.inputs, self.places = {"x": self.input}, [self.place]
                self.python_api = lambda x: x.repeat(2)
                return self.check_output()

        self.passes(Suite().runTest)
