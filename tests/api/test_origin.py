"""The name and the rerun command of the test that makes a check."""

import optest
from optest import Dense
from tests.support import Base, python


class TestOrigin(Base):
    def test_anonymous_operator_is_named_after_its_test(self):
        class TestGelu(optest.OpTest):
            backend, inputs, python_api = "numpy", {"x": Dense(3)}, lambda x: x

        self.assertEqual(TestGelu().check_output_stability().operator, "TestGelu")
        record = optest.Op(lambda x: x, (Dense(3),)).check_output_stability()
        self.assertEqual((record.operator, record.test), (self._testMethodName, self.id()))

    def test_a_plain_pytest_function_gets_its_name_and_a_rerun_command(self):
        source = """
            import numpy as np, optest, pytest
            @pytest.mark.parametrize("k", ["a b"])
            def test_sine(k):
                optest.check(lambda x: x, (optest.Dense(3),), reference=np.sin)
        """
        stdout = python("-m", "pytest", cwd=self.project(test_it=source)).stdout
        self.assertIn("CheckFailure: test_sine: check_output", stdout)
        self.assertIn("rerun: python -m pytest 'test_it.py::test_sine[a b]'", stdout)
        self.assertNotIn("runner.py", stdout)
