"""Runs the declared call alike in two processes, to show that a worker has the test's operator."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from optest.arrays.blocks import get_max_abs
from optest.arrays.dtypes import EPS32, Array, cast_array, get_precision, is_inexact
from optest.arrays.equality import get_max_difference, is_bitwise_equal
from optest.case.case import Case
from optest.case.route import Route
from optest.errors import CheckFailure, DeclarationError, Refusal, Unavailable
from optest.execution.context import Context
from optest.execution.records import Record
from optest.execution.run import Run

# By how many eps of its largest element a result may differ, as after another autotuning.
MAX_ULPS_LOW_PRECISION, MAX_ULPS = 2, 64
GRAD_OUTPUT_PATTERN = np.sin(np.arange(1, 1022, dtype=np.float32))  # its length is a prime
GRADIENT_SUFFIX, REPEAT_SUFFIX = "@GRAD", "@REPEAT"

type Key = tuple[Route, str]  # a route, and the name of a result or a gradient
type Values = Mapping[Key, Array | str]  # a string is the type of an exception


class Observation(NamedTuple):
    values: Values
    varying: set[Key]  # those that differ between runs in any bit
    unstable: set[Key]  # those that differ by more than rounding


class DeclaredCall(NamedTuple):
    """The forward in the first mode of each place, and the backward from `outputs` to `wrt`."""

    case: Case
    wrt: Sequence[str] = ()
    outputs: Sequence[str] = ()  # by default, all that have a gradient
    has_backward: bool = True  # else the inputs `wrt` only require a gradient
    has_repeats: bool = False  # the check compares two runs, so every mode is run twice

    def compute_values(self) -> Values:
        context = Context(self.case, Record("", ""))
        values: dict[Key, Array | str] = {}
        with context.configure():
            for route in self._list_routes(context):
                try:
                    for name, array in self._run(context, route):
                        values[route, name] = array
                except (Refusal, Unavailable, CheckFailure, DeclarationError) as error:
                    values[route, ""] = type(error.__cause__ or error).__name__
        return values

    def compute_checksums(self) -> dict[Key, object]:
        return _compute_checksums(self.compute_values())

    def observe(self, repeat_count: int) -> Observation:
        values, repeated = self.compute_values(), self.compute_values()
        checksums = _compute_checksums(values)
        repeats = [_compute_checksums(repeated)]
        repeats += [_compute_checksums(self.compute_values()) for _ in range(repeat_count - 1)]
        varying = {key for key in values if any(r.get(key) != checksums[key] for r in repeats)}
        unstable = {k for k, v in values.items() if not _is_close(repeated.get(k, ""), v)}
        for route, name in values:
            if (repeat_key := (route, name + REPEAT_SUFFIX)) in values:
                pair = {(route, name), repeat_key}
                varying |= pair if checksums[route, name] != checksums[repeat_key] else set()
                unstable |= set() if _is_close(values[repeat_key], values[route, name]) else pair
        return Observation(values, varying, unstable)

    def _list_routes(self, context: Context) -> Iterator[Route]:
        for place in context.get_places():
            first, *others = context.get_modes(place)
            others = [mode for mode in others if self.has_repeats and mode != "compiled"]
            yield from (Route(place, mode) for mode in (first, *others))

    def _run(self, context: Context, route: Route) -> Iterator[tuple[str, Array]]:
        kernel = context.build_kernel(*route)
        try:
            run = context.run(kernel, self.wrt)
        except Refusal:
            run = context.run(kernel)
        yield from ((n, y) for n, y in run.arrays.items() if n not in self.case.intermediate)
        if self.has_repeats:  # at once, as in the check: a variation may depend on the last call
            repeated = run.again().arrays.items()
            yield from (
                (n + REPEAT_SUFFIX, y) for n, y in repeated if n not in self.case.intermediate
            )
        if run.wrt and self.has_backward and (grad_outputs := self._make_grad_outputs(run)):
            gradients = run.backward(grad_outputs).items()
            yield from (
                (name + GRADIENT_SUFFIX, grad) for name, grad in gradients if grad is not None
            )

    def _make_grad_outputs(self, run: Run) -> dict[str, Array]:
        return {
            name: np.resize(cast_array(GRAD_OUTPUT_PATTERN, result.dtype), result.shape)
            for name, result in run.results.items()
            if result.differentiable and is_inexact(result.dtype)
            if name in self.outputs or not (self.outputs or name in self.case.intermediate)
        }


def _compute_checksums(values: Values) -> dict[Key, object]:
    return {
        key: value if isinstance(value, str) else (value.shape, _compute_checksum(value))
        for key, value in values.items()
    }


def _compute_checksum(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def is_reproduced(actual: Observation, expected: Observation) -> bool:
    """Compare a worker's values with this process's. Those that vary here must vary there too."""
    return (
        actual.values.keys() == expected.values.keys()
        and expected.varying <= actual.varying
        and all(
            key in expected.unstable or _is_close(actual.values[key], value)
            for key, value in expected.values.items()
        )
    )


def _is_close(actual: Array | str, expected: Array | str) -> bool:
    if isinstance(actual, str) or isinstance(expected, str):
        return isinstance(actual, str) and isinstance(expected, str) and actual == expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if is_bitwise_equal(actual, expected) or not is_inexact(actual.dtype):
        return is_bitwise_equal(actual, expected)
    eps = get_precision(actual.dtype).eps
    ulps = MAX_ULPS_LOW_PRECISION if eps > EPS32 else MAX_ULPS
    with np.errstate(all="ignore"):
        return get_max_difference(actual, expected) <= ulps * eps * get_max_abs(expected)
