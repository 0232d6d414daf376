"""Valid inputs, and verdicts, for the frameworks' own operators."""

from tests.support import ROOT, needs, python
from tests.sweep.support import SweepTestCase

WRONG = """
import os, torch

def _gradient(function, edit):
    class Edited(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, dy: edit(dy))
    return lambda x, *more: function(Edited.apply(x), *more)

def take(x, indices):  # whose backward does not add up repeats
    counts = torch.bincount(indices, minlength=len(x)).clamp(min=1)[:, None]
    return _gradient(lambda x: x[indices], lambda dy: dy / counts)(x)

def inverse(x):
    return _gradient(torch.linalg.inv, lambda dy: dy.mT)(x)

def cholesky(x):
    return _gradient(torch.linalg.cholesky, lambda dy: dy * 1.001)(x)

def solve_with_factor(b, x):  # whose backward takes the upper triangle to be zeros
    return torch.cholesky_solve(b, _gradient(lambda x: x, torch.tril)(x))

def unmasked(x):
    return x + (x.tril() - x).detach()

def transposed(x):
    return x.tril().detach() + (x - x.detach()).mT.tril()

def svd(x):
    u, s, vh = torch.linalg.svd(x)
    return (-u, s, -vh) if x.dtype == torch.float32 else (u, s, vh)

def qr_negated(x):
    q, r = torch.linalg.qr(x)
    return -q if x.dtype == torch.float32 else q, r

def normalize_negated(x):
    length = x.norm(dim=0)
    return x / length * (-1 if x.dtype == torch.float32 else 1), length

def eigh(x):
    values, vectors = torch.linalg.eigh(x)
    return values, -vectors if x.dtype == torch.float32 else vectors

def eigh_rolled(x):
    values, vectors = torch.linalg.eigh(x)
    return values, vectors.roll(1, -1) if x.dtype == torch.float32 else vectors

def eigh_when_large(x):
    return eigh_rolled(x) if len(x) > 16 else eigh(x)

def spare(x):
    return x.exp(), torch.empty_like(x).detach()

def half_written(x):
    return x.exp(), torch.cat([x[:1], torch.empty_like(x[1:])]).detach()

def mixed(x, y):
    return (x.exp() + y) * (1.01 if x.dtype == torch.float16 else 1)

def nan_below_zero(x):
    return x.where(x > 0, torch.nan) if x.dtype == torch.float32 else x * 1

def with_workspace(x, length=7):
    return x.exp(), torch.tensor(list(os.urandom(length)), dtype=torch.uint8)

def flat(x):
    return x.as_strided(x.shape, (x.shape[1], 1)) * 1 if x.dtype == torch.float32 else x * 1

def halves(x):
    return x[:2], -x[2:] if x.dtype == torch.float32 else x[2:]
"""


def make_spec(*shape, dtype="float32"):
    return f'Tensor({list(shape)},"{dtype}")'


