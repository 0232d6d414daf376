"""A framework as a library of operators that can be resolved by name, listed and traced."""

from __future__ import annotations

import inspect
import operator
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any, Protocol

from optest.case.call_lines import NamedConstant, TensorMetadata
from optest.errors import DeclarationError, Unavailable

# An operator whose name has one of these words has side effects: on files, other
# programs or processes, or the framework's global state.
SIDE_EFFECTS = re.compile(
    r"(^|_)(save|savez|load|(from|to)?file|dump|download|print|printoptions|run|exec|program|engine"
    r"|py|python|apply|hook|callback|compile|seed|rng|flags|parameter|persistable|cache|cufft|debug"
    r"|feed|fetch|infeed|outfeed|barrier|comm|share|shared|dlpack|frombuffer|enable|disable|patch"
    r")(_|$)|^backward$"
    r"|^(c|p|partial|mp|global|dist|distributed)_(?!concat$|sum$)|^all_(gather|reduce|to_all)"
    r"|^(send|recv)_v2|^set_(?!value|$)|^ap_(facade|variadic)"
)
# The name of a parameter that takes a file system path or a URL. A bare `dir` is a direction.
PATH_PARAMETER = re.compile(
    r"(\w+_)?((file|dir)?path|(file|dir|path)_?name|file|directory|folder|url|uri)s?"
    r"|(\w+_|out|tmp|work)dirs?",
    re.IGNORECASE,
)
# These return uninitialized memory, so any values are correct.
ALLOCATES = re.compile(r"(new_)?empty(_like|_strided|_permuted)?|resize(_as)?_")
# The special methods that are operators, beyond those in Python's `operator` module.
CONVERSIONS = ("len", "bool", "nonzero", "int", "float", "complex", "div")


class CallHook(Protocol):
    """Receives the operator calls of a running program."""

    missed: Counter[str]  # what could not be captured, and how often

    def __call__(
        self, api: str, args: Sequence[Any], keywords: Mapping[str, Any], with_floats: bool = True
    ) -> None:
        """Record a call. With `with_floats=False`, the values of float tensors are not stored."""


class Library(ABC):
    """Resolves the names of a framework's tensor operators. A line may name nothing else."""

    name: str
    namespaces: Sequence[str]  # in which operators are found, below the framework's own name
    methods: str = ""  # the namespace whose functions are methods of a tensor
    traces_backward = False  # whether `trace_calls` reports the operators that a backward runs

    def resolve_operator(self, api: str) -> Callable[..., Any]:
        """Find the operator with this dotted name, or raise `DeclarationError`."""
        namespace, _, name = api.partition(".")[2].rpartition(".")
        candidate = self.find_operator(namespace, name) if is_side_effect_free(name) else None
        if not callable(candidate) or inspect.isclass(candidate):
            raise DeclarationError(f"{api} is not one of {self.name}'s tensor operators")
        parameters = self.get_string_parameters(namespace, name, candidate)
        if path_parameter := next(filter(PATH_PARAMETER.fullmatch, parameters), None):
            raise DeclarationError(
                f"{api} is not one of {self.name}'s tensor operators: "
                f"its parameter {path_parameter!r} takes a path"
            )
        if ALLOCATES.fullmatch(api.split(".")[-1 - api.startswith(f"{self.name}.ops.")]):
            raise Unavailable("it only allocates, so any values are correct")
        return candidate  # type: ignore[no-any-return]

    def find_operator(self, namespace: str, name: str) -> Any:
        """Return the operator, or None if there is none of that name."""
        if namespace not in self.namespaces:
            return None
        candidate = getattr(self._import_namespace(namespace), name, None)
        return (
            candidate
            if candidate is not None and self.is_operator(namespace, name, candidate)
            else None
        )

    def get_string_parameters(self, namespace: str, name: str, function: Any) -> Iterable[str]:
        """Return the names of the operator's parameters that may take a string."""
        try:
            return list(inspect.signature(function).parameters)
        except (TypeError, ValueError):  # a built-in function without a signature
            return []

    def _import_namespace(self, namespace: str) -> Any:
        owner, path = import_module(self.name), self.name
        for step in filter(None, namespace.split(".")):
            path += f".{step}"
            owner = getattr(owner, step, None) or import_module(path)
        return owner

    @abstractmethod
    def is_operator(self, namespace: str, name: str, function: Any) -> bool:
        """Return whether `function`, an attribute of `namespace`, is a tensor operator."""

    @abstractmethod
    def get_constant(self, constant: NamedConstant) -> Any:
        """Return the framework's object for a dtype, a place or a layout. None if it has none."""

    def format_constant(self, constant: NamedConstant) -> str:
        """Return the source code that evaluates to `constant`."""
        return f"{self.name}.{constant.name}"

    def list_registered_kernels(self, place: str) -> set[str]:
        return set()

    def trace_kernels(self) -> AbstractContextManager[set[str]]:
        """Collect the names of the kernels that run in the block, as the registry has them."""
        return nullcontext(set())

    def trace_calls(self, hook: CallHook) -> AbstractContextManager[Any]:
        """Call `hook` before each operator call in the block."""
        return nullcontext()

    def describe_value(self, value: Any) -> TensorMetadata | NamedConstant | None:
        """Describe a tensor, a dtype, a place or a layout. Return None for any other value."""
        return None


def is_side_effect_free(name: str) -> bool:
    if not name.startswith("__"):
        return not SIDE_EFFECTS.search(name)
    stem = name.strip("_")
    spellings = (stem, stem[1:] if stem[:1] in "ri" else stem)  # reflected, or in place
    is_arithmetic = any(
        f"{each}_" in dir(operator) or each in operator.__all__ for each in spellings
    )
    return (is_arithmetic and stem not in ("call", "delitem")) or any(
        each in CONVERSIONS for each in spellings
    )
