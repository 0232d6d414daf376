"""Reads and writes one call as a line. A line is parsed, and never evaluated."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from optest.case.call_lines import Line, NamedConstant, TensorMetadata
from optest.case.specs import Dense
from optest.errors import DeclarationError

MAX_LINE_LENGTH = 50_000  # characters, enough for a thousand tensors
MAX_INTEGER_BITS = 1024  # the range of float64; Python cannot print much larger integers
MAX_INDEX, MAX_DIMENSIONS = 2**63 - 1, 64  # NumPy's limits for an array
# `list[]` is not valid Python, so the word is dropped wherever it is not inside a string.
# The closing quote is optional, so that an unterminated string is scanned once.
LIST_OR_STRING = re.compile(
    r"""(("{3}|'{3}|"|')(?:(?!\2)[^\\]|\\.)*+\2?)|\blist(?=\[)""", re.DOTALL
)
SURROGATE = re.compile("[\ud800-\udfff]")
LITERALS = {"Ellipsis": ..., "inf": math.inf, "nan": math.nan}
LITERALS |= {"math.inf": math.inf, "math.nan": math.nan}
TYPES = {kind.__name__: kind for kind in (bool, int, float, complex)}
NAMED_KINDS = {"Dtype": "Dtype", "VarType": "Dtype", "Place": "Place", "Layout": "Layout"}


def parse_line(text: str) -> Line:
    """Parse `text`, or raise a `DeclarationError` with the cause."""
    if len(text) > MAX_LINE_LENGTH:
        raise DeclarationError(f"the line is longer than {MAX_LINE_LENGTH} characters")
    if "\ufffd" in text or "\0" in text or SURROGATE.search(text):
        raise DeclarationError("the line is not UTF-8")
    try:
        call = ast.parse(LIST_OR_STRING.sub(r"\1", text), mode="eval").body
        _validate_integers(call)
        if not isinstance(call, ast.Call) or "." not in (api := _get_dotted_name(call.func)):
            raise DeclarationError('a line is one call, such as paddle.abs(Tensor([3],"float32"))')
        return Line(api, *_parse_arguments(call))
    except SyntaxError as error:
        raise DeclarationError(f"it is not a call: {error.msg}") from None
    except (RecursionError, MemoryError):
        raise DeclarationError("it is nested too deeply") from None


def _validate_integers(root: ast.expr) -> None:
    for node in ast.walk(root):
        if isinstance(node, ast.Constant) and _is_oversized_integer(node.value):
            raise DeclarationError(f"an integer has more than {MAX_INTEGER_BITS} bits")


def _is_oversized_integer(value: Any) -> bool:
    return isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS


def _get_dotted_name(node: ast.expr) -> str:
    """Return a name such as `a.b.c`, or "" for any other expression."""
    if isinstance(node, ast.Attribute):
        return (start := _get_dotted_name(node.value)) and f"{start}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _parse_arguments(call: ast.Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    keywords = {each.arg or "": _parse_value(each.value) for each in call.keywords}
    if "" in keywords or len(keywords) < len(call.keywords):
        raise DeclarationError("each keyword must be named, and only once")
    return tuple(map(_parse_value, call.args)), keywords


def _parse_value(node: ast.expr) -> Any:
    if isinstance(node, ast.Constant) and not isinstance(node.value, bytes):
        return node.value
    if isinstance(node, (ast.List, ast.Tuple)):
        return (list if isinstance(node, ast.List) else tuple)(map(_parse_value, node.elts))
    if isinstance(node, (ast.UnaryOp, ast.BinOp)):
        with suppress(ValueError, OverflowError):  # which takes only signed and complex numbers
            return ast.literal_eval(node)
        if ast.unparse(node) in ("-inf", "-math.inf"):
            return -math.inf
    if isinstance(node, ast.Call) and (constructed := _parse_constructor(node)) is not None:
        return constructed
    if _get_dotted_name(node) in LITERALS:
        return LITERALS[_get_dotted_name(node)]
    raise DeclarationError(f"{ast.unparse(node)[:80]} is not a tensor, a constant or a list")


def _parse_constructor(call: ast.Call) -> Any:
    """Evaluate a call of one of the notation's constructors. Return None for any other call."""
    constructor = _get_dotted_name(call.func)
    if constructor in (*NAMED_KINDS, "type") and len(call.args) < 2 and not call.keywords:
        name = _get_dotted_name(call.args[0]) if call.args else ""
        return (
            _resolve_type(name)
            if constructor == "type"
            else NamedConstant(NAMED_KINDS[constructor], name)
        )
    if constructor not in BUILDERS:
        return None
    args, keywords = _parse_arguments(call)
    try:
        return BUILDERS[constructor](*args, **keywords)
    except (TypeError, ValueError, OverflowError):
        raise DeclarationError(f"{ast.unparse(call)[:80]} has wrong arguments") from None


def _resolve_type(name: str) -> Any:
    module, _, type_name = name.rpartition(".")
    return Dense((), type_name.rstrip("_")).dtype.type if module == "numpy" else TYPES.get(name)


def _build_tensor(
    shape: Any, dtype: str, *, strides: Any = None, offset: int = 0, grad: bool = True
) -> TensorMetadata:
    spec = Dense((), str(dtype))  # which names a dtype that is misspelt
    numbers = [*shape, *(strides or ()), offset]
    if any(type(n) is not int or n < 0 for n in numbers) or len(strides or shape) != len(shape):
        raise ValueError
    if len(shape) > MAX_DIMENSIONS:
        raise DeclarationError(
            f"a tensor has {len(shape)} dimensions; the limit is {MAX_DIMENSIONS}"
        )
    # `--max-elements` does not bound the other sizes of an empty tensor, or an unused stride.
    extent = math.prod(filter(None, shape)) if 0 in shape else 0
    if max(*numbers, extent) * spec.dtype.itemsize > MAX_INDEX:
        raise DeclarationError("a tensor's shape, strides or offset overflow 64 bits")
    layout = None if strides is None else tuple(strides)
    return TensorMetadata(tuple(shape), spec.dtype.name, layout, offset, bool(grad))


def _build_slice(*bounds: Any) -> slice:
    if any(bound is not None and type(bound) is not int for bound in bounds):
        raise ValueError
    return slice(*bounds)


BUILDERS: dict[str, Callable[..., Any]] = {
    "Tensor": _build_tensor,
    "tuple": lambda *items: items,
    "slice": _build_slice,
    "complex": complex,
}


class UnsupportedValue(Exception):
    """A value that the notation cannot represent."""


def format_value(
    value: Any, describe: Callable[[Any], TensorMetadata | NamedConstant | None]
) -> str:
    """Format `value` in the notation. `describe` handles the framework's objects."""
    if _is_oversized_integer(value):
        raise UnsupportedValue(f"{value.bit_length()}-bit integer")
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    if isinstance(value, (list, tuple)):
        items = "".join([f"{format_value(each, describe)}," for each in value])
        return f"list[{items}]" if isinstance(value, list) else f"tuple({items})"
    described = describe(value)
    if isinstance(described, TensorMetadata):
        return _format_tensor(described)
    return (
        f"{described.kind}({described.name})" if described else _format_other_value(value, describe)
    )


def _format_tensor(form: TensorMetadata) -> str:
    layout = f", strides={list(form.strides)}" if form.strides is not None else ""
    layout += f", offset={form.offset}" if form.offset else ""
    is_frozen = not form.grad and ("float" in form.dtype or "complex" in form.dtype)
    grad = ", grad=False" if is_frozen else ""
    return f'Tensor({list(form.shape)},"{form.dtype}"{layout}{grad})'


def _format_other_value(value: Any, describe: Callable[[Any], Any]) -> str:
    if isinstance(value, str):
        escaped = value.encode("unicode_escape").decode().replace('"', '\\"')
        return f'"{escaped}"'
    if isinstance(value, np.generic):
        return format_value(value.item(), describe)
    if isinstance(value, int):  # of a subclass, such as an IntEnum
        return repr(int(value))
    if isinstance(value, complex):
        return f"complex({value.real!r},{value.imag!r})"
    if value is ...:
        return "Ellipsis"
    bounds = (value.start, value.stop, value.step) if isinstance(value, slice) else (value,)
    if all(bound is None or isinstance(bound, (int, np.integer)) for bound in bounds):
        return f"slice({','.join(format_value(bound, describe) for bound in bounds)})"
    raise UnsupportedValue(type(value).__name__)
