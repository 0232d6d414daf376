"""Small things that every framework needs done alike."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

FLUSHED_BYTES = 256 << 20  # several times the largest cache of any GPU


class override_setting(AbstractContextManager[None]):
    """Sets a global value for a while, and then puts back the one from `before`.

    Every check enters several, and a class costs a third of a generator.
    """

    def __init__(self, put: Callable[[Any], Any], value: Any, before: Any) -> None:
        self.put, self.value, self.before = put, value, before

    def __enter__(self) -> None:
        self.put(self.value)

    def __exit__(self, *_: object) -> None:
        self.put(self.before)


def override_attribute(owner: object, name: str, value: Any) -> AbstractContextManager[None]:
    """Replace an attribute of a module or a class for a while, which it may have inherited."""
    inherited = object()

    def set_attribute(new: Any) -> None:
        delattr(owner, name) if new is inherited else setattr(owner, name, new)

    return override_setting(set_attribute, value, vars(owner).get(name, inherited))


def start_event_clock(start: Any, end: Any) -> Callable[[], float]:
    """Start a clock of two CUDA-style events; the function returned stops it, in seconds."""
    start.record()

    def stop() -> float:
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return stop


def get_custom_forward(function: Any, has_context: bool = True) -> Any:
    """Return the `forward` that a custom function's `apply` runs, for its signature."""
    forward = function.__self__.forward
    return partial(forward, None) if has_context else forward


def is_apply_of(function: Any, base: type) -> bool:
    """Return whether `function` is the `apply` of a custom function, a subclass of `base`."""
    owner = getattr(function, "__self__", None)
    return isinstance(owner, type) and issubclass(owner, base) and function.__name__ == "apply"
