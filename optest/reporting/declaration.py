"""Formats a failing call as a declaration that is ready to paste."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from optest import backends
from optest.arrays.dtypes import Array, get_dtype_name
from optest.execution.failures.edge import (
    ConstantLiteral,
    Declaration,
    ObjectLiteral,
    TensorLiteral,
)


class Source(NamedTuple):
    """An expression that replaces, in a container, the value that it would build."""

    text: str

    def __repr__(self) -> str:
        return self.text


def format_declaration(declaration: Declaration) -> str:
    tensors, backend = declaration.tensors, declaration.backend
    if any(tensor.content is None for tensor in tensors):
        shapes = ", ".join(f"{t.name} {t.dtype}{list(t.shape)}" for t in tensors)
        return f"# too large to print: {shapes}"
    if declaration.is_by_name:
        lines = _format_dict("self.inputs", declaration.positional, backend)
        if declaration.attributes:
            lines.append(f"self.attrs = {_to_source(dict(declaration.attributes), backend)!r}")
    else:
        arguments = declaration.positional.items()
        values = [f"    {_to_source(value, backend)!r},  # {name}" for name, value in arguments]
        lines = ["args = (", *values, ")"]
        if declaration.keywords:
            lines += _format_dict("kwargs", declaration.keywords, backend)
    return "\n".join([*lines, *(f"# {t.name} as {t.view}" for t in tensors if t.view)])


def _format_dict(target: str, arguments: Mapping[str, Any], backend: str) -> list[str]:
    items = [f"    {name!r}: {_to_source(value, backend)!r}," for name, value in arguments.items()]
    return [f"{target} = {{", *items, "}"]


def _to_source(value: Any, backend: str) -> Any:
    """Replace each literal in `value` by its `Source`."""
    match value:
        case TensorLiteral(content=bytes(content)):
            data = np.frombuffer(content, value.dtype).reshape(value.shape)
            text = format_array_literal(data, backend)
            return Source(f"({text}, {list(map(list, value.lod))})" if value.lod else text)
        case ConstantLiteral():
            return Source(value.source)
        case ObjectLiteral():
            fields = (f"{k}={_to_source(v, backend)!r}" for k, v in value.fields.items())
            return Source(f"{value.type_name}({', '.join(fields)})")
        case dict():
            return {_to_source(k, backend): _to_source(v, backend) for k, v in value.items()}
        case list() | tuple():
            return type(value)(_to_source(item, backend) for item in value)
    return value


def format_array_literal(data: Array, backend_name: str = "numpy") -> str:
    backend, dtype = backends.load(backend_name), get_dtype_name(data.dtype)
    if not data.size:
        return f"{backend.format_literal('[]', dtype)}.reshape({data.shape})"
    return backend.format_literal(_format_elements(data), dtype)


def _format_elements(data: Array) -> str:
    if data.ndim:
        return f"[{', '.join(_format_elements(data[i, ...]) for i in range(len(data)))}]"
    if data.dtype.kind == "c":
        real, imaginary = (_format_elements(np.asarray(part)) for part in (data.real, data.imag))
        return f"complex({real}, {imaginary})"
    text = str(data[()]) if data.dtype.kind != "V" else repr(float(data))
    return text.replace("nan", "np.nan").replace("inf", "np.inf")
