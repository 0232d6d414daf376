"""A parsed line: one call, with tensor metadata in place of tensors and no framework objects."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs


@attrs.frozen
class TensorMetadata:
    """The shape, dtype and layout of a tensor."""

    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None  # in elements; None if it is contiguous
    offset: int = 0
    grad: bool = True  # whether it requires a gradient, if its dtype allows one

    @property
    def element_count(self) -> int:
        """The number of elements in its storage, including the gaps of a strided layout."""
        span = sum((n - 1) * step for n, step in zip(self.shape, self.strides or (), strict=False))
        return max(math.prod(self.shape), span) + self.offset


@attrs.frozen
class NamedConstant:
    """A framework's dtype, place or layout."""

    kind: str  # "Dtype", "Place" or "Layout"
    name: str = ""


@attrs.frozen
class Line:
    """Each argument is a plain value, a `TensorMetadata` or a `NamedConstant`."""

    api: str
    args: tuple[Any, ...]
    keywords: Mapping[str, Any]

    @property
    def package(self) -> str:
        return self.api.partition(".")[0]

    @property
    def tensors(self) -> list[TensorMetadata]:
        tensors: list[TensorMetadata] = []
        self.map_arguments(
            lambda leaf: tensors.append(leaf) if isinstance(leaf, TensorMetadata) else None
        )
        return tensors

    @property
    def element_count(self) -> int:
        return sum(tensor.element_count for tensor in self.tensors)

    def map_arguments(self, transform: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments with `transform` applied to each tensor and constant, in order."""

        def map_value(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(map_value, value))
            return transform(value) if isinstance(value, (TensorMetadata, NamedConstant)) else value

        return [*map(map_value, self.args)], {k: map_value(v) for k, v in self.keywords.items()}
