"""Keeps the functions of `torch.compile` compiled, detects them, and pickles them.

Importing dynamo takes seconds, so nothing here imports it: without it, nothing is compiled.
"""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial, reduce
from typing import Any
from weakref import WeakValueDictionary

import torch

from optest.backends.common import override_setting

# Beyond a recompile limit, or after a suppressed error, dynamo runs a function eagerly. A limit
# that the function was compiled with overrides these, and then raises.
DYNAMO_SETTINGS = {
    "recompile_limit": 1 << 30,
    "accumulated_recompile_limit": 1 << 30,
    "fail_on_recompile_limit_hit": True,
    "suppress_errors": False,
}
RECOMPILE_LIMIT_MESSAGE = "recompile limit exceeded"

# The declared functions that have called a compiled one, by id.
_compiled_callers: WeakValueDictionary[int, Any] = WeakValueDictionary()


def _get_eval_frame_module() -> Any:
    return sys.modules.get("torch._dynamo.eval_frame")


def _get_compile_context(function: Any) -> Any:
    """Return dynamo's `OptimizeContext` for a result of `torch.compile`, else None."""
    if not (module := _get_eval_frame_module()):
        return None
    if isinstance(function, module.OptimizedModule):
        context = function.dynamo_ctx
    elif inspect.isfunction(function) and vars(function).get("_torchdynamo_orig_callable"):
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        context = cells["self"].cell_contents if "self" in cells else None
    else:
        return None
    return context if isinstance(context, module.OptimizeContext) else None


def is_compiled(function: Any) -> bool:
    """Return whether `function` is compiled, or has called a compiled one in any run so far."""
    return id(function) in _compiled_callers or _get_compile_context(function) is not None


def keep_compiled(caller: Any) -> AbstractContextManager[Any]:
    """Prevent dynamo's eager fallback. If a compiled function is called, record `caller`."""
    return _keep_compiled(caller) if _get_eval_frame_module() else nullcontext()


@contextmanager
def _keep_compiled(caller: Any) -> Iterator[None]:
    from torch._dynamo import config as dynamo_config
    from torch._functorch import config as autograd_config

    module = _get_eval_frame_module()
    select_callback = module._callback_from_stance  # every compiled call goes through it

    def trace_call(callback: Any) -> Any:
        if callback and caller is not None:
            with suppress(TypeError):  # `caller` has no weak references
                _compiled_callers[id(caller)] = caller
        return select_callback(callback)

    set_hook = partial(setattr, module, "_callback_from_stance")
    with ExitStack() as stack:
        stack.enter_context(override_setting(set_hook, trace_call, select_callback))
        stack.enter_context(dynamo_config.patch(DYNAMO_SETTINGS))
        # Donated buffers would forbid a second backward over the same graph.
        stack.enter_context(autograd_config.patch(donated_buffer=False))
        yield


def reset_after_recompile_limit() -> None:
    """Reset dynamo if an earlier test has hit a recompile limit: that function compiles no more."""
    if not _get_eval_frame_module():
        return
    from torch._dynamo.utils import counters

    counts = counters["unimplemented"]
    if messages := [message for message in counts if RECOMPILE_LIMIT_MESSAGE in message]:
        torch.compiler.reset()
        for message in messages:
            del counts[message]


def force_eager() -> AbstractContextManager[Any]:
    """Run compiled functions eagerly, for a trace of their operators whose values are not judged.

    Under a dispatch or function mode, dynamo would stop compiling them permanently.
    """
    return torch.compiler.set_stance("force_eager") if _get_eval_frame_module() else nullcontext()


def get_stance() -> str:
    module = _get_eval_frame_module()
    return str(module._stance.stance) if module else "default"


def set_stance(stance: Any) -> None:
    torch.compiler.set_stance(stance)


def reduce_compiled(value: Any) -> tuple[Any, ...] | None:
    """Reduce a compiled function to its source function and the options to compile it with."""
    if not (module := _get_eval_frame_module()):
        return None
    if isinstance(value, module.OptimizeContext):
        options = {"nopython": value.fullgraph, "dynamic": value._dynamic}
        return _make_compile_context, (_get_compiler(value.callback), options)
    if inspect.isfunction(value) and not _is_importable(value):
        if context := _get_compile_context(value):
            return operator.call, (context, vars(value)["_torchdynamo_orig_callable"])
    return None


def _get_compiler(callback: Any) -> Any:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return callback


def _is_importable(function: Callable[..., Any]) -> bool:
    path, module = function.__qualname__.split("."), sys.modules.get(function.__module__)
    exported: Any = reduce(lambda owner, name: getattr(owner, name, None), path, module)
    return function.__module__ != "__main__" and exported is function


def _make_compile_context(compiler: Any, options: dict[str, Any]) -> Any:
    from torch._dynamo import optimize

    return optimize(compiler, **options)
