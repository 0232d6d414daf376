"""The state that checks share with a test runner. It has no imports, so it loads at no cost."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from optest.execution.records import Record

record_hooks: list[Callable[[Record], None]] = []  # called with each record as its check ends
pytest_item: Any = None  # the test that pytest is running
