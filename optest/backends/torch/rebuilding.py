"""Tells another process how to rebuild the objects of torch that pickle cannot take."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
from torch._library import custom_ops

from optest.backends.torch.custom import REGISTERED


def find_definition(value: Any) -> Any:
    """Find what `torch.library.custom_op` made, for an operator in any of its forms."""
    if isinstance(value, REGISTERED):
        return custom_ops.OPDEFS.get("::".join(str(value).split(".")[:2]))
    return value if isinstance(value, custom_ops.CustomOpDef) else None


def reduce_value(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        metadata = value.device, value.requires_grad, isinstance(value, torch.nn.Parameter)
        return _rebuild_tensor, (value.detach().cpu(), *metadata)
    if isinstance(value, REGISTERED):
        return _load_registered, (str(value), find_definition(value))
    if not isinstance(value, custom_ops.CustomOpDef):
        return None
    # Its rules come afterwards, since they may call the operator itself.
    rules = value._abstract_fn, value._backward_fn, value._setup_context_fn, value._vmap_fn
    return (
        _define_operator,
        (value._qualname, value._init_fn, value._schema),
        rules,
        None,
        None,
        _add_rules,
    )


def _rebuild_tensor(values: Any, device: torch.device, is_tracked: bool, is_parameter: bool) -> Any:
    tensor = values.to(device)
    tensor = torch.nn.Parameter(tensor, False) if is_parameter else tensor
    return tensor.requires_grad_(is_tracked)


def _load_registered(path: str, definition: Any) -> Any:
    """Look up an operator. Unpacking its `definition` has registered it."""
    return reduce(getattr, path.split("."), torch.ops)


def _define_operator(name: str, function: Any, schema: str) -> Any:
    # An import cannot rebuild these, so an existing definition has the state of an earlier job.
    is_copy = getattr(function, "__module__", "") == "__main__" or "<" in getattr(
        function, "__qualname__", ""
    )
    if name in custom_ops.OPDEFS and not is_copy:
        return custom_ops.OPDEFS[name]
    arguments = torch._C.parse_schema(name + schema).arguments
    written = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    _kept.append(torch.library.custom_op(name, function, mutates_args=written, schema=schema))
    return _kept[-1]


def _add_rules(operator: Any, rules: tuple[Any, ...]) -> None:
    fake, backward, setup_context, vmap = rules
    if fake:
        operator.register_fake(fake)
    if backward:
        operator.register_autograd(backward, setup_context=setup_context)
    if vmap:
        operator.register_vmap(vmap)


_kept: list[Any] = []  # torch itself keeps a definition only while someone else does
