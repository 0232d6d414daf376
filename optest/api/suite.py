"""`OpTest` and `BenchmarkSuite`: the checks and timers on a unittest class."""

from __future__ import annotations

import random
import unittest
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from optest import backends
from optest.api import junit
from optest.api.matrix import get_axis_values
from optest.api.methods import Checks, Timers
from optest.api.origin import Origin, get_test_case_origin
from optest.case.case import Case
from optest.declaration.attributes import read_attributes, reject_misspelled_attributes
from optest.declaration.parse import Declaration, parse_declaration

DEFAULT_BACKEND = "paddle"

__unittest = True  # keeps these frames out of tracebacks


class OpTest(Checks, unittest.TestCase):
    """Declare an operator in attributes, then call the `check_*` methods."""

    def run(self, result: Any = None) -> Any:
        junit.patch_xmlrunner()
        with self._prepare_test():
            return super().run(result)

    def debug(self) -> None:
        with self._prepare_test():
            super().debug()

    @contextmanager
    def _prepare_test(self) -> Iterator[None]:
        vars(self).update(get_axis_values(getattr(self, self._testMethodName, None)))
        with self._seed_generators():
            yield

    def _seed_generators(self) -> AbstractContextManager[Any]:
        return _seed_global_generators(self._origin().seed)

    def _origin(self) -> Origin:
        return get_test_case_origin(self)

    def _declared_case(self, origin: Origin) -> Case:
        reject_misspelled_attributes(self, BenchmarkSuite)
        return parse_declaration(
            Declaration(read_attributes(self), origin.seed, DEFAULT_BACKEND, origin.name)
        )


class BenchmarkSuite(OpTest, Timers):
    """`OpTest`, with timers."""


@contextmanager
def _seed_global_generators(seed: int) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        for backend in backends.list_imported_backends():
            stack.enter_context(backend.seeded(seed))
        yield
