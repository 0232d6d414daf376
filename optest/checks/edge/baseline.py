"""Runs the unedited inputs, to find the routes and the gradients that edge cases check."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from optest.arrays.blocks import get_max_abs
from optest.arrays.dtypes import Precision, is_inexact
from optest.case.case import Case
from optest.case.route import Route
from optest.checks.transforms.forward_mode import ForwardMode, find_transform_obstacle
from optest.errors import CheckFailure, Unavailable
from optest.execution.context import Context
from optest.execution.failures.edge import EdgeReason
from optest.execution.oracles import get_reference_oracle
from optest.execution.records import Record
from optest.execution.run import Run
from optest.execution.selection import find_differentiable_tensors
from optest.generators.variant import Inputs, replace_inputs
from optest.isolation.crash import Crashed
from optest.isolation.job import run_step

type Routes = Sequence[Route]


class Baseline(NamedTuple):
    routes: Routes  # the CPU's first
    wrt: Sequence[str]  # the inputs that have a gradient
    outputs: Sequence[str]  # the outputs that have one
    scale: float  # of the outputs
    shapes: Sequence[tuple[int, ...]]  # of the outputs
    has_forward_mode: bool
    compute_precision: Precision | None


def measure_baseline(context: Context, wrt: Sequence[str]) -> Baseline:
    case = context.case
    run = context.on_each_route(context.run)[0]
    get_reference_oracle(run)  # so that a broken reference is an error, not a refusal
    names = [
        name
        for name in context.list_checked_outputs(run)
        if name in run.results and name not in case.intermediate
    ]
    outputs = [name for name in names if is_inexact(run.results[name].values.dtype)]
    scale = max(
        (get_max_abs(run.results[n].values) for n in outputs if n not in case.held), default=0.0
    )
    with suppress(Crashed):  # the first variant will report it
        wrt, outputs = run_step(
            "gradients", partial(find_differentiable_tensors, context, run, wrt), is_stored=False
        )
    routes = [Route(*route) for route in context.record.routes]
    routes.sort(key=lambda route: route.place != "cpu")
    shapes = [run.results[name].values.shape for name in names]
    has_forward_mode = _has_forward_mode(context, run, wrt, outputs)
    return Baseline(routes, wrt, outputs, scale, shapes, has_forward_mode, run.compute_precision)


def _has_forward_mode(
    context: Context, run: Run, wrt: Sequence[str], outputs: Sequence[str]
) -> bool:
    wrt = [name for name in wrt if name not in context.case.state]
    if not wrt or find_transform_obstacle(context):
        return False
    try:
        run_step(
            "forward mode", partial(ForwardMode, context, run, wrt, outputs, {}), is_stored=False
        )
    except Unavailable as error:
        context.record_skip(EdgeReason.NO_FORWARD_MODE, error=error)
        return False
    except (CheckFailure, Crashed):  # the first variant will report it
        pass
    return True


def restrict_routes(case: Case, routes: Routes) -> Case:
    return case.replace(
        places=tuple(dict.fromkeys(route.place for route in routes)),
        modes=None,
        default_modes=tuple(dict.fromkeys(route.mode for route in routes)),
    )


def make_variant_context(context: Context, routes: Routes, inputs: Inputs) -> Context:
    """Return a context for `inputs` on `routes`, with a record of its own."""
    case = restrict_routes(replace_inputs(context.case, inputs), routes)
    return Context(case, Record(context.record.test, context.record.check))


def is_compiled_route(context: Context, route: Route) -> bool:
    return route.mode == "compiled" or context.backend.is_compiled(context.case)
