"""Runs the check of a test that requests oneDNN, and records whether oneDNN really ran."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from unittest import SkipTest

from optest.case.case import Case
from optest.execution.context import Context

ONEDNN_ATTRIBUTES = ("use_mkldnn", "use_onednn")
OPERATOR_MODES = ("kernel", "static")  # the others call a function, which cannot select oneDNN


def is_onednn_requested(context: Context) -> bool:
    case = context.case
    is_enabled = any(case.attributes.get(name) for name in ONEDNN_ATTRIBUTES)
    return is_enabled and "cpu" in context.get_places() and context.backend.has_place("onednn")


def run_on_onednn[T](context: Context, check: Callable[[Context], T]) -> T:
    """Where oneDNN has no kernel, check the plain CPU kernel as Paddle does, and record a skip."""
    case, record = context.case, context.record

    def run_on_place(place: str, modes: tuple[str, ...] | None) -> T:
        placed_case: Case = case.replace(places=None, default_places=(place,), default_modes=modes)
        return check(context.derive(placed_case))

    record.places = ["onednn", "cpu"]
    try:
        result = run_on_place("onednn", OPERATOR_MODES)
    except SkipTest:  # the record has its cause
        return run_on_place("cpu", case.default_modes)
    if function_modes := tuple(
        mode for mode in case.default_modes or () if mode in ("eager", "pir")
    ):
        with suppress(SkipTest):
            run_on_place("cpu", function_modes)
    return result
