"""JAX, op by op or through jax.jit."""

from __future__ import annotations

import enum
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from pickle import PicklingError
from typing import Any

import jax
import jax.extend
import numpy as np

from optest.arrays.dtypes import is_inexact
from optest.backends.common import FLUSHED_BYTES
from optest.backends.eager import Apply, EagerKernel, Pullback, TracedPullback
from optest.backends.jax.rounding import JaxSimulator
from optest.backends.jax.storage import get_device
from optest.backends.library import Library
from optest.backends.protocol import Backend, Finding, Kernel, Result, Step
from optest.case.case import Case
from optest.case.tensor import Tensor
from optest.errors import (
    DeclarationError,
    Fallback,
    Misplaced,
    NoKernel,
    Refusal,
    Unavailable,
    get_first_line,
)

NO_KERNEL = re.compile(r"Unsupported dtype|not found for platform")
HAS_NO_RULE = re.compile(
    r"forward-mode autodiff|not support JVP|(Differentiation|Batching) rule for .* not implemented"
    r"|cannot be differentiated|vmap is only supported|vmap_method"
)
PLAIN_TYPES = (type(None), bool, int, float, str, enum.Enum)

# Else the first process to use a GPU takes three quarters of it, and other workers find it full.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@cache
def _get_devices() -> dict[str, Any]:
    hosts = []
    with suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
        hosts = jax.local_devices(backend="cpu")
    others = [device for device in jax.local_devices() if device.platform != "cpu"]
    return {
        device.platform + (f":{i}" if i else ""): device
        for kind in (hosts, others)
        for i, device in enumerate(kind)
    }


@cache
def _get_place(device: Any) -> str:
    return next((name for name, each in _get_devices().items() if each == device), str(device))


def _iterate_destinations(program: Any) -> Iterator[Any]:
    """Yield each device that a traced function names as the target of a copy."""
    for equation in program.eqns:
        for target in equation.params.get("devices", ()):
            yield from getattr(
                target, "device_set", [target] if isinstance(target, jax.Device) else []
            )
    for inner in jax.extend.core.subjaxprs(program):
        yield from _iterate_destinations(inner)


def _conjugate_gradient(value: Any) -> Any:
    """Convert a complex gradient between JAX's convention and optest's, which is torch's."""
    return value.conj() if value.dtype.kind == "c" else value


