"""The base types of what a check found and left out. They hold data, and no text.

`optest.reporting.messages` registers the text of each type with `format_message`.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from functools import singledispatch
from typing import Any

import attrs


@singledispatch
def format_message(subject: object) -> str:
    return repr(subject)


@attrs.frozen
class Failure:
    """Why a check did not pass. Each crosses processes, so its fields are small and picklable."""

    def __str__(self) -> str:
        return format_message(self)

    def walk(self) -> Iterator[Failure]:
        """Yield this failure, and then each one that is nested in its fields."""
        yield self
        yield from _find_failures(attrs.astuple(self, recurse=False))

    def find[F: Failure](self, kind: type[F]) -> F | None:
        """Return the first failure of type `kind` that `walk` yields."""
        return next((each for each in self.walk() if isinstance(each, kind)), None)


def _find_failures(value: object) -> Iterator[Failure]:
    if isinstance(value, Failure):
        yield from value.walk()
    elif isinstance(value, (tuple, list, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _find_failures(each)


@attrs.frozen
class UserFailure(Failure):
    """The text of a `CheckFailure` that a user's own check has raised."""

    text: str


class Reason(enum.Enum):
    """The base of the enums that say why something is skipped or unverified."""


@attrs.frozen(init=False)
class Unverified(Failure):
    """The check could tell neither right nor wrong. `values` are the parameters of `reason`."""

    reason: Reason
    values: Mapping[str, Any]

    def __init__(self, reason: Reason, /, **values: Any) -> None:
        self.__attrs_init__(reason, _detach_exceptions(values))


@attrs.frozen(init=False)
class Skip:
    """Something that was not checked. `values` are the parameters of `reason`."""

    reason: Reason
    values: Mapping[str, Any]

    def __init__(self, reason: Reason, /, **values: Any) -> None:
        self.__attrs_init__(reason, _detach_exceptions(values))

    def __str__(self) -> str:
        return format_message(self)


def _detach_exceptions(values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each exception, whose traceback holds tensors, by its failure or its text."""
    return {
        name: getattr(value, "failure", str(value)) if isinstance(value, BaseException) else value
        for name, value in values.items()
    }
