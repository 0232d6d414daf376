"""What the tests share."""

import contextlib
import ctypes
import importlib.util
import io
import operator
import os
import subprocess
import sys
import tempfile
import textwrap
import unittest
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

import optest
from optest.outcomes import Reason, Unverified

ROOT = Path(__file__).parent.parent
# Seconds. It only ends a test that has deadlocked, so it is far above any time under load.
WATCHDOG_TIMEOUT = 1800


def installed(name):
    return importlib.util.find_spec(name) is not None


def needs(*names):
    missing = [name for name in names if not installed(name)]
    return unittest.skipIf(missing, f"{', '.join(missing)} is not installed")


def framework(name):
    """The module, for a test file that is all about it."""
    if not installed(name):
        raise unittest.SkipTest(f"{name} is not installed")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return importlib.import_module(name)


class Declared(optest.BenchmarkSuite):
    __test__ = False


def declare(**attributes):
    """A suite with these attributes, whose checks can be called directly."""
    suite = Declared()
    vars(suite).update(attributes)
    return suite


def numpy_op(forward, backward=None, reference=None, **inputs):
    return declare(
        backend="numpy", python_api=forward, backward=backward, reference=reference, inputs=inputs
    )


def uniform(*shape, low=-2.0, high=2.0, dtype="float64", seed=0):
    values = np.random.default_rng(seed).uniform(low, high, shape)
    return np.asarray(values).astype(optest.Dense(1, dtype).dtype)


def tampered(backend, edit):
    """The identity, with `edit` applied to the NumPy copy of the gradient that passes back."""
    module = framework(backend)
    if backend == "jax":
        identity = module.custom_vjp(lambda x: x)

        def backward(_, dy):
            return (module.pure_callback(lambda g: edit(np.array(g)).astype(g.dtype), dy, dy),)

        identity.defvjp(lambda x: (x, None), backward)
        return identity

    class Identity(module.autograd.Function if backend == "torch" else module.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, dy):
            if backend == "paddle":
                return module.to_tensor(np.array(edit(dy.numpy()), order="C"), dy.dtype)
            wide = dy.detach().cpu() if dy.is_complex() else dy.detach().cpu().double()
            return module.from_numpy(np.array(edit(wide.numpy().copy()))).to(dy)

    return lambda x: Identity.apply(x)


def segfault():
    ctypes.string_at(0)


class SimulatedClock:
    """A clock that advances by `tick_seconds` on each read, and by `advance`."""

    def __init__(self, tick_seconds=0.0):
        self.now, self.tick_seconds = 0.0, tick_seconds

    def __call__(self):
        self.now += self.tick_seconds
        return self.now

    def advance(self, seconds):
        self.now += seconds

    def make_kernel(self, seconds):
        """Return an identity kernel that takes `seconds` on this clock."""
        return lambda x: self.advance(seconds) or x


def match_failure(kind, /, **fields):
    """Return a predicate for failures of type `kind`. A `__` in a name selects a nested field."""
    return lambda failure: (
        isinstance(failure, kind)
        and all(
            operator.attrgetter(name.replace("__", "."))(failure) == value
            for name, value in fields.items()
        )
    )


class Base(unittest.TestCase):
    def setUp(self):
        self.printed = io.StringIO()
        self.enter(contextlib.redirect_stdout(self.printed))

    def enter(self, context):
        value = context.__enter__()
        self.addCleanup(context.__exit__, None, None, None)
        return value

    def patch_timer_clock(self, clock):
        """Make the timers read `clock`, and return it."""
        for module in ("clocks", "subject", "timers"):
            self.enter(mock.patch(f"optest.timing.{module}.perf_counter", clock))
        return clock

    def scratch(self):
        return Path(self.enter(tempfile.TemporaryDirectory()))

    def assert_fails(self, expected, check, *args, **keywords):
        """Assert that `check` finds a fault, and return its first failure that matches `expected`.

        `expected` is a type of failure, or the result of `match_failure`.
        """
        with self.assertRaises(optest.CheckFailure) as caught:
            check(*args, **keywords)
        self.assertNotIsInstance(caught.exception, optest.CannotVerify)
        return self.find_failure(caught.exception, expected)

    def assert_unverified(self, expected, check, *args, **keywords):
        """Like `assert_fails`, for "cannot verify". `expected` may also be a `Reason`."""
        with self.assertRaises(optest.CannotVerify) as caught:
            check(*args, **keywords)
        if isinstance(expected, Reason):
            expected = match_failure(Unverified, reason=expected)
        return self.find_failure(caught.exception, expected)

    def find_failure(self, error, expected):
        is_match = match_failure(expected) if isinstance(expected, type) else expected
        failure = next(filter(is_match, error.failure.walk()), None)
        self.assertIsNotNone(failure, f"no matching failure in {error.failure!r}\n{error}")
        for each in error.failure.walk():
            self.assertNotEqual(str(each), repr(each), "the failure has no message")
        return failure

    def assert_skipped(self, reason, record, **values):
        """Assert that `record` has a skip for `reason` with these values, and return it."""
        for skip in record.skips:
            if skip.reason is reason and all(skip.values[k] == v for k, v in values.items()):
                return skip
        return self.fail(f"no skip for {reason} with {values} in {record.skips}")

    def assert_not_skipped(self, reason, record):
        self.assertEqual([skip for skip in record.skips if skip.reason is reason], [])

    def cannot_verify(self, pattern, check, *args, **keywords):
        with self.assertRaisesRegex(optest.CannotVerify, pattern):
            check(*args, **keywords)

    def refuses(self, pattern, check, *args, **keywords):
        with self.assertRaisesRegex(optest.DeclarationError, pattern):
            check(*args, **keywords)

    def passes(self, check, *args, **keywords):
        record = check(*args, **keywords)
        self.assertEqual(record.status, "pass")
        self.assertTrue(record.routes)
        return record

    def project(self, **files):
        """A scratch directory holding `name.py` for each keyword."""
        directory = self.scratch()
        for name, source in files.items():
            (directory / f"{name}.py").write_text(textwrap.dedent(source), "utf-8")
        return directory


def python(*args, cwd, timeout=WATCHDOG_TIMEOUT, **environment):
    try:
        return subprocess.run(
            [sys.executable, *map(str, args)],
            cwd=cwd,
            env=child_environment(**environment),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired as error:
        error.add_note((error.stderr or b"").decode(errors="replace"))  # how far it got
        raise


def child_environment(**changes):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("OPTEST_", "PYTEST_"))}
    for name in ("CI", "BUILD_NUMBER"):  # with these, pytest prints each failure a second time
        inherited.pop(name, None)
    return {**inherited, "PYTHONPATH": str(ROOT), **{k: str(v) for k, v in changes.items()}}
