"""What importing optest and its pytest plug-in costs."""

from tests.support import ROOT, Base, python


class TestImports(Base):
    def test_import_loads_no_large_library(self):
        code = "from optest import *; import sys; print(*sys.modules)"
        loaded = python("-c", code, cwd=ROOT).stdout.split()
        heavy = {"paddle", "torch", "jax", "scipy", "rich", "jinja2", "ml_dtypes", "xmlrunner"}
        self.assertIn("optest", loaded)
        self.assertEqual(heavy & set(loaded), set())

    def test_import_makes_no_large_allocation(self):
        code = (
            "import tracemalloc, numpy; tracemalloc.start(); from optest import *; "
            "print(tracemalloc.get_traced_memory()[1])"
        )
        self.assertLess(int(python("-c", code, cwd=ROOT).stdout), 20e6)

    def test_the_pytest_plug_in_loads_no_numpy(self):
        source = """
            import sys
            def test(request):
                assert request.config.pluginmanager.has_plugin("optest")
                assert not {"numpy", "optest.execution"} & set(sys.modules)
        """
        process = python("-m", "pytest", cwd=self.project(test_it=source))
        self.assertEqual(process.returncode, 0, process.stdout)
