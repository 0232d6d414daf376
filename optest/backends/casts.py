"""What the back ends share to apply a `CastOverride`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import attrs

from optest.arrays.dtypes import as_dtype, get_precision
from optest.backends.common import override_attribute
from optest.case.case import CastOverride


@attrs.define
class CastTrace:
    """What one forward or backward has shown about the casts that a `CastOverride` replaces."""

    is_applied: bool  # else they are only detected
    has_cast: bool = False
    is_unsafe: bool = False  # whether the function might have misread an upcast tensor

    def reject_reader(self, reader: object) -> None:
        """Stop a run in which `reader` gets a tensor whose dtype may not be the expected one."""
        if self.is_applied:
            self.is_unsafe = True
            raise RuntimeError(f"{reader} depends on the dtype of a tensor that may be upcast")

    @contextmanager
    def guard_methods(
        self, tensor_type: type, names: Iterable[str], is_wide: Callable[[Any], bool]
    ) -> Iterator[None]:
        """Reject the methods `names`, which expose memory, on each tensor that `is_wide`."""

        def guard_method(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
            def call_guarded(tensor: Any, *args: Any, **kwargs: Any) -> Any:
                if is_wide(tensor):
                    self.reject_reader(name)
                return method(tensor, *args, **kwargs)

            return call_guarded

        with ExitStack() as stack:
            for name in names if self.is_applied else ():
                if method := getattr(tensor_type, name, None):
                    guarded = guard_method(name, method)
                    stack.enter_context(override_attribute(tensor_type, name, guarded))
            yield


@cache
def get_replacements(override: CastOverride) -> dict[str, str]:
    """Map the name of each dtype that `override` replaces to that of its replacement."""
    wide_eps, max_eps = get_precision(override.dtype).eps, override.precision.eps
    replacements = {
        name: override.dtype.name
        for name in ("float16", "bfloat16", "float32")
        if wide_eps < get_precision(as_dtype(name)).eps <= max_eps
    }
    return replacements | ({"complex64": "complex128"} if "float32" in replacements else {})
