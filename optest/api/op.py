"""`Op` and `check`: the checks and timers for an ordinary call, with no class."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from optest import backends
from optest.api import junit
from optest.api.methods import Timers
from optest.api.origin import Origin, find_caller_origin
from optest.api.suite import DEFAULT_BACKEND
from optest.case.case import Call, Case
from optest.declaration.attributes import ATTRIBUTES
from optest.declaration.modules import find_modules
from optest.declaration.parse import Declaration, parse_declaration
from optest.errors import DeclarationError, make_unknown_name_error
from optest.execution.records import Record

__unittest = True  # keeps these frames out of unittest's tracebacks
__tracebackhide__ = True  # and out of pytest's


class Op(Timers):
    """The call `function(*args, **kwargs)`, with every check and timer of `BenchmarkSuite`.

    `attributes` are the class's, such as `reference`, `inplace` and `places`. They may also be set
    afterwards. The arguments are read at each check, and are never changed.
    """

    def __init__(
        self,
        function: Callable[..., Any] | None,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        **attributes: Any,
    ) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        for name, value in attributes.items():
            setattr(self, name, value)
        self._parse_call()

    def __setattr__(self, name: str, value: Any) -> None:
        valid = [each for each in ATTRIBUTES if each != "python_api"]
        if name not in (*valid, "function", "args", "kwargs"):
            raise make_unknown_name_error("attribute", name, valid, "Op")
        super().__setattr__(name, value)

    def _parse_call(self) -> tuple[tuple[Any, ...], Mapping[str, Any]] | None:
        """Return `args` and `kwargs`, or None if `inputs` declares the call, as for `op_type`."""
        args = tuple(self.args) if isinstance(self.args, (tuple, list)) else (self.args,)
        kwargs = {} if self.kwargs is None else self.kwargs
        if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
            raise DeclarationError(
                f"kwargs must be a dict of keywords, not {type(kwargs).__name__}; "
                "positional arguments go in one tuple, as in Op(function, (x, y))"
            )
        has_op_type = getattr(self, "op_type", None) is not None
        if not callable(self.function) and not (has_op_type and self.function is None):
            raise DeclarationError(f"function must be callable, not {type(self.function).__name__}")
        if not has_op_type and getattr(self, "inputs", None) is None:
            return args, kwargs
        if args or kwargs:
            raise DeclarationError("with op_type or inputs, the tensors go in inputs, not in args")
        return None

    def _origin(self) -> Origin:
        junit.patch_xmlrunner()  # it may have been imported after optest
        return find_caller_origin()

    def _declared_case(self, origin: Origin) -> Case:
        declared = {**vars(self), "python_api": self.function}
        attributes = {name: declared[name] for name in ATTRIBUTES if declared.get(name) is not None}
        default = DEFAULT_BACKEND if "op_type" in attributes else _infer_backend(self.function)
        return parse_declaration(
            Declaration(attributes, origin.seed, default, origin.name, self._parse_call())
        )


def check(
    function: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **attributes: Any,
) -> Record:
    """Run `Op(function, args, kwargs, **attributes).check_all()`.

    `skip`, `no_grad_set`, `structure`, `atol` and `rtol` go to `check_all`.
    """
    names = ("skip", "no_grad_set", "structure", "atol", "rtol")
    options = {name: attributes.pop(name, None) for name in names}
    return Op(function, args, kwargs, **attributes).check_all(**options)


def _infer_backend(function: Any) -> str:
    """Return the back end for arrays and specs: that of `function` or its modules, else NumPy."""
    owners = map(backends.find_framework, [function, *find_modules(function, Call()).values()])
    return next(filter(None, owners), "numpy")
