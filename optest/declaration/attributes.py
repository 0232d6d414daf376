"""Reads a declaration from a test's attributes, and rejects misspelled attributes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from types import CodeType, MethodType
from typing import Any

from optest import backends
from optest.case.names import as_tuple
from optest.declaration.validation import find_float_dtype
from optest.errors import DeclarationError

# Of difflib's ratio: one typo in five letters, such as a missing "s".
MIN_SIMILARITY = 0.8
COMMON_VARIABLE_NAMES = ("input", "output")  # under which tests store their own arrays


def _are_names(value: Any) -> bool:
    return all(isinstance(each, str) for each in as_tuple(value))


def _is_backend(value: Any) -> bool:
    return isinstance(value, str) and value in backends.list_backend_names()


def _are_modes(value: Any) -> bool:
    modes = {mode for backend in backends.list_imported_backends() for mode in backend.modes}
    return _are_names(value) and modes.issuperset(as_tuple(value))


def _are_places(value: Any) -> bool:
    kinds = (type(each).__name__.lower() for each in as_tuple(value))
    return all(kind == "str" or kind.endswith(("place", "device")) for kind in kinds)


def _is_dtype(value: Any) -> bool:
    return isinstance(value, str) or find_float_dtype(value) is not None


def _make_type_predicate(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kind)


# Each attribute, with a predicate for its values, which applies to those of a similar name.
ATTRIBUTES: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("python_api", "reference", "backward"), callable),
    **dict.fromkeys(("inputs", "outputs", "attrs", "static_shapes"), _make_type_predicate(Mapping)),
    **dict.fromkeys(
        ("deterministic", "allow_tf32", "consumes_output_grad"), _make_type_predicate(bool)
    ),
    **dict.fromkeys(("backend", "reference_backend"), _is_backend),
    **dict.fromkeys(("fetch_list", "inplace"), _are_names),
    "op_type": _make_type_predicate(str),
    "compute_dtype": _is_dtype,
    "places": _are_places,
    "modes": _are_modes,
    "repeat": _make_type_predicate(int),
}


def read_attributes(test: object, names: Iterable[str] = ATTRIBUTES) -> dict[str, Any]:
    return {
        name: _unbind_function(test, value) if type(value) is MethodType else value
        for name in names
        if (value := getattr(test, name, None)) is not None
    }


def _unbind_function(test: object, value: Any) -> Any:
    """Undo the accidental method binding of a class attribute like `python_api = paddle.tanh`."""
    if value.__self__ is not test:
        return value
    try:
        takes_self = next(iter(inspect.signature(value.__func__).parameters), "") == "self"
    except ValueError:
        takes_self = False
    return value if takes_self else value.__func__


def reject_misspelled_attributes(test: object, base: type) -> None:
    """Raise for an attribute whose name is similar to one of optest's, and would be ignored.

    A helper attribute is accepted if its value has another type or the test's own code reads it.
    """
    classes = [each for each in type(test).__mro__ if not issubclass(base, each)]
    for name in [name for owner in (test, *classes) for name in vars(owner)]:
        intended = _find_similar_attribute(name)
        if not intended or not ATTRIBUTES[intended](value := getattr(test, name)):
            continue
        # Filling a dict reads it too, so a dict is a helper only if the intended attribute is set.
        may_be_helper = not isinstance(value, Mapping) or getattr(test, intended, None) is not None
        if not (
            may_be_helper
            and any(_reads_attribute(code, name) for code in _iterate_code_objects(test, classes))
        ):
            raise DeclarationError(
                f"optest does not read the attribute {name!r}; did you mean {intended!r}? "
                f"If it is the test's own, give it another name, such as {'_' + name!r}"
            )


@lru_cache(4096)
def _find_similar_attribute(name: str) -> str | None:
    """Return the attribute of which `name` is probably a misspelling."""
    if name.rstrip("0123456789_") in (*ATTRIBUTES, *COMMON_VARIABLE_NAMES) or name.startswith("_"):
        return None
    import difflib

    by_normalized_name = {each.replace("_", ""): each for each in ATTRIBUTES}
    nearest = difflib.get_close_matches(
        name.lower().replace("_", ""), by_normalized_name, 1, MIN_SIMILARITY
    )
    intended = by_normalized_name[nearest[0]] if nearest else None
    # An additional word, as in `reference_fn`, is not a typo.
    has_extra_word = intended in (name.rpartition("_")[0], name.partition("_")[2])
    return None if has_extra_word else intended


def _iterate_code_objects(test: object, classes: Iterable[type]) -> Iterator[CodeType]:
    for owner in (test, *classes):
        for member in vars(owner).values():
            function = member.fget if isinstance(member, property) else member
            if inspect.isroutine(function) and hasattr(inspect.unwrap(function), "__code__"):
                yield inspect.unwrap(function).__code__


def _reads_attribute(code: CodeType, name: str) -> bool:
    import dis

    instructions = dis.get_instructions(code) if name in code.co_names else ()
    return any(
        s.opname in ("LOAD_ATTR", "LOAD_METHOD") and s.argval == name for s in instructions
    ) or any(
        _reads_attribute(inner, name) for inner in code.co_consts if isinstance(inner, CodeType)
    )
