"""Traces a running program's calls, by wrapping the functions that enter Paddle's C++."""

from __future__ import annotations

import inspect
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

from paddle import _C_ops, _legacy_C_ops
from paddle.base import core, framework

from optest.backends.common import override_setting
from optest.backends.library import CallHook, is_side_effect_free
from optest.backends.paddle import state

TENSOR = core.eager.Tensor
KERNEL_COUNT_FLAG = (
    "FLAGS_low_precision_op_list"  # despite its name, it counts kernels of every dtype
)
# The methods that run kernels without going through `_C_ops`, besides the arithmetic ones.
METHODS = ("__getitem__", "__setitem__", "clone")
RUN_CUSTOM = "paddle._C_ops._run_custom_op"


@contextmanager
def count_kernels() -> Iterator[None]:
    with override_setting(
        partial(state.FLAGS.__setitem__, KERNEL_COUNT_FLAG), 1, state.FLAGS[KERNEL_COUNT_FLAG]
    ):
        core.clear_low_precision_op_list()
        yield


def pop_kernel_counts() -> Counter[str]:
    """Return how often each forward kernel has run since the last call."""
    counts: Counter[str] = Counter()
    for name, by_dtype in core.get_low_precision_op_list().items():
        counts[core._get_phi_kernel_name(name)] += sum(map(int, by_dtype.split(",")))
    core.clear_low_precision_op_list()
    return counts


class _ThreadState(threading.local):
    """Prevents tracing an operator that another operator calls."""

    is_in_operator = False


_thread_state = _ThreadState()
_hooks: list[CallHook] = []


def _wrap_entry_point(api: str | None, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a C++ entry point. With `api=None`, only exclude its kernels from the counts."""

    def traced(*args: Any, **keywords: Any) -> Any:
        if _thread_state.is_in_operator or not _hooks or not framework.in_dygraph_mode():
            return function(*args, **keywords)
        _record_untraced_kernels(_hooks[-1])
        _thread_state.is_in_operator = api is not None
        try:
            if api:
                _report_call(_hooks[-1], api, args, keywords)
            return function(*args, **keywords)
        finally:
            _thread_state.is_in_operator = False
            core.clear_low_precision_op_list()

    traced.__name__ = function.__name__
    return traced


def _report_call(hook: CallHook, api: str, args: Any, keywords: Any) -> None:
    if api == RUN_CUSTOM:
        api, args = f"paddle.custom.{args[0]}", args[1:]
    if not is_side_effect_free(api.rpartition(".")[2]):
        hook.missed[f"{api}, which is not a tensor operator"] += 1
        return
    if int(framework._dygraph_tracer()._amp_level):
        hook.missed["the casts of auto_cast; calls have the dtypes that they were given"] += 1
    hook(api, args, keywords)


def _record_untraced_kernels(hook: CallHook) -> None:
    if core.get_low_precision_op_list():
        for name, count in pop_kernel_counts().items():
            hook.missed[f"the kernel {name}, which ran outside any traced call"] += count


@cache
def _build_wrappers() -> dict[int, Callable[..., Any]]:
    """Map the identity of each generated function to its wrapper."""
    return {
        id(function): _wrap_entry_point(f"paddle.{namespace}.{name}", function)
        for namespace, module in {"_legacy_C_ops": _legacy_C_ops, "_C_ops": _C_ops}.items()
        for name, function in vars(module).items()
        if inspect.isbuiltin(function) and not name.startswith("get_core_ops")
    } | {id(core.eager.run_backward): _wrap_entry_point(None, core.eager.run_backward)}


def _find_entry_points() -> tuple[list[tuple[dict[str, Any], dict[str, Any]]], dict[str, Any]]:
    """Find the generated functions in each module's namespace, and the tensor methods to wrap."""
    identities, namespaces = _build_wrappers().keys(), []
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        if type(names) is dict and not identities.isdisjoint(map(id, list(names.values()))):
            namespaces.append((names, {k: v for k, v in names.items() if id(v) in identities}))
    methods = {
        name: method
        for name, method in vars(TENSOR).items()
        if name in METHODS
        or (
            name.startswith("__")
            and inspect.ismethoddescriptor(method)
            and is_side_effect_free(name)
        )
    }
    return namespaces, methods


@contextmanager
def trace_calls(hook: CallHook) -> Iterator[None]:
    (namespaces, methods), wrappers_by_id = _find_entry_points(), _build_wrappers()
    with ExitStack() as stack:
        stack.enter_context(count_kernels())
        for names, functions in namespaces:
            wrappers = {name: wrappers_by_id[id(function)] for name, function in functions.items()}
            stack.enter_context(override_setting(names.update, wrappers, functions))
        for name, method in methods.items():
            wrapper = _wrap_entry_point(f"paddle.Tensor.{name}", method)
            stack.enter_context(override_setting(partial(setattr, TENSOR, name), wrapper, method))
        _hooks.append(hook)
        stack.callback(_hooks.remove, hook)
        stack.callback(_record_untraced_kernels, hook)
        yield
