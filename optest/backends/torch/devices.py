"""Places by name, through torch's interface for any accelerator."""

from __future__ import annotations

import gc
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

CPU = torch.device("cpu")
named: set[str] = set()  # the places found usable that torch does not list, such as "lazy"


@cache
def _get_accelerator_module() -> Any:
    """Return the module of the kind of accelerator that is present, such as `torch.cuda`."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    return kind and torch.get_device_module(kind)


def is_accelerator(device: torch.device) -> bool:
    """Return whether the device has a queue that can be waited for, and events."""
    kind = _get_accelerator_module() and torch.accelerator.current_accelerator()
    return bool(kind and kind.type == device.type)


@cache
def get_present_places() -> dict[str, str]:
    places = {"cpu": ""}
    for index in range(torch.accelerator.device_count() if _get_accelerator_module() else 0):
        kind: Any = torch.accelerator.current_accelerator()
        hardware = getattr(_get_accelerator_module(), "get_device_name", None)
        places[get_place(torch.device(kind.type, index))] = hardware(index) if hardware else ""
    return places


def has_autograd_threads() -> bool:
    """Return whether autograd has, or may start, device threads, after which a fork cannot use it.

    On a CUDA build, fake tensors make it start them even if no device is present.
    """
    if named or len(get_present_places()) > 1:
        return True
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has ended
            if path.read_bytes().startswith(b"pt_autograd"):
                return True
    return False


def get_place(device: torch.device) -> str:
    kind = "gpu" if device.type == "cuda" else device.type
    return f"{kind}:{device.index}" if device.index else kind


@cache
def get_torch_device(place: str) -> torch.device:
    kind, _, index = place.partition(":")
    return CPU if kind == "cpu" else torch.device(f"{kind.replace('gpu', 'cuda')}:{index or 0}")


def is_usable(place: str) -> bool:
    """Return whether values can go to a place and come back."""
    if place in get_present_places() or place in named:
        return True
    if place.partition(":")[0] in get_present_places():  # a number beyond those that there are
        return False
    try:
        torch.zeros(1).to(get_torch_device(place)).cpu()
    except (RuntimeError, AssertionError, ImportError):  # torch has no one way to say "absent"
        return False
    named.add(place)
    return True


def enable(place: str) -> None:
    """Make a place usable in a new process. Imports do that for all but torch's lazy device."""
    if not is_usable(place) and place.startswith("lazy"):
        from torch._lazy import ts_backend

        ts_backend.init()


def make_current(device: torch.device) -> AbstractContextManager[Any]:
    is_one_of_several = is_accelerator(device) and len(get_present_places()) > 2
    return torch.accelerator.device_index(device.index) if is_one_of_several else nullcontext()


def seed_generators(value: int, device: torch.device) -> None:
    """Seed the CPU's generator, and that of `device`, which must be the current one."""
    torch.default_generator.manual_seed(value)
    if is_accelerator(device):
        _get_accelerator_module().manual_seed(value)


def _is_started() -> bool:
    module = _get_accelerator_module()
    return bool(module and getattr(module, "is_initialized", lambda: True)())


def release_cached_memory() -> None:
    if _is_started() and hasattr(_get_accelerator_module(), "empty_cache"):
        gc.collect()  # tracebacks and autograd graphs hold tensors in reference cycles
        with suppress(RuntimeError):  # after a sticky error, which the monitor reports
            _get_accelerator_module().empty_cache()


@contextmanager
def seeded(value: int) -> Iterator[None]:
    module = _get_accelerator_module()
    # Asking a device for its generator would start it, which takes seconds.
    started = [
        get_torch_device(place)
        for place in get_present_places()
        if place != "cpu" and _is_started()
    ]
    on_cpu, on_devices = torch.get_rng_state(), [module.get_rng_state(each) for each in started]
    torch.default_generator.manual_seed(value)
    for device in started:
        with make_current(device):
            module.manual_seed(value)
    try:
        yield
    finally:
        torch.set_rng_state(on_cpu)
        for device, state in zip(started, on_devices, strict=True):
            module.set_rng_state(state, device)


def diagnose_gpu(capability: float) -> str:
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return "this is a build for the CPU only"
    if "gpu" not in get_present_places():
        return f"its CUDA {torch.version.cuda} finds no device; the driver may be too old or hidden"
    # Code for an older GPU runs if the major number is the same, or if it is kept as PTX.
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    older = [(form, int(n) / 10) for form, n in built if int(n) / 10 <= capability]
    if built and not any(form == "compute" or int(n) == int(capability) for form, n in older):
        return f"this build has no kernels for compute capability {capability}"
    return ""
