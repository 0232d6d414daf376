"""Finds the integer inputs that an operator wants on the CPU while the rest are on a device."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

import attrs

from optest.case.case import Case
from optest.errors import Refusal, Unavailable
from optest.execution.context import Context
from optest.execution.records import Record
from optest.execution.run import Run


def find_host_inputs(context: Context) -> Context:
    """Derive a context in which lengths, shapes and the like stay on the CPU, if they must."""
    case = context.case
    devices = [
        place for place in context.get_places() if context.backend.get_base_place(place) != "cpu"
    ]
    integers = [tensor.name for tensor in case.operands if not tensor.is_inexact]
    if not devices or not integers or case.op_type or any(t.stays_on_host for t in case.inputs):
        return context
    scratch = Record(context.record.test, context.record.check)
    with context.configure(), suppress(Unavailable):
        for names in ([], *([name] for name in integers), integers):
            candidate = _keep_on_host(case, names)
            with suppress(Refusal):
                Run(
                    scratch,
                    context.backend.kernel(candidate, devices[0], context.get_modes(devices[0])[0]),
                )
                return Context(candidate, context.record, is_declared=True) if names else context
    return context


def _keep_on_host(case: Case, names: Collection[str]) -> Case:
    inputs = (attrs.evolve(t, stays_on_host=True) if t.name in names else t for t in case.inputs)
    return case.replace(inputs=tuple(inputs))
