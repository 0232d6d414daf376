"""The frameworks' numerical settings during checks and timers, and what is pattern of a GPU."""

import os

import numpy as np

from optest import Dense, Op, backends, require_close
from optest.backends.common import override_setting
from optest.execution.failures.general import GeneralReason
from optest.execution.failures.output import ValueMismatch
from tests.support import ROOT, Base, framework, needs, python

TORCH = """
    import sys, torch, optest
    b = torch.backends
    def read(get):
        try:
            return get()
        except RuntimeError:
            return "raises"
    def switches():
        owners = b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul, b.mkldnn.conv
        older = torch.get_float32_matmul_precision, lambda: b.cudnn.allow_tf32
        return [owner.fp32_precision for owner in owners] + [read(get) for get in older]
    seen = []
    op = optest.Op(lambda x: seen.append(switches()) or x, (torch.ones(2),), reference=lambda x: x)
    for setting in sys.argv[1:]:
        exec(setting)
        before, op.allow_tf32 = switches(), None
        op.check_output()
        assert {*seen[-1][:5]} <= {"none", "ieee"}, (setting, seen[-1])
        assert "raises" in before or "raises" not in seen[-1], (setting, seen[-1])
        op.timeit_output(1)
        assert seen[-1] == before, (setting, seen[-1], before)
        op.allow_tf32 = True
        op.check_output()
        assert seen[-1][:3] == ["tf32"] * 3, (setting, seen[-1])
        assert switches() == before, (setting, switches(), before)
"""


class TestTf32(Base):
    @needs("torch")
    def test_torchs_switches_whichever_way_they_were_set(self):
        settings = [
            "pass",
            "b.cuda.matmul.allow_tf32 = True",
            "torch.set_float32_matmul_precision('medium')",
            "torch.set_float32_matmul_precision('highest')",
            "b.mkldnn.matmul.fp32_precision = 'bf16'",
            "b.cuda.matmul.fp32_precision = 'tf32'",
            "b.cudnn.conv.fp32_precision = 'ieee'",
            "b.fp32_precision = 'tf32'",
            "b.disable_global_flags()",
        ]
        done = python("switches.py", *settings, cwd=self.project(switches=TORCH))
        self.assertEqual(done.returncode, 0, done.stderr)

    def read_in_check_and_timers(self, backend, read):
        """What `read` gives in a check, in a timer, and in a timer that declares TF32 off."""
        seen = []
        op = Op(lambda x: seen.append(read()) or x * 1, (Dense(2),), backend=backend)
        op.reference, op.modes = lambda x: x, ["eager"]
        values = []
        for run, allow in (
            (op.check_output, None),
            (op.timeit_output, None),
            (op.timeit_output, False),
        ):
            op.allow_tf32 = allow
            run(1)
            values.append(seen[-1])
        return values

    def test_jaxs_precision(self):
        jax = framework("jax")
        with jax.default_matmul_precision("bfloat16"):
            values = self.read_in_check_and_timers(
                "jax", lambda: jax.config.jax_default_matmul_precision
            )
        self.assertEqual(values, ["highest", "bfloat16", "highest"])

    def test_paddles_flags_and_switches(self):
        core = framework("paddle").base.core
        flags, name = core.globals(), "FLAGS_cudnn_allow_tf32"
        readers = [lambda: flags[name]] * flags.is_public(name)
        readers += [core.get_cudnn_switch] if hasattr(core, "get_cudnn_switch") else []
        self.assertTrue(readers)
        for read in readers:
            self.assertEqual(self.read_in_check_and_timers("paddle", read), [False, True, False])


class TestWorkerSettings(Base):
    """A worker that is reused has the settings of the current test, and of no earlier one."""

    def assert_setting_reaches_worker(self, backend, is_set, override):
        """The kernel is wrong for one element if `is_set`, which the declared call cannot show."""
        op = Op(lambda x: x * 2 if x.shape[0] == 1 and is_set() else x * 1, (Dense(4),))
        op.backend, op.reference, op.modes = backend, lambda x: x, ["eager"]

        def check(context):
            def compare_one_element(kernel):
                run = context.run(kernel).again({"x": np.ones(1, "float32")})
                require_close(run, {"out": np.ones(1)})

            context.on_each_route(compare_one_element)

        self.passes(op.run_check, check)
        with override():
            self.assert_fails(ValueMismatch, op.run_check, check)
        self.assert_not_skipped(GeneralReason.NO_ISOLATION, self.passes(op.run_check, check))

    def test_torch(self):
        torch = framework("torch")
        attention = torch.nn.attention
        for is_set, override in [
            (lambda: torch.is_autocast_enabled("cpu"), lambda: torch.autocast("cpu")),
            (
                lambda: torch.get_default_dtype() == torch.float64,
                lambda: override_setting(torch.set_default_dtype, torch.float64, torch.float32),
            ),
            (
                lambda: not torch.backends.cuda.flash_sdp_enabled(),
                lambda: attention.sdpa_kernel(attention.SDPBackend.MATH),
            ),
            (
                lambda: torch.are_deterministic_algorithms_enabled(),
                lambda: override_setting(torch._C._set_deterministic_algorithms, True, False),
            ),
        ]:
            self.assert_setting_reaches_worker("torch", is_set, override)

    def test_jax(self):
        jax = framework("jax")
        self.assert_setting_reaches_worker(
            "jax",
            lambda: jax.config.jax_numpy_rank_promotion == "raise",
            lambda: jax.numpy_rank_promotion("raise"),
        )

    def test_paddle(self):
        paddle, flag = framework("paddle"), "FLAGS_sort_sum_gradient"
        for is_set, override in [
            (
                lambda: paddle.get_default_dtype() == "float64",
                lambda: override_setting(paddle.set_default_dtype, "float64", "float32"),
            ),
            (
                lambda: paddle.get_flags(flag)[flag],
                lambda: override_setting(paddle.set_flags, {flag: True}, {flag: False}),
            ),
        ]:
            self.assert_setting_reaches_worker("paddle", is_set, override)


class TestUnusableGpu(Base):
    def run_with_mock_driver(self, *command):
        driver = self.scratch() / "nvidia-smi"
        driver.write_text("#!/bin/sh\necho 'NVIDIA H100 80GB HBM3, 9.0'\n")
        driver.chmod(0o755)
        return python(*command, cwd=ROOT, PATH=f"{driver.parent}{os.pathsep}{os.environ['PATH']}")

    @needs("paddle")
    def test_info_and_a_failure_say_why(self):
        if "gpu" in backends.load("paddle").places():
            self.skipTest("the GPU is usable")
        pattern = (
            r"a GPU is present \(NVIDIA H100 80GB HBM3\), but paddle [\d.]+ cannot use it: \w+"
        )
        self.assertRegex(self.run_with_mock_driver("-m", "optest", "info").stdout, pattern)
        check = "optest.Op(paddle.tanh, optest.Dense(2), places='gpu').check_grad()"
        self.assertRegex(
            self.run_with_mock_driver("-c", f"import optest, paddle; {check}").stderr, pattern
        )

    @needs("jax")
    def test_jax_does_not_take_the_gpu_for_itself(self):
        code = "import optest.backends.jax, os; print(os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'])"
        self.assertEqual(python("-c", code, cwd=ROOT).stdout, "false\n")
