"""Tells checks which test is running, and adds their records to its properties in JUnit XML.

pytest loads this in every project of an environment, so it keeps its imports minimal.
"""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from optest.reporting import hooks
from optest.reporting.text import escape_unprintable

if TYPE_CHECKING:
    from optest.execution.records import Record


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("optest").addoption(
        "--optest-harness",
        action="store_true",
        help="run files that import op_test or tests.op_test with optest.op_test in its place",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.optest_harness:  # a conftest may import it too
        from optest.api.aliasing import alias_op_test

        alias_op_test()


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """Ignore the replaced harness, whose file name matches the pattern for tests."""
    return (config.getoption("optest_harness") and collection_path.name == "op_test.py") or None


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):  # a test file may start JAX before optest loads its back end
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, None]:
    def add_properties(record: Record) -> None:
        # Plain strings only: xdist aborts on a NumPy scalar.
        item.user_properties += [
            (f"optest.{record.check}.{name}", escape_unprintable(str(value)))
            for name, value in _iterate_properties(
                record, bool(item.config.getoption("xmlpath", None))
            )
        ]

    outer_item, hooks.pytest_item = hooks.pytest_item, item
    hooks.record_hooks.append(add_properties)
    yield
    hooks.record_hooks.remove(add_properties)
    hooks.pytest_item = outer_item


@pytest.hookimpl(hookwrapper=True)
def pytest_report_to_serializable() -> Generator[None, Any, None]:
    """Escape lone surrogates, as from an undecodable file name, which would abort xdist."""
    outcome = yield
    outcome.force_result(_escape_surrogates(outcome.get_result()))


def _escape_surrogates(value: Any) -> Any:
    if type(value) is str:
        return value.encode(errors="backslashreplace").decode()
    if type(value) is dict:
        return {_escape_surrogates(key): _escape_surrogates(each) for key, each in value.items()}
    return type(value)(map(_escape_surrogates, value)) if type(value) in (list, tuple) else value


def _iterate_properties(record: Record, has_junit_xml: bool) -> Iterator[tuple[str, object]]:
    yield "operator", record.operator
    yield "status", record.status
    yield "routes", " ".join("/".join(route) for route in record.routes)
    for text in record.not_checked:
        yield "not_checked", text
    yield from record.details.items()
    if has_junit_xml and record.differences:  # measuring them takes longer than most checks
        yield "max_ulp", max(difference.ulp for difference in record.differences)
    for measurement in record.measurements:
        yield f"{measurement.place}/{measurement.mode}.seconds", measurement.median
    for comparison in record.comparisons:
        yield f"{comparison.place}/{comparison.mode}.ratio", comparison.ratio
        yield f"{comparison.place}/{comparison.mode}.verdict", comparison.verdict
