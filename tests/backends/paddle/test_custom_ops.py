"""`load_custom_op`, on real C++ operators."""

import os
import shutil
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np

import optest
from optest import Dense
from optest.execution.failures.general import GeneralReason
from optest.execution.failures.gradient import (
    GradientFailure,
)
from optest.execution.failures.output import (
    InferenceMismatch,
)
from tests.support import Base, declare, framework, match_failure, python

paddle = framework("paddle")
SOURCES = Path(__file__).with_name("sources")
needs_compiler = unittest.skipUnless(shutil.which("g++"), "g++ is not installed")


def load_operators():
    return optest.load_custom_op(SOURCES / "operators.cc")


def match_inferred_shape(*shape):
    return match_failure(InferenceMismatch, inferred_shape=shape, shape=(4, 8))


class SquareTests:
    """Each test is run once for each way to name an operator."""

    def make_square_suite(self, name, dtype="float64", **overrides):
        overrides = {
            "reference": np.square,
            "places": ["cpu"],
            **self.name_operator(name),
            **overrides,
        }
        return declare(inputs={self.slot: Dense((4, 8), dtype, -2, 2)}, **overrides)

    def test_correct_operator_passes_eager_and_static(self):
        for dtype in ("float64", "float32"):
            suite = self.make_square_suite("sq_right", dtype, static_shapes={self.slot: [None, 8]})
            for check in (suite.check_output, suite.check_grad, suite.check_output_stability):
                self.assertEqual([mode for _, mode in self.passes(check).routes], self.modes)

    def test_timers(self):
        suite = self.make_square_suite("sq_right")
        measurements = suite.timeit_output(2) + suite.timeit_grad(2)
        self.assertEqual([each.phase for each in measurements], ["forward", "backward"])

    def test_wrong_backward_fails(self):
        for mode in self.modes:
            for dtype in ("float64", "float32"):
                suite = self.make_square_suite("sq_wrong_backward", dtype, modes=[mode])
                self.passes(suite.check_output)
                self.assert_fails(
                    match_failure(GradientFailure, route=("cpu", mode)), suite.check_grad
                )

    def test_float32_only_operator_passes(self):
        for reference in (np.square, None):
            record = self.passes(
                self.make_square_suite("sq_float32", "float32", reference=reference).check_grad
            )
            self.assertEqual([mode for _, mode in record.routes], self.modes)
            self.assertNotIn("float64", record.details["numeric"])

    def test_float32_only_wrong_backward_fails(self):
        for mode in self.modes:
            for reference in (np.square, None):
                overrides = {"reference": reference, "modes": [mode]}
                suite = self.make_square_suite("sq_float32_wrong_backward", "float32", **overrides)
                self.assert_fails(
                    match_failure(GradientFailure, route=("cpu", mode)), suite.check_grad
                )

    def test_wrong_inferred_shape_fails(self):
        suite = self.make_square_suite("sq_wrong_shape")
        self.assert_fails(match_inferred_shape(8, 4), suite.check_output)
        suite.static_shapes = {self.slot: [None, 8]}
        self.assert_fails(match_inferred_shape(8, None), suite.check_output)

    def test_shape_that_is_wrong_only_when_unknown_fails(self):
        suite = self.make_square_suite("sq_wrong_unknown_shape")
        self.passes(suite.check_output)
        suite.static_shapes = {self.slot: [None, 8]}
        self.assert_fails(match_inferred_shape(1, 8), suite.check_output)

    def test_wrong_inferred_dtype_fails(self):
        self.passes(self.make_square_suite("sq_wrong_dtype", "float32").check_output)
        for overrides in ({}, {"static_shapes": {self.slot: [None, 8]}}):
            suite = self.make_square_suite("sq_wrong_dtype", **overrides)
            self.assert_fails(
                match_failure(InferenceMismatch, inferred_dtype="float32", dtype="float64"),
                suite.check_output,
            )

    def test_list_input_and_attribute(self):
        suite = declare(
            **self.name_operator("scaled_total"),
            inputs={self.list_slot: [(name, Dense((4, 8), "float32")) for name in "abc"]},
            attrs={"factor": 0.5},
            reference=lambda xs, factor: sum(xs) * factor,
        )
        routes = self.passes(suite.check_output).routes
        self.assertEqual([mode for place, mode in routes if place == "cpu"], self.modes)


