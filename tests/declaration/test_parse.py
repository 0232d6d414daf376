"""Parsing a declaration."""

import numpy as np

from optest import Buffer
from optest.execution.failures.general import GeneralReason
from tests.support import ROOT, Base, declare, numpy_op, python, uniform


class TestInvalidDeclarations(Base):
    def test_error_names_its_cause(self):
        x = uniform(3)
        valid = {"backend": "numpy", "python_api": np.abs, "inputs": {"x": x}, "reference": np.abs}
        for change, pattern in [
            ({"python_api": None}, "op_type or python_api"),
            ({"python_api": "abs"}, "must be callable"),
            ({"backend": "nunpy"}, "did you mean 'numpy'"),
            ({"inputs": {"x": [1.0, 2.0]}}, r"inputs\['x'\] is a Python list"),
            ({"inputs": {"x": 3.0}}, "input 'x' is a float"),
            ({"inputs": {"x": np.array(["a"])}}, "has dtype"),
            ({"inputs": [x]}, "dict of slots"),
            ({"inputs": {"x": [("a", x), ("a", x)]}}, "two tensors named 'a'"),
            ({"inputs": {"x": (x, [[1, 1]])}}, "add up to 2, not 3"),
            ({"inputs": {"x": Buffer(3)}}, "declare it in outputs"),
            ({"reference": None}, "nothing to compare"),
            ({"reference": None, "outputs": {"y": None}}, "nothing to compare"),
            ({"reference": lambda x: None}, "must return NumPy arrays"),
            ({"reference": lambda: x}, "do not fit reference"),
            ({"outputs": {"y": None, "z": None}}, "returned 1 tensor"),
            ({"fetch_list": ["oot"]}, "did you mean 'out'"),
            ({"fetch_list": []}, "fetch_list is empty"),
            ({"modes": ["eagre"]}, "did you mean 'eager'"),
            ({"places": []}, "places is empty"),
            ({"repeat": 0}, "positive integer"),
            ({"inplace": ["y"]}, "unknown inplace input 'y'"),
            ({"static_shapes": {"x": [None, 8]}}, "does not fit"),
            ({"op_type": "abs"}, "names a Paddle operator"),
            ({"python_api": lambda x, scale=1: x, "attrs": {"scal": 2}}, "did you mean 'scale'"),
        ]:
            with self.subTest(change):
                self.refuses(pattern, declare(**valid | change).check_output)

    def test_non_finite_tolerances_are_rejected(self):
        suite = numpy_op(np.abs, reference=np.abs, x=uniform(3))
        for value in (np.inf, np.nan, -1, "1e-3"):
            self.refuses("atol must be a finite number", suite.check_output, atol=value)

    def test_absent_place_is_unverified(self):
        suite = numpy_op(np.abs, reference=np.abs, x=uniform(3))
        suite.places = ["cpu", "gpu"]
        failure = self.assert_unverified(GeneralReason.ABSENT_PLACE, suite.check_output)
        self.assertEqual((failure.values["place"], failure.values["source"]), ("gpu", "places"))

    def test_missing_framework_error_names_the_package(self):
        code = "import sys; sys.modules['paddle'] = None; import optest; optest.load_custom_op([])"
        self.assertIn("pip install paddlepaddle", python("-c", code, cwd=ROOT).stderr)


class TestDeclaredValues(Base):
    def test_attrs_and_inputs_are_never_changed(self):
        def mutate_arguments(x, axes):
            axes.append(0)
            x += 1
            return x

        suite = numpy_op(mutate_arguments, reference=lambda x, axes: x + 1, x=np.zeros(3))
        suite.attrs, suite.inplace = {"axes": [1]}, "x"
        self.passes(suite.check_output)
        self.assertEqual((suite.attrs, suite.inputs["x"].tolist()), ({"axes": [1]}, [0, 0, 0]))

    def test_differences_are_available_without_stored_results(self):
        suite = numpy_op(lambda x: x + 1e-9, x=np.ones(3))
        suite.outputs = {"y": np.ones(3)}
        record = suite.check_output(atol=1e-6)
        suite.outputs["y"] *= 5
        self.assertAlmostEqual(record.differences[0].absolute, 1e-9, delta=1e-12)
