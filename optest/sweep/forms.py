"""The generic forms of input that are tried on a call, until it accepts one."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from optest.arrays.dtypes import Array, as_dtype, is_inexact, upcast
from optest.case.call_lines import TensorMetadata
from optest.case.specs import Dense, Sparse
from optest.case.tensor import is_square

LABEL = re.compile(r"(label|target)s?")  # a loss accepts any floats here, but expects probabilities
DEFAULT_INDEX_BOUND = 4  # bounds the integers of a call that has no other tensor to index


def sort_last_axis(values: Array) -> Array:
    return np.sort(upcast(values), -1) if values.ndim else values


def make_positive_definite(values: Array) -> Array:
    if not is_square(values.shape):
        return values
    values_upcast = upcast(values)
    return np.asarray(
        values_upcast @ values_upcast.conj().swapaxes(-1, -2) / values_upcast.shape[-1]
        + np.eye(values_upcast.shape[-1])
    )


def normalize_last_axis(values: Array) -> Array:
    return (
        np.asarray(upcast(values) / upcast(values).sum(-1, keepdims=True))
        if values.ndim
        else values
    )


class FloatDistribution(NamedTuple):
    name: str
    low: float
    high: float
    init: Callable[[Array], Array] | None = None


FLOATS = (
    FloatDistribution("signed", -2, 2),
    FloatDistribution("positive", 0.1, 2),
    FloatDistribution("in (0, 1)", 0.05, 0.95),
    FloatDistribution("above 1", 1.1, 3),
    FloatDistribution("positive definite", -1, 1, make_positive_definite),
    FloatDistribution("sorted", 0.05, 0.95, sort_last_axis),
    PROBABILITIES := FloatDistribution("probabilities", 0.1, 1, normalize_last_axis),
)
INTEGERS = ("indices", "positive", "ones", "zeros", "sorted", "a shape", "rising", "a permutation")
# A format, and the tensors that take it: all, the first or the last.
SPARSE = [
    (f, selection) for selection in (slice(None), slice(1), slice(-1, None)) for f in ("coo", "csr")
]


class Form(NamedTuple):
    floats: FloatDistribution
    integers: str
    sparse: tuple[str, slice] | None = None

    def __str__(self) -> str:
        sparse = f", {self.sparse[0]}" if self.sparse else ""
        return f"floats {self.floats.name}, integers {self.integers}{sparse}"


def iterate_forms(tensors: Sequence[TensorMetadata], is_sparse: bool) -> Iterator[Form]:
    """Yield the forms that differ for these tensors, most likely first."""
    kinds = {as_dtype(tensor.dtype).kind for tensor in tensors}
    has_floats = any(is_inexact(as_dtype(tensor.dtype)) for tensor in tensors)
    floats = FLOATS if has_floats else FLOATS[:1]
    integers = INTEGERS if kinds & set("iu") else INTEGERS[:1]
    pairs = [(i, j) for i in range(len(floats)) for j in range(len(integers))]
    for i, j in sorted(pairs, key=sum):
        for sparse in (*SPARSE, None) if is_sparse else (None,):
            yield Form(floats[i], integers[j], sparse)


class InputGenerator:
    """Generates the tensors of one call, from the names of their parameters and `axis`."""

    def __init__(
        self, tensors: Sequence[TensorMetadata], names: Sequence[str], axis: int | None, seed: int
    ) -> None:
        self.tensors, self.names, self.seed = tensors, names, seed
        floats = [tensor for tensor in tensors if is_inexact(as_dtype(tensor.dtype))]
        # With no float, the first tensor holds the data, and any others may index it.
        self.data = floats or list(tensors[:1])
        first = self.data[0].shape if self.data else ()
        if axis is not None and -len(first) <= axis < len(first) and first[axis]:
            self.bound = first[axis]
        else:
            largest = max((tensor.shape for tensor in self.data), key=math.prod, default=())
            self.bound = min(filter(None, largest), default=DEFAULT_INDEX_BOUND)

    def generate_tensors(self, form: Form) -> list[Array | Sparse]:
        rng = np.random.default_rng(self.seed)
        return [self._generate_tensor(i, form, rng) for i in range(len(self.tensors))]

    def _generate_tensor(self, index: int, form: Form, rng: np.random.Generator) -> Array | Sparse:
        shape, dtype = self.tensors[index].shape, as_dtype(self.tensors[index].dtype)
        is_label = LABEL.fullmatch(self.names[index]) and len(self.tensors) > 1
        _, low, high, init = PROBABILITIES if is_label else form.floats
        if form.sparse and shape and index in range(len(self.tensors))[form.sparse[1]]:
            format = form.sparse[0] if len(shape) == 2 else "coo"
            values = {"low": low, "high": high} if is_inexact(dtype) else {}
            return Sparse(shape, dtype, -(-math.prod(shape) // 2), format, **values)
        if dtype.kind in "iu":
            numbers = self._generate_integers(index, form.integers, math.prod(shape), rng)
            return numbers.astype(dtype).reshape(shape)
        return Dense(shape, dtype, low, high, init if is_inexact(dtype) else None).draw(rng, shape)

    def _generate_integers(
        self, index: int, form: str, size: int, rng: np.random.Generator
    ) -> Array:
        is_data = self.tensors[index] is self.data[0]
        if is_data and form in ("indices", "positive", "a shape"):
            return rng.integers(1, 10 if form == "indices" else 3, size)
        if form in ("ones", "zeros"):
            return np.full(size, form == "ones", int)
        if form == "a shape":
            flat_shape = [math.prod(self.data[0].shape), *[1] * size]
            return np.array(
                self.data[0].shape if size == len(self.data[0].shape) else flat_shape[:size]
            )
        if form == "rising":  # as starts and ends must be
            return np.full(size, index - 1 if index else 0)
        if form == "a permutation":
            return rng.permutation(size)
        indices = _generate_indices(
            max(self.bound, 2) if form == "positive" else self.bound, size, rng
        )
        return np.sort(indices) if form == "sorted" else np.maximum(indices, form == "positive")


def _generate_indices(bound: int, size: int, rng: np.random.Generator) -> Array:
    """Draw distinct indices if there are enough, and avoid 0, which may be a divisor."""
    min_index = int(bound > 1 and size != bound)
    return min_index + rng.choice(bound - min_index, size, replace=size > bound - min_index)
