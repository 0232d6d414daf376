"""Binding a dict of inputs to each function's parameters."""

from optest.execution.failures.output import ValueMismatch
from tests.support import Base, numpy_op, uniform


class TestBinding(Base):
    def test_inputs_bind_by_name_for_each_function(self):
        suite = numpy_op(lambda a, b: a - 2 * b, b=uniform(3), a=uniform(3, seed=1))
        suite.reference = lambda second, first: first - 2 * second
        suite.backward = lambda a, b, dy: (dy, -2 * dy)
        self.passes(suite.check_output)
        self.passes(suite.check_grad)
        self.passes(suite.check_against, lambda *, a, b: a - 2 * b)
        suite.reference = lambda a, other: a - 2 * other
        self.refuses("'a' is input 2, but reference has", suite.check_output)

    def test_positional_only_parameter_names_are_ignored(self):
        suite = numpy_op(lambda *xs: xs[0] - xs[1], x0=uniform(3), x1=uniform(3, seed=1))
        suite.reference = lambda x1, x2, /: x1 - x2
        self.passes(suite.check_output)
        suite.reference = lambda x1, x2, /: x2 - x1
        self.assert_fails(ValueMismatch, suite.check_output)
