"""The global settings of torch that can change a result, for a worker to take over."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from optest.backends.torch import compilation, precision

BACKENDS: Any = torch.backends
AUTOCAST_DEVICE_TYPES = ("cpu", "cuda", "xpu", "mps")
SDPA_BACKENDS = ("flash", "mem_efficient", "math", "cudnn")
ATTRIBUTES = {
    "cudnn": ("enabled", "benchmark", "deterministic"),
    "mkldnn": ("enabled", "deterministic"),
}
SMALLEST_SUBNORMAL = 5e-324


class Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def get_settings() -> dict[str, Any]:
    return {name: setting.get() for name, setting in _list_settings().items()}


def apply_settings(values: Mapping[str, Any]) -> None:
    """Set all `values`, which also resets those that an earlier job has changed."""
    for name, setting in _list_settings().items():
        if setting.get() != values[name]:
            setting.set(values[name])
    # No autocast region ends in a worker, so nothing would clear the cache of cast parameters.
    is_autocast = any(values[f"autocast.{kind}"] for kind in AUTOCAST_DEVICE_TYPES)
    torch.set_autocast_cache_enabled(not is_autocast)


def set_deterministic_algorithms(flags: tuple[bool, bool]) -> None:
    """Set `mode` and `warn_only`. torch's public function imports the compiler."""
    torch._C._set_deterministic_algorithms(flags[0], warn_only=flags[1])


def _get_deterministic_algorithms() -> tuple[bool, bool]:
    is_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), is_warn_only


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)


def _is_flushing_denormals() -> bool:
    """torch has no getter, but Python's arithmetic uses the same control register."""
    return SMALLEST_SUBNORMAL * 2 == 0


@cache
def _list_settings() -> dict[str, Setting]:
    cuda = BACKENDS.cuda
    settings = {
        "default_dtype": Setting(torch.get_default_dtype, torch.set_default_dtype),
        "default_device": Setting(torch.get_default_device, _set_default_device),
        "deterministic": Setting(_get_deterministic_algorithms, set_deterministic_algorithms),
        "flush_denormal": Setting(_is_flushing_denormals, torch.set_flush_denormal),
        "compiler_stance": Setting(compilation.get_stance, compilation.set_stance),
        "mha_fastpath": Setting(
            BACKENDS.mha.get_fastpath_enabled, BACKENDS.mha.set_fastpath_enabled
        ),
        "sdpa.math_reduction": Setting(
            cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp
        ),
        "sdpa.priority": Setting(
            torch._C._get_sdp_priority_order, torch._C._set_sdp_priority_order
        ),
    }
    for kind in AUTOCAST_DEVICE_TYPES:
        settings[f"autocast.{kind}"] = Setting(
            partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind)
        )
        settings[f"autocast_dtype.{kind}"] = Setting(
            partial(torch.get_autocast_dtype, kind), partial(torch.set_autocast_dtype, kind)
        )
    for name in SDPA_BACKENDS:
        settings[f"sdpa.{name}"] = Setting(
            getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp")
        )
    attributes = [(getattr(BACKENDS, n), n, each) for n in ATTRIBUTES for each in ATTRIBUTES[n]]
    for owner, label, name in [*attributes, (cuda.matmul, "matmul", "allow_fp16_accumulation")]:
        settings[f"{label}.{name}"] = Setting(
            partial(getattr, owner, name), partial(precision.set_switch, owner, name)
        )
    return settings
