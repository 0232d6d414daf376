"""Keeps xmlrunner's XML valid.

It escapes neither test names, skip reasons nor lone surrogates, and it copies docstrings into
comments, where a last "-" is a syntax error.
"""

from __future__ import annotations

import sys
from typing import Any

from optest.reporting.text import escape_invisible, escape_unprintable

OUTCOMES = ("successes", "failures", "errors", "skipped", "expectedFailures", "unexpectedSuccesses")


def patch_xmlrunner() -> None:
    """Sanitize every report of xmlrunner, if it is imported, at the time that it is written.

    The class is patched, not a result, so that this applies to tests that never reach a check.
    """
    result_class = getattr(sys.modules.get("xmlrunner.result"), "_XMLTestResult", None)
    if result_class is None or hasattr(result_class.generate_reports, "is_sanitized"):
        return
    generate_reports = result_class.generate_reports

    def generate_sanitized_reports(result: Any, *args: Any, **keywords: Any) -> Any:
        for outcome in OUTCOMES:
            for entry in getattr(result, outcome, ()):
                _sanitize_test_info(entry[0] if isinstance(entry, tuple) else entry)
        return generate_reports(result, *args, **keywords)

    vars(generate_sanitized_reports)["is_sanitized"] = True
    result_class.generate_reports = generate_sanitized_reports


def _sanitize_test_info(info: Any) -> None:
    for name, value in list(vars(info).items()):
        if isinstance(value, str):
            setattr(
                info,
                name,
                escape_invisible(value) + " " if name == "doc" else escape_unprintable(value),
            )


patch_xmlrunner()  # `python -m xmlrunner` is imported before the test modules
