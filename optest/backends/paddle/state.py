"""Paddle's global state: set for a while, then put back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np
import paddle
from paddle.base import core, framework

from optest import backends
from optest.backends.common import FLUSHED_BYTES, override_setting, start_event_clock
from optest.backends.paddle import autocast, places, registry
from optest.backends.protocol import Kernel
from optest.errors import Unavailable

FLAGS = core.globals()
# Otherwise a missing kernel, or a flag left on, quietly runs something else.
NO_SUBSTITUTES = dict.fromkeys(
    ("FLAGS_enable_api_kernel_fallback", "FLAGS_use_mkldnn", "FLAGS_use_onednn"), False
)
ALL_ONES, NO_FILL = 0xFF, -1  # for fresh memory on a device
TF32_FLAGS = ("FLAGS_cublas_allow_tf32", "FLAGS_cudnn_allow_tf32")  # beside the older switches
# The getter and the setter of each setting that is not a flag.
SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "default_dtype": (paddle.get_default_dtype, paddle.set_default_dtype),
    "prim_forward": (core._is_fwd_prim_enabled, core._set_prim_forward_enabled),
    "prim_backward": (core._is_bwd_prim_enabled, core._set_prim_backward_enabled),
    "prim_eager": (core._is_eager_prim_enabled, core.set_prim_eager_enabled),
    "auto_cast": (
        lambda: autocast.get_settings(_get_any_tracer()),
        lambda settings: autocast.apply_settings(_get_any_tracer(), settings),
    ),
}


@cache
def _is_flag(name: str) -> bool:
    return bool(FLAGS.is_public(name))


def _swap_flags(values: Mapping[str, Any]) -> dict[str, Any]:
    """Set the flags that this build has, and return what they were."""
    before = {}
    for name, value in values.items():
        if _is_flag(name):
            before[name], FLAGS[name] = FLAGS[name], value
    return before


@cache
def _list_public_flags() -> list[str]:
    names = FLAGS.keys()
    return [name for name in names if _is_flag(name)]


def _get_settings() -> dict[str, Any]:
    settings = {name: FLAGS[name] for name in _list_public_flags()}
    return settings | {name: get() for name, (get, _) in SETTINGS.items()}


def _apply_settings(settings: Mapping[str, Any]) -> None:
    for name, current in _get_settings().items():
        if (value := settings.get(name, current)) != current:
            SETTINGS[name][1](value) if name in SETTINGS else _swap_flags({name: value})


def capture_settings() -> Callable[[], None]:
    """Return the step that gives a worker this process's flags and `SETTINGS`."""
    return partial(_apply_settings, _get_settings())


@cache
def _list_generators() -> list[Any]:
    return [_get_generator(name) for name in places.get_present_places() if name != "onednn"]


def _get_generator(place: str) -> Any:
    kind, _, index = place.partition(":")
    if kind == "cpu":
        return core.default_cpu_generator()
    if kind == "gpu":
        return core.default_cuda_generator(int(index or 0))
    if kind == "xpu":
        return core.default_xpu_generator(int(index or 0))
    return core.default_custom_device_generator(places.to_place(place))


def _get_generator_states() -> list[tuple[Any, Any]]:
    return [(generator, generator.get_state()) for generator in _list_generators()]


def _restore(states: list[tuple[Any, Any]]) -> None:
    for generator, state in states:
        generator.set_state(state)


@lru_cache(4)
def _get_seeded_states(seed: int) -> list[tuple[Any, Any]]:
    """Seed the generators and return their states, which are ten times as quick to restore."""
    for generator in _list_generators():
        generator.manual_seed(seed)
    return _get_generator_states()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    before = _get_generator_states()
    _restore(_get_seeded_states(seed))
    try:
        yield
    finally:
        _restore(before)


@cache
def _get_own_tracer() -> Any:
    return paddle.base.dygraph.tracer.Tracer()


def get_current_tracer() -> Any:
    return framework._dygraph_tracer()


def _get_any_tracer() -> Any:
    """Return one in static mode too. All tracers of a thread share the `auto_cast` settings."""
    return get_current_tracer() or _get_own_tracer()


