"""The second implementation in `check_against` and `timeit_against`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from optest import backends
from optest.backends.protocol import Kernel
from optest.case.tensor import Output
from optest.declaration.callees import get_operator_name, prepare_reference
from optest.execution.context import Context
from optest.execution.pairing import build_reference_case


class OtherImplementation:
    """Runs eagerly, on the operator's place if its framework has that."""

    def __init__(
        self,
        context: Context,
        function: Callable[..., Any],
        backend: str | None,
        with_attributes: bool = False,
    ) -> None:
        owner = backend or backends.find_framework(function) or context.case.backend
        self.callee = prepare_reference(context.case, function, "other", owner, context.case.call)
        self._name = get_operator_name(function, backends.load(owner), "other")
        self._operator_context, self._with_attributes = context, with_attributes
        self.context = self._make_context(())

    def derive(self, context: Context) -> OtherImplementation:
        """Return the same implementation for a variation of the operator's case."""
        if context is self._operator_context:
            return self
        other = copy.copy(self)
        other._operator_context = context
        other.context = other._make_context(())
        return other

    def configured(self) -> AbstractContextManager[Any]:
        """Set up its framework and restores its modules, where the operator's set-up has not."""
        is_covered = self.callee.backend == self._operator_context.case.backend
        if is_covered and not self.callee.modules.containers:
            return nullcontext()
        return self.context.configure()

    def build_kernel_for(self, kernel: Kernel, produced: Sequence[str] = ()) -> Kernel:
        """Prepare it for the place of `kernel`, whose results have the names `produced`."""
        backend = self.context.backend
        is_shared = not kernel.is_host and backend.has_place(kernel.place)
        context = self._make_context(produced) if produced else self.context
        return context.build_kernel(kernel.place if is_shared else "cpu", "eager")

    def _make_context(self, produced: Sequence[str]) -> Context:
        case = self._operator_context.case
        if case.op_type and case.fetch:
            case = case.replace(outputs=tuple(Output(name, name) for name in case.fetch))
        inputs = (*case.inputs, *self.callee.own_inputs)
        attributes = case.attributes if self._with_attributes else {}
        own = build_reference_case(
            case, self.callee, inputs, produced, operator=self._name, attributes=attributes
        )
        return Context(own, self._operator_context.record)
