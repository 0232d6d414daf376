"""torch's switches that trade accuracy for speed: set for a while, then put back.

torch has an older set, such as `allow_tf32`, and a newer one, `fp32_precision`. Reading an older
switch raises if a newer one contradicts it, so both are set, as the operator may read either.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from optest.backends.common import override_setting

BACKENDS: Any = torch.backends
CUDA = (BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.cudnn.rnn)
ONEDNN = (BACKENDS.mkldnn.matmul, BACKENDS.mkldnn.conv, BACKENDS.mkldnn.rnn)
INHERITED, EXACT, TF32 = "none", "ieee", "tf32"


@contextmanager
def override_tf32(allow: bool) -> Iterator[None]:
    """Switch TF32 on or off. Off also stops oneDNN from narrowing float32 on the CPU."""
    owners = CUDA if allow else (*CUDA, *ONEDNN)
    with ExitStack() as stack:
        stack.callback(_restore, [(owner, owner.fp32_precision) for owner in (*CUDA, *ONEDNN)])
        matmul = _try_read(torch.get_float32_matmul_precision)
        if matmul and (matmul != "highest") != allow:
            stack.callback(torch.set_float32_matmul_precision, matmul)
            set_switch(BACKENDS.cuda.matmul, "allow_tf32", allow)
        if _try_read(lambda: BACKENDS.cudnn.allow_tf32) is (not allow):
            stack.enter_context(_override_switch(BACKENDS.cudnn, "allow_tf32", allow))
        for owner in owners:
            if owner.fp32_precision not in ((TF32,) if allow else (INHERITED, EXACT)):
                set_switch(owner, "fp32_precision", TF32 if allow else EXACT)
        yield


@contextmanager
def use_float32_accumulators() -> Iterator[None]:
    """Make CUDA sum half precision in float32, as the tolerances take it to."""
    with ExitStack() as stack:
        for dtype in ("fp16", "bf16"):
            name = f"allow_{dtype}_reduced_precision_reduction"
            stack.enter_context(_override_switch(BACKENDS.cuda.matmul, name, False))
        yield


def _try_read(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except RuntimeError:  # the user has set a newer switch
        return None


def _restore(values: list[tuple[Any, str]]) -> None:
    """Restore the newer switches. One that can inherit its value is left to do so."""
    for owner, before in values:
        for value in (INHERITED, before):
            if owner.fp32_precision == before:
                break
            set_switch(owner, "fp32_precision", value)


def set_switch(owner: Any, name: str, value: Any) -> None:
    """Set a switch even if they are frozen, as torch's own tests do."""
    with getattr(BACKENDS, "__allow_nonbracketed_mutation")():
        setattr(owner, name, value)


def _override_switch(owner: Any, name: str, value: Any) -> AbstractContextManager[None]:
    return override_setting(lambda new: set_switch(owner, name, new), value, getattr(owner, name))
