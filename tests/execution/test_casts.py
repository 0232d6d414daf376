"""Casts between float dtypes are the identity in a reference run and in an upcast run."""

import ctypes
import functools
import os
from unittest import mock

from optest import Op
from optest.execution import casts
from optest.execution.failures.output import OutputReason
from optest.execution.oracles import get_reference_oracle, rerun_upcast
from tests.backends.matchers import match_gradient, match_value
from tests.support import Base, framework, tampered

torch = framework("torch")
F = torch.nn.functional


class DecoderLayer(torch.nn.Module):
    """A Llama decoder layer, whose RMSNorm calls `.float()`."""

    def __init__(self):
        super().__init__()
        self.qkv_projection = torch.nn.Linear(64, 192, bias=False)
        self.output_projection = torch.nn.Linear(64, 64, bias=False)
        self.gate_up_projection = torch.nn.Linear(64, 320, bias=False)
        self.down_projection = torch.nn.Linear(160, 64, bias=False)
        self.attention_gain = torch.nn.Parameter(torch.ones(64))
        self.mlp_gain = torch.nn.Parameter(torch.ones(64))

    def normalize_rows(self, x, gain):
        hidden = x.float()
        return gain * (hidden * (hidden.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)

    def forward(self, x):
        qkv = self.qkv_projection(self.normalize_rows(x, self.attention_gain))
        query, key, value = qkv.unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        attention = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.output_projection(attention.transpose(1, 2).flatten(2))
        gate, up = self.gate_up_projection(self.normalize_rows(x, self.mlp_gain)).chunk(2, -1)
        return x + self.down_projection(F.silu(gate) * up)


def accumulate_in_float32(x):
    total = torch.zeros(x.shape, dtype=torch.float32)
    total += x.exp()
    return total


def write_to_default_dtype(x):
    output = torch.empty(x.shape)
    output[:] = x.exp()
    return output


def read_float32_memory(address, like):
    buffer = (ctypes.c_float * like.numel()).from_address(address)
    return torch.tensor(list(buffer)).reshape(like.shape)


class CastTestCase(Base):
    def setUp(self):
        super().setUp()
        self.enter(mock.patch.dict(os.environ, OPTEST_ISOLATION="off"))
        self.enter(torch.random.fork_rng([]))
        torch.manual_seed(0)
        self.x = torch.randn(4, 8)

    def run_in_float64(self, function, x=None, **attributes):
        """Return the float64 run's output and gradient, which must equal a reference run's."""
        x, results = self.x if x is None else x, []

        def run_oracles(kernel, context):
            run = context.run(kernel)
            for each in (rerun_upcast(run, wrt=["x"]), get_reference_oracle(run, ["x"]).run):
                output = each.arrays["out"]
                gradient = each.backward({"out": output * 0 + 1})["x"]
                results.append([y if y is None else torch.tensor(y) for y in (output, gradient)])

        op = Op(function, (x,), reference=lambda x: function(x), **attributes)
        op.run_check(lambda c: c.on_each_route(functools.partial(run_oracles, context=c)))
        torch.testing.assert_close(*results, rtol=0, atol=0)
        return results[0]

    def assert_exact(self, actual, expected):
        torch.testing.assert_close(actual, expected, rtol=1e-14, atol=1e-14)


class TestOverriddenCasts(CastTestCase):
    def test_casts_at_the_compute_precision_are_the_identity(self):
        identity = torch.eye(8)
        for name, function, dtype in [
            ("float", lambda x: x.float().exp().to(x.dtype), torch.float32),
            ("sum", lambda x: x.exp()[None].sum(0, dtype=torch.float32), torch.float32),
            ("accumulator", accumulate_in_float32, torch.float32),
            ("default dtype", write_to_default_dtype, torch.float32),
            ("float32 operand", lambda x: x.exp() @ identity, torch.float32),
            ("complex", lambda x: x.to(torch.complex64).exp().real, torch.float32),
            ("bfloat16", lambda x: x.float().exp().bfloat16(), torch.bfloat16),
            ("bfloat16 result", lambda x: x.exp().bfloat16(), torch.float32),
        ]:
            with self.subTest(name):
                x = self.x.to(dtype)
                self.assert_exact(self.run_in_float64(function, x), [x.double().exp()] * 2)

    def test_cast_of_integers_is_upcast(self):
        output, _ = self.run_in_float64(lambda x: x + torch.arange(8).float() / 3)
        self.assert_exact(output, self.x + torch.arange(8).double() / 3)

    def test_coarser_cast_stays_unless_it_is_the_compute_dtype(self):
        def quantize(x):
            return x.bfloat16().float().exp()

        self.assert_exact(self.run_in_float64(quantize)[0], self.x.bfloat16().double().exp())
        output, _ = self.run_in_float64(quantize, compute_dtype=torch.bfloat16)
        self.assert_exact(output, self.x.double().exp())

    def test_cast_in_the_backward_alone(self):
        class Exp(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x.exp()

            @staticmethod
            def backward(ctx, grad):
                return grad * ctx.saved_tensors[0].float().exp()

        self.assert_exact(self.run_in_float64(lambda x: Exp.apply(x))[1], self.x.double().exp())

    def test_function_without_casts_runs_under_the_mode_once(self):
        mode_depths = []

        def compute_sine(x):
            mode_depths.append(torch._C._len_torch_dispatch_stack())
            return x.sin()

        self.passes(Op(compute_sine, (self.x,)).check_grad)
        self.assertEqual(sum(mode_depths), 1)

    def test_cached_constant_keeps_its_dtype(self):
        get_table = functools.cache(lambda length: torch.arange(length).float())
        dtypes = set()

        def add_table(x):
            table = get_table(x.shape[-1] if x.ndim else 1)
            dtypes.add(table.dtype)
            return (x.float() + table).to(x.dtype)

        op = Op(add_table, (self.x,), reference=lambda x: add_table(x))
        self.passes(op.check_edge_cases, "sizes")
        self.assertEqual(dtypes, {torch.float32})


class TestPlainRunFallback(CastTestCase):
    def assert_plain(self, function):
        self.assert_exact(self.run_in_float64(function)[0], function(self.x.double()).detach())

    def test_raw_memory_is_never_read_after_an_overridden_cast(self):
        for name, read_memory in {
            "data_ptr": lambda y: y.data_ptr(),
            "numpy": lambda y: y.detach().numpy(),
            "storage": lambda y: y.untyped_storage(),
            "dlpack": lambda y: y.detach().__dlpack__(),
            "view": lambda y: y.view(torch.int32),
        }.items():
            dtypes = set()

            def compute_exp(x, read_memory=read_memory, dtypes=dtypes):
                y = x.float()
                read_memory(y)
                dtypes.add(y.dtype)
                return y.exp().to(x.dtype)

            with self.subTest(name):
                self.assert_plain(compute_exp)
                self.assertEqual(dtypes, {torch.float32})
        self.assertNotIn("data_ptr", vars(torch.Tensor))

    def test_raw_memory_in_the_backward(self):
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.saved = x.float()
                return ctx.saved.square().to(x.dtype)

            @staticmethod
            def backward(ctx, grad):
                return 2 * grad * read_float32_memory(ctx.saved.data_ptr(), grad)

        self.assert_exact(self.run_in_float64(lambda x: Square.apply(x))[1], 2 * self.x.double())

    def test_native_code_that_bypasses_the_guards(self):
        def copy_as_an_extension_does(x):
            y = x.float()
            return x * read_float32_memory(torch._C.TensorBase.data_ptr(y), y)

        self.assert_plain(copy_as_an_extension_does)

    def test_function_that_asserts_its_dtype(self):
        def compute_exp(x):
            y = x.float()
            assert y.dtype == torch.float32
            return y.exp().to(x.dtype)

        self.assert_plain(compute_exp)

    def test_cast_that_rounds_to_an_integer(self):
        self.assert_plain(lambda x: ((x + 3 * 2**22).float() - 3 * 2**22).to(x.dtype))

    def test_random_numbers_are_those_of_the_kernel(self):
        for draw in (lambda x: torch.rand(x.shape), lambda x: torch.rand_like(x.float())):
            op = Op(lambda x, draw=draw: (x.float() * draw(x)).to(x.dtype), (self.x,))
            differences = self.passes(op.check_output_stability).differences
            self.assertLess(max(each.absolute for each in differences), 1e-6)


class TestVerdicts(CastTestCase):
    def test_gradient_of_a_decoder_layer(self):
        identity = tampered("torch", lambda grad: grad * 1.03)
        for seed in range(3):
            torch.manual_seed(seed)
            layer, x = DecoderLayer(), torch.randn(2, 12, 64)
            with self.subTest(seed=seed):
                record = self.passes(Op(layer, (x,)).check_grad)
                self.assertLess(record.details["resolution"], 0.01)
        self.assert_fails(match_gradient(), Op(lambda x: layer(identity(x)), (x,)).check_grad)

    def test_simulated_rounding_leaves_the_casts_overridden(self):
        layer, x = DecoderLayer().bfloat16(), torch.randn(2, 12, 64).bfloat16()
        with mock.patch.object(casts, "_disable_override", wraps=casts._disable_override) as spy:
            self.passes(Op(layer, (x,)).check_grad)
        spy.assert_not_called()

    def test_unstable_float32_formula_fails_without_a_reference(self):
        def compute_variance(x):
            y = x.float()
            return (y.square().mean(-1) - y.mean(-1).square()).to(x.dtype)

        op = Op(compute_variance, (torch.randn(16, 64) + 20,))
        self.assert_fails(match_value("float64"), op.check_output_stability)

    def test_reference_with_a_float32_constant_runs_in_float64(self):
        weight = torch.randn(8, 8)
        op = Op(lambda x: x @ weight, (self.x,), reference=lambda x: x @ weight)
        self.assert_not_skipped(OutputReason.REFERENCE_NOT_FLOAT64, self.passes(op.check_output))
