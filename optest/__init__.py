"""Checks and timers for tensor operators, under unittest and pytest.

Each name is imported when it is first used. pytest loads optest's plug-in in every project of an
environment, and those that do not use it should not pay for NumPy.
"""

import zlib  # noqa: F401  (loading it after paddlepaddle-gpu 2.6 crashes the process)
from importlib import import_module
from typing import TYPE_CHECKING, Any

from optest.version import VERSION

if TYPE_CHECKING:
    from optest.api.functions import load_custom_op, numeric_gradient
    from optest.api.matrix import cases
    from optest.api.op import Op, check
    from optest.api.suite import BenchmarkSuite, OpTest
    from optest.case.specs import Buffer, Dense, Index, Sequence, Sparse
    from optest.errors import CannotVerify, CheckFailure, DeclarationError, Refusal
    from optest.execution.comparer import require_close
    from optest.execution.context import Context
    from optest.execution.run import Run
    from optest.sweep.recorder import record

__version__ = VERSION
__all__ = [
    "BenchmarkSuite",
    "Buffer",
    "CannotVerify",
    "CheckFailure",
    "Context",
    "DeclarationError",
    "Dense",
    "Index",
    "Op",
    "OpTest",
    "Refusal",
    "Run",
    "Sequence",
    "Sparse",
    "cases",
    "check",
    "load_custom_op",
    "numeric_gradient",
    "record",
    "require_close",
]
_MODULES = {
    "execution.comparer": ["require_close"],
    "execution.context": ["Context"],
    "execution.run": ["Run"],
    "errors": ["CannotVerify", "CheckFailure", "DeclarationError", "Refusal"],
    "api.functions": ["load_custom_op", "numeric_gradient"],
    "api.matrix": ["cases"],
    "api.suite": ["BenchmarkSuite", "OpTest"],
    "case.specs": ["Buffer", "Dense", "Index", "Sequence", "Sparse"],
    "api.op": ["Op", "check"],
    "sweep.recorder": ["record"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"optest.{module}"), name)
            return globals()[name]
    if name in ("backends", "errors"):  # what a back end of one's own builds on
        return import_module(f"optest.{name}")
    raise AttributeError(f"module 'optest' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
