"""Adds to each failure what is needed to reproduce it."""

import os
import unittest

import pytest

from optest.api.origin import get_test_case_origin


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # A section of `longrepr` reaches both the terminal and the JUnit file.
    if report.failed and hasattr(report.longrepr, "addsection"):
        test = getattr(item, "instance", None)
        seeds = f"OPTEST_SEED={os.environ.get('OPTEST_SEED') or 0}"
        if isinstance(test, unittest.TestCase):
            seeds += f" seed={get_test_case_origin(test).seed}"
        report.longrepr.addsection("seed", seeds)
        if hasattr(test, "printed") and (output := test.printed.getvalue()):
            report.longrepr.addsection("redirected stdout", output)
    return report
