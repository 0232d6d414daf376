"""Runs the device tests on each stand-in, in a process of its own, and on a real GPU."""

from tests.devices import cuda
from tests.support import ROOT, Base, needs, python


class TestStandIns(Base):
    def passes_in_a_process(self, module):
        done = python("-m", "unittest", f"tests.devices.{module}", cwd=ROOT)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertRegex(done.stderr, r"Ran [1-9]\d* tests.*\n\nOK\n")  # and none was skipped

    @needs("torch")
    def test_torchs_lazy_device(self):
        self.passes_in_a_process("lazy")

    @needs("jax")
    def test_a_second_jax_host_device(self):
        self.passes_in_a_process("second_host")


class TestTorchOnCuda(cuda.TestTorch):
    pass


class TestJaxOnCuda(cuda.TestJax):
    pass


class TestPaddleOnCuda(cuda.TestPaddle):
    pass