def with_tracer(tracer: Any) -> Any:
    """Swap the tracer for a while. Paddle is in static mode exactly when it has none."""

    def put(value: Any) -> None:
        framework.global_var._dygraph_tracer_ = value

    return override_setting(put, tracer, get_current_tracer())


@contextmanager
def configured(uses_tf32: bool | None) -> Iterator[None]:
    with ExitStack() as stack:
        if not framework.in_dygraph_mode():
            stack.enter_context(with_tracer(_get_own_tracer()))
        stack.enter_context(paddle.set_grad_enabled(True))
        place = framework._current_expected_place()
        stack.enter_context(override_setting(framework._set_expected_place, place, place))
        stack.callback(_swap_flags, _swap_flags(NO_SUBSTITUTES))
        if uses_tf32 is not None:
            _set_tf32(stack, uses_tf32)
        yield


def _set_tf32(stack: ExitStack, allow: bool) -> None:
    stack.callback(_swap_flags, _swap_flags(dict.fromkeys(TF32_FLAGS, allow)))
    for library in ("cublas", "cudnn") if hasattr(core, "set_cublas_switch") else ():
        get, put = (getattr(core, f"{verb}_{library}_switch") for verb in ("get", "set"))
        stack.enter_context(override_setting(put, allow, get()))


def _set_fill_value(byte: int) -> None:
    _swap_flags({"FLAGS_alloc_fill_value": byte})


class _Active:
    """Switches to a kernel's place and flags. It is entered too often to be a generator."""

    def __init__(self, kernel: PaddleKernel) -> None:
        self.kernel = kernel

    def __enter__(self) -> None:
        kernel, place = self.kernel, framework._current_expected_place()
        is_current = kernel.place == "cpu" and type(place) is core.CPUPlace
        self.left = None if is_current else place
        if not is_current:
            framework._set_expected_place(kernel.device)
        self.flags = _swap_flags(kernel.flags)
        tracer = _get_any_tracer()
        self.hook = None
        if kernel.may_enter_autocast or tracer._amp_level != autocast.DISABLED:
            report = None if kernel.case.disables_autocast else kernel.record_autocast
            self.hook = autocast.hook_autocast(tracer, report)
            self.hook.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self.hook:
            self.hook.__exit__(None, None, None)
        _swap_flags(self.flags)
        if self.left is not None:
            framework._set_expected_place(self.left)


class PaddleKernel(Kernel):
    """What every mode does around a run."""

    flags: Mapping[str, Any] = {}
    may_lack_backward = True

    @cached_property
    def device(self) -> Any:
        return places.to_place(self.place)

    def activate(self) -> AbstractContextManager[Any]:
        return _Active(self)

    @property
    def is_host(self) -> bool:
        return self.place in places.HOST

    @cached_property
    def has_bands(self) -> bool:
        """Whether inputs get guard bands. Paddle's own kernels are spared the time that takes."""
        return self.is_host and not backends.load(self.case.backend).is_built_in(self.case)

    @cached_property
    def may_enter_autocast(self) -> bool:
        case = self.case
        return bool(case.function) and not backends.load(case.backend).is_built_in(case)

    def poison_fresh_memory(self) -> AbstractContextManager[Any]:
        if self.is_host:
            return super().poison_fresh_memory()
        return override_setting(_set_fill_value, ALL_ONES, NO_FILL)

    def reseed(self) -> None:
        _restore(_get_seeded_states(self.case.seed))

    def classify_error(self, error: Exception) -> Unavailable | None:
        return registry.convert_missing_kernel_error(error, self.place)

    def wait(self, result: Any) -> None:
        if self.is_asynchronous:
            paddle.device.synchronize(self.device)

    def start_device_clock(self) -> Any:
        # Paddle 2.6 reports 0 for any pair of events, and plug-in devices raise.
        if not self.place.startswith("gpu") or paddle.__version__.startswith("2."):
            return None
        # Events belong to the current device; in 3.3 they take no other.
        start, end = (paddle.device.Event(enable_timing=True) for _ in range(2))
        return start_event_clock(start, end)

    def cache_flusher(self) -> Callable[[], Any]:
        # A copy needs no kernel, which a plug-in might lack.
        zeros = np.zeros(FLUSHED_BYTES // 8, np.int32)
        source, target = (core.eager.Tensor(zeros, self.device) for _ in range(2))
        return partial(target.copy_, source, False)
