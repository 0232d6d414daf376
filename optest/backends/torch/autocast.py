"""Detects the autocast regions that a function runs in, or disables them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch

from optest.arrays.dtypes import Precision, as_dtype, get_precision
from optest.backends.torch import compilation
from optest.errors import Refusal, Unavailable

# The precisions of the regions inside each compiled function, by device type.
_compiled_regions: WeakKeyDictionary[Any, dict[str, list[Precision]]] = WeakKeyDictionary()


class AutocastHook:
    """Passes the precision of each region for `device_type` to `report`, or else disables it.

    That includes a region that is already open when the hook is entered.
    """

    def __init__(self, device_type: str, report: Callable[[Precision], None] | None) -> None:
        self.device_type, self.report = device_type, report

    def __enter__(self) -> None:
        enter_region: Any = torch.autocast.__enter__
        self.enter_region = enter_region

        def enter_hooked_region(region: Any) -> Any:
            result = enter_region(region)
            self._handle_current_region()
            return result

        torch.autocast.__enter__ = enter_hooked_region  # type: ignore[method-assign]
        self.was_enabled = self._handle_current_region()

    def __exit__(self, *_: object) -> None:
        torch.autocast.__enter__ = self.enter_region  # type: ignore[method-assign]
        if self.was_enabled:
            torch.set_autocast_enabled(self.device_type, True)

    def _handle_current_region(self) -> bool:
        """Return whether autocast was enabled."""
        device_type = self.device_type
        if not (
            torch._C._is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        ):
            return False
        if self.report:
            name = str(torch.get_autocast_dtype(device_type)).removeprefix("torch.")
            self.report(get_precision(as_dtype(name)))
        else:
            torch.set_autocast_enabled(device_type, False)
        return True


def list_compiled_regions(
    function: Any, device_type: str, run: Callable[[], Any]
) -> list[Precision]:
    """List the precisions of the regions in `function`, whose compiled graph enters none.

    `run` calls the function. It is called once, with compilation off.
    """
    try:
        regions = _compiled_regions.setdefault(function, {})
    except TypeError:  # it has no weak references, or no hash
        regions = {}
    if device_type not in regions:
        found = regions[device_type] = []
        with suppress(Refusal, Unavailable), compilation.force_eager():
            with AutocastHook(device_type, found.append):
                found.clear()  # of a region around the check, which a later check may not have
                run()
    return regions[device_type]
