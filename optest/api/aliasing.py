"""Aliases `op_test` and `tests.op_test` to `optest.op_test`, so that files run unedited."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGES = ("tests", "legacy_test")  # from which vendors' files and Paddle's own import it
NAMES = ("op_test", *(f"{package}.op_test" for package in PACKAGES))


class _HarnessFinder:
    """Precedes every other finder. Paddle is imported only when a file imports the harness."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader) if name in NAMES else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module("optest.op_test")


class _EmptyPackageFinder:
    """Follows every other finder, for a checkout whose harness's package is not on the path."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, None, is_package=True) if name in PACKAGES else None


def alias_op_test() -> None:
    sys.meta_path[:] = [_HarnessFinder(), *sys.meta_path, _EmptyPackageFinder()]


def is_aliased() -> bool:
    return any(isinstance(finder, _HarnessFinder) for finder in sys.meta_path)
