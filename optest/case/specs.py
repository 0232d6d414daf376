"""Tensors declared by shape alone. They hold no data: a check draws it from the test's seed."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from optest.arrays.dtypes import Array, DType, as_dtype, cast_array, is_inexact, is_numeric
from optest.case.tensor import Lod, Sparsity
from optest.errors import DeclarationError, make_unknown_name_error

MAX_ELEMENTS = 1 << 30
DEFAULT_LOW, DEFAULT_HIGH = 0.001, 1.0
INTEGER_RANGE = (1, 10)  # the float default would hold no integer but 1
COMMON_DTYPES = (
    *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
    *("complex128", "complex64", "int64", "int32", "int16", "int8", "uint8", "bool"),
)
Init = Callable[[Array], Any]


class Dense:
    """Uniform values in [low, high). `init(array)` may edit them in place or return others."""

    def __init__(
        self,
        shape: Any,
        dtype: Any = "float32",
        low: float = DEFAULT_LOW,
        high: float = DEFAULT_HIGH,
        init: Init | None = None,
    ) -> None:
        self.shape, self.dtype = _parse_shape(shape), parse_dtype(dtype)
        if self.dtype.kind in "iu" and (low, high) == (DEFAULT_LOW, DEFAULT_HIGH):
            low, high = INTEGER_RANGE
        if not -math.inf < low <= high < math.inf:
            raise DeclarationError(f"a spec needs finite low <= high, not {low} and {high}")
        if init is not None and not callable(init):
            raise DeclarationError(f"init must be callable, not {type(init).__name__}")
        self.low, self.high, self.init = low, high, init

    def draw(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        values = cast_array(np.asarray(self._draw_uniform(rng, shape)), self.dtype)
        returned = self.init(values) if self.init else None
        if returned is None:
            return values
        if np.shape(returned) != shape:
            raise DeclarationError(f"init returned shape {np.shape(returned)}, not {shape}")
        return cast_array(np.asarray(returned), self.dtype)

    def _draw_uniform(self, rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
        if self.dtype.kind == "b":
            return rng.random(shape) < 0.5
        if not is_inexact(self.dtype):
            low = math.ceil(self.low)
            return rng.integers(low, max(math.ceil(self.high), low + 1), shape, self.dtype)
        real = rng.uniform(self.low, self.high, shape)
        if self.dtype.kind == "c":
            return real + 1j * rng.uniform(self.low, self.high, shape)
        return real


class Sequence(Dense):
    """Rows split into sequences. `lod` is their number, their lengths, or a spec to share with."""

    def __init__(self, shape: Any, dtype: Any = "float32", lod: Any = None, **values: Any) -> None:
        super().__init__(shape, dtype, **values)
        if not self.shape or not self.shape[0]:
            raise DeclarationError("a Sequence needs at least one row")
        row_count = self.shape[0]
        self.owner: Sequence = lod.owner if isinstance(lod, Sequence) else self
        if self.owner.shape[0] != row_count:
            raise DeclarationError(
                f"{row_count} rows cannot share the LoD of {self.owner.shape[0]}"
            )
        if isinstance(lod, int) and not 1 <= lod <= row_count:
            raise DeclarationError(f"{row_count} rows cannot be split into {lod} sequences")
        self.lod = lod

    def draw_lod(self, rng: np.random.Generator) -> Lod:
        row_count, lod = self.shape[0], self.owner.lod
        if lod is not None and not isinstance(lod, int):
            return validate_lod(lod, row_count, "a Sequence")
        count = lod or min(row_count, 2 + int(rng.integers(1 + row_count // 4)))
        offsets = np.sort(rng.choice(row_count - 1, count - 1, replace=False)) + 1
        return (tuple(np.diff([0, *offsets, row_count]).tolist()),)


class Sparse(Dense):
    """`nnz` stored values at random positions. As an output, `nnz` may be left out."""

    def __init__(
        self,
        shape: Any,
        dtype: Any = "float32",
        nnz: int | None = None,
        format: str = "coo",
        **values: Any,
    ) -> None:
        super().__init__(shape, dtype, **values)
        size = math.prod(self.shape)
        if format not in ("coo", "csr", "csc"):
            raise make_unknown_name_error("sparse format", format, ("coo", "csr", "csc"))
        if not self.shape or (format != "coo" and len(self.shape) != 2):
            raise DeclarationError(f"a {format} tensor cannot have shape {self.shape}")
        self.format, self.nnz = format, -(-size // 10) if nnz is None else nnz
        if not isinstance(self.nnz, (int, np.integer)) or not 0 <= self.nnz <= size:
            raise DeclarationError(f"nnz must be an integer from 0 to {size}, not {nnz!r}")

    def draw_sparsity(self, rng: np.random.Generator) -> Sparsity:
        positions = np.sort(rng.choice(math.prod(self.shape), self.nnz, replace=False))
        indices = np.unravel_index(positions, self.shape, "F" if self.format == "csc" else "C")
        return Sparsity(self.format, self.shape, np.array(indices, np.int64))


class Buffer(Dense):
    """An output that the operator writes into: it must "assign" over, or "add" onto, a prefill."""

    def __init__(
        self, shape: Any, dtype: Any = "float32", mode: str = "assign", **values: Any
    ) -> None:
        super().__init__(shape, dtype, **values)
        if mode not in ("assign", "add"):
            raise make_unknown_name_error("Buffer mode", mode, ("assign", "add"))
        self.mode = mode


class Index(Dense):
    """Indices into an axis of length `size`. `negative` says that the operator accepts those."""

    def __init__(
        self, size: int, shape: Any = None, negative: bool = False, dtype: Any = "int64"
    ) -> None:
        if not isinstance(size, (int, np.integer)) or size < 1:
            raise DeclarationError(f"Index needs a positive size, not {size!r}")
        super().__init__(size if shape is None else shape, dtype, 0, size)
        if self.dtype.kind not in "iu":
            raise DeclarationError(f"Index needs an integer dtype, not {self.dtype}")
        self.range = (-size if negative else 0, size)


def validate_lod(lod: Any, row_count: int, owner: str) -> Lod:
    try:
        levels = tuple(tuple(map(operator.index, level)) for level in lod)
    except TypeError:
        raise DeclarationError(f"the LoD of {owner} must be like [[2, 3]], not {lod!r}") from None
    for level, total in zip(levels, [*map(len, levels[1:]), row_count], strict=False):
        if sum(level) != total or min(level, default=0) < 0:
            raise DeclarationError(
                f"the LoD of {owner} has lengths that add up to {sum(level)}, not {total}"
            )
    return levels


def _parse_shape(shape: Any) -> tuple[int, ...]:
    try:
        dims = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise DeclarationError(f"a shape is a tuple of integers, not {shape!r}") from None
    if min(dims, default=0) < 0:
        raise DeclarationError(f"shape {dims} has a negative length")
    if math.prod(max(dim, 1) for dim in dims) > MAX_ELEMENTS:
        raise DeclarationError(f"shape {dims} is past the limit of {MAX_ELEMENTS} elements")
    return dims


def parse_dtype(name: Any) -> DType:
    """Return the NumPy dtype for a numeric dtype of any framework, or for its name."""
    try:
        dtype = as_dtype(_strip_framework_prefix(name))
    except TypeError:
        raise make_unknown_name_error("dtype", name, COMMON_DTYPES) from None
    if not is_numeric(dtype):
        raise DeclarationError(f"dtype {dtype} is not numeric")
    return dtype


def _strip_framework_prefix(dtype: Any) -> Any:
    """Convert a framework's dtype, which prints like `torch.float16`, to its name."""
    is_framework_dtype = not isinstance(dtype, (str, type, np.dtype)) and "." in str(dtype)
    return str(dtype).rpartition(".")[2] if is_framework_dtype else dtype