@needs_compiler
class TestAsPythonApi(SquareTests, Base):
    slot, list_slot, modes = "x", "xs", ["eager", "static"]

    def name_operator(self, name):
        return {"python_api": getattr(load_operators(), name)}

    def test_compiled(self):
        suite = self.make_square_suite("sq_right", modes=["compiled"])
        self.assertEqual(self.passes(suite.check_output).routes, [("cpu", "compiled")])
        if paddle.__version__.startswith("2."):
            self.assert_unverified(GeneralReason.UNAVAILABLE_NAMED_MODE, suite.check_grad)
            return
        self.passes(suite.check_grad)
        self.assertEqual([each.mode for each in suite.timeit_grad(2)], ["compiled"])
        suite = self.make_square_suite("sq_wrong_backward", modes=["compiled"])
        self.assert_fails(
            match_failure(GradientFailure, route=("cpu", "compiled")), suite.check_grad
        )


@needs_compiler
class TestByOpType(SquareTests, Base):
    slot, list_slot, modes = "X", "X@VECTOR", ["traced", "static"]

    def name_operator(self, name):
        load_operators()
        return {"op_type": name}


WORKER = """
    import sys
    import optest
    import paddle

    ops = optest.load_custom_op("constant.cc", extra_cxx_cflags=[f"-DFROM_FLAG={sys.argv[1]}"])
    print("value", int(ops.built_constant(paddle.zeros([1])).item()))
"""


@needs_compiler
class TestCache(Base):
    def test_loading_twice_gives_the_same_operators(self):
        reloaded = optest.load_custom_op([str(SOURCES / ".." / "sources" / "operators.cc")])
        self.assertIs(reloaded, load_operators())
        self.assertEqual(reloaded.sq_right(paddle.to_tensor([3.0], place="cpu")).item(), 9)

    def test_workers_share_a_build_until_a_header_or_flag_changes(self):
        directory = self.project(worker=WORKER)
        shutil.copy(SOURCES / "constant.cc", directory)
        log, compiler = directory / "compiles.log", directory / "logging-g++"
        compiler.write_text(f'#!/bin/sh\necho "$@" >> "{log}"\nexec g++ "$@"\n')
        compiler.chmod(0o755)

        def run_worker(flag):
            process = python("worker.py", flag, cwd=directory, OPTEST_CACHE="a cache", CXX=compiler)
            self.assertEqual(process.returncode, 0, process.stderr)
            return int(process.stdout.rpartition("value")[2])

        def count_compilations():
            return sum("constant.cc" in line for line in log.read_text().splitlines())

        (directory / "value.h").write_text("#define FROM_HEADER 10\n")
        with ThreadPoolExecutor() as workers:
            self.assertEqual(list(workers.map(run_worker, [1, 1])), [11, 11])
            self.assertEqual(count_compilations(), 1)
            self.assertEqual(run_worker(2), 12)
        (directory / "value.h").write_text("#define FROM_HEADER 20\n")
        self.assertEqual(run_worker(1), 21)
        self.assertEqual(len(list((directory / "a cache").glob("*/*.so"))), 3)


