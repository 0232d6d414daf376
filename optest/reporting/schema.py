"""Validates the fields of a stored record that reports read. An invalid line is skipped whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Row = dict[str, Any]
Validator = Callable[[Any], bool]
TEXT, NUMBER = {str}, {int, float}
NUMBER_OR_NULL = {int, float, type(None)}


class FailureSignature(NamedTuple):
    """One item of a record's `failures`. docs/reports.md describes the fields."""

    types: Sequence[str] = ()
    edge_case: str = ""
    names: Sequence[str] = ()
    route: Sequence[str] = ()
    detail: str = ""
    error_ratio: float | None = None


def _make_list_validator(
    types: set[Any], min_length: int = 0, max_length: float = math.inf
) -> Validator:
    return lambda value: (
        type(value) is list
        and min_length <= len(value) <= max_length
        and types.issuperset(map(type, value))
    )


def _make_items_validator(validator: Validator) -> Validator:
    return lambda value: type(value) is list and all(map(validator, value))


def _make_object_validator(**fields: set[Any] | Validator) -> Validator:
    """Return a validator that allows additional fields, so that later versions can add some."""
    type_fields = [(key, field) for key, field in fields.items() if isinstance(field, set)]
    nested_fields = [(key, field) for key, field in fields.items() if not isinstance(field, set)]

    def is_valid(
        value: Any,
    ) -> bool:  # plain loops, since this is most of the time to read a record
        if type(value) is not dict:
            return False
        for key, types in type_fields:
            if type(value.get(key, ...)) not in types:
                return False
        for key, validator in nested_fields:
            if not validator(value.get(key)):
                return False
        return True

    return is_valid


def _is_positive(value: Any) -> bool:
    return type(value) in NUMBER and 1e-30 < value < 1e30


def _is_histogram(value: Any) -> bool:
    return _is_int_list(value) and min(value, default=0) >= 0


def _is_environment(value: Any) -> bool:
    return (
        type(value) is dict
        and type(value.get("devices", [])) is list
        and type(threads := value.get("threads", {})) is dict
        and NUMBER_OR_NULL.issuperset(map(type, threads.values()))
    )


def _is_coverage(value: Any) -> bool:
    """Accept None, as early records have no `coverage`."""
    return value is None or (
        type(value) is dict
        and all(type(p) is dict and TEXT.issuperset(map(type, p.values())) for p in value.values())
    )


_is_int_list, _is_text_list = _make_list_validator({int}), _make_list_validator(TEXT)
_is_measurement = _make_object_validator(
    operator=TEXT, phase=TEXT, place=TEXT, mode=TEXT, median=_is_positive, runs={int},
    noisy={bool}, bytes_per_second=NUMBER_OR_NULL, device_median=NUMBER_OR_NULL,
    flops_per_second=NUMBER_OR_NULL, samples=_make_list_validator(NUMBER), notes=_is_text_list,
)  # fmt: skip
_is_comparison = _make_object_validator(
    ratio=NUMBER, interval=_make_list_validator(NUMBER, 2, 2), verdict=TEXT,
    this=_is_measurement, other=_is_measurement,
)  # fmt: skip
_is_difference = _make_object_validator(
    place=TEXT, mode=TEXT, output=TEXT, against=TEXT, histogram=_is_histogram,
    absolute=NUMBER_OR_NULL, relative=NUMBER_OR_NULL, ulp=NUMBER_OR_NULL,
)  # fmt: skip
_is_failure = _make_object_validator(
    types=_is_text_list, edge_case=TEXT, names=_is_text_list, route=_is_text_list, detail=TEXT,
    error_ratio=NUMBER_OR_NULL,
)  # fmt: skip
_is_failure_list = _make_items_validator(_is_failure)
_has_required_fields = _make_object_validator(
    version={int}, process=TEXT, serial={int}, test=TEXT, check=TEXT, operator=TEXT, dtype=TEXT,
    status=TEXT, message=TEXT, places=_is_text_list, not_checked=_is_text_list,
    routes=_make_items_validator(_make_list_validator(TEXT, 2, 2)),
    measurements=_make_items_validator(_is_measurement),
    comparisons=_make_items_validator(_is_comparison),
    differences=_make_items_validator(_is_difference),
    environment=_is_environment, coverage=_is_coverage,
)  # fmt: skip
_is_listed_line = _make_object_validator(source=TEXT, elements={int})
_is_recorded_line = _make_object_validator(order={int}, calls={int}, module=TEXT, caller=TEXT)


def is_record(value: Any) -> bool:
    """Accept a record without `failures` or `skip_reasons`, which `migrate_row` then adds."""
    return (
        _has_required_fields(value)
        and _is_failure_list(value.get("failures", []))
        and _is_text_list(value.get("skip_reasons", []))
    )


def is_line_metadata(value: Any) -> bool:
    """Validate a swept line's metadata, which has more fields for a recorded call."""
    lists = ("kernels", "backward_kernels", "gradients")
    return (
        _is_listed_line(value)
        and all(_is_text_list(value.get(name, [])) for name in lists)
        and ("order" not in value or _is_recorded_line(value))
    )