class TestVerdicts(SweepTestCase):
    def assert_outcomes(self, expected, *options):
        self.run_sweep(expected, "-n", 1, *options, code=int("failed" in expected.values()))
        self.assertEqual(self.read_outcomes(), expected)
        return self.read_lines()

    @needs("paddle")
    def test_example_call_list(self):
        output = self.run_command(
            "sweep", ROOT / "examples/calls.txt", "--results", "results", code=1
        )
        self.assertIn("9 lines: 7 passed, 2 failed; 2 finding(s)", output)
        self.assertIn("paddle.cross: on cpu/eager, the operator's backward crashed", output)
        self.assertRegex(output, r"paddle on cpu: \d\d of its \d+ registered kernels")

    @needs("torch")
    def test_torch_operators(self):
        (self.directory / "wrong.py").write_text(WRONG)
        square, indices = make_spec(4, 4), make_spec(9, dtype="int64")
        source, long = make_spec(10, 2), {"dtype": "int64"}
        correct = [
            f"torch.acosh({make_spec(40)})",
            f"torch.atanh({make_spec(40)})",
            f"torch.linalg.cholesky({square})",
            f"torch.index_select({make_spec(2, 7)}, 1, {indices})",
            f"torch.Tensor.mul_({square}, 2)",
            f"torch.Tensor.to({square}, Dtype(float64))",
            f"torch.nn.functional.cross_entropy({square}, {square})",
            f"torch.nn.functional.max_unpool1d({make_spec(2, 8)}, {make_spec(2, 8, **long)}, 2)",
            f"torch.bitwise_not({indices})",
            f"wrong.eigh({square})",
            f"wrong.svd({make_spec(5, 3)})",
            f"wrong.solve_with_factor({make_spec(4, 2)}, {square})",
            f"torch.linalg.svd({make_spec(3, 5)}, full_matrices=True)",
            f"torch.scatter({make_spec(10, 5)}, 0, {make_spec(10, 2, **long)}, {source})",
            f"wrong.spare({square})",
            f"wrong.with_workspace({square})",
        ]
        wrong = [
            f"wrong.{name}({square})"
            for name in (
                "inverse",
                "cholesky",
                "eigh_rolled",
                "halves",
                "half_written",
            )
        ]
        for name in ("unmasked", "transposed", "qr_negated", "normalize_negated"):
            wrong.append(f"wrong.{name}({square})")
        wrong += [
            f"wrong.nan_below_zero({square})",
            f"wrong.with_workspace({make_spec(16)}, 16)",
        ]
        wrong.append(f"wrong.take({make_spec(30, 3)}, {indices})")
        wrong.append(f"wrong.mixed({make_spec(4, 4, dtype='float16')}, {square})")
        expected = dict.fromkeys(correct, "passed") | dict.fromkeys(wrong, "failed")
        expected[f"torch.mm({square}, {make_spec(3, 3)})"] = "no valid input"
        expected[f"torch.linalg.det({make_spec(2, 2, dtype='float16')})"] = "no kernel"
        expected["torch.empty(3)"] = "no verdict"
        actual = self.assert_outcomes(expected, "--module", "wrong")
        self.assertIn("SweepReason.CONVENTION", actual[correct[2]][1]["skip_reasons"])
        self.assertEqual([len(actual[text]) for text in correct], [2] * 8 + [1] + [2] * 7)

    @needs("torch")
    def test_conventions_apply_to_edge_cases(self):
        (self.directory / "wrong.py").write_text(WRONG)
        row, indices = make_spec(2, 6), make_spec(2, 6, dtype="int64")
        correct = [
            f"wrong.eigh({make_spec(4, 4)})",
            f"torch.nn.functional.max_unpool1d({row}, {indices}, 2)",
        ]
        wrong = [f"wrong.eigh_when_large({make_spec(4, 4)})"]
        expected = dict.fromkeys(correct, "passed") | dict.fromkeys(wrong, "failed")
        self.assert_outcomes(expected, "--module", "wrong", "--checks", "edge_cases")

    @needs("torch")
    def test_pasted_test_preserves_layout_and_places(self):
        (self.directory / "wrong.py").write_text(WRONG)
        lines = [f'wrong.flat(Tensor([{n},5],"float32", strides=[1,{n}]))' for n in (4, 400)]
        options = "--module", "wrong", "--places", "cpu,lazy"
        for rows in self.assert_outcomes(dict.fromkeys(lines, "failed"), *options).values():
            source = rows[0]["details"]["paste"] + "test_flat_output_stability()"
            self.assertRegex(
                python("-c", source, cwd=self.directory).stderr, "CheckFailure.*differs"
            )

    @needs("torch")
    def test_cause_of_no_verdict_is_printed(self):
        output = self.run_sweep(
            [f"torch.sum({make_spec(4)}, dimm=0)", f"torch.sum({make_spec(4)})"]
        )
        self.assertRegex(output, "calls.txt:1: torch.sum: no valid input.*dimm")

    @needs("torch")
    def test_applied_convention_is_printed(self):
        (self.directory / "wrong.py").write_text(WRONG)
        output = self.run_sweep([f"wrong.eigh({make_spec(4, 4)})"], "--module", "wrong")
        self.assertRegex(output, "wrong.eigh: not checked: .*the signs of its vectors")

    @needs("jax")
    def test_jax_operators(self):
        lines = [
            f"jax.numpy.log({make_spec(9)})",
            f"jax.numpy.sum({make_spec(3)}, dtype=Dtype(float32))",
        ]
        actual = self.assert_outcomes(dict.fromkeys(lines, "passed"))
        self.assertEqual(actual[lines[0]][1]["check"], "check_grad")
