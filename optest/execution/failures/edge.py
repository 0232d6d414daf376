"""The failures and skips of `check_edge_cases`, and of the reduction of a large declaration."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import attrs

from optest.arrays.dtypes import DType
from optest.case.tensor import Lod, View
from optest.outcomes import Failure, Reason

MAX_PRINTED = 400  # elements whose values a failure keeps


class EdgeReason(Reason):
    NO_ORACLE = auto()
    KINDS_NOT_APPLICABLE = auto()
    NO_GRADIENT = auto()
    NO_FORWARD_MODE = auto()
    DECLARED_GRADIENT_FAILS = auto()
    DECLARED_FORWARD_MODE_FAILS = auto()
    REDUCED_INPUTS = auto()
    ELEMENT_BUDGET = auto()
    SIZE_BUDGET = auto()
    RECOMPILATION_BUDGET = auto()


class SizeLimit(Enum):
    """Why an axis is not given a length."""

    INPUT_ELEMENTS = auto()
    OUTPUT_ELEMENTS = auto()
    PAIRWISE_WORK = auto()
    PYTHON_LINES = auto()
    MEMORY = auto()
    TIMEOUT = auto()


class Stage(Enum):
    """The part of an edge case's check that failed."""

    OUTPUT = auto()
    GRADIENT = auto()
    FORWARD_MODE = auto()
    ALLOCATION = auto()
    CRASH = auto()
    STALL = auto()  # a crash that is not conclusive


@attrs.frozen
class TensorLiteral:
    """An input. `content` is its bytes in C order, or None if the declaration is too large."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    content: bytes | None = attrs.field(repr=False)
    lod: Lod = ()
    view: View | None = None


@attrs.frozen
class ConstantLiteral:
    """An argument with no tensor. The value may not be picklable, so only its `repr` is kept."""

    source: str


@attrs.frozen
class ObjectLiteral:
    """A named tuple, a dataclass or another object that contains tensors."""

    type_name: str
    fields: Mapping[str, Any]


@attrs.frozen
class Declaration:
    """A call. Each argument is a literal, or a list, tuple or dict of arguments."""

    backend: str
    tensors: tuple[TensorLiteral, ...]
    positional: Mapping[str, Any]
    keywords: Mapping[str, Any]
    attributes: Mapping[str, ConstantLiteral]
    is_by_name: bool


@attrs.frozen
class KindFailure(Failure):
    """The first failing variant of a kind. `failure` is that of the shrunk `declaration`."""

    kind: str
    label: str
    stage: Stage
    failure: Failure
    declaration: Declaration
    other_labels: tuple[str, ...]  # of the kind's other failing variants


@attrs.frozen
class EdgeCaseFailure(Failure):
    failures: tuple[KindFailure, ...]

    @property
    def kinds(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(failure.kind for failure in self.failures))


@attrs.frozen
class SingleGradOutputFailure(Failure):
    """`failure` occurred when only the output `name` was given a gradient."""

    name: str
    failure: Failure


@attrs.frozen
class MissingResults(Failure):
    """On a derived input, the reference has results that the operator lacks."""

    error: str  # of the `DeclarationError` that this would be on the declared input
