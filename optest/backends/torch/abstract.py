"""Holds what torch's compiler is told of an operator to what the operator really does."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from optest.backends.eager import EagerKernel
from optest.backends.protocol import Finding
from optest.backends.torch import compilation
from optest.backends.torch.custom import CustomCall, CustomCalls, list_tensors
from optest.errors import Refusal, Unavailable, get_first_line

HAS_NO_RULE = re.compile(
    r"no fake impl|no autograd formula|fake impl or Meta kernel|UnsupportedOperator|^\w+\.\w+\.\w+$"
)
# The tests of `torch.library.opcheck` that need no compiler, and the one that does.
CONTRACTS = {"test_schema": "its schema", "test_autograd_registration": "its autograd registration"}
TRACING = {"test_aot_dispatch_dynamic": "tracing it, forward and backward, with dynamic shapes"}


def iterate_findings(kernel: EagerKernel, is_thorough: bool) -> Iterator[Finding]:
    """Examine each registered operator that the function calls. If `is_thorough`, all of it."""
    is_tracked = True
    with compilation.force_eager(), CustomCalls() as tracer:
        try:
            outputs = kernel.apply(_upload_inputs(kernel, is_tracked))
        except Refusal:  # it has no backward, which is for check_grad to say
            is_tracked = False
            outputs = kernel.apply(_upload_inputs(kernel, is_tracked))
    for name, call in tracer.calls.items():
        fake = _check_fake_rule(kernel, name, call)
        yield fake
        tests = CONTRACTS | (TRACING if is_thorough and not fake.fault and fake.is_checked else {})
        yield from (_run_opcheck(kernel, name, call, *test) for test in tests.items())
    if is_thorough:
        yield _check_whole_function(kernel, _upload_inputs(kernel, is_tracked), outputs)
    elif not tracer.calls:
        yield Finding("fake tensors", skip_reason="it calls no operator of torch.library")


def _upload_inputs(kernel: EagerKernel, is_tracked: bool) -> list[Any]:
    case = kernel.case
    is_differentiable = [
        t.is_inexact and t.name not in case.inplace and not t.sparsity for t in case.inputs
    ]
    pairs = zip(case.inputs, is_differentiable, strict=True)
    return [
        kernel.upload_with_layout(t).requires_grad_(is_tracked and is_float)
        for t, is_float in pairs
    ]


@contextmanager
def _enter_fake_mode() -> Iterator[Callable[[Any], Any]]:
    """Return what turns the tensors in a tree into fake ones, in a mode that is left on exit."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    with mode:
        yield lambda tree: tree_map_only(torch.Tensor, mode.from_tensor, tree)


def _check_fake_rule(kernel: EagerKernel, name: str, call: CustomCall) -> Finding:
    what = f"the fake-tensor rule of {name}"
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), call[1:])
    try:
        with _enter_fake_mode() as to_fake:
            fake = kernel.call_user(partial(call.operator, *to_fake(args), **to_fake(kwargs)))
    except (Refusal, Unavailable) as raised:
        return _make_error_finding(what, raised)
    real = kernel.call_user(partial(call.operator, *args, **kwargs))
    return Finding(
        what, _find_difference(list_tensors(fake), list_tensors(real), with_strides=True)
    )


def _check_whole_function(
    kernel: EagerKernel, device_tensors: Sequence[Any], outputs: dict[str, Any]
) -> Finding:
    what = "the function on fake tensors"
    if compilation.is_compiled(kernel.case.function):
        return Finding(what, skip_reason="it is compiled, and fake tensors would run it eagerly")
    try:
        with _enter_fake_mode() as to_fake:
            fake = kernel.apply(to_fake(device_tensors))
    except (Refusal, Unavailable) as raised:  # a function may well need values
        return Finding(what, skip_reason=str(raised))
    return Finding(
        what, _find_difference(list_tensors(fake), list_tensors(outputs), with_strides=False)
    )


def _run_opcheck(
    kernel: EagerKernel, name: str, call: CustomCall, test: str, about: str
) -> Finding:
    what = f"{about}, for {name}"
    # A call from within a custom function has inputs that are tracked, though it is not itself.
    args, kwargs = tree_map_only(torch.Tensor, _as_leaf, call[1:])
    try:
        kernel.call_user(
            partial(torch.library.opcheck, call.operator, args, kwargs, test_utils=test)
        )
    except (Refusal, Unavailable) as raised:
        return _make_error_finding(what, raised)
    return Finding(what)


def _as_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _make_error_finding(what: str, raised: Exception) -> Finding:
    cause: BaseException = raised
    while cause.__cause__ and (cause is raised or type(cause).__name__ == "OpCheckError"):
        cause = cause.__cause__
    is_absent = isinstance(raised, Unavailable) or HAS_NO_RULE.search(str(cause))
    message = f"{type(cause).__name__}: {get_first_line(cause)}"
    return Finding(what, skip_reason=message) if is_absent else Finding(what, message)


def _find_difference(fakes: Sequence[Any], reals: Sequence[Any], with_strides: bool) -> str:
    if len(fakes) != len(reals):
        return f"it gives {len(fakes)} tensor(s), but the real run {len(reals)}"
    for index, (fake, real) in enumerate(zip(fakes, reals, strict=True)):
        metadata = [
            ("dtype", fake.dtype, real.dtype),
            ("device", fake.device.type, real.device.type),
        ]
        metadata += [("shape", _fill_symbolic_sizes(fake.shape, real.shape), list(real.shape))]
        if (
            with_strides
            and real.layout == torch.strided
            and real.numel()
            and fake.ndim == real.ndim
        ):
            # The stride of an axis of length 1 means nothing.
            own = [
                f if n > 1 else r
                for f, r, n in zip(fake.stride(), real.stride(), real.shape, strict=True)
            ]
            metadata += [("strides", _fill_symbolic_sizes(own, real.stride()), list(real.stride()))]
        for attribute, inferred, actual in metadata:
            if inferred != actual:
                return f"result {index} has {attribute} {inferred}, but the real one {actual}"
    return ""


def _fill_symbolic_sizes(inferred: Sequence[Any], actual: Sequence[int]) -> list[Any]:
    """Fill in the sizes that depend on the data, which a rule leaves open."""
    if len(inferred) != len(actual):
        return [str(size) for size in inferred]
    return [t if isinstance(t, int) else n for t, n in zip(inferred, actual, strict=True)]