class JaxKernel(EagerKernel):
    def __init__(self, case: Case, place: str, mode: str) -> None:
        super().__init__(case, place, mode)
        self.device = _get_devices()[place]
        self.storage = get_device(self.device)
        self.simulator_type = JaxSimulator if mode == "eager" else None
        self.names: list[str] = []  # jit sorts dictionaries, but results go by position
        if mode == "compiled":
            self.jitted = jax.jit(self._apply_in_order)
            self.jitted_pull = jax.jit(lambda pull, grads: pull(grads))

    tensor_types = jax.Array

    @property
    def is_asynchronous(self) -> bool:
        return True

    def _apply_in_order(self, *device_tensors: Any) -> list[Any]:
        outputs = super().apply(device_tensors)
        self.names = list(outputs)
        return list(outputs.values())

    def _name_results(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, values, strict=True))

    def prepare(self, device_tensors: Sequence[Any]) -> Step:
        if self.mode == "eager":
            return super().prepare(device_tensors)
        return Step(partial(self.jitted, *device_tensors), self._name_results)

    def apply(self, device_tensors: Sequence[Any]) -> dict[str, Any]:
        if self.mode == "eager":
            return super().apply(device_tensors)
        return self._name_results(self.call_user(partial(self.jitted, *device_tensors)))

    def upload(self, tensor: Tensor) -> Any:
        if self._keeps_tensors_on_device:
            copy = self.storage.copy(tensor.values.to_device(self.storage), tensor.dtype)
            return copy.block_until_ready()
        # On the CPU, JAX adopts aligned memory without copying it again.
        return jax.device_put(self.copy_between_bands(tensor.data), self.device).block_until_ready()

    def download(self, device_tensor: Any) -> Result:
        if jax.numpy.issubdtype(device_tensor.dtype, jax.dtypes.prng_key):
            device_tensor = jax.random.key_data(device_tensor)
        return Result(np.asarray(device_tensor))

    @property
    def _keeps_tensors_on_device(self) -> bool:
        return not self.is_host and self.storage.is_trusted

    def _can_stay_on_device(self, array: Any) -> bool:
        is_plain = isinstance(array.dtype, np.dtype) and array.devices() == {self.device}
        return self._keeps_tensors_on_device and is_plain

    def snapshot(self, device_tensor: Any) -> Result:
        if not self._can_stay_on_device(device_tensor):
            return self.download(device_tensor)
        return self.peek(self.storage.copy(device_tensor, device_tensor.dtype))

    def peek(self, device_tensor: Any) -> Result:
        if not self._can_stay_on_device(device_tensor):
            return self.download(device_tensor)
        return Result(self.storage.wrap(device_tensor))

    def is_consumed(self, device_tensor: Any) -> bool:
        return bool(device_tensor.is_deleted())

    def _trace_jaxpr(self) -> Any:
        """Return the function as a program. None if it cannot be traced."""
        device_tensors = [self.upload(tensor) for tensor in self.case.inputs]
        try:
            return self.call_user(partial(jax.make_jaxpr(self._apply_in_order), *device_tensors))
        except Refusal:
            return None

    def has_random_key_argument(self) -> bool:
        return "random_bits" in str(self._trace_jaxpr())

    def place_of(self, device_tensor: Any) -> str:
        devices = device_tensor.devices()
        is_free = not device_tensor.committed  # a constant, which goes wherever it is used
        return (
            self.place if is_free or self.device in devices else _get_place(min(devices, key=str))
        )

    def require_work_on_place(self, with_backward: bool = False) -> None:
        program = self._trace_jaxpr()
        others = (
            set(_iterate_destinations(program.jaxpr)) if program else self._find_first_destination()
        )
        for device in others - {self.device}:
            kind = Misplaced if self.is_host else Fallback
            raise kind(f"it sends its work to {_get_place(device)}")

    def _find_first_destination(self) -> set[Any]:
        """Find where a function that cannot be traced first copies to, by forbidding that."""
        device_tensors = [self.upload(tensor) for tensor in self.case.inputs]
        try:
            with jax.transfer_guard_device_to_device("disallow_explicit"):
                self.apply(device_tensors)
        except Refusal as refused:
            target = str(refused.__cause__).partition("dst_sharding")[2]
            return {device for device in _get_devices().values() if repr(device) in target}
        return set()

    def cache_flusher(self) -> Callable[[], Any]:
        memory = jax.device_put(np.zeros(FLUSHED_BYTES // 4, np.int32), self.device)
        return partial(jax.numpy.negative, memory)

    def vjp(
        self, apply: Apply, device_tensors: Sequence[Any], wrt: Sequence[int], nested: bool = False
    ) -> tuple[dict[str, Any], Pullback]:
        outputs: dict[str, Any] = {}
        constant: list[str] = []

        def apply_to_wrt(*arguments: Any) -> tuple[dict[str, Any], dict[str, Any]]:
            replaced = dict(zip(wrt, arguments, strict=True))
            outputs.update(apply([replaced.get(i, each) for i, each in enumerate(device_tensors)]))
            arrays = {name: y for name, y in outputs.items() if isinstance(y, jax.Array)}
            constant.extend(n for n, y in arrays.items() if not isinstance(y, jax.core.Tracer))
            return {n: y for n, y in arrays.items() if _is_float(y)}, arrays

        floats, pull, arrays = jax.vjp(
            apply_to_wrt, *(device_tensors[i] for i in wrt), has_aux=True
        )

        def pullback(grads: Mapping[str, Any]) -> Callable[[], Sequence[Any]]:
            given = {
                name: _conjugate_gradient(grads[name]) if name in grads else jax.numpy.zeros_like(y)
                for name, y in floats.items()
            }
            compiled = self.mode == "compiled"
            call = partial(self.jitted_pull, pull, given) if compiled else partial(pull, given)
            return lambda: [_conjugate_gradient(grad) for grad in call()]

        return outputs | arrays, TracedPullback(pullback, constant)

    def jvp(
        self, apply: Apply, device_tensors: Sequence[Any], tangents: Mapping[int, Any]
    ) -> dict[str, Any]:
        def apply_to_primals(arguments: Mapping[int, Any]) -> dict[str, Any]:
            outputs = apply([arguments.get(i, each) for i, each in enumerate(device_tensors)])
            return {n: y for n, y in outputs.items() if isinstance(y, jax.Array) and _is_float(y)}

        primals = {i: device_tensors[i] for i in tangents}
        return dict(
            self.call_user(partial(jax.jvp, apply_to_primals, (primals,), (dict(tangents),)))[1]
        )

    def vmap(
        self, apply: Apply, device_tensors: Sequence[Any], axes: Sequence[int | None]
    ) -> dict[str, Any]:
        def apply_to_member(*members: Any) -> dict[str, Any]:
            return {name: y for name, y in apply(members).items() if isinstance(y, jax.Array)}

        return dict(jax.vmap(apply_to_member, tuple(axes))(*device_tensors))

    def check_abstract_results(self, is_thorough: bool) -> Iterator[Finding]:
        what, device_tensors = "eval_shape", [self.upload(tensor) for tensor in self.case.inputs]
        try:
            abstract_results = self.call_user(
                partial(jax.eval_shape, self._apply_in_order, *device_tensors)
            )
        except (Refusal, Unavailable) as raised:  # a function may well need values
            yield Finding(what, skip_reason=str(raised))
            return
        forms = (
            [f"{y.dtype}{list(y.shape)}" for y in side if hasattr(y, "shape")]
            for side in (
                abstract_results,
                map(jax.numpy.asarray, self._apply_in_order(*device_tensors)),
            )
        )
        abstract, real = forms
        fault = f"it gives {abstract}, but the real run {real}" if abstract != real else ""
        yield Finding(what, fault)

    @contextmanager
    def activate(self) -> Iterator[None]:
        tf32 = self.case.uses_tf32
        precision = "tensorfloat32" if tf32 else "highest"
        # Without x64, JAX would quietly narrow float64 and int64. With it, a narrow case would
        # see its Python and NumPy constants upcast, so it is on only for those that need it.
        wide = bool(jax.enable_x64.value) or _needs_x64(self.case)
        with (
            jax.enable_x64(wide),
            jax.default_device(self.device),
            nullcontext() if tf32 is None else jax.default_matmul_precision(precision),
        ):
            yield

    def classify_error(self, error: Exception) -> Unavailable | None:
        needs_values = isinstance(error, (jax.errors.JAXTypeError, jax.errors.JAXIndexError))
        if self.case.transform and (needs_values or HAS_NO_RULE.search(str(error))):
            return Unavailable(get_first_line(error))
        is_missing = isinstance(error, NotImplementedError) and NO_KERNEL.search(str(error))
        return NoKernel(get_first_line(error)) if is_missing else None

    def wait(self, result: Any) -> None:
        jax.block_until_ready(result)  # type: ignore[no-untyped-call]


def _is_float(array: Any) -> bool:
    return isinstance(array.dtype, np.dtype) and is_inexact(array.dtype)


def _needs_x64(case: Case) -> bool:
    dtypes = [t.dtype for t in case.inputs] + [o.dtype for o in case.outputs if o.dtype]
    return any(dtype.itemsize >= (16 if dtype.kind == "c" else 8) for dtype in dtypes)


class JaxBackend(Backend):
    name = "jax"
    modes = ("eager", "compiled")
    survives_fork, has_transforms = False, True
    tensor_type = jax.Array

    def kernel(self, case: Case, place: str, mode: str) -> Kernel:
        return JaxKernel(case, place, mode)

    def library(self) -> Library:
        from optest.backends.jax.library import JaxLibrary

        return JaxLibrary()

    def version(self) -> str:
        return str(jax.__version__)

    def resolve(self, case: Case) -> Case:
        if any(tensor.sparsity for tensor in case.inputs):
            raise DeclarationError("the jax back end takes no Sparse inputs")
        return super().resolve(case.replace(state=()) if case.state else case)  # it cannot write

    def is_compiled(self, case: Case) -> bool:
        return any(map(_is_user_jit, _list_reachable_functions(case.function)))

    def as_input(self, name: str, slot: str, value: Any) -> Tensor | None:
        if jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
            return None
        [device, *other_devices] = value.devices()
        if other_devices or _get_place(device) == "cpu" or value.weak_type:
            return Tensor(name, slot, np.asarray(value))
        return Tensor(name, slot, get_device(device).wrap(value))

    def format_literal(self, values: str, dtype: str) -> str:
        return f"jnp.array({values}, {dtype!r})"

    def places(self) -> dict[str, str]:
        return {
            name: "" if d.platform == "cpu" else d.device_kind for name, d in _get_devices().items()
        }

    def is_trusted_place(self, place: str) -> bool:
        return get_device(_get_devices()[place]).is_trusted

    def place_of(self, value: Any) -> str:
        return min(map(_get_place, value.devices()))

    def is_key(self, tensor: Tensor) -> bool:
        return tensor.dtype.name == "uint32" and tensor.shape == (2,)

    def with_other_seed(self, value: Any, seed: int) -> Any:
        if isinstance(value, jax.Array) and jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
            keys = jax.vmap(jax.random.fold_in, (0, None))
            return keys(value, seed) if value.ndim == 1 else jax.random.fold_in(value, seed)
        return None

    def diagnose_gpu(self, capability: float) -> str:
        return "" if "gpu" in _get_devices() else "JAX finds no GPU; it needs its CUDA plug-in"

    def reduce_for_pickle(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, jax.Device):
            return _get_device_at, (_get_place(value),)
        if isinstance(value, jax.extend.core.Primitive):  # JAX finds its rules by identity
            raise PicklingError(f"a copy of the primitive {value.name!r} would have no rules")
        if isinstance(value, (jax.custom_vjp, jax.custom_jvp)):
            return object.__new__, (type(value),), vars(value)
        return None

    def get_setup_steps(self) -> list[Callable[[], Any]]:
        """Send every option, as a context manager may have overridden it in this thread."""
        settings = {name: v for name, v in jax.config.values.items() if isinstance(v, PLAIN_TYPES)}
        device = jax.config.jax_default_device
        place = _get_place(device) if isinstance(device, jax.Device) else None
        return [partial(_configure, settings, place)]


def _is_user_jit(function: Any) -> bool:
    """JAX's own functions are jitted too."""
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return isinstance(function, jax.stages.Wrapped) and package != "jax"


def _list_reachable_functions(function: Any) -> list[Any]:
    """List `function`, and the globals and closure variables that its own code names."""
    while isinstance(function, partial):
        function = function.func
    if not inspect.isfunction(function):
        return [function]
    variables = inspect.getclosurevars(function)
    return [*variables.nonlocals.values(), *variables.globals.values()]


def _get_device_at(place: str) -> Any:
    return _get_devices()[place]


def _configure(settings: Mapping[str, Any], default_place: str | None) -> None:
    current = jax.config.values  # a module that is not imported yet has no options
    for name, value in settings.items():
        if current.get(name, value) != value:
            jax.config.update(name, value)  # type: ignore[no-untyped-call]
    if default_place:  # last, as looking up a device fixes the number of devices
        _configure({"jax_default_device": _get_device_at(default_place)}, None)
