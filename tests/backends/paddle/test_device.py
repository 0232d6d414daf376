"""Runs device_cases.py in a process that has the plug-in device of sources/device.cc."""

import re
import shutil
import subprocess
from pathlib import Path

from tests.support import ROOT, WATCHDOG_TIMEOUT, Base, framework, python

paddle = framework("paddle")
SOURCE = Path(__file__).with_name("sources") / "device.cc"


def build_plug_in(directory):
    home = Path(paddle.__file__).parent
    compile_flags = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-w", f"-I{home / 'include'}"]
    link_flags = [f"-L{home / 'libs'}", "-lphi_core"]
    command = ["g++", *compile_flags, SOURCE, "-o", directory / "toy.so", *link_flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=WATCHDOG_TIMEOUT)


MODELS = """
import paddle
from paddle.vision.models import resnet18

paddle.set_device("cpu")
resnet18()(paddle.randn([1, 3, 32, 32])).mean().backward()
paddle.nn.TransformerEncoderLayer(16, 2, 32)(paddle.randn([2, 5, 16])).tanh().mean().backward()
"""
VENDORS_FILE = """
import numpy as np
import paddle
from tests.op_test import OpTest

OpTest._get_places = lambda self: [paddle.CustomPlace("toy", 0)]


class TestRelu(OpTest):
    def test(self):
        x = np.linspace(-1, 1, 12, dtype="float32")
        self.op_type, self.inputs, self.outputs = "relu", {"X": x}, {"Out": np.maximum(x, 0)}
        self.assertEqual({place for place, _ in self.check_output().routes}, {"toy"})
"""


class TestPlugInDevice(Base):
    def setUp(self):
        super().setUp()
        if paddle.is_compiled_with_cuda():
            self.skipTest("Paddle's GPU wheels ignore plug-in devices")
        if paddle.__version__.startswith("2."):
            self.skipTest("Paddle 2's executors cannot return a plug-in device's outputs")
        if not shutil.which("g++"):
            self.skipTest("g++ is not installed")
        # Paddle looks for plug-ins once, as it is imported.
        self.device = {"CUSTOM_DEVICE_ROOT": self.scratch()}
        built = build_plug_in(self.device["CUSTOM_DEVICE_ROOT"])
        self.assertEqual(built.returncode, 0, built.stderr)

    def test_device_cases(self):
        settings = {**self.device, "CUSTOM_DEVICE_BLACK_LIST": "cos"}
        arguments = ("-m", "unittest", "--verbose", "tests.backends.paddle.device_cases")
        done = python(*arguments, cwd=ROOT, **settings)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertRegex(done.stderr, r"Ran [1-9]\d* tests.*\n\nOK\n")  # and none was skipped

    def test_recorded_models_name_the_kernel_that_is_1_percent_off_and_no_other(self):
        directory = self.project(models=MODELS)
        python("-m", "optest", "record", "-o", "calls", "models.py", cwd=directory)
        arguments = ("-m", "optest", "sweep", "calls", "--results", "results")
        done = python(*arguments, cwd=directory, TOY_RELU_GAIN=1.01, **self.device)
        self.assertEqual(done.returncode, 1, done.stderr)
        self.assertIn("the first to go wrong is paddle._C_ops.relu in relu (ReLU)", done.stdout)
        self.assertEqual(re.findall(r"^(paddle\S+): ", done.stdout, re.M), ["paddle._C_ops.relu"])
        self.assertIn("paddle on toy: 2 of its 6 registered kernels", done.stdout)

    def test_a_vendors_file_checks_the_device_that_it_names(self):
        directory = self.project(test_relu=VENDORS_FILE)
        for gain, code in ((1, 0), (1.01, 1)):
            arguments = ("-m", "optest.op_test", "test_relu.py")
            done = python(*arguments, cwd=directory, TOY_RELU_GAIN=gain, **self.device)
            self.assertEqual(done.returncode, code, done.stderr)
        self.assertIn("on toy/", done.stderr)
