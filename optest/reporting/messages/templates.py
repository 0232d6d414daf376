"""Formats skips and unverified results, from one template for each reason."""

from __future__ import annotations

import string
from collections.abc import Callable, Mapping
from typing import Any

from optest.outcomes import Reason, Skip, Unverified, format_message

# A string has the fields of `str.format`, and `!j` to join a list. A function takes the values.
type Template = str | Callable[..., str]

TEMPLATES: dict[Reason, Template] = {}


class _Formatter(string.Formatter):
    def convert_field(self, value: Any, conversion: str | None) -> Any:
        if conversion == "j":
            return ", ".join(map(str, value))
        return super().convert_field(value, conversion)


def register_templates(templates: Mapping[Any, Template]) -> None:
    TEMPLATES.update(templates)


@format_message.register(Skip)
@format_message.register(Unverified)
def _format_reason(subject: Skip | Unverified) -> str:
    template = TEMPLATES[subject.reason]
    if isinstance(template, str):
        return _Formatter().vformat(template, (), subject.values)
    return template(**subject.values)