@needs_compiler
@unittest.skipUnless(shutil.which("nvcc"), "nvcc is not installed")
@unittest.skipUnless(paddle.is_compiled_with_cuda(), "this is no CUDA build of Paddle")
class TestCuda(Base):
    def load_cuda_operators(self):
        return optest.load_custom_op(SOURCES / "twice.cu")

    def test_cuda_source_builds_and_loads(self):
        self.assertTrue(callable(self.load_cuda_operators().cuda_twice))

    def test_cuda_operator_is_checked_only_on_gpu(self):
        if "gpu" not in optest.backends.load("paddle").places():
            self.skipTest("there is no GPU")
        op = optest.Op(
            self.load_cuda_operators().cuda_twice,
            (Dense((4, 300)),),
            backend="paddle",
            places="gpu",
        )
        op.reference = lambda x: 2 * x
        self.passes(op.check_all, skip="grad")

    def test_toolkit_is_part_of_cache_key(self):
        self.load_cuda_operators()
        (nvcc := self.scratch() / "bin" / "nvcc").parent.mkdir()
        nvcc.write_text("#!/bin/sh\necho release 0.0\n")
        nvcc.chmod(0o755)
        self.enter(mock.patch.dict(os.environ, CUDA_HOME=str(nvcc.parent.parent)))
        self.refuses("'cuda_twice' is already registered", self.load_cuda_operators)


class TestErrors(Base):
    def setUp(self):
        super().setUp()
        self.directory = self.scratch()

    def set_variable(self, name, value):
        previous_value = os.environ.get(name)
        os.environ[name] = str(value)
        if previous_value is None:
            self.addCleanup(os.environ.pop, name)
        else:
            self.addCleanup(os.environ.update, {name: previous_value})

    def assert_source_rejected(self, pattern, text, name="source.cc"):
        self.set_variable("OPTEST_CACHE", self.directory / "cache")
        (self.directory / name).write_text(text)
        self.refuses(pattern, optest.load_custom_op, self.directory / name)

    def test_missing_file(self):
        self.refuses("no such source file: .*absent.cc", optest.load_custom_op, "absent.cc")
        self.refuses("at least one source", optest.load_custom_op, [])

    def test_missing_compiler(self):
        self.set_variable("CXX", "no-such-compiler")
        self.assert_source_rejected(r"no C\+\+ compiler: install no-such-compiler.*CXX", "")

    @needs_compiler
    def test_compiler_error(self):
        pattern = r"source.cc failed:\n.*source.cc:1:\d+: error: .undeclared."
        self.assert_source_rejected(pattern, "int f() { return undeclared; }\n")

    @needs_compiler
    def test_cuda_source_on_a_cpu_build(self):
        if paddle.is_compiled_with_cuda():
            self.skipTest("this is a CUDA build of Paddle")
        self.assert_source_rejected("need a CUDA build of Paddle, and nvcc", "", "source.cu")

    @needs_compiler
    def test_linker_error(self):
        self.set_variable("OPTEST_CACHE", self.directory / "cache")
        (source := self.directory / "source.cc").write_text("int f() { return 0; }\n")
        pattern = "failed:\n.*ld: cannot find -labsent"
        self.refuses(pattern, optest.load_custom_op, source, extra_ldflags=["-labsent"])

    def test_unusable_cache(self):
        (self.directory / "cache").write_text("a file, where a directory should be")
        self.assert_source_rejected("cannot write to the cache.*OPTEST_CACHE", "")

    def test_name_of_a_built_in_operator(self):
        self.assert_source_rejected(
            "'relu' is already registered", 'PD_BUILD_OP(relu).Inputs({"X"});'
        )

    @needs_compiler
    def test_name_of_a_loaded_operator(self):
        load_operators()
        self.assert_source_rejected("'sq_right' is already registered", "PD_BUILD_OP(sq_right);")
        self.assertEqual(load_operators().sq_right(paddle.to_tensor([3.0], place="cpu")).item(), 9)

    @needs_compiler
    def test_name_collision_from_macro_expansion(self):
        source = """
            #include "paddle/phi/api/ext/op_meta_info.h"
            std::vector<paddle::Tensor> same(const paddle::Tensor& x) { return {x}; }
            #define SAME(scale) \\
                PD_BUILD_OP(scale).Inputs({"X"}).Outputs({"Out"}).SetKernelFn(PD_KERNEL(same));
            SAME(unused_name)
            SAME(relu)
        """
        self.assert_source_rejected("'relu' is already registered", source)
