"""Places by name. Naming an absent device makes Paddle exit, so presence is asked first."""

from __future__ import annotations

import os
import re
from functools import cache
from typing import Any

import paddle
from paddle.base import core

HOST = ("cpu", "onednn")
BUILT_IN = (*HOST, "gpu", "xpu")  # any other kind of place is a plug-in
PADDLE_2_ARCHS = (61, 70, 75, 80, 86)  # what its wheel is built for, which it cannot be asked


@cache
def get_present_places() -> dict[str, str]:
    places = {"cpu": ""}
    if core.is_compiled_with_cuda():
        for i in range(paddle.device.cuda.device_count()):
            places[get_place_name(f"gpu:{i}")] = paddle.device.cuda.get_device_name(i)
    if core.is_compiled_with_xpu():
        places |= {get_place_name(f"xpu:{i}"): "" for i in range(core.get_xpu_device_count())}
    places |= {
        get_place_name(name): "" for name in paddle.device.get_available_custom_device() or ()
    }
    has_onednn = getattr(core, "is_compiled_with_onednn", None) or core.is_compiled_with_mkldnn
    return {**places, "onednn": ""} if has_onednn() else places


def get_place_name(place: Any) -> str:
    name = re.sub(r"^Place\((.*)\)$", r"\1", str(place).strip())
    return name.replace("cuda", "gpu").replace("mkldnn", "onednn").removesuffix(":0")


def place_of(tensor: Any) -> str:
    """Name a tensor's place. One with no storage has none, and gets an empty name."""
    if not tensor._is_initialized():
        return ""
    place = tensor.place
    return "cpu" if place.is_cpu_place() or place.is_cuda_pinned_place() else get_place_name(place)


def diagnose_gpu(capability: float) -> str:
    if not core.is_compiled_with_cuda():
        return "this is a build for the CPU only"
    if "gpu" not in get_present_places():
        return f"its CUDA {paddle.version.cuda()} finds no device; the driver may be too old"
    archs = getattr(paddle.version, "cuda_archs", lambda: PADDLE_2_ARCHS)() or ()
    # Code for an older GPU runs only if the major number is the same.
    if archs and not any(int(capability) <= int(arch) / 10 <= capability for arch in archs):
        return f"this build has no kernels for compute capability {capability}"
    return ""


def get_black_list(place: str) -> set[str]:
    """List the kernels that Paddle is told to take from the CPU although a plug-in has them."""
    if place.partition(":")[0] in BUILT_IN:
        return set()
    return set(os.environ.get("CUSTOM_DEVICE_BLACK_LIST", "").split(",")) - {""}


@cache
def to_place(name: str) -> Any:
    kind, _, index = name.partition(":")
    if kind in HOST:
        return core.CPUPlace()
    built_in = {"gpu": core.CUDAPlace, "xpu": core.XPUPlace}.get(kind)
    return built_in(int(index or 0)) if built_in else core.CustomPlace(kind, int(index or 0))
