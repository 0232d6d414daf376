"""Calls a hook as soon as a program has imported a framework."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextmanager
def hook_imports(names: Iterable[str], callback: Callable[[str], None]) -> Iterator[None]:
    """Call `callback` for each package: now if it is imported, and else after its import."""
    finder = _Finder({name for name in names if name not in sys.modules}, callback)
    for name in names:
        if name not in finder.pending:
            callback(name)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Finder:
    def __init__(self, pending: set[str], callback: Callable[[str], None]) -> None:
        self.pending, self.callback = pending, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.pending:
            return None
        self.pending.remove(name)  # so that the other finders are asked
        spec = importlib.util.find_spec(name)
        self.pending.add(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_notify(module: ModuleType) -> None:
                execute(module)
                self.callback(name)

            vars(spec.loader)["exec_module"] = execute_and_notify
        return spec
