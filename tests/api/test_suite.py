"""The seeding of `OpTest`."""

import random

import numpy as np

import optest
from tests.support import Base, python


class TestSeeding(Base):
    SOURCE = """
        import random, unittest, numpy as np, optest
        class T(optest.OpTest):
            def setUp(self):
                print(self._testMethodName, np.random.rand(), random.random())
            def test_a(self): pass
            def test_b(self): pass
        if __name__ == "__main__":
            unittest.main()
    """

    def test_data_depends_on_the_test_and_the_seed_alone(self):
        directory = self.project(test_it=self.SOURCE)
        a, b = python("-m", "unittest", cwd=directory).stdout.splitlines()
        self.assertNotEqual(a.split()[1:], b.split()[1:])
        self.assertEqual(python("test_it.py", "T.test_b", cwd=directory).stdout.strip(), b)
        self.assertNotEqual(
            python("test_it.py", "T.test_b", cwd=directory, OPTEST_SEED=1).stdout.strip(), b
        )

    def test_generators_are_restored(self):
        class Suite(optest.OpTest):
            def test(self):
                self.assertNotEqual(np.random.rand(), random.random())

        np.random.seed(5)
        before = random.getstate()
        self.assertTrue(Suite("test").run().wasSuccessful())
        self.assertEqual(np.random.rand(), np.random.RandomState(5).rand())
        self.assertEqual(random.getstate(), before)
