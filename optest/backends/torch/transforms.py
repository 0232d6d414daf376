"""Forward mode and vmap on torch."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from optest.backends.eager import Apply
from optest.backends.torch.custom import CustomCalls
from optest.errors import Unavailable

forward_ad: Any = torch.autograd.forward_ad
# How torch says that an operator has no rule for a transform, or does what no transform can follow.
HAS_NO_RULE = re.compile(
    r"must implement the jvp|forward AD with .* that does not support|forward-mode AD"
    r"|override the setup_context|does not have vmap support|Batching rule not implemented"
    r"|^vmap: (?!.*(in_dim|out_dim))|data pointer of Tensor|inside of vmap|functorch transforms"
    r"|NYI|ZeroTensors are immutable|output with shape .* doesn't match the broadcast shape",
)


def jvp(apply: Apply, device_tensors: Sequence[Any], tangents: Mapping[int, Any]) -> dict[str, Any]:
    with forward_ad.dual_level(), CustomCalls(_require_tangent):
        duals = [
            forward_ad.make_dual(x, tangents[i]) if i in tangents else x
            for i, x in enumerate(device_tensors)
        ]
        output_tangents = {name: _get_tangent(y) for name, y in apply(duals).items()}
    return {
        name: tangent.clone() for name, tangent in output_tangents.items() if tangent is not None
    }


def _get_tangent(value: Any) -> Any:
    return forward_ad.unpack_dual(value).tangent if torch.is_tensor(value) else None


def _require_tangent(operator: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """Raise if a registered operator drops its tangents, as one with no rule does in silence."""
    has_one = [any(_get_tangent(x) is not None for x in side) for side in (inputs, outputs)]
    if has_one == [True, False] and any(y.is_floating_point() for y in outputs):
        raise Unavailable(f"{operator} has no rule for it")


def vmap(apply: Apply, device_tensors: Sequence[Any], axes: Sequence[int | None]) -> dict[str, Any]:
    def apply_to_member(*members: Any) -> dict[str, Any]:
        return {name: y for name, y in apply(members).items() if torch.is_tensor(y)}

    batched: dict[str, Any] = torch.vmap(apply_to_member, tuple(axes))(*device_tensors)
    return batched
