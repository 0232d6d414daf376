"""Hands a case's tensors to one of the user's functions, and name what comes back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from optest.backends import modules
from optest.backends.naming import RETURNED, Form, flatten_results, get_form, name_results
from optest.case.case import Call, Case
from optest.case.tensor import Output
from optest.case.tree import Branch, build_value, find_current_leaves
from optest.errors import DeclarationError, wrap_user_error


class Caller:
    """Calls a function as the case declares. Subclasses arrange a registered operator's slots."""

    def __init__(self, case: Case, function: Callable[..., Any]) -> None:
        self.case, self.function = case, function
        self.passed: tuple[list[Any], dict[str, Any]] = ([], {})  # in the last call prepared
        self.form: Form | None = None  # of what the last call returned

    def map_by_name(self, tensors: Sequence[Any]) -> dict[str, Any]:
        return {t.name: value for t, value in zip(self.case.inputs, tensors, strict=False)}

    def build_call_arguments(self, tensors: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        assert self.case.callee
        args, keywords = build_arguments(self.case.callee.call, self.map_by_name(tensors))
        return args, keywords | self.case.copy_attributes() if self.case.attributes else keywords

    def prepare(self, tensors: Sequence[Any]) -> Callable[[], Any]:
        """Build the call, with nothing left to do but make it."""
        args, keywords = self.passed = self.build_call_arguments(tensors)
        call: Callable[[], Any] = partial(self.function, *args, **keywords)
        if self.case.repeat > 1:
            call = _build_repeated_call(self.function, args, keywords, tensors[0], self.case.repeat)
        if self.case.callee and self.case.callee.modules.containers:
            return modules.with_tensors(call, self.case.callee.modules, self.map_by_name(tensors))
        return call

    def name_returned_values(self, returned: Any, tensors: Sequence[Any]) -> dict[str, Any]:
        """Name the results: what was returned, then the inputs that the call may have updated."""
        case = self.case
        if hasattr(type(returned), "ndim") and len(case.outputs) < 2 and not case.inplace:
            return {case.outputs[0].name if case.outputs else "out": returned}  # the usual case
        self.form = get_form(returned)
        written = self._get_written_inputs(tensors) if case.inplace else {}
        outputs = self._select_returned_outputs(returned, written)
        found = name_results(returned, outputs, written)
        missing = [o.name for o in outputs if o.name not in found and o.name not in written]
        if missing and not case.is_reference:
            problem = (
                f"{case.label} returned {len(found)} tensor(s), {list(found)}, "
                f"but outputs declares {[output.name for output in outputs]}"
            )
            raise wrap_user_error(
                case.label, DeclarationError(problem)
            )  # the count may follow the shapes
        if not written:
            return found
        found = {
            (RETURNED + name if name in case.state else name): value
            for name, value in found.items()
        }
        return found | {name: value for name, value in written.items() if name not in found}

    def _get_written_inputs(self, tensors: Sequence[Any]) -> dict[str, Any]:
        assert self.case.callee
        call, (args, keywords) = self.case.callee.call, self.passed
        given = [*zip(call.positional, args, strict=True)]
        given += [(argument, keywords[argument[0]]) for argument in call.keywords]
        # A function may update an input by putting another tensor in its container.
        nested = ((node, value) for (_, node), value in given if isinstance(node, Branch))
        replaced = dict(pair for node, value in nested for pair in find_current_leaves(node, value))
        now = (
            self.map_by_name(tensors)
            | replaced
            | modules.get_current_tensors(self.case.callee.modules)
        )
        return {
            tensor.name: now[tensor.name]
            for tensor in self.case.inputs
            if tensor.buffer or tensor.name in self.case.state
        }

    def _select_returned_outputs(
        self, returned: Any, written: Mapping[str, Any]
    ) -> Sequence[Output]:
        """Select the declared outputs that `returned` stands for, if it is short of them all."""
        case = self.case
        if len(case.outputs) < 2 and not written:
            return case.outputs
        count = len(flatten_results(returned))
        if count >= len(case.outputs):
            return case.outputs
        if case.is_reference and case.fetch and count == len(case.fetch):
            by_name = {output.name: output for output in case.outputs}
            return [by_name.get(name) or Output(name, name) for name in case.fetch]
        return [output for output in case.outputs if output.name not in written]


def build_arguments(call: Call, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Build the positional and keyword arguments of `call` around `tensors`."""
    return (
        [build_value(node, tensors) for _, node in call.positional],
        {name: build_value(node, tensors) for name, node in call.keywords},
    )


def _build_repeated_call(
    function: Callable[..., Any], args: list[Any], keywords: dict[str, Any], first: Any, times: int
) -> Callable[[], Any]:
    """Build the call that feeds each first result back in, in the place of `first`."""
    found = _find_position(first, args) or _find_position(first, keywords)
    if not found:
        raise DeclarationError("repeat cannot replace an input inside a tuple; use a list")
    holder, key = found

    def chain() -> Any:
        holder[key] = first
        for _ in range(times):
            result = function(*args, **keywords)
            if isinstance(result, (tuple, list, dict)):
                holder[key] = flatten_results(result)[0]
            elif result is not None:  # else it has worked in place
                holder[key] = result
        return result

    return chain


def _find_position(tensor: Any, holder: Any) -> tuple[Any, Any] | None:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if value is tensor:
            return holder, key
        if isinstance(value, (list, dict)) and (found := _find_position(tensor, value)):
            return found
    return None
