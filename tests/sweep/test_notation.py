"""Lines are parsed and never evaluated, and name only operators."""

import enum
import math

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from optest.case.call_lines import NamedConstant, TensorMetadata
from optest.errors import DeclarationError
from optest.sweep.jobs import Settings
from optest.sweep.notation import LIST_OR_STRING, UnsupportedValue, format_value, parse_line
from optest.sweep.targets import resolve_target
from tests.support import Base, installed
from tests.sweep.support import SweepTestCase, make_line

TENSORS = st.builds(
    TensorMetadata, st.tuples(st.integers(0, 9)), st.just("float16"), grad=st.booleans()
)
CONSTANTS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.slices(9), st.text("list[]\"'\\\né😀\ufffd")),
    *(st.floats(allow_nan=False), st.complex_numbers(allow_nan=False)),
    st.sampled_from([..., NamedConstant("Dtype", "int8")]),
)
VALUES = st.recursive(
    TENSORS | CONSTANTS, lambda inner: st.lists(inner) | st.tuples(inner), max_leaves=8
)


class TestParsing(Base):
    def test_parses_every_constructor(self):
        actual = parse_line(
            'paddle.f(Tensor([2, 0],"float32"), list[list[],tuple(1,),], slice(None,-1,None), '
            'a=VarType(int64), b=type(numpy.int8), c=-math.inf, d=1-2j, e="list[", )'
        )
        self.assertEqual(
            actual.args, (TensorMetadata((2, 0), "float32"), [[], (1,)], slice(None, -1))
        )
        expected = [NamedConstant("Dtype", "int64"), np.int8, -math.inf, 1 - 2j, "list["]
        self.assertEqual(list(actual.keywords.values()), expected)

    @settings(
        derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
    )
    @given(VALUES)
    def test_formatted_value_round_trips(self, value):
        text = format_value(
            value, lambda each: each if isinstance(each, (TensorMetadata, NamedConstant)) else None
        )
        self.assertEqual(parse_line(f"a.b({text})").args, (value,))

    def test_invalid_syntax_is_refused_with_cause(self):
        for text, cause in {
            'paddle.abs(open("x"))': "not a tensor, a constant",
            "paddle.abs([x for x in y])": "not a tensor, a constant",
            "paddle.abs(9**9**9)": "not a tensor, a constant",
            "paddle.abs(lambda: 1)": "not a tensor, a constant",
            "paddle.abs(1).system(2)": "one call",
            "import os": "not a call",
            "paddle.abs(**x)": "not a tensor",
            'paddle.abs(Tensor([-1],"float32"))': "wrong arguments",
            'paddle.abs(Tensor([1],"flaot32"))': "did you mean 'float32'",
            'paddle.abs(Tensor([1],"object"))': "not numeric",
            "paddle.abs(" + "-" * 9000 + "1)": "too deeply",
            "paddle.abs(" + "1," * 30000 + ")": "longer than",
            "paddle.abs(\ufffd)": "not UTF-8",
            "paddle.abs('\ud800')": "not UTF-8",
        }.items():
            with self.subTest(ascii(text[:40])):
                self.refuses(cause, parse_line, text)

    def test_list_keyword_is_preserved_in_every_string_form(self):
        parsed = parse_line(r"""a.b('''it's list[''', "\"list[", 'list[', list[1,])""")
        self.assertEqual(parsed.args, ("it's list[", '"list[', "list[", [1]))

    def test_integer_subclass_is_written_as_integer(self):
        self.assertEqual(format_value(enum.IntEnum("Mode", "A B").B, lambda _: None), "2")


class TestOversizedLine(SweepTestCase):
    def test_unterminated_string_is_refused_in_linear_time(self):
        for quote in ('"', "'", '"""'):
            text = f"kernels.double({quote}" + f"\\{quote[0]}" * 12_000 + ")"
            self.refuses("unterminated", parse_line, text)
            # One match consumes the string, so the scan does not restart at each quote.
            spans = [match.span() for match in LIST_OR_STRING.finditer(text)]
            self.assertEqual(spans, [(text.index(quote), len(text))])

    def test_oversized_integer_does_not_abort_sweep(self):
        integer = f"0x{'f' * 5000}"
        arguments = [
            *(f"{integer}*2", integer, f"-{integer}", "9" * 5000, f"slice({integer})"),
            f'Tensor([{integer}],"float32")',
            f'Tensor([0,{2**40},{2**40}],"float32")',
            f'Tensor([1],"float32", strides=[{2**63}])',
            f'Tensor({[1] * 65},"float32")',
        ]
        lines = [*(f"kernels.correct({each})" for each in arguments), make_line("correct")]
        self.assertIn(f"1 passed, {len(arguments)} refused", self.run_sweep(lines, "-n", 1, code=1))

    def test_oversized_integer_is_not_written(self):
        with self.assertRaisesRegex(UnsupportedValue, "20001-bit integer"):
            format_value([1 << 20_000], lambda _: None)


ALLOWED = {
    "paddle": "abs linalg.qr nn.functional.relu Tensor.__radd__ Tensor.set_value _C_ops.matmul",
    "torch": "abs ones linalg.qr nn.functional.relu Tensor.__getitem__ ops.aten.add.Tensor",
    "jax": "numpy.abs numpy.linalg.qr lax.cumsum nn.relu scipy.special.erf",
}
REFUSED = {
    "paddle": "save load hub.load utils.download.get_path_from_url jit.load set_flags seed "
    "enable_static set_printoptions vision.ops.read_file nn.functional.os.system Tensor "
    "Tensor.__class__ Tensor.__setattr__ Tensor.__reduce_ex__ Tensor._share_memory Tensor.apply_ "
    "_C_ops.run_program _C_ops.print _legacy_C_ops.save _legacy_C_ops.load_combine custom.relu",
    "torch": "save load compile from_file hub.load jit.load ops.load_library ops.aten.save "
    "ops.aten.from_file ops.aten.from_file.default ops.aten.add.__call__ import_ir_module "
    "manual_seed set_num_threads Tensor.share_memory_ Tensor.__reduce_ex__ os.system",
    "jax": "jit numpy.save numpy.savez numpy.load numpy.fromfile debug.print lax.infeed",
}


class TestNames(Base):
    def test_only_operators_may_be_named(self):
        for framework in filter(installed, ALLOWED):
            for name in ALLOWED[framework].split():
                self.assertTrue(
                    callable(resolve_target(f"{framework}.{name}", Settings()).function)
                )
            for name in REFUSED[framework].split():
                with self.subTest(name), self.assertRaisesRegex(DeclarationError, "is not one of"):
                    resolve_target(f"{framework}.{name}", Settings())

    def test_other_packages_must_be_named_by_the_user(self):
        self.refuses("--module", resolve_target, "os.system", Settings())
