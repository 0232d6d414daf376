"""Writes the test that reproduces a finding."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from optest.arrays.dtypes import Array, get_dtype_name, is_inexact, upcast
from optest.case.call_lines import NamedConstant, TensorMetadata
from optest.case.case import Case
from optest.case.tensor import Tensor
from optest.execution.failures.edge import MAX_PRINTED
from optest.reporting.declaration import Source, format_array_literal
from optest.sweep.declaring import LineDeclaration

CONSTANTS = "from math import inf, nan"
VIEW_HELPER = """\
def make_view(values, strides, offset):
    memory = np.zeros(offset + 1 + int(np.dot(values.shape, strides)), values.dtype)
    steps = [stride * values.itemsize for stride in strides]
    view = np.ndarray(values.shape, values.dtype, memory, offset * values.itemsize, steps)
    view[...] = values
    return view


"""


def format_test(
    declaration: LineDeclaration, case: Case, check: str, options: Mapping[str, Any]
) -> str:
    """Return a pytest function, with its imports. Small tensors are literals."""
    line, backend = declaration.line, case.backend
    args, keywords = _build_argument_sources(declaration, case)
    attributes: dict[str, Any] = {"backend": backend, "modes": "eager"}
    attributes |= {"inplace": list(case.state)} if case.state else {}
    attributes["places"] = os.environ["OPTEST_PLACES"].split(",")
    call = ", ".join([line.api, "args", "kwargs", *(f"{k}={v!r}" for k, v in attributes.items())])
    body = [
        f"args = {_format_value(tuple(args))}",
        f"kwargs = {_format_value(keywords)}",
        f"op = optest.Op({call})",
        f"op.{check}({', '.join(f'{name}={value!r}' for name, value in options.items())})",
    ]
    text = "\n    ".join(body)
    modules = sorted({declaration.target.module, backend} - {"numpy"})
    imports = ["import numpy as np", "import optest", *(f"import {each}" for each in modules)]
    if re.search(r"(?<!\.)\b(inf|nan)\b(?!')", text):
        imports.append(CONSTANTS)
    name = re.sub(r"\W+", "_", line.api.partition(".")[2]).strip("_")
    helper = VIEW_HELPER if any(tensor.view for tensor in case.inputs) else ""
    test = f"def test_{name}_{check.removeprefix('check_')}():\n    {text}\n"
    return "\n".join(imports) + f"\n\n\n{helper}{test}"


def _format_value(value: Any) -> str:
    """Return source code that evaluates to `value`. Strings are preserved exactly."""
    if type(value) is dict:
        return f"{{{', '.join(f'{key!r}: {_format_value(item)}' for key, item in value.items())}}}"
    if type(value) in (list, tuple):  # which excludes `Source`
        items = ", ".join(map(_format_value, value))
        if type(value) is list:
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, complex):  # its repr has "infj" and "nanj", and loses signed zeros
        return f"complex({value.real!r}, {value.imag!r})"
    return _format_type(value) if isinstance(value, type) else repr(value)


def _format_type(value: type) -> str:
    if value.__module__ == "builtins":
        return value.__name__
    if value.__module__ == "numpy":
        return f"np.{value.__name__}"
    return f"optest.Dense((), {value.__name__!r}).dtype.type"  # such as bfloat16


def _build_argument_sources(
    declaration: LineDeclaration, case: Case
) -> tuple[list[Any], dict[str, Any]]:
    is_small = sum(tensor.data.size for tensor in case.inputs) <= MAX_PRINTED
    # A tensor that was passed twice is one input, under two names.
    first = {key: i for i, key in reversed(list(enumerate(declaration.job.tensors))) if key}
    indices = [first.get(key or "", i) for i, key in enumerate(declaration.job.tensors)]
    distinct = list(dict.fromkeys(indices))
    order = [distinct.index(each) for each in indices] or range(len(case.inputs))
    tensors, library = (case.inputs[i] for i in order), declaration.target.library

    def format_leaf(leaf: TensorMetadata | NamedConstant) -> Source:
        if isinstance(leaf, TensorMetadata):
            return Source(_format_tensor(next(tensors), is_small))
        return Source(library.format_constant(leaf) if library else repr(leaf.name))

    return declaration.line.map_arguments(format_leaf)


def _format_tensor(tensor: Tensor, is_small: bool) -> str:
    data, dtype = tensor.data, get_dtype_name(tensor.data.dtype)
    if sparsity := tensor.sparsity:
        spec = f"{sparsity.shape}, {dtype!r}, {data.size}, {sparsity.format!r}"
        return f"optest.Sparse({spec}{_format_range(data)})"
    is_literal = is_small and data.dtype.kind != "V"
    dense = f"optest.Dense({data.shape}, {dtype!r}{_format_range(data)})"
    if not (view := tensor.view):
        return format_array_literal(data) if is_literal else dense
    generated = f"{dense}.draw(np.random.default_rng(0), {data.shape})"
    values = format_array_literal(data) if is_literal else generated
    return f"make_view({values}, {list(view.strides)}, {view.offset})"


def _format_range(data: Array) -> str:
    finite = upcast(data).real[np.isfinite(upcast(data))].astype(float)
    if not finite.size or data.dtype.kind == "b":
        return ""
    return f", low={finite.min():.6g}, high={finite.max() + (not is_inexact(data.dtype)):.6g}"
