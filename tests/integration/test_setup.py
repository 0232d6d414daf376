"""The dependency bounds, the environment script, and the report of a failed test."""

import configparser
import os
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
from packaging.requirements import Requirement

from tests.support import ROOT, WATCHDOG_TIMEOUT, Base, python


def is_version_supported(package, version):
    """Return whether install_requires accepts `version` of `package`."""
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg", "utf-8")
    requirements = map(Requirement, config["options"]["install_requires"].strip().splitlines())
    return all(version in each.specifier for each in requirements if each.name == package)


class TestMinimumNumpyVersion(Base):
    def test_numpy_is_bounded_by_a_version_that_ci_runs(self):
        self.assertFalse(is_version_supported("numpy", "2.0.2"))
        self.assertTrue(is_version_supported("numpy", np.__version__))


class TestCreateEnvironment(Base):
    def test_missing_uv_and_python_give_one_line(self):
        directory = self.scratch()
        result = subprocess.run(
            [shutil.which("bash"), ROOT / "scripts" / "create_environment.sh", "venv", "3.13"],
            cwd=directory,
            env={**os.environ, "PATH": str(directory)},
            capture_output=True,
            text=True,
            timeout=WATCHDOG_TIMEOUT,
        )
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stdout + result.stderr, r"\Aerror: install uv.*\n\Z")


class TestFailureReport(Base):
    def test_message_seed_and_stdout_reach_terminal_and_junit_file(self):
        directory = self.project(
            conftest=(ROOT / "tests" / "conftest.py").read_text("utf-8"),
            test_failure="""
                from tests.support import Base

                class TestFailure(Base):
                    def test_failure(self):
                        print("printed".upper())
                        self.fail("first\\n" * 500 + "last".upper())
            """,
        )
        result = python("-m", "pytest", "--junitxml", "junit.xml", cwd=directory, OPTEST_SEED=7)
        failure_text = ElementTree.parse(directory / "junit.xml").findtext(".//failure")
        for text in (result.stdout, failure_text):
            self.assertRegex(text, r"(?s)LAST.*OPTEST_SEED=7 seed=\d+.*PRINTED")
