"""Which test a check belongs to: its name, its seed, and the command that runs it again."""

from __future__ import annotations

import os
import shlex
import sys
import unittest
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from types import FrameType
from typing import Any, NamedTuple

from optest.reporting import hooks

LAUNCH_DIRECTORY = os.getcwd()  # tests may change directory


class Matrix(NamedTuple):
    """The coordinates of a test among the variants that `cases` or `parametrize` has generated."""

    test: str  # the id that they share
    axes: Mapping[str, Any]  # each value if it is a number or a shape, and else its label


class Origin(NamedTuple):
    test: str  # its id in reports
    name: str  # the default name for an anonymous operator
    seed: int
    rerun: Callable[[], str] = str  # returns a shell command, to be run in LAUNCH_DIRECTORY
    matrix: Matrix | None = None


def get_test_case_origin(test: unittest.TestCase) -> Origin:
    seed = derive_seed(f"{type(test).__qualname__} {test._testMethodName}")
    matrix = getattr(getattr(test, test._testMethodName, None), "optest_matrix", None)
    matrix = matrix and matrix._replace(test=f"{test.id().rpartition('.')[0]}.{matrix.test}")
    return Origin(
        test.id(), type(test).__name__, seed, lambda: _make_unittest_command(test), matrix
    )


def find_caller_origin() -> Origin:
    """Find the running test, under any runner; outside one, the function that called optest."""
    callers = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code is unittest.TestCase.run.__code__:
            test = frame.f_locals["self"]
            return get_test_case_origin(test)._replace(name=test._testMethodName)
        if frame.f_globals.get("__name__", "").partition(".")[0] != "optest":
            callers.append((frame.f_globals.get("__name__", ""), frame.f_code.co_name))
        frame = frame.f_back
    if item := hooks.pytest_item:
        node_name = item.nodeid.partition("::")[2]
        target = f"{os.path.relpath(item.path, LAUNCH_DIRECTORY)}::{node_name}"
        name = item.name.partition("[")[0]
        rerun = partial(_make_rerun_command, "pytest", target)
        return Origin(
            item.nodeid, name, derive_seed(node_name), rerun, _get_parametrize_matrix(item)
        )
    module, name = next((each for each in callers if each[1].startswith("test")), callers[0])
    return Origin(f"{module}.{name}", name if name.isidentifier() else "", derive_seed(name))


def _get_parametrize_matrix(item: Any) -> Matrix | None:
    if not (call := getattr(item, "callspec", None)):
        return None
    axes = {
        axis: get_axis_coordinate(value, _get_value_name(value) or f"#{call.indices[axis]}")
        for axis, value in call.params.items()
    }
    return Matrix(item.nodeid.partition("[")[0], axes)


def _get_value_name(value: Any) -> str:
    """Return a name for `value`; empty if its text would be long or would vary between runs."""
    is_plain = isinstance(value, (str, float, bool)) or "dtype" in type(value).__name__.lower()
    return str(value) if is_plain else getattr(value, "__name__", "").replace("<lambda>", "")


def get_axis_coordinate(value: Any, label: str) -> Any:
    dims = value if isinstance(value, (tuple, list)) else [value]
    if not all(isinstance(n, Integral) and not isinstance(n, bool) for n in dims):
        return label
    return [*map(int, dims)] if dims is value else int(value)


def derive_seed(test_name: str) -> int:
    """Derive a seed. The module's name is left out, as it depends on how tests are launched."""
    text = f"{test_name} {os.environ.get('OPTEST_SEED') or 0}"
    return zlib.crc32(text.encode(errors="replace")) >> 1 or 1


def _make_unittest_command(test: unittest.TestCase) -> str:
    name, root = _find_import_path(type(test).__module__)
    return _make_rerun_command(
        "unittest", f"{name}.{type(test).__qualname__}.{test._testMethodName}", root
    )


def _make_rerun_command(runner: str, target: str, root: str = LAUNCH_DIRECTORY) -> str:
    settings = {key: os.environ.get(key) for key in ("OPTEST_SEED", "OPTEST_PLACES")}
    if root != LAUNCH_DIRECTORY:
        settings["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    parts = [f"{key}={shlex.quote(value)}" for key, value in settings.items() if value]
    return " ".join([*parts, f"python -m {runner}", shlex.quote(target)])


def _find_import_path(name: str) -> tuple[str, str]:
    """Return an importable name for module `name`, and the directory that it is relative to."""
    module = sys.modules.get(name)
    path = getattr(module, "__file__", None)
    if not path:
        return name, LAUNCH_DIRECTORY
    if name == "__main__":
        spec = getattr(module, "__spec__", None)  # set by `python -m`
        name = spec.name if spec else os.path.splitext(os.path.basename(path))[0]
    root = os.path.normpath(os.path.join(LAUNCH_DIRECTORY, path))
    for _ in range(name.count(".") + 1 + path.endswith("__init__.py")):
        root = os.path.dirname(root)
    return name, root
