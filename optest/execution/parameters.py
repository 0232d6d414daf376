"""Perturbs a module's parameters, at whose initial values a wrong formula can be right."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from optest.arrays.dtypes import cast_array, upcast
from optest.case.case import Callee
from optest.errors import CheckFailure
from optest.execution.context import Context
from optest.execution.failures.output import PerturbedParameterFailure

# Beside a gain of 1, this is large enough to tell formulas apart, and small enough to keep signs.
MAX_PERTURBATION = 0.25


def perturb_constant_parameters(context: Context, reference: Callee | None) -> Context | None:
    """Derive a context in which each constant parameter that `reference` sees has random values.

    A gain of 1 and a bias of 0 hide where they are applied, and whether they are at all.
    """
    case = context.case
    if not reference or not (names := reference.sees - case.frozen):
        return None
    rng = np.random.default_rng(case.seed)
    perturbed = {
        t.name: cast_array(
            np.asarray(upcast(t.data) + rng.uniform(0, MAX_PERTURBATION, t.shape)),
            t.dtype,
        )
        for t in case.inputs
        if t.name in names and t.size and (t.data == t.data.flat[0]).all()
    }
    return (
        context.derive(case.replace(inputs=tuple(case.replace_input_values(perturbed))))
        if perturbed
        else None
    )


@contextmanager
def label_perturbed_failures() -> Iterator[None]:
    """Nest a failure in a `PerturbedParameterFailure`."""
    try:
        yield
    except CheckFailure as error:
        raise type(error)(PerturbedParameterFailure(error.failure)) from None
