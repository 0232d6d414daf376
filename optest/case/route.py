"""A place and a mode, which together select one kernel."""

from __future__ import annotations

from typing import NamedTuple


class Route(NamedTuple):
    place: str
    mode: str

    def __str__(self) -> str:
        return f"{self.place}/{self.mode}"
