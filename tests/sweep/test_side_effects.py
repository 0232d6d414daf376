"""A line cannot write files through a path parameter or a C library."""

from optest.sweep.jobs import Settings
from optest.sweep.targets import resolve_target
from tests.support import framework, needs
from tests.sweep.support import SweepTestCase

X = 'Tensor([2],"float32")'
C_LIBRARY_MODULE = """
import ctypes
from ctypes import cdll, memset

library = ctypes.CDLL("libm.so.6")
library.creat.restype = ctypes.c_int

class Subclass(ctypes.CDLL):
    pass

class Proxy:
    def __getattr__(self, name):
        return getattr(library, name)

    def double(self, x):
        return x * 2

subclass, proxy, ilogb = Subclass("libm.so.6"), Proxy(), library.ilogb

def __getattr__(name):
    return getattr(library, name)
"""
PATH_MODULE = """
def double(x, log_path=None, dir="up"):
    if log_path:
        open(log_path, "w").close()
    return x * 2
"""


class TestSideEffectGuardIsIncomplete(SweepTestCase):
    @needs("paddle")
    def test_check_numerics_does_not_create_output_directory(self):
        output_directory = self.directory / "output"
        lines = [
            f'paddle._C_ops.check_numerics({X}, "op", "x", 3, -1, "{output_directory}/")',
            f'paddle._legacy_C_ops.check_numerics({X}, "output_dir", "{output_directory}/")',
        ]
        output = self.run_sweep(lines, "-n", 1, code=1)
        self.assertEqual(output.count("'output_dir' takes a path"), 2, output)
        self.assertFalse(output_directory.exists())

    @needs("paddle")
    def test_tensor_parameter_with_path_in_its_name_is_accepted(self):
        for api in ("paddle.nn.functional.hsigmoid_loss", "paddle._C_ops.hsigmoid_loss"):
            self.assertTrue(callable(resolve_target(api, Settings()).function))

    @needs("torch")
    def test_torch_schema_with_path_parameter_is_refused(self):
        library = framework("torch").library.Library("optest_paths", "DEF")
        self.addCleanup(library._destroy)
        library.define("trace(Tensor x, str? trace_dir=None) -> Tensor")
        from optest.backends.torch.library import _list_dispatched_operators

        # A worker imports each `--module` before it fills this cache.
        _list_dispatched_operators.cache_clear()
        self.addCleanup(_list_dispatched_operators.cache_clear)
        for api in ("torch.ops.optest_paths.trace", "torch.ops.optest_paths.trace.default"):
            self.refuses("'trace_dir' takes a path", resolve_target, api, Settings())
        self.assertTrue(resolve_target("torch.ops.aten.einsum", Settings()))  # it has `int[]? path`

    def test_module_function_is_not_passed_a_path(self):
        self.directory = self.project(kernels=PATH_MODULE)
        expected = {
            f'kernels.double({X}, "Z")': "refused",
            f'kernels.double({X}, log_path="Z")': "refused",
            f'kernels.double({X}, None, "down")': "passed",
        }
        self.run_sweep(expected, "-n", 1, code=1)
        self.assertEqual(self.read_outcomes(), expected)
        self.assertFalse((self.directory / "Z").exists())

    def test_ctypes_library_does_not_expose_libc(self):
        self.directory = self.project(kernels=C_LIBRARY_MODULE)
        owners = ("library.", "subclass.", "proxy.", "cdll.libc.", "")
        expected = {f'kernels.{owner}creat("Z", 420)': "refused" for owner in owners}
        expected["kernels.memset(0, 0, 0)"] = "refused"
        expected[f"kernels.proxy.double({X})"] = "passed"
        self.run_sweep([*expected, "kernels.ilogb(8)"], "-n", 1, code=1)
        outcomes = self.read_outcomes()
        self.assertNotEqual(outcomes.pop("kernels.ilogb(8)"), "refused")  # the module bound it
        self.assertEqual(outcomes, expected)
        self.assertFalse((self.directory / "Z").exists())
