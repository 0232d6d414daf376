"""Finds the parts of a declaration that no check covers, so that each check records a skip."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterator
from enum import auto

import numpy as np

from optest.case import tree
from optest.case.case import Case
from optest.outcomes import Reason, Skip


class Caveat(Reason):
    SHARED_MEMORY = auto()
    PYTHON_NUMBERS = auto()


def find_caveats(case: Case) -> Iterator[Skip]:
    if not case.state:
        return
    updated = [t for t in case.inputs if t.name in case.state and t.name not in case.held]
    for first, second in itertools.product(updated, case.inputs):
        if first is not second and np.may_share_memory(first.data, second.data):
            if np.shares_memory(first.data, second.data) and first.data is not second.data:
                yield Skip(Caveat.SHARED_MEMORY, first=first.name, second=second.name)
    slots = {tensor.slot for tensor in updated}
    for name, node in (*case.call.positional, *case.call.keywords):
        if name in slots and any(isinstance(c, numbers.Number) for c in tree.get_constants(node)):
            yield Skip(Caveat.PYTHON_NUMBERS, name=name)
