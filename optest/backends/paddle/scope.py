"""Scopes and executors that are freed with their last user."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle.base import core


class Scope:
    """A scope that is freed. A plain `core.Scope` leaks, with its tensors, in a global pool."""

    def __init__(self) -> None:
        self.native = core.Scope()
        self.var = self.native.var
        self._executors: list[Any] = []

    def build_executor(self, program: Any, device: Any) -> Callable[..., Any]:
        """Return a function of the feeds' names that runs a PIR program or a `ProgramDesc`.

        Paddle's Python executor would copy each program, and cache it in a reference cycle.
        """
        place = core.Place()
        place.set_place(device)
        plan = core.Plan([core.Job("default")], {"default": program})
        index = len(self._executors)
        self._executors.append(core.StandaloneExecutor(place, plan, self.native))
        return lambda *feeds: self._executors[index].run(feeds, False)

    def __del__(self) -> None:
        self._executors.clear()  # first, since their destructors use the scope
        self.native._remove_from_pool()
