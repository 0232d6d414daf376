"""A pasted test passes the arguments of its line."""

import json

from optest.sweep.notation import parse_line
from tests.support import python
from tests.sweep.support import SweepTestCase, make_line

SCALE_MODULE = """
def scale(x, *args, **kwargs):
    print(ascii((args, kwargs)))
    return x * x.itemsize
"""


class TestPastedTestAltersString(SweepTestCase):
    def assert_arguments_are_preserved(self, arguments):
        """Run the pasted test of a line with `arguments`, and return the sweep's output."""
        self.directory, text = (
            self.project(kernels=SCALE_MODULE),
            make_line("scale", 2, f", {arguments}"),
        )
        output = self.run_sweep([text], "-n", 1, code=1)
        source = self.read_lines()[text][0]["details"]["paste"]
        result = python("-c", f"{source}test_scale_output_stability()", cwd=self.directory)
        parsed = parse_line(text)
        self.assertIn(ascii((parsed.args[1:], parsed.keywords)), result.stdout, result.stderr)
        self.assertIn("CheckFailure", result.stderr)
        return output

    def test_string_argument_is_preserved(self):
        labels = ["<class 'a'>", "<class 'numpy.int8'>", "[bold]a[/] :smile:", "a\n  b", "inf"]
        output = self.assert_arguments_are_preserved(f"label={json.dumps(labels)}")
        self.assertIn(f"kwargs = {{'label': {labels!r}}}", output)

    def test_types_and_non_finite_numbers_are_preserved(self):
        self.assert_arguments_are_preserved(
            "type(int), tuple(type(numpy.int8),), type(numpy.bfloat16), -inf, "
            "z=complex(-0.0, inf), w=complex(nan, nan)"
        )
